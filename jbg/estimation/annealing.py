"""Stochastic EM on the full model: baseline + wavelet * signal + autoregressive noise.

A run starts as if the noise were strong, so that only the plainest spikes enter, and cools from there.
The data are rows that share a wavelet: one trace, or pieces of several. Rows are laid end to end, so
each must end in enough missing samples to keep the next one out of reach.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg._backend.compiling import single_kernel
from jbg._numerics import arrays
from jbg.estimation import full_model
from jbg.estimation.full_model import State
from jbg.estimation.tally import Tally, tally
from jbg.inference import sliding
from jbg.inference.problem import Observed
from jbg.inference.window import Prior, Rules

_GREEDY_ITERATIONS = 2
_MOST_COOLING = 5000


class Plan(NamedTuple):
    """A run raises the contrast by the factor `cooling` an iteration until the noise is at its estimate,
    takes `settling` iterations there, tallies `draws` more, and ends with a greedy climb.

    An `empty` run only fits the baseline and the noise. An `unruly` one allows coloured noise from the
    start, and bursts in it; otherwise the noise is white until half way through settling.
    """

    empty: Array
    unruly: Array
    cooling: Array
    settling: Any
    draws: Any


def run(
    rules: Rules, learn: bool, data: Observed, seed: Array, number: Array, state: State, plan: Plan
) -> tuple[State, Tally | None]:
    """Carry out a plan, either learning the wavelet or tallying draws. Runs draw independently by `number`."""
    sampled = plan.settling + plan.draws
    # A burst in the noise stands in for a thicket of spikes, which a minimum distance forbids anyway.
    bursts = plan.unruly & ~plan.empty & (rules.min_distance is None)

    def redrawn(state: State, step: Array, settled: Array) -> State:
        clutter = jnp.ones_like(state.rate)
        if not learn:
            clutter = arrays.when(settled >= plan.settling, lambda _: full_model.clutter(state), clutter)
        state = single_kernel(partial(_redrawn, rules))(
            seed, number * (1 << 20) + step, state, plan.cooling, clutter, settled >= sampled
        )
        return full_model.with_better_wavelet(data, state) if learn else state

    def advance(carry: tuple) -> tuple:
        state, total, step, settled = carry
        moves = (step > 0) & ~plan.empty
        new = lax.cond(moves, redrawn, lambda state, *_: state, state, step, settled)
        coloured = plan.unruly | (settled >= plan.settling // 2)
        new = single_kernel(full_model.refitted)(data, new, coloured, bursts & (step > 2))
        if not learn:
            counts = jnp.where(plan.empty, settled == sampled, (settled >= plan.settling) & (settled < sampled))
            total = arrays.when(counts, lambda total: single_kernel(partial(_added, rules))(total, new), total)
        cooling = (new.contrast > jnp.minimum(0.99 * plan.cooling, 1.15) * state.contrast) & (step < _MOST_COOLING)
        return new, total, step + 1, settled + ((settled >= plan.settling) | ~cooling)

    total = None if learn else jax.tree.map(jnp.zeros_like, jax.eval_shape(partial(tally, rules), state))
    start = (state, total, jnp.int32(0), jnp.where(plan.empty, sampled - 6, 0).astype(jnp.int32))
    return lax.while_loop(lambda carry: carry[3] < sampled + _GREEDY_ITERATIONS, advance, start)[:2]


def _redrawn(
    rules: Rules, seed: Array, step: Array, state: State, cooling: Array, clutter: Array, greedy: Array
) -> State:
    strength = full_model.strength(state)
    ceiling = jnp.minimum(state.contrast * cooling, full_model.most_contrast(strength.dtype))
    contrast = jnp.minimum(strength / state.colour.variance, ceiling)
    ends = (len(state.wavelet) - 1, len(state.whitened) - 1)
    weights = arrays.pad(state.weights * state.colour.usable * (contrast / strength / clutter), *ends)
    prior = Prior(jnp.log(state.rate / (1 - state.rate)), state.spike_var, greedy)
    residual = arrays.pad(state.innovations, *ends)
    signal = sliding.sweep(rules, seed, step, state.signal, residual, weights, state.whitened, prior)
    return state._replace(signal=signal, contrast=contrast)


def _added(rules: Rules, total: Tally, state: State) -> Tally:
    return jax.tree.map(jnp.add, total, tally(rules, state))
