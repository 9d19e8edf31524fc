"""Which of a file's named arrays are traces, which way they run, and which give the axis."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jbg._names import kinship
from jbg.io import axes
from jbg.io.recording import POSIX_SECONDS, Layout, Recording, Result, padded

_FEWEST_SAMPLES = 16  # A smaller array beside larger ones holds settings.


class Traces:
    """An array as rows, once its axes of length 1 are dropped."""

    def __init__(self, name: str, array: np.ndarray, in_columns: bool) -> None:
        if array.dtype.kind not in "biuf":
            raise ValueError(f"{name} holds {array.dtype}, not real numbers")
        self._shape = array.shape
        self._in_columns = in_columns
        self._rows = np.atleast_2d(array.squeeze().T if in_columns else array.squeeze())
        self.length = self._rows.shape[-1]
        self.count = self._rows.size // max(self.length, 1)
        self.gather = self._rows.shape[-2] if self._rows.ndim > 2 else None

    def load(self, rows: np.ndarray) -> np.ndarray:
        return self._rows[np.unravel_index(rows, self._rows.shape[:-1])].astype(float)

    def shaped(self, signal: np.ndarray) -> np.ndarray:
        """Rows of a signal, laid out as the array was."""
        whole = signal.shape == (self.count, self.length)
        signal = signal.reshape(self._rows.shape) if whole else signal
        signal = signal.T if self._in_columns else signal
        return signal.reshape(self._shape) if whole else signal


def is_time(name: str) -> bool:
    own = _own_name(name)
    return bool(axes.TIME_NAME.match(own) or re.fullmatch(r"(?i)t([\W_].*)?", own))


def recording_of(
    arrays: Mapping[str, np.ndarray], layout: Layout, write: Callable[[Path, dict[str, Any]], None], usually: str | None
) -> Recording:
    """A format `usually` has its traces in rows or in columns, and then one array holds them. Otherwise all do."""
    scalars = {name: array.item() for name, array in arrays.items() if array.size == 1 and array.dtype.kind in "iuf"}
    lists = _with_fields(
        {name: array for name, array in arrays.items() if array.size > 1 and array.dtype.kind not in "SU"}
    )
    vectors = [name for name, array in lists.items() if array.size == max(array.shape) and len(lists) > 1]
    times = [name for name in vectors if layout.time_column == name or (layout.time_column is None and is_time(name))]
    if layout.time_column not in (None, "none", *times):
        raise ValueError(f"--time-column: there is no vector {layout.time_column!r}, but there is {_listed(lists)}")
    chosen = _chosen({name: array for name, array in lists.items() if name not in times}, layout.array, usually)
    first = next(iter(chosen))
    shape = max(chosen.values(), key=np.size).squeeze().shape
    time = max(times, key=lambda name: (lists[name].size in shape, kinship(name, first)), default=None)
    size = lists[time].size if time else None
    if time and size not in shape:
        if usually is None or layout.time_column:
            raise ValueError(f"{time!r} has {size} entries, but the traces have shape {shape}; pass --time-column none")
        time = size = None

    parts = {
        name: Traces(repr(name), array, _in_columns(name, array, size, layout, usually))
        for name, array in chosen.items()
    }
    members = [(name, row) for name, part in parts.items() for row in range(part.count)]
    length = max(part.length for part in parts.values())
    if time and length != size:
        raise ValueError(f"{time!r} has {size} entries, but the traces have {length} samples; pass --time-column none")
    if time:
        axis = axes.from_values(lists[time].ravel(), _own_name(time), len(members), lambda entry: f"entry {entry}")
        axis = axis._replace(fields=axes.IN_SECONDS | axis.fields)
    else:
        nearest_last = sorted(scalars, key=lambda name: kinship(name, first))
        axis = axes.from_scalars(
            {_own_name(name).replace("@rate", "fs"): scalars[name] for name in nearest_last}, length
        )

    def load(rows: np.ndarray) -> np.ndarray:
        return axis.spread(
            padded([parts[members[row][0]].load(np.array([members[row][1]]))[0] for row in rows], length)
        )

    def save(path: Path, result: Result) -> None:
        owners = np.array([members[row][0] for row in result.rows])
        saved = {}
        for name in dict.fromkeys(owners.tolist()):
            end = None if time else max(parts[name].length - result.first, 0)
            saved[name] = parts[name].shaped(result.signal[owners == name, :end])
        if axis.fields:
            label = "time" if recording.unit in ("s", POSIX_SECONDS) else f"time ({recording.unit})"
            label = (
                label if usually != "columns" else re.sub(r"\W+", "_", label.replace("µ", "u"), flags=re.A).strip("_")
            )
            saved[label] = recording.times(0, result.first + np.arange(result.signal.shape[1]))
        write(path, saved)

    names = [name if parts[name].count == 1 else f"{name}[{row}]" for name, row in members]
    gather = parts[first].gather if len(parts) == 1 else None
    recording = Recording(names, axis.length, load, save, gather=gather, **axis.fields)
    return recording


def _with_fields(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A record array's numeric fields are arrays of their own."""
    plain = {name: array for name, array in arrays.items() if not array.dtype.names}
    records = {name: array for name, array in arrays.items() if array.dtype.names not in (None, ("real", "imag"))}
    fields = {f"{name}.{field}": array[field] for name, array in records.items() for field in array.dtype.names or ()}
    return plain | {name: array for name, array in fields.items() if array.dtype.kind in "biufmM"}


def _chosen(arrays: dict[str, np.ndarray], wanted: str | None, usually: str | None) -> dict[str, np.ndarray]:
    if wanted is not None:
        if wanted.lstrip("/") not in arrays:
            raise ValueError(f"--array: there is no array {wanted!r}, but there is {_listed(arrays)}")
        return {wanted.lstrip("/"): arrays[wanted.lstrip("/")]}
    if not arrays:
        raise ValueError("it holds no array of real numbers")
    if usually is None:
        return arrays
    long = {name: array for name, array in arrays.items() if max(array.shape) >= _FEWEST_SAMPLES} or arrays
    if len(long) > 1:
        raise ValueError(f"several arrays could be the traces: {_listed(long)}; pass --array NAME")
    return long


def _in_columns(name: str, array: np.ndarray, samples: int | None, layout: Layout, usually: str | None) -> bool:
    """The user says, or the times' length does, or else the format's habit if it makes the samples the longer axis."""
    shape = array.squeeze().shape
    if layout.traces_in or len(shape) == 1:
        return layout.traces_in == "columns" or (len(shape) == 1 and usually == "columns")
    if (shape[0] == samples) != (shape[-1] == samples):
        return shape[0] == samples
    if usually is not None and samples is None and shape[0 if usually == "columns" else -1] < max(shape):
        raise ValueError(
            f"{name!r} has shape {shape}, so its samples may run either way; pass --traces-in rows, or columns"
        )
    return usually == "columns"


def _own_name(path: str) -> str:
    return re.split(r"[/.](?![^(]*\))", path)[-1]


def _listed(arrays: Mapping[str, np.ndarray]) -> str:
    return ", ".join(f"{name} {array.shape}" for name, array in list(arrays.items())[:20]) or "none"
