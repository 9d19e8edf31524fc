"""The posterior of one trace whose wavelet is known, averaged over two chains."""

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
from jbg.deconvolution import chain, density, schedule
from jbg.deconvolution.chain import Wavelet
from jbg.deconvolution.model import Problem, Rules, State
from jbg.deconvolution.schedule import Stage
from jbg.deconvolution.tally import Tally, tally
from jbg.status import Status
from jbg.deconvolution.sweep import E
_ANNEAL = Stage(cooling=E("CO",1.3), settling=int(E("SET",20)), white=6)


class Start(IntEnum):
    FRESH = 0
    BEST = 1
    LIKE_BEST = 2


SCHEDULE = (
    (Start.FRESH, schedule.NULL_MODEL._replace(draws=4)),
    (Start.FRESH, _ANNEAL._replace(rigid=True, settling=8, white=4)),
    (Start.FRESH, _ANNEAL),
    (Start.BEST, Stage(settling=10, white=0, draws=int(E("DR",40)), reluctance=0.0)),
    (Start.LIKE_BEST, _ANNEAL._replace(white=0, draws=int(E("DR",40)))),
)
_DISAGREEMENT = 0.1  # the share of the signal's energy by which the chains' means may differ
_SAME_PLACE = 2  # Where an event lies, within this many sites, is no disagreement.


class _Best(NamedTuple):
    state: State
    evidence: Array
    repulsion: Array


class Averaged(NamedTuple):
    mean: Tally
    status: Array


def average(rules: Rules, problem: Problem, key: Array, wavelet: Array, effort: Array, spikeless: Array) -> Averaged:
    """`wavelet` has unit energy. `spikeless` says that the search for it found no evidence of events."""
    seed, blank = streams.seed_of(key), chain.init(problem, wavelet, rigid=True)
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(tally, problem, blank))

    slowness = 1 + E("SL",5) * jnp.maximum(arrays.matmul(wavelet[1:], wavelet[:-1]), 0) ** 4

    def run(best: _Best, row: Array) -> tuple[_Best, tuple[Tally, Array]]:
        start, stage = schedule.row_of(SCHEDULE, row)
        stage = stage._replace(settling=jnp.where((start != Start.FRESH) & best.state.rigid, stage.settling // 3, stage.settling))
        stage = schedule.with_effort(stage._replace(draws=stage.draws * slowness), effort)
        fresh = blank._replace(rigid=jnp.where(start == Start.FRESH, stage.rigid, best.state.rigid))
        state = arrays.select(start == Start.BEST, best.state, fresh)
        state = state._replace(tuning=state.tuning._replace(repulsion=jnp.where(start == Start.FRESH, 0, best.repulsion)))
        end, total = schedule.run(rules, Wavelet.HOLD, problem, streams.fold_in(seed, row), state, stage, _added, nothing)
        mean = jax.tree.map(lambda values: values / jnp.maximum(stage.draws, 1).astype(values.dtype), total)
        evidence, repulsion = single_kernel(partial(density.appraise, rules))(problem, end)
        merit = density.merit(evidence, end)
        return arrays.select((start == Start.FRESH) & stage.events & (merit > best.evidence), _Best(end, merit, repulsion), best), (mean, evidence)

    none = _Best(blank, jnp.array(-jnp.inf, wavelet.dtype), jnp.zeros((), wavelet.dtype))
    _, (means, evidence) = lax.scan(run, none, jnp.arange(len(SCHEDULE), dtype=jnp.int32))
    zero = jnp.zeros((), wavelet.dtype)
    null = jax.tree.map(lambda values: values[0], means)._replace(rate=zero, spike_var=zero)
    mean = jax.tree.map(lambda values: jnp.mean(values[-2:], 0), means)
    spikeless |= ~(jnp.max(evidence[1:]) > evidence[0] + density.LEAST_EVIDENCE)
    gap = arrays.moving_sum(means.signal[-1] - means.signal[-2], _SAME_PLACE)
    apart = jnp.sum(gap**2) > _DISAGREEMENT * (2 * _SAME_PLACE + 1) * jnp.sum(mean.signal_square)
    status = _outcomes.first_status((spikeless, Status.NO_SPIKES), (apart, Status.DISAGREEMENT))
    return Averaged(arrays.select(spikeless, null, mean), status)


def _added(problem: Problem, total: Tally, _: Array, state: State) -> Tally:
    return jax.tree.map(jnp.add, total, single_kernel(tally)(problem, state))
