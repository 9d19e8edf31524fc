"""What every reader returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

POSIX_SECONDS = "s since 1970-01-01 UTC"


class Result(NamedTuple):
    """A signal for the traces `rows` of a recording, from its sample `first` on."""

    signal: np.ndarray
    rows: np.ndarray
    first: int


@dataclass(frozen=True)
class Recording:
    """Traces that are read on demand, where the format allows it.

    `load(rows)` gives float64 traces of `length` samples, with NaN where one is missing or has ended.
    `save(path, result)` writes a signal in the same format. Trace i's sample k is at time
    `start[i] + k · interval[i]`, in units of `seconds` seconds; `seconds` is None where time only counts samples.
    """

    names: Sequence[str]
    length: int
    load: Callable[[np.ndarray], np.ndarray]
    save: Callable[[Path, Result], None]
    start: Any = 0.0
    interval: Any = 1.0
    unit: str = "samples"
    seconds: float | None = None

    @property
    def intervals(self) -> np.ndarray:
        return np.broadcast_to(self.interval, len(self.names))

    def times(self, rows: Any, samples: Any) -> np.ndarray:
        return np.broadcast_to(self.start, len(self.names))[rows] + self.intervals[rows] * np.asarray(samples)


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
