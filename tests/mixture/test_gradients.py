import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from jbg import mixture
from tests.mixture.references import draw

pytestmark = pytest.mark.usefixtures("x64", "quick_compiling")
Z = draw(3, 40)
TRUTH = mixture.Params(0.1, 100.0, 1.0)
ESTIMATORS = [mixture.mgml, mixture.corrected_mgml, mixture.ml, mixture.gl]
SLOW_TO_COMPILE = [mixture.corrected_mgml, mixture.ml]
LIMITS = [mixture.mgml_limit, mixture.gl_limit, mixture.invert_limit]


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (lambda z, params: mixture.criterion(z, Z**2 > 9, params), (Z, TRUTH)),
        (mixture.profile_criterion, (Z,)),
        (lambda z: mixture.threshold_criterion(z, 9.0), (Z,)),
        (mixture.limit_criterion, (np.array([0.2, 10.0, 200.0]), TRUTH)),
        (mixture.log_likelihood, (Z, TRUTH)),
    ],
)
@pytest.mark.long
def test_criteria_to_second_order(function, args):
    check_grads(jax.jit(function), args, order=2, eps=1e-6)


@pytest.mark.parametrize(
    "estimator",
    [pytest.param(each, marks=pytest.mark.long) if each in SLOW_TO_COMPILE else each for each in ESTIMATORS],
)
def test_estimators_with_respect_to_the_data(estimator):
    assert estimator(Z).status == 0
    check_grads(jax.jit(lambda z: (estimator(z).params, estimator(z).threshold)), (Z,), order=1, eps=1e-5)


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.long
def test_limits_with_respect_to_the_parameters(limit):
    check_grads(jax.jit(lambda params: limit(params)[:2]), (TRUTH,), order=1, eps=1e-6)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.long
def test_no_nan_from_degenerate_neighbours_in_either_nesting(estimator):
    z = np.stack([Z, np.ones(40), np.zeros(40), np.linspace(-1, 1, 40), np.round(Z), np.full(40, np.nan)])

    def summary(z):
        return jnp.nansum(jnp.stack(estimator(z).params))

    inside = jax.jit(jax.vmap(jax.grad(summary)))(z)
    assert np.isfinite(inside).all()
    np.testing.assert_allclose(jax.jit(jax.grad(lambda z: jax.vmap(summary)(z).sum()))(z), inside, atol=1e-7)


@pytest.mark.parametrize(
    "function",
    [
        lambda params: mixture.log_likelihood(Z, params),
        lambda params: mixture.criterion(Z, np.zeros(40), params),
        lambda params: mixture.limit_criterion(3.0, params),
        lambda params: jnp.nansum(jnp.stack(mixture.mgml_limit(params).params)),
        lambda params: jnp.nansum(jnp.stack(mixture.gl_limit(params).params)),
    ],
)
def test_no_nan_at_rate_zero_or_zero_variance(function):
    params = mixture.Params(np.array([0, 0.1, 0]), np.array([100, 0.0, 0]), np.ones(3))
    assert np.isfinite(np.stack(jax.jit(jax.grad(lambda params: function(params).sum()))(params))).all()
