"""The posterior of one trace whose wavelet is known: find out whether it is rigid, then average two chains."""

from enum import IntEnum
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg import _outcomes
from jbg._backend import streams
from jbg._backend.compiling import single_kernel
from jbg._numerics import arrays
from jbg.deconvolution import caution, chain, density, schedule, starts
from jbg.deconvolution.chain import Wavelet
from jbg.deconvolution.model import Problem, Rules, State
from jbg.deconvolution.schedule import Stage
from jbg.deconvolution.search import Learned
from jbg.deconvolution.tally import Tally, tally
from jbg.status import Status


class Start(IntEnum):
    PILOT = 0  # from no events. The pilot of greatest merit decides how the chains start.
    FREED = 1  # a pilot too, from the best so far with its events set free
    BEST = 2  # from where the best pilot ended
    AFRESH = 3  # from no events, but rigid or free, and white or coloured, as that pilot was


class Row(NamedTuple):
    """A run, with its stage for rigid events and for free ones. A pilot has the same in both."""

    start: Start
    rigid: Stage
    free: Stage


def _pilot(stage: Stage, start: Start = Start.PILOT) -> Row:
    return Row(start, stage, stage)


_DRAWS = 50  # for each chain
_RIGID = Stage(rigid=True, cooling=1.25, settling=8, white=4)
_FREE = Stage(cooling=1.3, settling=16, white=6, climbs=3)
SCHEDULE = (
    _pilot(schedule.NULL_MODEL._replace(draws=4)),
    _pilot(_RIGID),
    _pilot(_RIGID._replace(white=0)),
    _pilot(_FREE),
    _pilot(_FREE._replace(settling=8, white=0, reluctance=0.0), Start.FREED),
    Row(
        Start.BEST,
        _RIGID._replace(settling=1, white=0, draws=_DRAWS),
        _FREE._replace(settling=10, white=0, reluctance=0.0, draws=_DRAWS),
    ),
    Row(Start.AFRESH, _RIGID._replace(draws=_DRAWS), _FREE._replace(draws=_DRAWS)),
)
# Under a smooth wavelet events slide, and the chain needs up to this many times more steps to follow them.
_SMOOTH_EFFORT = 5
_DECISIVE_ODDS = 10.0  # If the search found these log odds for one kind of trace, the other needs no pilot.
_DISAGREEMENT = 0.1  # the share of the signal's energy by which the chains' means may differ
_SAME_PLACE = 2  # Where an event lies, within this many sites, is no disagreement.


class Averaged(NamedTuple):
    mean: Tally
    status: Array


class Piloted(NamedTuple):
    """The best pilot so far, with the repulsion that it calls for."""

    state: State
    merit: Array
    coloured: Array


def average(rules: Rules, problem: Problem, key: Array, learned: Learned, effort: Array) -> Averaged:
    """The learned wavelet has unit energy."""
    wavelet, rigid_odds = learned.wavelet, learned.rigid_odds
    seed, blank = streams.seed_of(key), chain.init(problem, wavelet, rigid=True)
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(tally, problem, blank))
    smoothness = starts.smoothness(wavelet) ** 4
    slowness = 1 + _SMOOTH_EFFORT * smoothness

    def run(best: Piloted, index: Array) -> tuple[Piloted, tuple[Tally, Array]]:
        row = schedule.row_of(SCHEDULE, index)
        pilot = row.start <= Start.FREED
        stage = arrays.select(best.state.rigid, row.rigid, row.free)
        stage = stage._replace(white=jnp.where(~(pilot & stage.rigid) & best.coloured, 0, stage.white))
        stage = schedule.with_effort(
            stage, effort * jnp.where(stage.rigid, slowness, jnp.where(pilot, 1, jnp.sqrt(slowness)))
        )
        ruled_out = pilot & stage.events & (jnp.where(stage.rigid, -rigid_odds, rigid_odds) > _DECISIVE_ODDS)
        ruled_out |= (row.start == Start.FREED) & ~best.state.rigid
        stage = arrays.select(ruled_out, stage._replace(settling=0, climbs=0), stage)
        cautions = {name: jnp.where(pilot, 0, getattr(best.state.tuning, name)) for name in ("repulsion", "clutter")}
        fresh = blank._replace(rigid=stage.rigid, tuning=blank.tuning._replace(**cautions))
        state = arrays.select(row.start == Start.BEST, best.state, fresh)
        state = arrays.select(row.start == Start.FREED, chain.freed(best.state), state)

        end, total = schedule.run(
            rules, Wavelet.HOLD, problem, streams.fold_in(seed, index), state, stage, _added, nothing
        )
        mean = jax.tree.map(lambda values: values / jnp.maximum(stage.draws, 1).astype(values.dtype), total)
        evidence = single_kernel(partial(density.log_evidence, rules))(problem, end)
        ended = Piloted(
            single_kernel(caution.cautious)(problem, end),
            density.merit(evidence, end),
            jnp.where(row.start == Start.FREED, best.coloured, stage.white == 0),
        )
        return arrays.select(pilot & stage.events & ~ruled_out & (ended.merit > best.merit), ended, best), (
            mean,
            evidence,
        )

    none = Piloted(blank, jnp.array(-jnp.inf, wavelet.dtype), learned.coloured)
    _, (means, evidence) = lax.scan(run, none, jnp.arange(len(SCHEDULE), dtype=jnp.int32))
    zero = jnp.zeros((), wavelet.dtype)
    null = jax.tree.map(lambda values: values[0], means)._replace(rate=zero, spike_var=zero)
    mean = jax.tree.map(lambda values: jnp.mean(values[-2:], 0), means)
    spikeless = (learned.status == Status.NO_SPIKES) | ~(jnp.max(evidence[1:]) > evidence[0] + density.LEAST_EVIDENCE)
    gap = arrays.moving_sum(means.signal[-1] - means.signal[-2], _SAME_PLACE)
    apart = jnp.sum(gap**2) > _DISAGREEMENT * (2 * _SAME_PLACE + 1) * jnp.sum(mean.signal_square)
    status = _outcomes.first_status((spikeless, Status.NO_SPIKES), (apart, Status.DISAGREEMENT))
    return Averaged(arrays.select(spikeless, null, mean), status)


def _added(problem: Problem, total: Tally, _: Array, state: State) -> Tally:
    return jax.tree.map(jnp.add, total, single_kernel(tally)(problem, state))
