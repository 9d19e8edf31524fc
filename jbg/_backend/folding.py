"""Sums and extremes over the first axis, by elementwise steps that XLA vectorises. On a CPU its own are slower."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg._backend.compiling import single_kernel
from jbg._backend.devices import CPU_LANES, on_cpu

_DEPTH = 8  # rows combined in registers before they meet the running result
_MOST_STEPS = 2048  # Longer runs of additions would cost a float32 sum its accuracy.

Combine = Callable[[Array, Array], Array]


def total(values: Array) -> Array:
    return fold(jnp.add, _itself, values)


def greatest(values: Array) -> Array:
    return fold(greater, _itself, values)


def least(values: Array) -> Array:
    return fold(lesser, _itself, values)


def running_sums(values: Array, short: bool) -> tuple[Array, Array]:
    """The sum down to each row, and of those after it. The second, as a difference, could round to nothing."""
    zero = jnp.zeros_like(values[0])
    if not short or not on_cpu():
        return lax.cumsum(values), jnp.concatenate([lax.cumsum(values, reverse=True)[1:], zero[None]])
    whole, below = lax.scan(lambda total, row: (total + row, total), zero, values, reverse=True)
    return whole - below, below


def greater(left: Array, right: Array) -> Array:
    """`jnp.maximum` without its care for NaN, which makes it one instruction."""
    return jnp.where(left > right, left, right)


def lesser(left: Array | float, right: Array) -> Array:
    return jnp.where(left < right, left, right)


def fold(combine: Combine, term: Callable[..., Any], values: Array, *shared: Array) -> Any:
    """Combine term(row, *shared) over the rows of `values`. The term is elementwise, and may be a tuple.

    `combine` is `jnp.add`, `greater` or `lesser`.
    """
    if not on_cpu():  # An accelerator's own reductions are parallel, where these steps are not.
        reduction: Any = {jnp.add: jnp.sum, greater: jnp.max, lesser: jnp.min}[combine]
        return jax.tree.map(lambda terms: reduction(terms, 0), term(values, *shared))
    return _folder(combine, term)(values, *shared)


def _abreast(values: Array) -> int:
    """How many rows are laid side by side, to fill the vector registers and to shorten the run."""
    wanted = max(CPU_LANES // values[0].size, len(values) // (_DEPTH * _MOST_STEPS))
    return 1 << max(min(wanted, len(values) // _DEPTH), 1).bit_length() - 1


@functools.cache
def _folder(combine: Combine, term: Callable[..., Any]) -> Callable[..., Any]:
    return single_kernel(functools.partial(_fold, combine, term))


def _fold(combine: Combine, term: Callable[..., Any], values: Array, *shared: Array) -> Any:
    def combined(rows: Array, shared: Any) -> Any:
        terms = (term(lax.index_in_dim(rows, i, keepdims=False), *shared) for i in range(len(rows)))
        return functools.reduce(functools.partial(jax.tree.map, combine), terms)

    abreast = _abreast(values)
    steps, rest = divmod(len(values), _DEPTH * abreast)
    if abreast == 1 and steps < 2:
        return combined(values, shared)
    flat = values.ravel()
    block = _DEPTH * abreast * values[0].size
    tiled = lax.optimization_barrier([jnp.broadcast_to(a, (abreast, *values.shape[1:])).ravel() for a in shared])

    def part(index: Array) -> Any:
        rows = lax.dynamic_slice_in_dim(flat, index * block, block, allow_negative_indices=False)
        return combined(rows.reshape(_DEPTH, -1), tiled)

    # An extreme may meet the first row twice, and a sum starts from nothing.
    first = term(flat[: block // _DEPTH], *tiled)
    start = jax.tree.map(jnp.zeros_like, first) if combine is jnp.add else first
    running = lax.fori_loop(0, steps, lambda index, running: jax.tree.map(combine, running, part(index)), start)
    return jax.tree.map(
        lambda part, tail: _fold(combine, _itself, jnp.concatenate([part.reshape(abreast, *values.shape[1:]), tail])),
        running,
        term(values[len(values) - rest :], *shared),
    )


def _itself(values: Array) -> Array:
    return values
