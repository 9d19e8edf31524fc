"""The posterior of one trace whose wavelet is known: find out whether it is rigid, then average its chains."""

from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg._backend import streams
from jbg._backend.compiling import single_kernel
from jbg._numerics import arrays
from jbg.deconvolution import caution, chain, consensus, density, planning, schedule
from jbg.deconvolution.chain import Wavelet
from jbg.deconvolution.consensus import Outcome
from jbg.deconvolution.learning import Learned
from jbg.deconvolution.model import Problem, Rules, State
from jbg.deconvolution.schedule import Stage
from jbg.deconvolution.tally import Tally, tally
from jbg.status import Status


class Start(IntEnum):
    PILOT = 0  # from no events. The pilot of greatest merit decides how the chains start.
    RIVAL = 1  # a pilot with free events, which is run unless the rigid ones lost much by being freed
    RETRIED = 2  # one that is run only if the best so far is free
    FREED = 3  # and one from the best rigid pilot with its events set free
    RETUNED = 4  # a best pilot that is free goes on under its own repulsion, which merges thickets, and resets it
    BEST = 5  # a chain from where the best pilot ended
    AFRESH = 6  # from no events, but rigid or free, and white or coloured, as that pilot was
    FURTHER = 7  # the same, and run only if those two differ


class Row(NamedTuple):
    """A run, with its stage for rigid events and for free ones. A pilot has the same in both."""

    start: Any
    rigid: Stage
    free: Stage


def _pilot(stage: Stage, start: Start = Start.PILOT) -> Row:
    return Row(start, stage, stage)


_RIGID_DRAWS, _FREE_DRAWS = 32, 64  # for each chain. Free events need more for the errors of their times.
_RIGID = Stage(rigid=True, cooling=1.25, settling=8, white=4)
_FREE = Stage(cooling=1.3, settling=16, white=6, climbs=3)
_RIGID_CHAIN = _RIGID._replace(settling=12, draws=_RIGID_DRAWS)
_FURTHER = Row(Start.FURTHER, _RIGID_CHAIN, _FREE._replace(draws=_FREE_DRAWS // 2))
SCHEDULE = (
    _pilot(schedule.NULL_MODEL._replace(draws=4)),
    _pilot(_RIGID),
    _pilot(_RIGID._replace(white=0)),
    _pilot(_FREE._replace(settling=8, white=0, reluctance=0.0), Start.FREED),
    _pilot(_FREE, Start.RIVAL),
    _pilot(_FREE._replace(cooling=1.2, reluctance=5.0), Start.RETRIED),
    _pilot(_FREE._replace(settling=12, white=0, reluctance=0.0), Start.RETUNED),
    Row(
        Start.BEST,
        _RIGID_CHAIN._replace(settling=1, white=0),
        _FREE._replace(settling=10, white=0, reluctance=0.0, draws=_FREE_DRAWS),
    ),
    Row(Start.AFRESH, _RIGID_CHAIN, _FREE._replace(draws=_FREE_DRAWS)),
    _FURTHER,
    _FURTHER,
)
_FIRST_CHAIN = [row.start for row in SCHEDULE].index(Start.BEST)
# Under a smooth wavelet events slide, and the chain needs up to this many times more steps to follow them.
_SMOOTH_EFFORT = 5
_DECISIVE_ODDS = 10.0  # With these log odds for one kind of trace, the other needs no more pilots.
_PROBING_REPULSION = 8.0  # A thicket hides the departures that it imitates, so retuning starts with at least this.
_UNGROUPED_SCORE = 0.5  # deviations of chance. Rigid events that are grouped by more may be imitating free ones.


class Averaged(NamedTuple):
    """`disagreement` is the energy in which the chains' means differ, with each site weighed by `visible`."""

    mean: Tally
    spikeless: Array
    visible: Array
    disagreement: Array
    evidence: Array


class _Pilot(NamedTuple):
    """The best pilot so far. Its state has the repulsion that it calls for."""

    state: State
    merit: Array
    null_evidence: Array
    coloured: Array
    rivalled: Array


class _Progress(NamedTuple):
    """`first` is the first chain's mean signal, and `differs` whether the second's is far from it."""

    best: _Pilot
    first: Array
    differs: Array


def average(rules: Rules, problem: Problem, key: Array, learned: Learned, effort: Array) -> Averaged:
    """Run the schedule. The learned wavelet has unit energy."""
    seed = streams.seed_of(key)
    blank = chain.init(problem, learned.wavelet, rigid=True, decay=learned.decay)
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(tally, problem, blank))
    lowest = jnp.array(-jnp.inf, problem.trace.dtype)
    visible = consensus.visibility(problem, learned.wavelet)

    def run(now: _Progress, index: Array) -> tuple[_Progress, Outcome]:
        row = schedule.row_of(SCHEDULE, index)
        stage = _stage(row, now.best, learned, effort)
        due = _is_due(row, stage, now, learned)
        outcome = Outcome(nothing, evidence=lowest, event_count=jnp.zeros_like(lowest))
        best, outcome = arrays.when(due, lambda _: attempt(now.best, index, row, stage), (now.best, outcome))
        first = jnp.where(row.start == Start.BEST, outcome.mean.signal, now.first)
        differs = arrays.when(
            row.start == Start.AFRESH, lambda _: consensus.differs(outcome.mean, first, visible), now.differs
        )
        return _Progress(best, first, differs), outcome

    def attempt(best: _Pilot, index: Array, row: Row, stage: Stage) -> tuple[_Pilot, Outcome]:
        start = _first_state(row, stage, best, blank)
        end, total = schedule.run(
            rules, Wavelet.HOLD, problem, streams.fold_in(seed, index), start, stage, _added, nothing
        )
        mean = jax.tree.map(lambda values: values / jnp.maximum(stage.draws, 1).astype(values.dtype), total)
        evidence = single_kernel(partial(density.log_evidence, rules))(problem, end)
        best = best._replace(null_evidence=jnp.where(stage.events, best.null_evidence, evidence))
        merit = density.merit(rules, evidence, best.null_evidence, end)
        wins = jnp.where(row.start <= Start.FREED, merit > best.merit, row.start == Start.RETUNED)
        best = best._replace(
            rivalled=arrays.when(row.start == Start.FREED, lambda _: _is_rivalled(problem, best, merit), best.rivalled)
        )

        def ended(best: _Pilot) -> _Pilot:
            coloured = jnp.where(row.start <= Start.RETRIED, stage.white == 0, best.coloured)
            return best._replace(state=single_kernel(caution.cautious)(problem, end), merit=merit, coloured=coloured)

        return arrays.when(wins & stage.events, ended, best), Outcome(mean, evidence, jnp.sum(end.counts))

    none = _Pilot(blank, merit=lowest, null_evidence=lowest, coloured=learned.coloured, rivalled=jnp.array(True))
    start = _Progress(none, first=nothing.signal, differs=jnp.array(False))
    _, outcomes = lax.scan(run, start, jnp.arange(len(SCHEDULE), dtype=jnp.int32))
    return _verdict(outcomes, visible, learned.status)


def _is_rivalled(problem: Problem, rigid: _Pilot, freed_merit: Array) -> Array:
    """Whether free events might still beat the best rigid pilot."""
    lost_much = freed_merit < rigid.merit - _DECISIVE_ODDS
    return ~lost_much | density.is_strained(problem, rigid.state, _UNGROUPED_SCORE)


def _is_due(row: Row, stage: Stage, now: _Progress, learned: Learned) -> Array:
    """Whether this row could change the result."""
    best = now.best
    odds_against = jnp.where(stage.rigid, -learned.rigid_odds, learned.rigid_odds)
    ruled_out = (row.start <= Start.FREED) & stage.events & (odds_against > _DECISIVE_ODDS)
    conditions = {
        Start.FREED: best.merit > -jnp.inf,
        Start.RIVAL: best.rivalled,
        Start.RETRIED: ~best.state.rigid,
        Start.RETUNED: ~best.state.rigid,
        Start.FURTHER: now.differs,
    }
    return ~ruled_out & jnp.select([row.start == start for start in conditions], list(conditions.values()), True)


def _stage(row: Row, best: _Pilot, learned: Learned, effort: Array) -> Stage:
    """A row's stage for this trace."""
    pilot = row.start <= Start.FREED
    stage = arrays.select(best.state.rigid, row.rigid, row.free)
    # The rigid pilots try both starts for the noise, and the other runs follow the better.
    follows = ~(pilot & stage.rigid)
    stage = stage._replace(white=jnp.where(follows & best.coloured, 0, stage.white))

    slowness = _slowness(best)
    # Free events also slide by reshaping, so they need less of that.
    free_slowness = jnp.where(pilot, 1, jnp.sqrt(slowness))
    return schedule.with_effort(stage, effort * jnp.where(stage.rigid, slowness, free_slowness))


def _slowness(best: _Pilot) -> Array:
    """How many times more steps it takes to follow neighbours that slide together from cell to cell."""
    state = best.state
    smoothness = jnp.cos(state.shapes.geometry.frequency * planning.stride_of(state))
    lonely = (state.listed.length > 0) & ~density.has_overlaps(state)
    return jnp.where(lonely, 1, 1 + _SMOOTH_EFFORT * smoothness**4)


def _first_state(row: Row, stage: Stage, best: _Pilot, blank: State) -> State:
    repulsion = jnp.where(jnp.greater_equal(row.start, Start.AFRESH), best.state.tuning.repulsion, 0)
    fresh = blank._replace(rigid=stage.rigid, tuning=blank.tuning._replace(repulsion=repulsion))
    state = arrays.replace(jnp.equal(row.start, Start.BEST) | (row.start == Start.RETUNED), best.state, fresh)
    probing = jnp.maximum(state.tuning.repulsion, _PROBING_REPULSION * (row.start == Start.RETUNED))
    state = state._replace(tuning=state.tuning._replace(repulsion=probing))
    return arrays.replace(jnp.equal(row.start, Start.FREED), chain.freed(best.state), state)


def _verdict(outcomes: Outcome, visible: Array, search_status: Array) -> Averaged:
    """From each row's outcome, of which the first is the null model's."""
    outcomes = outcomes._replace(evidence=jnp.where(jnp.isnan(outcomes.evidence), -jnp.inf, outcomes.evidence))
    means, evidence, counts = outcomes
    zero = jnp.zeros((), evidence.dtype)
    null = jax.tree.map(lambda values: values[0], means)._replace(rate=zero, spike_var=zero)
    mean, disagreement = consensus.of(jax.tree.map(lambda values: values[_FIRST_CHAIN:], outcomes), visible)
    evident = jnp.any(density.is_evident(density.support(evidence[1:], counts[1:]), evidence[0]))
    spikeless = (search_status == Status.NO_SPIKES) | ~evident
    return Averaged(
        mean=arrays.replace(spikeless, null, mean),
        spikeless=spikeless,
        visible=visible,
        disagreement=disagreement,
        evidence=jnp.where(spikeless, evidence[0], jnp.max(evidence[_FIRST_CHAIN:])),
    )


def _added(problem: Problem, total: Tally, _: Array, state: State) -> Tally:
    return jax.tree.map(jnp.add, total, single_kernel(tally)(problem, state))
