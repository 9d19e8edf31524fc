"""The true value of each sample that was not recorded as it was: a wild one, or one on a rail.

Given everything else, a true value is normal. A wild sample says nothing of it, and one on a rail bounds it.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jbg._backend import streams
from jbg._backend.listing import listing
from jbg._numerics import arrays
from jbg.deconvolution import model, noise
from jbg.deconvolution.model import MOST_ORDER, Problem, Repairs, State

_FAR_TAIL = 4.0  # deviations, past which a normal's tail is as good as Rayleigh's
_STEP = -1  # of the seed's stream, and so far from the moves'


class Repaired(NamedTuple):
    repairs: Repairs
    errors: Array


def log_wild_odds(recorded: Array) -> Array:
    """The prior odds that a sample is wild, times the density of such a one. Each decade of size is as likely."""
    constant = model.WILD_RATE / (1 - model.WILD_RATE) / (2 * math.log1p(model.WILDEST))
    return math.log(constant) - jnp.log1p(jnp.abs(recorded))


def log_prior(problem: Problem, state: State) -> Array:
    return jnp.sum(jnp.where(state.repairs.wild, log_wild_odds(problem.recorded), 0))


def log_volume(problem: Problem, state: State) -> Array:
    """What integrating the true values out adds to the density at their mode, each as if it stood alone."""
    precision = _ahead(state.noise.weights, state.noise.whitener**2) / state.noise.variance
    latent = (state.repairs.wild | (problem.rail != 0)) & (state.noise.weights > 0)
    return -jnp.sum(arrays.times_log(latent.astype(precision.dtype), precision / math.tau)) / 2


def draw(
    problem: Problem, state: State, errors: Array, seed: Array, anneals: Array, greedy: Array, tolerance: Array
) -> Repaired:
    """Draw which samples are wild, and the true values. `errors` are the innovations.

    A sample is judged against `tolerance` times the noise's variance before it turns wild. While sampling, only every
    ninth is visited: those share no innovation, so all can be screened at once.
    """
    whitener = state.noise.whitener
    dtype = whitener.dtype
    precisions = state.noise.weights / noise.heated_variance(state)
    totals = _ahead(precisions, whitener**2)
    index = lax.iota(jnp.int32, len(errors))
    log_odds = log_wild_odds(problem.recorded) - jnp.log(totals / math.tau) / 2

    choices, quantiles = streams.uniforms(seed, jnp.int32(_STEP), len(errors) + 1).astype(dtype)
    # A sample turns wild if its squared score passes this.
    uniform = jnp.where(greedy, 0.5, choices[1:])
    thresholds = 2 * (jnp.log(uniform / (1 - uniform)) - log_odds)
    squares = arrays.divide(_ahead(precisions * errors, whitener) ** 2, totals)
    # Under coloured noise a wild sample makes its neighbours look wild, though less so.
    foremost = ~anneals | (squares >= arrays.moving_max(squares, MOST_ORDER // 2))
    present = state.repairs.wild.astype(dtype)
    alone = arrays.moving_sum(present, model.WILD_REACH) == present
    turns = (squares > thresholds * tolerance) & foremost & (alone | problem.suspect) & (precisions > 0)
    period = jnp.int32(MOST_ORDER + 1)
    residue = (choices[0] * period).astype(jnp.int32)
    due = anneals | (lax.rem(index, period) == residue)
    visited = listing(due & (turns | state.repairs.wild | (problem.rail != 0)))
    padded = arrays.pad(precisions, 0, MOST_ORDER)

    def visit(number: Array, now: Repaired) -> Repaired:
        sample = arrays.at(visited.places, number)
        recorded, rail, total = (arrays.at(values, sample) for values in (problem.recorded, problem.rail, totals))
        old = arrays.at(now.repairs.values, sample)
        pulls = arrays.cut(padded, sample, MOST_ORDER + 1) * arrays.cut(now.errors, sample, MOST_ORDER + 1)
        mean = old - arrays.divide(arrays.matmul(pulls, whitener), total)
        deviation = arrays.divide(1, jnp.sqrt(total))
        score = (recorded - mean) * jnp.sqrt(total)
        # Any suspect would pass for noise while the chain is hot.
        held = arrays.at(problem.suspect, sample) & anneals & ~greedy
        wild = held | ((rail == 0) & (score**2 > arrays.at(thresholds, sample)))
        side = jnp.where(wild, 1, rail)
        quantile = jnp.where(greedy, 0.5, arrays.at(quantiles, sample))
        normal = _normal_beyond(jnp.where(wild, -jnp.inf, rail * score), quantile)
        new = jnp.where(side == 0, recorded, mean + side * deviation * normal)
        # Where the fit has passed the rail, the true value follows it.
        new = jnp.where(arrays.at(padded, sample) > 0, new, old - arrays.at(now.errors, sample))
        return Repaired(
            Repairs(arrays.put(now.repairs.values, sample, new), arrays.put(now.repairs.wild, sample, wild)),
            arrays.add_at(now.errors, sample, (new - old) * whitener),
        )

    end = lax.fori_loop(jnp.int32(0), visited.length, visit, Repaired(state.repairs, arrays.pad(errors, 0, MOST_ORDER)))
    return Repaired(end.repairs, end.errors[: len(errors)])


def _ahead(values: Array, taps: Array) -> Array:
    """For each sample, a sum over the innovations that it enters."""
    return arrays.correlate(arrays.pad(values, 0, MOST_ORDER), taps)


def _normal_beyond(least: Array, uniform: Array) -> Array:
    """A standard normal, given that it is at least `least`."""
    near = math.sqrt(2) * lax.erf_inv(jnp.minimum(1 - uniform * lax.erfc(least / math.sqrt(2)), 1 - 1e-7))
    return jnp.where(least < _FAR_TAIL, near, jnp.sqrt(least**2 - 2 * jnp.log(uniform)))
