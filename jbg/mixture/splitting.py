"""The best split of the squares into spikes and noise: the minimum of equation (6).

Samples are on the first axis and replicates on the last. XLA's own sort is slow on a CPU, so short
samples go through a sorting network, and long ones are mostly ruled out before any sorting.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbg.core import arrays, batching
from jbg.core.compiling import single_kernel
from jbg.mixture.model import LONG

_OCTAVES = 48  # of z² that get bins of their own; anything smaller shares the last


class Split(NamedTuple):
    """The number of spikes, and the least square among them."""

    spikes: Array
    cutoff: Array


def best_split(values: Array, least: int) -> Split:
    """The best of the splits with `least` to N − 1 spikes, for squares from 0 to 4."""
    size, width = values.shape
    if size >= LONG and width == 1 and batching.on_cpu():
        return _pruned(values, least)
    return _among_all(values, least)


def _excess(size: int, count: Array, above: Array, below: Array) -> Array:
    """L″_N − ln r̂_z. In a long sample each logarithm near 0 comes from the small complement."""
    whole = above + below
    if size < LONG:
        share = count.astype(above.dtype) / size
        spread = share * jnp.log(above) + (1 - share) * jnp.log(below) - jnp.log(whole[0])
        return spread - 3 * (share * jnp.log(share) + (1 - share) * jnp.log(1 - share))

    def term(count: Array, rest: Array, total: Array, others: Array) -> Array:
        share, part = count.astype(total.dtype) / size, total / whole
        log_part = jnp.where(part < 0.5, jnp.log(part), jnp.log1p(-others / whole))
        log_share = jnp.where(share < 0.5, jnp.log(share), jnp.log1p(-rest.astype(total.dtype) / size))
        return jnp.where(count > 0, share * (log_part - 3 * log_share), 0)

    return term(count, size - count, above, below) + term(size - count, count, below, above)


def _choose(size: int, least: int, descending: Array, count: Array, above: Array, below: Array) -> Split:
    """The best of no spikes, and of each split that has one of `descending` as its least spike."""
    excess = jnp.where((count < size) & (descending > 0), _excess(size, count, above, below), jnp.inf)
    lowest = arrays.least(excess)
    best = excess == lowest
    count = arrays.least(jnp.where(best, count, size))
    cutoff = arrays.greatest(jnp.where(best, descending, 0))
    some = (lowest < 0) if least == 0 else jnp.isfinite(lowest)
    return Split(jnp.where(some, count, 0), jnp.where(some, cutoff, jnp.inf))


def _among_all(values: Array, least: int) -> Split:
    size = len(values)
    descending = _sorted(values)
    above, below = _running_sums(descending)
    return _choose(size, least, descending, jnp.arange(1, size + 1, dtype=jnp.int32)[:, None], above, below)


def _running_sums(descending: Array) -> tuple[Array, Array]:
    """The sum down to each entry, and of those after it. A difference of sums could round to nothing."""
    if len(descending) >= LONG or not batching.on_cpu():
        return lax.cumsum(descending), arrays.pad(lax.cumsum(descending, reverse=True), -1, 1)

    def scans(descending: Array) -> tuple[Array, Array]:
        zero = jnp.zeros_like(descending[0])
        above = lax.scan(lambda total, row: (total + row, total + row), zero, descending)[1]
        return above, lax.scan(lambda total, row: (total + row, total), zero, descending, reverse=True)[1]

    return single_kernel(scans)(descending)


def _sorted(values: Array) -> Array:
    """Descending along the first axis. Squares order as their bits do, and integers compare faster."""
    size, width = values.shape
    bits = lax.bitcast_convert_type(values, np.dtype(f"int{8 * values.dtype.itemsize}"))
    if size == 1 or size >= LONG or width < 8:
        return lax.bitcast_convert_type(lax.sort(bits, 0, is_stable=False)[::-1], values.dtype)

    def layer(bits: Array, partners: Array) -> tuple[Array, None]:
        other = bits.at[partners].get(mode="promise_in_bounds", wrap_negative_indices=False)
        first = (jnp.arange(size) < partners)[:, None]
        return jnp.where(first, jnp.maximum(bits, other), jnp.minimum(bits, other)), None

    ordered = single_kernel(lambda bits, network: lax.scan(layer, bits, network, unroll=2)[0])(
        bits, jnp.asarray(_network(size))
    )
    return lax.bitcast_convert_type(ordered, values.dtype)


@functools.cache
def _network(size: int) -> np.ndarray:
    """Batcher's bitonic network: for each layer, the row that each row is compared with."""
    rows = np.arange(size, dtype=np.int32)
    stages = range(1, (size - 1).bit_length() + 1)
    masks = [mask for stage in stages for mask in ((1 << stage) - 1, *(1 << bit for bit in range(stage - 2, -1, -1)))]
    return np.array([np.where(rows ^ mask < size, rows ^ mask, rows) for mask in masks])


def _places(flags: Array, capacity: int) -> Array:
    """Where the ones are, in any order, then places past the end. Packing 32 to a word shortens the running count."""
    bits = jnp.arange(32, dtype=jnp.uint32)[:, None]
    words = arrays.total(arrays.pad(flags, 0, -len(flags) % 32).reshape(32, -1) << bits)
    through, wanted = (jnp.cumsum(lax.population_count(words).astype(jnp.int32)), jnp.arange(capacity, dtype=jnp.int32))
    word = jnp.searchsorted(through, wanted, side="right")
    # The wanted bit is the last that still has enough ones at or above it.
    enough = lax.population_count(words[word] >> bits).astype(jnp.int32) >= through[word] - wanted
    return jnp.where(word < len(words), (arrays.total(enough.astype(jnp.int32)) - 1) * len(words) + word, len(flags))


def _pruned(column: Array, least: int) -> Split:
    """Bin the squares, and sort only the bins that could hold the best split.

    The criterion is concave in (count, sum). The splits inside a bin lie in a triangle of that plane, so
    the criterion at its corners bounds them all.
    """
    values, size, info = column[:, 0], len(column), jnp.finfo(column.dtype)
    whole = np.dtype(f"int{info.bits}")
    fineness = min(max(size.bit_length() - 12, 2), 7)
    shift, bins = info.nmant - fineness, _OCTAVES << fineness
    top = int(np.array(4, info.dtype).view(whole)) >> shift
    edges = ((top - np.arange(bins + 1, dtype=whole)) << shift).view(info.dtype)
    high, low = edges[:-1, None], np.append(edges[1:-1], info.dtype.type(0))[:, None]

    def bin_of(values: Array) -> Array:
        return jnp.minimum(top - 1 - (lax.bitcast_convert_type(values, whole) >> shift), bins - 1).astype(jnp.int32)

    def floor_of(index: Array) -> Array:
        return jnp.where(
            index < bins - 1, lax.bitcast_convert_type((top - 1 - index.astype(whole)) << shift, info.dtype), 0
        )

    # Summing only what lies above each bin's floor keeps a long float32 sum accurate.
    index = bin_of(values)
    counts = jnp.zeros(bins, jnp.int32).at[index].add(1, mode="promise_in_bounds")[:, None]
    over = jnp.zeros(bins, info.dtype).at[index].add(values - floor_of(index), mode="promise_in_bounds")[:, None]
    sums = counts * low + over
    through, (above, below) = lax.cumsum(counts), _running_sums(sums)
    at_edges = jnp.where(through < size, _excess(size, through, above, below), 0)
    reached = jnp.min(jnp.where((through >= least) & (through < size), at_edges, jnp.inf if least else 0))

    # The corner: as many as can be at the bin's ceiling, and the others at its floor.
    raised = over / (high - low)
    before = through - counts
    corner = _excess(size, before + raised, arrays.pad(above, 1, -1) + raised * high, below + (counts - raised) * low)
    bound = jnp.minimum(corner, jnp.minimum(at_edges, arrays.pad(at_edges, 1, -1)))
    outermost = (before == 0) | (through == size)
    kept = (counts > 0) & (outermost | ~(bound > reached + 16 * info.eps * jnp.abs(reached)))
    capacity = 64 + (size >> fineness + 1)

    def among_kept(column: Array) -> Split:
        found = _places(kept[:, 0].astype(jnp.uint32).at[index].get(mode="promise_in_bounds"), capacity)
        descending = _sorted(column.at[found].get(mode="fill", fill_value=0))
        own_above, own_below = _running_sums(descending)
        rest_above, rest_below = _running_sums(jnp.where(kept, 0, sums))
        home = bin_of(descending[:, 0])
        count = lax.cumsum(jnp.where(kept, 0, counts))[home] + jnp.arange(1, capacity + 1, dtype=jnp.int32)[:, None]
        return _choose(size, least, descending, count, own_above + rest_above[home], own_below + rest_below[home])

    fits = jnp.sum(jnp.where(kept, counts, 0)) <= capacity
    return lax.cond(fits, among_kept, functools.partial(_among_all, least=least), column)
