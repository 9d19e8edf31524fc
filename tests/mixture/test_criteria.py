import jax
import numpy as np
import pytest
from scipy import stats

from jbg import mixture
from tests import oracles
from tests.mixture import references
from tests.mixture.references import draw

TRUTH = mixture.Params(0.1, 100.0, 1.0)


def test_the_three_criteria_are_one(x64):
    z, n = draw(0, (50, 20)), 20
    found = mixture.mgml(z)
    reached = mixture.criterion(z, found.spikes, found.params)
    np.testing.assert_allclose(mixture.profile_criterion(z).min(-1) + n + 2 * n * np.log(n), reached, 1e-11)
    np.testing.assert_allclose(n * (mixture.threshold_criterion(z, found.threshold) + 1), reached, 1e-11)


def test_criterion_and_likelihood_are_the_densities(x64):
    z, spikes = draw(1, 12), np.arange(12) % 3 == 0
    joint = stats.norm.logpdf(z, 0, np.sqrt(1 + 100 * spikes)).sum() + stats.bernoulli.logpmf(spikes, 0.1).sum()
    np.testing.assert_allclose(mixture.criterion(z, spikes, TRUTH), -2 * joint - 12 * np.log(2 * np.pi), 1e-12)
    np.testing.assert_allclose(mixture.log_likelihood(z, TRUTH), references.log_likelihood(z, 0.1, 101, 1)[0], 1e-12)
    np.testing.assert_allclose(mixture.log_likelihood(50 * z, TRUTH._replace(rate=0)), stats.norm.logpdf(50 * z).sum())


def test_samples_follow_the_mixture():
    z = np.asarray(mixture.sample(jax.random.split(jax.random.key(0), 400), TRUTH, 500))
    assert (
        stats.kstest(z.ravel(), lambda x: 0.1 * stats.norm.cdf(x, 0, 101**0.5) + 0.9 * stats.norm.cdf(x)).pvalue > 1e-3
    )
    oracles.assert_mean_is(np.mean(z[:, 1:] ** 2 * z[:, :-1] ** 2, 1), 11**2)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("z", lambda: mixture.mgml(np.ones((3, 0)))),
        ("min_spikes", lambda: mixture.mgml(np.ones(3), min_spikes=2)),
        ("spikes", lambda: mixture.criterion(np.ones(3), np.ones(4), TRUTH)),
        ("params.rate", lambda: mixture.log_likelihood(np.ones((2, 3)), TRUTH._replace(rate=np.ones(5)))),
        ("params", lambda: mixture.mgml_limit((0.1, 100, 1))),
        ("key", lambda: mixture.sample(0, TRUTH, 5)),
    ],
)
def test_bad_arguments_are_named(name, call):
    with pytest.raises(ValueError, match=name):
        call()
