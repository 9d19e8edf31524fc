"""A sweep of moves over the whole trace, window by window, from a random start."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg._backend import streams
from jbg._backend.listing import listing
from jbg._numerics import arrays, regression
from jbg.deconvolution import levels, echoes, model, moves, noise, population, window
from jbg.deconvolution.model import MODES, MOST_ORDER, Event, Kind, Problem, Rules, State
from jbg.deconvolution.proposals import CELLS, Scanner
from jbg.deconvolution.window import PLACED, RESHAPED, Medium, Placed
import os
E=lambda n,d: float(os.environ.get(n,d))
_TAPS_A_STRIDE = 48  # A window is about as wide as a smooth wavelet is long,
_MOST_STRIDE = 8  # up to this many sites a cell,
_CELL_TURN = 0.7  # provided that the whitened wavelet turns by no more radians than this in a cell.
_PLACINGS_AN_EVENT = 1.0  # in a sweep, besides one for each window
_RIGID_RESHAPINGS, _FREE_RESHAPINGS = E("RR",1.), E("FR",3.)  # as a multiple of the placings, if no event or each is off the grid
_SPLIT_SHARE = 0.5  # of the reshapings, which also place an event
_LANES = 8  # Vectors of a multiple of this length leave a CPU no remainder to loop over.
_FIRST_MOVE = 2  # The steps of the seed's stream before this one serve the other parts of the model.


class _Sweep(NamedTuple):
    """`events.kind` and `residual` are padded, so that a window may overhang the ends."""

    events: Event
    counts: Array
    residual: Array
    workspace: Array


def window_sites(taps: int) -> int:
    """The most sites that a window can have."""
    return (CELLS + 1) * min(-(-taps // _TAPS_A_STRIDE), _MOST_STRIDE)


def medium_of(problem: Problem, state: State, noise_var: Array) -> Medium:
    """The medium of the whole trace."""
    taps = len(state.wavelet)
    return Medium(
        shapes=state.shapes,
        whitener=state.noise.whitener,
        spike_var=state.spike_var,
        seen=echoes.by_span(problem.seen.ravel(), taps, MOST_ORDER),
        roots=echoes.by_span(jnp.sqrt(levels.weights(state) / noise_var), taps, MOST_ORDER),
    )


def sweep(
    rules: Rules, problem: Problem, state: State, errors: Array, seed: Array, uniform: Array, climbs: Array, greedy: Array, reluctance: Array
) -> tuple[Event, Array]:
    """New events, and their counts. `errors` are the state's innovations."""
    taps, sites, dtype = len(state.wavelet), len(problem.possible), errors.dtype
    width = window_sites(taps)
    samples = -(-(width + echoes.span(taps) + MOST_ORDER) // _LANES) * _LANES
    reach = population.reach(rules, taps, sites)  # of an event outside the window into it
    whole = medium_of(problem, state, jnp.maximum(state.noise.variance, state.tuning.hot_var))
    residual = arrays.pad(whole.roots * echoes.by_span(errors, taps, MOST_ORDER), width, width + _LANES)
    whole = whole._replace(seen=arrays.pad(whole.seen, width, width + _LANES), roots=arrays.pad(whole.roots, width, width + _LANES))
    possible = arrays.pad(problem.possible, width, width)
    site_count = population.site_count(problem)

    potential = population.pair_potential(rules, state, width + reach + 1, reluctance)
    both_ways = jnp.concatenate([potential[:0:-1], potential])
    scanner = _scanner(state, width, samples)
    active = CELLS * scanner.stride
    first = width - (uniform[0] * active).astype(jnp.int32)
    windows = lax.div(width + sites - first + active - 1, active)
    placings, visits = _visits(state, scanner.stride, uniform[1:3])

    def move(number: Array, start: Array, places_only: Array, now: _Sweep) -> _Sweep:
        uniform, normal = streams.draws(seed, number, (window.COLUMNS + 4,), dtype)
        near = arrays.cut(now.events.kind, start, width + 2 * reach)
        inside = jnp.arange(width) < active
        kinds = jnp.where(inside, near[reach : reach + width], Kind.NONE)
        places = places_only | (uniform[-1] < _SPLIT_SHARE)
        picked, filled = window.pick(kinds, uniform[-4:-1], places, ~places_only)
        slots = _slots(now.events, kinds, picked, filled, start - width)

        # The placed and the reshaped event are taken away, to be judged anew.
        movable = jnp.where(filled, picked, -1 - reach)[: window.FIRST_NEIGHBOUR, None]
        staying = (near != Kind.NONE) & jnp.all(jnp.arange(-reach, width + reach, dtype=jnp.int32) != movable, 0)
        others = listing(staying)

        def add_potential(index: Array, total: Array) -> Array:
            return total + arrays.cut(both_ways, width + 2 * reach - arrays.at(others.places, index), width)

        crowding = lax.fori_loop(jnp.int32(0), others.count, add_potential, jnp.zeros(width, dtype))
        counts = now.counts - _movable_counts(slots, dtype)
        rest = jnp.sum(kinds != Kind.NONE, dtype=dtype) - filled[PLACED]
        log_odds = population.log_odds(problem.priors.rate, jnp.sum(counts) + filled[RESHAPED], site_count)
        # An event is picked from one more than its absence is, and has a cell's sites to choose from.
        log_odds += jnp.log(jnp.where(greedy, 1, scanner.stride * (rest + 1) / (rest + 2)))
        setting = moves.Setting(
            medium=whole._replace(seen=arrays.cut(whole.seen, start, samples), roots=arrays.cut(whole.roots, start, samples)),
            scanner=scanner,
            counts=counts,
            log_odds=jnp.where(arrays.cut(possible, start, width), log_odds - crowding, -jnp.inf),
            rigid=state.rigid,
            potential=potential,
            places=places,
            reshapes=filled[RESHAPED],
            climbs=climbs,
            greedy=greedy,
        )
        outcome = moves.move(rules, setting, slots, arrays.cut(now.residual, start, samples), now.workspace, uniform, normal)

        def keep(now: _Sweep) -> _Sweep:
            return now._replace(
                events=_written(now.events, slots, outcome, state.spike_var, start - width, width + reach),
                counts=counts + _movable_counts(outcome.slots, dtype),
                residual=arrays.paste(now.residual, start, outcome.residual),
            )

        return arrays.when(outcome.accepted, keep, now._replace(workspace=None))._replace(workspace=outcome.workspace)

    def visit(number: Array, now: _Sweep) -> _Sweep:
        start = first + lax.div(number, visits) * active
        places_only = lax.rem(number, visits) >= visits - placings
        # A reshaping needs an event, and leaves one, so it can skip an empty window.
        kinds = arrays.cut(now.events.kind, start + reach, width)
        occupied = jnp.any((kinds != Kind.NONE) & (jnp.arange(width) < active))
        return arrays.when(places_only | occupied, lambda now: move(_FIRST_MOVE + number, start, places_only, now), now)

    events = state.events._replace(kind=arrays.pad(state.events.kind, width + reach, width + reach))
    start = _Sweep(events, state.counts, residual, regression.workspace(samples, window.COLUMNS, dtype))
    end = lax.fori_loop(jnp.int32(0), windows * visits, visit, start)
    return end.events._replace(kind=end.events.kind[width + reach :][:sites]), end.counts


def _scanner(state: State, width: int, samples: int) -> Scanner:
    whitened = noise.whiten(arrays.pad(state.wavelet, 0, MOST_ORDER), state.noise.whitener)
    turn = jnp.sqrt(jnp.sum(jnp.diff(whitened) ** 2) / jnp.sum(whitened**2))
    stride = jnp.clip(_CELL_TURN / turn, 1, width // (CELLS + 1)).astype(jnp.int32)
    lead = width + echoes.margin(len(state.wavelet))
    padded = arrays.pad(whitened, lead, width + samples - lead - len(whitened))
    middles = jnp.arange(CELLS, dtype=jnp.int32) * stride + lax.div(stride, jnp.int32(2))
    rows = jax.vmap(lambda middle: arrays.cut(padded, width - middle, samples))(middles)
    rows = arrays.pad(rows, 0, 1)
    return Scanner(rows, rows**2, stride)


def _visits(state: State, stride: Array, uniform: Array) -> tuple[Array, Array]:
    """How many moves in each window only place an event, and how many there are in all. Fractions round at random."""
    placings = 1 + _PLACINGS_AN_EVENT * state.tuning.rate * CELLS * stride
    reshapings = placings * jnp.where(state.rigid, stride > 1, _RIGID_RESHAPINGS + (_FREE_RESHAPINGS - _RIGID_RESHAPINGS) * state.tuning.loose_share)
    placings, reshapings = (jnp.stack([placings, reshapings]) + uniform).astype(jnp.int32)
    return placings, placings + reshapings


def _slots(events: Event, kinds: Array, picked: Array, filled: Array, first_site: Array) -> Placed:
    sites = jnp.where(filled, first_site + picked, 0)
    lifted = jax.tree.map(lambda field: arrays.take(field, sites), events._replace(kind=None))
    return Placed(picked, lifted._replace(kind=jnp.where(filled, arrays.take(kinds, picked), Kind.NONE)))


def _movable_counts(slots: Placed, dtype: jnp.dtype) -> Array:
    return population.counted(slots.event.kind[PLACED], dtype) + population.counted(slots.event.kind[RESHAPED], dtype)


def _written(events: Event, old: Placed, outcome: moves.Outcome, spike_var: Array, first_site: Array, lead: int) -> Event:
    """The events with the old slots' taken out, and the new ones' put in. `events.kind` has `lead` entries in front."""
    kinds = events.kind
    for slot in (PLACED, RESHAPED):
        place = lead + first_site + old.site[slot]
        kinds = arrays.put(kinds, place, jnp.where(old.event.kind[slot] != Kind.NONE, Kind.NONE, arrays.at(kinds, place)))
    columns = window.first_columns(outcome.slots)
    standardised = arrays.pad(outcome.coefficients, 0, MODES)

    def write(index: Array, events: Event) -> Event:
        site, event = window.slot_of(outcome.slots, index)
        coefficients = population.deviations(event, spike_var) * arrays.cut(standardised, arrays.at(columns, index), MODES)
        site += first_site
        places = Event(kind=lead + site, delay=site, stretch=site, size=site, coefficients=site)

        def put(events: Event) -> Event:
            return jax.tree.map(arrays.put, events, places, event._replace(coefficients=coefficients))

        return arrays.when(event.kind != Kind.NONE, put, events)

    return lax.fori_loop(jnp.int32(0), window.slots_in_use(outcome.slots), write, events._replace(kind=kinds))
