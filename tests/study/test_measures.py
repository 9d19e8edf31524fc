import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jbg
from jbg import Status, study
from tests import oracles

KEY = jax.random.key(7)


def two_estimators(key, shift=0.0):
    """Of a mean of 0: one of variance 1 with errors that are too small, and one that is biased and fails."""
    x, y, z = jax.random.normal(key, (3,))
    plain = {"mu": x + shift, "standard_errors": {"mu": jnp.abs(y)}, "status": Status.OK}
    shrunk = {"mu": x / 2 + 0.5, "lower": {"mu": x - 1}, "upper": {"mu": x + 1}, "status": jnp.where(z > 1, 14, 0)}
    return {"plain": plain, "shrunk": shrunk}


EXACT = {
    ("plain", "bias"): 0,
    ("plain", "mse"): 1,
    ("plain", "empirical_se"): 1,
    ("plain", "model_se"): 1,
    ("plain", "coverage"): 2 * stats.cauchy.cdf(1.959964) - 1,
    ("plain", "quantile_0.25"): stats.norm.ppf(0.25),
    ("shrunk", "bias"): 0.5,
    ("shrunk", "mse"): 0.5,
    ("shrunk", "empirical_se"): 0.5,
    ("shrunk", "coverage"): 2 * stats.norm.cdf(1) - 1,
    ("shrunk", "failed"): stats.norm.sf(1),
    ("shrunk", "mean_difference"): 0.5,
    ("shrunk", "mse_difference"): -0.5,
}


def measures(results):
    table = study.table(study.summary_of(results, {"mu": 0}), quantiles=[0.25], versus="plain")
    return table.set_index(["estimator", "measure"]).loc[list(EXACT)]


def test_measures_agree_with_closed_forms_and_their_errors_cover():
    results = study.run(two_estimators, KEY, 400_000)
    whole = measures(results)
    np.testing.assert_array_less(np.abs(whole.value - list(EXACT.values())), 4 * whole.error)
    errors = whole.error * np.sqrt(whole["count"])
    closed = {"bias": 1, "mse": 2**0.5, "empirical_se": 0.5**0.5, "quantile_0.25": 0.1875**0.5 / stats.norm.pdf(0.6745)}
    np.testing.assert_allclose(errors["plain"][list(closed)], list(closed.values()), rtol=0.06)
    assert errors["shrunk", "mean_difference"] == pytest.approx(0.5, rel=0.01)
    assert whole["count"]["shrunk", "mse_difference"] == np.sum(results["shrunk"]["status"] == 0)

    parts = [measures(jax.tree.map(lambda leaf, k=k: leaf[k::400], results)) for k in range(400)]
    covered = [np.abs(part.value - list(EXACT.values())) < 1.96 * part.error for part in parts]
    oracles.assert_mean_is(covered, 0.95)


def test_streamed_measures_equal_kept_ones_and_a_truth_is_not_its_error_s():
    streamed = study.summarize(two_estimators, KEY, 1000, 37, truth={"mu": 0})
    kept = study.summarize(two_estimators, KEY, 1000, truth={"mu": 0}, keep=True)
    np.testing.assert_allclose(*(study.table(one)[["value", "error", "count"]] for one in (streamed, kept)), rtol=1e-9)
    assert np.isnan(streamed.statistics["plain.standard_errors.mu"].bias)
    with pytest.raises(ValueError, match="keep=True"):
        study.table(streamed, versus="plain")


def test_a_ratio_of_sums_has_the_error_of_a_binomial_share():
    rng = np.random.default_rng(0)
    spikes = rng.poisson(6, 50_000)
    results = {"hits": rng.binomial(spikes, 0.8), "spikes": spikes}
    row = study.table(study.summary_of(results), ratios={"share": ("hits", "spikes")}).iloc[-1]
    assert row.value == pytest.approx(results["hits"].sum() / spikes.sum())
    assert row.error == pytest.approx(np.sqrt(0.16 / spikes.sum()), rel=0.02)


def test_functions_are_factors_that_can_be_paired_and_plotted():
    def replicate(key, estimator, scale):
        return {"mu": estimator(scale * jax.random.normal(key, (9,)))}

    grid = {"estimator": [jnp.mean, jnp.median], "scale": [2.0, 1.0]}
    table = study.table(study.sweep(replicate, KEY, 4000, grid, truth={"mu": 0}, keep=True), versus="mean")
    gap = table.query("measure == 'mse_difference' and scale == 1").squeeze()
    assert gap.estimator == "median" and abs(gap.value - (0.1661 - 1 / 9)) < 4 * gap.error
    (ax,) = jbg.plot.measure(table, "mse", "scale").axes
    assert [text.get_text() for text in ax.get_legend().texts] == ["mean", "median"]
    np.testing.assert_allclose(ax.containers[0][0].get_xydata(), [[1, 1 / 9], [2, 4 / 9]], rtol=0.1)
    with pytest.raises(ValueError, match="one name"):
        study.sweep(replicate, KEY, 4, grid | {"estimator": [lambda x: x[0], lambda x: x[1]]})


@pytest.mark.parametrize("keep", [False, True])
def test_a_study_stops_where_its_key_says_whatever_the_chunks_and_checkpoints(tmp_path, keep):
    def bias(error, chunk_size, checkpoint=None, most=5000):
        until = study.Until("bias", "mu", error)
        summary = study.summarize(
            two_estimators, KEY, most, chunk_size, checkpoint, truth={"mu": 0}, keep=keep, until=until
        )
        return summary.measures["plain.mu"]["bias"]

    found = bias(0.025, None)
    assert 0.025 / 1.2**0.5 < found.error <= 0.025
    bias(0.05, 70, tmp_path / "c.npz")
    for _ in range(2):
        np.testing.assert_allclose(bias(0.025, 70, tmp_path / "c.npz"), found, rtol=1e-6)
    with pytest.warns(UserWarning, match="not reached in 300"):
        bias(0.025, 70, most=300)
