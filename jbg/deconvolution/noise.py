"""Autoregressive noise: its innovations, and draws of their variance.

Each sample is predicted from those before it, all measured from the baseline's tangent at that sample, which keeps
the baseline's knots a Markov chain. A missing one is taken for 0, and what it helps to predict weighs that much less.
"""

import jax.numpy as jnp
from jax import Array

from jbg._numerics import arrays, gamma
from jbg.deconvolution import tails
from jbg.deconvolution.model import MOST_ORDER, Problem, State

_DAMPING = 0.9  # Noise that is slower than this could as well be drift.


def whiten(values: Array, whitener: Array) -> Array:
    """The values, with zeros before them, through the whitener."""
    return arrays.convolve(arrays.pad(values, len(whitener) - 1, 0), whitener)


def whitened_wavelet(state: State) -> Array:
    return whiten(tails.extended(state.wavelet, state.shapes.decay, MOST_ORDER), state.noise.whitener)


def heated_variance(state: State) -> Array:
    """The variance of the innovations as the events see it."""
    return jnp.maximum(state.noise.variance, state.tuning.hot_var)


def counted(state: State) -> Array:
    """1 for each sample whose innovation has any weight, and else 0."""
    return (state.tuning.weights > 0).astype(state.wavelet.dtype)


def whole_baseline(state: State) -> Array:
    return state.baseline.tangents[0] + state.tuning.jumps


def centred(problem: Problem, state: State) -> Array:
    """The observed samples as they first were repaired, less the baseline."""
    return problem.seen.ravel() * (problem.trace.ravel() - whole_baseline(state))


def without_echoes(problem: Problem, state: State) -> Array:
    """The true values less the jumps and the echoes, from `MOST_ORDER` samples before the first, as the echoes are."""
    return arrays.pad(problem.seen.ravel() * (state.repairs.values - state.tuning.jumps), MOST_ORDER, 0) - state.echoes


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


def draw_variance(
    problem: Problem, state: State, errors: Array, uniform: Array, normal: Array, anneals: Array, greedy: Array
) -> Array:
    """Draw the variance of the innovations `errors`. A draw below the floor is refused, or while annealing raised."""
    shape = problem.priors.noise_var[0] + jnp.sum(counted(state)) / 2
    scale = problem.priors.noise_var[1] + arrays.matmul(state.noise.weights, errors**2) / 2
    variance = scale / jnp.where(greedy, shape, gamma.draw(shape, uniform, normal))
    floor = problem.least_noise_var
    variance = jnp.where(variance >= floor, variance, jnp.where(anneals, floor, state.noise.variance))
    known = problem.known_var * state.noise.excess
    # What the events have yet to explain is heat, which a known variance would take away at once.
    return jnp.where((known > 0) & (greedy | ~anneals), known, jnp.maximum(variance, known))
