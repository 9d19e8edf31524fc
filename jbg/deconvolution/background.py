"""Split what the events leave into noise and background: dense small amplitudes that pass through the wavelet.

The chain only whitens their sum. Here its spectrum is fitted as the wavelet's plus that of first-order noise, by
Whittle's likelihood, and the amplitudes follow by Wiener's filter.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbg._numerics import arrays
from jbg.deconvolution import starts, tails
from jbg.deconvolution.model import MOST_ORDER, Problem, Rules
from jbg.deconvolution.noise import whiten
from jbg.deconvolution.tally import Tally

_STRENGTHS = np.array([0, *2.0 ** np.arange(-6, 12.5, 0.5)])  # the background's power over the noise's
_POLES = np.array([0, -0.5, 0.3, 0.5, 0.7, 0.8, 0.9, 0.96])  # of the noise
_PARAMETER_COST = 3.0  # what a strength, or a pole, must add to the log likelihood
_LAGS_A_TAP, _FEWEST_LAGS, _MOST_LAGS = 2, 24, 512
_TAIL_LAGS = 2  # A decay is followed for this many times the lags.
_SPECTRAL_FLOOR = 3e-3  # of the mean power. No wavelet's spectrum is known to less.
LEAST_WEIGHT = 0.01  # of a sample that counts
_LEAST_SHARE = 0.35  # of the colour, which a background must explain. A real wavelet's spectrum is only roughly known.
_MOST_EXCESS = 2.0  # Where the data have more times the fitted power, as in a notch of the wavelet, the rest is noise.
_STRONG_SHARE = 0.25  # of the energy, which the events must leave for a background to reshape the wavelet
_LEAST_LIKENESS = 0.7  # Below this correlation with the events' wavelet, it is noise of another band.
_SOLVER_STEPS = 12


class Split(NamedTuple):
    """`signal` has an entry a site, and `echoes` and `level` one a sample. The rest are as in `Params` and `Fit`.

    A background that is never negative has a mean, which only the baseline can show: `level` is to be added to that.
    """

    signal: Array
    signal_var: Array
    echoes: Array
    level: Array
    background_var: Array
    noise_var: Array
    noise_ar: Array


class _Spectrum(NamedTuple):
    """The power of the background and of the noise, the noise's pole, and the spectrum that they were fitted to."""

    background: Array
    noise: Array
    pole: Array
    observed: Array


class _Solver(NamedTuple):
    """The state of preconditioned conjugate gradients."""

    solution: Array
    residual: Array
    direction: Array
    energy: Array


def split(rules: Rules, problem: Problem, mean: Tally, wavelet: Array, decay: Array, unfounded: Array) -> Split:
    """`mean` is the posterior's, and the wavelet has unit energy. An `unfounded` one was estimated from no events."""
    seen = problem.seen.ravel()
    left = seen * (mean.repaired - mean.baseline - mean.echoes)
    # Such a wavelet may have fitted the noise's own spectrum, with every tap.
    least_gain = _PARAMETER_COST + unfounded * (decay == 0) * len(wavelet)
    values = left * jnp.sqrt(mean.weights)
    spectrum = _fitted_spectrum(problem, values, jnp.sum(mean.weights > LEAST_WEIGHT), wavelet, decay, least_gain)
    zero = jnp.zeros((), left.dtype)
    none = Split(
        signal=jnp.zeros_like(mean.signal),
        signal_var=zero,
        echoes=jnp.zeros_like(left),
        level=jnp.zeros_like(left),
        background_var=zero,
        noise_var=mean.noise_var,
        noise_ar=0 - mean.whitener[1:],
    )
    found = arrays.when(spectrum.background > 0, lambda _: _wiener(rules, spectrum, wavelet, decay, left, seen), none)
    return found._replace(noise_var=jnp.where(problem.known_var > 0, problem.known_var, found.noise_var))


def spectral_wavelet(
    problem: Problem, wavelet: Array, whitener: Array, left: Array, energy: Array, eventless: Array
) -> Array:
    """An estimated wavelet, or the one like it that a strong background calls for.

    A background shows the wavelet's amplitude spectrum far better than a few events do, but nothing of its phase.
    So the events keep one say: a constant phase. `left` is what they leave of rows that have this `energy`.
    The two are compared through the whitener, which is how the events see them.
    """
    power = arrays.matmul(left, left)

    def whitened(taps: Array) -> Array:
        taps = whiten(arrays.pad(taps, 0, MOST_ORDER), whitener)
        return taps / jnp.linalg.norm(taps)

    def reconsider(wavelet: Array) -> Array:
        even = starts.zero_phase(problem.trace.ravel(), len(wavelet))
        phases = jnp.array([0, np.pi / 2], left.dtype)
        turns = lax.map(lambda phase: starts.turned(even, jnp.zeros_like(phase), phase), phases)
        cosines, sines = lax.map(lambda turn: arrays.back_project(whitened(wavelet), whitened(turn)), turns)
        likeness = jnp.hypot(cosines, sines)
        best = jnp.argmax(likeness)
        phase = jnp.where(eventless, 0, jnp.arctan2(sines[best], cosines[best]))
        turned = jnp.cos(phase) * turns[0] + jnp.sin(phase) * turns[1]

        spectrum = _fitted_spectrum(
            problem, left, problem.sample_count, turns[0], 0 * power, least_gain=_PARAMETER_COST
        )
        called_for = (spectrum.background * problem.sample_count > power / 2) & (likeness[best] > _LEAST_LIKENESS)
        return jnp.where(called_for | eventless, turned / jnp.linalg.norm(turned), wavelet)

    return arrays.when(eventless | (power > _STRONG_SHARE * energy), reconsider, wavelet)


def _fitted_spectrum(
    problem: Problem, values: Array, count: Array, wavelet: Array, decay: Array, least_gain: Array | float
) -> _Spectrum:
    """It has no background unless that explains much of the colour that first-order noise does not."""
    dtype = values.dtype
    count = count.astype(dtype)
    lags = int(np.clip(_LAGS_A_TAP * len(wavelet), _FEWEST_LAGS, _MOST_LAGS))
    transform = _smoothing_transform(lags)

    def spectrum_of(sequence: Array) -> Array:
        products = arrays.autocorrelation(sequence, lags)
        return arrays.matmul(jnp.asarray(transform, dtype), products / products[0])

    whole = tails.extended(wavelet, decay, _TAIL_LAGS * lags)
    observed = spectrum_of(values) + _SPECTRAL_FLOOR
    strengths = jnp.asarray(_STRENGTHS, dtype)[:, None, None]
    noises = jnp.asarray(_POLES[:, None] ** np.arange(lags) @ transform.T, dtype)
    models = (noises + strengths * spectrum_of(whole)) / (1 + strengths) + _SPECTRAL_FLOOR
    ratios = observed / models
    scales = jnp.mean(ratios, 2)
    shortfalls = count / 2 * (jnp.log(scales) - jnp.mean(jnp.log(ratios), 2))

    # First-order noise is what a background through a decay looks like, so it is no rival to one.
    white = (problem.known.order == 0) | (decay > 0)
    pole_costs = jnp.where(_POLES == 0, 0, jnp.where(white, jnp.inf, _PARAMETER_COST))
    shortfalls += pole_costs.astype(dtype)
    strength, pole = jnp.unravel_index(jnp.argmin(shortfalls), shortfalls.shape)
    gain = jnp.min(shortfalls[0]) - shortfalls[strength, pole]
    chance_shortfall = lags / 2
    present = (
        (gain > least_gain)
        & (gain > _LEAST_SHARE * (jnp.min(shortfalls[0]) - chance_shortfall))
        & (problem.known.order <= 0)
    )
    power = arrays.matmul(values, values) / count
    noise = scales[strength, pole] * power / (1 + strengths.ravel()[strength])
    return _Spectrum(
        background=jnp.where(present, noise * strengths.ravel()[strength] / arrays.matmul(whole, whole), 0),
        noise=noise,
        pole=jnp.asarray(_POLES, dtype)[pole],
        observed=power * (observed - _SPECTRAL_FLOOR),
    )


def _smoothing_transform(lags: int) -> np.ndarray:
    """From an autocorrelation to a spectrum that is never negative, by Bohman's lag window."""
    share = np.arange(lags) / lags
    window = (1 - share) * np.cos(np.pi * share) + np.sin(np.pi * share) / np.pi
    frequencies = np.pi * (np.arange(lags) + 0.5) / lags
    return np.cos(np.outer(frequencies, np.arange(lags))) * window * np.where(share > 0, 2, 1)


def _wiener(rules: Rules, spectrum: _Spectrum, wavelet: Array, decay: Array, left: Array, seen: Array) -> Split:
    """The background's posterior. But for the gaps and the ends, one division of spectra would give it."""
    dtype = left.dtype
    size = 1 << (len(left) + 2 * len(wavelet)).bit_length()
    noise_var = spectrum.noise * (1 - spectrum.pole**2)
    cosines = jnp.cos(jnp.linspace(0, jnp.pi, size // 2 + 1, dtype=dtype))
    noise = noise_var / (1 + spectrum.pole**2 - 2 * spectrum.pole * cosines)
    response = jnp.fft.rfft(tails.extended(wavelet, decay, size - len(wavelet)))
    passed = spectrum.background * jnp.abs(response) ** 2
    bands = len(spectrum.observed)
    observed = arrays.take(
        spectrum.observed, jnp.minimum(jnp.arange(len(passed)) // (size / 2 / bands), bands - 1).astype(jnp.int32)
    )
    total = jnp.maximum(noise + passed, observed / _MOST_EXCESS)

    def filtered(values: Array, gains: Array) -> Array:
        return seen * jnp.fft.irfft(jnp.fft.rfft(values, size) * gains, size)[: len(left)]

    def improve(_: Array, now: _Solver) -> _Solver:
        whitened = filtered(now.residual, 1 / total)
        energy = arrays.matmul(now.residual, whitened)
        direction = whitened + arrays.divide(energy, now.energy) * now.direction
        image = filtered(direction, total)
        step = arrays.divide(energy, arrays.matmul(direction, image))
        return _Solver(now.solution + step * direction, now.residual - step * image, direction, energy)

    zeros = jnp.zeros_like(left)
    solved = lax.fori_loop(0, _SOLVER_STEPS, improve, _Solver(zeros, left, zeros, jnp.zeros((), dtype)))
    # Sites are in a ring here, with those before the first sample at its end.
    dense = spectrum.background * jnp.fft.irfft(jnp.fft.rfft(solved.solution, size) * jnp.conj(response), size)
    signal = jnp.maximum(dense, 0) if rules.positive else dense
    echoes, level = jnp.fft.irfft(jnp.fft.rfft(jnp.stack([signal, dense - signal])) * response, size)[:, : len(left)]
    return Split(
        signal=jnp.roll(signal, len(wavelet) - 1)[: len(left) + len(wavelet) - 1],
        signal_var=spectrum.background * jnp.mean(1 - passed / total),
        echoes=echoes + level,
        level=level,
        background_var=spectrum.background,
        noise_var=noise_var,
        noise_ar=arrays.pad(spectrum.pole[None], 0, MOST_ORDER - 1),
    )
