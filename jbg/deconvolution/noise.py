"""Autoregressive noise: its innovations, and draws of its order, coefficients and variance.

Each sample is predicted from the observed ones before it. They are all measured from the baseline's tangent at that
sample, which keeps the baseline's knots a Markov chain.
"""

import jax.numpy as jnp
from jax import Array, lax

from jbg._backend.compiling import single_kernel
from jbg._numerics import arrays, regression
from jbg._numerics.regression import Regression
from jbg.deconvolution import levels, model
from jbg.deconvolution.model import MOST_ORDER, Noise, Problem, State

_ROW_PRIOR_SAMPLES = 8  # a row's own noise level is pulled toward the common one as by this many samples
_QUIETEST_ROW = 0.01  # as a share of the common variance, so that no row takes over


def whiten(values: Array, whitener: Array) -> Array:
    return arrays.convolve(arrays.pad(values, len(whitener) - 1, 0), whitener)


def whitened_wavelet(state: State) -> Array:
    return whiten(arrays.pad(state.wavelet, 0, MOST_ORDER), state.noise.whitener)


def centred(problem: Problem, state: State) -> Array:
    """The observed samples less the baseline."""
    return problem.seen.ravel() * (problem.trace.ravel() - state.baseline.tangents[0])


def without_echoes(problem: Problem, state: State) -> Array:
    return problem.seen.ravel() * (problem.trace.ravel() - state.echoes)


def less_baseline(state: State, whitened: Array) -> Array:
    (level, slope), (level_gain, slope_gain) = state.baseline.tangents, state.noise.gains
    return whitened - level * level_gain - slope * slope_gain


def innovations(problem: Problem, state: State) -> Array:
    """What the model leaves unpredicted of each sample. They mean nothing where the weight is 0."""
    return less_baseline(state, whiten(without_echoes(problem, state), state.noise.whitener))


def baseline_gains(problem: Problem, whitener: Array) -> Array:
    """What a unit of the baseline's level, and of its slope, adds to each innovation."""
    filters = jnp.stack([whitener, -jnp.arange(len(whitener), dtype=whitener.dtype) * whitener])
    return lax.map(lambda taps: whiten(problem.seen.ravel(), taps), filters)


def draw_colour(problem: Problem, state: State, uniform: Array, normal: Array, greedy: Array) -> Noise:
    """Draw the order with the coefficients integrated out, and then the coefficients."""
    level, slope = state.baseline.tangents
    length, dtype = len(level), level.dtype
    residual = arrays.pad(without_echoes(problem, state), MOST_ORDER, 0)
    seen = arrays.pad(problem.seen.ravel(), MOST_ORDER, 0)
    roots = jnp.sqrt(state.noise.weights / state.noise.variance)

    @single_kernel
    def lagged(lag: Array, residual: Array, seen: Array, level: Array, slope: Array, roots: Array) -> Array:
        earlier, observed = (arrays.cut(values, MOST_ORDER - lag, length) for values in (residual, seen))
        return roots * (earlier - observed * (level - lag.astype(dtype) * slope))

    def raise_order(fit: Regression, lag: Array) -> tuple[Regression, tuple[Array, Array, Array]]:
        fit = regression.add(fit, lagged(lag, residual, seen, level, slope, roots))
        return fit, (regression.log_evidence(fit), fit.log_volume, fit.residual[length:])

    white = regression.start(regression.workspace(length, MOST_ORDER, dtype), roots * (residual[MOST_ORDER:] - seen[MOST_ORDER:] * level))
    full, (evidence, log_volumes, means) = lax.scan(raise_order, white, jnp.arange(1, MOST_ORDER + 1, dtype=jnp.int32))
    evidence = jnp.append(regression.log_evidence(white), evidence) + log_order_prior(jnp.arange(MOST_ORDER + 1, dtype=dtype))
    order = arrays.choose(arrays.softmax(evidence, greedy), uniform)
    # Only the coefficients are wanted, so the samples are left out.
    chosen = Regression(full.basis[:, length:], order, arrays.at(arrays.pad(means, 1, 0), order), arrays.at(arrays.pad(log_volumes, 1, 0), order))
    whitener = jnp.append(1, -regression.draw(chosen, jnp.where(greedy, 0, normal))[0])
    return state.noise._replace(whitener=whitener, order=order, log_volume=chosen.log_volume, gains=baseline_gains(problem, whitener))


def log_order_prior(order: Array) -> Array:
    return -model.ORDER_COST * order


def draw_variance(problem: Problem, state: State, errors: Array, uniform: Array, normal: Array, greedy: Array) -> Array:
    """Draw the variance of the innovations `errors` from its inverse-gamma posterior.

    It is one try of Marsaglia and Tsang's (2000) rejection sampler. A refusal keeps the present value, which is
    as exact as trying again.
    """
    shape = problem.priors.noise_var[0] + problem.sample_count / 2
    scale = problem.priors.noise_var[1] + arrays.matmul(state.noise.weights, errors**2) / 2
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
    residual = centred(problem, state) - seen * state.echoes
    power = arrays.matmul(residual, residual) / problem.sample_count
    weights = (seen / (1 + unseen * power / state.noise.variance)).reshape(shape)
    if len(weights) == 1:
        return weights.ravel()
    energies, counts = jnp.sum(weights * errors.reshape(shape) ** 2, 1), jnp.sum(problem.seen, 1)
    common = jnp.maximum(jnp.sum(energies) / jnp.sum(counts), problem.least_noise_var)
    variances = (energies + _ROW_PRIOR_SAMPLES * common) / (counts + _ROW_PRIOR_SAMPLES)
    variances = jnp.maximum(variances, _QUIETEST_ROW * common)
    return (weights * (jnp.exp(jnp.mean(jnp.log(variances))) / variances)[:, None]).ravel()
