import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.random import threefry_2x32
from scipy import special, stats

import jbg
from jbg._backend import elementary, folding, streams
from jbg._backend.compiling import single_kernel
from jbg._backend.devices import on_host
from jbg._numerics import arrays

pytestmark = pytest.mark.inner


def test_the_stream_is_threefry():
    seed, counters = jnp.array([123, 4567], jnp.uint32), jnp.arange(50, dtype=jnp.uint32)
    expected = threefry_2x32(seed, jnp.concatenate([jnp.full(50, 9, jnp.uint32), counters]))
    np.testing.assert_array_equal(jnp.concatenate(streams.words(seed, 9, counters)), expected)
    folded = threefry_2x32(seed, jnp.array([9, 2**32 - 1], jnp.uint32))
    np.testing.assert_array_equal(streams.fold_in(seed, 9), folded)


def test_draws_are_uniform_normal_and_unrelated():
    uniform, normal = map(np.asarray, streams.draws(streams.seed_of(jax.random.key(0)), 3, (100_000,), jnp.float32))
    assert stats.kstest(uniform, "uniform").pvalue > 1e-3
    assert stats.kstest(normal, "norm").pvalue > 1e-3
    for left, right in [(uniform, normal), np.split(normal, 2), np.split(normal**2, 2)]:
        assert stats.pearsonr(left, right).pvalue > 1e-3


@pytest.mark.parametrize(("size", "taps"), [(5, 1), (9, 9), (200, 41), (300_000, 130)])
def test_array_helpers_equal_numpy(x64, size, taps):
    rng = np.random.default_rng(size)
    values, wavelet = rng.normal(size=size), rng.normal(size=taps)
    np.testing.assert_allclose(arrays.convolve(values, wavelet), np.convolve(values, wavelet, "valid"), atol=1e-11)
    np.testing.assert_allclose(arrays.back_project(values, wavelet), np.correlate(values, wavelet, "full"), atol=1e-11)
    np.testing.assert_allclose(folding.total(jnp.array(values)), values.sum(), atol=1e-9)
    window = np.convolve(values, np.ones(2 * taps + 1))[taps:-taps]
    np.testing.assert_allclose(arrays.moving_sum(jnp.array(values), taps), window, atol=1e-11)


@pytest.mark.parametrize("shape", [(1, 3), (17, 1), (70, 32), (701, 5), (70_001,)])
def test_folds_equal_numpy(x64, shape):
    values = np.random.default_rng(0).normal(size=shape) + 9
    for fold, expected in [(folding.total, np.sum), (folding.greatest, np.max), (folding.least, np.min)]:
        np.testing.assert_allclose(fold(jnp.array(values)), expected(values, 0), rtol=1e-13)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_logarithm_is_right_to_rounding(x64, dtype):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    spread = np.exp2(rng.uniform(info.minexp, info.maxexp - 1, 10_000))
    values = np.concatenate([spread, rng.uniform(0.4, 3, 10_000), [1, info.tiny, info.max]]).astype(dtype)
    np.testing.assert_allclose(elementary.log(values), np.log(values.astype(np.longdouble)), rtol=3 * info.eps)
    small = np.geomspace(1e-30, 0.9, 1000, dtype=dtype)
    np.testing.assert_allclose(elementary.log_near_one(1 - small, -small), np.log1p(-small), rtol=4 * info.eps)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
def test_the_log_gamma_function_equals_scipys(x64, dtype, tolerance):
    values = np.geomspace(1e-6, 1e9, 1000, dtype=dtype)
    np.testing.assert_allclose(
        elementary.log_gamma(values), special.gammaln(values.astype(float)), tolerance, tolerance
    )


@pytest.mark.parametrize("size", [0, 3, 63, 700, 5000, 1_000_000])
def test_a_single_kernel_changes_no_result(size):
    """Unused, constant, empty and large arguments are those that XLA treats apart."""

    def function(values, unused, constant):
        grown = lax.fori_loop(0, 3, lambda _, x: jnp.tanh(x) + constant, values)
        side = min(size, 1100)
        return grown, jnp.outer(grown[:side], grown[:side]) @ grown[:side]

    values = jnp.linspace(-1, 1, size)
    found = jax.jit(lambda values: single_kernel(function)(values, values + 1, 0.5))(values)
    for actual, expected in zip(found, function(values, None, 0.5), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.parametrize("columns", [(), (300,)])
def test_a_product_has_full_precision_whatever_the_user_has_chosen(columns):
    rng = np.random.default_rng(0)
    left, right = (rng.normal(size=shape).astype(np.float32) for shape in ((300, 300), (300, *columns)))
    with jax.default_matmul_precision("bfloat16"):
        found = jax.jit(arrays.matmul)(left, right)
    np.testing.assert_allclose(found, left.astype(float) @ right, atol=2e-4)


def test_this_xla_keeps_the_mark_on_long_and_batched_filters():
    """Without it they are up to ten times slower, and XLA says so only in its log."""
    code = """
import jax, numpy as np
from jbg.inference import kalman
for call, shape in [(kalman.log_likelihood, 60_000), (kalman.smooth, 59_990), (kalman.smooth, (32, 2800))]:
    assert "xla_cpu_small_call" in jax.jit(call).lower(np.ones(shape), np.ones(10), 1.0, 1.0).compile().as_text()
"""
    logging = {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "thunk_emitter=1", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | logging)
    assert done.returncode == 0, done.stderr[-2000:]
    assert not re.findall(r"small call jit_kernel\S* as a call thunk: While body.*", done.stderr)


def test_this_jax_calls_no_library_in_the_averaging():
    """One such call takes the mark from every kernel around it."""
    with on_host(precise=False):
        lowered = jax.jit(lambda trace: jbg.deconvolve(jax.random.key(0), trace, wavelet=np.ones(5))).lower(np.ones(60))
    assert "xla_cpu_small_call" in lowered.as_text()
    assert not re.findall(r"custom_call @\w+_ffi", lowered.as_text())


def test_a_single_kernel_may_close_over_traced_values_and_pass_arguments_on():
    def outer(values, scale):
        return single_kernel(lambda values, kept: (jnp.sin(values) * scale, kept, scale))(values, values + 1)

    values = jnp.arange(5.0)
    for actual, expected in zip(jax.jit(outer)(values, 2.0), (2 * np.sin(values), values + 1, 2), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-6)
    np.testing.assert_allclose(jax.grad(lambda scale: outer(values, scale)[0].sum())(2.0), np.sin(values).sum(), 1e-5)
    scaled = jax.vmap(outer, (None, 0))(values, jnp.array([1.0, 3.0]))[0]
    np.testing.assert_allclose(scaled, np.outer([1, 3], np.sin(values)), rtol=1e-6)
