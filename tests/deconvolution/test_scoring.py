import jax
import numpy as np
import pytest

import jbg
from jbg.deconvolution.tally import Arrivals
from jbg.model import Simulation

WAVELET = np.array([0.4, -1.0, 0.6])


def fit_of(signal, wavelet, origin):
    """A fit that is certain of its events."""
    there = 1.0 * (signal != 0)
    arrivals = Arrivals(*[np.zeros_like(signal)] * len(Arrivals._fields))._replace(probability=there, amplitude=signal)
    blank = jbg.Fit(*[None] * len(jbg.Fit._fields))
    given = {"signal": signal, "spike_probability": there, "wavelet": wavelet, "arrivals": arrivals}
    return blank._replace(**given, origin=np.int32(origin), status=np.int32(0))


@pytest.mark.parametrize(("leading", "origin"), [(0, 0), (0, 2), (3, 4), (2, 0)])
def test_a_fit_is_scored_whatever_its_origin_shift_scale_and_length(leading, origin):
    sites = np.zeros(42)
    sites[[10, 20, 30]] = 2, -1, 0.5
    simulation = Simulation(np.convolve(sites, WAVELET, "valid"), sites, sites != 0, None)
    # The true echoes start at samples 8, 18 and 28. The last is found a sample late, and one more that is not there.
    signal = np.zeros(40)
    signal[np.array([8, 18, 29, 35]) - leading + origin] = -np.array([2, -1, 1e-4, 1e-4]) / 3
    fit = fit_of(signal, -3 * np.pad(WAVELET, (leading, 4 - leading)), origin)
    np.testing.assert_allclose(
        jbg.score(fit, simulation, WAVELET), (0.25 / 40, 0, 2, 2, 3, 4, 3, 6 / 7, 1, 0), atol=1e-6
    )
    assert jbg.score(fit, simulation, WAVELET, remove_shift=False).hits == (0 if leading else 2)


@pytest.mark.long
def test_a_replicate_gives_in_a_float32_study_what_it_gives_alone(quick_compiling):
    wavelet = np.pad(WAVELET, (0, 9))  # the shape that other tests compile
    params = jbg.Params(wavelet, 0.04, 1.0, 0.0, 5e-7)

    def replicate(key):
        data_key, fit_key = jax.random.split(key)
        simulation = jbg.simulate(data_key, params, 300)
        fit = jbg.deconvolve(fit_key, simulation.trace, wavelet=wavelet, origin=1)
        return {"noise_var": fit.params.noise_var, "scores": jbg.score(fit, simulation, params)}

    found = jbg.study.run(replicate, jax.random.key(0), 6)
    alone = replicate(jax.random.fold_in(jax.random.key(0), 4))
    np.testing.assert_allclose(found["noise_var"][4], alone["noise_var"], rtol=0.05)
    np.testing.assert_allclose(found["noise_var"], params.noise_var, rtol=0.35)
    assert found["scores"].f1.min() > 0.9 and found["scores"].mse_signal.max() < 1e-6
