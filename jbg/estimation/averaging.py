"""The posterior of one trace whose wavelet is known: choose the noise model, then average two chains."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg import _outcomes
from jbg._backend import streams
from jbg._numerics import arrays
from jbg.estimation import annealing, full_model
from jbg.estimation.annealing import Plan
from jbg.estimation.full_model import State
from jbg.estimation.tally import Tally
from jbg.inference.problem import Observed
from jbg.inference.window import ARRIVAL_SPREAD, Rules
from jbg.status import Status

_COOLING, _SETTLING = 1.1, 15
_DRAWS = 120  # for each chain


class Averaged(NamedTuple):
    mean: Tally
    status: Array


def average(rules: Rules, key: Array, observed: Observed, wavelet: Array, effort: Array, spikeless: Array) -> Averaged:
    """`spikeless` says that the search for the wavelet found no evidence of spikes."""
    data, seed = jax.tree.map(lambda values: values[None], observed), streams.seed_of(key)
    blank = full_model.blank(data, wavelet)
    draws = jnp.ceil(_DRAWS * effort).astype(jnp.int32)

    def attempt(carry: tuple[State, Array, Array], run: Array) -> tuple[tuple[State, Array, Array], tuple]:
        # In turn: noise alone, tame noise, unruly noise, then the better kind from its end and from scratch.
        best, top, best_is_unruly = carry
        unruly = jnp.where(run < 3, run != 1, best_is_unruly)
        cooling = _COOLING ** (1 / effort)
        plan = Plan(run == 0, unruly, cooling, _SETTLING, jnp.where(run < 3, 0, draws))
        state, tally = annealing.run(rules, False, data, seed, run, arrays.select(run == 3, best, blank), plan)
        value = full_model.score(data, state)
        return arrays.select((run > 0) & (value > top), (state, value, unruly), carry), (
            tally,
            value,
            full_model.needs_float64(state),
        )

    start = (blank, jnp.array(-jnp.inf, wavelet.dtype), jnp.array(False))
    (_, top, _), (tallies, values, capped) = lax.scan(attempt, start, jnp.arange(5, dtype=jnp.int32))
    chains = jax.tree.map(lambda total: total[3:] / draws, tallies)
    mean = jax.tree.map(lambda total: jnp.mean(total, 0), chains)
    # Noise held above its estimate lowers the score, which then says nothing against the spikes.
    spikeless |= ~(top > values[0] + full_model.EVIDENCE) & ~jnp.any(capped)
    # How an arrival is shared among adjacent sites is no disagreement.
    first, second = (arrays.moving_sum(signal, ARRIVAL_SPREAD) for signal in chains.signal)
    apart = jnp.sum((first - second) ** 2) > 0.1 * (2 * ARRIVAL_SPREAD + 1) * jnp.sum(mean.signal_square)
    status = _outcomes.first_status(
        (jnp.any(capped), Status.PRECISION_LIMITED), (spikeless, Status.NO_SPIKES), (apart, Status.DISAGREEMENT)
    )
    quiet = jax.tree.map(lambda total: total[0], tallies)._replace(
        rate=jnp.zeros_like(top), spike_var=jnp.zeros_like(top)
    )
    return Averaged(arrays.select(spikeless, quiet, mean), status)
