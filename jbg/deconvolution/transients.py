"""A wavelet that is a rise and a decay, with any free taps added to it.

Its three numbers cost little, and a search finds them from far away.
"""

import jax.numpy as jnp
from jax import Array

from jbg.deconvolution.model import Transient

_ONSET_SHARE = 0.1  # of the taps, which come before the rise
_RISE_SHARE = 0.02  # A start rises in this share of the time that it takes to decay, and one sample more.
_SHORTEST_RISE, _SHORTEST_FALL, _LONGEST = 0.2, 1.0, 1e5  # samples


def none(dtype: jnp.dtype) -> Transient:
    return Transient(height=jnp.zeros((), dtype), rise=jnp.ones((), dtype), fall=jnp.ones((), dtype))


def start(taps: int, fall: Array) -> Transient:
    """One of unit energy."""
    transient = Transient(height=jnp.ones_like(fall), rise=1 + _RISE_SHARE * fall, fall=fall)
    return transient._replace(height=1 / jnp.linalg.norm(wavelet_of(transient, taps)))


def wavelet_of(transient: Transient, taps: int, delay: Array | float = 0.0) -> Array:
    age = jnp.maximum(jnp.arange(taps, dtype=transient.fall.dtype) - round(_ONSET_SHARE * taps) - delay, 0)
    return transient.height * jnp.exp(-age / transient.fall) * -jnp.expm1(-age / transient.rise)


def decay_of(transient: Transient) -> Array:
    return jnp.where(transient.height != 0, jnp.exp(-1 / transient.fall), 0)


def moved(transient: Transient, logs: Array) -> Transient:
    """The transient with these added to the logarithms of its height, its rise and its fall."""
    height, rise, fall = jnp.stack(transient) * jnp.exp(logs)
    fall = jnp.clip(fall, _SHORTEST_FALL, _LONGEST)
    return Transient(height, jnp.clip(rise, _SHORTEST_RISE, fall), fall)
