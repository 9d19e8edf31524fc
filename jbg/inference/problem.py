"""A trace with its sample weights, and the units in which the kernels see it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jbg._numerics import arrays, checks


class Observed(NamedTuple):
    """Sample k has noise of variance `noise_var / weights[k]`; a weight of 0 marks it missing."""

    trace: Array
    weights: Array


OBSERVED_RANKS = Observed(1, 1)  # type: ignore[arg-type]


def checked_observed(trace: Any, weights: Any) -> Observed:
    trace = checks.floats("trace", trace, 1)
    if weights is None:
        return Observed(trace, jnp.ones(trace.shape[-1:], trace.dtype))
    weights = checks.floats("weights", weights, 1, trace)
    checks.length("weights", weights, trace.shape[-1], "sample")
    return Observed(trace, weights)


def checked_sites(name: str, values: Any, observed: Observed, wavelet: Array) -> Array:
    """`values` as floats with one entry a site; a scalar stands for all of them."""
    sites = site_count(observed, wavelet)
    values = checks.floats(name, values, like=observed.trace)
    values = values if values.ndim else jnp.broadcast_to(values, (sites,))
    checks.length(name, values, sites, "site (n + L - 1)")
    return values


def site_count(observed: Observed, wavelet: Array) -> int:
    return observed.trace.shape[-1] + wavelet.shape[-1] - 1


def without_missing(observed: Observed) -> Observed:
    """Give NaN samples no weight, and put 0 in every sample that has none."""
    weights = jnp.where(jnp.isnan(observed.trace), 0, observed.weights)
    return Observed(jnp.where(weights > 0, observed.trace, 0), weights)


class Normalised(NamedTuple):
    """A problem whose noise variance is 1 and whose taps are near 1, so that no product overflows."""

    trace: Array
    weights: Array
    wavelet: Array
    signal_unit: Array


def normalise(observed: Observed, wavelet: Array, noise_var: Array) -> Normalised:
    trace, weights = without_missing(observed)
    noise_std, tap_unit = jnp.sqrt(noise_var), arrays.unit_of(jnp.max(jnp.abs(wavelet), 0))
    return Normalised(trace / noise_std, weights, wavelet / tap_unit, noise_std / tap_unit)


def peak_gain(wavelet: Array) -> Array:
    """max |G(ω)|², over the first axis."""
    taps = jnp.arange(len(wavelet), dtype=wavelet.dtype)
    angles = jnp.outer(jnp.linspace(0, jnp.pi, 2 * len(wavelet) + 1, dtype=wavelet.dtype), taps)
    return jnp.max(arrays.matmul(jnp.cos(angles), wavelet) ** 2 + arrays.matmul(jnp.sin(angles), wavelet) ** 2, 0)


def noise_floor(wavelet: Array, spike_var: Array) -> Array:
    """The least noise variance at which the odds of a spike survive rounding in this precision."""
    return (3e-5 if wavelet.dtype == jnp.float32 else 1e-11) * spike_var * peak_gain(wavelet)
