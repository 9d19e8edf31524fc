"""One Metropolis-Hastings move on the events of a window.

A move may place one event (a birth, a death or a slide), reshape another, or do both at once, which splits a loose
event or merges two. The coefficients of these and of their neighbours are integrated out, and then drawn.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg._numerics import arrays, regression
from jbg._numerics.regression import Regression
from jbg.deconvolution import model, population, proposals, window
from jbg.deconvolution.model import Kind, Rules
from jbg.deconvolution.proposals import CELLS, NOWHERE, Scanner
from jbg.deconvolution.window import FIRST_NEIGHBOUR, PLACED, RESHAPED, Medium, Placed

_AIMED_SHARE = 0.7  # of the reshapings while annealing


class Setting(NamedTuple):
    """What a move is given, besides the events that it lifts. Sites count from the window's first.

    Attributes:
        counts: The whole trace's number of each kind, without the placed and the reshaped event.
        log_odds: For each site, the prior of the placed event being in that cell over its not being there at all;
            −∞ where the events that stay allow no other.
        places, reshapes: What the move is to try.
        climbs: The chain is annealing, so the move need not be reversible.
        greedy: Take only what gains, and mean coefficients.
    """

    medium: Medium
    scanner: Scanner
    counts: Array
    rigid: Array
    potential: Array
    log_odds: Array
    places: Array
    reshapes: Array
    climbs: Array
    greedy: Array


class Outcome(NamedTuple):
    """`coefficients` are standardised, and in the order of `window.first_columns`."""

    accepted: Array
    slots: Placed
    coefficients: Array
    residual: Array
    workspace: Array


class _Side(NamedTuple):
    """The present events, or the proposed ones."""

    fit: Regression  # with every event
    before_placed: Regression  # without a basis
    chances: Array
    cell: Array
    log_weight: Array  # the posterior, over the chance of being proposed
    log_ratio: Array  # its gain over the side before


def move(
    rules: Rules, setting: Setting, slots: Placed, residual: Array, workspace: Array, uniform: Array, normal: Array
) -> Outcome:
    """Try one change to the slots' events. `residual` is what they leave of the window's samples."""
    medium, stride = setting.medium, setting.scanner.stride
    old_placed, old_reshaped = window.slot_of(slots, PLACED), window.slot_of(slots, RESHAPED)
    exists = old_placed.event.kind != Kind.NONE
    aims = setting.climbs & ~setting.rigid & setting.reshapes & (uniform[12] < _AIMED_SHARE)
    splits = aims & setting.places & ~exists
    born = proposals.new_event(setting.counts, setting.rigid, uniform[:5])
    born = arrays.select(splits, born._replace(kind=jnp.int32(Kind.TIMED), delay=0 * born.delay, stretch=0 * born.delay), born)
    event = arrays.select(exists, old_placed.event, born)
    within_cell = jnp.where(exists, lax.rem(old_placed.site, stride), (uniform[5] * stride).astype(jnp.int32))
    cell_sites = jnp.minimum(jnp.arange(CELLS + 1, dtype=jnp.int32), CELLS - 1) * stride + within_cell
    variance = population.deviations(event, medium.spike_var)[model.WAVELET_MODE] ** 2
    new_reshaped, log_shape_ratio = _reshaped(setting, old_reshaped, old_placed, aims, splits, uniform[6:9], normal[-4:])

    def add_neighbour(index: Array, fit: Regression) -> Regression:
        return window.add_event(medium, fit, window.slot_of(slots, index))

    fit = regression.start(workspace, window.lift(medium, slots, residual))
    neighbours = lax.fori_loop(jnp.int32(FIRST_NEIGHBOUR), window.slots_in_use(slots), add_neighbour, fit)

    def placed_in(cell: Array) -> Placed:
        site = jnp.minimum(cell, CELLS - 1) * stride + within_cell
        return Placed(site, event._replace(kind=jnp.where(cell == NOWHERE, Kind.NONE, event.kind)))

    def weigh(proposed: Array, side: _Side) -> _Side:
        reshaped = arrays.select(proposed == 1, new_reshaped, old_reshaped)
        log_odds = _log_cell_odds(rules, setting, cell_sites, reshaped, event.kind)

        def prepare(side: _Side) -> _Side:
            fit = window.add_event(medium, regression.rewind(side.fit, neighbours), reshaped)

            def scan(_: Array) -> Array:
                return proposals.scan(rules, medium, setting.scanner, fit, variance, log_odds, setting.greedy)

            chances = arrays.when(setting.places, scan, side.chances)
            return side._replace(fit=fit, before_placed=fit._replace(basis=None), chances=chances)

        side = arrays.when((proposed == 0) | setting.reshapes, prepare, side)
        cell = jnp.where(aims & exists, NOWHERE, arrays.choose(side.chances, uniform[10]))
        cell = jnp.where(proposed == 1, cell, side.cell)
        fit = window.add_event(medium, regression.rewind(side.fit, side.before_placed), placed_in(cell))
        log_proposal = jnp.where(setting.greedy | aims, 0, jnp.log(arrays.at(side.chances, cell)))
        log_weight = regression.log_evidence(fit) + arrays.at(log_odds, cell) - log_proposal
        return side._replace(fit=fit, cell=cell, log_weight=log_weight, log_ratio=log_weight - side.log_weight)

    zero = jnp.zeros((), residual.dtype)
    present = _Side(
        fit=neighbours,
        before_placed=neighbours._replace(basis=None),
        chances=(jnp.arange(CELLS + 1) == NOWHERE).astype(residual.dtype),
        cell=jnp.where(exists, lax.div(old_placed.site, stride), NOWHERE),
        log_weight=zero,
        log_ratio=zero,
    )
    side = lax.fori_loop(jnp.int32(0), jnp.int32(2), weigh, present)

    moved = window.with_slot(window.with_slot(slots, RESHAPED, new_reshaped), PLACED, placed_in(side.cell))
    coefficients, residual = regression.draw(side.fit, jnp.where(setting.greedy, 0, normal))
    log_ratio = side.log_ratio + log_shape_ratio
    if rules.positive:
        log_ratio += _log_positive_ratio(setting, slots, moved, coefficients)
    accepted = log_ratio >= jnp.where(setting.greedy, 0, jnp.log(uniform[11]))
    return Outcome(accepted, moved, coefficients, residual, side.fit.basis)


def _reshaped(setting: Setting, old: Placed, placed: Placed, aims: Array, splits: Array, uniform: Array, normal: Array) -> tuple[Placed, Array]:
    """The reshaped event's proposal and its log ratio, which refuses a site that is not free."""

    def propose(_: tuple[Placed, Array]) -> tuple[Placed, Array]:
        geometry = setting.medium.shapes.geometry
        aim = proposals.aim_of(geometry, old, placed, aims, splits)
        new, log_ratio = proposals.reshape(geometry, setting.counts, old, uniform, normal, aim)
        site = jnp.clip(new.site, 0, CELLS * setting.scanner.stride - 1)
        log_ratio += arrays.at(setting.log_odds, site) - arrays.at(setting.log_odds, old.site)
        return Placed(site, new.event), jnp.where(site == new.site, log_ratio, -jnp.inf)

    return arrays.when(setting.reshapes, propose, (old, jnp.zeros((), uniform.dtype)))


def _log_cell_odds(rules: Rules, setting: Setting, sites: Array, reshaped: Placed, kind: Array) -> Array:
    """The prior of the placed event in each cell, beside the reshaped one."""
    distance = jnp.abs(sites - reshaped.site)
    beside = jnp.where(setting.reshapes, arrays.take(setting.potential, distance), 0)
    # Its kind is proposed as if the reshaped event were not there.
    both = setting.counts + population.counted(reshaped.event.kind, setting.counts.dtype)
    log_share = population.log_kind_prior(both, setting.rigid, kind) - population.log_kind_prior(setting.counts, setting.rigid, kind)
    log_odds = arrays.take(setting.log_odds, sites) + log_share - beside
    return jnp.where(jnp.arange(CELLS + 1) == NOWHERE, 0, log_odds)


def _log_positive_ratio(setting: Setting, old: Placed, new: Placed, coefficients: Array) -> Array:
    """The coefficients were drawn under a normal prior. This corrects it to Rayleigh's."""
    deviations = window.amplitude_deviations(old, setting.medium.spike_var)
    before = population.log_positive_factor(old.event.coefficients[:, model.WAVELET_MODE] / deviations)
    after = population.log_positive_factor(arrays.take(coefficients, jnp.minimum(window.first_columns(new), window.COLUMNS - 1)))
    return jnp.sum(jnp.where(new.event.kind != Kind.NONE, after, 0) - jnp.where(old.event.kind != Kind.NONE, before, 0))
