"""Which windows a sweep visits. Where the data show no sign of an event, a visit now and then is enough.

The chance of a visit does not depend on the events, so the posterior stays as it is.
"""

import jax.numpy as jnp
from jax import Array, lax

from jbg._backend import streams
from jbg._backend.listing import Listing, listing
from jbg._numerics import arrays
from jbg.deconvolution import proposals
from jbg.deconvolution.model import Rules, State
from jbg.deconvolution.proposals import CELLS, NOWHERE, Scanner

_SURE_ODDS = 0.05  # of an event in a window, from which it is visited in every sweep
_LEAST_CHANCE = 1 / 12
_STEP = -2  # of the seed's stream, and so far from the moves'


def due_windows(
    rules: Rules,
    state: State,
    scanner: Scanner,
    data: Array,
    precisions: Array,
    urgent: Array,
    first: Array,
    windows: Array,
    seed: Array,
) -> Listing:
    """Of so many windows from the `first` entry on, those to visit.

    `data` are the innovations that there would be with no events. A window with an `urgent` site is always due.
    """
    samples = len(scanner.echoes)
    active = CELLS * scanner.stride
    # One array, since newer XLA drops the mark from a loop that reads two large ones.
    rows = jnp.stack([precisions * data, precisions, arrays.pad(urgent.astype(data.dtype), 0, len(data) - len(urgent))])

    def weigh(window: Array, odds: Array) -> Array:
        pulls, weights, urgent = lax.dynamic_slice_in_dim(rows, first + window * active, samples, 1)
        match = arrays.matmul(pulls, scanner.echoes)
        match = jnp.maximum(match, 0) if rules.positive else match
        gain = proposals.lone_event(match, arrays.matmul(weights, scanner.squares), state.spike_var).gain
        factors = jnp.where(jnp.arange(CELLS + 1) == NOWHERE, 0, jnp.exp(gain))
        inside = (jnp.arange(samples, dtype=jnp.int32) < active).astype(data.dtype)
        total = state.tuning.rate * scanner.stride * jnp.sum(factors) + arrays.matmul(inside, urgent)
        return arrays.put(odds, window, total)

    most = len(urgent) // CELLS + 1
    odds = lax.fori_loop(jnp.int32(0), windows, weigh, jnp.zeros(most, data.dtype))
    uniform = streams.uniforms(seed, jnp.int32(_STEP), most)[0]
    passed_over = (uniform > _LEAST_CHANCE) & (odds < uniform * _SURE_ODDS)
    return listing(~passed_over & (jnp.arange(most, dtype=jnp.int32) < windows))
