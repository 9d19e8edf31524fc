import jax
import numpy as np
import pytest
from scipy import stats

import jbg
from jbg import metrics
from tests import oracles

WAVELET = np.array([1.0, -2.0, 0.5])
KEYS = jax.random.split(jax.random.key(0), 2000)


def test_model_1_has_its_moments_from_the_first_sample_on():
    drawn = jax.device_get(jbg.simulate(KEYS, jbg.Params(WAVELET, 0.2, 4.0, 0.01, 0.25), 6))
    oracles.assert_mean_is(drawn.spikes, 0.2)
    oracles.assert_mean_is(drawn.trace**2, (0.2 * 4 + 0.8 * 0.01) * 5.25 + 0.25)
    noise = drawn.trace - drawn.signal @ oracles.design(WAVELET, 6).T
    assert stats.kstest(noise.ravel() / 0.5, "norm").pvalue > 1e-3


def test_model_2_is_student_t():
    drawn = jbg.simulate(KEYS, jbg.StudentParams(WAVELET, 1.5, 0.6, 0.0), 6)
    assert stats.kstest(np.ravel(drawn.signal), stats.t(3, scale=0.4**0.5).cdf).pvalue > 1e-3


def test_replicate_i_draws_from_the_key_folded_with_i():
    key, params = jax.random.key(3), jbg.Params(WAVELET, 0.3, 1.0, 0.0, 0.1)
    batch = jbg.simulate(key, params._replace(rate=np.full((2, 3), 0.3)), 10)
    np.testing.assert_allclose(batch.trace[1, 1], jbg.simulate(jax.random.fold_in(key, 4), params, 10).trace, atol=1e-6)
    assert (np.asarray(batch.signal)[~np.asarray(batch.spikes)] == 0).all()


def test_ricker_peaks_at_its_frequency():
    wavelet = jbg.ricker(0.1)
    assert (len(wavelet), wavelet[15]) == (31, 1)
    assert np.abs(np.fft.rfft(wavelet, 1000)).argmax() == 100


def test_scores_follow_the_paper():
    signal, estimate = np.array([0, 2, 0, 0, -1, 0.0]), np.array([0, -4, 0, -2, 0, 0.0])
    found = metrics.scores(signal, signal != 0, WAVELET, estimate, estimate != 0, -0.4 * WAVELET)
    # k = −8 / 20, which leaves errors of 0.4, 0.8 and 1.
    np.testing.assert_allclose(found, (1.8 / 6, 0, 1, 1, 2), atol=1e-6)
    assert found.detection_rate == 0.5


def test_scores_can_remove_a_shift():
    signal, wavelet = np.array([0, 2, 0, 0, -1, 0.0]), np.array([0, 1, -2.0])
    args = (signal, signal != 0, wavelet, np.roll(signal, 1), np.roll(signal, 1) != 0, np.roll(wavelet, -1))
    assert metrics.scores(*args).hits == 0
    np.testing.assert_allclose(metrics.scores(*args, remove_shift=True), (0, 0, 2, 0, 2), atol=1e-6)
    with pytest.raises(ValueError, match="wavelet_estimate"):
        metrics.scores(*args[:-1], np.ones(4))


@pytest.mark.parametrize(
    "params", [jbg.Params(WAVELET, 0.3, 1.0, 0.01, 0.1), jbg.StudentParams(WAVELET, 1.5, 0.6, 0.1)]
)
def test_a_key_gives_the_same_data_in_both_precisions(params):
    narrow = np.asarray(jbg.simulate(KEYS, params, 6).trace)
    with jax.enable_x64():
        wide = np.asarray(jbg.simulate(KEYS, params, 6).trace)
    assert (narrow.dtype, wide.dtype) == (np.float32, np.float64)
    np.testing.assert_allclose(narrow, wide, rtol=1e-4, atol=1e-4)
