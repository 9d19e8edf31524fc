"""What a raw trace shows of its recorder: padding, rails, rounding, and samples that may be wild.

NaN marks a missing sample throughout.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg._numerics import arrays

FEWEST_SAMPLES = 4
_MOST_REPEATS = 0.5  # Noise leaves a smaller share of samples equal to the one before.
_LEAST_REPEATS = 0.02
_RUN_CHANCE = 1e-3  # A constant run that is less likely than this is padding.

_VOID = 4.0  # A suspect is this many times as far from the median as its neighbours are, in time or in size.
_NEIGHBOURS = 4  # on each side
_LONGEST_FAULT = 3  # samples
_LEAST_SUSPECT = 5.0  # deviations of the trace. Smaller ones bend neither its scale nor the search's starts.
_LEAST_SINGLE = 8.0  # deviations of the noise, for a single sample, which a thicket of events could otherwise take
_MOST_SUSPECTS = 0.2  # of the samples, on either side

_RAIL_DEPTHS = tuple(2.0**power for power in range(-9, -4))  # of the range
_FEWEST_ON_RAIL = 3
_FEWEST_APART = 6  # where they are neither equal nor in a row. Fewer peaks are often of one height by chance.
_SHARP_DEPTH = 1.8  # noise deviations. Noisy peaks spread over about four.
_DEPTH_MARGIN = 1.3  # To miss a sample on the rail does far more harm than to take one that is near it.
_TRIMMINGS = 6
_ABRUPT_SHARE = 0.7  # of the samples beside a pile, which must be well below it
_MOST_ON_RAIL = 1 / 3  # A larger pile is the baseline.

_LEAST_LEVELS = 8  # Fewer values than this across the range are as likely to be exact as rounded.
_FEWEST_STEPS = 3  # moves of one step
_LATTICE_TOLERANCE = 0.25  # of a step, since files round the converter's values again


def mutes(trace: Array, taps: int) -> Array:
    """Constant runs at the ends that are too long to be chance, if the rest is noisy."""
    present = ~jnp.isnan(trace)
    index = jnp.arange(len(trace))

    def leading_run(values: Array, present: Array) -> tuple[Array, Array]:
        value = values[jnp.argmax(present)]
        return present & (index < jnp.argmax(present & (values != value))), value

    head, first = leading_run(trace, present)
    tail, last = leading_run(trace[::-1], present[::-1])
    tail = tail[::-1]
    rest = jnp.where(head | tail, jnp.nan, trace)
    left = jnp.sum(~jnp.isnan(rest))
    chance = _repeats(rest)

    # Echoes without noise are short, and start from the level that they return to.
    high, low = jnp.nanmax(rest), jnp.nanmin(rest)
    level = jnp.where(jnp.sum(head) > jnp.sum(tail), first, last)
    returns = jnp.abs(level - (high + low) / 2) <= high - low
    short = (left <= taps) | ((left < 3 * taps) & (first == last))
    lone_echoes = returns & short & (2 * left < jnp.sum(present))

    noisy = (chance < _MOST_REPEATS) & ~lone_echoes & (left >= FEWEST_SAMPLES)
    head, tail = (
        run & (jnp.maximum(chance, _LEAST_REPEATS) ** (jnp.sum(run) - 1) < _RUN_CHANCE) for run in (head, tail)
    )
    return noisy & (head | tail)


def suspects(trace: Array) -> Array:
    """Large samples that stand alone in time, or beyond a void in size. Short echoes do too, so this is no verdict."""
    count = jnp.sum(~jnp.isnan(trace), dtype=jnp.int32)
    ordered = jnp.sort(trace)
    median = ordered[count // 2]
    sizes = jnp.nan_to_num(jnp.abs(trace - median))
    single, lone = _lone(sizes)

    ranks = jnp.arange(1, len(trace))
    early, late = ordered[:-1] - median, ordered[1:] - median
    above = (early > 0) & (late > _VOID * early) & (ranks > (1 - _MOST_SUSPECTS) * count)
    below = (late < 0) & (early < _VOID * late) & (ranks < _MOST_SUSPECTS * count)
    # The outermost void that has more than lone samples beyond it.
    above &= ordered[1:] <= jnp.nanmax(jnp.where(lone, median, trace))
    below &= ordered[:-1] >= jnp.nanmin(jnp.where(lone, median, trace))
    highest = jnp.max(jnp.where(above, ordered[1:], -jnp.inf))
    lowest = jnp.min(jnp.where(below, ordered[:-1], jnp.inf))
    beyond = (jnp.any(above) & (trace >= highest)) | (jnp.any(below) & (trace <= lowest))
    # Clean echoes lie beyond a void too. A recorder's faults are brief, or repeat one value.
    varying = (beyond & (trace != jnp.roll(trace, 1))).astype(trace.dtype)
    echo = arrays.moving_max(arrays.moving_sum(varying, _LONGEST_FAULT), _LONGEST_FAULT) > _LONGEST_FAULT
    apart = lone | (beyond & ~echo)

    rest = jnp.where(apart, 0, sizes)
    peak = jnp.max(rest)
    deviation = peak * jnp.sqrt(jnp.sum((rest / peak) ** 2) / count)
    large = (sizes > _LEAST_SUSPECT * deviation) | (
        single & (sizes > _LEAST_SINGLE * _typical_move(jnp.where(apart, jnp.nan, trace)))
    )
    return apart & (peak > 0) & (~lone | large)


def rails(trace: Array) -> Array:
    """1 where a sample is on the upper rail, −1 where it is on the lower one, and else 0."""
    both = jnp.stack([trace, -trace])
    exact, near, depth = jax.vmap(_piles)(both)
    # Echoes of one height pile up too, but only a rail is met by samples in a row, or is sharper than the noise.
    in_a_row = _beside(near[0] | near[1])
    flat = (2 * jnp.sum(near & in_a_row, 1) > jnp.sum(near, 1)) & (jnp.sum(near, 1) > _FEWEST_ON_RAIL)
    sharp = (depth < _SHARP_DEPTH * _typical_move(trace)) & (jnp.sum(near, 1) >= _FEWEST_APART)
    upper, lower = exact | (near & (flat | sharp)[:, None])
    return upper.astype(trace.dtype) - lower.astype(trace.dtype)


def rounding_step(trace: Array) -> Array:
    """The converter's step, or 0 if the samples keep to none."""
    moves = jnp.abs(jnp.diff(trace))
    step = jnp.min(jnp.where(moves > 0, moves, jnp.inf))
    multiples = moves / step
    stray = (multiples < _LEAST_LEVELS / 2) & (jnp.abs(multiples - jnp.round(multiples)) > _LATTICE_TOLERANCE)
    coarsest = (jnp.nanmax(trace) - jnp.nanmin(trace)) / _LEAST_LEVELS
    return jnp.where(
        jnp.any(stray) | (jnp.sum(multiples < 1 + _LATTICE_TOLERANCE) < _FEWEST_STEPS), 0, jnp.minimum(step, coarsest)
    )


def _lone(sizes: Array) -> tuple[Array, Array]:
    """Single samples that are far larger than those around them; and brief runs of such samples."""
    reach = _NEIGHBOURS + _LONGEST_FAULT
    padded = arrays.pad(sizes, reach, reach)

    def near(offsets: range) -> Array:
        return jnp.stack([padded[reach + offset :][: len(sizes)] for offset in offsets])

    before = jnp.max(near(range(-_NEIGHBOURS, 0)), 0)
    lone = jnp.zeros(len(sizes), bool)
    for width in range(1, _LONGEST_FAULT + 1):
        around = jnp.maximum(before, jnp.max(near(range(width, width + _NEIGHBOURS)), 0))
        starts = jnp.min(near(range(width)), 0) > _VOID * around
        for offset in range(width):
            lone |= arrays.pad(starts, offset, -offset)
    return sizes > _VOID * jnp.maximum(before, jnp.max(near(range(1, 1 + _NEIGHBOURS)), 0)), lone


def _repeats(trace: Array) -> Array:
    """The share of samples that equal the one before. It is small wherever there is noise."""
    return jnp.sum(trace[1:] == trace[:-1]) / jnp.maximum(jnp.sum(~jnp.isnan(trace)), 1)


def _piles(trace: Array) -> tuple[Array, Array, Array]:
    """The samples that pile up at the maximum of a noisy trace; those that do so just under it; and how far under.

    A pile holds twice as many samples as lie just beneath it. A smooth peak spends as long there as at its top.
    """
    top = jnp.nanmax(trace)
    rest = jnp.where(trace == top, jnp.nan, trace)
    depths = (top - jnp.nanmin(trace)) * jnp.array((0, *_RAIL_DEPTHS), trace.dtype)
    floors = (top - 4 * depths).at[0].set(jnp.nanmax(rest))
    piled, with_beneath = jnp.sum(trace >= jnp.stack([top - depths, floors])[..., None], 2)
    excess = piled - 2 * (with_beneath - piled)
    allowed = (piled >= _FEWEST_ON_RAIL) & (piled < _MOST_ON_RAIL * jnp.sum(~jnp.isnan(trace)))
    excess = jnp.where(allowed & (_repeats(rest) < _MOST_REPEATS), excess, -1)
    best = 1 + jnp.argmax(excess[1:])
    exact = excess[0] >= 0
    near = trace >= top - _DEPTH_MARGIN * depths[best]
    # A trace runs into a rail, whereas it settles on its baseline.
    edges = _beside(near) & ~near & ~jnp.isnan(trace)
    abrupt = jnp.sum(edges & (trace < top - 2 * _DEPTH_MARGIN * depths[best])) >= _ABRUPT_SHARE * jnp.sum(edges)
    return exact & (trace == top), near & ~exact & abrupt & (excess[best] >= _FEWEST_ON_RAIL), depths[best]


def _typical_move(trace: Array) -> Array:
    """About the noise's deviation: the mean step between samples, with the echoes' steps cut down to twice that."""
    moves = jnp.abs(jnp.diff(trace))
    return lax.fori_loop(
        0,
        _TRIMMINGS,
        lambda _, typical: jnp.nanmean(jnp.minimum(moves, 2 * typical)),
        jnp.inf + jnp.zeros_like(moves[0]),
    )


def _beside(mask: Array) -> Array:
    return arrays.pad(mask, 1, -1) | arrays.pad(mask, -1, 1)
