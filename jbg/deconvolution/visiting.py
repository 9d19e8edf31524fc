"""A visit to one window: several moves on its own copy of the events and the residual."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg._backend import streams
from jbg._backend.devices import VECTOR
from jbg._backend.listing import listing
from jbg._numerics import arrays, regression
from jbg.deconvolution import moves, population, window
from jbg.deconvolution.model import MODES, Event, Kind, Problem, Rules, State
from jbg.deconvolution.planning import Plan
from jbg.deconvolution.window import FIRST_NEIGHBOUR, PLACED, RESHAPED, Medium, Placed

_PLACING_SHARE = 0.5  # of the reshapings, which also place an event
_FIRST_MOVE = 2  # The steps of the seed's stream before this one serve the other parts of the model.


class Part(NamedTuple):
    """The progress in one window: its events, with the kinds of those within reach too, and its residual."""

    events: Event
    counts: Array
    residual: Array
    workspace: Any = None


class View(NamedTuple):
    """What stays the same in the window that starts at this entry of the padded arrays.

    Attributes:
        chance: That of a visit, were it empty.
        rows: Where its part of the events starts, but for their kinds. That part does not overhang the ends.
        first_site: The row of that part which is the window's first site.
        far_residual: The last sample's, as it first was.
    """

    start: Array
    chance: Array
    rows: Array
    first_site: Array
    medium: Medium
    energies: Array
    possible: Array
    far_residual: Array


def view_of(plan: Plan, start: Array, chance: Array) -> View:
    medium = window.cut(plan.medium, start)
    sites = len(plan.possible) - 2 * plan.width
    rows = jnp.clip(start - plan.width, 0, max(sites - plan.width, 0))
    return View(
        start=start,
        chance=chance,
        rows=rows,
        first_site=start - plan.width - rows,
        medium=medium,
        energies=arrays.matmul(medium.roots**2, plan.scanner.squares),
        possible=arrays.cut(plan.possible, start, plan.width),
        far_residual=arrays.divide(arrays.at(plan.far_pulls, start + plan.samples - 1), medium.roots[-1]),
    )


def visit(
    rules: Rules, problem: Problem, state: State, plan: Plan, view: View, part: Part, seed: Array, number: Array
) -> Part:
    """Make the moves of the sweep's window of this number."""
    dtype = part.residual.dtype

    def turn(count: Array, part: Part) -> Part:
        reshapes = count < plan.reshapings

        def move(part: Part) -> Part:
            step = _FIRST_MOVE + number * plan.turns + count
            draws = streams.draws(seed, step, (window.COLUMNS + VECTOR,), dtype)
            return _move(rules, problem, state, plan, view, part, reshapes, *draws)

        # A reshaping needs an event, and leaves one, so it can skip an empty window.
        occupied = jnp.any(part.events.kind[plan.reach :][: plan.width] != Kind.NONE)
        return arrays.when(~reshapes | occupied, move, part)

    start = part._replace(workspace=regression.workspace(plan.samples, window.COLUMNS, dtype))
    return lax.fori_loop(jnp.int32(0), plan.turns, turn, start)._replace(workspace=None)


def _move(
    rules: Rules,
    problem: Problem,
    state: State,
    plan: Plan,
    view: View,
    now: Part,
    reshapes: Array,
    uniform: Array,
    normal: Array,
) -> Part:
    """Choose the events that one move lifts, make it, and write back its outcome."""
    width = plan.width
    reach = plan.reach
    dtype = uniform.dtype
    kinds = now.events.kind
    near = listing(kinds != Kind.NONE)

    def count_inside(index: Array, bounds: Array) -> Array:
        edges = jnp.stack([jnp.int32(reach), reach + plan.scanner.sites])
        return bounds + (arrays.at(near.places, index) < edges)

    first, last = lax.fori_loop(jnp.int32(0), near.length, count_inside, jnp.zeros(2, jnp.int32))
    places = ~reshapes | (uniform[-1] < _PLACING_SHARE)
    indices, filled = window.pick(last - first, uniform[-4:-1], places, reshapes)
    indices = jnp.where(filled, first + indices, -1)
    sites = jnp.where(filled, arrays.take(near.places, jnp.maximum(indices, 0)) - reach, 0)
    slots = _lifted(now.events, arrays.take(kinds, sites + reach), sites, filled, view.first_site)

    def repel(index: Array, total: Array) -> Array:
        stays = (index != indices[PLACED]) & (index != indices[RESHAPED])
        return total + stays * arrays.cut(plan.both_ways, width + 2 * reach - arrays.at(near.places, index), width)

    counts = now.counts - _movable_counts(slots, dtype)
    log_odds = population.log_odds(problem.priors.rate, jnp.sum(counts) + filled[RESHAPED], plan.site_count)
    # An event is picked from one more than its absence is, and has a cell's sites to choose from.
    rest = (last - first - filled[PLACED]).astype(dtype)
    choices = plan.scanner.stride * (rest + 1) / (rest + 2)
    log_odds += jnp.log(jnp.where(plan.manner.greedy, 1, choices / jnp.where(rest == 0, view.chance, 1)))
    log_odds -= lax.fori_loop(jnp.int32(0), near.length, repel, jnp.zeros(width, dtype))
    setting = moves.Setting(
        medium=view.medium,
        scanner=plan.scanner,
        energies=view.energies,
        rigid=state.rigid,
        counts=counts,
        log_odds=jnp.where(view.possible, log_odds, -jnp.inf),
        potential=plan.potential,
        places=places,
        reshapes=filled[RESHAPED],
        anneals=plan.manner.anneals,
        greedy=plan.manner.greedy,
    )
    outcome = moves.move(rules, setting, slots, now.residual, now.workspace, moves.dice_of(uniform, normal))

    def keep(now: Part) -> Part:
        return now._replace(
            events=_written(now.events, slots, outcome, state.spike_var, view.first_site, reach),
            counts=counts + _movable_counts(outcome.slots, dtype),
            residual=outcome.residual,
        )

    # A reshaping that finds nothing to reshape does nothing, as it would in an empty window.
    accepted = outcome.accepted & (filled[RESHAPED] | ~reshapes)
    return arrays.when(accepted, keep, now._replace(workspace=None))._replace(workspace=outcome.workspace)


def _lifted(events: Event, kinds: Array, sites: Array, filled: Array, first_site: Array) -> Placed:
    """The slots' events, less any neighbours for whose modes there is no room."""
    kinds = window.within_room(jnp.where(filled, kinds, Kind.NONE))
    rows = jnp.where(filled, first_site + sites, 0)
    lifted = jax.tree.map(lambda field: arrays.take(field, rows), events._replace(kind=None))
    return Placed(sites, lifted._replace(kind=kinds))


def _movable_counts(slots: Placed, dtype: jnp.dtype) -> Array:
    placed, reshaped = slots.event.kind[:FIRST_NEIGHBOUR]
    return population.counted(placed, dtype) + population.counted(reshaped, dtype)


def _written(
    events: Event, old: Placed, outcome: moves.Outcome, spike_var: Array, first_site: Array, reach: int
) -> Event:
    """The events with the old slots' taken out, and the new ones' put in. The kinds start `reach` sites early."""
    kinds = events.kind
    for slot in (PLACED, RESHAPED):
        place = reach + old.site[slot]
        kinds = arrays.put(kinds, place, arrays.at(kinds, place) * (old.event.kind[slot] == Kind.NONE))
    standardised = arrays.pad(outcome.coefficients, 0, MODES)

    def write(index: Array, events: Event) -> Event:
        site, event = window.slot_of(outcome.slots, index)
        row = first_site + site

        def put(events: Event) -> Event:
            own = arrays.cut(standardised, arrays.at(outcome.first_columns, index), MODES)
            places = Event(kind=reach + site, delay=row, stretch=row, size=row, coefficients=row)
            return jax.tree.map(
                arrays.put, events, places, event._replace(coefficients=own * population.deviations(event, spike_var))
            )

        return arrays.when(event.kind != Kind.NONE, put, events)

    return lax.fori_loop(jnp.int32(0), window.slots_in_use(outcome.slots), write, events._replace(kind=kinds))
