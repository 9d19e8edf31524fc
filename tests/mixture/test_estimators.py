import jax
import numpy as np
import pytest

from jbg import Status, mixture
from jbg.mixture import bisection
from jbg.status import failed
from tests import oracles
from tests.mixture import references
from tests.mixture.references import draw

ESTIMATORS = [mixture.mgml, mixture.corrected_mgml, mixture.ml, mixture.gl]
TRUTH = mixture.Params(0.1, 100.0, 1.0)


@pytest.mark.parametrize("least", [0, 1])
@pytest.mark.parametrize("n", [2, 3, 7, 10])
def test_mgml_equals_brute_force_ties_included(x64, n, least):
    z = draw(n, (300, n), 0.3, 30)
    z[:150] = np.sign(z[:150]) * np.ceil(np.abs(z[:150]))
    found = mixture.mgml(z, min_spikes=least)
    reached = mixture.criterion(z, found.spikes, found.params)
    np.testing.assert_allclose(reached, references.brute_force(z, least), rtol=1e-11, atol=1e-11)
    if least == 0:
        np.testing.assert_array_equal(found.spikes, z**2 >= np.asarray(found.threshold)[:, None])


@pytest.mark.parametrize(("n", "least"), [(70, 0), (700, 0), (5000, 0), (5000, 1), (200_000, 0)])
def test_mgml_equals_a_full_sort(x64, n, least):
    settings = [(0.1, 100), (0, 0), (0.45, 16.574), (0.9, 1e6), (0.001, 1e4), (0.1, 1)]
    z = np.array([draw(seed, n, *setting) for setting in settings for seed in range(3)])
    z[-1] = np.ceil(np.abs(z[0]))
    z[-2] = 1 + 1e-9 * z[0]
    found = mixture.mgml(z, least)
    count, spike_var, noise_var = np.array([references.by_sorting(row, least) for row in z]).T
    rows = slice(None) if least == 0 else np.arange(len(z)) != len(z) - 2  # there 1 and N − 1 tie to rounding
    np.testing.assert_array_equal(found.spikes.sum(-1)[rows], count[rows])
    np.testing.assert_allclose(found.params.spike_var[rows], spike_var[rows], rtol=1e-9)
    np.testing.assert_allclose(found.params.noise_var[rows], noise_var[rows], rtol=1e-9)


@pytest.mark.parametrize("least", [0, 1])
def test_bisection_is_exact_on_ties_tiny_values_and_heavy_tails(x64, least):
    rng, shape = np.random.default_rng(least), (150, 173)
    tiny = rng.normal(size=shape) * np.where(np.arange(173) < rng.integers(1, 4, (150, 1)), 1e-9, 1)
    few_values = rng.integers(1, rng.integers(2, 9, (150, 1)), shape) ** 2.0
    z = np.concatenate([tiny, few_values, rng.standard_t(1.5, shape), np.exp(rng.uniform(0, 9, shape))])
    found = mixture.mgml(z, least)
    reached = mixture.criterion(z, found.spikes, found.params)
    profile = np.asarray(mixture.profile_criterion(z))
    # The two criteria differ by a constant.
    constant = mixture.criterion(z, np.zeros(173), mixture.Params(0.0, 0.0, np.mean(z**2, 1))) - profile[:, 0]
    np.testing.assert_allclose(reached - constant, profile[:, least:-1].min(1), rtol=1e-11)


@pytest.mark.inner
def test_sorting_takes_over_where_the_bisection_has_no_room(x64, monkeypatch):
    monkeypatch.setattr(bisection, "_SPANS", 1)
    z = draw(0, (20, 211))
    assert not bisection.best_split(0, jax.numpy.asarray(z.T**2))[1].all()
    np.testing.assert_array_equal(mixture.mgml(z).spikes.sum(1), [references.by_sorting(row)[0] for row in z])


@pytest.mark.parametrize("estimator", [mixture.mgml, mixture.corrected_mgml, mixture.ml])
def test_scale_invariance_and_the_power_identity(quick_compiling, x64, estimator):
    z = draw(0, (200, 30))
    found = estimator(z)
    kept = ~failed(found.status)
    rate, spike_var, noise_var = (np.asarray(value)[kept] for value in found.params)
    np.testing.assert_allclose(rate * spike_var + noise_var, np.mean(z**2, -1)[kept], rtol=1e-11)
    for scale in (1e-9, -3.7, 1e9):
        scaled = estimator(scale * z)
        np.testing.assert_array_equal(scaled.status, found.status)
        np.testing.assert_allclose(scaled.params.rate[kept], rate, rtol=1e-6)
        np.testing.assert_allclose(scaled.params.noise_var[kept], scale**2 * noise_var, rtol=1e-6)


def test_correction_removes_the_bias():
    z = mixture.sample(jax.random.split(jax.random.key(0), 40), TRUTH, 50_000)
    oracles.assert_mean_is(mixture.mgml(z).params.rate, 0.0759076)
    oracles.assert_mean_is(np.stack(mixture.corrected_mgml(z).params, 1), np.array(TRUTH))


def test_correction_exists_nearly_whenever_there_is_a_spike():
    z = draw(1, (2000, 70))
    status = np.asarray(mixture.corrected_mgml(z).status)
    assert np.mean(status == 0) > 0.98
    assert (status[np.asarray(mixture.mgml(z).status) == Status.NO_SPIKES] == Status.NO_ESTIMATE).all()


@pytest.mark.parametrize("n", [5, 20, 70])
@pytest.mark.parametrize("wide", [True, False])
def test_ml_is_no_worse_than_grid_and_em(n, wide):
    z = draw(n, (1000, n))
    with jax.enable_x64(wide):
        found = jax.device_get(mixture.ml(z))
    assert not failed(found.status).any()
    with jax.enable_x64():
        reached = np.asarray(mixture.log_likelihood(z, mixture.Params(*found.params)))
    np.testing.assert_allclose(found.log_likelihood, reached, atol=1e-9 if wide else 1e-3)
    assert np.mean(reached >= references.grid_and_em(z, 500) - (1e-8 if wide else 1e-4)) >= 0.995


def test_ml_gradient_vanishes_and_errors_match_the_hessian(x64):
    z = draw(2, (200, 70))
    found = mixture.ml(z)
    kept = np.asarray(found.status == Status.OK)
    z, point = z[kept], np.stack(found.params, 1)[kept]

    def likelihood(point, z):
        return mixture.log_likelihood(z, mixture.Params(*point))

    assert np.linalg.norm(jax.vmap(jax.grad(likelihood))(point, z), axis=1).max() < 1e-8
    covariance = np.linalg.inv(-np.asarray(jax.vmap(jax.hessian(likelihood))(point, z)))
    errors = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2))
    np.testing.assert_allclose(np.stack(found.standard_errors, 1)[kept], errors, rtol=1e-6)


def test_gl_follows_its_limit_and_its_absence():
    z = draw(3, (10, 100_000))
    oracles.assert_mean_is(np.stack(mixture.gl(z).params, 1), references.GL_LIMITS[2, 3:])
    assert (mixture.gl(0.1**0.5 * draw(4, (10, 100_000), 0.3, 100 / 3)).status == Status.NO_ESTIMATE).all()


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_rounding_to_half_the_noise_changes_little(estimator):
    z = draw(5, (10, 100_000))
    rounded = np.round(2 * z) / 2
    assert np.mean(rounded == 0) > 0.15
    np.testing.assert_allclose(np.stack(estimator(rounded).params), np.stack(estimator(z).params), rtol=0.06)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_degenerate_samples_get_a_status_and_spoil_nothing(quick_compiling, estimator):
    z = draw(0, (200, 30))
    clean = estimator(z)
    z[0], z[1], z[2, 5], z[3, 5] = 0, 3, np.nan, np.inf
    found = estimator(z)
    assert list(found.status[np.array([0, 2, 3])]) == [Status.CONSTANT, Status.NOT_FINITE, Status.NOT_FINITE]
    np.testing.assert_array_equal(np.stack(found.params)[:, 4:], np.stack(clean.params)[:, 4:])
    for result in (jax.tree.map(lambda leaf: leaf[1], found), estimator(np.array([3.0]))):
        assert result.status != Status.OK
        if not failed(result.status):
            np.testing.assert_allclose(result.params, (0, 0, 9), rtol=1e-6)
    noise = estimator(draw(1, (200, 30), 0))
    assert np.isfinite(np.stack(noise.params)[:, ~failed(noise.status)]).all()


@pytest.mark.long
def test_float32_holds_for_ten_million_samples_at_any_scale():
    z = draw(6, 10**7).astype(np.float32)
    count, *variances = references.by_sorting(z)
    with jax.enable_x64():
        best = np.array(mixture.ml(z.astype(float)).params)
    for scale in (1e-9, 1e9):
        units = np.array([1, scale**2, scale**2])
        found = np.array(mixture.mgml(z * np.float32(scale)).params) / units
        np.testing.assert_allclose(found, [count / len(z), *variances], rtol=1e-3)
    np.testing.assert_allclose(np.array(mixture.ml(z * np.float32(scale)).params) / units, best, rtol=1e-4)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_batch_vmap_and_loop_agree(quick_compiling, x64, estimator):
    z = draw(0, (200, 30))
    batch = np.stack(estimator(z).params)
    np.testing.assert_allclose(np.stack(jax.vmap(estimator)(z).params), batch, rtol=1e-9)
    np.testing.assert_allclose(np.array([estimator(row).params for row in z[:10]]).T, batch[:, :10], rtol=1e-7)
