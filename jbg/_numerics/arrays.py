"""Array operations in the forms that XLA runs fastest, and ones that keep gradients finite."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbg._backend.batching import each
from jbg._backend.compiling import single_kernel
from jbg._backend.devices import MOST_UNROLLED, on_cpu, unrolling
from jbg._backend.elementary import bits_of

_TAPS_A_BLOCK = 40


def matmul(left: Array, right: Array) -> Array:
    """A full-precision product: by default a GPU would round the operands to ten bits."""
    # A CPU's default is full. Asked for the highest, newer XLA takes a scalar loop, which is ten times as slow.
    return jnp.matmul(left, right, precision=lax.Precision.DEFAULT if on_cpu() else lax.Precision.HIGHEST)


def pad(values: Array, before: int, after: int, axis: int = 0) -> Array:
    """Zeros at the ends of one axis; a negative count cuts instead."""
    widths = [(0, 0, 0)] * values.ndim
    widths[axis] = (before, after, 0)
    return lax.pad(values, jnp.zeros((), values.dtype), widths)


def solve_definite(matrix: Array, right: Array) -> Array:
    """Gauss-Jordan elimination of a small positive definite system.

    Batched LAPACK calls wait on XLA's threads, and can deadlock when every core runs a device.
    """

    def eliminate(index: Array, system: Array) -> Array:
        row = at(system, index) / at(at(system, index), index)
        column = at(system.T, index)[:, None]
        return jnp.where((jnp.arange(len(right)) == index)[:, None], row, system - column * row)

    system = jnp.column_stack([matrix, right])
    return lax.fori_loop(0, len(right), eliminate, system, unroll=unrolling(MOST_UNROLLED))[:, -1]


def correlate(values: Array, taps: Array, axis: int = 0, unroll: int = _TAPS_A_BLOCK) -> Array:
    """out[k] = Σ taps[i] · values[k + i] along `axis`, wherever all the taps fit. Other axes broadcast.

    It runs faster and compiles more slowly as `unroll` grows.
    """
    # As its own kernel, so that XLA recomputes neither the input for each tap nor the output for each user.
    return _correlator(axis, unroll)(values, taps)


@functools.cache
def _correlator(axis: int, unroll: int) -> Callable[[Array, Array], Array]:
    return single_kernel(functools.partial(_correlate, axis=axis, unroll=unroll))


def _correlate(values: Array, taps: Array, axis: int, unroll: int) -> Array:
    width = taps.shape[axis]
    count = values.shape[axis] - width + 1
    if width <= unroll:
        terms = (
            lax.slice_in_dim(taps, i, i + 1, axis=axis) * lax.slice_in_dim(values, i, i + count, axis=axis)
            for i in range(width)
        )
        return functools.reduce(operator.add, terms)

    blocks = -(-width // unroll)
    block = -(-width // blocks)
    values, taps = (pad(array, 0, blocks * block - width, axis) for array in (values, taps))

    def part(start: Array | int) -> Array:
        near = lax.dynamic_slice_in_dim(values, start, count + block - 1, axis)
        return correlate(near, lax.dynamic_slice_in_dim(taps, start, block, axis), axis)

    zeros = jnp.zeros_like(jax.eval_shape(part, 0))
    return lax.scan(lambda total, start: (total + part(start), None), zeros, block * jnp.arange(blocks))[0]


def convolve(signal: Array, wavelet: Array, axis: int = 0) -> Array:
    """Hx: the "valid" convolution, from sites to samples."""
    return correlate(signal, jnp.flip(wavelet, axis), axis)


def back_project(samples: Array, wavelet: Array, axis: int = 0) -> Array:
    """Hᵀy: the transpose of `convolve`, from samples to sites."""
    reach = wavelet.shape[axis] - 1
    return correlate(pad(samples, reach, reach, axis), wavelet, axis)


def sliding(values: Array, width: int) -> Array:
    """Every run of `width` neighbours in a vector, one a row."""
    starts = lax.iota(jnp.int32, len(values) - width + 1)
    return jax.vmap(lambda start: lax.dynamic_slice_in_dim(values, start, width))(starts)


def shift(values: Array, lag: Array | int) -> Array:
    """A vector moved later by `lag`, with zeros coming in."""
    size = len(values)
    return lax.dynamic_slice_in_dim(pad(values, size, size), size - lag, size)


def divide(numerator: Any, denominator: Any) -> Array:
    """The quotient, or 0 where the denominator is 0, with finite derivatives there."""
    nonzero = denominator != 0
    return jnp.where(nonzero, numerator / jnp.where(nonzero, denominator, 1), 0)


def unit_of(magnitude: Array) -> Array:
    """A power of two near `magnitude`. Dividing by it is exact, and it is constant to `grad`."""
    magnitude = lax.stop_gradient(magnitude)
    usable = jnp.isfinite(magnitude) & (magnitude >= jnp.finfo(magnitude.dtype).tiny)
    mantissa = jnp.finfo(magnitude.dtype).nmant
    bits = bits_of(jnp.where(usable, magnitude, 1))
    return lax.bitcast_convert_type((bits >> mantissa) << mantissa, magnitude.dtype)


def select(condition: Array, chosen: Any, otherwise: Any) -> Any:
    """`where` over two pytrees."""
    return jax.tree.map(lambda left, right: jnp.where(condition, left, right), chosen, otherwise)


def sqrt(values: Array) -> Array:
    """The square root, with a derivative of 0 at 0 rather than NaN."""
    zero = values == 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, values)))


def times_log(factor: Array, values: Array) -> Array:
    """factor · ln(values), which is 0 where the factor is, derivatives included."""
    return factor * jnp.log(jnp.where(factor == 0, 1, values))


def short_max(values: Array) -> Array:
    """The maximum of a short vector with no negative entry, inline. Such floats order as their bits do."""
    return lax.bitcast_convert_type(jnp.max(bits_of(values)), values.dtype)


def moving_sum(values: Array, reach: int) -> Array:
    """The sum of each entry of the first axis and those within `reach` of it, by doubling, so without cancellation."""
    return _moving(jnp.add, values, reach)


def moving_max(values: Array, reach: int) -> Array:
    """The same for the maximum, or 0 if that is greater."""
    return _moving(jnp.maximum, values, reach)


def _moving(combine: Callable[[Array, Array], Array], values: Array, reach: int) -> Array:
    count = len(values)
    width = 2 * reach + 1
    run = pad(values, reach, reach)
    total = jnp.zeros_like(values)
    taken = 0
    for bit in range(width.bit_length()):
        if width >> bit & 1:
            total = combine(total, run[taken : taken + count])
            taken = taken + (1 << bit)
        run = combine(run[: -(1 << bit)], run[1 << bit :])
    return total


def leaky_sums(values: Array, factor: Array) -> Array:
    """out[k] = values[k] + factor · out[k − 1]."""
    return single_kernel(_leaky_sums)(values, factor)


def _leaky_sums(values: Array, factor: Array) -> Array:
    return lax.scan(lambda total, value: (value + factor * total,) * 2, jnp.zeros_like(values[0]), values)[1]


def block_sums(values: Array, block: int) -> Array:
    """The sum of each run of `block` entries in turn. The last may be short."""
    return matmul(pad(values, 0, -len(values) % block).reshape(-1, block), jnp.ones(block, values.dtype))


def lagged_products(long: Array, short: Array) -> Array:
    """`correlate` for many taps and few outputs: out[k] = Σ short[i] · long[k + i]."""
    return single_kernel(_lagged_products)(long, short)


def _lagged_products(long: Array, short: Array) -> Array:
    lags = lax.iota(jnp.int32, len(long) - len(short) + 1)
    return each(lambda lag: matmul(cut(long, lag, len(short)), short), lags)


def autocorrelation(values: Array, lags: int) -> Array:
    """The sums of products of a vector with itself, at this many lags from 0 on."""
    return lagged_products(pad(values, 0, lags - 1), values)


def at(values: Array, index: Array | int, axis: int = 0) -> Array:
    """One slice across `axis`, at an index known to be in range."""
    return lax.dynamic_index_in_dim(values, index, axis, keepdims=False, allow_negative_indices=False)


def when(condition: Array, change: Callable[[Any], Any], state: Any) -> Any:
    """A loop of one turn or none. Unlike `lax.cond` it works in place, and under `vmap` runs only if some need it."""
    return lax.while_loop(
        lambda carry: carry[0], lambda carry: (jnp.array(False), change(carry[1])), (condition, state)
    )[1]


def replace(condition: Array, new: Any, old: Any) -> Any:
    """`select` for a large pytree. It copies, where `select` would compile a kernel for each leaf."""
    return when(condition, lambda _: new, old)


def put(values: Array, index: Array | int, entry: Any) -> Array:
    """`values` with one entry of the first axis replaced, at an index known to be in range."""
    entry = jnp.asarray(entry, values.dtype)
    return lax.dynamic_update_index_in_dim(values, entry, index, 0, allow_negative_indices=False)


def cut(values: Array, start: Array, length: int) -> Array:
    """A stretch of the first axis that is known to be in range."""
    return lax.dynamic_slice_in_dim(values, start, length, allow_negative_indices=False)


def paste(values: Array, start: Array, part: Array) -> Array:
    """`values` with a stretch replaced that is known to be in range."""
    return lax.dynamic_update_slice_in_dim(values, part, start, 0, allow_negative_indices=False)


def add_at(values: Array, start: Array, part: Array) -> Array:
    """`values` with `part` added to a stretch that is known to be in range."""
    return paste(values, start, cut(values, start, len(part)) + part)


def take(values: Any, indices: Array) -> Array:
    """Entries of the first axis, at indices known to be in range."""
    return jnp.asarray(values).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def running_sum(values: Array) -> Array:
    """The cumulative sums of a short vector, as a product: XLA's own are slow."""
    return matmul(jnp.asarray(np.tri(len(values)), values.dtype), values)


def choose(weights: Array, uniform: Array) -> Array:
    """An index of a short vector, drawn in proportion to its weights."""
    totals = running_sum(weights)
    return jnp.sum(totals[:-1] < uniform * totals[-1], dtype=jnp.int32)


def softmax(logs: Array, greedy: Array | bool = False) -> Array:
    """Probabilities from their logarithms; if `greedy`, all on the largest."""
    gaps = logs - jnp.max(logs)
    weights = jnp.where(greedy, gaps == 0, jnp.exp(gaps))
    return weights / jnp.sum(weights)
