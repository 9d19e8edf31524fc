"""What a study keeps of its replicates: all of them, or running moments that need no more memory."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jbg.status import Status, failed

Arrays = dict[str, np.ndarray]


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
    """A `Statistic` for each array of the result, and how often each status came up, both by path."""

    statistics: dict[str, Statistic]
    statuses: dict[str, dict[Status | int, int]]
    record: dict[str, Any]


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

    def restore(self, state: Arrays) -> None:
        self.add(
            0, {name: values[: len(self.arrays[name])].view(self.arrays[name].dtype) for name, values in state.items()}
        )


class Moments:
    """Counts, means and centred sums of squares, in float64, of each array and of its squared error.

    An array named `status` speaks for those beside and below it: where it is a failure they are left out.
    """

    kind = "summary"

    def __init__(self, leaves: Mapping[str, Any], truth: Any) -> None:
        truth = truth._asdict() if hasattr(truth, "_asdict") else {} if truth is None else truth
        truth = truth if isinstance(truth, Mapping) else {"value": truth}
        self.truth = truth = {name: np.asarray(value, float) for name, value in truth.items()}
        self._statuses = [name for name in leaves if name.rpartition(".")[2] == "status"]
        values = [name for name in leaves if name not in self._statuses]
        for ending in truth:
            if not any(_ends_with(name, ending) for name in values):
                raise ValueError(f"truth names {ending!r}, but the results are {', '.join(values)}")
        longest_first = sorted(truth, key=len, reverse=True)
        self._truth = {
            name: next((truth[end] for end in longest_first if _ends_with(name, end)), np.nan) for name in values
        }
        self._state = {name: np.zeros((5, *leaves[name].shape)) for name in values}
        self._state |= {name: np.zeros((2, 0), np.int64) for name in self._statuses}

    def add(self, done: int, chunk: Arrays) -> None:
        for name in self._statuses:
            codes, counts = np.hstack([self._state[name], np.stack(np.unique(chunk[name], return_counts=True))])
            codes, place = np.unique(codes, return_inverse=True)
            self._state[name] = np.stack([codes, np.bincount(place, counts)]).astype(np.int64)
        for name, truth in self._truth.items():
            values, state = chunk[name].astype(float), self._state[name]
            kept = np.broadcast_to(self._kept(name, chunk), values.shape)
            with np.errstate(invalid="ignore", divide="ignore"):
                state[1:3] = _merged(state[0], state[1], state[2], values, kept)
                state[3:5] = _merged(state[0], state[3], state[4], (values - truth) ** 2, kept)
            state[0] += kept.sum(0)

    def state(self, done: int) -> Arrays:
        return self._state

    def restore(self, state: Arrays) -> None:
        self._state = state

    def summary(self, record: dict[str, Any]) -> Summary:
        statistics = {}
        for name, truth in self._truth.items():
            count, mean, spread, mse, mse_spread = self._state[name]
            with np.errstate(invalid="ignore", divide="ignore"):
                error, mse_error = (np.sqrt(total / (count * (count - 1))) for total in (spread, mse_spread))
            mean, mse = (np.where(count > 0, value, np.nan)[()] for value in (mean, mse))
            statistics[name] = Statistic(count.astype(int), mean, error, mean - truth, mse, mse_error)
        known = {int(status): status for status in Status}
        statuses = {
            name: {known.get(code, code): n for code, n in self._state[name].T.tolist()} for name in self._statuses
        }
        return Summary(statistics, statuses, record)

    def _kept(self, name: str, chunk: Arrays) -> np.ndarray:
        kept, shape = np.array(True), chunk[name].shape
        for status in self._statuses:
            if name.startswith(status.removesuffix("status")):
                good = ~failed(chunk[status])
                good = good if shape[: good.ndim] == good.shape else good.reshape(len(good), -1).all(1)
                kept = kept & good.reshape(good.shape + (1,) * (len(shape) - good.ndim))
        return kept


def summary_of(results: Any, truth: Any = None) -> Summary:
    """What `summarize` would give, for results that `run` has stacked. Its record is empty."""
    arrays = {name: np.asarray(leaf) for name, leaf in by_path(results).items()}
    moments = Moments({name: values[0] for name, values in arrays.items()}, truth)
    moments.add(0, arrays)
    return moments.summary({})


def by_path(tree: Any) -> dict[str, Any]:
    """A pytree's leaves by their dotted paths. A bare array is "value"."""
    leaves = jax.tree.leaves_with_path(tree)
    named = {jax.tree_util.keystr(path, simple=True, separator=".") or "value": leaf for path, leaf in leaves}
    if not leaves or len(named) < len(leaves):
        raise ValueError("replicate_fn must return at least one array, and each under a path of its own")
    return named


def _ends_with(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")


def _merged(count: np.ndarray, mean: np.ndarray, spread: np.ndarray, values: np.ndarray, kept: np.ndarray) -> tuple:
    """The pairwise update of Chan, Golub and LeVeque."""
    added = kept.sum(0)
    new_mean = np.sum(values, 0, where=kept) / np.maximum(added, 1)
    step, share = np.where(added > 0, new_mean - mean, 0), added / np.maximum(count + added, 1)
    return mean + step * share, spread + np.sum((values - new_mean) ** 2, 0, where=kept) + step**2 * count * share
