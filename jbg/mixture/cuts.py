"""Squares parted at a threshold, and the criterion there. Samples are on the first axis and replicates on the last."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jbg._backend import folding
from jbg._backend.elementary import bits_of, log, log_near_one

SHORT = 150  # the most samples for which sorting is the fastest way to the best split


class Split(NamedTuple):
    """The number of spikes, and a value that they reach and the others do not exceed."""

    spikes: Array
    cutoff: Array


class Cut(NamedTuple):
    """A threshold, how many squares reach it, their sum, and the sum of the others."""

    threshold: Any
    spikes: Any
    above: Any
    below: Any


def cut_at(values: Array, threshold: Array) -> Cut:
    return Cut(threshold, *folding.fold(jnp.add, _sides, values, threshold))


def _sides(values: Array, threshold: Array) -> tuple[Array, Array, Array]:
    spikes = values >= threshold
    return spikes.astype(bits_of(values).dtype), jnp.where(spikes, values, 0), jnp.where(spikes, 0, values)


def excess_of(size: int, count: Any, rest: Any, above: Array, below: Array) -> Array:
    """L″_N − ln r̂_z. In a long sample each logarithm near 0 comes from the small complement."""
    share, rest = (jnp.asarray(number, above.dtype) / size for number in (count, rest))
    if size <= SHORT:
        scale = 1 / (above[0] + below[0])
        logs = [log(part) for part in (above * scale, below * scale, share, rest)]
    else:
        parts = jnp.stack(jnp.broadcast_arrays(above / (above + below), below / (above + below), share, rest))
        logs = list(log_near_one(parts, -jnp.stack([parts[1], parts[0], parts[3], parts[2]])))
    return share * (logs[0] - 3 * logs[2]) + rest * (logs[1] - 3 * logs[3])
