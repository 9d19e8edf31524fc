import jax
import numpy as np
import pytest

import jbg
from jbg.inference import gibbs
from tests import oracles

SAMPLERS = ["collapsed", "joint"]
WAVELET = np.array([1.0, -0.6, 0.3])
TRACE = np.array([0.1, 1.2, -0.9, 0.5, 0.0, -0.4, 0.8, 0.2, -1.1, 0.6])
PARAMS = jbg.Params(WAVELET, 0.2, 1.0, 0.0, 0.1)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("background_var", [0.0, 0.03])
@pytest.mark.parametrize("weights", [None, np.array([1, 1, 0, 1, 2, 1, 1, 0.5, 1, 0])])
def test_posterior_equals_enumeration(sampler, background_var, weights):
    params = PARAMS._replace(background_var=background_var)
    _, _, probability, mean, variance = oracles.enumerate_supports(TRACE, params, weights)
    chains = gibbs.sample(jax.random.key(0), np.tile(TRACE, (64, 1)), params, 2000, sampler, weights=weights)
    oracles.assert_mean_is(chains.spike_probability, probability, slack=1e-5)
    oracles.assert_mean_is(chains.mean, mean, slack=1e-5)
    oracles.assert_mean_is(chains.variance + chains.mean**2, variance + mean**2, slack=1e-5)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_batch_vmap_and_loop_agree(quick_compiling, x64, sampler):
    key, traces = jax.random.key(1), TRACE + np.random.default_rng(0).normal(size=(35, 10))
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, np.arange(35))

    def run(key, trace):
        return gibbs.sample(key, trace, PARAMS, 20, sampler).mean

    looped = np.array([run(*pair) for pair in zip(keys, traces, strict=True)])
    for found in (run(key, traces), run(keys, traces), jax.vmap(run)(keys, traces)):
        np.testing.assert_allclose(found, looped, atol=1e-6)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_one_bad_replicate_leaves_the_others_alone(sampler):
    traces = np.tile(TRACE, (4, 1))
    clean = gibbs.sample(jax.random.key(0), traces, PARAMS._replace(rate=np.full(4, 0.2)), 20, sampler)
    traces[1, 3] = np.inf
    dirty = gibbs.sample(jax.random.key(0), traces, PARAMS._replace(rate=np.array([0.2, 0.2, 7, 0.2])), 20, sampler)
    assert list(dirty.status) == [0, jbg.Status.NOT_FINITE, jbg.Status.BAD_PARAMETERS, 0]
    np.testing.assert_array_equal(dirty.mean[::3], clean.mean[::3])


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("rate", [0.0, 1.0])
def test_a_certain_prior_is_kept(sampler, rate):
    found = gibbs.sample(jax.random.key(0), 30 * TRACE, PARAMS._replace(rate=rate), 20, sampler)
    np.testing.assert_array_equal(found.spike_probability, rate)


def test_float32_says_when_it_raised_the_noise():
    wavelet = oracles.ricker()
    trace, _ = oracles.spiky(np.random.default_rng(0), wavelet, 200, 0.05, 1e-4)
    found = gibbs.sample(jax.random.key(0), trace, jbg.Params(wavelet, 0.05, 1.0, 0.0, 1e-8), 100)
    assert found.status == jbg.Status.PRECISION_LIMITED
    assert np.isfinite(found.mean).all()


@pytest.mark.parametrize("option", [{"sampler": "M3"}, {"sweeps": 0}, {"burn_in": 400}, {"weights": np.ones(3)}])
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        gibbs.sample(jax.random.key(0), TRACE, PARAMS, **option)
