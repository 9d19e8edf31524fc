"""The posterior of one trace whose wavelet is known, averaged over two chains."""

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
# Each starts afresh. The null model's draws are the answer if the events have no evidence.
STAGES = (
    schedule.NULL_MODEL._replace(draws=8),
    Stage(cooling=E("CO",1.15), settling=int(E("SET",30)), white=7, draws=120),
    Stage(cooling=E("CO",1.15), settling=int(E("SET",30)), white=0, draws=120),
)
EVIDENCE = 5.0  # how far the events must raise the log evidence
_DISAGREEMENT = 0.1  # the share of the signal's energy by which the chains' means may differ
_SAME_PLACE = 2  # Where an event lies, within this many sites, is no disagreement.


class Averaged(NamedTuple):
    mean: Tally
    status: Array


def average(rules: Rules, problem: Problem, key: Array, wavelet: Array, effort: Array, spikeless: Array) -> Averaged:
    """`wavelet` has unit energy. `spikeless` says that the search for it found no evidence of events."""
    seed, start = streams.seed_of(key), chain.init(problem, wavelet)
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(tally, problem, start))

    def run(index: Array) -> tuple[Tally, Array]:
        stage = schedule.with_effort(schedule.row_of(STAGES, index), effort)
        end, total = schedule.run(rules, Wavelet.HOLD, problem, streams.fold_in(seed, index), start, stage, _added, nothing)
        mean = jax.tree.map(lambda values: values / stage.draws.astype(values.dtype), total)
        return mean, single_kernel(partial(density.log_evidence, rules))(problem, end)

    means, evidence = lax.map(run, jnp.arange(len(STAGES), dtype=jnp.int32))
    zero = jnp.zeros((), wavelet.dtype)
    null = jax.tree.map(lambda values: values[0], means)._replace(rate=zero, spike_var=zero)
    mean = jax.tree.map(lambda values: jnp.mean(values[1:], 0), means)
    spikeless |= ~(jnp.max(evidence[1:]) > evidence[0] + EVIDENCE)
    gap = arrays.moving_sum(means.signal[1] - means.signal[2], _SAME_PLACE)
    apart = jnp.sum(gap**2) > _DISAGREEMENT * (2 * _SAME_PLACE + 1) * jnp.sum(mean.signal_square)
    status = _outcomes.first_status((spikeless, Status.NO_SPIKES), (apart, Status.DISAGREEMENT))
    return Averaged(arrays.select(spikeless, null, mean), status)


def _added(problem: Problem, total: Tally, _: Array, state: State) -> Tally:
    return jax.tree.map(jnp.add, total, single_kernel(tally)(problem, state))
