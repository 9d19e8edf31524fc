"""The posterior of one trace whose wavelet is known: choose the noise model, then average two chains."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg.core import arrays, streams
from jbg.estimation import annealing
from jbg.estimation.annealing import Plan, State
from jbg.estimation.noise import MOST_ORDER
from jbg.estimation.search import K
from jbg.estimation.tally import Tally
from jbg.inference.problem import Observed
from jbg.inference.window import Rules
from jbg.status import Status

_DRAWS = K("DRAWS", 120)  # for each chain


class Averaged(NamedTuple):
    mean: Tally
    status: Array


def average(rules: Rules, key: Array, observed: Observed, wavelet: Array, effort: Array, spikeless: Array) -> Averaged:
    """`spikeless` says that the search for the wavelet found no evidence of spikes."""
    data, seed = jax.tree.map(lambda values: values[None], observed), streams.seed_of(key)
    null = annealing.blank(data, wavelet, jnp.int32(MOST_ORDER))
    draws = jnp.ceil(_DRAWS * effort).astype(jnp.int32)

    def attempt(carry: tuple[State, Array], run: Array) -> tuple[tuple[State, Array], tuple[Tally, Array]]:
        best, top = carry
        coloured = jnp.where(run < 2, run == 1, best.colour.order > 0)
        state = arrays.select(run == 2, best, annealing.blank(data, wavelet, coloured * MOST_ORDER))
        plan = Plan(coloured, K("COOL2", 1.1) ** (1 / effort), K("SETTLE2", 15), jnp.where(run < 2, 0, draws))
        state, tally = annealing.run(rules, False, data, seed, run, state, plan)
        value = annealing.score(data, state)
        return (arrays.select(value > top, state, best), jnp.maximum(value, top)), (tally, value)

    start = (null, jnp.array(-jnp.inf, wavelet.dtype))
    (best, top), (tallies, values) = lax.scan(attempt, start, jnp.arange(4, dtype=jnp.int32))
    chains = jax.tree.map(lambda total: total[2:] / draws, tallies)
    mean = jax.tree.map(lambda total: jnp.mean(total, 0), chains)
    spikeless |= ~(top > annealing.score(data, null) + annealing.EVIDENCE)
    apart = jnp.sum((chains.signal[0] - chains.signal[1]) ** 2) > 0.1 * jnp.sum(mean.signal_square)
    capped = best.contrast >= annealing.most_contrast(wavelet.dtype)
    status = arrays.first_status(
        (spikeless, Status.NO_SPIKES),
        (capped & (wavelet.dtype == jnp.float32), Status.PRECISION_LIMITED),
        (apart, Status.DISAGREEMENT),
    )
    quiet = annealing.tally(rules, null._replace(rate=0 * null.rate, spike_var=0 * null.rate))
    return Averaged(arrays.select(spikeless, quiet, mean), status)
