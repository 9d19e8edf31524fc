import jax
import numpy as np
import pytest
from jax.test_util import check_grads
from scipy import integrate, optimize, stats
from scipy.special import expit, logit

from jbg import Status, mixture
from tests import oracles
from tests.mixture.references import draw

TRUTH = mixture.Params(0.1, 100.0, 1.0)
KEYS = jax.random.split(jax.random.key(0), 2000)


def density(z, rate, spike_var, noise_var):
    return rate * stats.norm.pdf(z, 0, (spike_var + noise_var) ** 0.5) + (1 - rate) * stats.norm.pdf(
        z, 0, noise_var**0.5
    )


def test_the_information_and_the_bound_equal_numerical_integration():
    settings = np.array([TRUTH, (0.3, 1 / 0.3, 1), (0.01, 1e4, 0.01), (0.9, 30, 2), (0.1, 0.5, 1)])
    params = mixture.Params(*settings.T)
    found = mixture.fisher_information(params, 7), mixture.cramer_rao_bound(params, 7)
    for point, information, bound in zip(settings, *found, strict=True):
        z = np.geomspace(1e-8, 10 * point[1:].sum() ** 0.5, 20_001)
        slopes = np.array([density(z, *point + step) - density(z, *point - step) for step in np.diag(1e-5 * point)])
        slopes /= 2e-5 * point[:, None]
        exact = 14 * integrate.simpson(slopes[:, None] * slopes / density(z, *point), x=z)
        for ours, theirs in [(information, exact), (bound, np.linalg.inv(exact))]:
            scale = np.sqrt(np.outer(np.diag(theirs), np.diag(theirs)))
            np.testing.assert_allclose(ours / scale, theirs / scale, atol=1e-3)
    assert np.isnan(mixture.cramer_rao_bound(params._replace(rate=np.zeros(5)), 7)).all()


def test_corrected_mgml_s_standard_errors_are_its_scatter():
    truth = mixture.Params(0.1, 20.0, 1.0)
    found = mixture.corrected_mgml(mixture.sample(KEYS, truth, 10_000))
    scores = (np.array(found.params).T - truth) / np.array(found.standard_errors).T
    oracles.assert_mean_is(scores**2, 1)


def test_intervals_cover_in_the_paper_s_small_samples():
    found = mixture.ml_intervals(mixture.sample(KEYS, TRUTH, 70))
    covered = (np.array(found.lower).T <= TRUTH) & (np.array(found.upper).T >= TRUTH)
    assert covered.mean(0).min() > 0.93
    assert set(np.unique(found.status)) == {Status.OK, Status.BOUNDARY}


@pytest.mark.long
def test_intervals_end_where_the_profile_likelihood_has_fallen_by_the_cut(x64, quick_compiling):
    z = np.array([draw(3, 40), draw(4, 40), stats.norm.ppf(np.arange(0.5, 40) / 40), np.full(40, np.nan)])
    found, best = jax.device_get((mixture.ml_intervals(z, 0.9), mixture.ml(z)))
    assert found.status.tolist() == [Status.OK, Status.OK, Status.BOUNDARY, Status.NOT_FINITE]
    cut = stats.chi2.ppf(0.9, 1) / 2
    for row, held, ends in np.ndindex(2, 3, 2):
        point = np.array(best.params)[:, row]
        point[held] = found[ends][held][row]

        def loss(place, row=row, held=held, point=point):
            values = np.where(np.arange(3) == held, point, np.r_[expit(place[0]), np.exp(place[1:])])
            return -np.log(density(z[row], *values)).sum()

        profile = -optimize.minimize(loss, np.r_[logit(point[0]), np.log(point[1:])]).fun
        assert best.log_likelihood[row] - profile == pytest.approx(cut, abs=1e-3)
    assert [np.array(ends)[:2, 2].tolist() for ends in found[:2]] == [[0, 0], [1, np.inf]]
    fallen = best.log_likelihood[2] - np.log(density(z[2], 0, 0, found.upper.noise_var[2])).sum()
    assert fallen == pytest.approx(cut)
    check_grads(jax.jit(lambda z: mixture.ml_intervals(z)[:2]), (z[0],), 1, ["fwd"], eps=1e-4, rtol=1e-3, atol=1e-3)
