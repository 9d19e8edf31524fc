"""What a study keeps of its replicates: all of them, or running moments that need no more memory."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jbg.status import Status, failed
from jbg.study import moments, paths
from jbg.study.moments import Measure, Moments
from jbg.study.paths import Arrays

_WALD = 1.959963984540054  # standard errors either way, for 95%


class Statistic(NamedTuple):
    """Over the `count` replicates that did not fail. Each error is a Monte Carlo standard error, and the
    mean's is also the bias's. Without a true value, `bias`, `mse` and `mse_error` are NaN."""

    count: Any
    mean: Any
    mean_error: Any
    bias: Any
    mse: Any
    mse_error: Any


class Summary(NamedTuple):
    """A study's outcome. `jbg.study.table` lays it out.

    Attributes:
        statistics: A `Statistic` for each array of the result, by its path.
        statuses: How often each status came up, by path.
        record: The key, the settings, the precision, the versions, the device and the replicates `done`.
        measures: Each `Measure` that applies, by path and then by name.
        results: What `run` would give, if the replicates were kept.
    """

    statistics: dict[str, Statistic]
    statuses: dict[str, dict[Status | int, int]]
    record: dict[str, Any]
    measures: dict[str, dict[str, Measure]]
    results: Any


class Stack:
    """Every replicate's result."""

    kind = "run"

    def __init__(self, leaves: Mapping[str, Any], replicates: int) -> None:
        self.arrays = {name: np.empty((replicates, *leaf.shape), leaf.dtype) for name, leaf in leaves.items()}

    def add(self, done: int, chunk: Arrays) -> None:
        for name, values in chunk.items():
            self.arrays[name][done : done + len(values)] = values

    def state(self, done: int) -> Arrays:
        return {name: values[:done] for name, values in self.arrays.items()}


class Totals:
    """Running moments of each array, of whether its interval covers the truth, and of whether it failed."""

    kind = "summary"

    def __init__(self, leaves: Mapping[str, Any], truth: Any) -> None:
        self.truth = paths.named_truth(truth)
        self._values = [path for path in leaves if not paths.is_status(path)]
        self._statuses = [path for path in leaves if paths.is_status(path)]
        self._true = paths.true_values(self._values, self.truth)
        self._companions = paths.companions(leaves, self._true)
        self._state = {path: np.zeros((2, 0), np.int64) for path in self._statuses}

    def add(self, done: int, chunk: Arrays) -> None:
        for path in self._statuses:
            codes, counts = np.hstack([self._state[path], np.stack(np.unique(chunk[path], return_counts=True))])
            codes, place = np.unique(codes, return_inverse=True)
            self._state[path] = np.stack([codes, np.bincount(place, counts)]).astype(np.int64)
        for name, values, kept in self._series(chunk):
            new = moments.moments_of(values, kept)
            self._state[name] = np.array(moments.merged(self._moments(name), new) if name in self._state else new)

    def state(self, done: int) -> Arrays:
        return self._state

    def restore(self, state: Arrays) -> None:
        self._state = state

    def summary(self, record: dict[str, Any], results: Any = None) -> Summary:
        statistics = {}
        for path in self._values:
            truth = self._true.get(path, np.nan)
            mean, error, count = moments.mean(self._moments(path))
            mse = moments.mean_square(self._moments(path), truth)
            statistics[path] = Statistic(count, mean, error, mean - truth, mse.value, mse.error)
        known = {int(status): status for status in Status}
        statuses = {
            path: {known.get(code, code): n for code, n in self._state[path].T.tolist()} for path in self._statuses
        }
        return Summary(statistics, statuses, record, self.measures(), results)

    def measures(self) -> dict[str, dict[str, Measure]]:
        companions = {path for kinds in self._companions.values() for path in kinds.values()}
        found = {path: dict(self._measures_of(path)) for path in self._values if path not in companions}
        return found | {path: {"failed": moments.mean(self._moments(f"{path}:failed"))} for path in self._statuses}

    def _measures_of(self, path: str) -> Iterator[tuple[str, Measure]]:
        own = self._moments(path)
        mean = moments.mean(own)
        yield "mean", mean
        yield "empirical_se", moments.deviation(own)
        if path in self._true:
            yield "bias", mean._replace(value=mean.value - self._true[path])
            yield "mse", moments.mean_square(own, self._true[path])
        if error := self._companions.get(path, {}).get("error"):
            yield "model_se", moments.root(moments.mean_square(self._moments(error), 0))
        if f"{path}:covered" in self._state:
            yield "coverage", moments.mean(self._moments(f"{path}:covered"))

    def _series(self, chunk: Arrays) -> Iterator[tuple[str, np.ndarray, Any]]:
        """Each thing that is averaged: its name, its values, and which of them count."""
        for path in self._values:
            yield path, chunk[path], paths.successes(path, chunk)
        for path in self._statuses:
            yield f"{path}:failed", failed(chunk[path]).reshape(len(chunk[path]), -1).mean(1), True
        for path, kinds in self._companions.items():
            if path in self._true and {"lower", "upper"} <= kinds.keys():
                lower, upper = chunk[kinds["lower"]], chunk[kinds["upper"]]
                kept = paths.successes(kinds["lower"], chunk)
            elif path in self._true and "error" in kinds:
                lower, upper = (chunk[path] + side * _WALD * chunk[kinds["error"]] for side in (-1, 1))
                kept = paths.successes(path, chunk)
            else:
                continue
            yield f"{path}:covered", (lower <= self._true[path]) & (self._true[path] <= upper), kept

    def _moments(self, name: str) -> Moments:
        return Moments(*self._state[name])


def summary_of(results: Any, truth: Any = None) -> Summary:
    """What `summarize` would give with `keep`, for results that `run` has stacked. Its record is empty.

    Args:
        results: A pytree of arrays, with replicates on their first axis.
        truth: As for `summarize`.
    """
    arrays = {path: np.asarray(leaf) for path, leaf in paths.by_path(results).items()}
    tally = Totals({path: values[0] for path, values in arrays.items()}, truth)
    tally.add(0, arrays)
    return tally.summary({}, results)
