"""EM for Model 2, equations (12) to (14): the paper's deterministic initialiser.

Taken literally it runs away: α passes 1,000 within a few steps, or β collapses. So α stays at most 1,
β at least 1e-4 of the trace's power, and the wavelet at unit energy.
"""

from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import digamma, gammaln

from jbg import _outcomes
from jbg._backend import batching
from jbg._backend.devices import unrolling
from jbg._backend.entry import public
from jbg._numerics import arrays, checks
from jbg.estimation import m_step, scaling
from jbg.inference import kalman, problem, rings
from jbg.inference.problem import Observed
from jbg.model import StudentParams, checked_params, with_ranks

MOST_ALPHA = 1.0
LEAST_BETA = 1e-4
_NEWTON_STEPS = 6


class State(NamedTuple):
    params: StudentParams
    variances: Array


class StudentFit(NamedTuple):
    """`signal` is the posterior mean of each site given the final `variances`."""

    params: StudentParams
    variances: Array
    signal: Array
    status: Array


@public
def fit(
    trace: Any,
    wavelet_length: int | None = None,
    *,
    start: StudentParams | None = None,
    steps: int = 30,
    fixed: Collection[str] = (),
    weights: Any = None,
) -> StudentFit:
    """Learn the parameters of Model 2. The result can be differentiated.

    Args:
        trace: (..., n). NaN marks a missing sample.
        wavelet_length: L, to start from the trace's most energetic window.
        start: Or the first parameters, with a wavelet of (..., L) and the rest (...).
        steps: Of EM.
        fixed: The names of the parameters that keep their starting values.
        weights: (..., n). Sample k has noise of variance `noise_var / weights[k]`.

    Returns:
        The learned `params`, `variances` and `signal` of (..., n + L − 1), and a `status` for each trace.
    """
    observed = problem.checked_observed(trace, weights)
    if (wavelet_length is None) == (start is None):
        raise ValueError("give either wavelet_length or start")
    if start is None:
        taps = checks.whole("wavelet_length", wavelet_length, most=observed.trace.shape[-1])
    else:
        start = checked_params(start, observed.trace, StudentParams)
        taps = start.wavelet.shape[-1]
    held = m_step.checked_fixed(fixed, StudentParams._fields)
    return _fit_batch(observed, start, taps, checks.whole("steps", steps, 0), held)


def step(state: State, observed: Observed, fixed: Collection[str] = ()) -> State:
    """One exact EM step within the bounds. It never lowers `objective`."""
    params = state.params
    smoothed = kalman.smooth(observed.trace, params.wavelet, state.variances, params.noise_var, observed.weights)
    stats = m_step.regression(observed, smoothed.mean, smoothed.lag_covariance)
    wavelet, noise_var = m_step.maximise(stats, params.wavelet, params.noise_var, fixed)
    variances = (smoothed.mean**2 + smoothed.variance + 2 * params.beta) / (2 * params.alpha + 3)  # eq. (14)
    least_beta = LEAST_BETA * scaling.power(observed) / jnp.sum(params.wavelet**2)
    alpha, beta = _inverse_gamma(variances, params, jnp.minimum(least_beta, params.beta), fixed)
    return State(StudentParams(wavelet, alpha, beta, noise_var), variances)


def objective(state: State, observed: Observed) -> Array:
    """ln p(trace, variances), which equation (12) raises."""
    (wavelet, alpha, beta, noise_var), variances = state
    prior = alpha * jnp.log(beta) - gammaln(alpha) - (alpha + 1) * jnp.log(variances) - beta / variances
    return kalman.log_likelihood(observed.trace, wavelet, variances, noise_var, observed.weights) + jnp.sum(prior)


def iterate(observed: Observed, params: StudentParams, steps: int, fixed: Collection[str] = ()) -> State:
    """EM for one trace of about unit size, with every variance starting at the trace's power."""
    power = scaling.power(observed)

    @jax.checkpoint  # so that reverse mode keeps only each step's state
    def advance(state: State, _: None) -> tuple[State, None]:
        params, variances = step(state, observed, fixed)
        if "wavelet" not in fixed and "beta" not in fixed:
            energy = jnp.sum(params.wavelet**2)
            beta = jnp.maximum(params.beta * energy, LEAST_BETA * power)
            params, variances = (
                params._replace(wavelet=params.wavelet / jnp.sqrt(energy), beta=beta),
                variances * energy,
            )
        # Noise-free data would drive the noise below what the smoother resolves.
        floor = problem.noise_floor(params.wavelet, power / jnp.sum(params.wavelet**2))
        noise_var = params.noise_var if "noise_var" in fixed else jnp.maximum(params.noise_var, floor)
        return State(params._replace(noise_var=noise_var), variances), None

    variances = jnp.full(problem.site_count(observed, params.wavelet), power / jnp.sum(params.wavelet**2))
    return lax.scan(advance, State(params, variances), length=steps)[0]


def start_from(wavelet: Array, observed: Observed) -> StudentParams:
    """Starting values for a guessed wavelet: a tenth of the trace's power is noise."""
    power = scaling.power(observed)
    unit_energy = wavelet / jnp.sqrt(jnp.sum(wavelet**2))
    return StudentParams(unit_energy, jnp.full_like(power, MOST_ALPHA), LEAST_BETA * power, power / 10)


def energetic_window(trace: Array, taps: int, rank: Array | int = 0) -> Array:
    """Where the most energetic window starts, after `rank` better ones and their surroundings are set aside."""
    energy = arrays.correlate(trace * trace, jnp.ones(taps, trace.dtype))
    index = jnp.arange(len(energy))

    def set_aside(_: Array, energy: Array) -> Array:
        return jnp.where(jnp.abs(index - jnp.argmax(energy)) <= taps // 2, -1, energy)

    return jnp.argmax(lax.fori_loop(0, rank, set_aside, energy))


def _inverse_gamma(
    variances: Array, params: StudentParams, least_beta: Array, fixed: Collection[str]
) -> tuple[Array, Array]:
    """The α and β of greatest likelihood within the bounds."""
    mean_log, mean_precision = jnp.mean(jnp.log(variances)), jnp.mean(1 / variances)

    def best_beta(alpha: Array) -> Array:
        return params.beta if "beta" in fixed else jnp.maximum(alpha / mean_precision, least_beta)

    def score(inverse_alpha: Array) -> Array:
        return jnp.log(best_beta(1 / inverse_alpha)) - digamma(1 / inverse_alpha) - mean_log

    def newton(inverse_alpha: Array, _: None) -> tuple[Array, None]:
        # The score is nearly linear in 1 / α.
        value, slope = jax.jvp(score, (inverse_alpha,), (jnp.ones_like(inverse_alpha),))
        return jnp.maximum(inverse_alpha - value / slope, 1 / MOST_ALPHA), None

    alpha = params.alpha
    if "alpha" not in fixed:
        alpha = 1 / lax.scan(newton, 1 / alpha, length=_NEWTON_STEPS, unroll=unrolling(_NEWTON_STEPS))[0]
    return alpha, best_beta(alpha)


def _fit(taps: int, steps: int, fixed: frozenset[str], observed: Observed, start: StudentParams | None) -> StudentFit:
    observed, unit, status = scaling.to_unit_size(observed)
    if start is None:
        tap_unit = jnp.ones_like(unit)
        params = start_from(arrays.cut(observed.trace, energetic_window(observed.trace, taps), taps), observed)
    else:
        tap_unit = arrays.unit_of(jnp.max(jnp.abs(start.wavelet)))
        params = scaling.in_units(start, unit, tap_unit)
    params, variances = iterate(observed, params, steps, fixed)
    signal = kalman.smooth(observed.trace, params.wavelet, variances, params.noise_var, observed.weights).mean
    if steps and not fixed & {"wavelet", "beta"}:
        tap_unit = jnp.ones_like(unit)  # the wavelet has unit energy now
    status, signal_unit = scaling.outcome(status, signal, *params), unit / tap_unit
    result = (scaling.in_units(params, 1 / unit, 1 / tap_unit), variances * signal_unit**2, signal * signal_unit)
    return StudentFit(*_outcomes.with_status(status, *result))


@partial(jax.jit, static_argnums=(2, 3, 4))
def _fit_batch(observed: Observed, start: StudentParams | None, taps: int, steps: int, fixed: frozenset) -> StudentFit:
    width = rings.chunk_width(observed.trace.shape[-1] + taps, taps, observed.trace.dtype)
    return batching.broadcast_call(
        batching.rows(partial(_fit, taps, steps, fixed), width),
        observed=(observed, problem.OBSERVED_RANKS),
        start=(None, None) if start is None else with_ranks(start),
    )
