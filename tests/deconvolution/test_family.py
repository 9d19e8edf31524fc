"""A quick draw from the broad family. `experiments.robustness` makes a large one."""

import jax
import numpy as np
import pytest
from scipy import stats

import jbg
from experiments import family


@pytest.mark.long
def test_any_pulse_in_any_noise_with_any_fault_is_right_or_flagged():
    rng = np.random.default_rng(2027)
    drawn = [family.draw(rng) for _ in range(48)]
    traces, wavelets = (np.array([getattr(one, name) for one in drawn]) for name in ("trace", "wavelet"))
    given = jbg.deconvolve(jax.random.key(0), traces, wavelet=wavelets)
    blind = jbg.deconvolve(jax.random.key(0), traces[:12], family.TAPS)
    right = np.r_[family.f1_scores(drawn, given), family.f1_scores(drawn[:12], blind)] >= 0.8
    flagged = np.r_[given.status, blind.status] != jbg.Status.OK
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((given, blind)))
    for faults, share in [(~right, 0.04), (~right & ~flagged, 0.02), (right & flagged, 0.05)]:
        assert faults.sum() <= stats.binom.ppf(0.99, len(faults), share)
