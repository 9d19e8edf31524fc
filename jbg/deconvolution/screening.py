"""Which windows a sweep visits. An empty one where the data show no sign of an event gets a visit now and then.

That visit makes up for those missed: it takes a first event to be more likely, by the inverse of its own chance. So
events are born as often as if no window were passed over. The chance does not depend on them, which keeps that exact.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jbg._backend import streams
from jbg._backend.listing import Listing, listing
from jbg._numerics import arrays
from jbg.deconvolution import planning, proposals
from jbg.deconvolution.model import Kind, Rules, State
from jbg.deconvolution.planning import Plan
from jbg.deconvolution.proposals import CELLS, NOWHERE

_SURE_ODDS = 0.05  # of an event in a window, from which it is visited in every sweep
_LEAST_CHANCE = 1 / 12
_STEP = -2  # of the seed's stream, and so far from the moves'


class Due(NamedTuple):
    """The windows to visit; and for every window, the chance of a visit if it is empty."""

    windows: Listing
    chances: Array


def due_windows(
    rules: Rules, state: State, plan: Plan, errors: Array, first: Array, windows: Array, seed: Array
) -> Due:
    """Screen so many windows from the plan's `first` entry on. `errors` are the state's innovations."""
    scanner = plan.scanner
    precisions = plan.medium.roots**2
    without_events = errors + arrays.convolve(state.echoes, state.noise.whitener)
    data = planning.overhung(without_events, len(state.wavelet), plan.width)
    present = arrays.pad(state.events.kind != Kind.NONE, plan.width, 0)
    # One array, since newer XLA drops the mark from a loop that reads two large ones.
    events = arrays.pad(present.astype(data.dtype), 0, len(data) - len(present))
    rows = jnp.stack([precisions * data, precisions, events])
    inside = (jnp.arange(plan.samples, dtype=jnp.int32) < plan.scanner.sites).astype(data.dtype)

    def weigh(window: Array, findings: Array) -> Array:
        pulls, weights, events = lax.dynamic_slice_in_dim(rows, first + window * plan.scanner.sites, plan.samples, 1)
        match = arrays.matmul(pulls, scanner.echoes)
        match = jnp.maximum(match, 0) if rules.positive else match
        gain = proposals.lone_event(match, arrays.matmul(weights, scanner.squares), state.spike_var).gain
        factors = jnp.where(jnp.arange(CELLS + 1) == NOWHERE, 0, jnp.exp(gain))
        odds = state.tuning.rate * scanner.stride * jnp.sum(factors)
        return arrays.put(findings, window, jnp.stack([odds, arrays.matmul(inside, events)]))

    most = len(present) // CELLS + 1
    odds, counts = lax.fori_loop(jnp.int32(0), windows, weigh, jnp.zeros((most, 2), data.dtype)).T
    chances = jnp.where(odds < _SURE_ODDS, jnp.maximum(odds / _SURE_ODDS, _LEAST_CHANCE), 1)
    visited = (counts > 0) | (streams.uniforms(seed, jnp.int32(_STEP), most)[0] < chances)
    return Due(listing(visited & (jnp.arange(most, dtype=jnp.int32) < windows)), chances)
