"""Spend no more of the wavelet's freedom than the data support, and say what the rest costs.

Real wavelets are shorter than the bound that users give, or band-limited, or both. Each reading is a
Gaussian prior on the taps, fitted to the estimate under Laplace's approximation.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_factor, cho_solve

from jbg._numerics import arrays

_TAP_WORTH = 4.0  # what a tap at either end must add to 2 ln p, on average, to stay


def simplified(wavelet: Array, information: Array) -> tuple[Array, Array]:
    """The wavelet without the ends and frequencies that are only noise, moved to start at tap 0; and what
    its freedom takes from ln p. `information` is the Toeplitz precision of the taps."""
    taps = len(wavelet)
    index, factor = jnp.arange(taps), jnp.linalg.cholesky(information)

    def idle_end(wavelet: Array) -> Array:
        # Each tap's worth given those before it, summed from the last tap back.
        worth = arrays.matmul(wavelet, factor)[::-1] ** 2
        return jnp.argmax(arrays.pad(jnp.cumsum(_TAP_WORTH - worth), 1, -1))

    first, last = idle_end(wavelet[::-1]), taps - idle_end(wavelet)
    kept = ((index >= first) & (index < last)) | (first >= last)
    masked = jnp.where(kept[:, None] & kept, information, jnp.eye(taps, dtype=wavelet.dtype))
    short = cho_solve(cho_factor(masked, lower=True), kept * arrays.matmul(information, wavelet))
    count = jnp.sum(kept, dtype=wavelet.dtype)

    basis = jnp.asarray(_cosines(taps), wavelet.dtype)
    precision = jnp.sum(arrays.matmul(basis, information) * basis, 1)
    short_cost = count * jnp.mean(jnp.log1p(precision / count)) + _distance(short, wavelet, information)

    # Wiener's shrinkage, with each frequency's power taken from its neighbourhood.
    spectrum = arrays.matmul(basis, short)
    nearby = arrays.moving_sum(spectrum**2 * precision, 2) / arrays.moving_sum(jnp.ones_like(spectrum), 2)
    evident = jnp.maximum(nearby - 1.5, 0)
    smooth = kept * arrays.matmul(spectrum * evident / (1 + evident), basis)
    smooth_cost = (
        count * jnp.mean(jnp.log1p(evident)) + _distance(smooth, wavelet, information) + 2 * jnp.log(1 + count)
    )

    chosen = jnp.where(smooth_cost < short_cost, smooth, short)
    chosen = jnp.where(jnp.any(chosen != 0), arrays.shift(chosen, -jnp.argmax(kept)), wavelet)
    return chosen / jnp.linalg.norm(chosen), jnp.minimum(short_cost, smooth_cost) / 2


def shrunk(wavelet: Array, lags: Array) -> Array:
    """The wavelet under Wiener's filter, by frequency and then by tap. `lags` is the first row of the information.

    It is quick enough for every step. Noise left in the taps would swamp the slopes, and hold events where they are.
    """
    taps = len(wavelet)
    basis = jnp.asarray(_cosines(taps), wavelet.dtype)
    precision = jnp.maximum(arrays.matmul(jnp.asarray(_spectrum_of_lags(taps), wavelet.dtype), lags), lags[0] * 1e-4)
    spectrum = arrays.matmul(basis, wavelet)
    gains = _wiener_gains(spectrum**2 * precision)
    smooth = arrays.matmul(spectrum * gains, basis)
    tap_var = jnp.mean(gains**2 / precision)
    kept = smooth * _wiener_gains(arrays.divide(smooth**2, tap_var), reach=max(taps // 16, 1))
    return jnp.where(jnp.any(kept != 0), kept, wavelet)


def _wiener_gains(scores: Array, reach: int = 2) -> Array:
    """The share of each entry that is not noise, judged by the squared z-scores of its neighbourhood."""
    nearby = arrays.moving_sum(scores, reach) / arrays.moving_sum(jnp.ones_like(scores), reach)
    evident = jnp.maximum(nearby - 2, 0)
    return evident / (1 + evident)


def _spectrum_of_lags(size: int) -> np.ndarray:
    """Takes the first row of a Toeplitz matrix to nearly its diagonal in the basis of cosines."""
    lags = np.arange(size)
    return np.cos(np.pi / size * lags[:, None] * lags) * (1 - lags / size) * np.where(lags, 2, 1)


def _distance(left: Array, right: Array, information: Array) -> Array:
    return jnp.sum((left - right) * arrays.matmul(information, left - right))


def _cosines(size: int) -> np.ndarray:
    """The orthonormal DCT-II, a frequency a row."""
    basis = np.cos(np.pi / size * np.arange(size)[:, None] * (np.arange(size) + 0.5))
    return basis / np.linalg.norm(basis, axis=1, keepdims=True)
