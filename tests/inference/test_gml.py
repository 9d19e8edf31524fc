from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.test_util import check_grads

import jbg
from jbg import mixture
from jbg._backend import streams
from jbg._numerics import arrays
from jbg.inference import gml, sliding
from jbg.inference.window import SpikePrior
from tests import oracles
from tests.conftest import as_on

WAVELET = np.array([1.0, 0.8, 0.3])
TRACE = np.array([0.1, 1.2, 1.1, 0.5, 0.0, -0.4, -0.9, -0.2, 1.1, 0.6])
PARAMS = jbg.Params(WAVELET, 0.15, 1.0, 0.0, 0.1)


def test_with_one_tap_it_is_the_first_paper_s_criterion(x64):
    spikes = np.abs(TRACE) > 1
    expected = mixture.criterion(TRACE, spikes, mixture.Params(0.15, 1.0, 0.1))
    np.testing.assert_allclose(gml.criterion(TRACE, spikes, PARAMS._replace(wavelet=[1.0])), expected, 1e-12)


def test_log_joint_equals_dense_algebra(x64):
    params = PARAMS._replace(background_var=0.01)
    supports, logs, *_ = oracles.enumerate_supports(TRACE, params)
    np.testing.assert_allclose(gml.log_joint(TRACE, supports, params), logs, 1e-11)


@pytest.mark.parametrize("background_var", [0.0, 1e-3])
def test_local_search_ends_where_no_flip_or_swap_gains(x64, background_var):
    params = jbg.Params(oracles.ricker(11, 0.15), 0.06, 1.0, background_var, 0.01)
    traces = np.array([oracles.spiky(np.random.default_rng(s), params.wavelet, 50, 0.06, 0.1)[0] for s in range(6)])
    found, one = gml.local_search(traces, params), np.eye(60, dtype=bool)
    for trace, spikes, value in zip(traces, np.asarray(found.spikes), found.criterion, strict=True):
        swaps = [one[i] | one[j] for i in np.flatnonzero(spikes) for j in range(max(i - 3, 0), min(i + 4, 60))]
        neighbours = spikes ^ np.vstack([one, *(swaps if background_var == 0 else [])])
        np.testing.assert_allclose(gml.criterion(trace, spikes, params), value)
        assert gml.criterion(trace, np.resize(neighbours, (200, 60)), params).min() > value - 1e-9


def window_chains(trace, weights, params, chains, sweeps=1500):
    reach = len(params.wavelet) - 1
    prior = SpikePrior(jnp.log(params.rate / (1 - params.rate)), jnp.float32(params.spike_var), jnp.array(False))
    wavelet, precision = jnp.array(params.wavelet), arrays.pad(jnp.array(weights / params.noise_var), reach, reach)

    def sweep(seed, signal, step):
        residual = arrays.pad(trace - arrays.convolve(signal, wavelet), reach, reach)
        signal, _ = sliding.sweep(seed, step, signal, jnp.ones(len(signal), bool), residual, precision, wavelet, prior)
        return signal, signal

    def chain(key):
        return lax.scan(partial(sweep, streams.seed_of(key)), jnp.zeros(len(trace) + reach), jnp.arange(sweeps))[1][50:]

    return np.asarray(lax.map(chain, jax.random.split(jax.random.key(0), chains)))


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.inner
def test_window_moves_equal_enumeration(backend):
    weights = np.array([1, 1, 0, 1, 2, 1, 1, 0.5, 1, 1])
    _, _, probability, mean, variance = oracles.enumerate_supports(TRACE, PARAMS, weights)
    with as_on(backend):
        draws = window_chains(TRACE, weights, PARAMS, 48 if backend == "cpu" else 24)
    unseen = 4 / draws[..., 0].size  # a site this rare may never be drawn, and so show no scatter
    for values, exact in [(draws != 0, probability), (draws, mean), (draws**2, variance + mean**2)]:
        oracles.assert_mean_is(np.mean(values, 1), exact, slack=unseen)


@pytest.mark.long
def test_a_local_optimum_s_derivatives_hold_its_spikes(x64, quick_compiling):
    wavelet = np.array([1.0, -0.5])
    trace, _ = oracles.spiky(np.random.default_rng(0), wavelet, 12, 0.3, 0.1)
    search = jax.jit(lambda trace, params: gml.local_search(trace, params)[1:3])
    check_grads(search, (trace, jbg.Params(wavelet, 0.2, 1.0, 0.001, 0.01)), order=1, modes=["rev"], eps=1e-6)
