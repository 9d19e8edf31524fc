"""The limits (9) and (10): how a threshold on z² divides the mixture, kept accurate far into the tail."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import erf, erfc

from jbg._backend.devices import unrolling
from jbg.mixture.generalized import Classes
from jbg.mixture.model import Params

_SERIES_TERMS, _FRACTION_TERMS = 13, 16


class Division(NamedTuple):
    """The rate may underflow long before its logarithm does."""

    classes: Classes
    log_rate: Array


def divide_at(threshold: Array, params: Params) -> Division:
    weight, wide_var, narrow_var = params.rate, params.noise_var + params.spike_var, params.noise_var
    both = _gaussian(jnp.stack(jnp.broadcast_arrays(threshold / (2 * wide_var), threshold / (2 * narrow_var))))
    ((log_wide, log_narrow), (wide_above, narrow_above), (wide_share, narrow_share), (wide_below, narrow_below)) = both
    # The narrow tail relative to the wide one, which is never the lighter.
    from_narrow = (1 - weight) * jnp.exp(log_narrow - log_wide)
    mass = jnp.maximum(weight + from_narrow, jnp.finfo(from_narrow.dtype).tiny ** 0.5)
    above = jnp.where(
        weight > 0,
        (weight * wide_var * wide_above + from_narrow * narrow_var * narrow_above) / mass,
        narrow_var * narrow_above,
    )
    log_rate = jnp.where(weight > 0, log_wide + jnp.log(mass), log_narrow)
    rest = weight * wide_share + (1 - weight) * narrow_share
    below = (weight * wide_var * wide_below + (1 - weight) * narrow_var * narrow_below) / rest
    return Division(Classes(jnp.exp(log_rate), rest, above, below), log_rate)


def _gaussian(x: Array) -> tuple[Array, Array, Array, Array]:
    """For a standard normal Z and T = 2x: ln P(Z² ≥ T), E[Z² | Z² ≥ T], P(Z² < T) and E[Z²; Z² < T]."""
    root = jnp.sqrt(x)
    scaled, edge = _erfcx(root), 2 / math.sqrt(math.pi) * root
    small = jnp.minimum(x, 0.5)

    def add_term(k: Array, series: Array) -> Array:
        return 1 + series * small / (_SERIES_TERMS + 1.5 - k).astype(x.dtype)

    # Its series, where the closed form would cancel.
    series = lax.fori_loop(0, _SERIES_TERMS, add_term, jnp.ones_like(x), unroll=unrolling(_SERIES_TERMS))
    below = jnp.where(x < 0.5, edge * jnp.exp(-small) * small / 1.5 * series, erf(root) - edge * jnp.exp(-x))
    return jnp.log(scaled) - x, 1 + edge / scaled, erf(root), below


def _erfcx(y: Array) -> Array:
    """exp(y²) erfc(y), by its continued fraction from 5 on."""
    near, far = jnp.minimum(y, 5), jnp.maximum(y, 5)

    def add_term(k: Array, fraction: Array) -> Array:
        return far + (_FRACTION_TERMS - k).astype(y.dtype) / 2 / fraction

    fraction = lax.fori_loop(0, _FRACTION_TERMS, add_term, far, unroll=unrolling(_FRACTION_TERMS))
    return jnp.where(y < 5, jnp.exp(near * near) * erfc(near), 1 / (math.sqrt(math.pi) * fraction))
