"""The exact minimum of equation (6) without sorting: branch and bound over the threshold."""

from functools import partial
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg._backend import folding
from jbg._backend.compiling import single_kernel
from jbg._backend.elementary import bits_of
from jbg._numerics import arrays
from jbg.mixture.cuts import Cut, Split, cut_at, excess_of

_SPANS = 8  # that the bisection can hold at a time; seldom are more than five alive
_MOST_CUTS = 100


class _Search(NamedTuple):
    """Spans of thresholds between an upper and a lower cut, with the least excess that each could hold."""

    upper: Cut
    lower: Cut
    bounds: Array
    lowest: Array
    best: Split
    dropped: Array  # the least bound of the spans that there was no room for
    cuts: Array


def _bound(size: int, upper: Cut, lower: Cut) -> Array:
    """The criterion is concave in (count, sum). The splits between two cuts lie in a triangle of that plane,
    whose third corner has as many squares as can be at the upper threshold, and the others at the lower."""
    between, gap = (lower.spikes - upper.spikes).astype(upper.above.dtype), upper.threshold - lower.threshold
    inside = jnp.where(lower.above < upper.below, lower.above - upper.above, upper.below - lower.below)
    raised = jnp.clip((inside - between * lower.threshold) / gap, 0, between)
    above, below = upper.above + raised * upper.threshold, lower.below + (between - raised) * lower.threshold
    corner = excess_of(size, upper.spikes + raised, size - lower.spikes + (between - raised), above, below)
    return jnp.where((between > 1) & (bits_of(upper.threshold) - bits_of(lower.threshold) > 1), corner, jnp.inf)


def best_split(least: int, values: Array) -> tuple[Split, Array]:
    """Halve the most promising span of thresholds until none can beat the best cut: some 10 to 20 passes.

    Also returns whether the split is proven to be the best.
    """
    size, slots = len(values), jnp.arange(_SPANS)[:, None]

    def consider(lowest: Array, best: Split, cut: Cut, allowed: Array | bool) -> tuple[Array, Split]:
        excess = single_kernel(partial(excess_of, size))(cut.spikes, size - cut.spikes, cut.above, cut.below)
        better = allowed & (cut.spikes > 0) & (cut.spikes < size) & (excess < lowest)
        return arrays.select(better, (excess, Split(cut.spikes, cut.threshold)), (lowest, best))

    def slot_of(bounds: Array, bound: Array) -> Array:
        return slots == jnp.min(jnp.where(bounds == bound, slots, _SPANS), 0)

    def halve(search: _Search) -> _Search:
        bound = jnp.min(search.bounds, 0)
        taken, alive = slot_of(search.bounds, bound), bound < search.lowest
        upper, lower = jax.tree.map(
            lambda ends: jnp.sum(jnp.where(taken, ends, 0), 0, ends.dtype), (search.upper, search.lower)
        )
        high, low = bits_of(upper.threshold), bits_of(lower.threshold)
        cut = cut_at(values, lax.bitcast_convert_type(low + (high - low) // 2, values.dtype))
        halves = jax.tree.map(jnp.append, (upper, cut), (cut, lower))
        first, second = jnp.where(alive, single_kernel(partial(_bound, size))(*halves).reshape(2, -1), jnp.inf)
        bounds = jnp.where(taken, first, search.bounds)
        worst = jnp.max(bounds, 0)
        spare = slot_of(bounds, worst) & (second < worst)
        return _Search(
            arrays.select(spare, cut, search.upper),
            arrays.select(spare, lower, arrays.select(taken, cut, search.lower)),
            jnp.where(spare, second, bounds),
            *consider(search.lowest, search.best, cut, alive),
            jnp.minimum(search.dropped, jnp.maximum(worst, second)),
            search.cuts + 1,
        )

    def unfinished(search: _Search) -> Array:
        return jnp.min(search.bounds, 0) < search.lowest

    def consider_end(carry: tuple[Array, Split], cut: Cut) -> tuple[tuple[Array, Split], None]:
        return consider(*carry, cut, True), None

    top, bottom = folding.greatest(values), folding.least(values)
    just_above = lax.bitcast_convert_type(bits_of(bottom) + 1, values.dtype)
    ends = lax.map(partial(cut_at, values), jnp.stack([top, just_above]))
    upper, lower = (jax.tree.map(itemgetter(i), ends) for i in range(2))
    never, one = jnp.full_like(top, jnp.inf), jnp.ones_like(upper.spikes)
    if least:  # A run of equal squares is best left whole, unless the range ends inside it.
        alone = Cut(top, one, top, upper.below + (upper.spikes - 1) * top)
        all_but_one = Cut(bottom, (size - 1) * one, alone.below + top - bottom, bottom)
        ends = jax.tree.map(lambda *cuts: jnp.vstack(cuts), ends, alone, all_but_one)
    incumbent = lax.scan(consider_end, (never if least else jnp.zeros_like(top), Split(0 * one, never)), ends)[0]
    uppers, lowers = jax.tree.map(lambda end: jnp.broadcast_to(end, (_SPANS, *end.shape)), (upper, lower))
    search = _Search(uppers, lowers, jnp.where(slots == 0, -never, never), *incumbent, never, jnp.int32(0))
    search = lax.while_loop(lambda search: jnp.any(unfinished(search)) & (search.cuts < _MOST_CUTS), halve, search)
    return search.best, ~unfinished(search) & (search.dropped >= search.lowest)
