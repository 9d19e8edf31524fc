"""A draw of the baseline: a Kalman filter over its knots for every drift variance at once, then a pass back.

Between two knots the unknowns are the first one's level, and the step to the next.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jbg._numerics import arrays
from jbg.deconvolution import model, noise
from jbg.deconvolution.model import Baseline, Problem, State


class _Block(NamedTuple):
    """A block's weighted sums of products of the level's column, the step's column and the data."""

    level_level: Array
    level_step: Array
    step_step: Array
    level_data: Array
    step_data: Array


class _Belief(NamedTuple):
    """A knot's level given the blocks before it, for each row and each drift variance."""

    mean: Array
    variance: Array
    log_evidence: Array
    log_volume: Array


class _Step(NamedTuple):
    """The step to a knot, given that knot's level: `mean` + `gain` · level, give or take `deviation`."""

    mean: Array
    gain: Array
    deviation: Array


def block_length(taps: int) -> int:
    """Samples between knots: at least a wavelet, so that drift cannot pass for an echo."""
    return max(taps, model.LEAST_KNOT_SPACING)


def tangents_of(knots: Array, length: int, taps: int) -> Array:
    """The level and the slope at each sample, with the rows end to end."""
    block = block_length(taps)
    slope = jnp.diff(knots)[..., None] / block
    level = knots[:, :-1, None] + slope * jnp.arange(block, dtype=knots.dtype)
    return jnp.stack(jnp.broadcast_arrays(level, slope)).reshape(2, len(knots), -1)[..., :length].reshape(2, -1)


def knot_count(length: int, taps: int) -> int:
    return -(-length // block_length(taps)) + 1


def draw(
    problem: Problem, state: State, whitened: Array, uniform: Array, normal: Array, greedy: Array, drifts: Array
) -> Baseline:
    """Draw the drift variance with the knots integrated out, and then the knots, from a normal for each.

    `whitened` is the data less the echoes, through the whitener.
    """
    # Measured from their mean, so that no sum is large where the noise is small.
    offset = jnp.mean(state.baseline.knots, 1, keepdims=True)
    zeros = jnp.zeros((len(offset), len(model.DRIFT_VARS)), offset.dtype)
    first = _Belief(zeros - offset, zeros + problem.priors.offset_var, zeros, zeros)
    last, steps = lax.scan(_filter, first, _blocks(problem, state, whitened, offset))

    evidence = jnp.sum(last.log_evidence + last.log_volume, 0) + jnp.log(jnp.asarray(model.DRIFT_WEIGHTS, offset.dtype))
    drift = jnp.where(drifts, arrays.choose(arrays.softmax(evidence, greedy), uniform), 0)
    last = _Belief(*(arrays.at(field, drift, 1) for field in last))
    steps = _Step(*(arrays.at(field, drift, 2) for field in steps))
    normal = jnp.where(greedy, 0, normal).T

    def step_back(level: Array, inputs: tuple[_Step, Array]) -> tuple[Array, Array]:
        step, normal = inputs
        earlier = level - (step.mean + step.gain * level + step.deviation * normal)
        return earlier, earlier

    end = last.mean + jnp.sqrt(last.variance) * normal[-1]
    _, knots = lax.scan(step_back, end, (steps, normal[:-1]), reverse=True)
    knots = offset + jnp.vstack([knots, end]).T
    return Baseline(
        knots, drift, jnp.sum(last.log_volume), tangents_of(knots, problem.trace.shape[1], len(state.wavelet))
    )


def _blocks(problem: Problem, state: State, whitened: Array, offset: Array) -> _Block:
    """The sums, shaped (block, row, 1)."""
    rows, length = problem.trace.shape
    block = block_length(len(state.wavelet))

    def in_blocks(values: Array) -> Array:
        return arrays.pad(values.reshape(rows, length), 0, -length % block, 1).reshape(rows, -1, block)

    level, slope = noise.baseline_gains(state.noise.whitener)
    step = (level * jnp.arange(block, dtype=offset.dtype) + slope) / block
    data = in_blocks(whitened) - offset[..., None] * level
    precision = in_blocks(state.noise.weights / state.noise.variance)
    products = precision * jnp.stack(
        jnp.broadcast_arrays(*_Block(level * level, level * step, step * step, level * data, step * data))
    )
    sums = arrays.matmul(products.reshape(-1, block), jnp.ones(block, offset.dtype))
    return _Block(*sums.reshape(len(products), rows, -1).swapaxes(1, 2)[..., None])


def _filter(belief: _Belief, block: _Block) -> tuple[_Belief, _Step]:
    drift_var = jnp.asarray(model.DRIFT_VARS, belief.mean.dtype)
    level_pull = block.level_data - block.level_level * belief.mean
    step_pull = block.step_data - block.level_step * belief.mean
    level_gain = 1 + belief.variance * block.level_level
    step_gain = 1 + drift_var * block.step_step
    both = belief.variance * drift_var
    spread = jnp.maximum(block.level_level * block.step_step - block.level_step**2, 0)
    determinant = level_gain + step_gain - 1 + both * spread

    level_var = belief.variance * step_gain / determinant
    step_var = drift_var * level_gain / determinant
    covariance = -both * block.level_step / determinant
    level_shift = level_var * level_pull + covariance * step_pull
    step_mean = covariance * level_pull + step_var * step_pull
    explained = belief.mean * (block.level_data + level_pull) + level_shift * level_pull + step_mean * step_pull

    mean = belief.mean + level_shift + step_mean
    variance = jnp.maximum(level_var + 2 * covariance + step_var, jnp.finfo(mean.dtype).tiny)
    gain = (step_var + covariance) / variance
    return (
        _Belief(mean, variance, belief.log_evidence + explained / 2, belief.log_volume - jnp.log(determinant) / 2),
        _Step(step_mean - gain * mean, gain, jnp.sqrt(both / determinant / variance)),
    )
