"""A window of sites: the events lifted out of it, and the regression of its samples on their modes.

Here the samples are whitened and scaled to unit noise. Past their spans all echoes decay alike, so a window's last
sample stands for the whole rest of the trace.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg._backend.devices import VECTOR
from jbg._numerics import arrays, regression
from jbg._numerics.regression import Regression
from jbg.deconvolution import echoes, noise, population, tails
from jbg.deconvolution.model import MODES, MOST_ORDER, WAVELET_MODE, Event, Kind, Shapes, State

# A move lifts events into slots. It may move, make or remove the one in the first, and reshape the one in the
# second. The rest are neighbours, whose coefficients are drawn with theirs.
PLACED, RESHAPED, FIRST_NEIGHBOUR = range(3)
SLOTS = 8
COLUMNS = 3 * MODES  # The neighbours share as many as one loose event has.


class Medium(NamedTuple):
    """What turns an event into columns of the regression.

    Attributes:
        roots: The root of each innovation's precision, padded so that site k's span starts at entry k.
        far_roots: The same for a last sample: the norm of a decay that is 1 there.
        fading: In a window, zeros for each of its samples, and then the decay's powers.
        copy: The same zeros, and then the whitened wavelet of an event on the grid at the first site.
    """

    shapes: Shapes
    whitener: Array
    spike_var: Array
    alike: Array
    roots: Array
    far_roots: Any
    fading: Any
    copy: Array


class Placed(NamedTuple):
    """An event and its site; or one of each for every slot."""

    site: Array
    event: Event


def medium_of(state: State, samples: int, overhang: tuple[int, int] = (0, 0)) -> Medium:
    """The medium of the whole trace, for windows of this many samples that may overhang its ends."""
    decay = state.shapes.decay
    precisions = echoes.by_span(state.noise.weights / noise.heated_variance(state), len(state.wavelet), MOST_ORDER)
    precisions = arrays.pad(precisions, *overhang)
    wavelet = arrays.pad(noise.whitened_wavelet(state), echoes.margin(len(state.wavelet)), 0)
    return Medium(
        shapes=state.shapes,
        whitener=state.noise.whitener,
        spike_var=state.spike_var,
        alike=state.alike,
        roots=jnp.sqrt(precisions),
        far_roots=jnp.sqrt(tails.accumulated(precisions[::-1], decay**2)[::-1]),
        fading=arrays.pad(tails.powers(decay, samples), samples, 0),
        copy=arrays.pad(tails.extended(wavelet, decay, samples - len(wavelet)), samples, 0),
    )


def cut(medium: Medium, start: Array) -> Medium:
    """The medium of a window whose sites start here."""
    last = len(medium.fading) // 2 - 1
    roots = arrays.put(arrays.cut(medium.roots, start, last + 1), last, arrays.at(medium.far_roots, start + last))
    return medium._replace(roots=roots, far_roots=None)


def slot_of(slots: Placed, index: Array | int) -> Placed:
    return jax.tree.map(lambda field: arrays.at(field, index), slots)


def with_slot(slots: Placed, index: Array | int, placed: Placed) -> Placed:
    return jax.tree.map(lambda field, entry: arrays.put(field, index, entry), slots, placed)


def support(taps: int) -> int:
    """The samples that a whitened echo takes to become a plain decay, in whole vectors."""
    return -(-(echoes.span(taps) + MOST_ORDER) // VECTOR) * VECTOR


def extra(medium: Medium) -> tuple[int, int]:
    """The samples before and after an echo's span that `whitened` takes."""
    taps = echoes.taps_of(medium.shapes)
    return MOST_ORDER, support(taps) - echoes.span(taps)


def whitened(medium: Medium, site: Array, shape: Array) -> Array:
    """What a shape over a site's span, and its `extra` samples, adds to a window's scaled innovations."""
    samples = len(medium.roots)
    filtered = arrays.convolve(shape, medium.whitener)
    tail = filtered[-1] * arrays.cut(medium.fading, samples - len(filtered) - site, samples)
    return medium.roots * arrays.paste(tail, site, filtered)


def copy_at(medium: Medium, site: Array) -> Array:
    """The whitened wavelet over a window's samples, for an event on the grid at this site."""
    samples = len(medium.copy) // 2
    return arrays.cut(medium.copy, samples - site, samples)


def _echo(medium: Medium, placed: Placed, amplitude: Array, shape: Callable[[], Array]) -> Array:
    """`whitened` for a shape. On the grid that is `amplitude` times the wavelet, which needs no tables."""
    return lax.cond(
        placed.event.kind == Kind.ON_GRID,
        lambda: amplitude * medium.roots * copy_at(medium, placed.site),
        lambda: whitened(medium, placed.site, shape()),
    )


def add_event(medium: Medium, fit: Regression, placed: Placed, lifts: Array | None = None) -> Regression:
    """The regression with a column for each of an event's modes. If it `lifts`, the echo goes back into the data."""
    deviations = population.deviations(placed.event, medium.spike_var)

    def add_mode(index: Array, fit: Regression) -> Regression:
        deviation = arrays.at(deviations, index)
        mode = partial(echoes.mode, medium.shapes, placed.event, index, extra(medium))
        column = _echo(medium, placed, deviation, lambda: deviation * mode())
        coefficient = arrays.at(placed.event.coefficients, index)
        return regression.add(fit, column, None if lifts is None else jnp.where(lifts, coefficient / deviation, 0))

    return lax.fori_loop(jnp.int32(0), echoes.mode_count(placed.event.kind), add_mode, fit)


def pick(count: Array, uniform: Array, places: Array, reshapes: Array) -> tuple[Array, Array]:
    """For each slot, which of the window's events it takes, and whether it takes any.

    The placed event is any of them, or a new one, with equal chances. The reshaped one is any of the rest. The
    neighbours are a run of those left, so their choice does not depend on anything that the move changes.
    """

    def index_below(limit: Array, uniform: Array) -> Array:
        return (uniform * limit.astype(uniform.dtype)).astype(jnp.int32)

    placed = jnp.where(places, index_below(count + 1, uniform[0]), count)
    rest = count - (placed < count).astype(jnp.int32)
    reshaped = jnp.where(reshapes, index_below(rest, uniform[1]), rest)
    left = rest - (reshaped < rest).astype(jnp.int32)

    slots = jnp.arange(SLOTS, dtype=jnp.int32)
    index = index_below(left, uniform[2]) + slots - FIRST_NEIGHBOUR
    index = jnp.where(index >= left, index - left, index)
    index = jnp.where(slots == RESHAPED, reshaped, index + (index >= reshaped).astype(jnp.int32))
    index = jnp.where(slots == PLACED, placed, index + (index >= placed).astype(jnp.int32))
    return index, (index < count) & (slots - FIRST_NEIGHBOUR < left)


def within_room(kinds: Array) -> Array:
    """The slots' kinds, with NONE from the first neighbour on for whose modes there are no columns."""
    columns = jnp.where(jnp.arange(SLOTS) >= FIRST_NEIGHBOUR, echoes.mode_count(kinds), 0)
    return jnp.where(arrays.running_sum(columns.astype(jnp.float32)) <= MODES, kinds, Kind.NONE)


def slots_in_use(slots: Placed) -> Array:
    return FIRST_NEIGHBOUR + jnp.sum(slots.event.kind[FIRST_NEIGHBOUR:] != Kind.NONE, dtype=jnp.int32)


def lift(medium: Medium, slots: Placed, residual: Array) -> Array:
    """The residual with the placed and the reshaped echo put back into it."""

    def restore(index: Array, residual: Array) -> Array:
        placed = slot_of(slots, index)
        event = placed.event

        def add_echo(residual: Array) -> Array:
            shape = partial(echoes.echo, medium.shapes, event, extra(medium))
            return residual + _echo(medium, placed, event.coefficients[WAVELET_MODE], shape)

        return arrays.when(event.kind != Kind.NONE, add_echo, residual)

    return lax.fori_loop(jnp.int32(0), jnp.int32(FIRST_NEIGHBOUR), restore, residual)
