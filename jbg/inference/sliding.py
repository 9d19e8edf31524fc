"""A sweep of window moves over a whole trace, for Model 1 with exact zeros between the spikes.

Windows that share no sample, and are too far apart for `min_distance` to link them, are independent. A
sweep takes them in a few phases of such windows: in turn on a CPU, and all at once on an accelerator.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg._backend import streams
from jbg._backend.compiling import single_kernel
from jbg._backend.devices import on_cpu
from jbg._numerics import arrays
from jbg.inference import window
from jbg.inference.window import ARRIVAL_SPREAD, SITES, SLOTS, Design, Draws, Prior, Rules, Window


def sweep(
    rules: Rules, seed: Array, step: Array, signal: Array, residual: Array, weights: Array, wavelet: Array, prior: Prior
) -> Array:
    """The signal after every site has been in one window.

    Site k touches entries k to k + L − 1 of `residual` and `weights`, where a weight is a precision.
    A site that touches no observed sample gets no spike.
    """
    taps, sites = len(wavelet), len(signal)
    phases = 1 + -(-max(taps - 1, min(rules.min_distance or 0, sites)) // SITES)
    stride = phases * SITES
    count = -(-(sites + SITES - 1) // stride)
    uniform, normal = streams.draws(seed, step, (2 * phases * count * SLOTS + 2,), jnp.float32)
    order, choice = uniform[:-2].reshape(2, phases, count, SLOTS)
    draws = Draws(order, choice, normal[: order.size].reshape(order.shape).astype(signal.dtype))
    first = (uniform[-1] * SITES).astype(jnp.int32)

    def extended(values: Array) -> Array:
        return arrays.pad(values, SITES, (count + 1) * stride - len(values))

    whole = Window(extended(signal), None, extended(weights * residual), extended(weights))
    run = single_kernel(partial(_phases, rules, stride, sites))
    return run(window.design_of(wavelet), prior, whole, draws, first + 1)[SITES : SITES + sites]


def _phases(
    rules: Rules, stride: int, sites: int, design: Design, prior: Prior, whole: Window, draws: Draws, first: Array
) -> Array:
    span, (phases, count, _) = len(design.by_sample), draws.order.shape

    def phase(state: Window, now: tuple[Array, Draws]) -> tuple[Window, None]:
        start, draws = now
        current = state._replace(blocked=_conflicts(state.signal != 0, rules.min_distance))

        def redraw(now: tuple[Array, Draws]) -> tuple[Array, Array]:
            lengths = Window(SITES, SITES, span, span)
            cut = partial(lax.dynamic_slice_in_dim, start_index=now[0], allow_negative_indices=False)
            part = jax.tree.map(lambda values, length: cut(values, slice_size=length), current, lengths)
            return lax.cond(
                (now[0] < SITES + sites) & (now[0] > 0),
                lambda: window.redraw(rules, design, prior, part, now[1]),
                lambda: (part.signal, part.residual),
            )

        def written(values: Array, parts: Array) -> Array:
            old = lax.dynamic_slice_in_dim(values, start, count * stride).reshape(count, stride)
            return lax.dynamic_update_slice_in_dim(
                values, lax.dynamic_update_slice(old, parts, (0, 0)).ravel(), start, 0
            )

        inputs = (start + stride * jnp.arange(count, dtype=jnp.int32), draws)
        signal, residual = lax.map(redraw, inputs) if on_cpu() else jax.vmap(redraw)(inputs)
        return state._replace(signal=written(state.signal, signal), residual=written(state.residual, residual)), None

    return lax.scan(phase, whole, (first + SITES * jnp.arange(phases, dtype=jnp.int32), draws))[0].signal


def _conflicts(spikes: Array, min_distance: int | None) -> Array:
    """For each site, how many spikes forbid another there."""
    own = spikes.astype(jnp.int32)
    if min_distance is None or min_distance <= ARRIVAL_SPREAD + 1:
        return own
    reach = min(min_distance - 1, len(spikes))
    return own + arrays.moving_sum(own, reach) - arrays.moving_sum(own, ARRIVAL_SPREAD)
