"""The mixture's parameters and results, its simulation, and the squares that every estimator works on."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg import _outcomes
from jbg._backend import batching, folding, streams
from jbg._backend.compiling import single_kernel
from jbg._backend.elementary import bits_of
from jbg._backend.entry import public
from jbg._numerics import arrays, checks
from jbg.mixture.cuts import SHORT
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


@public
def sample(key: Array, params: Params, n: int) -> Array:
    """Draw `n` samples for each key, or for each set of parameters.

    Args:
        key: One JAX key, or an array of them for a batch.
        params: Each (...).
        n: N.

    Returns:
        (..., N).
    """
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


def chunk_width(n: int) -> int:
    """Short samples vectorise over replicates, and long ones along themselves."""
    return batching.chunk_width(16 * n, 1 if n >= 3000 else 32 if n > SHORT else 128 if n > 32 else 256)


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
    return single_kernel(_squares)(z)


def _squares(z: Array) -> Squares:
    high, low = folding.fold(folding.greater, _magnitudes, lax.stop_gradient(z))
    largest, step = (lax.bitcast_convert_type(bits, z.dtype) for bits in (high, -low))
    status = _outcomes.first_status((~jnp.isfinite(largest), Status.NOT_FINITE), (largest == 0, Status.CONSTANT))
    unit = arrays.unit_of(largest)
    floor = jnp.maximum(jnp.where(status == 0, jnp.square(step / unit) / 12, 0), jnp.finfo(z.dtype).tiny)
    return Squares(single_kernel(_floored)(z, status == 0, 1 / unit, floor), unit, status)


def _magnitudes(z: Array) -> tuple[Array, Array]:
    """Integers whose maxima give the greatest magnitude, or NaN, and the least that is not zero."""
    bits = bits_of(jnp.abs(z))
    return bits, jnp.where(bits == 0, jnp.iinfo(bits.dtype).min, -bits)


def _floored(z: Array, valid: Array, scale: Array, floor: Array) -> Array:
    return folding.greater(jnp.square(jnp.where(valid, z, 1) * scale), floor)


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
