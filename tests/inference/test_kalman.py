import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from scipy import sparse
from scipy.sparse.linalg import splu

from jbg.inference import kalman
from tests import oracles


def problem(seed, n, taps):
    rng = np.random.default_rng(seed)
    wavelet = 2 * rng.normal(size=taps)
    trace, signal = oracles.spiky(rng, wavelet, n, 0.2, 0.1)
    return trace, wavelet, np.where(signal != 0, 1.0, rng.choice([0, 1e-4], len(signal))), 0.01


@pytest.mark.parametrize(("n", "taps"), [(60, 10), (12, 1), (5, 13), (1, 3), (50, 40)])
@pytest.mark.parametrize(("wide", "tolerance"), [(True, 1e-9), (False, 1e-3)])
def test_equals_dense_algebra_at_every_scale(n, taps, wide, tolerance):
    trace, wavelet, variances, noise_var = problem(taps, n, taps)
    likelihood, mean, covariance = oracles.gaussian(trace, wavelet, variances, noise_var)
    lags = np.array([np.pad(np.diagonal(covariance, j), (0, j)) for j in range(taps)]).T
    for scale in 10.0 ** np.arange(-9, 10, 3):
        # The scale may sit in the signal or in the wavelet.
        for in_signal, in_wavelet in [(scale, 1), (1, scale)]:
            args = (scale * trace, in_wavelet * wavelet, in_signal**2 * variances, scale**2 * noise_var)
            with jax.enable_x64(wide):
                found, smoothed = float(kalman.log_likelihood(*args)), jax.device_get(kalman.smooth(*args))
            assert abs(found + n * np.log(scale) - likelihood) / n < tolerance
            np.testing.assert_allclose(smoothed.mean / in_signal, mean, atol=tolerance, rtol=0)
            np.testing.assert_allclose(smoothed.lag_covariance / in_signal**2, lags, atol=tolerance, rtol=0)
            np.testing.assert_array_equal(smoothed.variance[variances == 0], 0)


@pytest.mark.parametrize(("n", "taps"), [(20, 6), (6, 1), (4, 9)])
@pytest.mark.parametrize(("wide", "tolerance"), [(True, 1e-9), (False, 1e-3)])
@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_filter_conditions_on_the_past(n, taps, wide, tolerance, scale):
    trace, wavelet, variances, noise_var = problem(1, n, taps)
    with jax.enable_x64(wide):
        filtered = kalman.filter(scale * trace, wavelet, scale**2 * variances, scale**2 * noise_var)
        means, innovations, spreads = jax.device_get(filtered)
    h = oracles.design(wavelet, n)
    root = np.linalg.cholesky((h * variances) @ h.T + noise_var * np.eye(n))
    np.testing.assert_allclose(spreads / scale**2, np.diag(root) ** 2, rtol=tolerance)
    np.testing.assert_allclose(innovations / scale, np.diag(root) * np.linalg.solve(root, trace), atol=tolerance)
    for k in range(n):
        mean = oracles.gaussian(trace[: k + 1], wavelet, variances[: k + taps], noise_var)[1]
        np.testing.assert_allclose(means[k] / scale, mean[::-1][:taps], atol=tolerance)


@pytest.mark.parametrize("cycles", [0.1, 0.04])
def test_float32_holds_on_band_limited_traces(cycles):
    wavelet = oracles.ricker(int(3 / cycles) + 1, cycles)
    for snr_db in (20, 40, 60):
        noise_var = 0.05 * 10 ** (-snr_db / 10)
        trace, signal = oracles.spiky(np.random.default_rng(0), wavelet, 300, 0.05, noise_var**0.5)
        args = (trace, wavelet, 1.0 * (signal != 0), noise_var)
        likelihood, mean, _ = oracles.gaussian(*args)
        if snr_db <= 40:
            assert abs(kalman.log_likelihood(*args) - likelihood) / 300 < 1e-3
            assert np.abs(kalman.smooth(*args).mean - mean).max() < 1e-3 * np.abs(trace).max()
        else:
            assert abs(kalman.log_likelihood(*args) - likelihood) / 300 < 1e-3


def test_weights_scale_the_noise_and_nan_is_missing(x64):
    trace, wavelet, variances, noise_var = problem(2, 30, 4)
    weights = np.random.default_rng(0).choice([0, 0.5, 1, 3], 30)
    likelihood, mean, _ = oracles.gaussian(trace, wavelet, variances, noise_var, weights)
    for y, w in [(trace, weights), (np.where(weights > 0, trace, np.nan), np.where(weights > 0, weights, 1))]:
        np.testing.assert_allclose(kalman.log_likelihood(y, wavelet, variances, noise_var, w), likelihood, 1e-10)
        np.testing.assert_allclose(kalman.smooth(y, wavelet, variances, noise_var, w).mean, mean, atol=1e-10)


def test_a_trace_long_enough_to_run_in_blocks_equals_a_banded_solve(x64):
    trace, wavelet, variances, noise_var = problem(5, 13_001, 3)
    variances += 1e-3
    h = sparse.diags(wavelet[::-1], range(3), (13_001, 13_003))
    system = splu((h.T @ h / noise_var + sparse.diags(1 / variances)).tocsc())
    mean = system.solve(h.T @ trace / noise_var)
    volume = (
        np.log(np.abs(system.U.diagonal())).sum() + np.log(variances).sum() + 13_001 * np.log(2 * np.pi * noise_var)
    )
    args = trace, wavelet, variances, noise_var
    np.testing.assert_allclose(kalman.log_likelihood(*args), -(volume + trace @ (trace - h @ mean) / noise_var) / 2)
    np.testing.assert_allclose(kalman.smooth(*args).mean, mean, atol=1e-9)
    np.testing.assert_allclose(kalman.smooth(trace.astype(np.float32), *args[1:]).mean, mean, atol=1e-4)


def test_likelihood_allows_zero_noise(x64):
    trace, wavelet, _, _ = problem(3, 12, 3)
    expected = oracles.gaussian(trace, wavelet, np.ones(14), 0.0)[0]
    np.testing.assert_allclose(kalman.log_likelihood(trace, wavelet, 1.0, 0.0), expected, 1e-9)


@pytest.mark.parametrize("taps", [3, 12])
def test_batch_vmap_and_loop_agree(quick_compiling, x64, taps):
    args = [np.array(part) for part in zip(*(problem(seed, 20, taps) for seed in range(37)), strict=True)]
    for function in (kalman.log_likelihood, lambda *a: kalman.smooth(*a).mean, lambda *a: kalman.filter(*a).means):
        looped = np.array([function(*row) for row in zip(*args, strict=True)])
        np.testing.assert_allclose(function(*args), looped, atol=1e-9)
        np.testing.assert_allclose(jax.vmap(function)(*args), looped, atol=1e-9)


@pytest.mark.long
def test_grad_nests_with_vmap_either_way(x64, quick_compiling):
    traces, wavelets, variances, _ = (np.array(a) for a in zip(*(problem(s, 15, 3) for s in range(4)), strict=True))

    def score(wavelet, trace, variances):
        smoothed = kalman.smooth(trace, wavelet, variances, 0.01)
        return kalman.log_likelihood(trace, wavelet, variances, 0.01) + jnp.sum(smoothed.mean**2, -1)

    looped = np.array([jax.grad(score)(*row) for row in zip(wavelets, traces, variances, strict=True)])
    inside = jax.vmap(jax.grad(score))(wavelets, traces, variances)
    outside = jax.grad(lambda g: jax.vmap(score)(g, traces, variances).sum())(wavelets)
    batched = jax.grad(lambda g: score(g, traces, variances).sum())(wavelets)
    for found in (inside, outside, batched):
        np.testing.assert_allclose(found, looped, rtol=1e-8)


@pytest.mark.parametrize(
    "function",
    [kalman.log_likelihood, *(pytest.param(slow, marks=pytest.mark.long) for slow in (kalman.smooth, kalman.filter))],
)
def test_derivatives_match_finite_differences_even_at_zero_variance(x64, quick_compiling, function):
    trace, wavelet, variances, _ = problem(4, 10, 3)
    assert (variances == 0).any()
    check_grads(function, (trace, wavelet, variances, 0.5), order=2, eps=1e-6, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("variances", (np.ones(5), np.ones(3), np.ones(5), 1.0)),
        ("wavelet", (np.ones(5), np.ones(0), np.ones(4), 1.0)),
        ("trace", (1.0, np.ones(3), np.ones(3), 1.0)),
        ("trace", (np.ones(5, complex), np.ones(3), np.ones(7), 1.0)),
        ("noise_var", (np.ones((2, 5)), np.ones(3), np.ones(7), np.ones(3))),
    ],
)
def test_bad_arguments_are_named(name, args):
    with pytest.raises(ValueError, match=name):
        kalman.smooth(*args)
