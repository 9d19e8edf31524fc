"""The generalized marginal likelihood of a filtered mixture, p(y, q; θ), and a local search on it.

Champagnat and Idier propose it in their conclusion: the amplitudes are integrated out, and the
indicators are not. With a wavelet of one tap it is their L_N.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg import _outcomes
from jbg._backend import batching
from jbg._backend.entry import public
from jbg._numerics import arrays
from jbg.inference import gibbs, kalman, problem, sliding, sweeps
from jbg.inference.problem import Observed
from jbg.inference.window import SpikePrior
from jbg.model import Params, checked_params, log_prior, site_variances, with_ranks
from jbg.status import failed


class Support(NamedTuple):
    """A local optimum: its spikes, the posterior mean given them, and its `criterion`."""

    spikes: Array
    signal: Array
    criterion: Array
    status: Array


@public
def log_joint(trace: Any, spikes: Any, params: Params, weights: Any = None) -> Array:
    """ln p(trace, spikes; params).

    Args:
        trace: (..., n). NaN marks a missing sample.
        spikes: (..., n + L − 1): whether each site is a spike.
        params: Model 1, with a wavelet of (..., L) and the rest (...).
        weights: (..., n). Sample k has noise of variance `noise_var / weights[k]`.

    Returns:
        (...), the broadcast leading axes.
    """
    observed = problem.checked_observed(trace, weights)
    params = checked_params(params, observed.trace)
    spikes = problem.checked_sites("spikes", spikes, observed, params.wavelet)
    batching.batch_shape(trace=(observed.trace, 1), spikes=(spikes, 1), params=with_ranks(params))
    return _log_joint(observed, spikes != 0, params)


@public
def criterion(trace: Any, spikes: Any, params: Params, weights: Any = None) -> Array:
    """−2 ln p − n ln 2π, on the scale of L_N: lower is better.

    Args:
        trace: (..., n). NaN marks a missing sample.
        spikes: (..., n + L − 1): whether each site is a spike.
        params: Model 1, with a wavelet of (..., L) and the rest (...).
        weights: (..., n). Sample k has noise of variance `noise_var / weights[k]`.

    Returns:
        (...), the broadcast leading axes.
    """
    observed = problem.without_missing(problem.checked_observed(trace, weights))
    count = jnp.sum(observed.weights > 0, -1, dtype=observed.trace.dtype)
    return -2 * log_joint(trace, spikes, params, weights) - count * math.log(2 * math.pi)


@public
def local_search(trace: Any, params: Params, spikes: Any = False, weights: Any = None) -> Support:
    """Flip spikes, and swap them with sites nearby, until nothing gains.

    Args:
        trace: (..., n). NaN marks a missing sample.
        params: Model 1, with a wavelet of (..., L) and the rest (...).
        spikes: (..., n + L − 1), the start. There are none by default.
        weights: (..., n). Sample k has noise of variance `noise_var / weights[k]`.

    Returns:
        `spikes` and `signal` of (..., n + L − 1), and the rest (...).
    """
    observed = problem.checked_observed(trace, weights)
    params = checked_params(params, observed.trace)
    return _search_batch(observed, problem.checked_sites("spikes", spikes, observed, params.wavelet) != 0, params)


@jax.jit
def _log_joint(observed: Observed, spikes: Array, params: Params) -> Array:
    variances = jnp.where(spikes, params.spike_var[..., None], params.background_var[..., None])
    likelihood = kalman.log_likelihood(observed.trace, params.wavelet, variances, params.noise_var, observed.weights)
    return likelihood + log_prior(jnp.sum(spikes, -1, dtype=likelihood.dtype), spikes.shape[-1], params.rate)


_PATIENCE = 8  # rounds without gain: each tries other window edges and another order of moves


def _search(observed: Observed, spikes: Array, params: Params) -> Support:
    status = gibbs.input_status(observed, params)
    observed = problem.without_missing(observed)
    params = params._replace(noise_var=jnp.maximum(params.noise_var, gibbs.sampler_floor(params, "collapsed")))
    spikes = _climb(*lax.stop_gradient((observed, spikes, params)))
    result = _mean(observed, spikes, params), criterion(observed.trace, spikes, params, observed.weights)
    return Support(spikes & ~failed(status), *_outcomes.with_status(status, *result))


def _mean(observed: Observed, spikes: Array, params: Params) -> Array:
    variances = site_variances(spikes, params)
    return kalman.smooth(observed.trace, params.wavelet, variances, params.noise_var, observed.weights).mean


def _climb(observed: Observed, spikes: Array, params: Params) -> Array:
    trace, weights, wavelet, unit = problem.normalise(observed, params.wavelet, params.noise_var)
    reach = len(wavelet) - 1

    def swapped(step: Array, spikes: Array) -> Array:
        # Window moves take the background for white noise, so their result is only a proposal.
        signal = jnp.where(spikes, _mean(observed, spikes, params) / unit, 0)
        residual = arrays.pad(trace - arrays.convolve(signal, wavelet), reach, reach)
        precision = arrays.pad(weights / (1 + params.background_var / unit / unit * jnp.sum(wavelet**2)), reach, reach)
        prior = SpikePrior(jnp.log(params.rate / (1 - params.rate)), params.spike_var / unit / unit, jnp.array(True))
        possible = arrays.back_project(weights, wavelet**2) > 0
        return (
            sliding.sweep(jnp.zeros(2, jnp.uint32), step, signal, possible, residual, precision, wavelet, prior).signal
            != 0
        )

    def flipped(_: Array, spikes: Array) -> Array:
        return batching.broadcast_call(
            batching.lanes(sweeps.best_flips, sweeps.chunk_width("collapsed", trace, len(wavelet))),
            spikes=(spikes, 1),
            observed=(observed, problem.OBSERVED_RANKS),
            params=with_ranks(params),
        )

    def improve(carry: tuple) -> tuple:
        spikes, best, step, idle = carry
        proposal = lax.cond(step % 2 == 0, swapped, flipped, step, spikes)
        value = _log_joint(observed, proposal, params)
        better = value > best
        return (
            jnp.where(better, proposal, spikes),
            jnp.where(better, value, best),
            step + 1,
            jnp.where(better, 0, idle + 1),
        )

    start = (spikes, _log_joint(observed, spikes, params), jnp.int32(0), jnp.int32(0))
    return lax.while_loop(lambda carry: carry[3] < _PATIENCE, improve, start)[0]


@jax.jit
def _search_batch(observed: Observed, spikes: Array, params: Params) -> Support:
    return batching.broadcast_call(
        batching.rows(_search, batching.chunk_width(8 * spikes.shape[-1] * params.wavelet.shape[-1], 1)),
        observed=(observed, problem.OBSERVED_RANKS),
        spikes=(spikes, 1),
        params=with_ranks(params),
    )
