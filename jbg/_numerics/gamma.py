"""Gamma variates without a loop, by Marsaglia and Tsang's (2000) rejection sampler."""

import jax.numpy as jnp
from jax import Array, lax

TRIES = 4  # Each fails less than one time in twenty, and far less for a shape above 2.


def draw(shape: Array, uniform: Array, normal: Array) -> Array:
    """A standard gamma variate for each shape, from `TRIES` + 1 uniforms and `TRIES` normals on a last axis."""
    small = shape < 1
    centre = (shape + small - 1 / 3)[..., None]
    step = normal * lax.rsqrt(9 * centre)
    log_chance = 3 * centre * (jnp.log1p(step) - step + step**2 / 2 - step**3 / 3)
    accepted = jnp.log(uniform[..., :TRIES]) < log_chance
    value = centre[..., 0]
    for attempt in range(TRIES):
        value = jnp.where(accepted[..., attempt], centre[..., 0] * (1 + step[..., attempt]) ** 3, value)
    return value * jnp.where(small, uniform[..., TRIES] ** (1 / shape), 1)
