"""What the dotted paths of a replicate's arrays say about them."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jbg._names import kinship
from jbg.status import failed

Arrays = dict[str, np.ndarray]

_KINDS = {"standard_errors": "error", "standard_error": "error", "lower": "lower", "upper": "upper"}


def by_path(tree: Any) -> dict[str, Any]:
    """A pytree's leaves by their dotted paths. A bare array is "value"."""
    leaves = jax.tree.leaves_with_path(tree)
    named = {jax.tree_util.keystr(path, simple=True, separator=".") or "value": leaf for path, leaf in leaves}
    if not leaves or len(named) < len(leaves):
        raise ValueError("replicate_fn must return at least one array, and each under a path of its own")
    return named


def ends_with(path: str, ending: str) -> bool:
    return f".{path}".endswith(f".{ending}")


def is_status(path: str) -> bool:
    return ends_with(path, "status")


def successes(path: str, arrays: Arrays) -> np.ndarray:
    """Where an array counts: no `status` beside or above it is a failure."""
    shape = arrays[path].shape
    kept = np.array(True)
    for status in filter(is_status, arrays):
        if path.startswith(status.removesuffix("status")):
            good = ~failed(arrays[status])
            good = good if shape[: good.ndim] == good.shape else good.reshape(len(good), -1).all(1)
            kept = kept & good.reshape(good.shape + (1,) * (len(shape) - good.ndim))
    return np.broadcast_to(kept, shape)


def named_truth(truth: Any) -> Arrays:
    truth = truth._asdict() if hasattr(truth, "_asdict") else {} if truth is None else truth
    truth = truth if isinstance(truth, Mapping) else {"value": truth}
    return {name: np.asarray(value, float) for name, value in truth.items()}


def true_values(paths: list[str], truth: Arrays) -> Arrays:
    """The true value of each path that has one. An estimate's is not that of its standard error or its interval."""

    def matches(path: str, ending: str) -> bool:
        return ends_with(path, ending) and not _KINDS.keys() & set(path.removesuffix(ending).split("."))

    for ending in truth:
        if not any(ends_with(path, ending) for path in paths):
            raise ValueError(f"truth names {ending!r}, but the results are {', '.join(paths)}")
    shortest_first = sorted(truth, key=len)
    return {path: truth[ending] for path in paths for ending in shortest_first if matches(path, ending)}


def companions(leaves: Mapping[str, Any], with_truth: Iterable[str]) -> dict[str, dict[str, str]]:
    """For each estimate, the paths of its "error", its "lower" bound and its "upper" one, if it has them."""
    estimates = [path for path in leaves if not _KINDS.keys() & set(path.split(".")) and not is_status(path)]
    found: dict[str, dict[str, str]] = {}
    for path, leaf in leaves.items():
        parts = path.split(".")
        if (place := next((index for index, part in enumerate(parts) if part in _KINDS), None)) is None:
            continue
        ending = ".".join(parts[place + 1 :])
        named = [name for name in estimates if (ends_with(name, ending) if ending else name in with_truth)]
        shared = {name: kinship(name.split("."), parts) for name in named}
        nearest = [name for name in named if shared[name] == max(shared.values())]
        if len(nearest) == 1 and leaves[nearest[0]].shape == leaf.shape:
            found.setdefault(nearest[0], {})[_KINDS[parts[place]]] = path
    return found


def estimators(paths: Iterable[str]) -> set[str]:
    """The first parts of paths that have a status of their own, or hold the same things as another."""
    split = [path.split(".", 1) for path in paths if "." in path and path.split(".")[0] not in _KINDS]
    return {
        first
        for first, rest in split
        if is_status(rest) or any(other != first and same == rest for other, same in split)
    }
