"""Gibbs moves on the spikes of one window of sites, with their amplitudes integrated out.

The spikes sit in slots. A move lifts one slot's spike and puts it back anywhere in the window, or nowhere,
in proportion to the posterior. So one move is a birth, a death or a swap, and spikes slide freely under
band-limited wavelets. Work grows with the number of spikes rather than with L².

Units make the noise variance 1. With G = HᵀWH and S the spikes, A = G[S, S] + I / spike_var.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jbg._numerics import arrays
from jbg._numerics.arrays import at

# Spikes this close are parts of one arrival between samples, so `min_distance` lets them be.
ARRIVAL_SPREAD = 2
SITES, SLOTS = 32, 8  # Wider windows mix no better, and XLA is slow to reduce more than 32 entries.
_NOWHERE = -(1 << 30)
_LAST = 1 << 30


class Rules(NamedTuple):
    """What only the user knows about the spikes."""

    positive: bool = False
    min_distance: int | None = None


class Prior(NamedTuple):
    """`greedy` takes the best move and the mean amplitudes instead of drawing them."""

    log_odds: Array
    spike_var: Array
    greedy: Array


class Window(NamedTuple):
    """`residual` (weighted) and `weights` cover the samples that the sites touch; the rest is a site each.

    `blocked` counts the spikes that forbid another at a site.
    """

    signal: Any
    blocked: Any
    residual: Any
    weights: Any


class Design(NamedTuple):
    """What every window shares: H both ways round, its squares, and the matrix that takes running sums over sites."""

    by_sample: Array
    by_site: Array
    squared: Array
    running_sum: Array


def design_of(wavelet: Array) -> Design:
    by_site = arrays.sliding(arrays.pad(wavelet, SITES - 1, SITES - 1), SITES + len(wavelet) - 1)[::-1]
    return Design(by_site.T, by_site, by_site.T**2, jnp.triu(jnp.ones((SITES, SITES), jnp.float32)))


class Draws(NamedTuple):
    """For each slot, uniforms that order the visits and choose the move, and a normal for its amplitude."""

    order: Array
    choice: Array
    normal: Array


class _Slots(NamedTuple):
    site: Array
    solved: Array  # A⁻¹ [G[S, :], I, Hᵀy[S]]: links to the sites, covariances and means, side by side
    energy: Array  # G's diagonal and Hᵀy, less what the spikes explain
    match: Array
    blocked: Array


def redraw(rules: Rules, design: Design, prior: Prior, window: Window, draws: Draws) -> tuple[Array, Array]:
    """New amplitudes for the window, and its new residual."""
    sites, slot_ids = jnp.arange(SITES, dtype=jnp.int32), jnp.arange(SLOTS, dtype=jnp.int32)

    def echo(site: Array) -> Array:
        return window.weights * at(design.by_site, site)

    def conflicts(site: Array) -> Array:
        gap = jnp.abs(sites - site)
        return ((gap == 0) | ((gap > ARRIVAL_SPREAD) & (gap < (rules.min_distance or 0)))).astype(jnp.int32)

    def lift(slot: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        placed, signal, residual = carry
        site = _first(signal != 0)
        residual += at(signal, site) * echo(site)
        return jnp.where(slot_ids == slot, site, placed), jnp.where(sites == site, 0, signal), residual

    def fill(slots: _Slots, slot: Array, site: Array) -> _Slots:
        row = arrays.matmul(echo(site), design.by_sample)
        links = at(slots.solved, site, 1)
        fresh = (
            row - arrays.matmul(row.at[jnp.maximum(slots.site, 0)].get(mode="promise_in_bounds"), slots.solved)[:SITES]
        )
        pivot, b = 1 / prior.spike_var + jnp.maximum(at(slots.energy, site), 0), at(slots.match, site)
        links -= slot_ids == slot
        return slots._replace(
            solved=slots.solved - links[:, None] * (_padded(fresh, -links, b) / pivot),
            energy=slots.energy - fresh * fresh * (1 / pivot),
            match=slots.match - b / pivot * fresh,
        )

    def without(slots: _Slots, slot: Array) -> tuple[Array, Array, Array, Array]:
        """The energy, match and blocked counts once a slot is emptied, and how its row feeds the others."""
        row, site = at(slots.solved, slot), at(slots.site, slot)
        precision = jnp.where(site >= 0, 1 / at(row, SITES + slot), 0)
        energy = slots.energy + precision * row[:SITES] ** 2
        match = slots.match + precision * row[SITES + SLOTS] * row[:SITES]
        return energy, match, slots.blocked - conflicts(site), precision * row[SITES : SITES + SLOTS]

    def emptied(slots: _Slots, slot: Array, feed: Array) -> Array:
        return jnp.where((slot_ids == slot)[:, None], 0, slots.solved - feed[:, None] * at(slots.solved, slot))

    def chances(slots: _Slots, slot: Array) -> tuple[Array, Array]:
        """The relative posterior of the slot's spike at each site, and of the slot being empty."""
        energy, match, blocked, feed = without(slots, slot)
        spread = 1 + prior.spike_var * jnp.maximum(energy, 0)
        mean = prior.spike_var * match / spread
        gain = prior.log_odds + (mean * match - jnp.log(spread.astype(jnp.float32))) / 2
        allowed = blocked == 0
        if rules.positive:
            solved = emptied(slots, slot, feed)
            others = solved[:, SITES + SLOTS, None]
            allowed &= jnp.all((others < 0) | (others >= solved[:, :SITES] * mean), 0)
            z = (mean * jnp.sqrt(spread / prior.spike_var)).astype(jnp.float32)
            mode, width = _tilted(z)
            gain += jnp.log(math.tau * (mode * width) ** 2 / spread.astype(jnp.float32)) / 2 - (mode - z) ** 2 / 2
        gain = jnp.where(allowed, gain, -jnp.inf)
        top = arrays.short_max(jnp.maximum(gain, 0))
        sharpness = jnp.where(prior.greedy, 1e6, 1).astype(jnp.float32)
        # Any free slot could hold the same spike, so each gets only its share of a birth.
        free = jnp.sum((slots.site < 0) | (slot_ids == slot), dtype=jnp.float32)
        weights = jnp.exp(sharpness * (gain - top).astype(jnp.float32))
        return weights, free * jnp.exp(-sharpness * top.astype(jnp.float32))

    def move(slots: _Slots, slot: Array, site: Array) -> _Slots:
        energy, match, blocked, feed = without(slots, slot)
        placed = jnp.where(slot_ids == slot, site, slots.site)
        slots = _Slots(placed, emptied(slots, slot, feed), energy, match, blocked + conflicts(site))
        return arrays.when(site >= 0, lambda slots: fill(slots, slot, site), slots)

    def next_slot(slots: _Slots, after: Array, stay_empty: Array) -> Array:
        """Empty slots that would stay empty are passed over, as long as that chance is known."""
        due = (order > after) & ((slots.site >= 0) | (draws.choice >= stay_empty))
        return jnp.min(jnp.where(due, order, _LAST))

    def visit(carry: tuple[_Slots, Array, Array]) -> tuple[_Slots, Array, Array]:
        slots, turn, stay_empty = carry
        slot = turn % SLOTS
        weights, empty = chances(slots, slot)
        site, total = at(slots.site, slot), empty + jnp.sum(weights)
        stay = jnp.where(site >= 0, at(weights, jnp.maximum(site, 0)), empty)
        left = at(draws.choice, slot) * total - stay

        def choose(slots: _Slots) -> _Slots:
            others = jnp.where(sites == site, 0, weights)
            reached = (arrays.matmul(others, design.running_sum) > left) & (others > 0)
            return move(slots, slot, _first(reached))

        slots = arrays.when(left >= 0, choose, slots)
        stay_empty = jnp.where(left >= 0, 0, jnp.where(site >= 0, stay_empty, stay / total))
        return slots, next_slot(slots, turn, stay_empty), stay_empty

    def draw(_: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        placed, covariance, means, signal, residual = carry
        slot = _first(placed >= 0)
        site, row, mean = at(placed, slot), at(covariance, slot), at(means, slot)
        variance = jnp.maximum(at(row, slot), jnp.finfo(row.dtype).tiny)
        normal, deviation = jnp.where(prior.greedy, 0, at(draws.normal, slot)), jnp.sqrt(variance)
        value = mean + deviation * normal
        if rules.positive:
            mode, width = _tilted(mean / deviation)
            value = deviation * jnp.abs(mode + width * normal)
        return (
            jnp.where(slot_ids == slot, _NOWHERE, placed),
            covariance - (row / variance)[:, None] * row,
            means + row / variance * (value - mean),
            jnp.where(sites == site, value, signal),
            residual - value * echo(site),
        )

    # The low bits of a turn name its slot, which also breaks ties.
    order = (draws.order * (1 << 23)).astype(jnp.int32) * SLOTS + slot_ids
    count = jnp.minimum(jnp.sum(window.signal != 0, dtype=jnp.int32), SLOTS)  # any more stay as they are
    nowhere = jnp.full(SLOTS, _NOWHERE, jnp.int32)
    placed, signal, residual = lax.fori_loop(0, count, lift, (nowhere, window.signal, window.residual))

    solved = jnp.zeros((SLOTS, len(_padded(signal, draws.normal, signal[0]))), signal.dtype)
    energy = arrays.matmul(window.weights, design.squared)
    slots = _Slots(placed, solved, energy, arrays.matmul(residual, design.by_sample), window.blocked + (energy == 0))
    slots = lax.fori_loop(0, count, lambda slot, slots: fill(slots, slot, at(placed, slot)), slots)
    start = (slots, jnp.min(order), jnp.float32(0))
    slots = lax.while_loop(lambda carry: carry[1] < _LAST, visit, start)[0]

    start = (slots.site, slots.solved[:, SITES : SITES + SLOTS], slots.solved[:, SITES + SLOTS])
    return lax.fori_loop(0, jnp.sum(slots.site >= 0, dtype=jnp.int32), draw, (*start, signal, residual))[3:]


def _tilted(z: Array) -> tuple[Array, Array]:
    """The mode and width of x · N(x; z, 1) on x > 0, for Laplace's approximation.

    Positive amplitudes have the Rayleigh prior x · N(x; 0, spike_var). One that did not vanish at 0 would
    let a haze of faint spikes stand in for slow noise.
    """
    root = jnp.sqrt(z * z + 4)
    mode = jnp.where(z > 0, (root + z) / 2, 2 / (root - z))
    return mode, mode * lax.rsqrt(1 + mode * mode)


def _padded(links: Array, covariances: Array, mean: Array) -> Array:
    row = jnp.concatenate([links, covariances, mean[None]])
    return arrays.pad(row, 0, -len(row) % 8)


def _first(mask: Array) -> Array:
    from_end = arrays.short_max(jnp.where(mask, jnp.arange(len(mask), 0, -1, dtype=jnp.int32), 0))
    return jnp.where(from_end > 0, len(mask) - from_end, _NOWHERE)
