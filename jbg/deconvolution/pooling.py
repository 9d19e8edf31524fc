"""What a gather lends to each of its traces: a prior for the rate, and a colour for the noise."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbg._backend import streams
from jbg._backend.compiling import single_kernel
from jbg.deconvolution import chain, density, schedule
from jbg.deconvolution.chain import Wavelet
from jbg.deconvolution.model import MOST_ORDER, Problem, Rules, State
from jbg.deconvolution.schedule import Stage
from jbg.estimation.bayesian import Priors

_MOST_SITES = 400  # The gather's rate weighs as much as this many of a trace's own sites, which soon outweigh it.
_RIGID = Stage(rigid=True, cooling=1.25, settling=12, white=4)
SCHEDULE = (_RIGID, _RIGID._replace(white=0), Stage(cooling=1.3, settling=16, white=6, climbs=3))


class Pooled(NamedTuple):
    """Counts of events and of sites to add to the rate's prior, and a whitener. All are 0 if nothing is lent."""

    events: Any
    sites: Any
    whitener: Any


POOLED_RANKS = Pooled(events=0, sites=0, whitener=1)


def nothing(dtype: np.dtype) -> Pooled:
    return Pooled(np.zeros((), dtype), np.zeros((), dtype), np.zeros(MOST_ORDER + 1, dtype))


def of_state(problem: Problem, state: State) -> Pooled:
    sites = jnp.minimum(problem.site_count, _MOST_SITES)
    return Pooled(jnp.sum(state.counts) * sites / problem.site_count, sites, state.noise.whitener)


def discounted(pooled: Pooled, share: Array) -> Pooled:
    """For an excerpt that is this share of the gather. It holds the busiest pieces, and the rest may be empty."""
    return pooled._replace(events=pooled.events * share**2, sites=pooled.sites * share)


def priors(pooled: Pooled) -> Priors:
    events, gaps = Priors().rate
    return Priors(rate=(events + pooled.events, gaps + pooled.sites - pooled.events))


def under_wavelet(rules: Rules, problem: Problem, key: Array, wavelet: Array) -> tuple[Pooled, Array]:
    """What rows lend whose wavelet, of unit energy, is known; and their log evidence."""

    def run(index: Array) -> tuple[Array, tuple[Pooled, Array]]:
        stage = schedule.row_of(SCHEDULE, index)
        seed = streams.fold_in(streams.seed_of(key), index)
        state, _ = schedule.run(rules, Wavelet.HOLD, problem, seed, chain.init(problem, wavelet, stage.rigid), stage)
        evidence = single_kernel(partial(density.log_evidence, rules))(problem, state)
        return density.merit(rules, evidence, -jnp.inf, state), (of_state(problem, state), evidence)

    merits, (pooled, evidence) = lax.map(run, jnp.arange(len(SCHEDULE), dtype=jnp.int32))
    best = jnp.argmax(merits)
    return Pooled(*(field[best] for field in pooled)), evidence[best]
