"""Tables of text. Each numeric column is a trace, and a leading time column is the time axis."""

import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from jbg.io import cells, layout
from jbg.io.cells import Row
from jbg.io.recording import POSIX_SECONDS, Recording, Result, numbered
from jbg.limits import MOST_SAMPLES

_SECONDS = {
    "ns": 1e-9,
    "us": 1e-6,
    "µs": 1e-6,
    "μs": 1e-6,
    "ms": 1e-3,
    "msec": 1e-3,
    "s": 1.0,
    "sec": 1.0,
    "seconds": 1.0,
    "min": 60.0,
}
_SECONDS |= {"nanoseconds": 1e-9, "microseconds": 1e-6, "milliseconds": 1e-3, "minutes": 60.0}
_TIME_WORDS = {"time", "t", "timestamp", "twt", "seconds"}
_COUNT_WORDS = {"sample", "samples", "index", "frame", "tap", "n"}


def read(path: Path) -> Recording:
    rows, delimiter = cells.rows_of(path)
    numeric = layout.numeric_columns(rows)
    names, units, body = layout.header_and_body(rows, numeric)
    mark = cells.decimal_mark(((row.line, row.cells[column]) for row in body for column in numeric), delimiter)
    columns = [(names[column], units[column], _column(body, column, mark)) for column in numeric]
    stamps = _timestamps(body) if 0 not in numeric else None

    # Leading columns may be a row number and then the time. The last such column is the axis.
    axis: dict[str, Any] = {}
    time_name, places = None, np.arange(len(body))
    if stamps is not None:
        time_name, (places, axis) = names[0], _axis(body, names[0], stamps)
        axis |= {"unit": POSIX_SECONDS, "seconds": 1.0}
    named = [index for index, column in enumerate(columns) if _words(column[0])[:1] == ["time"]]
    if len(named) == 1 and np.all(np.diff(columns[named[0]][2]) > 0) and not _is_axis(*columns[0][::2], first=False):
        columns.insert(0, columns.pop(named[0]))
    while (
        len(columns) > 1 and "seconds" not in axis and _is_axis(columns[0][0], columns[0][2], first=time_name is None)
    ):
        time_name, unit, values = columns.pop(0)
        places, axis = _axis(body, time_name, values)
        axis |= _unit(f"{time_name} {unit}", axis["interval"])
    traces = np.full((len(columns), places[-1] + 1), np.nan)
    traces[:, places] = [values for _, _, values in columns]
    labels = [name or label for (name, _, _), label in zip(columns, numbered(len(columns)), strict=True)]

    def save(target: Path, result: Result) -> None:
        table = [(labels[row], signal) for row, signal in zip(result.rows, result.signal, strict=True)]
        if time_name is not None:
            table.insert(0, (time_name or "time", recording.times(0, result.first + np.arange(result.signal.shape[1]))))
        cells.write(target, table, "," if target.suffix.lower() == ".csv" else "\t")

    recording = Recording(labels, traces.shape[1], traces.__getitem__, save, **axis)
    return recording


def _column(body: list[Row], column: int, mark: str) -> np.ndarray:
    values = np.empty(len(body))
    for index, row in enumerate(body):
        try:
            values[index] = cells.number(row.cells[column], mark)
        except ValueError:
            raise ValueError(f"line {row.line}, column {column + 1}: {row.cells[column]!r} is not a number") from None
    return values


def _timestamps(body: list[Row]) -> np.ndarray | None:
    """A first column of ISO dates as seconds, taken as UTC unless they say otherwise."""
    try:
        stamps = [datetime.fromisoformat(row.cells[0]) for row in body]
    except ValueError:
        return None
    seconds = np.array([stamp.replace(tzinfo=stamp.tzinfo or UTC).timestamp() for stamp in stamps])
    return seconds if seconds[-1] > seconds[0] else None


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def _is_axis(name: str, values: np.ndarray, first: bool) -> bool:
    """A column named as time, or a first one that rises in even steps. No trace does that."""
    steps, words = np.diff(values), _words(name)
    if len(steps) and words and (words[0] in _TIME_WORDS - {"t"} or name.lower() == "t"):
        return True
    if len(steps) < 2 or not np.all(steps > 0):
        return False
    return bool(np.mean(np.abs(steps - np.median(steps)) < np.median(steps) / 4) > 0.9) or (first and len(steps) > 50)


def _axis(body: list[Row], name: str, values: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
    """Each row's sample number, skipping any that the times leave out, and the axis."""
    if not np.isfinite(values).all():
        raise ValueError(f"line {body[np.argmin(np.isfinite(values))].line}: the time column {name!r} has no time")
    steps = np.diff(values)
    interval = (values[-1] - values[0]) / len(steps)
    # Times printed with few digits are uneven, but stay near an even grid.
    if interval > 0 and np.all(np.abs(values - values[0] - interval * np.arange(len(values))) < 0.45 * interval):
        return np.arange(len(values)), {"start": values[0], "interval": interval}
    with np.errstate(invalid="ignore", divide="ignore"):
        multiples = steps / np.nanmedian(steps)
        uneven = ~((np.abs(multiples - np.rint(multiples)) < 0.3) & (multiples > 0.5) & (steps > 0))
    if uneven.any() or multiples.sum() > MOST_SAMPLES:
        where = np.argmax(uneven) if uneven.any() else np.argmax(multiples)
        raise ValueError(
            f"line {body[where + 1].line}: the time column {name!r} does not rise in even steps; "
            "resample the traces, or remove it"
        )
    places = np.r_[0, np.cumsum(np.rint(multiples))].astype(int)
    return places, {"start": values[0], "interval": (values[-1] - values[0]) / places[-1]}


def _unit(name: str, interval: float) -> dict[str, Any]:
    """The unit that the column's name gives. A time without one is in seconds, unless it just counts."""
    words = _words(name)
    unit = next((word for word in reversed(words) if word in _SECONDS), None)
    if unit is None and (_COUNT_WORDS & set(words) or interval == 1):
        return {}
    if unit is None and words and not _TIME_WORDS & set(words):
        return {"unit": name.strip()}
    return {"unit": unit or "s", "seconds": _SECONDS[unit or "s"]}
