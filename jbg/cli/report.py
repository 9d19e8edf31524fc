"""The files that `jbg deconvolve` writes, gathered a chunk at a time. The signal waits on disk."""

import importlib
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jbg
from jbg import plot
from jbg.cli import folders, wavelets
from jbg.cli.jobs import Job, Settings
from jbg.deconvolution import Fit
from jbg.io import writing
from jbg.io.recording import POSIX_SECONDS, Result
from jbg.status import Status, failed

_PICTURED_SAMPLES = 2_000_000  # a larger gather is thinned for the figure


class Report:
    def __init__(self, job: Job, settings: Settings, folder: Path) -> None:
        self._job, self._settings, self._folder, self._done = job, settings, folder, 0
        self._inputs = folders.stamp(job.path, settings.wavelet)
        shape = (len(job.rows), len(job.window))
        (folder / "work").mkdir()
        self._signal = np.lib.format.open_memmap(folder / "work" / "signal.npy", "w+", float, shape)
        self._stride = -(-shape[0] * shape[1] // _PICTURED_SAMPLES)
        self._traces: list[dict[str, Any]] = []
        self._wavelets: list[np.ndarray] = []
        self._pictured: list[tuple[np.ndarray, Fit]] = []
        # Matplotlib is slow to import, so that goes on while the programs load.
        self._plotting = ThreadPoolExecutor(1).submit(importlib.import_module, "matplotlib.figure")

    def add(self, traces: np.ndarray, fit: Fit) -> None:
        places = self._done + np.arange(len(traces))
        rows, table = self._job.rows[places], jbg.events(fit, self._settings.min_probability)
        writing.write(self._folder / "events.csv", self._in_file_terms(table, rows), append=self._done > 0)
        self._signal[places] = fit.signal
        self._wavelets.append(np.asarray(fit.wavelet))
        counts = np.bincount(table["trace"], minlength=len(rows))
        params = {name: getattr(fit.params, name) for name in ("rate", "spike_var", "noise_var")}
        shape = {"explained": fit.explained, "background_var": fit.params.background_var, "decay": fit.decay}
        colour = {f"noise_ar_{lag}": column for lag, column in enumerate(fit.noise_ar.T, 1)}
        self._traces.append({"status": fit.status, "events": counts, "origin": fit.origin, **params, **colour, **shape})
        self._pictured.append(jax.tree.map(lambda leaf: leaf[places % self._stride == 0], (traces, fit)))
        self._done += len(traces)

    def finish(self) -> list[str]:
        """Write the rest, and return what to tell the user."""
        job, folder = self._job, self._folder
        table: dict[str, Any] = {
            name: np.concatenate([part[name] for part in self._traces]) for name in self._traces[0]
        }
        statuses, good = [Status(status) for status in table["status"]], ~failed(table["status"])
        if not good.any():
            raise ValueError(f"{job.path}: no trace can be deconvolved: {statuses[0].message}")
        names = [job.recording.names[row] for row in job.rows]
        table = {"trace": job.rows, "name": names, **table, "status": [status.name for status in statuses]}
        taps = np.concatenate(self._wavelets)
        one = (taps[good] == taps[good][0]).all()
        chosen = np.flatnonzero(good)[:1] if one else slice(None)
        shapes = (values[chosen] for values in (taps, table["origin"], table["decay"]))
        table["origin"] = good * wavelets.write(folder / "wavelet.csv", ["wavelet"] if one else names, *shapes)
        writing.write(folder / "traces.csv", table)
        job.recording.save(folder / job.signal_name, Result(self._signal, job.rows, job.window.start))
        del self._signal  # Windows cannot remove a file that is still mapped.

        tally, events = Counter(statuses), int(table["events"].sum())
        explained = float(np.median(table["explained"][good]))
        summary = {
            "format": folders.FORMAT,
            "version": jbg.__version__,
            "jax": jax.__version__,
            "input": str(job.path),
            "inputs": self._inputs,
            "signal": job.signal_name,
            "seed": self._settings.seed,
            "settings": self._settings._asdict(),
            "traces": len(job.rows),
            "samples": len(job.window),
            "time_unit": job.recording.unit,
            "events": events,
            "explained": explained,
            "statuses": {status.name: count for status, count in sorted(tally.items())},
        }
        (folder / folders.SUMMARY).write_text(json.dumps(summary, indent=2, default=str) + "\n")
        lines = [
            f"{job.path}: {_counted(events, 'event')} in {_counted(len(job.rows), 'trace')}, written to {job.folder}",
            f"  {_counted(len(job.window), 'sample')} a trace, {_spacing(job)}",
            f"  the fit explains {explained:.1%} of {'the' if len(job.rows) == 1 else 'a typical'} trace's energy",
        ]
        lines += [
            f"  {_counted(count, 'trace')}: {status.message}" for status, count in sorted(tally.items()) if status
        ]
        if isinstance(self._plotting.exception(), ImportError):
            return [*lines, '  no figure: it needs pip install ".[all]"']
        self._draw(table["events"][:: self._stride])
        return lines

    def _in_file_terms(self, table: dict[str, np.ndarray], rows: np.ndarray) -> dict[str, Any]:
        recording, first, rows = self._job.recording, self._job.window.start, rows[table["trace"]]
        times = recording.times(rows, first + table["time"])
        columns: dict[str, Any] = table | {"trace": rows, "sample": first + table["sample"], "time": times}
        step = recording.intervals[rows]
        if recording.positions is not None:
            step = np.gradient(recording.positions)[first + table["sample"]]
        columns["time_std"] = table["time_std"] * np.abs(step)
        if recording.unit == POSIX_SECONDS:
            columns["utc"] = [datetime.fromtimestamp(time, UTC).isoformat() for time in times]
        return columns | {"name": [recording.names[row] for row in rows]}

    def _draw(self, events: np.ndarray) -> None:
        traces, fit = jax.tree.map(lambda *parts: np.concatenate(parts), *self._pictured)
        recording, rows = self._job.recording, self._job.rows[:: self._stride]
        # A trace with a typical number of events, among those that have any.
        index = int(np.argsort(events, kind="stable")[min((len(events) + np.sum(events == 0)) // 2, len(events) - 1)])
        times = recording.times(rows[index], self._job.window)
        plot.overview(traces, fit, index, times, recording.unit, rows).savefig(self._folder / "figure.png", dpi=110)


def _spacing(job: Job) -> str:
    """So that a unit that was misunderstood shows at once."""
    recording = job.recording
    if recording.unit == "samples":
        return "with no sample rate"
    mean = "" if recording.positions is None else " on average"
    interval = abs(recording.intervals[job.rows[0]])
    return f"{interval:.6g} {recording.unit.partition(' since')[0]} apart{mean}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
