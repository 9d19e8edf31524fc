"""Wavelets for the blind search to start from: fresh ones from the data, and variations on its best."""

import jax.numpy as jnp
from jax import Array, lax

from jbg._numerics import arrays
from jbg.estimation.student_t import energetic_window


def zero_phase(values: Array, taps: int) -> Array:
    """The centred wavelet with the data's amplitude spectrum, less the noise floor."""
    lags = arrays.autocorrelation(values, taps)
    taper = jnp.cos(jnp.pi / 2 * jnp.arange(taps, dtype=values.dtype) / taps) ** 2
    power = 2 * jnp.fft.rfft(lags * taper, 4 * taps).real - lags[0]
    wavelet = jnp.fft.irfft(jnp.sqrt(jnp.maximum(power - jnp.min(power), 0)), 4 * taps)
    return jnp.roll(wavelet, taps // 2)[:taps]


def turned(wavelet: Array, delay: Array, phase: Array) -> Array:
    """The wavelet at unit energy, delayed by any fraction of a sample and rotated by a constant phase."""
    taps = len(wavelet)
    frequency = jnp.pi * jnp.arange(2 * taps + 1, dtype=wavelet.dtype) / (2 * taps)
    moved = jnp.fft.irfft(jnp.fft.rfft(wavelet, 4 * taps) * jnp.exp(1j * (phase - frequency * delay)), 4 * taps)[:taps]
    moved = jnp.where(jnp.any(moved != 0), moved, jnp.arange(taps) == taps // 2)
    return moved / jnp.sqrt(jnp.sum(moved * moved))


def tapered(wavelet: Array, width: Array) -> Array:
    """The wavelet at unit energy, faded out beyond this share of its length about its largest tap."""
    distance = (jnp.arange(len(wavelet)) - jnp.argmax(jnp.abs(wavelet))) / (width * len(wavelet) / 2)
    faded = wavelet * jnp.where(width < 1, jnp.exp(-(distance**4)), 1).astype(wavelet.dtype)
    return faded / jnp.linalg.norm(faded)


def centred(wavelet: Array) -> Array:
    """The wavelet with as many zeros before it as after, which gives it room to grow at both ends."""
    return arrays.shift(wavelet, (jnp.argmax(wavelet[::-1] != 0) - jnp.argmax(wavelet != 0)) // 2)


def stacked(values: Array, signal: Array) -> Array:
    """The data around the spikes, added up by amplitude, over the stretch that holds the most energy."""
    taps = len(signal) - len(values) + 1
    margin = taps // 2
    wide = arrays.lagged_products(arrays.pad(values, taps - 1 + margin, taps - 1 + margin), signal)
    return lax.dynamic_slice_in_dim(wide, energetic_window(wide, taps), taps)


def strongest(signal: Array, count: Array) -> Array:
    """The signal with only its `count` largest spikes."""

    def take(_: Array, rest: Array) -> Array:
        return jnp.where(jnp.arange(len(rest)) == jnp.argmax(jnp.abs(rest)), 0, rest)

    return signal - lax.fori_loop(0, count, take, signal)


def smoothness(wavelet: Array) -> Array:
    """The correlation of a wavelet of unit energy with itself a sample later."""
    return arrays.matmul(wavelet[1:], wavelet[:-1])


def least_correlation(values: Array, lags: int) -> Array:
    """The least autocorrelation up to this lag."""
    products = arrays.autocorrelation(values, lags + 1)
    return jnp.min(products) / products[0]


def fall_of(values: Array, taps: int) -> Array:
    """The time constant of the data's autocorrelation, past the lag at which white noise adds to it."""
    reach = max(taps // 8, 1)
    early, late = jnp.sum(arrays.autocorrelation(values, 2 * reach + 1)[1:].reshape(2, reach), 1)
    return jnp.clip(-reach / jnp.log(jnp.clip(arrays.divide(late, early), 1e-3, 0.999)), 1, taps)


def likeness(left: Array, right: Array) -> Array:
    """The greatest correlation of two wavelets of unit energy, over sign and shift."""
    return jnp.max(jnp.abs(arrays.back_project(left, right)))
