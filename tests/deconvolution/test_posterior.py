import arviz
import jax
import numpy as np
import pytest
from scipy.signal import lfilter

import jbg
from jbg import Status
from jbg.deconvolution import convergence
from tests import oracles

KEY = jax.random.key(0)


@pytest.mark.parametrize("apart", [0.0, 0.3])
def test_r_hat_is_arviz_s(x64, apart):
    rng = np.random.default_rng(0)
    draws = np.round(rng.standard_t(3, size=(4, 301)) + apart * np.arange(4)[:, None], 1)
    np.testing.assert_allclose(convergence.r_hat(draws), arviz.rhat(draws))
    np.testing.assert_allclose(convergence.pooled_r_hat(draws[..., None]), arviz.rhat(draws, method="split"))


def test_chains_are_aligned_cover_the_truth_and_go_into_arviz():
    rng = np.random.default_rng(1)
    wavelet = np.array([0.3, -0.5, -0.7, 0.2, 0.35])
    trace, signal = oracles.spiky(rng, wavelet, 300, 0.05, 0.03)
    draws = jbg.posterior(jax.random.key(0), 1e3 + 5 * trace, 6, origin=0)
    assert draws["signal"].shape == (4, 500, 300)
    names = ["wavelet", "offset", "rate", "spike_var", "noise_var"]
    worst = float(arviz.rhat(arviz.convert_to_dataset(draws), var_names=names).to_dataarray().max())
    assert worst - 1e-3 <= draws.r_hat <= 1.01
    assert draws.status == Status.OK
    norm = np.linalg.norm(wavelet)
    for name, truth in [("wavelet", -np.r_[wavelet, 0] / norm), ("offset", 1e3), ("noise_var", 0.15**2)]:
        np.testing.assert_array_less(np.abs(draws[name].mean((0, 1)) - truth), 4 * draws[name].std((0, 1)))
    assert np.corrcoef(draws["signal"].mean((0, 1))[:-5], -signal[4:-5])[0, 1] > 0.99


@pytest.mark.long
def test_it_has_the_noise_model_and_the_sign_and_says_when_chains_disagree():
    rng = np.random.default_rng(2)
    spikes = (rng.random((3, 400)) < 0.03) * rng.uniform(0.7, 1.5, (3, 400))
    traces = -lfilter([0.3, 0.8, 0.5, 0.1], 1, spikes) + lfilter([0.03], [1, -0.6], rng.normal(size=(3, 400)))
    traces[1], traces[2] = rng.normal(size=400), 1
    draws = jbg.posterior(KEY, traces, 6, positive=True, draws=100, warm_up=50)
    assert draws["signal"][0].min() >= 0 and (draws["wavelet"][0].sum(-1) < 0).all()
    colour = draws["noise_ar"][0].sum(-1)
    assert abs(colour.mean() - 0.6) < 4 * colour.std() < 0.4
    assert list(draws.status[1:]) == [Status.NO_SPIKES, Status.CONSTANT] and np.isnan(draws["rate"][2]).all()

    # Under a smooth wavelet each chain keeps a timing of its own, for longer than these few draws.
    smooth = [oracles.spiky(rng, oracles.ricker(6, 0.15), 400, 0.05, 0.05)[0] for _ in range(3)]
    draws = jbg.posterior(KEY, np.array(smooth), 6, positive=True, draws=100, warm_up=0)
    assert (draws.r_hat > 1.01).all() and (draws.status == Status.DISAGREEMENT).all()
