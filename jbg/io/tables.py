"""Tables of text. Each numeric column is a trace, and a leading time column is the time axis."""

import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from jbg.io import cells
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
    numeric = _numeric_columns(rows)
    names, units, body = _header_and_body(rows, numeric)
    mark = cells.decimal_mark(
        ((row.line, row.cells[column]) for row in body for column in numeric), delimiter
    )
    columns = [(names[column], units[column], _column(body, column, mark)) for column in numeric]
    columns = [column for column in columns if column[0] or not np.isnan(column[2]).all()]
    stamps = _timestamps(body) if 0 not in numeric else None

    # Leading columns may be a row number and then the time. The last such column is the axis.
    axis: dict[str, Any] = {}
    time_name, places = None, np.arange(len(body))
    if stamps is not None:
        time_name, (places, axis) = names[0], _axis(body, names[0], stamps)
        axis |= {"unit": POSIX_SECONDS, "seconds": 1.0}
    while (
        len(columns) > 1
        and "seconds" not in axis
        and _is_axis(columns[0][0], columns[0][2], first=time_name is None)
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
            table.insert(
                0, (time_name or "time", recording.times(0, result.first + np.arange(result.signal.shape[1])))
            )
        cells.write(target, table, "," if target.suffix.lower() == ".csv" else "\t")

    recording = Recording(labels, traces.shape[1], traces.__getitem__, save, **axis)
    return recording


def _numeric_columns(rows: list[Row]) -> list[int]:
    """Those with more numbers than words, in the rows that have any number."""
    data = [row.cells for row in rows if any(map(cells.is_number, row.cells))]
    sample = data[:: max(len(data) // 500, 1)]
    numeric = []
    for column in range(max(map(len, data), default=0)):
        filled = [
            row[column] for row in sample if column < len(row) and row[column].lower() not in cells.MISSING
        ]
        if 2 * sum(map(cells.is_number, filled)) >= len(filled) - 1 and (
            len(filled) != 1 or cells.is_number(filled[0])
        ):
            numeric.append(column)
    if not numeric:
        raise ValueError("it has no column of numbers")
    return numeric


def _header_and_body(rows: list[Row], numeric: list[int]) -> tuple[list[str], list[str], list[Row]]:
    """Column names, units if they have a row of their own, and the rows of data, all of one width."""
    width = max(len(row.cells) for row in rows)
    full = [Row(row.line, row.cells + [""] * (width - len(row.cells))) for row in rows]

    def is_data(row: Row) -> bool:
        values = [row.cells[column] for column in numeric]
        return all(map(cells.is_value, values)) and (any(values) or not any(row.cells))

    def has_number(row: Row) -> bool:
        return any(cells.is_number(row.cells[column]) for column in numeric)

    data = [index for index, row in enumerate(full) if is_data(row)]
    if not data:
        raise ValueError("no row has a number in every numeric column")
    start = data[0] + _counts_columns(full[data[0] :], numeric)
    # Below a row of words, a row with numbers is data, however damaged.
    words = [
        index
        for index in range(start)
        if not has_number(full[index]) and sum(map(bool, full[index].cells)) >= len(numeric)
    ]
    start = words[-1] + 1 if words else start
    end = max(index for index, row in enumerate(full) if is_data(row) or has_number(row)) + 1
    body = [
        row for row in full[start:end] if not row.cells[0].startswith("#") or cells.is_value(row.cells[0])
    ]
    lengths = [len(row.cells) for row in rows[start:end]]
    if len(lengths) > 2 and lengths[-1] <= numeric[-1] < lengths[-2]:
        raise ValueError(
            f"line {rows[end - 1].line} has {lengths[-1]} cells, not {lengths[-2]}: is the file cut short?"
        )

    above = [row.cells for row in full[:start]]
    blank = [""] * width
    has_units = len(above) > 1 and all(re.fullmatch(r"[\[(].*[\])]|\S{0,3}", cell) for cell in above[-1])
    has_units = has_units and len(numeric) > 1 and sum(map(bool, above[-2])) >= len(numeric)
    names, units = (above[-2], above[-1]) if has_units else (above[-1] if above else blank, blank)
    if names[0] == "#":
        names = [*names[1:], ""]
    if sum(map(bool, names)) < min(len(numeric), 2) and names[0]:
        names = blank  # a title, with no header under it
    return [names[0].lstrip("# "), *names[1:]], units, body


def _counts_columns(rows: list[Row], numeric: list[int]) -> bool:
    """Whether the first row is pandas' default header 0, 1, 2, ... above numbers of another look."""
    first = [rows[0].cells[column] for column in numeric]
    first = first[1:] if first[0] == "" else first
    below = [row.cells[numeric[-1]] for row in rows[1:20]]
    return (
        len(first) > 1 and first == numbered(len(first)) and bool(below) and not any(map(str.isdigit, below))
    )


def _column(body: list[Row], column: int, mark: str) -> np.ndarray:
    values = np.empty(len(body))
    for index, row in enumerate(body):
        try:
            values[index] = cells.number(row.cells[column], mark)
        except ValueError:
            raise ValueError(
                f"line {row.line}, column {column + 1}: {row.cells[column]!r} is not a number"
            ) from None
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
    return bool(np.mean(np.abs(steps - np.median(steps)) < np.median(steps) / 4) > 0.9) or (
        first and len(steps) > 50
    )


def _axis(body: list[Row], name: str, values: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
    """Each row's sample number, skipping any that the times leave out, and the axis."""
    steps = np.diff(values)
    interval = (values[-1] - values[0]) / len(steps)
    # Times printed with few digits are uneven, but stay near an even grid.
    if interval > 0 and np.all(
        np.abs(values - values[0] - interval * np.arange(len(values))) < 0.45 * interval
    ):
        return np.arange(len(values)), {"start": values[0], "interval": interval}
    with np.errstate(invalid="ignore", divide="ignore"):
        multiples = steps / np.nanmedian(steps)
        uneven = ~((np.abs(multiples - np.rint(multiples)) < 0.3) & (multiples > 0.5) & (steps > 0))
    if uneven.any() or multiples.sum() > MOST_SAMPLES:
        where = np.argmax(uneven) if uneven.any() else np.argmax(multiples)
        raise ValueError(
            f"line {body[where + 1].line}: the time column {name!r} does not rise in even steps; resample the traces, or remove it"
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
