import jax.numpy as jnp
import numpy as np
import pytest

from jbg.deconvolution import consensus
from jbg.deconvolution.tally import Tally
from tests.deconvolution import prior

pytestmark = pytest.mark.inner

RIGHT = np.eye(30)[10]
TURNED = -np.eye(30)[18]
SEEN = np.ones(30)


def tally_of(signal, variance=0.0):
    signal = jnp.asarray(signal)
    return Tally(signal, signal**2 + variance, *[None] * (len(Tally._fields) - 2))


@pytest.mark.parametrize(
    ("signals", "evidence", "mean", "disagreement"),
    [
        ([RIGHT, 1.2 * RIGHT, 0 * RIGHT], [50, 49, -np.inf], 1.1 * RIGHT, 0.04),
        ([TURNED, RIGHT, 0 * RIGHT], [10, 50, -np.inf], RIGHT, 2),
        ([TURNED, RIGHT, RIGHT], [10, 50, 49], RIGHT, 0),
        ([TURNED, RIGHT, TURNED], [10, 50, 10], RIGHT, 2),
        ([TURNED, RIGHT, RIGHT], [48, 50, 49], (TURNED + 2 * RIGHT) / 3, 2),
        ([np.nan * RIGHT, RIGHT, RIGHT], [-np.inf, 50, 49], RIGHT, 0),
    ],
    ids=["two agree", "one is stuck", "the best is seconded", "it is not", "two modes", "one failed"],
)
def test_stuck_chains_are_left_out_and_the_best_must_be_seconded(signals, evidence, mean, disagreement):
    chains = consensus.Outcome(tally_of(np.array(signals)), jnp.array(evidence, float), jnp.ones(3))
    found, gap = consensus.of(chains, SEEN)
    np.testing.assert_allclose(found.signal, mean, atol=1e-6)
    np.testing.assert_allclose(gap, disagreement, atol=1e-5)


def test_only_a_gap_beyond_the_chain_s_own_spread_calls_for_more_chains():
    assert consensus.differs(tally_of(RIGHT, 1e-3), TURNED, SEEN)
    assert not consensus.differs(tally_of(RIGHT, 0.1), TURNED, SEEN)
    assert not consensus.differs(tally_of(RIGHT), 1.01 * RIGHT, SEEN)


def test_chains_cannot_disagree_about_sites_that_the_data_do_not_see():
    # A pulse in the middle of a long wavelet leaves the first and the last sites unseen.
    problem = prior.problem_of(np.cos(np.arange(20)), np.ones(20), 11)
    visible = consensus.visibility(problem, jnp.eye(11)[5])
    np.testing.assert_array_equal(visible, np.pad(np.ones(20), 5))
    signals = np.array([RIGHT + 5 * np.eye(30)[0], RIGHT - 5 * np.eye(30)[29]])
    assert consensus.of(consensus.Outcome(tally_of(signals), jnp.zeros(2), jnp.ones(2)), visible)[1] == 0
    assert not consensus.differs(tally_of(signals[0]), signals[1], visible)
