"""The posterior of Model 1 by expectation propagation: deterministic, and differentiable in both modes.

Each site's prior has a Gaussian stand-in. A step smooths under the stand-ins, and moves each toward the one that would
give its site the mean and variance that it has under its true prior.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbg import _outcomes
from jbg._backend import batching, folding
from jbg._backend.elementary import log
from jbg._backend.entry import public
from jbg._backend.folding import greater, lesser
from jbg._numerics import checks, reversal
from jbg.inference import cavities, gibbs, problem, rings
from jbg.inference.cavities import Cavities, Likelihood, StandIns
from jbg.inference.problem import Observed
from jbg.model import Params, checked_params, with_ranks
from jbg.status import Status, failed

_DAMPING = 0.4
_LEAST_PRECISION = 0.2  # of a stand-in, over that of a spike. An ambiguous site asks for a negative one.
_LEAST_VARIANCE = 1e-12  # so that a site that is certainly 0 has a finite precision
# At first a site's doubt counts this many times, or close spikes would be locked in the first places that fit.
_FIRST_DOUBT, _DOUBTFUL_SHARE = 30.0, 0.7
_FIRMNESS = 0.3  # of its cavity's precision, which doubt leaves to a stand-in. With less, the means overshoot.
# Under a smooth wavelet neighbours take a spike from each other in a cycle, which stops as the precisions slow down.
_SLOWING_SHARES, _LAST_PACE = (0.5, 0.85), 0.15
_AVERAGED_SHARE = 0.25
_MOST_MISMATCH = 0.3  # deviations between a site's two means, in the averaged steps
_MOST_GAIN = 20.0  # in logarithm, of a class that has no prior weight. It only bounds the slope at a rate of 0 or 1.
_NOISE_FLOOR = 0.01  # of M1's


class Approximated(NamedTuple):
    """Each site's posterior mean, variance and chance of being a spike; and ln p(trace; params)."""

    mean: Array
    variance: Array
    spike_probability: Array
    log_evidence: Array
    status: Array


class _Step(NamedTuple):
    """A row of the schedule. `weight` is its share of the result."""

    doubt: Any
    pace: Any
    weight: Any


class _Given(NamedTuple):
    likelihood: Likelihood
    rate: Array
    spike_var: Array
    background_var: Array


class _Tilted(NamedTuple):
    """A site's posterior under its cavity and its true prior. `doubt` is about the variance due to its class."""

    mean: Array
    variance: Array
    spike_probability: Array
    doubt: Array
    log_evidence: Array


class _Summary(NamedTuple):
    mean: Array
    variance: Array
    spike_probability: Array
    log_evidence: Array  # each site's part
    cost: Array
    mismatch: Array


@public
def posterior(trace: Any, params: Params, steps: int = 40, weights: Any = None) -> Approximated:
    """Approximate the posterior of the signal, and the evidence, with the parameters given.

    Args:
        trace: n samples on the last axis. NaN marks a missing one.
        params: Model 1, with a wavelet of L taps. Leading axes broadcast with the trace's.
        steps: Passes of the smoother, each O(nL²).
        weights: Sample k has noise of variance `noise_var / weights[k]`.

    Returns:
        Summaries of the n + L − 1 sites, oldest first, and one `log_evidence` and `status` for each trace. The status
        is UNSETTLED if the last steps still moved. Derivatives are those of the returned numbers, settled or not.
    """
    observed = problem.checked_observed(trace, weights)
    return _posterior(observed, checked_params(params, observed.trace), checks.whole("steps", steps))


@partial(jax.jit, static_argnums=2)
def _posterior(observed: Observed, params: Params, steps: int) -> Approximated:
    sites = problem.site_count(observed, params.wavelet)
    width = rings.chunk_width(sites, params.wavelet.shape[-1], observed.trace.dtype)
    batched = batching.lanes(partial(_run, steps, False), width, reverse=partial(_run, steps, True))
    return batching.broadcast_call(batched, observed=(observed, problem.OBSERVED_RANKS), params=with_ranks(params))


def _schedule(steps: int, dtype: np.dtype) -> _Step:
    progress = np.arange(steps) / steps
    averaged = np.arange(steps)[::-1] < max(int(_AVERAGED_SHARE * steps), 1)
    table = _Step(
        doubt=_FIRST_DOUBT ** np.interp(progress, (0, _DOUBTFUL_SHARE), (1, 0)),
        pace=_LAST_PACE ** np.interp(progress, _SLOWING_SHARES, (0, 1)),
        weight=averaged / np.sum(averaged),
    )
    return jax.tree.map(lambda column: jnp.asarray(column, dtype), table)


def _run(steps: int, reversible: bool, observed: Observed, params: Params) -> Approximated:
    status = gibbs.input_status(observed, params)
    floor = _NOISE_FLOOR * problem.noise_floor(params.wavelet, jnp.maximum(params.spike_var, params.background_var))
    noise_var = jnp.maximum(params.noise_var, floor)
    trace, weights, wavelet, unit = problem.normalise(observed, params.wavelet, noise_var)
    band = cavities.band_of(weights, wavelet) if reversible else None
    spike_var, background_var = (variance / unit / unit for variance in (params.spike_var, params.background_var))

    power = params.rate * spike_var + (1 - params.rate) * background_var + _LEAST_VARIANCE
    zeros = jnp.zeros((len(trace) + len(wavelet) - 1, *power.shape), trace.dtype)
    # With a prior for each site, reverse mode sums over the sites once rather than at every step.
    prior = (value + zeros if reversible else value for value in (params.rate, spike_var, background_var))
    given = _Given(Likelihood(trace, weights, wavelet, band), *prior)
    start = StandIns(precision=zeros + 1 / power, shift=zeros)
    summed, iteration = (reversal.summed_reversibly, _REVERSIBLE) if reversible else (reversal.summed, _FORWARDS)
    found = summed(iteration, given, start, _schedule(steps, trace.dtype))

    seen = weights > 0
    normalisers = jnp.where(seen, jnp.log(math.tau * noise_var) - log(jnp.where(seen, weights, 1)), 0)
    log_evidence = folding.total(found.log_evidence) - (found.cost + folding.total(normalisers)) / 2
    status = _outcomes.first_status(
        (failed(status), status),
        (~jnp.isfinite(log_evidence), Status.ILL_CONDITIONED),
        (params.noise_var < floor, Status.PRECISION_LIMITED),
        (folding.greatest(found.mismatch) > _MOST_MISMATCH**2, Status.UNSETTLED),
    )
    probability = jnp.where(found.spike_probability > 1, 1, found.spike_probability)  # by rounding
    numbers = found.mean * unit, found.variance * unit * unit, probability, log_evidence
    return Approximated(*_outcomes.with_status(status, *numbers))


def _advance(given: _Given, stand_ins: StandIns, found: Cavities, row: _Step) -> tuple[StandIns, _Summary]:
    """Damped moment matching, and this step's share of the result."""
    cavity = jnp.where(found.precision < 0, 0, found.precision)
    # The slope of the cavity's logarithm at the smoother's mean. Measured from there, no large terms cancel.
    slope = stand_ins.precision * found.mean - stand_ins.shift
    tilted = _tilted(given, found.mean, slope, cavity)

    least = _LEAST_PRECISION / (greater(given.spike_var, given.background_var) + _LEAST_VARIANCE)
    matched = 1 / (tilted.variance + _LEAST_VARIANCE) - cavity
    doubting = 1 / (tilted.variance + (row.doubt - 1) * tilted.doubt + _LEAST_VARIANCE) - cavity
    target = greater(lesser(matched, greater(doubting, least + _FIRMNESS * cavity)), least)

    step = _DAMPING * (target - stand_ins.precision)
    precision = stand_ins.precision + row.pace * step
    gap = tilted.mean - found.mean
    move = _DAMPING * gap * (target + cavity) / (stand_ins.precision + step + cavity)
    shift = precision * found.mean - slope + move * (precision + cavity)

    summary = _Summary(
        mean=tilted.mean,
        variance=tilted.variance,
        spike_probability=tilted.spike_probability,
        log_evidence=tilted.log_evidence,
        cost=found.cost,
        mismatch=lax.stop_gradient(gap * gap * (jnp.minimum(stand_ins.precision, target) + cavity)),
    )
    return StandIns(precision, shift), jax.tree.map(lambda values: row.weight * values, summary)


def _tilted(given: _Given, centre: Array, slope: Array, precision: Array) -> _Tilted:
    """Under the cavity exp(slope · (x − centre) − precision · (x − centre)² / 2)."""
    spike_shrink, background_shrink = (1 / (1 + v * precision) for v in (given.spike_var, given.background_var))
    at_zero = -(2 * slope + precision * centre) * centre
    spike_gain = (given.spike_var * slope * slope + at_zero) * spike_shrink / 2
    background_gain = (given.background_var * slope * slope + at_zero) * background_shrink / 2
    # The rate stays outside the exponentials, so that it may be 0 or 1.
    spike_leads = (given.rate == 1) | ((given.rate > 0) & (spike_gain > background_gain))
    top = lax.stop_gradient(jnp.where(spike_leads, spike_gain, background_gain))
    spike = given.rate * jnp.sqrt(spike_shrink) * jnp.exp(lesser(_MOST_GAIN, spike_gain - top))
    background = (1 - given.rate) * jnp.sqrt(background_shrink) * jnp.exp(lesser(_MOST_GAIN, background_gain - top))
    total = spike + background
    chance = spike / total
    other = background / total

    spike_var = given.spike_var * spike_shrink
    background_var = given.background_var * background_shrink
    within = chance * spike_var + other * background_var
    pull = slope + precision * centre
    between = chance * other * ((spike_var - background_var) * pull) ** 2
    doubt = between + chance * other * jnp.abs(spike_var - background_var)
    return _Tilted(within * pull, within + between, chance, doubt, top + log(total))


def _pull_back(given: _Given, *point_and_slopes: Any) -> tuple[_Given, StandIns]:
    on_likelihood, on_stand_ins = cavities.pull_back(given.likelihood, *point_and_slopes)
    return jax.tree.map(jnp.zeros_like, given)._replace(likelihood=on_likelihood), on_stand_ins


_REVERSIBLE = reversal.Iteration(lambda given, state: cavities.solve(given.likelihood, state), _pull_back, _advance)
_FORWARDS = _REVERSIBLE._replace(solve=lambda given, state: cavities.solve_forwards(given.likelihood, state))
