import jax
import numpy as np
import pytest
from scipy import integrate, stats

from jbg import Status, mixture
from tests.mixture.references import GL_LIMITS, MGML_LIMITS, TIES, draw


def numbers(estimate):
    return np.stack([estimate.threshold, *estimate.params], -1)


def at_10_db(rate, noise_var):
    rate = np.asarray(rate)
    return mixture.Params(rate, 10 * noise_var / rate, noise_var)


@pytest.mark.parametrize(("wide", "tolerance"), [(True, 1e-8), (False, 1e-3)])
def test_mgml_limit_matches_the_table(wide, tolerance):
    with jax.enable_x64(wide):
        found = mixture.mgml_limit(mixture.Params(*MGML_LIMITS[:, :3].T))
    np.testing.assert_allclose(numbers(found), MGML_LIMITS[:, 3:], rtol=tolerance)


def test_limit_jumps_across_the_tie_curve(x64):
    rate, spike_var, near, far = TIES.T
    for factor, expected in [(1 + 1e-6, near), (1 - 1e-6, far)]:
        params = mixture.Params(rate, factor * spike_var, 1.0)
        np.testing.assert_allclose(mixture.mgml_limit(params).threshold, expected, rtol=1e-4)
    np.testing.assert_array_equal(mixture.limit_minima(params), 2)
    np.testing.assert_array_equal(mixture.limit_minima(mixture.Params(0.38, np.logspace(-2, 10, 50), 1.0)), 1)


def test_gl_limit_matches_the_table_and_ends_where_it_should(x64):
    found = mixture.gl_limit(at_10_db(GL_LIMITS[:, 1], GL_LIMITS[:, 0]))
    np.testing.assert_allclose(numbers(found), GL_LIMITS[:, 2:], rtol=1e-6)
    ends = mixture.gl_limit(at_10_db([0.221, 0.223, 0.3, 0.4, 0.422, 0.424], np.array([0.1] * 4 + [1] * 2)))
    assert list(ends.status == Status.NO_ESTIMATE) == [False, True, True, True, False, True]


def test_inverse_undoes_the_limit_on_both_branches(x64):
    rate, spike_var = np.tile(TIES[:4, :2], (2, 1)).T
    truth = np.vstack([MGML_LIMITS[:, :3], np.c_[rate, spike_var * np.repeat([0.99, 1.01], 4), np.ones(8)]])
    found = mixture.invert_limit(mixture.mgml_limit(mixture.Params(*truth.T)).params)
    np.testing.assert_allclose(np.stack(found.params, 1), truth, rtol=1e-7)
    assert mixture.invert_limit(mixture.Params(0.5, 10.0, 1.0)).status == Status.NO_ESTIMATE


def test_correction_refuses_what_sampling_error_would_swamp():
    status = mixture.corrected_mgml(draw(0, (300, 1000), 0.1, 1.0)).status
    assert (status == Status.ILL_CONDITIONED).any()


@pytest.mark.parametrize("threshold", [1e-4, 0.3, 10.0, 900.0])
def test_limit_criterion_equals_quadrature(x64, threshold):
    def moment(power, *span):
        return 2 * integrate.quad(lambda z: z**power * stats.norm.pdf(z, 0, [101**0.5, 1]) @ [0.1, 0.9], *span)[0]

    spans = [(0, threshold**0.5), (threshold**0.5, 200)]
    expected = sum(moment(0, *span) * np.log(moment(2, *span) / moment(0, *span) ** 3) for span in spans)
    np.testing.assert_allclose(mixture.limit_criterion(threshold, mixture.Params(0.1, 100, 1)), expected, 1e-8)


def test_limits_at_the_edges_of_the_parameter_space(x64):
    np.testing.assert_allclose(mixture.limit_criterion([0, np.inf], mixture.Params(0.1, 100, 1)), np.log(11))
    found = mixture.mgml_limit(mixture.Params([0, 0.1, -1, 0.1], [5, 0, 5, np.nan], 2.0))
    assert list(found.status) == [Status.NO_SPIKES] * 2 + [Status.BAD_PARAMETERS] * 2
    np.testing.assert_array_equal(np.stack(found.params, 1)[:2], [[0, 0, 2]] * 2)
