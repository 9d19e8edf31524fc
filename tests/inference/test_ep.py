import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from scipy.special import logsumexp, softmax

import jbg
from jbg import Status
from jbg.inference import ep, gibbs
from tests import oracles

PRIOR = (0.15, 1.0, 1e-3, 0.04)


def small_problems(count):
    """Of 11 sites."""
    rng = np.random.default_rng(0)
    wavelets = rng.normal(size=(count, 3))
    return np.array([oracles.spiky(rng, wavelet, 9, 0.15, 0.2)[0] for wavelet in wavelets]), wavelets


def enumerated(trace, params):
    """The log evidence and the spike probabilities, by dense algebra on every support at once."""
    sites = len(trace) + len(params.wavelet) - 1
    supports = (np.arange(2**sites)[:, None] >> np.arange(sites) & 1) == 1
    h = oracles.design(params.wavelet, len(trace))
    variances = np.where(supports, params.spike_var, params.background_var)
    covariances = (h * variances[:, None]) @ h.T + params.noise_var * np.eye(len(trace))
    misfit = np.linalg.solve(covariances, trace) @ trace + np.linalg.slogdet(2 * np.pi * covariances)[1]
    logs = np.log(np.where(supports, params.rate, 1 - params.rate)).sum(1) - misfit / 2
    return logsumexp(logs), softmax(logs) @ supports


def test_it_is_close_to_enumeration_and_so_is_its_gradient():
    traces, wavelets = small_problems(40)

    def evidence(params):
        found = ep.posterior(traces, params)
        return found.log_evidence.sum(), found

    slopes, found = jax.grad(evidence, has_aux=True)(jbg.Params(wavelets, *(np.full(40, value) for value in PRIOR)))
    errors = []
    for row, (trace, wavelet) in enumerate(zip(traces, wavelets, strict=True)):

        def exact(logs, trace=trace, wavelet=wavelet):
            return enumerated(trace, jbg.Params(wavelet + logs[:3], *(PRIOR * np.exp(logs[3:]))))

        log_evidence, probability = exact(np.zeros(7))
        slope = np.array([exact(1e-6 * unit)[0] - log_evidence for unit in np.eye(7)]) / 1e-6
        ours = np.r_[slopes.wavelet[row], np.array(slopes[1:])[:, row] * PRIOR]
        gaps = found.log_evidence[row] - log_evidence, np.abs(found.spike_probability[row] - probability).max()
        errors.append([*np.abs(gaps), np.linalg.norm(ours - slope) / np.linalg.norm(slope)])
    np.testing.assert_array_less(np.median(errors, 0), [0.03, 0.03, 0.03])


@pytest.mark.parametrize(("rate", "spike_var", "background_var"), [(1, 2, 0), (0, 5, 2), (0.3, 2, 2)])
def test_a_gaussian_prior_gives_dense_algebra_with_weights_and_gaps(rate, spike_var, background_var):
    traces, wavelets = small_problems(40)
    weights = np.random.default_rng(0).choice([0, 0.5, 3], traces.shape)
    params = jbg.Params(wavelets, *(np.full(40, float(value)) for value in (rate, spike_var, background_var, 0.04)))
    found = ep.posterior(np.where(weights > 0, traces, np.nan), params, weights=np.maximum(weights, 0.5))
    likelihood, mean, covariance = oracles.gaussian(traces[0], wavelets[0], np.full(11, 2.0), 0.04, weights[0])
    np.testing.assert_allclose(found.log_evidence[0], likelihood, atol=1e-3)
    np.testing.assert_allclose(found.mean[0], mean, atol=1e-4)
    np.testing.assert_allclose(found.variance[0], np.diag(covariance), rtol=1e-3)
    np.testing.assert_allclose(found.spike_probability[0], rate, atol=1e-5)


def test_all_four_results_match_finite_differences_in_both_modes_past_the_checkpoints(quick_compiling, x64):
    traces, wavelets = small_problems(2)
    weights = 1 + np.random.default_rng(0).random(traces.shape)
    function = jax.jit(lambda trace, params, weights: ep.posterior(trace, params, 131, weights)[:4])
    check_grads(function, (traces, jbg.Params(wavelets, *PRIOR), weights), order=1, eps=1e-6)


@pytest.mark.long
def test_it_is_as_accurate_as_the_sampler_and_holds_under_a_ricker_in_float32():
    keys = jax.random.split(jax.random.key(0), 96)
    rough = jbg.Params(2 * np.random.default_rng(0).normal(size=(96, 10)), 0.03, 1.0, 1e-4, 0.01)
    smooth = jbg.Params(oracles.ricker(), 0.05, 1.0, 0.0, 5e-4)

    def error(drawn, mean, sites):
        return np.sum((mean - drawn.signal)[:, sites] ** 2) / np.sum(drawn.signal[:, sites] ** 2)

    drawn = jbg.simulate(keys, rough, 200)
    found = ep.posterior(drawn.trace, rough)
    sampled = gibbs.sample(jax.random.key(1), drawn.trace, rough)
    assert error(drawn, found.mean, slice(9, -9)) < 1.1 * error(drawn, sampled.mean, slice(9, -9))
    assert np.mean(found.status == Status.OK) > 0.95
    drawn = jbg.simulate(keys, smooth, 300)
    assert error(drawn, ep.posterior(drawn.trace, smooth).mean, slice(30, -30)) < 0.026


def test_statuses_name_each_fault_and_scale_changes_nothing():
    traces, wavelets = small_problems(40)
    params = jbg.Params(wavelets, *(np.full(40, value) for value in PRIOR))
    weights = np.ones_like(traces)
    clean = ep.posterior(traces, params, weights=weights)
    assert np.mean(ep.posterior(traces, params, 2).status == Status.UNSETTLED) > 0.8 > np.mean(clean.status != 0)
    for scale in (1e-9, 1e9):
        scaled = params._replace(wavelet=scale * wavelets, noise_var=scale**2 * params.noise_var)
        found = ep.posterior(scale * traces, scaled, weights=weights)
        np.testing.assert_allclose(found.mean, clean.mean, atol=1e-3)
        np.testing.assert_allclose(found.log_evidence + 9 * np.log(scale), clean.log_evidence, atol=1e-3)
    traces[0, 3], traces[1], params.rate[2], params.noise_var[3] = np.inf, np.nan, 1.5, 0
    found = ep.posterior(traces, params, weights=weights)
    expected = [Status.NOT_FINITE, Status.TOO_FEW_SAMPLES, Status.BAD_PARAMETERS, Status.PRECISION_LIMITED]
    assert found.status[:4].tolist() == expected
    np.testing.assert_array_equal(found.mean[4:], clean.mean[4:])


@pytest.mark.long
def test_blackjax_samples_the_rate_that_a_grid_on_the_evidence_gives():
    params = jbg.Params(np.array([1.0, -0.5]), 0.2, 1.0, 0.0, 0.04)
    trace = jbg.simulate(jax.random.key(0), params, 100).trace

    def log_density(logit):
        evidence = ep.posterior(trace, params._replace(rate=jax.nn.sigmoid(logit)), 12).log_evidence
        return evidence + jax.scipy.stats.logistic.logpdf(logit)

    sampler = blackjax.mala(log_density, 0.08)

    @jax.jit
    def chain(keys):
        def step(state, key):
            state, info = sampler.step(key, state)
            return state, (state.position, info.acceptance_rate)

        return jax.lax.scan(step, blackjax.mcmc.mala.MALAState(-1.0, -jnp.inf, 0.0), keys)[1]

    draws, accepted = chain(jax.random.split(jax.random.key(1), 2100))
    grid = np.linspace(-4, 1, 64)
    assert accepted.mean() > 0.7
    oracles.assert_mean_is(draws[100:].reshape(20, -1).mean(1), softmax(np.array(log_density(grid))) @ grid)
