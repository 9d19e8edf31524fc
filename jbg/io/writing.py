"""Tables that open as they are meant, in a spreadsheet and in jbg."""

import csv
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jbg.io import axes
from jbg.io.cells import kind_of
from jbg.io.recording import POSIX_SECONDS, Recording, Result


def write(
    path: Path,
    columns: Mapping[str, Iterable[Any]] | list[tuple[str, Iterable[Any]]],
    delimiter: str = ",",
    append: bool = False,
) -> None:
    """A table in UTF-8. Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    names, values = zip(*(columns.items() if isinstance(columns, Mapping) else columns), strict=True)
    # Quotes tell names that look like numbers from data.
    quoting: Any = csv.QUOTE_MINIMAL if all(kind_of(name) == "w" for name in names) else csv.QUOTE_ALL
    with path.open("a" if append else "w", encoding="utf-8", newline="") as file:
        if not append:
            csv.writer(file, delimiter=delimiter, lineterminator="\n", quoting=quoting).writerow(map(_inert, names))
        rows = (map(_inert, row) for row in zip(*values, strict=True))
        csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows(rows)


def _inert(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + value
    return value


def signal(recording: Recording, title: str | None, path: Path, result: Result) -> None:
    """A column for each trace, after the axis if the input had one. Its title then says its unit."""
    table: list = [(recording.names[row], values) for row, values in zip(result.rows, result.signal, strict=True)]
    times: Any = recording.times(0, result.first + np.arange(result.signal.shape[1]))
    if recording.unit == POSIX_SECONDS:
        title = title or "time"
        times = [f"{text}+00:00" for text in np.datetime_as_string(np.rint(1e6 * times).astype("datetime64[us]"))]
    elif title is not None and recording.seconds:
        stem = "time" if axes.COUNT_NAME.fullmatch(title) else title
        implied = axes.unit_in(stem).get("seconds", None if recording.interval == 1 or times[0] >= 1e9 else 1.0)
        title = stem if implied == recording.seconds else f"{stem} ({recording.unit.partition(' since')[0]})"
    elif title == "":
        title = "sample" if recording.unit == "samples" else recording.unit
    write(path, table if title is None else [(title, times), *table], "," if path.suffix.lower() == ".csv" else "\t")
