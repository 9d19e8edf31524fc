import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg, stats

from jbg._backend import streams
from jbg._backend.listing import listing
from jbg._numerics import arrays, checks, descent, gamma, regression, toeplitz

pytestmark = pytest.mark.inner


def regressed(columns, data, dtype):
    fit = regression.start(regression.workspace(len(data), 6, dtype), jnp.array(data, dtype))
    for column in columns:
        fit = regression.add(fit, jnp.array(column, dtype))
    return fit


def test_the_regression_equals_dense_algebra(x64):
    rng = np.random.default_rng(0)
    columns, data = rng.normal(size=(4, 9)), rng.normal(size=9)
    fit = regressed(columns, data, float)
    evidence = stats.multivariate_normal.logpdf(data, cov=np.eye(9) + columns.T @ columns)
    np.testing.assert_allclose(regression.log_evidence(fit), evidence + 9 / 2 * np.log(2 * np.pi))
    covariance = np.linalg.inv(np.eye(4) + columns @ columns.T)
    mean, left = regression.draw(fit, jnp.zeros(6))
    np.testing.assert_allclose(mean[:4], covariance @ columns @ data)
    np.testing.assert_allclose(left, data - mean[:4] @ columns)
    root = np.array([regression.draw(fit, unit)[0] - mean for unit in jnp.eye(6)])[:, :4]
    np.testing.assert_allclose(root.T @ root, covariance)


def test_the_regression_resolves_80_db_in_float32(x64):
    columns = 1e4 * np.exp(-(((np.arange(60) - np.array([[28], [29], [31]])) / 6) ** 2))
    data = [1, -0.5, 0.7] @ columns + np.random.default_rng(0).normal(size=60)
    narrow, wide = (regression.log_evidence(regressed(columns, data, dtype)) for dtype in (jnp.float32, jnp.float64))
    assert abs(narrow - wide) < 0.05


@pytest.mark.parametrize("size", [1, 2, 37])
def test_levinson_s_recursion_solves_a_toeplitz_system(x64, size):
    rng = np.random.default_rng(size)
    signal, right = rng.normal(size=200), rng.normal(size=size)
    row = np.correlate(signal, signal, "full")[199:][:size]
    np.testing.assert_allclose(toeplitz.matrix(jnp.array(row)), linalg.toeplitz(row))
    np.testing.assert_allclose(
        toeplitz.solve(jnp.array(row), jnp.array(right)), np.linalg.solve(linalg.toeplitz(row), right)
    )


@pytest.mark.parametrize("shape", [0.3, 1.0, 7.5, 5e5])
def test_gamma_variates_have_their_law(shape):
    uniform, normal = streams.draws(streams.seed_of(jax.random.key(0)), 0, (50_000, gamma.TRIES + 1), jnp.float32)
    values = gamma.draw(jnp.full(50_000, shape), uniform, normal[:, : gamma.TRIES])
    assert stats.kstest(np.asarray(values, float), stats.gamma(shape).cdf).pvalue > 1e-3


def test_a_choice_follows_its_weights():
    weights = jnp.array([0.0, 3, 0, 1, 4, 0])
    chosen = jax.vmap(arrays.choose, (None, 0))(weights, (jnp.arange(800) + 0.5) / 800)
    np.testing.assert_array_equal(np.bincount(chosen, minlength=6), 100 * weights)


def test_a_list_of_masked_arrays_keeps_its_masks():
    gap = np.ma.masked_equal(np.array([1, -(2**31), 3], np.int32), -(2**31))
    np.testing.assert_array_equal(checks.real_array("traces", [[gap, [4, 5, 6]]]), [[[1, np.nan, 3], [4, 5, 6]]])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_descent_finds_rosenbrocks_minimum_and_a_batch_waits_only_for_its_slowest_problem(x64, dtype):
    turns = []

    def loss(place):
        jax.debug.callback(lambda: turns.append(1))
        return 1 + jnp.sum(100 * (place[1:] - place[:-1] ** 2) ** 2 + (1 - place[:-1]) ** 2)

    tolerance = np.finfo(dtype).eps ** 0.5
    minimum = jax.jit(jax.vmap(lambda start: descent.minimum(loss, start, tolerance, most_steps=200).place))

    def turns_for(starts):
        turns.clear()
        np.testing.assert_allclose(minimum(starts), 1, atol=10 * tolerance)
        jax.effects_barrier()
        return len(turns)

    starts = np.random.default_rng(0).uniform(-3, 3, (12, 2)).astype(dtype)
    assert turns_for(starts) <= 1.2 * max(turns_for(start[None]) for start in starts)


@pytest.mark.parametrize("length", [1, 127, 128, 1001])
def test_a_listing_has_the_true_entries_of_short_and_long_masks(length):
    uniform = np.random.default_rng(length).random(length)
    listed = jax.jit(listing)
    for mask in (uniform < 0, uniform < 0.02, uniform < 0.5, uniform < 1, np.arange(length) == length - 1):
        found = listed(mask)
        np.testing.assert_array_equal(found.places[: found.length], np.flatnonzero(mask))
