"""The signal model of Yildirim, Cemgil and Ertüzün, equation (1), and keyed simulation of it.

A trace of n samples has n + L − 1 sites, oldest first, so that spikes before the first sample reach into
it: trace = convolve(signal, wavelet, "valid") + noise.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jbg._backend import batching
from jbg._backend.entry import public
from jbg._numerics import arrays, checks


class Params(NamedTuple):
    """Model 1. A site is a spike with probability `rate`, and Gaussian with one of two variances."""

    wavelet: Any
    rate: Any
    spike_var: Any
    background_var: Any
    noise_var: Any


class StudentParams(NamedTuple):
    """Model 2. Each site's variance is inverse-gamma, with shape `alpha` and scale `beta`."""

    wavelet: Any
    alpha: Any
    beta: Any
    noise_var: Any


class Simulation(NamedTuple):
    """`trace` has one entry a sample and the rest one a site. Model 2 has no `spikes`."""

    trace: Array
    signal: Array
    spikes: Array | None
    variances: Array


@public
def simulate(key: Array, params: Params | StudentParams, n: int) -> Simulation:
    """Draw traces from Model 1 or Model 2, as the type of `params` says.

    Args:
        key: One JAX key, or an array of them for a batch.
        params: With a wavelet of (..., L) and the rest (...). Leading axes make a batch too.
        n: Samples a trace.

    Returns:
        A `trace` of (..., n), and the rest (..., n + L − 1).
    """
    kind = StudentParams if isinstance(params, StudentParams) else Params
    return _simulate(checks.keys(key), checked_params(params, kind=kind), checks.whole("n", n))


def checked_params(params: Any, like: Array | None = None, kind: Any = Params) -> Any:
    """`params` as arrays of one floating type."""
    if not isinstance(params, kind):
        raise ValueError(f"params must be a jbg.{kind.__name__}, not {type(params).__name__}")
    wavelet = checks.floats("wavelet", params.wavelet, 1, like)
    scalars = zip(params._fields[1:], params[1:], strict=True)
    return kind(wavelet, *(checks.floats(name, value, like=wavelet) for name, value in scalars))


def with_ranks(params: Any) -> tuple[Any, Any]:
    """Either model's parameters as an argument of `batching.broadcast_call`."""
    return params, type(params)(1, *[0] * (len(params) - 1))


def site_variances(spikes: Array, params: Params) -> Array:
    return jnp.where(spikes, params.spike_var, params.background_var)


def log_prior(spike_count: Array, site_count: Any, rate: Array) -> Array:
    """ln p(q), with 0 ln 0 = 0."""
    return arrays.times_log(spike_count, rate) + arrays.times_log(site_count - spike_count, 1 - rate)


def _draw(n: int, key: Array, params: Params | StudentParams) -> Simulation:
    variance_key, signal_key, noise_key = jax.random.split(key, 3)
    sites = (n + len(params.wavelet) - 1,)
    # Draws are in float32, so that a key gives the same data in both precisions.
    if isinstance(params, Params):
        spikes = jax.random.uniform(variance_key, sites, jnp.float32) < params.rate.astype(jnp.float32)
        variances = site_variances(spikes, params)
    else:
        spikes = None
        variances = params.beta / jax.random.gamma(variance_key, params.alpha.astype(jnp.float32), sites, jnp.float32)
    signal = arrays.sqrt(variances) * jax.random.normal(signal_key, sites, jnp.float32)
    noise = arrays.sqrt(params.noise_var) * jax.random.normal(noise_key, (n,), jnp.float32)
    return Simulation(arrays.convolve(signal, params.wavelet) + noise, signal, spikes, variances)


@partial(jax.jit, static_argnames="n")
def _simulate(key: Array, params: Params | StudentParams, n: int) -> Simulation:
    width = batching.chunk_width(8 * (n + params.wavelet.shape[-1]), 64)
    return batching.broadcast_call(batching.rows(partial(_draw, n), width), key, params=with_ranks(params))
