"""Bursts in the noise's level: a Markov chain over short blocks, which nearly always stays at 1.

It takes up bursts of interference, and whatever an echo holds that no mode can.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbg._numerics import arrays
from jbg.deconvolution import model, noise
from jbg.deconvolution.model import LEVEL_BLOCK, LEVELS, State


def block_count(samples: int) -> int:
    return -(-samples // LEVEL_BLOCK)


def weights(plain: Array, levels: Array) -> Array:
    """Each innovation's relative precision, from what it would be at the lowest level."""
    precisions = arrays.take(jnp.asarray(1 / LEVELS, plain.dtype), levels)
    return plain * jnp.repeat(precisions, LEVEL_BLOCK)[: len(plain)]


def ceilings(state: State) -> Array:
    """For each block, the rung that the echoes in it and beside it account for."""
    whitened = arrays.convolve(state.echoes, state.noise.whitener)
    power = arrays.block_sums(state.tuning.weights * whitened**2, LEVEL_BLOCK) / LEVEL_BLOCK
    ratio = arrays.moving_max(power, 1) / noise.heated_variance(state)
    return jnp.log1p(model.BURST_SHARE * ratio) / math.log(LEVELS[1])


def log_prior(state: State) -> Array:
    """The chain starts from the lowest level, and returns to it."""
    ceilings = state.tuning.ceilings
    ends = arrays.pad(state.noise.levels, 1, 1)
    steps = jnp.asarray(np.log(model.LEVEL_STEPS).ravel(), ceilings.dtype)
    path = arrays.take(steps, ends[:-1] * len(LEVELS) + ends[1:])
    return jnp.sum(path) - jnp.sum(_excess_cost(state.noise.levels, ceilings))


def _excess_cost(rungs: Array, ceilings: Array) -> Array:
    return model.BURST_COST * jnp.maximum(rungs.astype(ceilings.dtype) - ceilings, 0)


def draw(state: State, errors: Array, coin: Array, uniform: Array, greedy: Array, tolerance: Array) -> Array:
    """Draw the level of every other block, given its neighbours'.

    `errors` are the innovations, which are judged against `tolerance` times their variance.
    """
    old = state.noise.levels
    dtype = errors.dtype

    variance = noise.heated_variance(state) * tolerance
    energy = arrays.block_sums(state.tuning.weights * errors**2, LEVEL_BLOCK) / variance
    count = arrays.block_sums(noise.counted(state), LEVEL_BLOCK)
    levels = jnp.asarray(LEVELS, dtype)
    steps = jnp.asarray(np.log(model.LEVEL_STEPS), dtype)
    ends = arrays.pad(old, 1, 1)
    logs = arrays.take(steps, ends[:-2]) + arrays.take(steps.T, ends[2:])
    logs -= (count[:, None] * jnp.log(levels) + energy[:, None] / levels) / 2
    logs -= _excess_cost(jnp.arange(len(LEVELS)), state.tuning.ceilings[:, None])

    gaps = logs - jnp.max(logs, 1, keepdims=True)
    chances = jnp.where(greedy, gaps == 0, jnp.exp(gaps))
    totals = jnp.sum(chances[:, None] * jnp.asarray(np.tri(len(LEVELS)), dtype), 2)
    new = jnp.sum(totals[:, :-1] < uniform[:, None] * totals[:, -1:], 1, dtype=jnp.int32)
    return jnp.where((jnp.arange(len(old)) % 2 == 0) == (coin < 0.5), new, old)
