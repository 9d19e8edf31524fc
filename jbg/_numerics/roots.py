"""Roots of small systems, and their derivatives by the implicit function theorem.

Unknowns are on the first axis. Any further axes hold independent problems.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg._numerics import arrays


def solve(matrix: Any, right: Any) -> Array:
    """A system of up to three equations, by Cramer's rule. A singular one gives 0."""
    size, scale = len(right), arrays.divide(1, determinant(matrix))
    return jnp.stack([sum(_cofactor(matrix, i, j) * scale * right[i] for i in range(size)) for j in range(size)])


def determinant(matrix: Any) -> Any:
    return sum(matrix[0][j] * _cofactor(matrix, 0, j) for j in range(len(matrix))) if len(matrix) else 1


def jacobian(function: Callable[[Array], Array], point: Array) -> tuple[Array, Array]:
    """A function's value, and its matrix of derivatives on the first two axes."""
    value, linear = jax.linearize(function, point)
    units = jnp.eye(len(point), dtype=point.dtype).reshape(len(point), len(point), *[1] * (point.ndim - 1))
    return value, jax.vmap(linear, out_axes=1)(units + jnp.zeros_like(point))


def implicit(residual: Callable[[Array, Any], Array], root: Array, given: Any) -> Array:
    """`root`, which solves residual(root, given) = 0, as a differentiable function of `given`."""

    @jax.custom_jvp
    def solution(root: Array, given: Any) -> Array:
        return root

    @solution.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        root, given = solution(*primals), primals[1]
        _, matrix = jacobian(lambda point: residual(point, given), root)
        return root, -solve(matrix, jax.jvp(lambda given: residual(root, given), (given,), tangents[1:])[1])

    return solution(lax.stop_gradient(root), given)


def bisect(function: Callable[[Array], Array], below: Array, above: Array) -> Array:
    """Where a function crosses zero, given points at which it is below and above."""

    def halve(bracket: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        middle = (bracket[0] + bracket[1]) / 2
        return arrays.select(function(middle) < 0, (middle, bracket[1]), (bracket[0], middle)), None

    return lax.scan(halve, (below, above), length=jnp.finfo(below.dtype).nmant)[0][0]


def _cofactor(matrix: Any, row: int, column: int) -> Any:
    size = len(matrix)
    minor = [[matrix[i][j] for j in range(size) if j != column] for i in range(size) if i != row]
    return (-1) ** (row + column) * determinant(minor)
