"""Spend no more of the wavelet's freedom than the data support, and say what the rest costs.

Real wavelets are shorter than the bound that users give, or band-limited, or both. Each reading is a Gaussian prior
on the taps, fitted to the estimate under Laplace's approximation. `lags` is the first row of the taps' precision.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_factor, cho_solve

from jbg._numerics import arrays, toeplitz

_TAP_WORTH = 4.0  # what a tap at either end must add to 2 ln p, on average, to stay
# Noise alone gives squared z-scores of 1. What passes for signal is what a neighbourhood has beyond these.
_FINAL_MARGIN = 1.5
_ANNEALING_MARGIN = 2.0
_FREQUENCY_REACH = 2  # neighbours either way
_RATIO_COST = 1.0  # in 2 ln p, for each frequency whose prior variance is fitted
_TAPS_A_REACH = 16  # A tap's neighbourhood grows with the wavelet's length, as its features do.
_LEAST_PRECISION = 1e-4  # of any frequency, as a share of the mean


def simplified(wavelet: Array, lags: Array) -> tuple[Array, Array, Array]:
    """The wavelet without the ends and frequencies that are only noise, its first tap, and its cost in ln p."""
    taps = len(wavelet)
    information = toeplitz.matrix(lags)
    kept = _worthwhile_taps(wavelet, information)
    count = jnp.sum(kept, dtype=wavelet.dtype)
    precision = _precision_by_frequency(lags)

    def distance(other: Array) -> Array:
        return arrays.matmul(other - wavelet, arrays.matmul(information, other - wavelet))

    masked = jnp.where(kept[:, None] & kept, information, jnp.eye(taps, dtype=wavelet.dtype))
    short = cho_solve(cho_factor(masked, lower=True), kept * arrays.matmul(information, wavelet))
    scores = arrays.matmul(jnp.asarray(_cosines(taps), wavelet.dtype), short) ** 2 * precision
    short_cost = count * jnp.mean(jnp.log1p(precision / count)) + jnp.sum(scores / (1 + precision / count))
    short_cost += distance(short)

    smooth, ratios = _band_limited(short, precision, _FINAL_MARGIN)
    smooth *= kept
    band_cost = 2 * jnp.log(1 + count)  # of the band's two edges
    by_frequency = jnp.log1p(ratios) + scores * _gain(ratios) / (1 + ratios) + _RATIO_COST * (ratios > 0)
    smooth_cost = count * jnp.mean(by_frequency) + distance(smooth) + band_cost

    chosen = jnp.where(smooth_cost < short_cost, smooth, short)
    return jnp.where(jnp.any(chosen != 0), chosen, wavelet), jnp.argmax(kept), jnp.minimum(short_cost, smooth_cost) / 2


def shrunk(wavelet: Array, lags: Array) -> Array:
    """The wavelet under Wiener's filter, by frequency and then by tap.

    It is quick enough for every step. Noise left in the taps would swamp the slopes, and hold events where they are.
    """
    precision = _precision_by_frequency(lags)
    smooth, ratios = _band_limited(wavelet, precision, _ANNEALING_MARGIN)
    tap_var = jnp.mean(_gain(ratios) ** 2 / precision)
    reach = max(len(wavelet) // _TAPS_A_REACH, 1)
    kept = smooth * _gain(_signal_to_noise(arrays.divide(smooth**2, tap_var), reach, _ANNEALING_MARGIN))
    return jnp.where(jnp.any(kept != 0), kept, wavelet)


def _worthwhile_taps(wavelet: Array, information: Array) -> Array:
    factor = jnp.linalg.cholesky(information)

    def idle_end(wavelet: Array) -> Array:
        # Each tap's worth given those before it, summed from the last tap back.
        worth = arrays.matmul(wavelet, factor)[::-1] ** 2
        return jnp.argmax(arrays.pad(jnp.cumsum(_TAP_WORTH - worth), 1, -1))

    first = idle_end(wavelet[::-1])
    last = len(wavelet) - idle_end(wavelet)
    index = jnp.arange(len(wavelet))
    return ((index >= first) & (index < last)) | (first >= last)


def _band_limited(wavelet: Array, precision: Array, margin: float) -> tuple[Array, Array]:
    """The wavelet under Wiener's filter, and each frequency's signal-to-noise ratio."""
    basis = jnp.asarray(_cosines(len(wavelet)), wavelet.dtype)
    spectrum = arrays.matmul(basis, wavelet)
    ratios = _signal_to_noise(spectrum**2 * precision, _FREQUENCY_REACH, margin)
    return arrays.matmul(spectrum * _gain(ratios), basis), ratios


def _signal_to_noise(squared_scores: Array, reach: int, margin: float) -> Array:
    nearby = arrays.moving_sum(squared_scores, reach) / arrays.moving_sum(jnp.ones_like(squared_scores), reach)
    return jnp.maximum(nearby - margin, 0)


def _gain(signal_to_noise: Array) -> Array:
    return signal_to_noise / (1 + signal_to_noise)


def _precision_by_frequency(lags: Array) -> Array:
    """The diagonal of the precision in the basis of cosines: each cosine's autocorrelation, against the lags."""
    size = len(lags)
    spectra = np.abs(np.fft.rfft(_cosines(size), 2 * size)) ** 2
    both_ways = np.fft.irfft(spectra)[:, :size] * np.where(np.arange(size), 2, 1)
    return jnp.maximum(arrays.matmul(jnp.asarray(both_ways, lags.dtype), lags), _LEAST_PRECISION * lags[0])


def _cosines(size: int) -> np.ndarray:
    """The orthonormal DCT-II, a frequency a row."""
    basis = np.cos(np.pi / size * np.arange(size)[:, None] * (np.arange(size) + 0.5))
    return basis / np.linalg.norm(basis, axis=1, keepdims=True)
