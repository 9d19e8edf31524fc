"""A draw of the whitener. What it whitens is the noise, together with any background that passes through the wavelet.

A colour is a free autoregression of some order; or white noise under a background of some strength, whose whitener
follows from the wavelet; or the one that a gather has lent.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbg._backend.compiling import single_kernel
from jbg._numerics import arrays, regression, toeplitz
from jbg._numerics.regression import Regression
from jbg.deconvolution import model, noise
from jbg.deconvolution.model import BACKGROUNDS, MOST_ORDER, Noise, Problem, State

ORDERS = MOST_ORDER + 1


class _Fixed(NamedTuple):
    """A whitener with nothing to fit, the innovations' variance over the noise's own, and their weighted energy."""

    whitener: Array
    excess: Array
    energy: Array


def log_prior(problem: Problem) -> Array:
    """For each colour."""
    dtype = problem.trace.dtype
    logs = np.r_[-model.ORDER_COST * np.arange(ORDERS), np.full(len(BACKGROUNDS), np.log(model.BACKGROUND_WEIGHT))]
    orders = np.r_[np.arange(ORDERS), np.zeros(len(BACKGROUNDS), int)]
    allowed = (problem.known.order < 0) | (problem.known.order == orders)
    lent_order = jnp.max(jnp.where(problem.known.whitener != 0, jnp.arange(ORDERS), -1))
    lends = (lent_order >= 0) & ((problem.known.order < 0) | (problem.known.order == lent_order))
    lent = jnp.where(lends, np.log(model.LENT_WEIGHT), -jnp.inf)
    return jnp.append(jnp.where(allowed, jnp.asarray(logs, dtype), -jnp.inf), lent.astype(dtype))


def draw(problem: Problem, state: State, uniform: Array, normal: Array, anneals: Array, greedy: Array) -> Noise:
    """Draw the colour with any coefficients integrated out, and then those.

    While annealing, a missing sample counts as no noise at all, since the weights will follow the new coefficients.
    """
    level, _ = state.baseline.tangents
    length = len(level)
    dtype = level.dtype
    residual = noise.without_echoes(problem, state)
    counted = jnp.where(anneals, arrays.pad(noise.counted(state), MOST_ORDER, 0), 1)
    known = problem.known_var > 0
    variance = jnp.where(known, problem.known_var, state.noise.variance)
    roots = jnp.sqrt(state.noise.weights / variance)

    def raise_order(fit: Regression, lag: Array) -> tuple[Regression, Any]:
        lagged = single_kernel(_lagged)(lag, residual, counted, state.baseline.tangents, roots)
        fit = regression.add(fit, lagged)
        return fit, (lagged, regression.log_evidence(fit), fit.log_volume, fit.residual[length:])

    present = roots * (residual[MOST_ORDER:] - level)
    white = regression.start(regression.workspace(length, MOST_ORDER, dtype), present)
    full, (lagged, evidence, log_volumes, means) = lax.scan(raise_order, white, jnp.arange(1, ORDERS, dtype=jnp.int32))

    fixed = single_kernel(_fixed)(state.tuning.background_wavelet, problem.known.whitener, present, lagged)
    # A known variance is the noise's own, so a background adds to it.
    excess = jnp.where(known, fixed.excess, 1)
    fixed_evidence = -(fixed.energy / excess + jnp.sum(noise.counted(state)) * jnp.log(excess)) / 2
    fixed_evidence -= anneals * _gap_cost(problem, counted, fixed.whitener, variance)
    evidence = jnp.concatenate([regression.log_evidence(white)[None], evidence, fixed_evidence])
    colour = arrays.choose(arrays.softmax(evidence + log_prior(problem), greedy), uniform)

    free = colour < ORDERS
    order = jnp.where(free, colour, 0)
    # Only the coefficients are wanted, so the samples are left out.
    mean, log_volume = (arrays.at(arrays.pad(values, 1, 0), order) for values in (means, log_volumes))
    coefficients, _ = regression.draw(
        Regression(full.basis[:, length:], order, mean, log_volume), jnp.where(greedy, 0, normal)
    )
    choice = jnp.maximum(colour - ORDERS, 0)
    return state.noise._replace(
        whitener=jnp.where(free, jnp.append(1, -coefficients), arrays.at(fixed.whitener, choice)),
        colour=colour,
        variance=variance * jnp.where(free, 1, arrays.at(excess, choice)),
        excess=jnp.where(free, 1, arrays.at(fixed.excess, choice)),
        log_volume=log_volume,
    )


def _fixed(wavelet: Array, lent: Array, present: Array, lagged: Array) -> _Fixed:
    """For each background, and then for the lent colour."""
    lags = arrays.autocorrelation(wavelet, ORDERS)
    first = jnp.eye(ORDERS, dtype=wavelet.dtype)[0]

    def weigh(strength: Array) -> _Fixed:
        solution = toeplitz.solve(first + strength * lags, first)
        whitener = jnp.where(strength > 0, solution / solution[0], lent)
        errors = present + arrays.matmul(whitener[1:], lagged)
        return _Fixed(whitener, excess=1 / solution[0], energy=arrays.matmul(errors, errors))

    return lax.map(weigh, jnp.asarray([*BACKGROUNDS, 0], wavelet.dtype))


def _gap_cost(problem: Problem, counted: Array, whiteners: Array, variance: Array) -> Array:
    """What each whitener would cost in the weights that it takes from the samples after the start and after gaps."""
    unseen = jnp.sum(whiteners[:, None, 1:] ** 2 * jnp.asarray(np.tri(MOST_ORDER).T, whiteners.dtype), 2)
    gaps = jnp.sum(jnp.maximum(jnp.diff(counted), 0))
    return gaps * jnp.sum(jnp.log1p(unseen * problem.peak_power / variance), 1) / 2


def _lagged(lag: Array, residual: Array, counted: Array, tangents: Array, roots: Array) -> Array:
    """The noise `lag` samples before each, scaled as that sample's innovation is."""
    level, slope = tangents
    earlier, counts = (arrays.cut(values, MOST_ORDER - lag, len(level)) for values in (residual, counted))
    return roots * counts * (earlier - level + lag.astype(level.dtype) * slope)
