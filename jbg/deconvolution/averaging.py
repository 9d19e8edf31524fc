"""The posterior of one trace whose wavelet is known: find out whether it is rigid, then average two chains."""

from enum import IntEnum
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg._backend import streams
from jbg._backend.compiling import single_kernel
from jbg._numerics import arrays
from jbg.deconvolution import caution, chain, density, planning, schedule
from jbg.deconvolution.chain import Wavelet
from jbg.deconvolution.learning import Learned
from jbg.deconvolution.model import Problem, Rules, State
from jbg.deconvolution.schedule import Stage
from jbg.deconvolution.tally import Tally, tally
from jbg.status import Status


class Start(IntEnum):
    PILOT = 0  # from no events. The pilot of greatest merit decides how the chains start.
    RETRIED = 1  # a pilot too, which is run only if the best so far is free
    FREED = 2  # and one from the best so far with its events set free
    RETUNED = 3  # the best pilot goes on under its own repulsion, which merges thickets, and sets it again
    BEST = 4  # from where the best pilot ended
    AFRESH = 5  # from no events, but rigid or free, and white or coloured, as that pilot was


class Row(NamedTuple):
    """A run, with its stage for rigid events and for free ones. A pilot has the same in both."""

    start: Start
    rigid: Stage
    free: Stage


def _pilot(stage: Stage, start: Start = Start.PILOT) -> Row:
    return Row(start, stage, stage)


_DRAWS = 64  # for each chain
_RIGID = Stage(rigid=True, cooling=1.25, settling=8, white=4)
_FREE = Stage(cooling=1.3, settling=16, white=6, climbs=3)
SCHEDULE = (
    _pilot(schedule.NULL_MODEL._replace(draws=4)),
    _pilot(_RIGID),
    _pilot(_RIGID._replace(white=0)),
    _pilot(_FREE),
    _pilot(_FREE._replace(cooling=1.2, reluctance=5.0), Start.RETRIED),
    _pilot(_FREE._replace(settling=8, white=0, reluctance=0.0), Start.FREED),
    Row(Start.RETUNED, _RIGID._replace(settling=0, climbs=0), _FREE._replace(settling=12, white=0, reluctance=0.0)),
    Row(
        Start.BEST,
        _RIGID._replace(settling=1, white=0, draws=_DRAWS),
        _FREE._replace(settling=10, white=0, reluctance=0.0, draws=_DRAWS),
    ),
    Row(Start.AFRESH, _RIGID._replace(settling=12, draws=_DRAWS), _FREE._replace(draws=_DRAWS)),
)
# Under a smooth wavelet events slide, and the chain needs up to this many times more steps to follow them.
_SMOOTH_EFFORT = 5
_DECISIVE_ODDS = 10.0  # If the search found these log odds for one kind of trace, the other needs no pilot.
_PROBING_REPULSION = 8.0  # A thicket hides the departures that it imitates, so retuning starts with at least this.
_STUCK = 1.4  # times what chance does to a chain's evidence
_SAME_PLACE = 2  # Where an event lies, within this many sites, is no disagreement.


class Averaged(NamedTuple):
    """`disagreement` is the energy of the signal in which the two chains' means differ."""

    mean: Tally
    spikeless: Array
    disagreement: Array
    evidence: Array


class _Outcome(NamedTuple):
    mean: Tally
    evidence: Array
    event_count: Array


class _Pilot(NamedTuple):
    """The best pilot so far. Its state has the repulsion that it calls for."""

    state: State
    merit: Array
    null_evidence: Array
    coloured: Array


def average(rules: Rules, problem: Problem, key: Array, learned: Learned, effort: Array) -> Averaged:
    """Run the schedule. The learned wavelet has unit energy."""
    seed = streams.seed_of(key)
    blank = chain.init(problem, learned.wavelet, rigid=True, decay=learned.decay)
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(tally, problem, blank))
    lowest = jnp.array(-jnp.inf, problem.trace.dtype)

    def run(best: _Pilot, index: Array) -> tuple[_Pilot, _Outcome]:
        row = schedule.row_of(SCHEDULE, index)
        stage = _stage(row, best, learned, effort)
        outcome = _Outcome(nothing, evidence=lowest, event_count=jnp.zeros_like(lowest))
        return arrays.when(stage.settling > 0, lambda _: attempt(best, index, row, stage), (best, outcome))

    def attempt(best: _Pilot, index: Array, row: Row, stage: Stage) -> tuple[_Pilot, _Outcome]:
        start = _first_state(row, stage, best, blank)
        end, total = schedule.run(
            rules, Wavelet.HOLD, problem, streams.fold_in(seed, index), start, stage, _added, nothing
        )
        mean = jax.tree.map(lambda values: values / jnp.maximum(stage.draws, 1).astype(values.dtype), total)
        evidence = single_kernel(partial(density.log_evidence, rules))(problem, end)
        best = best._replace(null_evidence=jnp.where(stage.events, best.null_evidence, evidence))
        merit = density.merit(rules, evidence, best.null_evidence, end)
        wins = jnp.where(row.start <= Start.FREED, merit > best.merit, row.start == Start.RETUNED)

        def ended(best: _Pilot) -> _Pilot:
            coloured = jnp.where(row.start <= Start.RETRIED, stage.white == 0, best.coloured)
            return best._replace(state=single_kernel(caution.cautious)(problem, end), merit=merit, coloured=coloured)

        return arrays.when(wins & stage.events, ended, best), _Outcome(mean, evidence, jnp.sum(end.counts))

    none = _Pilot(blank, merit=lowest, null_evidence=lowest, coloured=learned.coloured)
    _, outcomes = lax.scan(run, none, jnp.arange(len(SCHEDULE), dtype=jnp.int32))
    return _verdict(outcomes, learned.status)


def _stage(row: Row, best: _Pilot, learned: Learned, effort: Array) -> Stage:
    """A row's stage for this trace. That of a pilot which cannot win has no steps."""
    pilot = row.start <= Start.FREED
    stage = arrays.select(best.state.rigid, row.rigid, row.free)
    # The rigid pilots try both starts for the noise, and the other runs follow the better.
    follows = ~(pilot & stage.rigid)
    stage = stage._replace(white=jnp.where(follows & best.coloured, 0, stage.white))

    slowness = _slowness(best)
    # Free events also slide by reshaping, so they need less of that.
    free_slowness = jnp.where(pilot, 1, jnp.sqrt(slowness))
    stage = schedule.with_effort(stage, effort * jnp.where(stage.rigid, slowness, free_slowness))

    odds_against = jnp.where(stage.rigid, -learned.rigid_odds, learned.rigid_odds)
    ruled_out = pilot & stage.events & (odds_against > _DECISIVE_ODDS)
    needless = jnp.where(best.state.rigid, row.start == Start.RETRIED, row.start == Start.FREED)
    return arrays.select(ruled_out | needless, stage._replace(settling=0, climbs=0), stage)


def _slowness(best: _Pilot) -> Array:
    """How many times more steps it takes to follow neighbours that slide together from cell to cell."""
    state = best.state
    smoothness = jnp.cos(state.shapes.geometry.frequency * planning.stride_of(state))
    lonely = (state.listed.length > 0) & ~density.has_overlaps(state)
    return jnp.where(lonely, 1, 1 + _SMOOTH_EFFORT * smoothness**4)


def _first_state(row: Row, stage: Stage, best: _Pilot, blank: State) -> State:
    repulsion = jnp.where(jnp.equal(row.start, Start.AFRESH), best.state.tuning.repulsion, 0)
    fresh = blank._replace(rigid=stage.rigid, tuning=blank.tuning._replace(repulsion=repulsion))
    state = arrays.replace(jnp.equal(row.start, Start.BEST) | (row.start == Start.RETUNED), best.state, fresh)
    probing = jnp.maximum(state.tuning.repulsion, _PROBING_REPULSION * (row.start == Start.RETUNED))
    state = state._replace(tuning=state.tuning._replace(repulsion=probing))
    return arrays.replace(jnp.equal(row.start, Start.FREED), chain.freed(best.state), state)


def _verdict(outcomes: _Outcome, search_status: Array) -> Averaged:
    """From each row's outcome: the first is the null model's, and the last two are the chains'."""
    means, evidence, counts = outcomes
    zero = jnp.zeros((), evidence.dtype)
    null = jax.tree.map(lambda values: values[0], means)._replace(rate=zero, spike_var=zero)
    # A chain that ends far below the other was stuck where the posterior has no mass.
    evidence = jnp.where(jnp.isnan(evidence), -jnp.inf, evidence)
    stuck = evidence[-2:] < jnp.max(evidence[-2:]) - _STUCK * density.chance_spread(jnp.min(counts[-2:]))
    first, second = len(SCHEDULE) - 2 + stuck[0], len(SCHEDULE) - 1 - stuck[1]
    mean = jax.tree.map(lambda values: (arrays.at(values, first) + arrays.at(values, second)) / 2, means)
    evident = jnp.any(density.is_evident(density.support(evidence[1:], counts[1:]), evidence[0]))
    spikeless = (search_status == Status.NO_SPIKES) | ~evident
    gap = arrays.moving_sum(means.signal[-1] - means.signal[-2], _SAME_PLACE)
    return Averaged(
        mean=arrays.replace(spikeless, null, mean),
        spikeless=spikeless,
        disagreement=jnp.sum(gap**2) / (2 * _SAME_PLACE + 1),
        evidence=jnp.where(spikeless, evidence[0], jnp.max(evidence[-2:])),
    )


def _added(problem: Problem, total: Tally, _: Array, state: State) -> Tally:
    return jax.tree.map(jnp.add, total, single_kernel(tally)(problem, state))
