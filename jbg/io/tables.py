"""Tables of text, parsed by pandas. Each numeric column is a trace, but for those that give the axis."""

import io
import itertools
import re
import warnings
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jbg.io import axes, cells, columns, writing
from jbg.io.block import Block, block_of
from jbg.io.recording import Layout, Recording, numbered

_LONGEST_FOOTER = 100
_SUMMARY = re.compile(r"\W*(totals?|sum|mean|average|median|m[ai][xn]|st\w*dev\w*)\b", re.I)


def read(path: Path, layout: Layout) -> Recording:
    lines, encoding = cells.head_of(path)
    delimiter = cells.delimiter_of(lines)
    opened: Callable[[], Any] = partial(path.open, encoding=encoding, errors="replace")
    # Given the path, pandas parses a large file on every core.
    parsed = partial(pd.read_csv, path.absolute(), encoding=encoding, encoding_errors="replace", compression=None)
    if layout.traces_in == "rows":
        with opened() as file:
            rows = [row for line in file if sum(map(bool, row := cells.split(line, delimiter))) > 3]
        lines, delimiter = ["\t".join(column) for column in itertools.zip_longest(*rows, fillvalue="")], "\t"
        opened = partial(io.StringIO, "\n".join(lines))
        parsed = partial(pd.read_csv, opened())
    block = block_of(lines[: cells.MOST_LINES], delimiter, layout.header)
    frame = _frame(opened, parsed, lines[: cells.MOST_LINES], delimiter, block)
    timed = any(axes.TIME_NAME.search(line) for line in lines[: block.start])
    title, axis, traces = columns.divided(frame, block, layout, timed)
    labelled = block.kinds[0] == "w" or (not block.names[-1] and len(frame) < 32)
    if layout.traces_in is None and title is None and labelled and len(traces) > max(2 * len(frame), 10):
        raise ValueError(f"it has {len(frame)} rows of {len(traces)} numbers; pass --traces-in rows, or columns")

    arrays = {column: series.to_numpy() for column, series in frame.items()}
    values = [arrays[column] for column in traces]

    def load(rows: np.ndarray) -> np.ndarray:
        return axis.spread([values[row] for row in rows])

    pairs = zip(traces, numbered(len(traces)), strict=True)
    names = [re.sub(r"^'(?=\s*[=+@-])", "", block.names[column]) or number for column, number in pairs]
    recording = Recording(names, axis.length, load, lambda *to: writing.signal(recording, title, *to), **axis.fields)
    return recording


def _frame(
    opened: Callable[[], Any], parsed: Callable[..., pd.DataFrame], head: list[str], delimiter: str, block: Block
) -> pd.DataFrame:
    """The block's columns of numbers as floats and of times as text. The index is each row's line, from 0."""
    mark = cells.decimal_mark(head, block.start, delimiter)
    with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
        warnings.simplefilter("error", pd.errors.ParserWarning)
        frame = parsed(
            sep=r"\s+" if delimiter == " " else delimiter,
            names=range(len(block.kinds)),
            index_col=False,
            skiprows=block.start,
            skip_blank_lines=False,
            skipinitialspace=True,
            decimal=mark,
            na_values=cells.MISSING,
            dtype={column: object for column, kind in enumerate(block.kinds) if kind in "tw"} or None,
        )
    frame.index += block.start
    last = block.kinds.rindex("n")
    if frame[last].hasnans or any(dtype.kind not in "fi" for dtype in frame.dtypes):
        with opened() as file:
            frame = frame.drop(index=_other_lines(file, block, delimiter), errors="ignore")
    for column, (kind, dtype) in enumerate(zip(block.kinds, frame.dtypes, strict=True)):
        if kind == "w" or (kind == "m" and (column > last or not block.names[column]) and not frame[column].count()):
            del frame[column]
        elif kind != "t" and dtype != np.float64:
            numbers = map(partial(cells.number, mark, column), frame.index, frame[column], strict=True)
            frame[column] = frame[column].astype(float) if dtype.kind == "i" else np.fromiter(numbers, float)
    return frame


def _other_lines(file: Any, block: Block, delimiter: str) -> list[int]:
    """The lines that are not samples: empty rows, comments and the footer. A row that lacks cells may be refused."""
    width = block.kinds.rindex("n") + 1
    others = []
    short = set()
    ending: deque[tuple[int, str]] = deque(maxlen=_LONGEST_FOOTER)
    for line, text in itertools.islice(enumerate(file), block.start, None):
        if cells.EMPTY.fullmatch(text) or cells.COMMENT.match(text):
            others.append(line)
        else:
            ending.append((line, text))
            short.update([line] * (delimiter == " " and len(text.split()) < width))
    for line, text in reversed(ending):
        kinds = "".join(map(cells.kind_of, row := cells.split(text, delimiter)))
        if "w" not in kinds or (("n" in kinds or "t" in kinds) and not _SUMMARY.match(text)):
            break
        others.append(line)
    if lacking := short - set(others):
        raise ValueError(f"line {min(lacking) + 1} lacks a cell, and spaces do not say which; write NaN in its place")
    if len(row) < width and not text.endswith("\n") and len(ending) > 2:
        raise ValueError(f"line {line + 1} has {len(row)} cells, not {width}: is the file cut short?")
    return others
