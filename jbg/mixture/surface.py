"""The mixture's log likelihood and its derivatives, for squares that average 1.

A point is logit(rate) and the logarithms of the wide and the narrow variance. Samples are on the first axis and
replicates on the last.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jbg._backend import folding
from jbg._backend.elementary import log
from jbg._numerics import roots


class Sums(NamedTuple):
    """With γ a sample's chance of being a spike and s its square, means of: ln p less that of one Gaussian;
    γ, γs, 1 − γ and (1 − γ)s; and γ(1 − γ) times 1, s and s²."""

    gain: Array
    wide: Array
    wide_power: Array
    narrow: Array
    narrow_power: Array
    doubt: Array
    doubt_1: Array
    doubt_2: Array


def mean(values: Array) -> Array:
    return folding.total(values) / len(values)


def log_odds(point: Array) -> tuple[Array, Array]:
    """A sample's log odds of being a spike, as an intercept and a slope in its square."""
    return point[0] + (point[2] - point[1]) / 2, (jnp.exp(-point[2]) - jnp.exp(-point[1])) / 2


def wide_gain(point: Array) -> Array:
    """`gain` if every sample were a spike."""
    return -jax.nn.softplus(-point[0]) - (point[1] + jnp.exp(-point[1]) - 1) / 2


def gain(point: Array, values: Array) -> Array:
    """The mean of ln p, less that of one Gaussian."""
    intercept, slope = log_odds(point)
    odds = intercept + slope * values
    return wide_gain(point) + mean(jnp.maximum(-odds, 0) + log(1 + jnp.exp(-jnp.abs(odds))))


def sums_at(point: Array, values: Array) -> Sums:
    intercept, slope = log_odds(point)
    against = jnp.exp(jnp.minimum(-intercept - slope * values, 60))
    wide = 1 / (1 + against)
    narrow, doubt = against * wide, against * wide * wide
    terms = (wide, wide * values, narrow, narrow * values, doubt, doubt * values, doubt * values * values)
    return Sums(gain(point, values), *map(mean, terms))


def score(point: Array, sums: Sums) -> Array:
    wide, narrow = sums.wide_power * jnp.exp(-point[1]), sums.narrow_power * jnp.exp(-point[2])
    on_rate = sums.wide * jax.nn.sigmoid(-point[0]) - sums.narrow * jax.nn.sigmoid(point[0])
    return jnp.stack([on_rate, (wide - sums.wide) / 2, (narrow - sums.narrow) / 2])


def information(point: Array, sums: Sums, damping: Array | float = 0.0) -> list[list[Array]]:
    """Louis's identity: the complete information less the missing part. Damping toward 1 keeps only the
    first, which makes a Newton step an EM step."""
    wide, narrow, one = jnp.exp(-point[1]) / 2, jnp.exp(-point[2]) / 2, jnp.ones_like(point[0])
    complete = (
        jax.nn.sigmoid(point[0]) * jax.nn.sigmoid(-point[0]),
        sums.wide_power * wide,
        sums.narrow_power * narrow,
    )
    # The derivatives of a sample's log odds, each as an intercept and a slope in its square.
    lines = ((one, 0 * one), (-one / 2, wide), (one / 2, -narrow))

    def entry(i: int, j: int) -> Array:
        (a, b), (c, d) = lines[i], lines[j]
        missing = a * c * sums.doubt + (a * d + b * c) * sums.doubt_1 + b * d * sums.doubt_2
        return (complete[i] if i == j else 0) - (1 - damping) * missing

    return [[entry(i, j) for j in range(3)] for i in range(3)]


def is_definite(matrix: Any) -> Array:
    minors = [roots.determinant([row[:size] for row in matrix[:size]]) > 0 for size in (1, 2, 3)]
    return minors[0] & minors[1] & minors[2]
