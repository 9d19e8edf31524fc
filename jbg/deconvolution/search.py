"""The blind search: anneal from many wavelets, and keep the run of greatest merit.

One loop makes every run, so that XLA compiles a run once.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jbg import _outcomes
from jbg._backend import streams
from jbg._backend.compiling import single_kernel
from jbg._numerics import arrays
from jbg.deconvolution import background, chain, density, echoes, noise, pooling, schedule, starts, transients, wavelet
from jbg.deconvolution.chain import Wavelet
from jbg.deconvolution.model import MOST_ORDER, Problem, Rules, State, Transient
from jbg.deconvolution.pooling import Pooled
from jbg.deconvolution.rounds import PATIENT, Parent, Round, Source, Start, rounds_for
from jbg.deconvolution.schedule import Stage
from jbg.estimation.student_t import energetic_window
from jbg.status import Status

_PARSIMONY = 0.8  # the share of the rigid events below which free ones are rivals
_SMOOTH = 0.85  # Under a wavelet smoother than this, rigid events imitate any shape cheaply, so free ones always are.
_MEMORY_LAGS, _LEAST_MEMORY = 6, 0.1  # A decay leaves the data this correlated for this long.
_ROUGH, _PLAIN_EVIDENCE = 0.75, 50.0  # No decay will beat a wavelet that is less smooth, and has more evidence.
_LEAST_GAIN = 0.5  # so that rounding never chooses between equal runs
# Starts stop taking the noise for white once those among this many runs trail by this many times what chance does.
_FIRST_RUNS, _HOPELESS = 4, 4.0
_DOWNWARD_SCORE = 1.5  # standard errors of skew, short of which a rise and a decay is taken to point up
# Decays are given up if this many runs gain under half of what free taps do, and those gain this much.
_FIRST_DECAYS, _OUTCLASSING = 3, 300.0
_LEAD = 2.0  # Free taps stop rivalling a decay that leads them by this many times what chance does,
_QUICK_DECAYS = 5  # and so do the slow runs for dense events, if this many before them have not bettered it.
_SAME_SHAPE, _SAME_WAVELET = 0.95, 0.995  # correlations
_LEAST_VOTES = 2
_LEAST_TRIES = 2  # in a round of several starts, however little the effort
_WINDOWS_A_LAP, _PHASE_A_LAP = 5, 0.1  # With more effort the fresh starts come round again, moved on by these.


class Found(NamedTuple):
    """The best run's wavelet, and the rest as in `Learned`. `evidence` is that run's or the null model's."""

    wavelet: Array
    decay: Array
    status: Array
    rigid_odds: Array
    coloured: Array
    pooled: Pooled
    evidence: Array


class _Run(NamedTuple):
    """What later starts need of a run. `delay` is what would put its events on the grid."""

    evidence: Array
    merit: Array
    wavelet: Array
    transient: Transient
    free_taps: Array
    delay: Array
    amplitudes: Array
    event_count: Array
    centred: Array
    echoes: Array
    innovations: Array
    rigid: Array
    coloured: Array
    strained: Array
    pooled: Pooled


class _Search(NamedTuple):
    round: Array
    runs: Array  # in all
    tried: Array  # in this round
    confirmed: Array  # since the last real gain
    votes: Array  # runs from the data that ended with the best wavelet's shape
    rigid_merit: Array  # the best of a rigid run
    white_merit: Array  # and of one that started with white noise
    most_support: Array  # that any run gave to there being events
    best: _Run
    free: _Run
    transient: _Run
    taps: _Run
    null: _Run


def find_wavelet(rules: Rules, taps: int, problem: Problem, key: Array, effort: Array) -> Found:
    """Run the rounds on rows of cleaned data."""
    seed = streams.seed_of(key)
    dtype = problem.trace.dtype

    remembers = rules.positive | (starts.least_correlation(problem.trace.ravel(), _MEMORY_LAGS) > _LEAST_MEMORY)

    zero = jnp.int32(0)
    no = jnp.array(False)
    lowest = jnp.array(-jnp.inf, dtype)
    none = _Run(
        evidence=lowest,
        merit=lowest,
        wavelet=jnp.eye(taps, dtype=dtype)[0],
        transient=transients.none(dtype),
        free_taps=zero,
        delay=jnp.zeros((), dtype),
        amplitudes=jnp.zeros(len(problem.possible), dtype),
        event_count=zero,
        centred=problem.trace.ravel(),
        echoes=jnp.zeros_like(problem.trace.ravel()),
        innovations=problem.trace.ravel(),
        rigid=no,
        coloured=no,
        strained=no,
        pooled=pooling.nothing(dtype),
    )
    first = _Search(
        round=zero,
        runs=zero,
        tried=zero,
        confirmed=zero,
        votes=zero,
        rigid_merit=lowest,
        white_merit=lowest,
        most_support=lowest,
        best=none,
        free=none,
        transient=none,
        taps=none,
        null=none,
    )
    rounds = rounds_for(rules)
    attempt = partial(_attempt, rules, rounds, problem, seed, effort, remembers)
    search = lax.while_loop(lambda search: search.round < len(rounds), attempt, first)
    status = _outcomes.first_status(
        (~density.is_evident(search.most_support, search.null.evidence), Status.NO_SPIKES),
        (search.votes < _LEAST_VOTES, Status.DISAGREEMENT),
    )
    best = search.best
    eventless = status == Status.NO_SPIKES

    def reconsider(wavelet: Array) -> Array:
        energy = arrays.matmul(best.centred, best.centred)
        left = best.centred - best.echoes
        return background.spectral_wavelet(problem, wavelet, best.pooled.whitener, left, energy, eventless)

    # Positive events and decays have a phase of their own, which no constant one can stand for.
    if rules.positive:
        transient = transients.start(taps, starts.fall_of(search.null.centred, taps))
        wavelet = jnp.where(eventless, transients.wavelet_of(transient, taps), best.wavelet)
        transient = arrays.select(eventless, transient, best.transient)
    else:
        wavelet = arrays.when(best.transient.height == 0, reconsider, best.wavelet)
        transient = best.transient
    return Found(
        wavelet=wavelet,
        decay=transients.decay_of(transient),
        status=status,
        rigid_odds=jnp.minimum(search.rigid_merit - search.free.merit, jnp.where(best.strained, 1, jnp.inf)),
        coloured=search.best.coloured,
        pooled=search.best.pooled,
        evidence=jnp.fmax(search.best.evidence, search.null.evidence),
    )


def _attempt(
    rules: Rules,
    rounds: Sequence[Round],
    problem: Problem,
    seed: Array,
    effort: Array,
    remembers: Array,
    search: _Search,
) -> _Search:
    """Make the next run. Varying a wavelet and simplifying it call libraries, which a kernel cannot."""
    start, parent = single_kernel(partial(_next_start, rounds))(search, effort)
    varied = _varied(start, parent, search.null)
    state = single_kernel(partial(_first_state, rules))(problem, start, parent, search.null, varied)
    state, _ = schedule.run(rules, Wavelet.MAXIMISE, problem, streams.fold_in(seed, search.runs), state, start.stage)
    simplified, cost = wavelet.simplified(state)
    run = single_kernel(partial(_appraised, rules))(problem, state, start.stage, search.null, simplified, cost)
    return single_kernel(partial(_after, rounds))(search, start, parent, run, effort, remembers)


def _appraised(
    rules: Rules, problem: Problem, state: State, stage: Stage, null: _Run, simplified: Array, cost: Array
) -> _Run:
    # A kernel of its own, since on a long trace the sums below keep the whole from being one.
    evidence = single_kernel(partial(density.log_evidence, rules))(problem, state) - cost
    amplitudes = echoes.amplitudes(state)
    turns = math.tau * state.events.delay
    return _Run(
        evidence=evidence,
        # Free taps get many more runs, so chance would favour them over a rise and a decay that is as good.
        merit=density.merit(rules, evidence, null.evidence, state)
        + (state.free_taps == 0) * density.chance_spread(state.listed.length),
        wavelet=simplified,
        transient=state.transient,
        free_taps=state.free_taps,
        delay=jnp.arctan2(arrays.matmul(amplitudes**2, jnp.sin(turns)), arrays.matmul(amplitudes**2, jnp.cos(turns)))
        / math.tau,
        amplitudes=amplitudes,
        event_count=state.listed.length,
        centred=noise.centred(problem, state),
        echoes=problem.seen.ravel() * state.echoes[MOST_ORDER:],
        innovations=problem.seen.ravel() * noise.innovations(problem, state),
        rigid=state.rigid,
        coloured=stage.white == 0,
        strained=density.is_strained(problem, state),
        pooled=pooling.of_state(problem, state),
    )


def _round(rounds: Sequence[Round], index: Array) -> Round:
    """A round, with the number of its starts in place of them."""
    return schedule.row_of([row._replace(starts=len(row.starts)) for row in rounds], index)


def _next_start(rounds: Sequence[Round], search: _Search, effort: Array) -> tuple[Start, _Run]:
    """The next start, and its parent."""
    now = _round(rounds, search.round)
    earlier = schedule.row_of(
        [sum(len(row.starts) for row in rounds[:index]) for index in range(len(rounds))], search.round
    )
    lap, place = jnp.divmod(search.tried, now.starts)
    start = schedule.row_of([start for row in rounds for start in row.starts], earlier + place)
    parent = arrays.replace(start.parent == Parent.FREE, search.free, search.best)
    parent = arrays.replace(start.parent == Parent.TRANSIENT, search.transient, parent)
    parent = arrays.replace(start.parent == Parent.TAPS, search.taps, parent)

    stage = arrays.select(start.inherits & ~parent.rigid, PATIENT._replace(settling=start.stage.settling), start.stage)
    lead = search.best.merit - search.white_merit
    white_fails = (search.runs > _FIRST_RUNS) & (lead > _HOPELESS * density.chance_spread(search.best.event_count))
    coloured = ((start.source >= Source.PRUNED) & parent.coloured) | (white_fails & ~now.decays)
    insists = start.white & ((lap == 0) | ~white_fails)
    stage = stage._replace(white=jnp.where(coloured & ~insists, 0, stage.white))
    lap = jnp.where(now.fresh, lap, 0)
    start = start._replace(
        # A round of one run spends more effort on that run, and the others on more runs.
        stage=schedule.with_effort(stage, jnp.where(now.starts == 1, effort, 1)),
        k=start.k + _WINDOWS_A_LAP * lap,
        phase=start.phase + jnp.where(start.source == Source.SPECTRUM, _PHASE_A_LAP * lap, 0),
        delay=start.delay + jnp.where((start.source == Source.PARENT) & stage.rigid, parent.delay, 0),
    )
    return start, parent


def _first_state(rules: Rules, problem: Problem, start: Start, parent: _Run, null: _Run, varied: Array) -> State:
    taps = len(parent.wavelet)
    fresh = start.source == Source.TRANSIENT
    transient = transients.start(taps, jnp.maximum(taps * start.width.astype(null.delay.dtype), 2))
    found = jnp.where(fresh, transients.wavelet_of(transient, taps), varied)
    if rules.positive:  # Positive events skew the matched filter's output upward, and a transient's onsets the slopes.
        slopes = jnp.diff(problem.trace) * problem.seen[:, 1:] * problem.seen[:, :-1]
        matched = arrays.back_project(null.centred, found)
        cubes = jnp.where(fresh, _skew_score(slopes), jnp.sum(matched**3))
        sign = jnp.where(cubes < -_DOWNWARD_SCORE * fresh, -1, 1)
        found *= sign
        transient = transient._replace(height=sign * transient.height)

    # A transient would not survive being moved or turned, so such a parent is taken as it is.
    kept = (start.source == Source.PARENT) & (parent.transient.height != 0)
    transient = arrays.select(kept, parent.transient, transient._replace(height=fresh * transient.height))
    free_taps = jnp.maximum((start.free * taps).astype(jnp.int32), kept * parent.free_taps)
    state = chain.init(
        problem, jnp.where(kept, parent.wavelet, found), start.stage.rigid, transients.decay_of(transient)
    )
    return state._replace(transient=transient, free_taps=jnp.where(kept | fresh, free_taps, taps))


def _skew_score(values: Array) -> Array:
    return arrays.divide(jnp.sum(values**3), jnp.sqrt(jnp.sum(values**6)))


def _varied(start: Start, parent: _Run, null: _Run) -> Array:
    values = null.centred
    taps = len(parent.wavelet)

    def window() -> Array:
        plain = jnp.where(start.stage.white == 0, null.innovations, values)
        return arrays.cut(
            arrays.pad(values, 0, taps), energetic_window(arrays.pad(plain, 0, taps - 1), taps, start.k), taps
        )

    sources = {
        Source.WINDOW: window,
        Source.SPECTRUM: lambda: starts.zero_phase(values, taps),
        Source.TRANSIENT: lambda: parent.wavelet,
        Source.PRUNED: lambda: starts.stacked(parent.centred, starts.strongest(parent.amplitudes, start.k)),
        Source.PARENT: lambda: starts.centred(parent.wavelet),
    }
    found = lax.switch(start.source, [sources[source] for source in Source])
    found = starts.turned(found, start.delay.astype(values.dtype), math.pi * start.phase.astype(values.dtype))
    return starts.tapered(found, start.width.astype(values.dtype))


def _after(
    rounds: Sequence[Round], search: _Search, start: Start, parent: _Run, run: _Run, effort: Array, remembers: Array
) -> _Search:
    """The search once a run has ended."""
    now = _round(rounds, search.round)
    null = run.event_count == 0
    merit = jnp.where(null, -jnp.inf, run.merit)
    # The last run is the slowest, so it wins ties.
    tie = density.chance_spread(run.event_count)
    taken = merit > search.best.merit + jnp.where(search.round == len(rounds) - 1, -tie, _LEAST_GAIN)
    best = arrays.replace(taken, run, search.best)
    free = arrays.replace(~run.rigid & (merit > search.free.merit), run, search.free)

    likeness = starts.likeness(run.wavelet, search.best.wavelet)
    seconds = search.votes + (start.source != Source.PARENT)
    votes = jnp.where(likeness > _SAME_SHAPE, seconds, jnp.where(taken, 1, search.votes))
    gain = merit - jnp.where(run.rigid & (start.parent == Parent.FREE), search.best.merit, parent.merit)
    # Runs that end with one wavelet still differ in their events, which is not what the search is for.
    unchanged = ~null & (starts.likeness(run.wavelet, parent.wavelet) > _SAME_WAVELET)
    betters = gain > jnp.where(unchanged, tie, density.SAME_EVIDENCE)
    confirms = ~now.fresh | unchanged | (gain > -density.SAME_EVIDENCE)
    confirmed = jnp.where(betters, 0, search.confirmed + confirms)
    decays = run.transient.height != 0
    support = density.support(run.evidence, run.event_count)
    after = _Search(
        round=search.round,
        runs=search.runs + 1,
        tried=search.tried + 1,
        confirmed=confirmed,
        votes=votes,
        rigid_merit=jnp.where(run.rigid, jnp.maximum(merit, search.rigid_merit), search.rigid_merit),
        white_merit=jnp.where(run.coloured, search.white_merit, jnp.maximum(merit, search.white_merit)),
        most_support=jnp.fmax(search.most_support, jnp.where(null, -jnp.inf, support)),
        best=best,
        free=free,
        transient=arrays.replace(decays & (merit > search.transient.merit), run, search.transient),
        taps=arrays.replace(~decays & (merit > search.taps.merit + _LEAST_GAIN), run, search.taps),
        null=arrays.replace(null & (run.evidence > search.null.evidence), run, search.null),
    )
    finished = (now.starts == 1) | (_is_exhausted(now, after, tie, effort) & (after.tried >= _LEAST_TRIES))
    return after._replace(
        round=jnp.where(finished, _next_round(rounds, after, remembers), after.round),
        tried=jnp.where(finished, 0, after.tried),
        confirmed=jnp.where(finished, 0, after.confirmed),
    )


def _is_exhausted(now: Round, search: _Search, tie: Array, effort: Array) -> Array:
    """Whether more of this round's runs would be wasted. Merits within `tie` differ only by chance."""
    best = search.best
    ran_out = search.tried >= effort * now.laps * now.starts
    settled = search.confirmed >= effort * now.patience

    achieved = best.merit - search.null.merit
    trailing = (achieved > _OUTCLASSING) & (search.transient.merit - search.null.merit < achieved / 2)
    outclassed = trailing & (search.tried >= _FIRST_DECAYS)
    # The decays' second lap is only to second a wavelet that one start alone has found.
    seconded = (search.tried >= effort * now.starts) & (search.votes >= _LEAST_VOTES)

    lead = best.merit - jnp.maximum(search.taps.merit, search.null.merit)
    decay_leads = (best.transient.height != 0) & (lead > _LEAD * tie)
    unbeaten = decay_leads & (search.confirmed >= effort * _QUICK_DECAYS) & (search.votes >= _LEAST_VOTES)
    return ran_out | settled | jnp.where(now.decays, outclassed | seconded | unbeaten, decay_leads)


def _next_round(rounds: Sequence[Round], search: _Search, remembers: Array) -> Array:
    """The next round that could better the runs so far."""
    best = search.best
    smoothness = starts.smoothness(best.wavelet)
    thrifty = search.free.event_count < _PARSIMONY * best.event_count - 1
    rivalled = ~best.rigid | best.strained | thrifty | (smoothness >= _SMOOTH)
    rough = (smoothness < _ROUGH) & (best.evidence > search.null.evidence + _PLAIN_EVIDENCE)

    def is_wanted(row: Round) -> Array:
        return (rivalled | (not row.rival)) & ((remembers & ~rough) | (not row.decays))

    wanted = jnp.stack([is_wanted(row) for row in rounds])
    numbers = jnp.arange(len(rounds), dtype=jnp.int32)
    return jnp.min(jnp.where(wanted & (numbers > search.round), numbers, len(rounds)))
