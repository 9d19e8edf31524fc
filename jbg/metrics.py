"""The scores of Yildirim, Cemgil and Ertüzün, section 4."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jbg._backend import batching
from jbg._backend.entry import public
from jbg._numerics import arrays, checks

_NAMES = ("signal", "spikes", "wavelet", "signal_estimate", "detected", "wavelet_estimate")


class Scores(NamedTuple):
    """Errors after the paper's scale correction, and counts of spikes."""

    mse_signal: Array
    mse_wavelet: Array
    hits: Array
    false_alarms: Array
    spikes: Array

    @property
    @public
    def detection_rate(self) -> Array:
        """The share of true spikes found, over the whole batch."""
        return arrays.divide(jnp.sum(self.hits), jnp.sum(self.spikes))


@public
def scores(
    signal: Any,
    spikes: Any,
    wavelet: Any,
    signal_estimate: Any,
    detected: Any,
    wavelet_estimate: Any,
    remove_shift: bool = False,
) -> Scores:
    """Compare k·x̂ with x and ĝ/k with g, where k = Σxx̂ / Σx̂². A detection counts only on its own site.

    Args:
        signal, spikes: The truth, (..., sites).
        wavelet: The truth, (..., L).
        signal_estimate, detected, wavelet_estimate: Shaped like those.
        remove_shift: Take out the whole number of samples that fits the signal best. A blind estimate may be shifted in
            time, which the paper leaves in.

    Returns:
        Each (...).
    """
    given = (signal, spikes, wavelet, signal_estimate, detected, wavelet_estimate)
    like = checks.floats("signal", signal, 1)
    values = [checks.floats(name, value, 1, like) for name, value in zip(_NAMES, given, strict=True)]
    for name, value in zip(_NAMES, values, strict=True):
        each, truth = ("tap", values[2]) if name.startswith("wavelet") else ("site", like)
        checks.length(name, value, truth.shape[-1], each)
    return _scores(remove_shift, *values)


@partial(jax.jit, static_argnums=0)
def _scores(remove_shift: bool, *values: Array) -> Scores:
    width = batching.chunk_width(4 * values[0].shape[-1] * values[2].shape[-1], 256)
    named = {name: (value, 1) for name, value in zip(_NAMES, values, strict=True)}
    return batching.broadcast_call(batching.rows(partial(_score, remove_shift), width), None, **named)


def _score(
    remove_shift: bool, x: Array, spikes: Array, g: Array, x_hat: Array, detected: Array, g_hat: Array
) -> Scores:
    if remove_shift:
        reach = len(g) - 1
        padded = arrays.pad(x_hat, reach, reach)
        lag = reach - jnp.argmax(jnp.abs(arrays.matmul(arrays.sliding(padded, len(x)), x)))
        x_hat, detected, g_hat = (arrays.shift(x_hat, lag), arrays.shift(detected, lag), arrays.shift(g_hat, -lag))
    k = arrays.divide(jnp.sum(x * x_hat), jnp.sum(x_hat * x_hat))
    true, found = spikes != 0, detected != 0
    errors = jnp.mean((x - k * x_hat) ** 2), jnp.mean((g - arrays.divide(g_hat, k)) ** 2)
    return Scores(*errors, jnp.sum(found & true), jnp.sum(found & ~true), jnp.sum(true))
