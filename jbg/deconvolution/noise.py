"""Autoregressive noise: its innovations, and draws of its order, coefficients and variance.

Each sample is predicted from those before it, all measured from the baseline's tangent at that sample, which keeps
the baseline's knots a Markov chain. A missing one is taken for 0, and what it helps to predict weighs that much less.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jbg._backend.compiling import single_kernel
from jbg._numerics import arrays, gamma, regression
from jbg._numerics.regression import Regression
from jbg.deconvolution import model
from jbg.deconvolution.model import MOST_ORDER, Noise, Problem, State

_DAMPING = 0.9  # Noise that is slower than this could as well be drift.
_ROW_PRIOR_SAMPLES = 8  # a row's own noise level is pulled toward the common one as by this many samples
_QUIETEST_ROW = 0.01  # as a share of the common variance, so that no row takes over


def whiten(values: Array, whitener: Array) -> Array:
    """The values, with zeros before them, through the whitener."""
    return arrays.convolve(arrays.pad(values, len(whitener) - 1, 0), whitener)


def whitened_wavelet(state: State) -> Array:
    return whiten(arrays.pad(state.wavelet, 0, MOST_ORDER), state.noise.whitener)


def heated_variance(state: State) -> Array:
    """The variance of the innovations as the events see it."""
    return jnp.maximum(state.noise.variance, state.tuning.hot_var)


def centred(problem: Problem, state: State) -> Array:
    """The observed samples less the baseline."""
    return problem.seen.ravel() * (problem.trace.ravel() - state.baseline.tangents[0])


def without_echoes(problem: Problem, state: State) -> Array:
    """From `MOST_ORDER` samples before the first, as the echoes are."""
    return arrays.pad(problem.trace.ravel(), MOST_ORDER, 0) - state.echoes


def whitened_data(problem: Problem, state: State) -> Array:
    return arrays.convolve(without_echoes(problem, state), state.noise.whitener)


def baseline_gains(whitener: Array) -> tuple[Array, Array]:
    """What a unit of the baseline's level, and of its slope, adds to an innovation."""
    return jnp.sum(whitener), -jnp.sum(jnp.arange(len(whitener), dtype=whitener.dtype) * whitener)


def without_unit_root(whitener: Array) -> Array:
    """The whitener, with its roots drawn in if it all but removes a constant.

    Such a one hides the baseline, and so keeps any drift that it has taken. Annealing draws the baseline without it.
    """
    damped = whitener * _DAMPING ** jnp.arange(len(whitener), dtype=whitener.dtype)
    return jnp.where(jnp.abs(jnp.sum(whitener)) < 1 - _DAMPING, damped, whitener)


def less_baseline(state: State, whitened: Array) -> Array:
    level, slope = state.baseline.tangents
    level_gain, slope_gain = baseline_gains(state.noise.whitener)
    return whitened - level * level_gain - slope * slope_gain


def innovations(problem: Problem, state: State) -> Array:
    """What the model leaves unpredicted of each sample. They mean nothing where the weight is 0."""
    return less_baseline(state, whitened_data(problem, state))


def draw_colour(problem: Problem, state: State, uniform: Array, normal: Array, anneals: Array, greedy: Array) -> Noise:
    """Draw the order with the coefficients integrated out, and then the coefficients.

    While annealing, a missing sample counts as no noise at all, since the weights will follow the new coefficients.
    """
    level, slope = state.baseline.tangents
    length = len(level)
    dtype = level.dtype
    residual = without_echoes(problem, state)
    counted = jnp.where(anneals, arrays.pad(problem.seen.ravel(), MOST_ORDER, 0), 1)
    roots = jnp.sqrt(state.noise.weights / state.noise.variance)

    def raise_order(fit: Regression, lag: Array) -> tuple[Regression, Any]:
        fit = regression.add(fit, single_kernel(_lagged)(lag, residual, counted, state.baseline.tangents, roots))
        return fit, (regression.log_evidence(fit), fit.log_volume, fit.residual[length:])

    white = regression.start(regression.workspace(length, MOST_ORDER, dtype), roots * (residual[MOST_ORDER:] - level))
    full, (evidence, log_volumes, means) = lax.scan(raise_order, white, jnp.arange(1, MOST_ORDER + 1, dtype=jnp.int32))
    evidence = jnp.append(regression.log_evidence(white), evidence)
    order = arrays.choose(
        arrays.softmax(evidence + log_order_prior(jnp.arange(MOST_ORDER + 1, dtype=dtype)), greedy), uniform
    )
    # Only the coefficients are wanted, so the samples are left out.
    mean, log_volume = (arrays.at(arrays.pad(values, 1, 0), order) for values in (means, log_volumes))
    coefficients, _ = regression.draw(
        Regression(full.basis[:, length:], order, mean, log_volume), jnp.where(greedy, 0, normal)
    )
    return state.noise._replace(whitener=jnp.append(1, -coefficients), order=order, log_volume=log_volume)


def log_order_prior(order: Array) -> Array:
    return -model.ORDER_COST * order


def draw_variance(
    problem: Problem, state: State, errors: Array, uniform: Array, normal: Array, anneals: Array, greedy: Array
) -> Array:
    """Draw the variance of the innovations `errors`. A draw below the floor is refused, or while annealing raised."""
    shape = problem.priors.noise_var[0] + problem.sample_count / 2
    scale = problem.priors.noise_var[1] + arrays.matmul(state.noise.weights, errors**2) / 2
    variance = scale / jnp.where(greedy, shape, gamma.draw(shape, uniform, normal))
    floor = problem.least_noise_var
    return jnp.where(variance >= floor, variance, jnp.where(anneals, floor, state.noise.variance))


def weights_for(problem: Problem, state: State, errors: Array) -> Array:
    """Each innovation's relative precision. It is lower just after a gap, and each row has a level of its own."""
    seen = problem.seen.ravel()
    unseen = arrays.convolve(1 - arrays.pad(seen, MOST_ORDER, 0), state.noise.whitener**2)
    # What is missing may be as large as anything that was seen.
    weights = (seen / (1 + unseen * problem.peak_power / state.noise.variance)).reshape(problem.trace.shape)
    if len(weights) == 1:
        return weights.ravel()
    energies = jnp.sum(weights * errors.reshape(weights.shape) ** 2, 1)
    counts = jnp.sum(problem.seen, 1)
    common = jnp.maximum(jnp.sum(energies) / problem.sample_count, problem.least_noise_var)
    variances = (energies + _ROW_PRIOR_SAMPLES * common) / (counts + _ROW_PRIOR_SAMPLES)
    variances = jnp.maximum(variances, _QUIETEST_ROW * common)
    return (weights * (jnp.exp(jnp.mean(jnp.log(variances))) / variances)[:, None]).ravel()


def _lagged(lag: Array, residual: Array, counted: Array, tangents: Array, roots: Array) -> Array:
    """The noise `lag` samples before each, scaled as that sample's innovation is."""
    level, slope = tangents
    earlier, counts = (arrays.cut(values, MOST_ORDER - lag, len(level)) for values in (residual, counted))
    return roots * counts * (earlier - level + lag.astype(level.dtype) * slope)
