"""The code that jbg takes on a GPU, checked on whatever device is here."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import jbg
from jbg import mixture
from jbg._backend import entry
from jbg._backend.compiling import equations
from jbg._backend.devices import on_cpu
from jbg.estimation import direct, hybrid, student_t
from jbg.inference import ep, gibbs, gml, kalman
from tests import oracles
from tests.conftest import as_on

KEY, G = jax.random.key(0), np.array([0.4, -1.0, 0.6, 0.2], np.float32)
PARAMS = jbg.Params(G, 0.05, 1.0, 0.0, 0.01)


@pytest.mark.parametrize(
    "call",
    [
        lambda y: (kalman.smooth(y, G, 1.0, 1.0), kalman.filter(y[0], G, 1.0, 1.0), direct.fit(y, G, 1.0, 1.0)),
        lambda y: (gibbs.sample(KEY, y, PARAMS), gml.local_search(y, PARAMS), hybrid.fit(KEY, y, 4)),
        lambda y: (mixture.corrected_mgml(y), mixture.ml(y), mixture.gl(y[:, :50])),
        lambda y: (ep.posterior(y, PARAMS), kalman.smooth(jnp.tile(y[0], 20), G, 1.0, 1.0)),
    ],
)
def test_programs_have_full_precision_and_no_host_calls(call):
    with as_on("gpu"):
        text = jax.jit(call).trace(np.ones((3, 160), np.float32)).lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert all("HIGHEST" in product for product in products)
    assert not re.search("callback|infeed|outfeed|xla_cpu_small_call", text)


def test_float32_results_agree_with_the_cpu_s(quick_compiling):
    """On a machine with a GPU, this compares the two devices."""
    truth = jax.device_get(jbg.simulate(jax.random.split(KEY, 13), PARAMS, 160))
    y = truth.trace

    def results():
        key = jax.random.key(1)
        exact = (
            kalman.log_likelihood(y, G, truth.variances, 0.01),
            kalman.smooth(y, G, truth.variances, 0.01),
            [mixture.mgml(z).params for z in (y, y[:, :50])],
            mixture.ml(y).log_likelihood,
        )
        sampled = [gibbs.sample(key, y, PARAMS, 40, sampler).mean for sampler in ("collapsed", "joint")]
        return jax.device_get((exact, sampled))

    with as_on("gpu"):
        exact, sampled = results()
    with as_on("cpu"), jax.default_device(jax.devices("cpu")[0]):
        cpu_exact, cpu_sampled = results()
    chex.assert_trees_all_close(exact, cpu_exact, rtol=1e-3, atol=1e-5)
    # Rounding can turn one draw, and so part two chains; most stay together.
    for found, expected in zip(sampled, cpu_sampled, strict=True):
        assert np.median(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)) < 0.02


@pytest.mark.parametrize("precise", [False, pytest.param(True, marks=pytest.mark.long)])
def test_deconvolve_gives_the_cpu_s_result_from_within_a_program(precise):
    wavelet = np.pad(G, (0, 8))
    y = np.random.default_rng(0).normal(0, 0.05, (3, 300))
    y[:, 100:104] += G
    keys = jax.random.split(KEY, 3)

    def fit(key, trace):
        return jbg.deconvolve(key, trace, wavelet=wavelet)

    with jax.enable_x64(precise):
        with jax.default_device(jax.devices("cpu")[0]):
            expected = jax.device_get(fit(keys, y))
        with as_on("gpu"):
            found = [fit(keys, y), jax.jit(fit)(keys, y), jax.jit(jax.vmap(fit))(keys, y)]
    assert expected.spike_probability[:, 100].min() > 0.9
    for result in found:
        assert result.signal.devices() == {jax.devices()[0]}
        chex.assert_trees_all_equal_dtypes(result, expected)
        chex.assert_trees_all_equal(result, expected)


def test_work_goes_where_its_arrays_are():
    host = jax.devices("cpu")[0]
    form = entry.public(lambda values: on_cpu())
    with as_on("gpu"):
        assert form(jax.device_put(G, host)) and not form(G)
        with jax.default_device(host):
            assert form(G)
        assert mixture.mgml(jax.device_put(G, host)).params.rate.devices() == {host}


@pytest.mark.parametrize("wavelet", [G, [1.0, -1.0]], ids=["forgetful", "with a null in its spectrum"])
def test_a_long_trace_s_blocks_run_abreast_and_equal_dense_algebra(quick_compiling, x64, wavelet):
    rng = np.random.default_rng(0)
    wavelet = np.array(wavelet, float)
    variances = rng.uniform(0.5, 1.5, 1300 + len(wavelet) - 1)
    trace = np.convolve(np.sqrt(variances) * rng.normal(size=len(variances)), wavelet, "valid")
    likelihood, mean, covariance = oracles.gaussian(trace, wavelet, variances, 1e-5)

    def of_wavelet(wavelet):
        return kalman.log_likelihood(trace, wavelet, variances, 1e-5)

    with as_on("gpu"):
        steps = [equation.params.get("length", 0) for equation in equations(jax.make_jaxpr(of_wavelet)(wavelet).jaxpr)]
        assert 0 < max(steps) < len(trace) / 10
        value, slope = jax.value_and_grad(of_wavelet)(wavelet)
        smoothed = kalman.smooth(trace, wavelet, variances, 1e-5)
    np.testing.assert_allclose(value, likelihood, rtol=1e-9)
    np.testing.assert_allclose(smoothed.mean, mean, atol=1e-7)
    np.testing.assert_allclose(smoothed.variance, np.diag(covariance), atol=1e-8)
    step = 1e-7 * np.eye(len(wavelet))[1]
    low, high = (oracles.gaussian(trace, wavelet + side * step, variances, 1e-5)[0] for side in (-1, 1))
    np.testing.assert_allclose(slope[1], (high - low) / 2e-7, rtol=1e-3)


def unknown_loop_depth(jaxpr):
    """How deep loops of unknown length are nested. On a GPU each of their tests waits for the host."""
    depths = [
        (equation.primitive.name == "while")
        + max(map(unknown_loop_depth, jaxprs_in_params(equation.params)), default=0)
        for equation in jaxpr.eqns
    ]
    return max(depths, default=0)


@pytest.mark.parametrize(
    "call",
    [
        lambda y: (kalman.log_likelihood(y, G, 1.0, 1.0), kalman.smooth(y, G, 1.0, 1.0)),
        lambda y: [gibbs.sample(KEY, y, PARAMS, 20, sampler) for sampler in ("collapsed", "joint")],
        lambda y: student_t.fit(y, 4),
        mixture.mgml,
    ],
)
def test_the_papers_estimators_never_wait_for_the_host(call):
    with as_on("gpu"):
        assert unknown_loop_depth(jax.make_jaxpr(call)(np.ones((3, 100), np.float32)).jaxpr) == 0
