"""A study's settings: how they are recorded, and which of them a compiled program can take as arguments."""

import functools
import itertools
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr

from jbg._backend import compiling

_EXACT_WHOLE = 1 << 24  # in float32


class Cell(NamedTuple):
    """The settings that a replicate function gets, and the same as JSON gives them back."""

    values: dict[str, Any]
    labels: dict[str, Any]


def cell_of(settings: Mapping[str, Any] | None) -> Cell:
    values = dict(settings or {})
    return Cell(values, {name: _label(value) for name, value in values.items()})


def cells_of(grid: Mapping[str, Iterable[Any]]) -> list[Cell]:
    """Every combination of the levels, the last factor varying fastest."""
    if not isinstance(grid, Mapping):
        raise ValueError("grid must map each setting's name to its levels")
    combinations = itertools.product(*(_levels(name, levels) for name, levels in grid.items()))
    return [
        Cell(*({name: pair[side] for name, pair in zip(grid, pairs, strict=True)} for side in (0, 1)))
        for pairs in combinations
    ]


def text_of(labels: Any) -> str:
    return json.dumps(labels, sort_keys=True)


def as_argument(value: Any) -> Any:
    """A setting as floats that a program can take, or None if it is anything else or they would not hold it."""
    leaves = jax.tree.leaves(value)
    limits = np.finfo(jax.dtypes.canonicalize_dtype(float))

    def holds(leaf: Any) -> bool:
        if isinstance(leaf, int | np.integer):
            return not isinstance(leaf, bool) and abs(int(leaf)) < _EXACT_WHOLE
        if not isinstance(leaf, float | np.floating | np.ndarray | jax.Array):
            return False
        if not jnp.issubdtype(getattr(leaf, "dtype", float), jnp.floating):
            return False
        size = np.abs(np.asarray(leaf, float))
        return bool(np.all((size == 0) | ((size > limits.tiny**0.5) & (size < limits.max**0.5))))

    if not leaves or not all(map(holds, leaves)):
        return None
    return jax.tree.map(lambda leaf: float(leaf) if isinstance(leaf, int | np.integer) else leaf, value)


def widest_trace(trace: Callable[[list[str]], Any], cell: Cell) -> tuple[list[str], Any]:
    """The settings that can be arguments, and trace(their names). The others are constants of the program."""
    chosen: list[str] = []
    constant = widest = trace(chosen)
    for name, value in cell.values.items():
        if as_argument(value) is None:
            continue
        try:
            traced = trace([*chosen, name])
        except Exception:  # A function may need a plain number in any way. Its other faults came up in the first trace.
            continue
        if _signature(traced) == _signature(constant):
            chosen.append(name)
            widest = traced
    return chosen, widest


def _signature(traced: Any) -> tuple:
    """What changes if a function takes a setting for a whole number rather than for a quantity."""
    results = [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(traced.out_info)]
    return jax.tree.structure(traced.out_info), results, _roundings(traced.jaxpr.jaxpr)


def _roundings(jaxpr: Jaxpr) -> int:
    """How many operations make a whole number of a float, or take its remainder."""

    def rounds(equation: Any) -> bool:
        if equation.primitive.name not in ("convert_element_type", "rem"):
            return False
        to_whole = equation.primitive.name == "rem" or jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.integer)
        return to_whole and jnp.issubdtype(equation.invars[0].aval.dtype, jnp.floating)

    return sum(map(rounds, compiling.equations(jaxpr)))


def _levels(name: str, levels: Any) -> list[tuple[Any, Any]]:
    """A factor's values with their labels. A mapping of functions gives them names."""
    if isinstance(levels, str) or not isinstance(levels, Iterable):
        raise ValueError(f"grid must give {name!r} a list of levels, not {levels!r}")
    if isinstance(levels, Mapping) and all(map(callable, levels.values())):
        return [(function, _label(label)) for label, function in levels.items()]
    pairs = [(level, _label(level)) for level in levels]
    names = [text_of(label) for level, label in pairs if callable(level)]
    if len(set(names)) < len(names):
        raise ValueError(f"two functions of {name!r} have one name; give them as a mapping from names to functions")
    return pairs


def _label(value: Any) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, functools.partial):
            keywords = [f"{name}={_label(given)}" for name, given in value.keywords.items()]
            return f"{plain(value.func)}({', '.join([*(str(_label(given)) for given in value.args), *keywords])})"
        return getattr(value, "__name__", type(value).__name__) if callable(value) else value.tolist()

    try:
        return json.loads(json.dumps(value, default=plain))
    except (AttributeError, TypeError) as error:
        raise ValueError("settings must hold only numbers, text, functions, arrays, and lists of them") from error
