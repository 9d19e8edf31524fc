"""What is learned from traces together, before each is fitted: the wavelet, and what a gather lends."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbg._backend import batching, dispatch
from jbg._numerics import arrays
from jbg.deconvolution import chain, cleaning, excerpt, pooling, search
from jbg.deconvolution.cleaning import DEFECT_RANKS, Attempt, Defects
from jbg.deconvolution.model import KnownColour, Problem, Rules
from jbg.deconvolution.options import Settings
from jbg.deconvolution.pooling import Pooled
from jbg.estimation.bayesian import Priors
from jbg.status import Status

_SEARCH_STREAM = 0x5EA2C4  # folded into a trace's key, and far from any replicate's number
# A wavelet of one tap explains any wild sample, so a search that trusts the suspects must win by this much.
_TRUSTING_COST = 10.0


class Learned(NamedTuple):
    """A wavelet, and what else was found with it.

    Attributes:
        wavelet: If it was estimated, it has unit energy.
        decay: Past its last tap, each sample is this many times the one before.
        status: The search's `jbg.Status`.
        rigid_odds: The log odds that the search found for rigid events on the grid, over free ones.
        coloured, wary: Whether it did best to take the noise for coloured, and lone samples for wild, from the start.
        pooled: What a gather lends to each of its traces.
    """

    wavelet: Any
    status: Any
    rigid_odds: Any
    coloured: Any
    wary: Any
    pooled: Pooled
    decay: Any


LEARNED_RANKS = Learned(wavelet=1, status=0, rigid_odds=0, coloured=0, wary=0, pooled=pooling.POOLED_RANKS, decay=0)


def given(wavelet: Any) -> Learned:
    """A wavelet about which nothing has been learned."""
    return Learned(
        wavelet,
        status=np.int32(Status.OK),
        rigid_odds=np.zeros((), wavelet.dtype),
        coloured=np.False_,
        wary=np.True_,
        decay=np.zeros((), wavelet.dtype),
        pooled=pooling.nothing(wavelet.dtype),
    )


def learn(keys: Array, traces: Any, wavelet: Any, blind: bool, settings: Settings) -> Learned:
    """Learn from checked traces, with a key for each. If `blind`, the wavelet gives only the length."""
    noise_var = jnp.broadcast_to(settings.noise_var, keys.shape) if np.ndim(settings.noise_var) else settings.noise_var
    if settings.shared and keys.ndim and keys.shape[-1] > 1:
        spread = excerpt.spread_traces(keys.shape[-1], traces.shape[-1])
        keys = keys[..., :1]
        traces = traces.reshape(*traces.shape[:-2], 1, -1, traces.shape[-1])
        traces = traces[..., spread % traces.shape[-2], :]
        noise_var = noise_var[..., None, spread] if np.ndim(noise_var) else np.full(len(spread), noise_var)
    else:
        traces = traces[..., None, :]
        noise_var = noise_var[..., None]
    return batching.broadcast_call(
        dispatch.heavy(_learn, (settings.rules, blind)),
        keys,
        traces=(traces, 2),
        defects=(cleaning.survey(traces, wavelet.shape[-1]), jax.tree.map(lambda rank: rank + 1, DEFECT_RANKS)),
        noise_var=(noise_var, 1),
        wavelet=(wavelet, 1),
        noise_order=(settings.noise_order, 0),
        effort=(settings.effort, 0),
    )


def _learn(
    rules: Rules,
    blind: bool,
    key: Array,
    traces: Array,
    defects: Defects,
    noise_var: Array,
    wavelet: Array,
    noise_order: Array,
    effort: Array,
) -> Learned:
    taps = len(wavelet)
    key = jax.random.fold_in(key, _SEARCH_STREAM)
    nothing = jax.tree.map(jnp.asarray, given(wavelet))

    def attempt(wary: Array) -> Attempt:
        cleaned = lax.map(lambda row: cleaning.clean(row[0], row[1], row[2], wary), (traces, defects, noise_var))
        # Dead traces count for nothing, unless there are no others.
        alive = (cleaned.status == 0) | jnp.all(cleaned.status != 0)
        samples = jax.tree.map(lambda values: values * alive[:, None], cleaned.samples)
        rows = excerpt.excerpt(samples, taps)
        problem = chain.problem_of(rows, taps, Priors(), KnownColour(noise_order, nothing.pooled.whitener))
        learned, evidence = (_search if blind else _pool)(rules, problem, key, nothing._replace(wary=wary), effort)
        pooled = pooling.discounted(learned.pooled, problem.sample_count / jnp.sum(samples.seen))
        lends = (jnp.sum(alive) > 1) & (learned.status != Status.NO_SPIKES)
        learned = learned._replace(pooled=arrays.select(lends, pooled, nothing.pooled))
        return Attempt(learned, evidence, rows)

    return cleaning.either_way(attempt, margin=_TRUSTING_COST if blind else 0.0)


def _search(rules: Rules, problem: Problem, key: Array, known: Learned, effort: Array) -> tuple[Learned, Array]:
    found = search.find_wavelet(rules, len(known.wavelet), problem, key, effort)
    sign = 1 if rules.positive else jnp.sign(found.wavelet[jnp.argmax(jnp.abs(found.wavelet))])
    learned = known._replace(
        wavelet=sign * found.wavelet,
        decay=found.decay,
        status=found.status,
        rigid_odds=found.rigid_odds,
        coloured=found.coloured,
        pooled=found.pooled,
    )
    return learned, found.evidence


def _pool(rules: Rules, problem: Problem, key: Array, known: Learned, _: Array) -> tuple[Learned, Array]:
    pooled, evidence = pooling.under_wavelet(rules, problem, key, unit_energy(known.wavelet)[0])
    return known._replace(pooled=pooled), evidence


def unit_energy(wavelet: Array) -> tuple[Array, Array]:
    """The wavelet over its norm, and that norm. One that is not finite, or is 0, has a norm of NaN and a stand-in."""
    peak = jnp.max(jnp.abs(wavelet))
    norm = peak * jnp.linalg.norm(wavelet / peak)
    return jnp.where(jnp.isnan(norm), len(wavelet) ** -0.5, wavelet / norm), norm
