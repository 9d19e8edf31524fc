"""The finite-sample criteria, exactly as the paper defines them, with 0 ln 0 = 0."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jbg._backend import batching
from jbg._backend.entry import public
from jbg._numerics import arrays, checks
from jbg.mixture import model
from jbg.mixture.model import Params
from jbg.model import log_prior


@public
def criterion(z: Any, spikes: Any, params: Params) -> Array:
    """L_N = −2 ln p(z, q; θ) − N ln 2π, of section 2.1.

    Args:
        z: (..., N), with the samples on the last axis.
        spikes: Shaped like `z`.
        params: Each (...).

    Returns:
        (...), the broadcast leading axes.
    """
    z = checks.floats("z", z, 1)
    spikes = checks.floats("spikes", spikes, 1, z)
    checks.length("spikes", spikes, z.shape[-1], "sample")
    return _on_rows(_criterion, model.checked_params(params, z), spikes=spikes != 0, z=z)


@public
def profile_criterion(z: Any) -> Array:
    """L′_N of equation (6), at N_e = 0..N on the last axis.

    Args:
        z: (..., N), with the samples on the last axis.

    Returns:
        (..., N + 1).
    """
    return _profile(checks.floats("z", z, 1))


@public
def threshold_criterion(z: Any, threshold: Any) -> Array:
    """L″_N of equations (7) and (8).

    Args:
        z: (..., N), with the samples on the last axis.
        threshold: (...), the z² that parts spikes from noise.

    Returns:
        (...), the broadcast leading axes.
    """
    z = checks.floats("z", z, 1)
    return _at_threshold(z, checks.floats("threshold", threshold, like=z))


@public
def log_likelihood(z: Any, params: Params) -> Array:
    """ln p(z; θ), of section 2.2.

    Args:
        z: (..., N), with the samples on the last axis.
        params: Each (...).

    Returns:
        (...), the broadcast leading axes.
    """
    z = checks.floats("z", z, 1)
    return _on_rows(_log_likelihood, model.checked_params(params, z), z=z)


def split_term(count: Array, total: Array) -> Array:
    """count · ln(total / count³): what either class adds to equations (6), (7) and (11)."""
    return arrays.times_log(count, total) - 3 * arrays.times_log(count, count)


def _scaled(z: Array) -> tuple[Array, Array]:
    unit = arrays.unit_of(jnp.max(jnp.abs(z), -1))
    return jnp.square(z / unit[..., None]), 2 * jnp.log(unit)


@partial(jax.jit, static_argnums=0)
def _on_rows(kernel: batching.Kernel, params: Params, **samples: Array) -> Array:
    batched = batching.rows(kernel, batching.chunk_width(8 * samples["z"].shape[-1], 256))
    return batching.broadcast_call(batched, params=(params, model.RANKS), **{n: (v, 1) for n, v in samples.items()})


def _criterion(params: Params, spikes: Array, z: Array) -> Array:
    variances = params.noise_var + jnp.where(spikes, params.spike_var, 0)
    fit = jnp.sum(jnp.log(variances) + jnp.square(z / jnp.sqrt(variances)), -1)
    return fit - 2 * log_prior(jnp.sum(spikes, -1).astype(z.dtype), z.shape[-1], params.rate)


@jax.jit
def _profile(z: Array) -> Array:
    values, log_unit = _scaled(z)
    ascending, count = jnp.sort(values), jnp.arange(z.shape[-1] + 1, dtype=z.dtype)
    # Each class has its own running sum: a difference from the total can round to zero or below.
    above, below = (arrays.pad(jnp.cumsum(order, -1), 1, 0, -1) for order in (ascending[..., ::-1], ascending))
    return split_term(count, above) + split_term(count, below)[..., ::-1] + z.shape[-1] * log_unit[..., None]


@jax.jit
def _at_threshold(z: Array, threshold: Array) -> Array:
    batching.batch_shape(z=(z, 1), threshold=(threshold, 0))
    (values, log_unit), above = _scaled(z), z * z >= threshold[..., None]
    terms = (split_term(jnp.mean(part, -1, z.dtype), jnp.mean(part * values, -1)) for part in (above, ~above))
    return sum(terms, log_unit)


def _log_likelihood(params: Params, z: Array) -> Array:
    rate, spike_var, noise_var = params
    wide, narrow = (
        -(jnp.square(z / jnp.sqrt(v)) + jnp.log(2 * math.pi * v)) / 2 for v in (noise_var + spike_var, noise_var)
    )
    # The weights stay outside the logarithms, so that the derivatives are right at rate 0 too.
    top = jax.lax.stop_gradient(jnp.maximum(jnp.where(rate > 0, wide, narrow), jnp.where(rate < 1, narrow, wide)))
    wide, narrow = (jnp.exp(jnp.minimum(part - top, 40)) for part in (wide, narrow))
    return jnp.sum(top + jnp.log(rate * wide + (1 - rate) * narrow), -1)
