"""Lasting changes along a trace: jumps of the baseline, and regimes in which the noise has another level.

Both are chosen while a chain anneals, each against a cost in the log prior, and held while it samples.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbg._numerics import arrays
from jbg.deconvolution import baseline, model, noise
from jbg.deconvolution.model import MOST_ORDER, REGIME_BLOCK, REGIMES, Problem, State

_MOST_REACH = 128  # samples on each side of a jump that are fitted
_MOST_MISFIT = 2.0  # times the noise variance. Where a line with a jump fits worse, the baseline is only bending.
_LEAST_SHARE = 1e-3  # of a jump's energy that a line must leave. Less is rounding.
_ROUNDINGS = 16  # about how many a sum of squares suffers
_FEWEST_BLOCKS = 2  # A regime reaches at least this far either way, and at least a wavelet.
_SURROUNDED = 0.79  # the share of the blocks within that reach which must be observed: four in five
_BRIEF_RISE, _BRIEF_DIP = 4.0, 3.0  # The most by which briefer changes count as a factor.


class Changes(NamedTuple):
    """A value for each sample, and what the changes take from the log prior."""

    values: Array
    cost: Array


class _Sums(NamedTuple):
    """Weighted sums, around each sample, of products of a level, a slope, a jump at that sample, and the data."""

    level_level: Array
    level_slope: Array
    level_jump: Array
    slope_slope: Array
    slope_jump: Array
    jump_jump: Array
    level_data: Array
    slope_data: Array
    jump_data: Array
    data_data: Array


def jumps(problem: Problem, state: State) -> Changes:
    """The sum of the jumps so far in each row. Each is fitted, with a line, to the data around it less the echoes."""
    reach = min(baseline.block_length(len(state.wavelet)), _MOST_REACH)
    sums = _local_sums(problem, state, reach)

    def beyond_level(product: Array, left: Array, right: Array) -> Array:
        return product - arrays.divide(left * right, sums.level_level)

    slope_slope = beyond_level(sums.slope_slope, sums.level_slope, sums.level_slope)
    slope_jump = beyond_level(sums.slope_jump, sums.level_slope, sums.level_jump)
    slope_data = beyond_level(sums.slope_data, sums.level_slope, sums.level_data)

    def beyond_line(product: Array, levels: tuple[Array, Array], slopes: tuple[Array, Array]) -> Array:
        return beyond_level(product, *levels) - arrays.divide(slopes[0] * slopes[1], slope_slope)

    energy = beyond_line(sums.jump_jump, (sums.level_jump, sums.level_jump), (slope_jump, slope_jump))
    pull = beyond_line(sums.jump_data, (sums.level_jump, sums.level_data), (slope_jump, slope_data))
    left = beyond_line(sums.data_data, (sums.level_data, sums.level_data), (slope_data, slope_data))
    height = jnp.where(energy > _LEAST_SHARE * sums.jump_jump, arrays.divide(pull, energy), 0)

    counts = arrays.moving_sum(problem.seen.T, reach).T
    rounding = _ROUNDINGS * jnp.finfo(left.dtype).eps * sums.data_data
    misfit = arrays.divide(left - height * pull, counts)
    variance = noise.heated_variance(state)
    gain = height * pull / 2 / jnp.maximum(jnp.maximum(misfit, variance), rounding)
    fits = (misfit < _MOST_MISFIT * variance + rounding) & (problem.seen > 0)
    taken = (
        fits & (gain > model.JUMP_COST) & (gain >= arrays.moving_max(jnp.where(problem.seen > 0, gain, 0).T, reach).T)
    )
    # A height costs what it would if each decade of size were as likely.
    cost = jnp.sum(jnp.where(taken, model.JUMP_COST + jnp.log(jnp.maximum(gain / model.JUMP_COST, 1)) / 2, 0))
    return Changes(jnp.cumsum(jnp.where(taken, height, 0), 1).ravel(), cost)


def regimes(state: State, squares: Array, counted: Array, least_var: Array) -> Changes:
    """Each innovation's relative precision, from the likeliest path of levels through their weighted `squares`."""
    dtype = squares.dtype
    counts = arrays.block_sums(counted, REGIME_BLOCK)
    variances = jnp.maximum(arrays.divide(arrays.block_sums(counted * squares, REGIME_BLOCK), counts), least_var)
    reach = max(len(state.wavelet) // REGIME_BLOCK, _FEWEST_BLOCKS)
    variances = _lasting(variances, counts > REGIME_BLOCK / 2, reach)
    variances = jnp.maximum(variances, least_var)
    variances /= jnp.exp(arrays.divide(arrays.matmul(counts, jnp.log(variances)), jnp.sum(counts)))

    levels = jnp.asarray(REGIMES, dtype)
    rungs = np.arange(len(REGIMES))
    distances = np.abs(rungs[:, None] - rungs)
    costs = jnp.asarray((distances > 0) * model.REGIME_COST + distances / 2, dtype)

    def advance(totals: Array, block: tuple[Array, Array]) -> tuple[Array, Array]:
        count, variance = block
        totals += count * (np.log(REGIMES).astype(dtype) + variance / levels) / 2
        best = jnp.min(totals + costs, 1)
        return best - jnp.min(best), totals

    def retrace(later: Array, totals: Array) -> tuple[Array, Array]:
        level = jnp.argmin(totals + arrays.at(costs, later)).astype(jnp.int32)
        return level, level

    _, totals = lax.scan(advance, jnp.zeros_like(levels), (counts, variances))
    _, path = lax.scan(retrace, jnp.argmin(totals[-1]).astype(jnp.int32), totals, reverse=True)
    precisions = 1 / arrays.take(levels, path)
    cost = jnp.sum(arrays.take(costs.ravel(), path[:-1] * len(REGIMES) + path[1:]))
    return Changes(jnp.repeat(precisions, REGIME_BLOCK)[: len(squares)], cost)


def _lasting(variances: Array, seen: Array, reach: int) -> Array:
    """Blocks' variances, with whatever is briefer than a regime drawn toward its surroundings.

    A brief rise is an echo or a burst, and a brief dip is where a blind wavelet has fitted the noise.
    """

    # The surroundings must be mostly observed, or a brief change at an end would pass for a lasting one.
    inside = arrays.moving_sum(seen.astype(variances.dtype), reach) >= _SURROUNDED * (2 * reach + 1)

    def envelope(values: Array) -> Array:
        values = jnp.where(seen, values, 0)
        nearby = arrays.moving_max(values, reach)
        least = arrays.moving_max(jnp.where(inside, arrays.divide(1, nearby), 0), reach)
        return jnp.where(least > 0, arrays.divide(1, least), jnp.max(values))

    variances = jnp.maximum(variances, envelope(variances) / _BRIEF_DIP)
    return 1 / jnp.maximum(1 / variances, envelope(1 / variances) / _BRIEF_RISE)


def _local_sums(problem: Problem, state: State, reach: int) -> _Sums:
    whitener = state.noise.whitener
    steady = state._replace(tuning=state.tuning._replace(jumps=jnp.zeros_like(state.tuning.jumps)))
    data = noise.whitened_data(problem, steady).reshape(problem.trace.shape)
    weights = state.tuning.weights.reshape(data.shape)
    level = jnp.ones(2 * reach, whitener.dtype)
    slope = jnp.arange(-reach, reach, dtype=whitener.dtype) / reach
    jump = arrays.pad(arrays.running_sum(arrays.pad(whitener, 0, reach - MOST_ORDER - 1)), reach, 0)
    taps = _Sums(level, slope, jump, slope * slope, slope * jump, jump * jump, level, slope, jump, level)
    terms = jnp.stack([weights] * 6 + [weights * data] * 3 + [weights * data**2])
    return _Sums(
        *arrays.correlate(arrays.pad(terms, reach, reach - 1, axis=2), jnp.stack(taps)[:, None], axis=2, unroll=8)
    )
