"""Autoregressive noise: its innovations, and draws of its order, coefficients and variance.

Each sample is predicted from the observed ones before it. They are all measured from the baseline's tangent at that
sample, which keeps the baseline's knots a Markov chain.
"""

import jax.numpy as jnp
from jax import Array, lax

from jbg._numerics import arrays, regression
from jbg.deconvolution import levels, model
from jbg.deconvolution.model import MOST_ORDER, Noise, Problem, State

_LEAST_BLOCK = 16  # samples between knots, however short the wavelet
_ROW_PRIOR_SAMPLES = 8  # a row's own noise level is pulled toward the common one as by this many samples
_QUIETEST_ROW = 0.01  # as a share of the common variance, so that no row takes over


def whiten(values: Array, whitener: Array) -> Array:
    return arrays.convolve(arrays.pad(values, len(whitener) - 1, 0), whitener)


def block_length(taps: int) -> int:
    """Samples between the baseline's knots: at least a wavelet, so that drift cannot pass for an echo."""
    return max(taps, _LEAST_BLOCK)


def baseline_of(problem: Problem, state: State) -> tuple[Array, Array]:
    """The baseline's level and slope at each sample."""
    knots, block = state.baseline.knots[..., None], block_length(len(state.wavelet))
    rows, length = problem.trace.shape
    slope = (knots[:, 1:] - knots[:, :-1]) / block
    level = knots[:, :-1] + slope * jnp.arange(block, dtype=knots.dtype)
    level, slope = (values.reshape(rows, -1)[:, :length].ravel() for values in jnp.broadcast_arrays(level, slope))
    return level, slope


def centred(problem: Problem, state: State) -> Array:
    """The observed samples less the baseline."""
    return problem.seen.ravel() * (problem.trace.ravel() - baseline_of(problem, state)[0])


def baseline_gains(problem: Problem, whitener: Array) -> tuple[Array, Array]:
    """What a unit of the baseline's level, and of its slope, adds to each innovation."""
    seen = problem.seen.ravel()
    return whiten(seen, whitener), -whiten(seen, jnp.arange(len(whitener), dtype=seen.dtype) * whitener)


def without_echoes(problem: Problem, state: State) -> Array:
    return problem.seen.ravel() * (problem.trace.ravel() - state.echoes)


def innovations(problem: Problem, state: State) -> Array:
    """What the model leaves unpredicted of each sample. They mean nothing where the weight is 0."""
    level, slope = baseline_of(problem, state)
    level_gain, slope_gain = baseline_gains(problem, state.noise.whitener)
    return whiten(without_echoes(problem, state), state.noise.whitener) - level * level_gain - slope * slope_gain


def draw_colour(problem: Problem, state: State, uniform: Array, normal: Array, greedy: Array) -> Noise:
    """Draw the order with the coefficients integrated out, and then the coefficients."""
    level, slope = baseline_of(problem, state)
    length, dtype = len(level), level.dtype
    residual = arrays.pad(without_echoes(problem, state), MOST_ORDER, 0)
    seen = arrays.pad(problem.seen.ravel(), MOST_ORDER, 0)
    roots = jnp.sqrt(levels.weights(state) / state.noise.variance)

    def lagged(lag: Array) -> Array:
        tangent = level - lag.astype(dtype) * slope
        return roots * (arrays.cut(residual, MOST_ORDER - lag, length) - arrays.cut(seen, MOST_ORDER - lag, length) * tangent)

    def raise_order(fit: regression.Regression, lag: Array) -> tuple[regression.Regression, regression.Regression]:
        raised = regression.add(fit, lagged(lag))
        return raised, raised._replace(basis=None)

    white = regression.start(regression.workspace(length, MOST_ORDER, dtype), lagged(jnp.int32(0)))
    full, fits = lax.scan(raise_order, white, jnp.arange(1, MOST_ORDER + 1, dtype=jnp.int32))
    evidence = fits.log_volume - jnp.sum(fits.residual**2, 1) / 2
    evidence = jnp.append(regression.log_evidence(white), evidence)
    order = arrays.choose(arrays.softmax(evidence + log_order_prior(jnp.arange(MOST_ORDER + 1, dtype=dtype)), greedy), uniform)
    last = jnp.maximum(order - 1, 0)
    chosen = regression.Regression(full.basis, order, arrays.at(fits.residual, last), arrays.at(fits.log_volume, last))
    coefficients, _ = regression.draw(chosen, jnp.where(greedy, 0, normal))
    return state.noise._replace(
        whitener=jnp.append(1, jnp.where(order > 0, -coefficients, 0)),
        order=order,
        log_volume=jnp.where(order > 0, chosen.log_volume, 0),
    )


def log_order_prior(order: Array) -> Array:
    return -model.ORDER_COST * order


def draw_variance(problem: Problem, state: State, errors: Array, uniform: Array, normal: Array, greedy: Array) -> Array:
    """Draw the variance of the innovations `errors` from its inverse-gamma posterior.

    It is one try of Marsaglia and Tsang's (2000) rejection sampler. A refusal keeps the present value, which is
    as exact as trying again.
    """
    shape = problem.priors.noise_var[0] + jnp.sum(problem.seen) / 2
    scale = problem.priors.noise_var[1] + jnp.sum(levels.weights(state) * errors**2) / 2
    mode = shape - 1 / 3
    step = jnp.where(greedy, 0, normal) * lax.rsqrt(9 * mode)
    cube = (1 + step) ** 3
    accepted = jnp.log(uniform) < 3 * mode * (jnp.log1p(step) - step + step**2 / 2 - step**3 / 3)
    variance = scale / (mode * cube)
    # A draw below the floor is refused too, but a variance that is far too large must be able to fall to it.
    far_above = state.noise.variance > 1.01 * problem.least_noise_var
    floor = jnp.where(far_above & (scale < shape * problem.least_noise_var), problem.least_noise_var, state.noise.variance)
    return jnp.where(accepted & (variance >= problem.least_noise_var), variance, floor)


def weights_for(problem: Problem, state: State, errors: Array) -> Array:
    """Each innovation's relative precision. It is lower just after a gap, and each row has a level of its own."""
    seen, shape = problem.seen.ravel(), problem.trace.shape
    squares = state.noise.whitener**2
    unseen = jnp.maximum(jnp.sum(squares) - whiten(seen, squares), 0)
    power = jnp.sum((centred(problem, state) - seen * state.echoes) ** 2) / jnp.sum(seen)
    weights = (seen / (1 + unseen * power / state.noise.variance)).reshape(shape)
    if len(weights) == 1:
        return weights.ravel()
    energies, counts = jnp.sum(weights * errors.reshape(shape) ** 2, 1), jnp.sum(problem.seen, 1)
    common = jnp.maximum(jnp.sum(energies) / jnp.sum(counts), problem.least_noise_var)
    variances = (energies + _ROW_PRIOR_SAMPLES * common) / (counts + _ROW_PRIOR_SAMPLES)
    variances = jnp.maximum(variances, _QUIETEST_ROW * common)
    return (weights * (jnp.exp(jnp.mean(jnp.log(variances))) / variances)[:, None]).ravel()
