"""Gibbs moves on the spikes of one window of sites, with their amplitudes integrated out.

The spikes sit in slots. A move lifts one slot's spike and puts it back anywhere in the window, or nowhere,
in proportion to the posterior. So one move is a birth, a death or a swap, and spikes slide freely under
band-limited wavelets. Work grows with the number of spikes rather than with L².

Units make the noise variance 1. With G = HᵀWH and S the spikes, A = G[S, S] + I / spike_var.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jbg._backend import batching
from jbg._numerics import arrays
from jbg._numerics.arrays import at

SITES = 32  # Wider windows mix no better, and XLA is slow to reduce more than 32 entries.
SLOTS = 8  # Any more spikes in a window stay as they are.
_NOWHERE = -(1 << 30)
_LAST = 1 << 30
_GREEDY_SHARPNESS = 1e6


class SpikePrior(NamedTuple):
    """`greedy` takes the best move and the mean amplitudes instead of drawing them."""

    log_odds: Array
    spike_var: Array
    greedy: Array


class Window(NamedTuple):
    """`residual` (weighted) and `weights` cover the samples that the sites touch; the rest is a site each.

    `blocked` counts what forbids a spike at a site, the one that is there included.
    """

    signal: Any
    blocked: Any
    residual: Any
    weights: Any


class Design(NamedTuple):
    """What every window shares: H both ways round, and its squares."""

    by_sample: Array
    by_site: Array
    squared: Array


class Draws(NamedTuple):
    """For each slot, uniforms that order the visits and choose the move, and a normal for its amplitude."""

    order: Array
    choice: Array
    normal: Array


class _Slots(NamedTuple):
    site: Array
    links: Array  # A⁻¹ G[S, :]
    covariance: Array  # A⁻¹
    mean: Array  # A⁻¹ Hᵀy[S]
    energy: Array  # G's diagonal and Hᵀy, less what the spikes explain
    match: Array
    blocked: Array


class _Visits(NamedTuple):
    slots: _Slots
    turn: Array  # whose low bits name its slot
    stay_empty: Array  # the chance that an empty slot stays so, or 0 if that is not known


class _Lifted(NamedTuple):
    """A window without the spikes that are in `site`."""

    site: Array
    signal: Array
    residual: Array


def design_of(wavelet: Array) -> Design:
    padded = arrays.pad(wavelet, SITES - 1, SITES - 1)
    span = SITES + len(wavelet) - 1

    # Copied a run at a time, since XLA would reverse or transpose a matrix an entry at a time.
    def runs(values: Array, count: int, length: int) -> Array:
        return batching.each(lambda start: arrays.cut(values, start, length), jnp.arange(count, dtype=jnp.int32)[::-1])

    by_site = runs(padded, SITES, span)
    by_sample = runs(padded[::-1], span, SITES)
    return Design(by_sample, by_site, by_sample**2)


def redraw(design: Design, prior: SpikePrior, window: Window, draws: Draws) -> tuple[Array, Array]:
    """New amplitudes for the window, and its new residual."""

    def lift(slot: Array, lifted: _Lifted) -> _Lifted:
        site = _first(lifted.signal != 0)
        residual = lifted.residual + at(lifted.signal, site) * _echo(design, window, site)
        return _Lifted(
            jnp.where(_slot_ids() == slot, site, lifted.site), jnp.where(_sites() == site, 0, lifted.signal), residual
        )

    dtype = window.signal.dtype
    count = jnp.minimum(jnp.sum(window.signal != 0, dtype=jnp.int32), SLOTS)
    lifted = lax.fori_loop(
        0, count, lift, _Lifted(jnp.full(SLOTS, _NOWHERE, jnp.int32), window.signal, window.residual)
    )
    slots = _Slots(
        site=lifted.site,
        links=jnp.zeros((SLOTS, SITES), dtype),
        covariance=jnp.zeros((SLOTS, SLOTS), dtype),
        mean=jnp.zeros(SLOTS, dtype),
        energy=arrays.matmul(window.weights, design.squared),
        match=arrays.matmul(lifted.residual, design.by_sample),
        blocked=window.blocked,
    )
    slots = lax.fori_loop(
        0, count, lambda slot, slots: _fill(design, prior, window, slots, slot, at(lifted.site, slot)), slots
    )
    slots = _visit_slots(design, prior, window, slots, draws)
    return _draw_amplitudes(design, prior, window, slots, lifted, draws.normal)


def _visit_slots(design: Design, prior: SpikePrior, window: Window, slots: _Slots, draws: Draws) -> _Slots:
    """Move each slot's spike once, in a random order."""
    order = (draws.order * (1 << 23)).astype(jnp.int32) * SLOTS + _slot_ids()

    def visit(now: _Visits) -> _Visits:
        slot = now.turn % SLOTS
        weights, empty = _chances(prior, now.slots, slot)
        site = at(now.slots.site, slot)
        total = empty + jnp.sum(weights)
        stay = jnp.where(site >= 0, at(weights, jnp.maximum(site, 0)), empty)
        left = at(draws.choice, slot) * total - stay

        def move(slots: _Slots) -> _Slots:
            others = jnp.where(_sites() == site, 0, weights)
            new = _first((arrays.running_sum(others) > left) & (others > 0))
            slots = _emptied(slots, slot)
            slots = slots._replace(
                site=jnp.where(_slot_ids() == slot, new, slots.site), blocked=slots.blocked + (_sites() == new)
            )
            return arrays.when(new >= 0, lambda slots: _fill(design, prior, window, slots, slot, new), slots)

        slots = arrays.when(left >= 0, move, now.slots)
        stay_empty = jnp.where(left >= 0, 0, jnp.where(site >= 0, now.stay_empty, stay / total))
        # Empty slots that would stay empty are passed over.
        due = (order > now.turn) & ((slots.site >= 0) | (draws.choice >= stay_empty))
        return _Visits(slots, jnp.min(jnp.where(due, order, _LAST)), stay_empty)

    return lax.while_loop(lambda now: now.turn < _LAST, visit, _Visits(slots, jnp.min(order), jnp.float32(0))).slots


def _chances(prior: SpikePrior, slots: _Slots, slot: Array) -> tuple[Array, Array]:
    """The relative posterior of the slot's spike at each site, and of the slot being empty."""
    without = _emptied(slots, slot)
    spread = 1 + prior.spike_var * jnp.maximum(without.energy, 0)
    gain = (
        prior.log_odds
        + (prior.spike_var * without.match / spread * without.match - jnp.log(spread.astype(jnp.float32))) / 2
    )
    gain = jnp.where(without.blocked == 0, gain, -jnp.inf)
    top = arrays.short_max(jnp.maximum(gain, 0))
    sharpness = jnp.where(prior.greedy, _GREEDY_SHARPNESS, 1).astype(jnp.float32)
    # Any free slot could hold the same spike, so each gets only its share of a birth.
    free = jnp.sum((slots.site < 0) | (_slot_ids() == slot), dtype=jnp.float32)
    return jnp.exp(sharpness * (gain - top).astype(jnp.float32)), free * jnp.exp(-sharpness * top.astype(jnp.float32))


def _fill(design: Design, prior: SpikePrior, window: Window, slots: _Slots, slot: Array, site: Array) -> _Slots:
    """The rank-one update for a spike in an empty slot."""
    gram = arrays.matmul(_echo(design, window, site), design.by_sample)
    fresh = gram - arrays.matmul(arrays.take(gram, jnp.maximum(slots.site, 0)), slots.links)
    links = at(slots.links, site, 1) - (_slot_ids() == slot)
    pivot = 1 / prior.spike_var + jnp.maximum(at(slots.energy, site), 0)
    match = at(slots.match, site)
    return slots._replace(
        links=slots.links - links[:, None] * (fresh / pivot),
        covariance=slots.covariance + links[:, None] * (links / pivot),
        mean=slots.mean - links * (match / pivot),
        energy=slots.energy - fresh * fresh * (1 / pivot),
        match=slots.match - match / pivot * fresh,
    )


def _emptied(slots: _Slots, slot: Array) -> _Slots:
    """The rank-one update that takes a slot's spike out. Its `site` is left as it was."""
    site = at(slots.site, slot)
    links = at(slots.links, slot)
    covariances = at(slots.covariance, slot)
    mean = at(slots.mean, slot)
    precision = jnp.where(site >= 0, 1 / at(covariances, slot), 0)
    shares = precision * covariances
    own = _slot_ids() == slot
    return slots._replace(
        links=jnp.where(own[:, None], 0, slots.links - shares[:, None] * links),
        covariance=jnp.where(own[:, None], 0, slots.covariance - shares[:, None] * covariances),
        mean=jnp.where(own, 0, slots.mean - shares * mean),
        energy=slots.energy + precision * links**2,
        match=slots.match + precision * mean * links,
        blocked=slots.blocked - (_sites() == site),
    )


def _draw_amplitudes(
    design: Design, prior: SpikePrior, window: Window, slots: _Slots, lifted: _Lifted, normal: Array
) -> tuple[Array, Array]:
    """Draw each amplitude given those before it."""

    def draw(_: Array, carry: tuple[_Lifted, Array, Array]) -> tuple[_Lifted, Array, Array]:
        left, covariance, means = carry
        slot = _first(left.site >= 0)
        site = at(left.site, slot)
        row = at(covariance, slot)
        mean = at(means, slot)
        variance = jnp.maximum(at(row, slot), jnp.finfo(row.dtype).tiny)
        value = mean + jnp.sqrt(variance) * jnp.where(prior.greedy, 0, at(normal, slot))
        left = _Lifted(
            site=jnp.where(_slot_ids() == slot, _NOWHERE, left.site),
            signal=jnp.where(_sites() == site, value, left.signal),
            residual=left.residual - value * _echo(design, window, site),
        )
        return left, covariance - (row / variance)[:, None] * row, means + row / variance * (value - mean)

    start = lifted._replace(site=slots.site), slots.covariance, slots.mean
    drawn, _, _ = lax.fori_loop(0, jnp.sum(slots.site >= 0, dtype=jnp.int32), draw, start)
    return drawn.signal, drawn.residual


def _echo(design: Design, window: Window, site: Array) -> Array:
    return window.weights * at(design.by_site, site)


def _sites() -> Array:
    return jnp.arange(SITES, dtype=jnp.int32)


def _slot_ids() -> Array:
    return jnp.arange(SLOTS, dtype=jnp.int32)


def _first(mask: Array) -> Array:
    from_end = arrays.short_max(jnp.where(mask, jnp.arange(len(mask), 0, -1, dtype=jnp.int32), 0))
    return jnp.where(from_end > 0, len(mask) - from_end, _NOWHERE)
