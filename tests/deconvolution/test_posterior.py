import arviz
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import stats

import jbg
from jbg.estimation import bayesian
from jbg.inference.problem import Observed
from tests import oracles


def test_the_sampler_passes_geweke_s_test():
    """Start from the prior, and alternate fresh data with a step: the prior must stay as it is."""
    priors, chains, n, taps = bayesian.Priors((2.0, 8.0), (3.0, 4.0), (3.0, 0.5), 0.5), 3000, 6, 3
    rng = np.random.default_rng(0)
    rate, spike_var, noise_var = (
        rng.beta(2, 8, chains),
        4 / rng.gamma(3, size=chains),
        0.5 / rng.gamma(3, size=chains),
    )
    signal = rng.normal(size=(chains, 8)) * np.sqrt(spike_var)[:, None] * (rng.random((chains, 8)) < rate[:, None])
    start = bayesian.Draw(
        signal, rng.normal(0, taps**-0.5, (chains, taps)), rng.normal(0, 0.5**0.5, chains), rate, spike_var, noise_var
    )

    def alternate(draw, key):
        data_key, step_key = jax.random.split(key)
        noise = jnp.sqrt(draw.noise_var) * jax.random.normal(data_key, (n,))
        trace = draw.offset + jnp.convolve(draw.signal, draw.wavelet, "valid") + noise
        return bayesian.step(step_key, draw, Observed(trace, jnp.ones(n)), priors), None

    keys = jax.random.split(jax.random.key(0), (chains, 40))
    end = jax.device_get(lax.map(lambda pair: lax.scan(alternate, *pair)[0], (jax.tree.map(jnp.array, start), keys)))
    for values, law in [
        (end.rate, stats.beta(2, 8)),
        (end.spike_var, stats.invgamma(3, scale=4)),
        (end.noise_var, stats.invgamma(3, scale=0.5)),
        (end.offset, stats.norm(0, 0.5**0.5)),
        (end.wavelet.ravel(), stats.norm(0, taps**-0.5)),
        ((end.signal / np.sqrt(end.spike_var)[:, None])[end.signal != 0], stats.norm),
    ]:
        assert stats.kstest(values, law.cdf).pvalue > 1e-3
    oracles.assert_mean_is(end.signal != 0, 0.2)


def test_chains_are_aligned_cover_the_truth_and_go_into_arviz():
    rng = np.random.default_rng(1)
    wavelet = np.array([0.3, -0.5, -0.7, 0.2, 0.35])
    trace, signal = oracles.spiky(rng, wavelet, 300, 0.05, 0.03)
    draws = jbg.posterior(jax.random.key(0), 1e3 + 5 * trace, 6, origin=0)
    assert draws["signal"].shape == (4, 500, 300)
    assert (
        float(arviz.rhat(arviz.from_dict(posterior=draws), var_names=["wavelet", "noise_var", "rate"]).to_array().max())
        < 1.05
    )
    norm = np.linalg.norm(wavelet)
    for name, truth in [("wavelet", -np.r_[wavelet, 0] / norm), ("offset", 1e3), ("noise_var", 0.15**2)]:
        np.testing.assert_array_less(np.abs(draws[name].mean((0, 1)) - truth), 4 * draws[name].std((0, 1)))
    assert np.corrcoef(draws["signal"].mean((0, 1))[:-5], -signal[4:-5])[0, 1] > 0.99
