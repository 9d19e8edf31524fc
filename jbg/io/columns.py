"""Which of a table's columns is its axis."""

import itertools
import re

import numpy as np
import pandas as pd

from jbg.io import axes, cells, dates
from jbg.io.block import Block
from jbg.io.recording import Layout

_PLACE = re.compile(
    r"\b(x|z|depth|dist|range|pos|wave|shift|raman|freq|energy|mass|ppm|angle|2.?theta|lag|delay)", re.I
)
_SAMPLED_ROWS = 100_000
_FEWEST_STEPS = 10  # Fewer may all rise by chance.


def divided(frame: pd.DataFrame, block: Block, layout: Layout, timed: bool) -> tuple[str | None, axes.Axis, list[int]]:
    """The axis's title, or None; the axis; and the traces' columns. `timed` says that the preamble mentions time."""
    pairs = zip(block.names, block.units, strict=False)
    titles = [f"{name} ({unit})" if unit.strip("-") else name for name, unit in pairs]
    stamps = [column for column in frame if block.kinds[column] == "t"]
    numeric = [column for column in frame if block.kinds[column] != "t"]
    listed = [] if layout.time_column == "none" else _listed_axes(frame, numeric, titles, layout, bool(stamps))
    chosen = listed[:1]
    if layout.time_column not in (None, "none"):
        chosen = [column for column in frame if layout.time_column == block.names[column]]
        if not (chosen := chosen[:1] or [column for column in frame if layout.time_column == str(column)]):
            raise ValueError(f"--time-column: there is no column {layout.time_column!r} of numbers or times")
    elif stamps and not layout.time_column and not (listed and frame[stamps].head(100).duplicated().any()):
        chosen = stamps[:2]
    traces = [column for column in numeric if column not in {*listed, *chosen}]

    title, axis = None, axes.Axis(slice(None), len(frame), {})
    if chosen:
        title = "time" if timed and re.fullmatch(r"(?i)x[\W_]+(value|axis)", titles[chosen[0]]) else titles[chosen[0]]
        values = dates.parsed(frame[chosen], layout.day_first) if chosen[0] in stamps else frame[chosen[0]].to_numpy()
        axis = axes.from_values(values, title, len(traces), lambda row: f"line {frame.index[row] + 1}")
    # A header may give the interval as a number under its name.
    notes = {name: unit for name, unit in zip(block.names, block.units, strict=False) if cells.kind_of(unit) == "n"}
    noted = axes.from_scalars({name: float(unit.replace(",", ".")) for name, unit in notes.items()}, 0)
    return (
        title,
        axis._replace(fields=noted.fields) if noted.fields and not axis.fields.get("seconds") else axis,
        traces,
    )


def _listed_axes(frame: pd.DataFrame, numeric: list[int], titles: list[str], layout: Layout, dated: bool) -> list[int]:
    """The numeric columns that are times, places or row numbers. The best comes first."""
    counters: list[int] = []
    found: list[int] = []
    for place, column in enumerate(numeric if len(numeric) > 1 else ()):
        title = titles[column].replace("_", " ")
        leads = place == len(counters)
        timed = axes.TIME_NAME.search(title) or re.match(r"(?i)t\d*\b", title)
        if not (leads or timed) or not len(steps := np.diff(frame[column].head(_SAMPLED_ROWS).dropna().to_numpy())):
            continue
        # A damaged time is still a time, and is refused at its line.
        one_way = steps.any() and max(np.mean(steps >= 0), np.mean(steps <= 0)) > 0.9
        strict = (np.all(steps > 0) or np.all(steps < 0)) and len(steps) > 1 and place < len(numeric) - 1
        if leads and strict and axes.COUNT_NAME.fullmatch(title) and np.mean(steps == 1) > 0.5:
            counters.append(column)
        elif timed and (one_way or (leads and not dated and axes.TIME_NAME.match(title))):
            found.append(column)
        elif leads and strict and not dated and layout.time_column is None:
            smooth = np.mean(np.abs(np.diff(steps) / steps[1:]) < 0.05) > 0.6
            even = np.mean(np.abs(steps / np.median(steps) - 1) < 0.25) > 0.9
            if smooth or even or _PLACE.search(title) or "seconds" in axes.unit_in(title):
                found.append(column)
            elif len(steps) >= _FEWEST_STEPS:
                raise ValueError(
                    f"column {title or column!r} moves one way in uneven steps, so it may be the axis or a trace; "
                    f"pass --time-column {column}, or --time-column none"
                )
    spans = {(axes.unit_in(titles[column]).get("unit"), frame[column].max() - frame[column].min()) for column in found}
    for (unit, short), (other, long) in itertools.permutations(spans, 2):
        if unit == other and long > 1.01 * short and layout.time_column is None:
            raise ValueError("its time columns differ, so its traces share no axis; choose one with --time-column")
    return found + counters[::-1]
