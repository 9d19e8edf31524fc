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
from jbg.deconvolution.model import Event, Kind, Rules
from jbg.deconvolution.proposals import CELLS, NOWHERE, Scanner
from jbg.deconvolution.window import FIRST_NEIGHBOUR, PLACED, RESHAPED, SLOTS, Medium, Placed

_AIMED_SHARE = 0.7  # of the reshapings while annealing
_HOPPING_SHARE = 0.1  # of them at any time, which also go half a cycle: a ringing echo fits there too, upside down


class Setting(NamedTuple):
    """What a move is given, besides the events that it lifts. Sites count from the window's first.

    Attributes:
        energies: Those of the scanner's echoes, at unit noise.
        counts: The whole trace's number of each kind, without the placed and the reshaped event.
        log_odds: For each site, the prior of the placed event being in that cell over its not being there at all,
            beside the events that stay.
        potential: What the placed and the reshaped event take from the log prior, for each distance between them.
        places, reshapes: What the move is to try.
        anneals: The move need not be reversible.
        greedy: Take only what gains, and mean coefficients.
    """

    medium: Medium
    scanner: Scanner
    energies: Array
    rigid: Array
    counts: Array
    log_odds: Array
    potential: Array
    places: Array
    reshapes: Array
    anneals: Array
    greedy: Array


class Dice(NamedTuple):
    """A move's random numbers: uniforms, and last normals."""

    birth: Array
    within_cell: Array
    cell: Array
    reshape: Array
    aim: Array
    accept: Array
    walk: Array
    coefficients: Array


class Outcome(NamedTuple):
    """`coefficients` are standardised, and each slot's start at its entry of `first_columns`."""

    accepted: Array
    slots: Placed
    coefficients: Array
    first_columns: Array
    residual: Array
    workspace: Array


class _Placing(NamedTuple):
    """The cell that a scan proposes; and the prior over the chance of being proposed, of that and of the present."""

    cell: Array
    log_new: Array
    log_old: Array


class _Pass(NamedTuple):
    """Events join the regression from the last slot to the first: as they are, then as far as proposed otherwise."""

    slot: Array
    proposed: Array
    slots: Placed
    workspace: Array
    before: Regression  # for each slot, without a basis: the regression that its event joined. Last, the final one.
    placing: _Placing
    old_evidence: Array


def dice_of(uniform: Array, normal: Array) -> Dice:
    """Takes 11 uniforms, and 4 more normals than a regression has columns."""
    birth = uniform[:5]
    within_cell = uniform[5]
    cell = uniform[6]
    reshape = uniform[7:9]
    aim = uniform[9]
    accept = uniform[10]
    return Dice(birth, within_cell, cell, reshape, aim, accept, walk=normal[:4], coefficients=normal[4:])


def move(rules: Rules, setting: Setting, slots: Placed, residual: Array, workspace: Array, dice: Dice) -> Outcome:
    """Try one change to the slots' events. `residual` is what they leave of the window's samples."""
    stride = setting.scanner.stride
    old = window.slot_of(slots, PLACED)
    exists = old.event.kind != Kind.NONE
    aims = setting.anneals & ~setting.rigid & setting.reshapes & (dice.aim < _AIMED_SHARE)
    event = arrays.when(setting.places & ~exists, lambda _: _born(setting, aims, dice), old.event)
    within_cell = jnp.where(exists, lax.rem(old.site, stride), (dice.within_cell * stride).astype(jnp.int32))
    old_cell = jnp.where(exists, lax.div(old.site, stride), NOWHERE)
    reshaped, log_shape_ratio = _reshaped(setting, slots, aims, dice)

    def place(now: _Pass, fit: Regression) -> _Placing:
        log_odds = _log_cell_odds(setting, within_cell, window.slot_of(now.slots, RESHAPED), event.kind)
        variance = population.deviations(event, setting.medium.spike_var)[model.WAVELET_MODE] ** 2
        scanning = setting.medium, setting.scanner, setting.energies
        chances = proposals.scan(rules, setting.rigid, *scanning, fit, variance, log_odds, setting.greedy)
        cell = jnp.where(aims & exists, NOWHERE, arrays.choose(chances, dice.cell))
        both = jnp.stack([cell, old_cell])
        new, old = arrays.take(log_odds, both) - jnp.where(
            setting.greedy | aims, 0, jnp.log(arrays.take(chances, both))
        )
        return _Placing(cell, log_new=new, log_old=jnp.where(now.proposed, now.placing.log_old, old))

    def placed_in(cell: Array) -> Placed:
        site = jnp.minimum(cell, CELLS - 1) * stride + within_cell
        return Placed(site, event._replace(kind=jnp.where(cell == NOWHERE, Kind.NONE, event.kind)))

    def join(now: _Pass) -> _Pass:
        fit = _row(now.before, now.slot)._replace(basis=now.workspace)
        first = now.slot == PLACED
        scans = first & setting.places & (~now.proposed | setting.reshapes)
        placing = arrays.when(scans, lambda _: place(now, fit), now.placing)
        slots = arrays.when(
            first & now.proposed, lambda slots: window.with_slot(slots, PLACED, placed_in(placing.cell)), now.slots
        )
        fit = window.add_event(setting.medium, fit, window.slot_of(slots, now.slot), lifts=now.slot >= FIRST_NEIGHBOUR)

        turns = first & ~now.proposed & (setting.reshapes | (placing.cell != old_cell))
        slots = arrays.when(turns, lambda slots: window.with_slot(slots, RESHAPED, reshaped), slots)
        return _Pass(
            slot=jnp.where(turns, jnp.where(setting.reshapes, RESHAPED, PLACED), now.slot - 1),
            proposed=now.proposed | turns,
            slots=slots,
            workspace=fit.basis,
            before=_with_row(now.before, jnp.where(first, SLOTS, now.slot - 1), fit),
            placing=placing,
            old_evidence=jnp.where(now.proposed, now.old_evidence, regression.log_evidence(fit)),
        )

    zero = jnp.zeros((), residual.dtype)
    last = window.slots_in_use(slots) - 1
    empty = regression.start(workspace, window.lift(setting.medium, slots, residual))
    blank = jax.tree.map(lambda field: jnp.zeros((SLOTS + 1, *field.shape), field.dtype), empty._replace(basis=None))
    start = _Pass(
        last, jnp.array(False), slots, workspace, _with_row(blank, last, empty), _Placing(old_cell, zero, zero), zero
    )
    end = lax.while_loop(lambda now: now.slot >= 0, join, start)

    fit = _row(end.before, SLOTS)._replace(basis=end.workspace)
    coefficients, residual = regression.draw(fit, jnp.where(setting.greedy, 0, dice.coefficients))
    first_columns = end.before.columns[:SLOTS]
    gain = regression.log_evidence(fit) - end.old_evidence + end.placing.log_new - end.placing.log_old + log_shape_ratio
    log_ratio = jnp.where(end.proposed, gain, 0)
    amplitudes = arrays.take(coefficients, jnp.minimum(first_columns, window.COLUMNS - 1))
    log_ratio += _log_amplitude_ratio(rules, setting, slots, end.slots, amplitudes)
    accepted = (log_ratio >= jnp.where(setting.greedy, 0, jnp.log(dice.accept))) & (exists | (fit.columns > 0))
    return Outcome(accepted, end.slots, coefficients, first_columns, residual, end.workspace)


def _row(fits: Regression, index: Array | int) -> Regression:
    return jax.tree.map(lambda field: arrays.at(field, index), fits)


def _with_row(fits: Regression, index: Array, fit: Regression) -> Regression:
    return jax.tree.map(lambda field, entry: arrays.put(field, index, entry), fits, fit._replace(basis=None))


def _born(setting: Setting, splits: Array, dice: Dice) -> Event:
    """The event that a birth would make. A split that is aimed makes one of the wavelet's own shape."""
    event = proposals.new_event(setting.counts, setting.rigid, dice.birth)
    zero = jnp.zeros_like(event.delay)
    return arrays.select(splits, event._replace(kind=jnp.int32(Kind.TIMED), delay=zero, stretch=zero), event)


def _reshaped(setting: Setting, slots: Placed, aims: Array, dice: Dice) -> tuple[Placed, Array]:
    """The reshaped event as proposed, and the log ratio of its priors over its proposals."""
    old = window.slot_of(slots, RESHAPED)

    def propose(_: tuple[Placed, Array]) -> tuple[Placed, Array]:
        geometry = setting.medium.shapes.geometry
        placed = window.slot_of(slots, PLACED)
        aim = proposals.aim_of(geometry, old, placed, taken=aims, places=setting.places)
        hops = dice.aim > 1 - _HOPPING_SHARE
        new, log_ratio = proposals.reshape(geometry, setting.counts, old, dice.reshape, dice.walk, aim, hops)
        site = jnp.clip(new.site, 0, setting.scanner.sites - 1)
        log_ratio += arrays.at(setting.log_odds, site) - arrays.at(setting.log_odds, old.site)
        return Placed(site, new.event), jnp.where(site == new.site, log_ratio, -jnp.inf)

    return arrays.when(setting.reshapes, propose, (old, jnp.zeros((), dice.walk.dtype)))


def _log_cell_odds(setting: Setting, within_cell: Array, reshaped: Placed, kind: Array) -> Array:
    """The prior of the placed event in each cell, and 0 for nowhere, beside the reshaped one."""
    cells = jnp.arange(CELLS + 1, dtype=jnp.int32)
    sites = cells * setting.scanner.stride + within_cell

    def beside_reshaped(log_odds: Array) -> Array:
        # The placed event's kind is proposed as if the reshaped one were not there.
        both = setting.counts + population.counted(reshaped.event.kind, setting.counts.dtype)
        log_odds += population.log_kind_prior(both, setting.rigid, kind)
        log_odds -= population.log_kind_prior(setting.counts, setting.rigid, kind)
        return log_odds - arrays.take(setting.potential, jnp.abs(sites - reshaped.site))

    return jnp.where(
        cells == NOWHERE, 0, arrays.when(setting.reshapes, beside_reshaped, arrays.take(setting.log_odds, sites))
    )


def _log_amplitude_ratio(rules: Rules, setting: Setting, old: Placed, new: Placed, amplitudes: Array) -> Array:
    """The new standardised amplitudes were drawn under a normal prior. This corrects it to their own."""
    spike_var = setting.medium.spike_var
    deviations = jnp.sqrt(spike_var * arrays.take(jnp.asarray(model.SIZES, spike_var.dtype), old.event.size))
    before = population.log_amplitude_factor(
        rules, setting.rigid, setting.medium.alike, old.event.coefficients[:, model.WAVELET_MODE] / deviations
    )
    after = population.log_amplitude_factor(rules, setting.rigid, setting.medium.alike, amplitudes)
    return jnp.sum(jnp.where(new.event.kind != Kind.NONE, after, 0) - jnp.where(old.event.kind != Kind.NONE, before, 0))
