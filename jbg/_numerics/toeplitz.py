"""Symmetric positive definite Toeplitz matrices, each given by its first row."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jbg._numerics import arrays


class _Levinson(NamedTuple):
    """The solutions for the first few equations: of the last unit vector, also reversed, and of the right side."""

    backward: Array
    forward: Array
    solution: Array


def matrix(row: Array) -> Array:
    return arrays.sliding(jnp.concatenate([row[:0:-1], row]), len(row))[::-1]


def solve(row: Array, right: Array, count: Array | None = None) -> Array:
    """Levinson's recursion. It takes O(L²), and unlike a Cholesky factor can be part of a single kernel.

    With `count`, it solves only that many leading equations, and leaves the other unknowns 0.
    """
    size = len(row)
    reversed_row = arrays.pad(row[::-1], 0, size)

    def extend(index: Array, known: _Levinson) -> _Levinson:
        equation = arrays.cut(reversed_row, size - 1 - index, size)
        error = arrays.matmul(equation, known.forward)
        delayed = arrays.pad(known.backward, 1, -1)
        backward = (delayed - error * known.forward) / (1 - error**2)
        forward = (known.forward - error * delayed) / (1 - error**2)
        shortfall = arrays.at(right, index) - arrays.matmul(equation, known.solution)
        return _Levinson(backward, forward, known.solution + shortfall * backward)

    first = arrays.pad(1 / row[:1], 0, size - 1)
    count = jnp.int32(size) if count is None else count
    return lax.fori_loop(jnp.int32(1), count, extend, _Levinson(first, first, right[0] * first)).solution
