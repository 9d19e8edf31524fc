"""The event table, from fits whose draws are known."""

import numpy as np

import jbg
from jbg.deconvolution.tally import Arrivals


def fit_of(draws, wavelet, length=200):
    """`draws` has, for each draw, each event's time, amplitude and misfit."""
    moments = np.zeros((len(Arrivals._fields), length))
    for time, amplitude, misfit in np.concatenate(draws):
        offset = time - round(time)
        moments[:, round(time)] += np.array([1, amplitude, amplitude**2, offset, offset**2, misfit, 0]) / len(draws)
    blank = jbg.Fit(*[None] * len(jbg.Fit._fields))
    return blank._replace(signal=np.zeros(length), wavelet=np.array(wavelet), arrivals=Arrivals(*moments))


def test_each_row_has_its_event_s_moments_however_widely_it_is_spread():
    rng = np.random.default_rng(0)
    wide, narrow = (
        rng.normal(mean, std, (400, 3))
        for mean, std in [([40, -2, 0.1], [4, 0.3, 0.01]), ([150.4, 1, 0], [0.2, 0.1, 0])]
    )
    draws = [[wide[k], narrow[k]] if k % 4 else [wide[k]] for k in range(400)]
    table = jbg.events(fit_of(draws, np.hanning(60)))
    events = wide, narrow[np.arange(400) % 4 > 0]
    np.testing.assert_allclose(
        [table[name] for name in ("time", "amplitude", "misfit")], np.transpose([e.mean(0) for e in events]), atol=1e-9
    )
    np.testing.assert_allclose(
        [table["time_std"], table["amplitude_std"]], np.transpose([e.std(0)[:2] for e in events])
    )
    np.testing.assert_allclose(table["probability"], [1, 0.75])


def test_no_sure_event_is_lost_and_rows_are_in_time_order():
    rng = np.random.default_rng(1)
    for _ in range(50):
        times = np.sort(rng.choice(np.arange(5, 195), 25, replace=False))
        amplitudes = rng.normal(size=25) * 10 ** rng.uniform(-3, 0, 25)
        table = jbg.events(fit_of([np.c_[times, amplitudes, np.zeros(25)]], np.hanning(rng.integers(3, 80))))
        np.testing.assert_array_equal(table["sample"], times)
        np.testing.assert_allclose(table["amplitude"], amplitudes)
