"""SEG-Y and SU through segyio, and SAC and miniSEED through ObsPy."""

import shutil
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jbg import extras
from jbg.io.recording import POSIX_SECONDS, Recording, Result, in_place, numbered, padded

_IEEE_FLOAT = 5


def read_segy(path: Path) -> Recording:
    """The signal keeps every header and every trace, as IEEE floats, with zeros where it was not asked for."""
    segyio = extras.require("segyio", "reading SEG-Y")
    opened = _in_its_byte_order(segyio.open, path, "SEG-Y")

    def save(target: Path, result: Result) -> None:
        with opened(path) as source:
            spec = segyio.tools.metadata(source)
            spec.format, spec.endian = _IEEE_FLOAT, source.endian
            with segyio.create(str(target), spec) as copy:
                for index in range(1 + source.ext_headers):
                    copy.text[index] = source.text[index]
                _copy_header(source.bin, copy.bin)
                copy.bin.update(format=_IEEE_FLOAT)
                for index in range(source.tracecount):
                    _copy_header(source.header[index], copy.header[index])
                _write_traces(copy, result)

    with opened(path) as file:
        return _recording(segyio, file, opened, path, save, file.bin[segyio.BinField.Interval])


def read_su(path: Path) -> Recording:
    segyio = extras.require("segyio", "reading SU")
    opened = _in_its_byte_order(segyio.su.open, path, "SU")

    def save(target: Path, result: Result) -> None:
        shutil.copyfile(path, target)
        with opened(target, "r+") as copy:
            _write_traces(copy, result)

    with opened(path) as file:
        return _recording(segyio, file, opened, path, save, None)


def read_sac(path: Path) -> Recording:
    return _read_stream(path, "SAC")


def read_miniseed(path: Path) -> Recording:
    """Each unbroken segment of a channel is a trace."""
    return _read_stream(path, "MSEED")


def _in_its_byte_order(open_file: Callable[..., Any], path: Path, kind: str) -> Callable[..., Any]:
    """Neither format says its byte order. The wrong one misfits the file's size, or makes wild numbers."""

    def opened(endian: str, path: Path, mode: str = "r") -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)  # segyio would take an unknown number format for IBM
            return open_file(str(path), mode, ignore_geometry=True, endian=endian)

    wildness, reasons = {}, []
    for endian in ("big", "little"):
        try:
            with opened(endian, path) as file:
                rows = np.linspace(0, file.tracecount - 1, 8).astype(int)
                bits = np.concatenate([file.trace[row] for row in rows]).astype(np.float32).view(np.uint32)
                exponents = (bits[bits << 1 != 0] >> 23) & 255
                lengths = {file.header[row][115] for row in rows} if kind == "SU" else {0}
                wildness[endian] = (len(lengths), exponents.std() if len(exponents) else 0)
        except (RuntimeError, OSError, IndexError, ValueError, UserWarning) as error:
            reasons.append(str(error))
    if not wildness:
        raise ValueError(f"it is cut short, or is not {kind} in either byte order ({reasons[0]})")
    return partial(opened, min(wildness, key=wildness.__getitem__))


def _recording(
    segyio: Any, file: Any, opened: Callable, path: Path, save: Callable, file_interval: int | None
) -> Recording:
    def load(rows: np.ndarray) -> np.ndarray:
        with opened(path) as file:
            return np.array([file.trace[row] for row in rows], float)

    field = segyio.TraceField
    start = file.attributes(field.DelayRecordingTime)[:].astype(float)
    if file_interval is not None:  # In SU these bytes mean something else.
        scalar = file.attributes(field.ScalarTraceHeader)[:]
        start = start * np.maximum(scalar, 1) / np.maximum(-scalar, 1)
    microseconds = next(
        (us for us in (file_interval or 0, file.header[0][field.TRACE_SAMPLE_INTERVAL]) if us > 0), None
    )
    axis = (start, microseconds / 1000, "ms", 1e-3) if microseconds else ()
    return Recording(numbered(file.tracecount), len(file.samples), load, save, *axis)


def _copy_header(source: Any, target: Any) -> None:
    """Byte for byte: copying field by field would lose the unassigned ones."""
    target.buf = source.buf
    target.flush()


def _write_traces(file: Any, result: Result) -> None:
    place, length = {row: index for index, row in enumerate(result.rows.tolist())}, len(file.samples)
    for row in range(file.tracecount):
        file.trace[row] = in_place(result, place[row], length) if row in place else np.zeros(length, np.float32)


def _read_stream(path: Path, kind: str) -> Recording:
    obspy = extras.require("obspy", f"reading {kind}")
    # An open file, because ObsPy takes a name for a URL or a pattern. It only warns of a damaged record.
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sample spacing")
        warnings.filterwarnings("error", category=extras.require("obspy.io.mseed", "").InternalMSEEDWarning)
        try:
            stream = obspy.read(file, format=kind, check_compression=False)
        except Exception as error:
            raise ValueError(f"it is cut short, or is not {kind} ({error})") from error
    if kind == "MSEED" and path.stat().st_size % min(trace.stats.mseed.record_length for trace in stream):
        raise ValueError("it is cut short: its last record is not whole")
    traces = [trace for trace in stream if trace.data.dtype.kind in "iuf"]
    length = max((len(trace) for trace in traces), default=0)

    def save(target: Path, result: Result) -> None:
        signals = obspy.Stream([traces[row].copy() for row in result.rows])
        for index, trace in enumerate(signals):
            trace.data = in_place(result, index, len(trace))
            trace.stats.pop("mseed", None)  # its encoding was for the old numbers
        with target.open("wb") as file:
            signals.write(file, format=kind)

    return Recording(
        [trace.id for trace in traces],
        length,
        lambda rows: padded([traces[row].data for row in rows], length),
        save,
        np.array([trace.stats.starttime.timestamp for trace in traces]),
        np.array([trace.stats.delta for trace in traces]),
        POSIX_SECONDS,
        1.0,
    )
