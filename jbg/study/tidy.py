"""Summaries as one tidy table, with the measures that need every replicate."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jbg.study import moments, paths
from jbg.study.moments import Measure
from jbg.study.paths import Arrays
from jbg.study.settings import text_of
from jbg.study.summaries import Summary

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ("quantity", "measure", "value", "error", "count")
_SPAN = 2.0  # A quantile's error is read off the order statistics this many errors either way.

Named = Iterator[tuple[str, str, Measure]]


def table(
    summaries: Summary | Iterable[Summary],
    *,
    quantiles: Iterable[float] = (),
    versus: Any = None,
    ratios: Mapping[str, tuple[str, str]] | None = None,
) -> pd.DataFrame:
    """One row for each cell, estimator, quantity and measure.

    Args:
        summaries: What `sweep`, `summarize` or `summary_of` gave. The other arguments need its replicates kept.
        quantiles: Probabilities. Each adds a measure such as "quantile_0.5".
        versus: An estimator, or a level of a factor. It adds "mean_difference" and "mse_difference": each other one's
            less its own, over the replicates in which neither failed.
        ratios: For each name, the ends of two paths. It adds that measure: the first's sum over the second's.

    Returns:
        A column for each setting; `estimator`, if the result holds several; `quantity`, the rest of the path;
        `measure`; its `value`; its Monte Carlo standard `error`; and the `count` of replicates that it rests on.
    """
    import pandas as pd  # slow to import

    cells = [summaries] if isinstance(summaries, Summary) else list(summaries)
    quantiles = list(quantiles)
    if not all(isinstance(cell, Summary) for cell in cells):
        raise ValueError("table takes what sweep, summarize or summary_of returned")
    if not all(0 < probability < 1 for probability in quantiles):
        raise ValueError(f"quantiles must lie between 0 and 1, not {quantiles}")
    needs_replicates = bool(quantiles or ratios or versus is not None)
    if needs_replicates and any(cell.results is None for cell in cells):
        raise ValueError("quantiles, versus and ratios need the replicates: run the study with keep=True")

    rows: list[dict[str, Any]] = []
    for cell in cells:
        named = [(path, name, measure) for path, found in cell.measures.items() for name, measure in found.items()]
        if needs_replicates:
            named += [*_quantiles(cell, quantiles), *_ratios(cell, ratios or {})]
            named += _differences(cell, cells, versus) if versus is not None else ()
        rows += _rows(cell, named)
    return pd.DataFrame(rows)


def _rows(cell: Summary, named: list[tuple[str, str, Measure]]) -> Iterator[dict[str, Any]]:
    settings = {
        name: text_of(label) if isinstance(label, list | dict) else label for name, label in _labels(cell).items()
    }
    estimators = paths.estimators(cell.measures)
    if clash := settings.keys() & {*COLUMNS, *(["estimator"] if estimators else [])}:
        raise ValueError(f"the table has a column {clash.pop()!r} of its own, so that setting needs another name")
    for path, name, measure in named:
        first, _, rest = path.partition(".")
        place = {"estimator": first, "quantity": rest} if first in estimators else {"estimator": "", "quantity": path}
        fields = np.broadcast_arrays(*measure)
        for index in np.ndindex(fields[0].shape):
            quantity = place["quantity"] + (str(list(index)) if index else "")
            entries = dict(zip(COLUMNS, (quantity, name, *(field[index] for field in fields)), strict=True))
            yield settings | (place if estimators else {}) | entries


def _labels(cell: Summary) -> dict[str, Any]:
    return cell.record.get("settings", {})


def _arrays(cell: Summary) -> Arrays:
    return {path: np.asarray(leaf) for path, leaf in paths.by_path(cell.results).items()}


def _estimates(cell: Summary) -> list[str]:
    return [path for path in cell.measures if not paths.is_status(path)]


def _quantiles(cell: Summary, probabilities: list[float]) -> Named:
    arrays = _arrays(cell)
    for path in _estimates(cell) if probabilities else ():
        values = arrays[path]
        kept = paths.successes(path, arrays)
        for probability in probabilities:
            fields = np.full((3, *values.shape[1:]), np.nan)
            for index in np.ndindex(values.shape[1:]):
                fields[:, *index] = _quantile(values[:, *index][kept[:, *index]].astype(float), probability)
            yield path, f"quantile_{probability:g}", Measure(fields[0], fields[1], fields[2].astype(int))


@np.errstate(invalid="ignore")
def _quantile(values: np.ndarray, probability: float) -> Measure:
    if not len(values):
        return Measure(np.nan, np.nan, 0)
    error = np.sqrt(probability * (1 - probability) / len(values))
    levels = np.clip(probability + _SPAN * error * np.array([-1, 0, 1]), 0, 1)
    low, middle, high = np.quantile(values, levels)
    return Measure(middle, error * (high - low) / (levels[2] - levels[0]), len(values))


def _ratios(cell: Summary, ratios: Mapping[str, tuple[str, str]]) -> Named:
    arrays = _arrays(cell)
    for name, (above, below) in ratios.items():
        pairs = [(path, path.removesuffix(above) + below) for path in arrays if paths.ends_with(path, above)]
        if not pairs or any(second not in arrays for _, second in pairs):
            raise ValueError(f"ratios needs {above!r} beside {below!r}, but the results are {', '.join(arrays)}")
        for first, second in pairs:
            kept = paths.successes(first, arrays)
            top, bottom = (moments.moments_of(arrays[path], kept).mean for path in (first, second))
            with np.errstate(all="ignore"):  # Each replicate's influence on the ratio gives its error.
                influence = (top + arrays[first] - top / bottom * arrays[second]) / bottom
            yield first, name, moments.mean(moments.moments_of(influence, kept))


def _differences(cell: Summary, cells: list[Summary], versus: Any) -> Named:
    other, counterparts = _rival(cell, cells, versus)
    ours, theirs = _arrays(cell), _arrays(other)
    for path, rival in counterparts.items():
        if rival not in theirs or (other is cell and rival == path) or ours[path].shape[1:] != theirs[rival].shape[1:]:
            continue
        size = min(len(ours[path]), len(theirs[rival]))
        kept = paths.successes(path, ours)[:size] & paths.successes(rival, theirs)[:size]
        first, second = ours[path][:size].astype(float), theirs[rival][:size].astype(float)
        with np.errstate(invalid="ignore"):
            gaps = {"mean_difference": first - second}
            if "mse" in cell.measures[path]:
                gaps["mse_difference"] = (first - _truth(cell, path)) ** 2 - (second - _truth(other, rival)) ** 2
        for name, gap in gaps.items():
            yield path, name, moments.mean(moments.moments_of(gap, kept))


def _rival(cell: Summary, cells: list[Summary], versus: Any) -> tuple[Summary, dict[str, str]]:
    """The cell to compare with, and each path's counterpart in it."""
    estimators = paths.estimators(cell.measures)
    if versus in estimators:
        split = {path: path.partition(".") for path in _estimates(cell)}
        return cell, {path: f"{versus}.{rest}" for path, (first, _, rest) in split.items() if first in estimators}
    factors = {name for other in cells for name, label in _labels(other).items() if label == versus}
    wanted = _labels(cell) | dict.fromkeys(factors, versus)
    rivals = [other for other in cells if _labels(other) == wanted]
    if len(factors) != 1 or not rivals:
        raise ValueError(f"versus must be an estimator, or a level of exactly one factor, not {versus!r}")
    return rivals[0], {path: path for path in _estimates(cell)}


def _truth(cell: Summary, path: str) -> Any:
    return cell.statistics[path].mean - cell.statistics[path].bias
