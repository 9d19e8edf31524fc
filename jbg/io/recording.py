"""What every reader takes and returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

POSIX_SECONDS = "s since 1970-01-01 UTC"


class Layout(NamedTuple):
    """What a user says of a file that could be read in two ways. `jbg.io.read` describes each."""

    time_column: str | None = None
    traces_in: str | None = None
    array: str | None = None
    header: bool | None = None
    day_first: bool | None = None


class Result(NamedTuple):
    """A signal for the traces `rows` of a recording, from its sample `first` on."""

    signal: np.ndarray
    rows: np.ndarray
    first: int


@dataclass(frozen=True)
class Recording:
    """Traces that are read on demand, where the format allows it.

    Attributes:
        load: Gives those rows as float64 traces of `length` samples, with NaN where one is missing or has ended.
        save: Writes a signal to a path, in the same format or in that of `signal_suffix`.
        start, interval: Trace i's sample k is at `start[i] + k · interval[i]`, unless the axis is uneven.
        unit, seconds: The axis's label, and the length of its unit if that is a known time.
        positions: Where each sample is, on an uneven axis. `interval` is then the mean step.
        gather: How many traces in turn make one gather, in an array of three axes or more.
    """

    names: Sequence[str]
    length: int
    load: Callable[[np.ndarray], np.ndarray]
    save: Callable[[Path, Result], None]
    start: Any = 0.0
    interval: Any = 1.0
    unit: str = "samples"
    seconds: float | None = None
    positions: np.ndarray | None = None
    gather: int | None = None
    signal_suffix: str | None = None

    @property
    def intervals(self) -> np.ndarray:
        return np.broadcast_to(self.interval, len(self.names))

    def times(self, rows: Any, samples: Any) -> np.ndarray:
        """Where these samples of these traces are on the file's own axis. They may be fractions."""
        samples = np.asarray(samples)
        if self.positions is None:
            return np.broadcast_to(self.start, len(self.names))[rows] + self.intervals[rows] * samples
        before = np.clip(np.floor(samples).astype(int), 0, self.length - 2)
        step = self.positions[before + 1] - self.positions[before]
        return self.positions[before] + step * (samples - before) + np.zeros(np.shape(rows))


def numbered(count: int) -> list[str]:
    return [str(row) for row in range(count)]


def padded(traces: Sequence[Any], length: int) -> np.ndarray:
    """Traces of unequal length as rows that end in NaN."""
    rows = np.full((len(traces), length), np.nan)
    for row, trace in zip(rows, traces, strict=True):
        row[: len(trace)] = trace
    return rows


def in_place(result: Result, index: int, length: int) -> np.ndarray:
    """One signal at its place in a whole trace, with zeros outside the window."""
    whole = np.zeros(max(length, result.first + result.signal.shape[1]), np.float32)
    whole[result.first : result.first + result.signal.shape[1]] = result.signal[index]
    return whole[:length]
