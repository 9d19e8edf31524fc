"""Vectors and symmetric matrices over the sites in play, with replicates on the last axis.

Site k is in slot k modulo the ring's size, so that the shift of equation (2) moves no data.
"""

import functools
import operator

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbg._backend import batching
from jbg._backend.compiling import LIBRARY_SIZE, single_kernel, sum_needs_library
from jbg._backend.devices import CPU_LANES, MOST_UNROLLED, VECTOR, on_cpu
from jbg._numerics import arrays

_MOST_LANE_BYTES = 6400  # of one replicate's matrix; past this the lanes no longer fit in the cache


def chunk_width(sites: int, taps: int, dtype: np.dtype) -> int:
    """Short wavelets vectorise over replicates, and long ones over their own taps."""
    short = taps**2 * dtype.itemsize <= _MOST_LANE_BYTES
    return batching.chunk_width(2 * sites * (taps + 4), CPU_LANES if short else 1)


def gradient_width(sites: int, taps: int) -> int:
    """A gradient keeps every step's matrix, and sums over the lanes' matrices, which a single kernel must hold."""
    return batching.chunk_width(2 * sites * taps**2, CPU_LANES if taps**2 * CPU_LANES < LIBRARY_SIZE else 1)


def of_taps(wavelet: Array) -> Array:
    """The taps as a sample meets its sites, oldest first, filling whole vector registers."""
    alone = wavelet.shape[1] == 1 and len(wavelet) > 4 and on_cpu()
    return arrays.pad(wavelet[::-1], 0, -len(wavelet) % VECTOR if alone else 0)


def at_slot(slot: Array, size: int) -> Array:
    return (jnp.arange(size) == slot)[:, None]


def turned(twice: Array, slot: Array) -> Array:
    """A ring, given twice over, with its first entry moved to `slot`."""
    size = len(twice) // 2
    return lax.dynamic_slice_in_dim(twice, size - slot, size, allow_negative_indices=False)


@single_kernel
def times_turned(symmetric: Array, twice: Array, slot: Array) -> Array:
    return times(symmetric, turned(twice, slot))


def with_row(symmetric: Array, row: Array, slot: Array) -> Array:
    return with_slice(with_slice(symmetric, row, slot, 0), row, slot, 1)


def with_slice(matrix: Array, values: Array, slot: Array, axis: int) -> Array:
    if not on_cpu():  # There an update in place is a launch of its own, whereas a mask joins its neighbours.
        return jnp.where(
            lax.broadcasted_iota(slot.dtype, matrix.shape, axis) == slot, jnp.expand_dims(values, axis), matrix
        )
    return lax.dynamic_update_index_in_dim(matrix, values, slot, axis, allow_negative_indices=False)


def after(slot: Array, size: int) -> Array:
    return jnp.where(slot == size - 1, 0, slot + 1)


def before(slot: Array, size: int) -> Array:
    return jnp.where(slot == 0, size - 1, slot - 1)


def inner(left: Array, right: Array) -> Array:
    if left.shape[1] == 1 and on_cpu():
        return arrays.matmul(left[:, 0], right[:, 0])[None]
    return _total(left * right)


def times(symmetric: Array, vector: Array) -> Array:
    vector = vector.reshape(symmetric.shape[1:])
    if vector.shape[1] == 1 and on_cpu():
        return arrays.matmul(vector[:, 0], symmetric[..., 0])[:, None]
    if sum_needs_library(symmetric) and symmetric[..., 0].nbytes <= _MOST_LANE_BYTES:
        return functools.reduce(operator.add, map(operator.mul, symmetric, vector, strict=True))
    return _total(symmetric * vector[:, None])


def _total(terms: Array) -> Array:
    """The sum over the ring. For a reduction, an accelerator would transpose the terms in a launch of its own."""
    if on_cpu() or len(terms) > MOST_UNROLLED:
        return jnp.sum(terms, 0)
    return functools.reduce(operator.add, terms)
