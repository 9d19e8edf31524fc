"""MCEM, SEM and SAEM for Model 1: three schedules for one driver, equation (11)."""

from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbg import _outcomes
from jbg._backend import batching
from jbg._backend.entry import public
from jbg._numerics import arrays, checks
from jbg.estimation import m_step, scaling
from jbg.inference import gibbs, kalman, problem, sweeps
from jbg.inference.problem import Observed
from jbg.inference.sweeps import Chain
from jbg.model import Params, checked_params, site_variances, with_ranks


class Schedule(NamedTuple):
    """For each iteration, the number of sweeps m and the step size ν of equation (11)."""

    sweeps: tuple[int, ...]
    step_sizes: tuple[float, ...]


def sem(iterations: int = 300, sweeps: int = 1) -> Schedule:
    """Stochastic EM: ν = 1, and m constant."""
    iterations = checks.whole("iterations", iterations)
    return Schedule((checks.whole("sweeps", sweeps),) * iterations, (1.0,) * iterations)


def mcem(iterations: int = 100, last_sweeps: int = 5) -> Schedule:
    """Monte Carlo EM: ν = 1, and m growing from 1 to `last_sweeps`."""
    counts = np.linspace(1, checks.whole("last_sweeps", last_sweeps), checks.whole("iterations", iterations))
    return Schedule(tuple(round(count) for count in counts), (1.0,) * iterations)


def saem(iterations: int = 300, warm_up: int | None = None) -> Schedule:
    """Stochastic approximation EM: ν = 1 during the warm-up (the first half), then 1/2, 1/3, ..."""
    iterations = checks.whole("iterations", iterations)
    warm_up = iterations // 2 if warm_up is None else checks.whole("warm_up", warm_up, 0, iterations)
    return Schedule((1,) * iterations, tuple(1 / max(1, 2 + i - max(warm_up, 1)) for i in range(iterations)))


SCHEDULES = {"mcem": mcem, "sem": sem, "saem": saem}


class Statistics(NamedTuple):
    """All that the M-step needs from the expectation in equation (8)."""

    regression: m_step.Regression
    spike_share: Array
    spike_power: Array
    background_power: Array


class EMFit(NamedTuple):
    """The last parameters, and each site's posterior averaged over the last third of the iterations."""

    params: Params
    signal: Array
    spike_probability: Array
    status: Array


@public
def fit(
    key: Array,
    trace: Any,
    start: Params,
    schedule: str | Schedule = "sem",
    sampler: str = "joint",
    *,
    fixed: Collection[str] = (),
    chain: Chain | None = None,
    weights: Any = None,
) -> EMFit:
    """Learn the parameters of Model 1.

    Args:
        key: One JAX key, or one for each trace.
        trace: (..., n). NaN marks a missing sample.
        start: The first parameters, with a wavelet of (..., L) and the rest (...).
        schedule: "mcem", "sem" or "saem", which have 300 sweeps each; or a `Schedule`.
        sampler: "collapsed" (the paper's M1) or "joint" (M2).
        fixed: The names of the parameters that keep their starting values.
        chain: The sampler's first state, which is empty by default.
        weights: (..., n). Sample k has noise of variance `noise_var / weights[k]`.

    Returns:
        The learned `params`, summaries of the n + L − 1 sites, and a `status` for each trace.
    """
    checks.choice("sampler", sampler, sweeps.SWEEPS)
    observed = problem.checked_observed(trace, weights)
    start = checked_params(start, observed.trace)
    chain = gibbs.checked_chain(chain, observed, start.wavelet)
    held = m_step.checked_fixed(fixed, Params._fields)
    chain, observed, start = checks.not_differentiated("stochastic_em.fit", chain, observed, start)
    return _fit_batch(checks.keys(key), chain, observed, start, _checked_schedule(schedule), sampler, held)


def statistics(observed: Observed, spikes: Array, mean: Array, lag_covariance: Array | None = None) -> Statistics:
    """The statistics of one support, with the amplitudes either drawn or integrated out."""
    square = mean * mean + (0 if lag_covariance is None else lag_covariance[:, 0])
    return Statistics(
        m_step.regression(observed, mean, lag_covariance),
        jnp.mean(spikes, dtype=mean.dtype),
        jnp.mean(jnp.where(spikes, square, 0)),
        jnp.mean(jnp.where(spikes, 0, square)),
    )


def maximise(stats: Statistics, params: Params, fixed: Collection[str] = ()) -> Params:
    """Equation (9). A variance with no site to learn from keeps its value."""
    wavelet, noise_var = m_step.maximise(stats.regression, params.wavelet, params.noise_var, fixed)
    share = stats.spike_share
    spike_var = jnp.where(share > 0, arrays.divide(stats.spike_power, share), params.spike_var)
    background_var = jnp.where(share < 1, arrays.divide(stats.background_power, 1 - share), params.background_var)
    learned = Params(wavelet, share, spike_var, background_var, noise_var)
    return learned._replace(**{name: getattr(params, name) for name in fixed})


def _checked_schedule(schedule: str | Schedule) -> Schedule:
    if not isinstance(schedule, Schedule):
        checks.choice("schedule", schedule, SCHEDULES)
        return SCHEDULES[schedule]()
    counts = tuple(checks.whole("schedule.sweeps", count) for count in schedule.sweeps)
    if not counts or len(counts) != len(schedule.step_sizes) or not all(0 < v <= 1 for v in schedule.step_sizes):
        raise ValueError("schedule needs one step size in (0, 1] for each of its iterations")
    return Schedule(counts, tuple(map(float, schedule.step_sizes)))


def _fit(
    schedule: Schedule, sampler: str, fixed: frozenset[str], key: Array, chain: Chain, observed: Observed, start: Params
) -> EMFit:
    status = gibbs.input_status(observed, start)
    observed, unit, trace_status = scaling.to_unit_size(observed)
    tap_unit = arrays.unit_of(jnp.max(jnp.abs(start.wavelet)))
    start = scaling.in_units(start, unit, tap_unit)
    chain = chain._replace(signal=chain.signal * tap_unit / unit)
    iterations, sites = len(schedule.sweeps), len(chain.signal)

    def simulate(key: Array, chain: Chain, params: Params) -> tuple[Chain, tuple[Statistics, Array, Array]]:
        params = params._replace(noise_var=jnp.maximum(params.noise_var, gibbs.sampler_floor(params, sampler)))
        chain, expected = gibbs.sweep(key, chain, observed, params, sampler)
        mean, lags = chain.signal, None
        if sampler == "collapsed":
            variances = site_variances(chain.spikes, params)
            mean, _, lags = kalman.smooth(observed.trace, params.wavelet, variances, params.noise_var, observed.weights)
        return chain, (statistics(observed, chain.spikes, mean, lags), expected.mean, expected.probability)

    def iteration(carry: tuple, now: tuple[Array, ...]) -> tuple[tuple, None]:
        (chain, params, stats, average), (index, count, step_size) = carry, now

        def draw(j: Array, inner: tuple) -> tuple:
            chain, new = simulate(jax.random.fold_in(jax.random.fold_in(key, index), j), inner[0], params)
            return chain, _toward(inner[1], new, 1 / (j + 1))

        chain, (new, *posterior) = lax.fori_loop(0, count, draw, (chain, nothing))
        stats = _toward(stats, new, jnp.where(index == 0, 1, step_size))
        params = maximise(stats, params, fixed)
        if "rate" not in fixed:  # A draw with no spike would otherwise keep the rate at 0 for good.
            params = params._replace(rate=jnp.clip(params.rate, 0.5 / sites, 1 - 0.5 / sites))
        average = _toward(average, tuple(posterior), 1 / jnp.maximum(index + 1 - 2 * iterations // 3, 1))
        return (chain, params, stats, average), None

    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(simulate, key, chain, start)[1])
    plan = (jnp.arange(iterations), jnp.array(schedule.sweeps), jnp.array(schedule.step_sizes))
    (_, params, _, (signal, probability)), _ = lax.scan(iteration, (chain, start, nothing[0], nothing[1:]), plan)
    status = scaling.outcome(jnp.where(status == 0, trace_status, status), signal, *params)
    result = scaling.in_units(params, 1 / unit, 1 / tap_unit), signal * unit / tap_unit, probability
    return EMFit(*_outcomes.with_status(status, *result))


def _toward(old: Any, new: Any, share: Array) -> Any:
    return jax.tree.map(lambda a, b: (1 - share.astype(a.dtype)) * a + share.astype(a.dtype) * b, old, new)


@partial(jax.jit, static_argnums=(4, 5, 6))
def _fit_batch(
    key: Array, chain: Chain, observed: Observed, start: Params, schedule: Schedule, sampler: str, fixed: frozenset
) -> EMFit:
    width = sweeps.chunk_width(sampler, chain.signal, start.wavelet.shape[-1])
    return batching.broadcast_call(
        batching.rows(partial(_fit, schedule, sampler, fixed), width),
        key,
        chain=(chain, gibbs.CHAIN_RANKS),
        observed=(observed, problem.OBSERVED_RANKS),
        start=with_ranks(start),
    )
