"""The mixture's parameters and results, its simulation, and the squares that every estimator works on."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg.core import arrays, batching, checks, streams
from jbg.status import Status


class Params(NamedTuple):
    """The paper's λ, r_x and r_n. At rate 0, `spike_var` is 0."""

    rate: Any
    spike_var: Any
    noise_var: Any


class Estimate(NamedTuple):
    """z² ≥ `threshold` marks a spike. Where the status is a failure, the numbers are NaN."""

    params: Params
    threshold: Array
    status: Array


class Classified(NamedTuple):
    """An estimate, with the samples that it takes for spikes."""

    params: Params
    threshold: Array
    spikes: Array
    status: Array


RANKS = Params(0, 0, 0)


def sample(key: Array, params: Params, n: int) -> Array:
    """Draw `n` samples for each key, or for each set of parameters."""
    return _sample(checks.keys(key), checked_params(params), checks.whole("n", n))


@partial(jax.jit, static_argnames="n")
def _sample(key: Array, params: Params, n: int) -> Array:
    def draw(key: Array, params: Params) -> Array:
        uniform, normal = streams.draws(streams.seed_of(key), 0, (n,), params.rate.dtype)
        return normal * arrays.sqrt(params.noise_var + jnp.where(uniform < params.rate, params.spike_var, 0))

    return batching.broadcast_call(batching.lanes(draw, chunk_width(n)), key, params=(params, RANKS))


def checked_params(params: Params, like: Array | None = None) -> Params:
    if not isinstance(params, Params):
        raise ValueError(f"params must be a jbg.mixture.Params, not {type(params).__name__}")
    values = [checks.floats(name, value, like=like) for name, value in zip(Params._fields, params, strict=True)]
    return Params(*(value.astype(jnp.result_type(*values)) for value in values))


LONG = 2048  # from this many samples on, replicates are taken one at a time


def chunk_width(n: int) -> int:
    return batching.chunk_width(16 * n, 1 if n >= LONG else 32 if n > 128 else 64 if n > 32 else 256)


def on_samples(kernel: batching.Kernel, z: Array) -> Any:
    """Run a kernel, with replicates on its last axis, over the leading axes of `z`."""
    return batching.broadcast_call(batching.lanes(kernel, chunk_width(z.shape[-1])), z=(z, 1))


class Squares(NamedTuple):
    """z² = `values` · `unit`², with samples on the first axis and the largest value between 1 and 4."""

    values: Array
    unit: Array
    status: Array


def squares(z: Array) -> Squares:
    """The estimators' view of the data.

    Exact zeros make both criteria unbounded. They come from rounding, so each stands for the mean square
    of what rounds to zero: step² / 12, the step being the least magnitude that is not zero.
    """
    size = jnp.abs(lax.stop_gradient(z))
    largest = arrays.greatest(jnp.where(jnp.isnan(size), jnp.inf, size))
    status = arrays.first_status((jnp.isinf(largest), Status.NOT_FINITE), (largest == 0, Status.CONSTANT))
    unit = arrays.unit_of(largest)
    values = jnp.square(jnp.where(status == 0, z, 1) * (1 / unit))
    step = arrays.least(lax.stop_gradient(jnp.where(values > 0, values, 4)))
    return Squares(jnp.where(values > 0, values, jnp.maximum(step / 12, jnp.finfo(z.dtype).tiny)), unit, status)


def rescaled(params: Params, unit: Array) -> Params:
    return Params(params.rate, params.spike_var * unit * unit, params.noise_var * unit * unit)


def power(params: Params) -> Array:
    return params.rate * params.spike_var + params.noise_var


def decision_threshold(params: Params) -> Array:
    """The z² from which a sample is more likely a spike than not; infinite if there are no spikes."""
    some = (params.rate > 0) & (params.spike_var > 0)
    rate, ratio = jnp.where(some, params.rate, 0.5), jnp.where(some, params.spike_var / params.noise_var, 1)
    log_odds = jnp.log1p(ratio) + 2 * (jnp.log1p(-rate) - jnp.log(rate))
    return jnp.where(some, params.noise_var * (1 + 1 / ratio) * log_odds, jnp.inf)
