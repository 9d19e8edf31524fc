"""SAC and miniSEED, through ObsPy."""

import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from jbg import extras
from jbg.io import axes
from jbg.io.recording import POSIX_SECONDS, Layout, Recording, Result, in_place, padded

_SAC_HEADER = 632
_LOST_DATA = re.compile("integrity check|end of file|last record|only has", re.I)  # in ObsPy's warnings


def read_sac(path: Path, _: Layout) -> Recording:
    sac = extras.require("obspy.io.sac", "reading SAC")
    with path.open("rb") as file:  # ObsPy takes a name for a URL or a pattern.
        header = sac.SACTrace.read(file, headonly=True)
    if header.nvhdr not in (6, 7):
        raise ValueError("it is not SAC")
    if header.leven is False or header.iftype not in (None, "itime"):
        raise ValueError("it is not an evenly sampled time series")
    if path.stat().st_size < _SAC_HEADER + 4 * header.npts:
        raise ValueError("the file is cut short")
    # Version 7 has a footer, so its size is not checked again.
    (trace,) = _stream(path, "SAC", fsize=False, round_sampling_interval=False)
    trace.stats.delta = float(str(np.float32(header.delta)))
    trace.stats.sac.nvhdr = 6
    return _recording([trace], "SAC")


def read_miniseed(path: Path, _: Layout) -> Recording:
    """Each unbroken segment of a channel is a trace."""
    with path.open("rb") as file:
        if file.read(3) == b"MS\x03":
            raise ValueError("it is miniSEED 3, which ObsPy cannot read; convert it to miniSEED 2")
    stream = _stream(path, "MSEED")
    if path.stat().st_size % min(trace.stats.mseed.record_length for trace in stream):
        raise ValueError("it is cut short: its last record is not whole")
    return _recording(_without_overlaps([trace for trace in stream if trace.data.dtype.kind in "iuf"]), "MSEED")


def _stream(path: Path, kind: str, **options: Any) -> Any:
    obspy = extras.require("obspy", f"reading {kind}")
    with path.open("rb") as file, warnings.catch_warnings(record=True, action="always") as caught:
        try:
            stream = obspy.read(file, format=kind, check_compression=False, **options)
        except Exception as error:
            raise ValueError(f"ObsPy cannot read it as {kind}: {error}") from error
    if lost := [warning.message for warning in caught if _LOST_DATA.search(str(warning.message))]:
        raise ValueError(f"it is damaged: {lost[0]}")
    return stream


def _without_overlaps(traces: list[Any]) -> list[Any]:
    """A segment that starts inside an earlier one only lengthens it, or its events would be listed twice."""
    latest: dict[tuple[str, float], Any] = {}
    joined = set()
    for trace in sorted(traces, key=lambda trace: trace.stats.starttime):
        earlier = latest.setdefault((trace.id, trace.stats.delta), trace)
        repeated = round((earlier.stats.endtime - trace.stats.starttime) / trace.stats.delta) + 1
        if earlier is trace or repeated <= 0:
            latest[trace.id, trace.stats.delta] = trace
        else:
            earlier.data = np.concatenate([earlier.data, trace.data[repeated:]])
            joined.add(id(trace))
    return [trace for trace in traces if id(trace) not in joined]


def _recording(traces: list[Any], kind: str) -> Recording:
    obspy = extras.require("obspy", f"reading {kind}")
    length = max(map(len, traces), default=0)

    def load(rows: np.ndarray) -> np.ndarray:
        return padded([traces[row].data for row in rows], length)

    def save(target: Path, result: Result) -> None:
        signals = obspy.Stream([traces[row].copy() for row in result.rows])
        for index, trace in enumerate(signals):
            trace.data = in_place(result, index, len(trace))
            trace.stats.pop("mseed", None)  # its encoding was for the old numbers
        with target.open("wb") as file:
            signals.write(file, format=kind)

    intervals = np.array([trace.stats.delta for trace in traces])
    origin, unit = obspy.UTCDateTime(0), POSIX_SECONDS
    if traces and not axes.dated(traces[0].stats.starttime.timestamp, intervals):
        origin = min(trace.stats.starttime for trace in traces)
        unit = f"s since {origin}"
    starts = np.array([(trace.stats.starttime.ns - origin.ns) / 1e9 for trace in traces])
    return Recording([trace.id for trace in traces], length, load, save, starts, intervals, unit, 1.0)
