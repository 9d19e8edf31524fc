"""A sweep of moves over the whole trace, window by window, from a random start."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg._backend import streams
from jbg._backend.compiling import single_kernel
from jbg._backend.listing import listing
from jbg._numerics import arrays, regression
from jbg.deconvolution import echoes, moves, noise, population, screening, tails, window
from jbg.deconvolution.model import MODES, MOST_ORDER, Event, Kind, Problem, Rules, State
from jbg.deconvolution.proposals import CELLS, Scanner
from jbg.deconvolution.window import FIRST_NEIGHBOUR, PLACED, RESHAPED, Medium, Placed

_TAPS_A_STRIDE = 32  # A window is about as wide as a smooth wavelet is long,
_CELL_TURN = 0.7  # provided that the whitened wavelet turns by no more radians than this in a cell.
# Free events get this many reshapings for each placing, if none of them is loose and if all are.
_LEAST_RESHAPINGS, _MOST_RESHAPINGS = 1.0, 4.0
_PLACING_SHARE = 0.5  # of the reshapings, which also place an event
_FIRST_MOVE = 2  # The steps of the seed's stream before this one serve the other parts of the model.


class Manner(NamedTuple):
    """`anneals` and `greedy` are as in `moves.Setting`. `reluctance` adds to the events' repulsion."""

    anneals: Array
    greedy: Array
    reluctance: Array


class Swept(NamedTuple):
    """The events, their counts, and the innovations that they leave."""

    events: Event
    counts: Array
    errors: Array


class _Plan(NamedTuple):
    """What stays the same through a sweep. Arrays are padded by `width`, so that a window may overhang the ends."""

    width: int  # the most sites that a window can have
    reach: int  # the sites from which an event outside it can repel one inside
    samples: int  # that its sites can touch
    medium: Medium
    far_pulls: Array  # for each sample, the weighted innovations from there on against a decay, as they first were
    scanner: Scanner
    possible: Array
    site_count: Array
    potential: Array  # for each distance
    both_ways: Array  # and for each signed distance


class _Progress(NamedTuple):
    """`residual` is padded by the width, and `events.kind` by the width and the reach.

    From the window's last sample on, `residual` is as it first was. The moves have since added a decay to the
    innovations there, which starts at `far_change`.
    """

    events: Event
    counts: Array
    residual: Array
    far_change: Array


class _Part(NamedTuple):
    """The progress in one window: its events, with the kinds of those within reach too, and its residual."""

    events: Event
    counts: Array
    residual: Array
    workspace: Any = None


class _View(NamedTuple):
    """What stays the same in the window that starts at this entry of the padded arrays.

    Attributes:
        rows: Where its part of the events starts, but for their kinds. That part does not overhang the ends.
        first_site: The row of that part which is the window's first site.
        far_residual: The last sample's, as it first was.
    """

    start: Array
    rows: Array
    first_site: Array
    medium: Medium
    possible: Array
    far_residual: Array


def sweep(
    rules: Rules, problem: Problem, state: State, errors: Array, seed: Array, uniform: Array, manner: Manner
) -> Swept:
    """Move the events. `errors` are the state's innovations, and `uniform` has three entries."""
    plan = _plan(rules, problem, state, errors, manner.reluctance)
    taps = len(state.wavelet)
    sites = len(problem.possible)
    active = CELLS * plan.scanner.stride
    first = plan.width - (uniform[0] * active).astype(jnp.int32)
    windows = lax.div(plan.width + sites - first + active - 1, active)
    reshapings, visits = _visits(state, plan.scanner.stride, uniform[1:])

    due = screening.due_windows(
        rules,
        state,
        plan.scanner,
        data=_overhung(errors + arrays.convolve(state.echoes, state.noise.whitener), taps, plan.width),
        precisions=plan.medium.roots**2,
        urgent=arrays.pad(manner.anneals & (state.events.kind != Kind.NONE), plan.width, 0),
        first=first,
        windows=windows,
        seed=seed,
    )

    # A kernel of its own, since newer XLA drops the mark from the loop over a long trace's arrays.
    @single_kernel
    def moved(number: Array, view: _View, part: _Part) -> _Part:
        def turn(count: Array, part: _Part) -> _Part:
            reshapes = count < reshapings

            def move(part: _Part) -> _Part:
                step = _FIRST_MOVE + number * visits + count
                draws = streams.draws(seed, step, (window.COLUMNS + window.LANES,), errors.dtype)
                return _move(rules, problem, state, plan, manner, view, part, reshapes, *draws)

            # A reshaping needs an event, and leaves one, so it can skip an empty window.
            occupied = jnp.any(part.events.kind[plan.reach :][: plan.width] != Kind.NONE)
            return arrays.when(~reshapes | occupied, move, part)

        workspace = regression.workspace(plan.samples, window.COLUMNS, errors.dtype)
        return lax.fori_loop(jnp.int32(0), visits, turn, part._replace(workspace=workspace))._replace(workspace=None)

    def visit(index: Array, now: _Progress) -> _Progress:
        def leave(passed: Array, now: _Progress) -> _Progress:
            return _moved_on(plan, now, first + passed * active + plan.samples - 1, active)

        number = arrays.at(due.places, index)
        view = _view(plan, first + number * active)
        now = _with_part(now, view, moved(number, view, _part_of(plan, now, view)))
        following = jnp.where(index + 1 < due.length, arrays.at(due.places, index + 1), windows)
        return lax.fori_loop(number, jnp.where(state.shapes.decay > 0, following, number), leave, now)

    lead = plan.width + plan.reach
    start = _Progress(
        events=state.events._replace(kind=arrays.pad(state.events.kind, lead, lead)),
        counts=state.counts,
        residual=plan.medium.roots * _overhung(errors, taps, plan.width),
        far_change=jnp.zeros((), errors.dtype),
    )
    end = lax.fori_loop(jnp.int32(0), due.length, visit, start)
    first_sample = plan.width + taps - 1 + echoes.margin(taps)
    errors = arrays.divide(end.residual, plan.medium.roots)[first_sample:][: len(errors)]
    return Swept(end.events._replace(kind=end.events.kind[lead:][:sites]), end.counts, errors)


def stride_of(state: State) -> Array:
    """The sites in a cell."""
    most = _most_stride(len(state.wavelet))
    if most == 1:
        return jnp.int32(1)
    whitened = noise.whitened_wavelet(state)
    steps = jnp.diff(whitened)
    turn = jnp.sqrt(arrays.matmul(steps, steps) / arrays.matmul(whitened, whitened))
    return jnp.clip(_CELL_TURN / turn, 1, most).astype(jnp.int32)


def _most_stride(taps: int) -> int:
    return max(taps // _TAPS_A_STRIDE, 1)


def _overhung(samples: Array, taps: int, width: int) -> Array:
    return arrays.pad(echoes.by_span(samples, taps, MOST_ORDER), width, 2 * width + window.LANES)


def _view(plan: _Plan, start: Array) -> _View:
    medium = window.cut(plan.medium, start)
    sites = len(plan.possible) - 2 * plan.width
    rows = jnp.clip(start - plan.width, 0, max(sites - plan.width, 0))
    return _View(
        start=start,
        rows=rows,
        first_site=start - plan.width - rows,
        medium=medium,
        possible=arrays.cut(plan.possible, start, plan.width),
        far_residual=arrays.divide(arrays.at(plan.far_pulls, start + plan.samples - 1), medium.roots[-1]),
    )


def _part_of(plan: _Plan, now: _Progress, view: _View) -> _Part:
    marks = now.events._replace(kind=None)
    events = jax.tree.map(lambda field: arrays.cut(field, view.rows, min(plan.width, len(field))), marks)
    far = view.far_residual + view.medium.roots[-1] * now.far_change
    return _Part(
        events=events._replace(kind=arrays.cut(now.events.kind, view.start, plan.width + 2 * plan.reach)),
        counts=now.counts,
        residual=arrays.put(arrays.cut(now.residual, view.start, plan.samples), plan.samples - 1, far),
    )


def _with_part(now: _Progress, view: _View, part: _Part) -> _Progress:
    starts = Event(kind=view.start, delay=view.rows, stretch=view.rows, size=view.rows, coefficients=view.rows)
    return _Progress(
        events=jax.tree.map(arrays.paste, now.events, starts, part.events),
        counts=part.counts,
        residual=arrays.paste(now.residual, view.start, part.residual[:-1]),
        far_change=arrays.divide(part.residual[-1] - view.far_residual, view.medium.roots[-1]),
    )


def _moved_on(plan: _Plan, now: _Progress, last: Array, step: Array) -> _Progress:
    """The progress for a window that ends `step` samples after this `last` one."""
    powers = jnp.append(1, plan.medium.fading[plan.samples :][: plan.width - 1])
    change = jnp.where(jnp.arange(plan.width) < step, now.far_change * powers, 0)
    return now._replace(
        residual=arrays.add_at(now.residual, last, change * arrays.cut(plan.medium.roots, last, plan.width)),
        far_change=now.far_change * arrays.at(powers, step),
    )


def _plan(rules: Rules, problem: Problem, state: State, errors: Array, reluctance: Array) -> _Plan:
    taps = len(state.wavelet)
    width = (CELLS + 1) * _most_stride(taps)
    reach = population.reach(rules, taps, len(problem.possible))
    samples = width + window.support(taps)
    medium = window.medium_of(state, samples, overhang=(width, 2 * width + window.LANES))
    pulls = medium.roots**2 * _overhung(errors, taps, width)
    potential = population.pair_potential(rules, state, width + reach + 1, reluctance)
    return _Plan(
        width=width,
        reach=reach,
        samples=samples,
        medium=medium,
        far_pulls=tails.accumulated(pulls[::-1], state.shapes.decay)[::-1],
        scanner=_scanner(medium, stride_of(state)),
        possible=arrays.pad(problem.possible, width, width),
        site_count=problem.site_count,
        potential=potential,
        both_ways=jnp.concatenate([potential[:0:-1], potential]),
    )


def _scanner(medium: Medium, stride: Array) -> Scanner:
    def fill(cell: Array, rows: Array) -> Array:
        return arrays.put(rows, cell, window.copy_at(medium, cell * stride + lax.div(stride, jnp.int32(2))))

    blank = jnp.zeros((CELLS + 1, len(medium.copy) // 2), medium.copy.dtype)
    rows = lax.fori_loop(jnp.int32(0), jnp.int32(CELLS), fill, blank)
    columns = single_kernel(jnp.transpose)(rows)
    return Scanner(columns, columns**2, stride)


def _visits(state: State, stride: Array, uniform: Array) -> tuple[Array, Array]:
    """How many moves in each window reshape an event, and how many there are in all. Fractions round at random.

    There is a placing for each event that a window is expected to hold, and one more. A rigid event has no shape,
    and needs a reshaping only to move within its cell.
    """
    placings = 1 + state.tuning.rate * CELLS * stride
    free = _LEAST_RESHAPINGS + (_MOST_RESHAPINGS - _LEAST_RESHAPINGS) * state.tuning.loose_share
    reshapings = placings * jnp.where(state.rigid, stride > 1, free)
    placings, reshapings = (jnp.stack([placings, reshapings]) + uniform).astype(jnp.int32)
    return reshapings, placings + reshapings


def _move(
    rules: Rules,
    problem: Problem,
    state: State,
    plan: _Plan,
    manner: Manner,
    view: _View,
    now: _Part,
    reshapes: Array,
    uniform: Array,
    normal: Array,
) -> _Part:
    """One move in a window."""
    width = plan.width
    reach = plan.reach
    dtype = uniform.dtype
    kinds = now.events.kind
    near = listing(kinds != Kind.NONE)

    def count_inside(index: Array, bounds: Array) -> Array:
        edges = jnp.stack([jnp.int32(reach), reach + CELLS * plan.scanner.stride])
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
    log_odds += jnp.log(jnp.where(manner.greedy, 1, plan.scanner.stride * (rest + 1) / (rest + 2)))
    log_odds -= lax.fori_loop(jnp.int32(0), near.length, repel, jnp.zeros(width, dtype))
    setting = moves.Setting(
        medium=view.medium,
        scanner=plan.scanner,
        rigid=state.rigid,
        counts=counts,
        log_odds=jnp.where(view.possible, log_odds, -jnp.inf),
        potential=plan.potential,
        places=places,
        reshapes=filled[RESHAPED],
        anneals=manner.anneals,
        greedy=manner.greedy,
    )
    outcome = moves.move(rules, setting, slots, now.residual, now.workspace, moves.dice_of(uniform, normal))

    def keep(now: _Part) -> _Part:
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
