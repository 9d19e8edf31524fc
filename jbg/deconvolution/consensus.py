"""What several chains of one trace say together, and how far they differ."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg._numerics import arrays
from jbg.deconvolution import density
from jbg.deconvolution.model import Problem
from jbg.deconvolution.tally import Tally

_STUCK = 1.4  # times what chance does to a chain's evidence
_SAME_PLACE = 2  # Where an event lies, within this many sites, is no disagreement.
# Two means call for more chains if their gap is over these shares of a chain's own variance and of its energy.
_MIXED_GAP, _SLIGHT_GAP = 1.0, 0.005


class Outcome(NamedTuple):
    """A run's mean, and the evidence and number of events that it ended with. One not made has no evidence."""

    mean: Tally
    evidence: Array
    event_count: Array


def visibility(problem: Problem, wavelet: Array) -> Array:
    """For each site, the share of an echo's energy that is observed. Where none is, chains draw from the prior."""
    return arrays.back_project(problem.seen.ravel(), wavelet**2)


def differs(chain: Tally, other_signal: Array, visible: Array) -> Array:
    """Whether two chains' means are so far apart that more chains would better them."""
    gap = jnp.sum(visible * (chain.signal - other_signal) ** 2)
    variance = jnp.sum(visible * (chain.signal_square - chain.signal**2))
    energy = jnp.sum(visible * chain.signal_square)
    return gap > jnp.maximum(_MIXED_GAP * variance, _SLIGHT_GAP * energy)


def of(chains: Outcome, visible: Array) -> tuple[Tally, Array]:
    """The mean of stacked chains, and the most visible energy in which one differs from the best.

    One that ends far below the best was stuck where the posterior has no mass. It is left out of the mean, and of the
    disagreement too unless it is the runner-up: the best explanation must have been found twice.
    """
    means, evidence, counts = chains
    numbers = jnp.arange(len(evidence))
    best = jnp.argmax(evidence)
    runner_up = jnp.argmax(jnp.where(numbers == best, -jnp.inf, evidence))
    fewest = jnp.minimum(counts, arrays.at(counts, best))
    kept = (numbers == best) | (evidence > jnp.max(evidence) - _STUCK * density.chance_spread(fewest))

    def mean_of(values: Array) -> Array:
        chosen = [jnp.where(keeps, value, 0) for keeps, value in zip(kept, values, strict=True)]
        return sum(chosen) / jnp.sum(kept, dtype=values.dtype)

    def distance(signal: Array) -> Array:
        gap = arrays.moving_sum(signal - arrays.at(means.signal, best), _SAME_PLACE)
        return jnp.sum(visible * gap**2) / (2 * _SAME_PLACE + 1)

    distances = jnp.where(kept | (numbers == runner_up), lax.map(distance, means.signal), 0)
    return jax.tree.map(mean_of, means), jnp.max(distances)
