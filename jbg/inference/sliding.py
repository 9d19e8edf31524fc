"""A sweep of window moves over a whole trace, for Model 1 with exact zeros between the spikes.

Windows that share no sample are independent. A sweep takes them in a few phases of such windows: in turn on a CPU,
and all at once on an accelerator.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg._backend import batching, streams
from jbg._backend.compiling import single_kernel
from jbg._numerics import arrays
from jbg.inference import window
from jbg.inference.window import SITES, SLOTS, Design, Draws, SpikePrior, Window


class Swept(NamedTuple):
    """The signal, and the residual times the weights."""

    signal: Array
    residual: Array


def sweep(
    seed: Array,
    step: Array | int,
    signal: Array,
    possible: Array,
    residual: Array,
    weights: Array,
    wavelet: Array,
    prior: SpikePrior,
) -> Swept:
    """Take every site through one window.

    Site k touches entries k to k + L − 1 of `residual` and `weights`, where a weight is a precision. Only sites
    that are `possible` get spikes.
    """
    taps = len(wavelet)
    sites = len(signal)
    phases = 1 + -(-(taps - 1) // SITES)
    stride = phases * SITES
    count = -(-(sites + SITES - 1) // stride)
    uniform, normal = streams.draws(seed, step, (2 * phases * count * SLOTS + 2,), jnp.float32)
    order, choice = uniform[:-2].reshape(2, phases, count, SLOTS)
    draws = Draws(order, choice, normal[: order.size].reshape(order.shape).astype(signal.dtype))
    first = (uniform[-1] * SITES).astype(jnp.int32)

    def extended(values: Array) -> Array:
        return arrays.pad(values, SITES, (count + 1) * stride - len(values))

    whole = Window(extended(signal), ~extended(possible), extended(weights * residual), extended(weights))
    end = single_kernel(partial(_phases, stride, sites))(window.design_of(wavelet), prior, whole, draws, first + 1)
    return Swept(end.signal[SITES:][:sites], end.residual[SITES:][: len(residual)])


def _phases(
    stride: int, sites: int, design: Design, prior: SpikePrior, whole: Window, draws: Draws, first: Array
) -> Swept:
    span = len(design.by_sample)
    (phases, count, _) = draws.order.shape

    def phase(now: Swept, inputs: tuple[Array, Draws]) -> tuple[Swept, None]:
        start, draws = inputs

        def redraw(start: Array, draws: Draws) -> Swept:
            signal = arrays.cut(now.signal, start, SITES)
            blocked = arrays.cut(whole.blocked, start, SITES).astype(jnp.int32) + (signal != 0)
            part = Window(
                signal, blocked, arrays.cut(now.residual, start, span), arrays.cut(whole.weights, start, span)
            )
            return lax.cond(
                start < SITES + sites,
                lambda: Swept(*window.redraw(design, prior, part, draws)),
                lambda: Swept(part.signal, part.residual),
            )

        def written(values: Array, parts: Array) -> Array:
            old = arrays.cut(values, start, count * stride).reshape(count, stride)
            return arrays.paste(values, start, _with_leading(old, parts).ravel())

        parts = batching.each(redraw, start + stride * jnp.arange(count, dtype=jnp.int32), draws)
        return jax.tree.map(written, now, parts), None

    starts = first + SITES * jnp.arange(phases, dtype=jnp.int32)
    return lax.scan(phase, Swept(whole.signal, whole.residual), (starts, draws))[0]


@single_kernel
def _with_leading(rows: Array, parts: Array) -> Array:
    """Rows that start with these parts. As its own kernel, or XLA would divide to find each entry's row."""
    return lax.dynamic_update_slice(rows, parts, (0, 0))
