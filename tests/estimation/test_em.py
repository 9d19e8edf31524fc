import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from scipy import stats
from scipy.special import logsumexp, softmax

import jbg
from jbg import metrics
from jbg.estimation import direct, hybrid, m_step, stochastic_em, student_t
from jbg.inference import kalman
from jbg.inference.problem import Observed
from tests import oracles

KEY = jax.random.key(0)
WAVELET = np.array([1.0, -0.6, 0.3])


def observed(trace):
    return Observed(jnp.array(trace), jnp.ones(len(trace)))


@pytest.mark.inner
def test_statistics_equal_dense_algebra(x64):
    rng = np.random.default_rng(0)
    trace, variances, weights = rng.normal(size=9), rng.random(11), rng.choice([0, 1.0, 2], 9)
    _, mean, covariance = oracles.gaussian(trace, WAVELET, variances, 0.1, weights)
    second = covariance + np.outer(mean, mean)
    gram = sum(w * second[k : k + 3, k : k + 3][::-1, ::-1] for k, w in enumerate(weights))
    smoothed = kalman.smooth(trace, WAVELET, variances, 0.1, weights)
    found = m_step.regression(Observed(trace, jnp.array(weights)), smoothed.mean, smoothed.lag_covariance)
    np.testing.assert_allclose(found.gram, gram, atol=1e-12)
    np.testing.assert_allclose(found.cross, np.correlate(mean, weights * trace)[::-1], atol=1e-12)


@pytest.mark.inner
def test_exact_em_on_model_1_never_lowers_the_likelihood(x64):
    trace, params, history = (np.array([0.1, 1.2, -0.9, 0.5, 0.0, -0.4]), jbg.Params(WAVELET, 0.3, 1.0, 0.02, 0.2), [])

    def statistics(spikes, params):
        variances = jnp.where(spikes, params.spike_var, params.background_var)
        mean, _, lags = kalman.smooth(trace, params.wavelet, variances, params.noise_var)
        return stochastic_em.statistics(observed(trace), spikes, mean, lags)

    each = jax.jit(jax.vmap(statistics, (0, None)))
    for _ in range(8):
        supports, logs, *_ = oracles.enumerate_supports(trace, jax.device_get(params))
        history.append(logsumexp(logs))
        expected = jax.tree.map(lambda leaf, logs=logs: np.tensordot(softmax(logs), leaf, 1), each(supports, params))
        params = stochastic_em.maximise(expected, jax.tree.map(jnp.asarray, params))
    assert (np.diff(history) > 0).all()


@pytest.mark.parametrize("fixed", [(), ("wavelet",), ("alpha", "noise_var"), ("beta",)])
@pytest.mark.inner
def test_student_t_steps_never_lower_their_objective(x64, fixed):
    data = observed(oracles.spiky(np.random.default_rng(1), WAVELET, 80, 0.08, 0.05)[0])
    state = student_t.iterate(data, student_t.start_from(jnp.array([1.0, 0.2, -0.1]), data), 0)
    step, history = jax.jit(lambda state: student_t.step(state, data, fixed)), []
    for _ in range(25):
        history.append(student_t.objective(state, data))
        state = step(state)
    assert (np.diff(history) > -1e-9).all() and history[-1] > history[0] + 10


@pytest.mark.inner
def test_alpha_and_beta_are_the_inverse_gamma_s_maximum_likelihood(x64):
    trace = jbg.simulate(KEY, jbg.StudentParams([1.0], 0.4, 1.0, 1.0), 300).trace / 1e3
    trace = jnp.clip(trace, -0.1, 0.1)  # One huge sample would put β on its bound.
    start = student_t.State(jbg.StudentParams(*map(jnp.array, ([1.0], 0.4, 1e-6, 1e-6))), trace**2 + 1e-6)
    params, variances = student_t.step(start, observed(trace))
    alpha, _, beta = stats.invgamma.fit(np.asarray(variances) / params.beta, floc=0)
    assert params.alpha < 1
    np.testing.assert_allclose([params.alpha, 1], [alpha, beta], rtol=1e-3)


@pytest.mark.long
def test_student_t_is_differentiable_and_keeps_its_bounds(x64, quick_compiling):
    trace = oracles.spiky(np.random.default_rng(2), WAVELET, 30, 0.15, 0.05)[0]
    check_grads(jax.jit(lambda trace: student_t.fit(trace, 3, steps=4)[:3]), (trace,), order=1, eps=1e-6)
    found = student_t.fit(1e-9 * trace, 3)
    np.testing.assert_allclose(np.linalg.norm(found.params.wavelet), 1)
    assert found.params.alpha <= 1 and found.params.beta >= 0.999e-4 * np.mean((1e-9 * trace) ** 2)
    gradient = jax.grad(lambda y: jnp.nansum(student_t.fit(y, 3, steps=4).signal))(np.stack([trace, 0 * trace]))
    assert np.isfinite(gradient).all()


@pytest.mark.inner
def test_the_direct_fit_reaches_em_s_optimum(x64):
    trace, signal = oracles.spiky(np.random.default_rng(3), WAVELET, 120, 0.2, 0.3)
    variances, start = 1.0 * (signal != 0), (jnp.array([0.5, 0.0, 0.0]), jnp.array(1.0))

    def em_step(_, params):
        mean, _, lags = kalman.smooth(trace, params[0], variances, params[1])
        return m_step.maximise(m_step.regression(observed(trace), mean, lags), *params, ())

    wavelet, noise_var = jax.lax.fori_loop(0, 2000, em_step, start)
    found = direct.fit(trace, start[0], variances, start[1])
    np.testing.assert_allclose([*found.wavelet, found.noise_var], [*wavelet, noise_var], rtol=1e-5)
    np.testing.assert_allclose(found.log_likelihood, oracles.gaussian(trace, wavelet, variances, noise_var)[0])


@pytest.mark.parametrize(("schedule", "sampler"), [("mcem", "joint"), ("sem", "collapsed"), ("saem", "joint")])
def test_stochastic_em_recovers_what_is_not_fixed(schedule, sampler):
    truth = jbg.Params(WAVELET, 0.1, 1.0, 0.0, 0.01)
    traces = jbg.simulate(jax.random.split(KEY, 16), truth, 1000).trace
    start = jbg.Params(np.array([0.7, -0.2, 0.0]), 0.2, 1.0, 0.0, 0.1)
    found = stochastic_em.fit(KEY, traces, start, schedule, sampler, fixed=["spike_var"]).params
    np.testing.assert_array_equal([found.spike_var, found.background_var], [[1.0] * 16, [0.0] * 16])
    oracles.assert_mean_is(found.wavelet / found.wavelet[:, :1], WAVELET)
    oracles.assert_mean_is(np.c_[found.rate, found.noise_var], [0.1, 0.01])


def test_schedules_are_those_of_equation_11():
    assert stochastic_em.sem(3, 2) == ((2, 2, 2), (1, 1, 1))
    assert stochastic_em.mcem(3, 5) == ((1, 3, 5), (1, 1, 1))
    assert stochastic_em.saem(4, 2) == ((1, 1, 1, 1), (1, 1, 1 / 2, 1 / 3))


@pytest.mark.long
def test_the_student_t_start_beats_a_random_one_as_in_table_1():
    wavelets = 2 * np.random.default_rng(0).normal(size=(64, 10))
    truth = jax.device_get(jbg.simulate(KEY, jbg.Params(wavelets, 0.03, 1.0, 1e-4, 0.01), 200))
    traces = truth.trace.copy()
    traces[0], traces[1, 7] = 0, np.inf
    errors = {}
    for start in ("student_t", "random"):
        found = hybrid.fit(jax.random.key(1), traces, 10, start=start)
        assert list(found.status[:3]) == [jbg.Status.CONSTANT, jbg.Status.NOT_FINITE, jbg.Status.OK]
        estimates = found.signal, found.spike_probability > 0.5, found.params.wavelet
        errors[start] = metrics.scores(truth.signal, truth.spikes, wavelets, *estimates).mse_signal[2:]
    oracles.assert_mean_is(errors["student_t"], 0.0052)
    oracles.assert_mean_is(errors["random"], 0.0272)


@pytest.mark.parametrize("option", [{"schedule": "em"}, {"sampler": "M1"}, {"fixed": ["gain"]}])
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        stochastic_em.fit(KEY, np.ones(9), jbg.Params(WAVELET, 0.1, 1.0, 0.0, 0.1), **option)
