"""The Kalman filter and smoother of equations (2) to (6), given one variance a site.

Every function takes O(nL²) time, broadcasts leading axes and can be differentiated. A NaN in the trace,
or a weight of 0, marks a missing sample; other weights divide that sample's noise variance.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg._backend import batching, folding
from jbg._backend.elementary import log
from jbg._backend.entry import public
from jbg._numerics import arrays, checks
from jbg.inference import banded, problem, rings
from jbg.inference.problem import Observed

_LOG_TAU = math.log(math.tau)


class Filtered(NamedTuple):
    """`means[k, j]` is E[x | samples 0..k] for the site j steps before sample k: the state of eq. (4).

    An innovation is a sample less its prediction. A missing sample has an innovation of 0, and the
    variance of its prediction.
    """

    means: Array
    innovations: Array
    innovation_variances: Array


class Smoothed(NamedTuple):
    """The posterior of each site. `lag_covariance[k, j]` is Cov(x[k], x[k + j]) for j < L."""

    mean: Array
    variance: Array
    lag_covariance: Array


@public
def log_likelihood(trace: Any, wavelet: Any, variances: Any, noise_var: Any, weights: Any = None) -> Array:
    """ln p(trace | variances): the likelihood in equation (6), from the filter's innovations.

    Args:
        trace: (..., n). NaN marks a missing sample.
        wavelet: (..., L).
        variances: (..., n + L − 1), one for each site; or a number for them all.
        noise_var: (...).
        weights: (..., n). Sample k has noise of variance `noise_var / weights[k]`.

    Returns:
        (...), the broadcast leading axes.
    """
    return _log_likelihoods(*checked(trace, wavelet, variances, noise_var, weights))


@public
def filter(trace: Any, wavelet: Any, variances: Any, noise_var: Any, weights: Any = None) -> Filtered:
    """Filtered means, innovations and their variances, for each sample.

    Args:
        trace: (..., n). NaN marks a missing sample.
        wavelet: (..., L).
        variances: (..., n + L − 1), one for each site; or a number for them all.
        noise_var: (...).
        weights: (..., n). Sample k has noise of variance `noise_var / weights[k]`.

    Returns:
        `means` of (..., n, L), and the rest (..., n).
    """
    return _call(_filter, *checked(trace, wavelet, variances, noise_var, weights))


@public
def smooth(trace: Any, wavelet: Any, variances: Any, noise_var: Any, weights: Any = None) -> Smoothed:
    """The second factor of equation (5). Site variances may be 0, but `noise_var` must be positive.

    Args:
        trace: (..., n). NaN marks a missing sample.
        wavelet: (..., L).
        variances: (..., n + L − 1), one for each site; or a number for them all.
        noise_var: (...).
        weights: (..., n). Sample k has noise of variance `noise_var / weights[k]`.

    Returns:
        `mean` and `variance` of (..., n + L − 1), and `lag_covariance` with a further axis of L.
    """
    return _call(_smooth, *checked(trace, wavelet, variances, noise_var, weights))


def checked(
    trace: Any, wavelet: Any, variances: Any, noise_var: Any, weights: Any
) -> tuple[Observed, Array, Array, Array]:
    """The arguments of this module's functions, as arrays of the trace's type."""
    observed = problem.checked_observed(trace, weights)
    wavelet = checks.floats("wavelet", wavelet, 1, observed.trace)
    variances = problem.checked_sites("variances", variances, observed, wavelet)
    return observed, wavelet, variances, checks.floats("noise_var", noise_var, like=observed.trace)


@partial(jax.jit, static_argnums=0)
def _call(kernel: Callable, observed: Observed, wavelet: Array, variances: Array, noise_var: Array) -> Any:
    width = rings.chunk_width(variances.shape[-1], wavelet.shape[-1], wavelet.dtype)
    return broadcast(batching.lanes(kernel, width), observed, wavelet, variances, noise_var)


@jax.jit
def _log_likelihoods(observed: Observed, wavelet: Array, variances: Array, noise_var: Array) -> Array:
    sites, taps = variances.shape[-1], wavelet.shape[-1]
    widths = rings.chunk_width(sites, taps, wavelet.dtype), rings.gradient_width(sites, taps)
    return broadcast(batching.scalar_lanes(_log_likelihood, *widths), observed, wavelet, variances, noise_var)


def broadcast(batched: batching.Kernel, observed: Observed, wavelet: Array, variances: Array, noise_var: Array) -> Any:
    """Call a batched kernel on checked arguments."""
    return batching.broadcast_call(
        batched,
        observed=(observed, problem.OBSERVED_RANKS),
        wavelet=(wavelet, 1),
        variances=(variances, 1),
        noise_var=(noise_var, 0),
    )


def _filter(
    observed: Observed, wavelet: Array, variances: Array, noise_var: Array, keep_means: bool = True
) -> Filtered:
    trace, weights = problem.without_missing(observed)
    seen, unit = weights > 0, arrays.unit_of(jnp.max(jnp.abs(wavelet), 0))
    noise = noise_var / jnp.where(seen, weights, 1)
    innovations, spread, means = banded.innovations(
        trace, noise, seen, wavelet / unit, variances * unit * unit, keep_means
    )
    return Filtered(means / unit, jnp.where(seen, innovations, 0), spread)


def _log_likelihood(observed: Observed, wavelet: Array, variances: Array, noise_var: Array) -> Array:
    _, innovations, spread = _filter(observed, wavelet, variances, noise_var, keep_means=False)
    seen = problem.without_missing(observed).weights > 0
    spread = jnp.where(seen, spread, 1)
    terms = jnp.square(innovations / jnp.sqrt(spread)) + jnp.where(spread < jnp.inf, log(spread), spread) + _LOG_TAU
    return -folding.total(jnp.where(seen, terms, 0)) / 2


def _smooth(observed: Observed, wavelet: Array, variances: Array, noise_var: Array) -> Smoothed:
    trace, weights, wavelet, unit = problem.normalise(observed, wavelet, noise_var)
    variances = variances / unit / unit
    pivots = banded.eliminate(trace, weights, wavelet, variances)
    mean, lags, *_ = banded.substitute(pivots, variances, len(wavelet))
    if mean.dtype == jnp.float32:
        # One step of iterative refinement. It removes rounding only, so derivatives ignore it.
        pivots, variances, rough = lax.stop_gradient((pivots, variances, mean))
        misfit = arrays.back_project(weights * (trace - arrays.convolve(rough, wavelet)), wavelet)
        mean += banded.solve(pivots, variances, lax.stop_gradient(misfit) - arrays.divide(rough, variances))
    lags = lags * unit * unit
    return Smoothed(mean * unit, lags[:, 0], lags)
