"""Compiling takes seconds for each length, so most tests share traces of 300 samples and wavelets of 12 taps."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import jbg
from jbg import Status
from tests import oracles
from tests.conftest import quick_jit

KEY, N, TAPS = jax.random.key(0), 300, 12
WAVELET = np.array([0.25, -0.45, 0.7, 0.1, -0.35, -0.2, 0.25, 0, 0, 0, 0, 0])
WAVELET /= np.linalg.norm(WAVELET)
RICKER = oracles.ricker(31, 0.1)


def planted(seed, count, noise_std=0.03, wavelet=WAVELET, n=N):
    """Traces with plain spikes 20 or more apart, and the signal with each spike at its wavelet's first tap."""
    rng = np.random.default_rng(seed)
    places = np.arange(20, n - 40, 30)
    signal = np.zeros((count, n))
    for row in signal:
        row[places + rng.integers(0, 10, len(places))] = rng.choice([-1, 1], len(places)) * rng.uniform(
            0.6, 1.5, len(places)
        )
    return lfilter(wavelet, 1, signal) + noise_std * rng.normal(size=signal.shape), signal


def blind(traces, **options):
    return jax.device_get(jbg.deconvolve(KEY, traces, TAPS, **options))


def assert_finds(fit, signal, shift=2, faint=0.1, stray=0.2):
    """Every spike on its very sample. Noise may add `stray` events a trace, under this share of the largest."""
    table, (trace, sample) = jbg.events(fit), np.nonzero(signal)
    plain = np.abs(table["amplitude"]) > faint * np.abs(table["amplitude"]).max()
    np.testing.assert_array_equal([table["trace"][plain], table["sample"][plain]], [trace, sample + shift])
    assert np.sum(~plain) <= stray * len(signal)


def test_blind_finds_the_spikes_and_the_wavelet_under_a_loose_bound():
    traces, signal = planted(0, 6)
    fit = blind(traces)
    assert_finds(fit, signal)
    assert not fit.status.any()
    for wavelet, origin in zip(fit.wavelet, fit.origin, strict=True):
        np.testing.assert_allclose(np.roll(wavelet, 2 - origin), WAVELET, atol=0.04)
    np.testing.assert_allclose(np.roll(fit.signal, -2, 1), signal, atol=0.12)
    np.testing.assert_allclose(np.std(traces - fit.fitted, 1), 0.03, rtol=0.2)
    assert np.abs(fit.noise_ar).max() < 0.1
    np.testing.assert_allclose(np.roll(blind(traces, origin=0).signal[0], fit.origin[0])[20:], fit.signal[0, 20:])


def test_a_given_wavelet_keeps_its_scale_and_errors_are_honest():
    traces, signal = planted(1, 30)
    table = pd.DataFrame(jbg.events(jbg.deconvolve(KEY, traces, wavelet=-4 * WAVELET)))
    true = signal[table["trace"], table["sample"]] / -4
    scores = ((table["amplitude"] - true) / table["amplitude_std"])[true != 0]
    assert len(scores) == np.count_nonzero(signal)
    oracles.assert_mean_is(np.c_[scores, scores**2], [0, 1])


def four_with_one_noise_free():
    """The traces, and the signal of the first, which has no noise."""
    clean, signal = planted(8, 1, 0)
    return jnp.asarray(planted(2, 4)[0]).at[0].set(clean[0]), signal[0]


def test_batch_and_loop_agree_and_nothing_compiles_twice(compilations):
    traces, _ = four_with_one_noise_free()
    other = jnp.asarray(planted(3, 4)[0])
    keys = jax.random.split(KEY, 4)
    batch = blind(traces)
    compilations.clear()
    blind(other)
    assert not compilations
    looped = [jbg.deconvolve(key, trace, TAPS).signal for key, trace in zip(keys, traces, strict=True)]
    np.testing.assert_array_equal(looped, batch.signal)


@pytest.mark.long
def test_a_blind_vmap_agrees_with_the_batch_even_without_noise():
    traces, signal = four_with_one_noise_free()
    mapped = quick_jit(jax.vmap(lambda key, trace: jbg.deconvolve(key, trace, TAPS)))(jax.random.split(KEY, 4), traces)
    np.testing.assert_allclose(mapped.signal, blind(traces).signal, atol=1e-5)
    assert not mapped.status.any()
    np.testing.assert_allclose(np.roll(mapped.signal[0], -2), signal, atol=1e-3)


def test_bad_traces_get_a_status_and_leave_the_rest_alone():
    traces, _ = planted(3, 6)
    clean = blind(traces)
    traces[0], traces[1, 9], traces[2], traces[3] = 0, np.inf, np.nan, 5
    fit = blind(traces)
    assert list(fit.status) == [Status.CONSTANT, Status.NOT_FINITE, Status.TOO_FEW_SAMPLES, Status.CONSTANT, 0, 0]
    np.testing.assert_array_equal(fit.signal[4:], clean.signal[4:])
    assert set(jbg.events(fit)["trace"]) == {4, 5}
    assert jbg.deconvolve(KEY, traces[4], wavelet=0 * WAVELET).status == Status.BAD_PARAMETERS


def test_units_offsets_and_integers_give_the_same_events():
    traces, signal = planted(4, 2)
    for changed in (
        1e-9 * traces,
        1e9 * traces,
        traces + 1e9,
        np.rint(500 * traces).astype(">i2"),
        (traces * 500 + 2**30).astype(np.int32),
    ):
        fit = blind(changed)
        assert_finds(fit, signal)
        np.testing.assert_allclose(fit.baseline.mean(), np.median(changed), rtol=1e-6, atol=0.02 * np.ptp(changed))


def test_gaps_mutes_and_clipping_do_not_bend_the_estimates():
    traces, signal = planted(5, 4)
    traces += 3
    traces[0, 8::9] = np.nan
    traces[1, 190:], signal[1, 190:] = np.nan, 0
    traces[2, :45], traces[2, 280:], signal[2, :45] = 0, 0, 0
    traces[3] = np.clip(traces[3], 2.45, 3.55)
    fit = jax.device_get(jbg.deconvolve(KEY, traces, wavelet=WAVELET))
    assert_finds(fit, signal, shift=0)
    np.testing.assert_allclose(fit.signal, signal, atol=0.2)
    np.testing.assert_allclose(fit.params.noise_var, 0.03**2, rtol=0.35)


def test_drift_and_coloured_noise_are_found_and_shown():
    clean, signal = planted(6, 8, 0)
    drift = 7 + np.sin(np.arange(N) / 90)
    fit = blind(clean + drift + lfilter([0.03], [1, -0.7], np.random.default_rng(0).normal(size=clean.shape)))
    assert_finds(fit, signal)
    np.testing.assert_allclose(fit.noise_ar.sum(1).mean(), 0.7, atol=0.1)
    assert np.std(fit.baseline - drift) < 0.05


def test_noise_alone_has_no_events():
    white = np.random.default_rng(7).normal(size=(20, N))
    for fit in (blind(white), blind(lfilter([1], [1, -0.9], white)), jbg.deconvolve(KEY, white, wavelet=WAVELET)):
        assert len(jbg.events(fit)["trace"]) <= 1
        assert np.sum(fit.status == Status.NO_SPIKES) >= 19


def test_noise_free_data_give_the_spikes_without_x64():
    traces, signal = planted(8, 3, 0)
    traces[2, 45:], signal[2, 45:] = 0, 0
    fit = jax.device_get(jbg.deconvolve(KEY, traces, wavelet=WAVELET))
    assert fit.signal.dtype == np.float32 and not jax.config.jax_enable_x64 and not fit.status.any()
    np.testing.assert_allclose(fit.signal, signal, atol=1e-3)
    assert_finds(blind(traces[:2]), signal[:2])
    inside = quick_jit(lambda traces: jbg.deconvolve(KEY, traces, wavelet=WAVELET))(traces)
    assert not inside.status.any()
    np.testing.assert_allclose(inside.signal, signal, atol=1e-3)
    assert_finds(inside, signal, shift=0)


def test_probabilities_are_calibrated_under_a_band_limited_wavelet():
    rng = np.random.default_rng(9)
    traces, signals = map(
        np.array, zip(*(oracles.spiky(rng, RICKER, N, 0.05, 0.005**0.5) for _ in range(150)), strict=True)
    )
    probability = np.asarray(jbg.deconvolve(KEY, traces, wavelet=RICKER).spike_probability)[:, :-30]
    spikes = signals[:, 30:-30] != 0
    for low in np.arange(0, 1, 0.2):
        inside = (probability >= low) & (probability <= low + 0.2)
        # Neighbouring sites compete for one spike, so the traces are the independent draws.
        oracles.assert_mean_is(np.sum(inside * (spikes - probability), 1), 0)


def ricker_echoes(times, amplitudes, cycles=0.1):
    phase = (np.pi * cycles * (np.arange(N)[:, None] - times[:, None])) ** 2
    return (1 - 2 * phase) * np.exp(-phase) @ amplitudes


def known_ricker(traces):
    return jax.device_get(jbg.deconvolve(KEY, traces, wavelet=jbg.ricker(0.1), origin=15))


def test_arrivals_between_samples_are_timed_to_the_cramer_rao_bound_with_honest_errors():
    rng, amplitudes = np.random.default_rng(0), np.array([1, -1, 1, 1.0])
    times = np.array([50, 110, 170, 230]) + rng.uniform(-1, 1, (40, 4))
    table = jbg.events(known_ricker(ricker_echoes(times, amplitudes) + 0.02 * rng.normal(size=(40, N))))
    plain = np.abs(table["amplitude"]) > 0.2
    assert plain.sum() == times.size and (~plain).sum() <= 4 and (table["probability"][plain] > 0.99).all()
    slope = np.diff(ricker_echoes(np.array([[150.0], [150.001]]), np.ones(1)), axis=0) / 0.001
    errors = table["time"][plain] - times.ravel()
    scores = (
        errors / table["time_std"][plain],
        (table["amplitude"][plain] - np.tile(amplitudes, 40)) / table["amplitude_std"][plain],
    )
    oracles.assert_mean_is(np.square([errors * np.linalg.norm(slope) / 0.02, *scores]).T, 1)
    # Noise alone lends an echo a misfit of one squared score in its energy.
    energy = np.sum(jbg.ricker(0.1) ** 2) / 0.02**2
    assert table["misfit"][plain].mean() < 1 / energy and table["misfit"][plain].max() < 4**2 / energy


def test_a_few_clean_echoes_between_samples_are_never_told_as_pairs_on_the_grid():
    rng = np.random.default_rng(0)
    times = np.array([50, 110, 170, 230]) + rng.uniform(-1, 1, (150, 4))
    fit = known_ricker(ricker_echoes(times, np.ones(4)) + 0.01 * rng.normal(size=(150, N)))
    table = jbg.events(fit)
    np.testing.assert_allclose(table["time"][np.abs(table["amplitude"]) > 0.1], times.ravel(), atol=0.1)
    assert not fit.status.any()


def test_echoes_of_varying_shape_are_one_row_each_and_their_misfit_says_so():
    rng, cycles = np.random.default_rng(0), np.array([0.1, 0.108, 0.092, 0.085, 0.1])
    times = np.arange(40, 280, 55) + rng.uniform(-1, 1, (6, 5))
    clean = ricker_echoes(times, np.array([1, 0.8, -0.6, 0.5, 0.1]), cycles)
    fit = known_ricker(clean + 0.003 * rng.normal(size=clean.shape))
    table = jbg.events(fit)
    np.testing.assert_allclose(table["time"], times.ravel(), atol=0.1)
    np.testing.assert_allclose(table["amplitude"], np.tile([1, 0.8, -0.6, 0.5, 0.1], 6), atol=0.03)
    overlap = (2 * 0.1 * cycles / (0.1**2 + cycles**2)) ** 2.5  # of two Rickers
    np.testing.assert_allclose(table["misfit"], np.tile(1 - overlap**2, 6), atol=0.004)
    assert np.std(fit.fitted - clean) < 0.0015


def test_a_thin_layer_is_two_events_of_opposite_sign():
    rng = np.random.default_rng(1)
    tops = np.array([60, 150, 240]) + rng.uniform(-1, 1, (6, 3))
    times = np.sort(np.c_[tops, tops + 4.4])
    table = jbg.events(known_ricker(ricker_echoes(times, np.tile([1, -0.7], 3)) + 0.01 * rng.normal(size=(6, N))))
    np.testing.assert_allclose(table["time"], times.ravel(), atol=0.2)
    np.testing.assert_allclose(table["amplitude"], np.tile([1, -0.7], 18), atol=0.08)


def test_a_learned_wavelet_gives_what_the_blind_call_does():
    for shared in (False, True):
        traces, _ = planted(0, 30 if shared else 6)
        apart = jbg.deconvolve(KEY, traces, wavelet=jbg.learn_wavelet(KEY, traces, TAPS, shared=shared))
        chex.assert_trees_all_equal(apart, blind(traces, shared=shared))


def test_a_small_event_behind_every_large_one_is_kept():
    leaders = np.arange(20, 280, 40)
    signal = np.zeros(N)
    signal[leaders], signal[leaders + 7] = 1, 0.3
    trace = np.convolve(signal, jbg.ricker(0.1), "same") + 0.01 * np.random.default_rng(0).normal(size=N)
    table = jbg.events(jbg.deconvolve(KEY, trace, wavelet=jbg.ricker(0.1), origin=15))
    np.testing.assert_array_equal(table["sample"], np.flatnonzero(signal))


def test_a_gather_shares_one_wavelet_whatever_the_gains_and_the_dead_traces():
    traces, signal = planted(10, 30, np.geomspace(0.02, 0.1, 30)[:, None])
    traces *= np.geomspace(1e-3, 1e3, 30)[::-1, None]
    traces[0], signal[0] = 0, 0
    fit = blind(traces, shared=True)
    np.testing.assert_allclose(fit.wavelet[1:], np.tile(WAVELET, (29, 1)), atol=0.01)
    assert np.mean(np.roll(fit.spike_probability, -2, 1)[signal != 0] > 0.5) > 0.98


def test_positive_and_min_distance_are_part_of_the_inference():
    traces, signal = planted(11, 3)
    signal = np.abs(signal)
    echoed = -lfilter(WAVELET, 1, signal + 0.3 * np.roll(signal, 14, 1) * np.random.default_rng(0).random(N))
    fit = blind(echoed + traces - planted(11, 3, 0)[0], positive=True, min_distance=20)
    assert_finds(fit, signal)
    assert fit.signal.min() >= 0 and (fit.wavelet[:, 2] < -0.6).all()


def test_wild_samples_neither_make_events_nor_shape_the_wavelet():
    traces, signal = planted(12, 6)
    clean = traces.copy()
    traces[np.arange(6), [5, 77, 130, 201, 290, 10]] += [0.6, -8, 1e3, -9999, 1e30, 0]
    traces[5, 10:16] = 32767
    for fit, shift in [(blind(traces), 2), (jbg.deconvolve(KEY, traces, wavelet=WAVELET), 0)]:
        assert_finds(fit, signal, shift)
        assert not np.any(fit.status) and np.all(fit.explained > 0.95)
        np.testing.assert_allclose(np.std(clean - fit.fitted, 1), 0.03, rtol=0.25)


def test_lone_spikes_are_events_where_the_wavelet_is_one_too():
    lone = np.eye(TAPS)[0]
    traces, signal = planted(13, 5, wavelet=lone)
    assert_finds(blind(traces), signal, shift=0)
    assert_finds(jbg.deconvolve(KEY, traces, wavelet=lone), signal, shift=0)


def test_jumps_louder_noise_and_rounding_make_no_events():
    traces, signal = planted(14, 6)
    late, rng = np.arange(N) > 136, np.random.default_rng(0)
    jumps = np.outer([0.4, -3, 0, 0, 0, 0], late)
    traces += jumps
    traces[2:4] += 0.08 * rng.normal(size=(2, N)) * [late, ~late]
    traces[4:] = np.round(traces[4:] * 7) / 7
    fit = jax.device_get(jbg.deconvolve(KEY, traces, wavelet=WAVELET))
    assert_finds(fit, signal, shift=0, faint=0.3, stray=1)
    np.testing.assert_allclose(fit.baseline, jumps, atol=0.04)


def test_a_saturated_echo_has_its_true_size_and_is_marked_or_else_the_fit_is_poor():
    rng, amplitudes = np.random.default_rng(0), np.array([6, -0.7, 0.5])
    times = np.array([60, 150, 240]) + rng.uniform(-1, 1, (4, 3))
    railed = np.clip(ricker_echoes(times, amplitudes) + 0.02 * rng.normal(size=(4, N)), -1, 1)
    fit = known_ricker(railed + np.array([[0], [0], [0.003], [0.003]]) * rng.normal(size=(4, N)))
    # Nearly all of the first echo is on the rails, so a chain can stick on it.
    good = np.flatnonzero(fit.status != Status.POOR_FIT)
    table = pd.DataFrame(jbg.events(fit))
    table = table[table["trace"].isin(good)]
    assert len(good) >= 3
    np.testing.assert_allclose(table["time"], times[good].ravel(), atol=0.15)
    np.testing.assert_allclose(table["amplitude"], np.tile(amplitudes, len(good)), rtol=0.15)
    assert list(table["clipped"]) == [True, False, False] * len(good)


def test_a_dense_background_is_in_the_signal_and_not_in_the_events():
    rng, wavelet = np.random.default_rng(0), jbg.ricker(0.1)
    design = oracles.design(wavelet, N)
    traces = 0.3 * rng.normal(size=(12, N + 30)) @ design.T + 0.05 * rng.normal(size=(12, N))
    fit = known_ricker(traces)
    assert len(jbg.events(fit)["time"]) <= 1 and np.sum(fit.status == Status.NO_SPIKES) >= 11
    oracles.assert_mean_is(np.log(np.c_[fit.params.background_var, fit.params.noise_var]), np.log([0.09, 0.05**2]))
    wiener = traces @ np.linalg.solve(design @ design.T + 0.05**2 / 0.09 * np.eye(N), design)
    assert np.linalg.norm(fit.signal - wiener[:, 15:-15]) < 0.15 * np.linalg.norm(wiener)
    energies = [np.sum((traces - values) ** 2, 1) for values in (fit.fitted, fit.baseline)]
    np.testing.assert_allclose(fit.explained, 1 - energies[0] / energies[1], atol=1e-4)


def test_a_decay_may_outlast_the_length_that_is_given():
    _, signal = planted(15, 3, 0)
    response = np.exp(-np.arange(N) / 40) - np.exp(-np.arange(N) / 1.2)
    traces = lfilter(response, 1, signal) + 0.02 * np.random.default_rng(0).normal(size=signal.shape)
    fit = blind(traces, origin="onset")
    lags = jbg.events(fit)["time"] - np.nonzero(signal)[1]
    assert np.ptp(lags) < 1.5
    # The response is still 0 at its spike, and has begun a sample later.
    np.testing.assert_allclose(lags, 1, atol=1)
    np.testing.assert_allclose(-1 / np.log(fit.decay), 40, rtol=0.1)


def test_positive_decays_too_faint_to_list_still_show_in_the_signal():
    rng = np.random.default_rng(0)
    firing = 1.0 * (rng.random((4, N)) < 0.3)
    traces = lfilter([1], [1, -0.8], firing) + 0.5 * rng.normal(size=firing.shape)
    fit = blind(traces, positive=True, min_distance=20, origin="onset")
    assert fit.signal.min() >= 0
    smooth = lfilter(np.hanning(7), 1, [fit.signal, firing])
    assert np.corrcoef(smooth.reshape(2, -1))[0, 1] > 0.5


@pytest.mark.long
def test_a_bursting_cell_is_neither_called_quiet_nor_given_its_bursts_for_a_rise(data):
    """Two cells at 30 Hz, in which electrodes found 232 and 126 spikes."""
    traces = np.tile(np.load(data / "calcium_cells.npz")["traces"][4:6], (4, 1))
    fit = jax.device_get(jbg.deconvolve(KEY, traces, 90, positive=True, origin="onset"))
    assert np.all(fit.spike_probability.sum(1) > 50)
    assert np.all(np.argmax(fit.wavelet, 1) - fit.origin < 20)


def test_a_wrong_wavelet_is_a_poor_fit():
    traces, _ = planted(16, 8, 0.01)
    status = jbg.deconvolve(KEY, traces, wavelet=WAVELET[::-1]).status
    assert np.all(status != Status.OK) and np.mean(status == Status.POOR_FIT) > 0.5


def test_known_noise_is_taken_as_it_is():
    traces, signal = planted(17, 4, np.array([[0.02], [0.03], [0.04], [0.05]]))
    variances = np.array([0.02, 0.03, 0.04, 0.05]) ** 2
    fit = blind(traces, noise_var=variances, noise_order=2)
    assert_finds(fit, signal, faint=0.2, stray=0.25)
    np.testing.assert_allclose(fit.params.noise_var, variances, rtol=1e-4)
    assert fit.noise_ar[:, :2].all() and not fit.noise_ar[:, 2:].any()


@pytest.mark.long
def test_short_traces_borrow_their_gather_s_colour_and_rate():
    clean, signal = planted(18, 30, 0)
    traces = clean + lfilter([0.03], [1, -0.9, 0.5], np.random.default_rng(0).normal(size=clean.shape))
    traces[:15, 40:] = np.nan
    alone, shared = (jbg.deconvolve(KEY, traces, wavelet=WAVELET, shared=shared) for shared in (False, True))
    colours = [np.mean((np.asarray(fit.noise_ar[:15, :2]) - np.array([0.9, -0.5])) ** 2) for fit in (alone, shared)]
    assert colours[1] < colours[0] / 4
    assert np.std(shared.params.rate[:15]) < np.std(alone.params.rate[:15]) / 2


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("wavelet_length", {}),
        ("wavelet_length", {"wavelet_length": 5, "wavelet": WAVELET}),
        ("wavelet_length", {"wavelet_length": 2.5}),
        ("wavelet_length", {"wavelet_length": 51}),
        ("wavelet", {"wavelet": np.ones((2, 5))}),
        ("wavelet", {"wavelet": np.ones(1025)}),
        ("origin", {"wavelet_length": 5, "origin": 5}),
        ("origin", {"wavelet_length": 5, "origin": "peak"}),
        ("min_distance", {"wavelet_length": 5, "min_distance": -1}),
        ("effort", {"wavelet_length": 5, "effort": 0}),
        ("noise_var", {"wavelet_length": 5, "noise_var": 0}),
        ("noise_var", {"wavelet_length": 5, "noise_var": [1.0, 2.0]}),
        ("noise_order", {"wavelet_length": 5, "noise_order": 9}),
        ("positive", {"wavelet_length": 5, "positive": "yes"}),
    ],
)
def test_bad_options_are_named(name, options):
    with pytest.raises(ValueError, match=name):
        jbg.deconvolve(KEY, np.ones((3, 50)), **options)


def test_traces_in_columns_are_refused_under_a_longer_wavelet():
    with pytest.raises(ValueError, match="last axis"):
        jbg.deconvolve(jax.random.key(0), np.ones((200, 10)), wavelet=jbg.ricker(0.1))
