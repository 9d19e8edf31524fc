"""The full model's state, its M-steps and its score, for rows of data laid end to end."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_factor, cho_solve

from jbg._backend.compiling import single_kernel
from jbg._numerics import arrays
from jbg.estimation import noise, scaling
from jbg.estimation.noise import MOST_ORDER, Colour
from jbg.inference import gml
from jbg.inference.problem import Observed
from jbg.model import Params

EVIDENCE = 5.0  # how far the score must rise above that of noise alone
_LEAST_CONTRAST = 10.0  # fainter spikes cannot be told from noise, and would make the rate meaningless
_PRIOR_SITES = 30  # the rate's prior is worth one spike in this many sites


class State(NamedTuple):
    """`weights` are the samples' relative precisions, and `whitened` is the wavelet through the whitener.

    `contrast` is `strength` over the noise variance that the last sweep used: how plain a spike looked.
    `cost` is what the freedom of the baseline and the noise adds to −2 ln p.
    """

    signal: Array
    wavelet: Array
    whitened: Array
    weights: Array
    baseline: Array
    colour: Colour
    innovations: Array
    rate: Array
    spike_var: Array
    contrast: Array
    cost: Array


def most_contrast(dtype: jnp.dtype) -> float:
    """Past this, rounding decides which spikes are needed."""
    return 1e5 if dtype == jnp.float32 else 1e8


def needs_float64(state: State) -> Array:
    return (state.contrast >= most_contrast(state.contrast.dtype)) & (state.contrast.dtype == jnp.float32)


def blank(data: Observed, wavelet: Array) -> State:
    """No spikes and no baseline. It must be `refitted` before use."""
    flat, zero = jnp.zeros(data.trace.size, wavelet.dtype), jnp.zeros((), wavelet.dtype)
    colour = Colour(jnp.eye(MOST_ORDER + 1, dtype=flat.dtype)[0], jnp.int32(0), scaling.power(data), flat > 0)
    signal, whitened = arrays.pad(flat, 0, len(wavelet) - 1), arrays.pad(wavelet, 0, MOST_ORDER)
    return State(
        signal, wavelet, whitened, data.weights.ravel(), flat, colour, flat, zero, zero, zero + _LEAST_CONTRAST, zero
    )


def strength(state: State) -> Array:
    """The energy that a typical spike puts into the whitened trace."""
    return state.spike_var * jnp.sum(state.whitened**2)


def clutter(state: State) -> Array:
    """How much more noise passes the matched filter than white innovations would, within 1 and 1.5.

    Scatterers too faint to be spikes, like Model 1's background, do this, and would raise false alarms.
    """
    weights = state.weights * state.colour.usable
    matched = jnp.sum(arrays.back_project(weights * state.innovations, state.whitened) ** 2)
    ratio = matched / (state.colour.variance * jnp.sum(weights) * jnp.sum(state.whitened**2))
    return jnp.clip(ratio - 0.1, 1, 1.5)  # In a short trace a tenth can be chance.


def centred(data: Observed, state: State) -> Array:
    return jnp.where(state.weights > 0, data.trace.ravel() - state.baseline, 0)


def score(data: Observed, state: State) -> Array:
    """The generalized marginal likelihood ln p(y, q), less the price of the noise model's freedom."""
    whitened = noise.whiten(centred(data, state), state.colour.whitener)
    spikes = arrays.pad(state.signal != 0, MOST_ORDER, 0)
    params = Params(state.whitened, state.rate, state.spike_var, 0.0, _noise_var(state))
    # Sites that touch no sample are not part of the model.
    absent = (len(spikes) - _site_count(data, state)) * jnp.log1p(-state.rate)
    return gml.log_joint(whitened, spikes, params, state.weights * state.colour.usable) - absent - state.cost / 2


def refitted(data: Observed, state: State, coloured: Array, bursts: Array) -> State:
    """The baseline, the noise and the spikes' prior that suit the state's spikes and wavelet."""
    shape, taps, power = data.trace.shape, len(state.wavelet), scaling.power(data)
    residual = data.trace - arrays.convolve(state.signal, state.wavelet).reshape(shape)
    slow_power = state.colour.variance / jnp.sum(state.colour.whitener) ** 2
    baseline, drift_cost = noise.fit_baseline(residual, state.weights.reshape(shape), taps, slow_power)
    residual = jnp.where(data.weights > 0, residual - baseline, 0).ravel()
    floor = jnp.maximum(strength(state), power) / most_contrast(power.dtype) / 2
    unpredicted = 2 * math.pi * math.e * power
    colour = noise.fit_colour(residual, state.weights, coloured * jnp.int32(MOST_ORDER), power, floor)
    innovations, whitened = (
        noise.whiten(residual, colour.whitener),
        noise.whiten(arrays.pad(state.wavelet, 0, MOST_ORDER), colour.whitener),
    )

    usable = data.weights * colour.usable.reshape(shape)
    hot = jnp.maximum(colour.variance, state.spike_var * jnp.sum(whitened**2) / state.contrast)
    levels, level_cost = noise.fit_levels(innovations.reshape(shape), usable, taps, jnp.where(bursts, hot, jnp.inf))
    used = jnp.sum(usable)
    # Rescaled rather than measured again, so that it keeps the colour's floors.
    squares = usable * innovations.reshape(shape) ** 2
    ratio = arrays.divide(jnp.sum(squares * levels), jnp.sum(squares.ravel() * state.weights))
    variance = jnp.maximum(colour.variance * ratio, floor)
    cost = drift_cost + level_cost + noise.overhead(colour.order, used, jnp.sum(data.weights), unpredicted)

    count, least = (jnp.sum(state.signal != 0, dtype=power.dtype), _LEAST_CONTRAST * variance / jnp.sum(whitened**2))
    return state._replace(
        whitened=whitened,
        weights=(data.weights * levels).ravel(),
        baseline=baseline.ravel(),
        colour=colour._replace(variance=variance),
        innovations=innovations,
        rate=(count + 1) / (_site_count(data, state) + _PRIOR_SITES),
        spike_var=jnp.maximum((jnp.sum(state.signal**2) + least) / (count + 1), least),
        cost=cost,
    )


def with_better_wavelet(data: Observed, state: State) -> State:
    """One step toward the least-squares wavelet, in O(nL). It is exact along its direction, which comes
    from the Toeplitz matrix that the normal equations have but for the ends and the gaps."""
    matrix, gradient, signal = single_kernel(_normal_equations)(data, state)
    direction = cho_solve(cho_factor(matrix, lower=True), gradient)
    curvature = jnp.sum(state.weights * state.colour.usable * arrays.convolve(signal, direction) ** 2)
    wavelet = state.wavelet + arrays.divide(jnp.sum(gradient * direction), curvature) * direction
    norm = jnp.sqrt(jnp.sum(wavelet * wavelet))
    return state._replace(wavelet=wavelet / norm, signal=state.signal * norm)


def wavelet_information(data: Observed, state: State) -> Array:
    """The precision of the taps given the spikes, as a Toeplitz matrix."""
    return single_kernel(_normal_equations)(data, state)[0] / _noise_var(state)


def _noise_var(state: State) -> Array:
    return jnp.maximum(state.colour.variance, strength(state) / most_contrast(state.rate.dtype))


def _normal_equations(data: Observed, state: State) -> tuple[Array, Array, Array]:
    taps, weights, whitener = len(state.wavelet), state.weights * state.colour.usable, state.colour.whitener
    residual = centred(data, state) - arrays.convolve(state.signal, state.wavelet)
    signal = noise.whiten(state.signal, whitener)
    gradient = arrays.lagged_products(signal, weights * noise.whiten(residual, whitener))[::-1]
    # Each site counts as much as the sample under the wavelet's peak.
    peak = jnp.argmax(jnp.abs(state.wavelet))
    seen = lax.dynamic_slice_in_dim(arrays.pad(weights, taps - 1, taps - 1), peak, len(signal))
    counted = noise.whiten(state.signal * jnp.sqrt(seen), whitener)
    lags = arrays.lagged_products(arrays.pad(counted, 0, taps - 1), counted)
    lags += (jnp.arange(taps) == 0) * (1e-4 * lags[0] + 1e-12)
    return arrays.sliding(jnp.concatenate([lags[:0:-1], lags]), taps)[::-1], gradient, signal


def _site_count(data: Observed, state: State) -> Array:
    return jnp.sum(data.weights) + len(data.trace) * (len(state.wavelet) - 1)
