"""A measure from a study's table, against any of its factors."""

from typing import Any

import numpy as np

from jbg import extras
from jbg.study import paths
from jbg.study.tidy import COLUMNS

_ERRORS = 1.96  # either way, for bars of 95%
_WIDE_RANGE = 30  # Positive values that span this factor get a logarithmic axis.


def measure(table: Any, name: str, against: str, quantity: str | None = None, ax: Any = None) -> Any:
    """A figure with 95% Monte Carlo bars, a line for each estimator, and a panel for each level of the other factors.

    Args:
        table: What `jbg.study.table` gave, or some of its rows.
        name: The measure, such as "bias".
        against: The factor on the horizontal axis.
        quantity: The end of a path, such as "rate". By default each quantity counts as a level.
        ax: Draw every line on this Matplotlib axis instead, and return it.
    """
    factors = [column for column in table if column not in COLUMNS]
    if against not in factors:
        raise ValueError(f"against must be one of {', '.join(factors)}, not {against!r}")
    rows = table[table["measure"] == name]
    if quantity is not None:
        rows = rows[np.array([paths.ends_with(path, quantity) for path in rows["quantity"]], bool)]
    if rows.empty:
        listed = "; ".join(", ".join(table[column].unique()[:20]) for column in ("measure", "quantity"))
        raise ValueError(f"the table has no {name!r} of {quantity or 'anything'!r}, but has {listed}")
    others = [column for column in (*factors, "quantity") if column != against and rows[column].nunique() > 1]
    # Named levels, such as estimators, are compared within a panel.
    named = [column for column in others if rows[column].dtype.kind not in "iuf" and column != "quantity"]
    panels = [] if ax is not None else [column for column in others if column not in (named or others)[-1:]][-2:]
    lines = [column for column in others if column not in panels]

    figure, axes = (None, np.array([[ax]])) if ax is not None else _panels(rows, panels)
    colours = {label: f"C{index}" for index, (label, _) in enumerate(_groups(rows, lines))}
    levels = [[label for label, _ in _groups(rows, [column])] for column in panels]
    for titles, panel in _groups(rows, panels):
        ax = axes.reshape([len(labels) for labels in levels])[
            tuple(labels.index((title,)) for labels, title in zip(levels, titles, strict=True))
        ]
        for label, line in _groups(panel, lines):
            style = {"marker": "o", "markersize": 3, "capsize": 2, "color": colours[label]}
            ordered = line[against].dtype.kind in "iuf"
            style |= {"linewidth": 1, "linestyle": "-" if ordered else "none"}
            line = line.sort_values(against) if ordered else line
            ax.errorbar(line[against], line["value"], _ERRORS * line["error"], label=_plain(label), **style)
        for set_scale, column in [(ax.set_xscale, against), (ax.set_yscale, "value")]:
            if _is_wide(rows[column]):
                set_scale("log")
        ax.set_title(_plain(titles), fontsize="medium")
        ax.set_xlabel(_plain([against]))
        ax.set_ylabel(_plain([f"{name} of {quantity}" if quantity else name]))
        if figure is not None:
            ax.label_outer()
    if lines:
        axes.flat[0].legend(fontsize="small")
    return figure or ax


def _panels(rows: Any, columns: list[str]) -> tuple[Any, np.ndarray]:
    down, across = [1, 1, *(rows[column].nunique() for column in columns)][-2:]
    size = (1 + 3.2 * across, 0.8 + 2.4 * down) if columns else (6, 4)
    figure = extras.require("matplotlib.pyplot", "plotting").figure(figsize=size, layout="constrained")
    return figure, figure.subplots(down, across, sharex=True, sharey=True, squeeze=False)


def _groups(rows: Any, columns: list[str]) -> list[tuple[tuple[str, ...], Any]]:
    """The rows at each combination of the columns' levels, with a label for each column."""

    def label(column: str, level: Any) -> str:
        return level if isinstance(level, str) else f"{column} = {level:g}"

    groups = rows.groupby(columns, sort=False) if columns else [((), rows)]
    return [(tuple(map(label, columns, levels, strict=True)), part) for levels, part in groups]


def _is_wide(values: Any) -> bool:
    return values.dtype.kind in "iuf" and values.min() > 0 and values.max() > _WIDE_RANGE * values.min()


def _plain(labels: Any) -> str:
    """Users' text, which Matplotlib would take for mathematics between dollar signs."""
    return ", ".join(labels).replace("$", r"\$")
