"""Sums and powers of an exponential decay, in which a wavelet may go on past its last tap. A decay of 0 is none."""

import jax.numpy as jnp
from jax import Array

from jbg._numerics import arrays


def powers(decay: Array, count: int) -> Array:
    """The decay's first powers, from 1 on."""
    return jnp.exp(jnp.log(decay) * jnp.arange(1, count + 1, dtype=decay.dtype))


def extended(values: Array, decay: Array, count: int) -> Array:
    """The values, and this many more of their tail."""
    return jnp.concatenate([values, values[-1] * powers(decay, count)])


def accumulated(values: Array, decay: Array) -> Array:
    """out[k] = values[k] + decay · out[k − 1]."""
    return arrays.when(decay > 0, lambda values: arrays.leaky_sums(values, decay), values)
