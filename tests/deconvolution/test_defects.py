"""What is read off a raw trace, on recordings whose faults are known."""

import jax
import numpy as np
import pytest
from scipy.signal import lfilter

from jbg.deconvolution import defects

pytestmark = pytest.mark.inner

RNG = np.random.default_rng(0)
NOISE = 0.02 * RNG.normal(size=400)
AGE = np.arange(400) % 100 - 50.3
ECHOES = np.cos(AGE / 2) * np.exp(-((AGE / 10) ** 2))


def test_padding_is_found_however_short_the_data_but_silence_is_not_padding():
    mutes = jax.jit(defects.mutes, static_argnums=1)
    for length in (20, 60, 390):
        padded = np.arange(400) >= length
        np.testing.assert_array_equal(mutes(np.where(padded, 0, 5 + ECHOES + NOISE), 60), padded)
    assert not mutes(np.where(np.abs(np.arange(400) - 150) < 25, ECHOES, 0), 60).any()


def test_suspects_are_brief_or_constant_and_echoes_are_none():
    suspects = jax.jit(defects.suspects)
    trace, places = ECHOES + NOISE, [3, 120, 121, 251, *range(300, 320)]
    trace[places] = [30, 8, 12, -1e20, *[-999] * 20]
    assert set(places[:4]) <= set(np.flatnonzero(suspects(trace))) <= set(places)
    trace[251] = 0
    assert set(np.flatnonzero(suspects(trace))) == set(places) - {251}
    for clean in (ECHOES + NOISE, NOISE, ECHOES * (np.abs(AGE) < 9) + 1e-15 * NOISE):
        assert not suspects(clean).any()


def test_rails_are_found_with_noise_after_them_but_peaks_and_baselines_are_not_rails():
    rails = jax.jit(defects.rails)
    loud = 4 * ECHOES + NOISE
    for after in (0, 0.2):
        found = rails(np.clip(loud, -1, 1) + after * NOISE[::-1])
        np.testing.assert_array_equal(found[np.abs(loud) > 1], np.sign(loud[np.abs(loud) > 1]))
        assert not found[np.abs(loud) < 0.9].any()
    glow = lfilter([1], [1, -0.94], np.arange(400) % 80 == 30)
    for unclipped in (ECHOES + NOISE, NOISE, glow + NOISE / 4, np.sin(np.arange(400) / 9) + NOISE):
        assert not rails(unclipped).any()


def test_a_few_peaks_of_one_height_are_not_a_rail():
    rng = np.random.default_rng(1)
    spikes = rng.normal(size=(2000, 200)) * (rng.random((2000, 200)) < 0.03)
    traces = np.array([lfilter(2 * rng.normal(size=10), 1, row) for row in spikes]) + 0.1 * rng.normal(size=(2000, 200))
    assert np.sum(jax.jit(jax.vmap(defects.rails))(traces).any(1)) <= 3


def test_the_rounding_step_is_the_converter_s_even_if_a_file_rounds_again():
    step = jax.jit(defects.rounding_step)
    np.testing.assert_allclose(step(np.round(0.0488 * np.round((ECHOES + NOISE) / 0.0488), 3)), 0.0488, rtol=0.03)
    assert step(ECHOES + NOISE) < 1e-3
