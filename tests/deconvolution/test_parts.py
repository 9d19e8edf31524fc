"""Each part of the step, and of what is read off it, against an answer found another way."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal, special, stats

from jbg.deconvolution import (
    baseline,
    caution,
    colour,
    density,
    echoes,
    levels,
    model,
    noise,
    planning,
    population,
    repairs,
    sweep,
    tally,
    wavelet,
    wavelet_prior,
    window,
)
from jbg.deconvolution.model import MODES, MOST_ORDER, Event, Kind, Rules
from tests import oracles
from tests.deconvolution import prior

pytestmark = [pytest.mark.inner, pytest.mark.usefixtures("quick_compiling")]

NO, YES = jnp.array(False), jnp.array(True)
AGES = np.arange(-20.0, 21)


def burst(age):
    return np.cos(2 * np.pi * age / 7) * np.exp(-((age / 5) ** 2))


NORM = np.linalg.norm(burst(AGES))
BURST = burst(AGES) / NORM


def burst_shapes():
    return echoes.shapes_of(jnp.array(BURST), echoes.geometry_of(jnp.array(BURST), jnp.zeros(())), jnp.zeros(()))


def event(kind, delay=0.0, stretch=0.0, coefficients=(1.0,)):
    return Event(
        jnp.int32(kind),
        jnp.array(delay),
        jnp.array(stretch),
        jnp.int32(0),
        jnp.pad(jnp.array(coefficients), (0, MODES - len(coefficients))),
    )


def fitted(trace, taps, placed, rigid, whitener=(1.0,), variance=0.04, seen=None, decay=0.0, rail=0.0):
    """A problem, and a state with these events by site."""
    problem = prior.problem_of(trace, np.ones(len(trace)) if seen is None else seen, len(taps), rail)
    state = prior.blank_state(problem, taps, rigid, decay)
    events = state.events
    for site, one in placed.items():
        events = jax.tree.map(lambda field, value, site=site: field.at[site].set(value), events, one)
    whitener = jnp.pad(jnp.array(whitener), (0, MOST_ORDER + 1 - len(whitener)))
    state = state._replace(
        events=events,
        spike_var=jnp.array(2.0),
        noise=state.noise._replace(whitener=whitener, variance=jnp.array(variance)),
    )
    return problem, prior.completed(problem, state)


def evenly(count):
    return (jnp.arange(count) + 0.5) / count


def test_modes_are_the_wavelet_and_its_slopes_at_any_time_and_stretch(x64):
    shapes = burst_shapes()
    geometry, margin = jax.device_get(shapes.geometry), echoes.margin(len(BURST))
    age = (np.arange(-20.0 - margin, 21 + margin) - 0.3) / np.exp(0.2)

    def slope(function):
        return (function(age - 1e-5) - function(age + 1e-5)) / 2e-5

    def quadrature(age):
        return np.sin(2 * np.pi * age / 7) * np.exp(-((age / 5) ** 2))

    expected = {
        model.WAVELET_MODE: (burst(age), 2e-4),
        model.DELAY_MODE: (slope(burst) / geometry.frequency, 0.02),
        model.STRETCH_MODE: (age * slope(burst) / geometry.stretch_gain, 0.02),
        model.PHASE_MODE: (quadrature(age), 0.01),
        model.ATTENUATION_MODE: (slope(quadrature) / geometry.frequency, 0.02),
        MODES - 1: (burst(age - model.CLOUD_PLACES[-1] * geometry.spacing), 2e-4),
    }
    for index, (values, tolerance) in expected.items():
        np.testing.assert_allclose(
            NORM * echoes.mode(shapes, event(Kind.LOOSE, 0.3, 0.2), index), values, atol=tolerance
        )
    for index in range(MODES):
        assert np.linalg.norm(echoes.mode(shapes, event(Kind.LOOSE), index)) == pytest.approx(1, abs=0.05)


def test_echoes_on_the_grid_are_a_convolution(x64):
    taps, spikes = np.array([0.6, -0.8, 0.0]), np.zeros(14)
    spikes[[0, 5, 13]] = 1, -2, 3
    _, state = fitted(
        np.arange(12.0), taps, {k: event(Kind.ON_GRID, coefficients=[spikes[k]]) for k in (0, 5, 13)}, True
    )
    np.testing.assert_allclose(state.echoes[MOST_ORDER:], np.convolve(spikes, taps, "valid"), atol=1e-12)


def test_a_reading_is_the_matched_filter_s_peak(x64):
    shapes = burst_shapes()
    one = event(Kind.LOOSE, 0.2, 0.1, [-2.0, 0.3, 0.1, 0.2, 0.1])
    echo, margin = np.asarray(echoes.echo(shapes, one)), echoes.margin(len(BURST))
    times = np.linspace(-1, 1, 4001)
    age = np.arange(-20.0 - margin, 21 + margin) - times[:, None]
    atoms = burst(age / np.exp(0.1)) / NORM
    best = np.argmin(atoms @ echo)
    rigid = burst(age[best])
    misfit = 1 - (rigid @ echo) ** 2 / (rigid @ rigid) / (echo @ echo)
    expected = times[best], atoms[best] @ echo / (atoms[best] @ atoms[best]), misfit
    np.testing.assert_allclose(tally.read(shapes, one), expected, atol=4e-3)


def test_the_baseline_s_draw_is_the_dense_gaussian_s(x64):
    rng, length, whitener = np.random.default_rng(0), 45, np.array([1, -0.5, 0.2])
    seen = 1.0 * (rng.random(length) > 0.1)
    problem, state = fitted(
        0.004 * np.arange(length) + 0.2 * rng.normal(size=length), [1.0], {}, True, whitener, seen=seen
    )
    knots, trace = state.baseline.knots.shape[1], jnp.pad(problem.trace[0], (MOST_ORDER, 0))

    def predictions(values):
        moved = state._replace(baseline=state.baseline._replace(knots=values[None]))
        return jax.vmap(lambda sample: prior.predicted(moved, trace, sample))(jnp.arange(length))

    rows = np.flatnonzero(seen)
    design = np.asarray(jax.jacobian(predictions)(jnp.zeros(knots)))[rows]
    data = np.asarray(problem.trace[0] - predictions(jnp.zeros(knots)))[rows]
    priors = [
        prior.PRIORS.offset_var + variance * np.minimum.outer(range(knots), range(knots))
        for variance in model.DRIFT_VARS
    ]
    totals = [design @ covariance @ design.T + 0.04 * np.eye(len(rows)) for covariance in priors]
    chances = special.softmax(
        np.log(model.DRIFT_WEIGHTS) + [stats.multivariate_normal.logpdf(data, cov=total) for total in totals]
    )

    @jax.jit
    def draw(uniform, normal):
        return baseline.draw(problem, state, noise.whitened_data(problem, state), uniform, normal[None], NO, YES)

    drifts = jax.vmap(draw, (0, None))(evenly(2000), jnp.zeros(knots)).drift
    np.testing.assert_allclose(np.bincount(drifts, minlength=len(chances)) / 2000, chances, atol=1e-3)
    for drift in (0, 5):
        uniform = np.cumsum(chances)[drift] - chances[drift] / 2
        gain = priors[drift] @ design.T @ np.linalg.inv(totals[drift])
        mean = draw(uniform, jnp.zeros(knots))
        root = np.array([draw(uniform, unit).knots[0] - mean.knots[0] for unit in jnp.eye(knots)])
        np.testing.assert_allclose(mean.knots[0], gain @ data, atol=1e-9)
        np.testing.assert_allclose(root.T @ root, priors[drift] - gain @ design @ priors[drift], atol=1e-9)
        np.testing.assert_allclose(mean.log_volume, -np.linalg.slogdet(totals[drift] / 0.04)[1] / 2)


def test_the_colour_s_draw_is_the_dense_regression_s(x64):
    trace = signal.lfilter([0.2], [1, -0.5, 0.25], np.random.default_rng(0).normal(size=60))
    problem, state = fitted(trace, [0.8, 0.6], {}, True)
    lagged = np.array([np.r_[np.zeros(lag), trace[:-lag]] for lag in range(1, MOST_ORDER + 1)])
    logs = [
        stats.multivariate_normal.logpdf(trace, cov=0.04 * np.eye(60) + lagged[:order].T @ lagged[:order])
        for order in range(MOST_ORDER + 1)
    ]
    backgrounds = [prior.background_whitener([0.8, 0.6], strength) for strength in model.BACKGROUNDS]
    logs += [stats.norm.logpdf(signal.lfilter(whitener, 1, trace), scale=0.2).sum() for whitener in backgrounds]
    drawn = jax.vmap(lambda uniform: colour.draw(problem, state, uniform, jnp.zeros(MOST_ORDER), NO, NO))(evenly(2000))
    np.testing.assert_allclose(
        np.bincount(drawn.colour, minlength=len(logs)) / 2000, special.softmax(logs + np.log(prior.COLOURS)), atol=1e-3
    )
    mean = np.linalg.solve(lagged[:2] @ lagged[:2].T + 0.04 * np.eye(2), lagged[:2] @ trace)
    np.testing.assert_allclose(
        drawn.whitener[drawn.colour == 2][0], np.r_[1, -mean, np.zeros(MOST_ORDER - 2)], atol=1e-12
    )
    np.testing.assert_allclose(drawn.whitener[drawn.colour == MOST_ORDER + 3][0], backgrounds[2], atol=1e-12)


@pytest.mark.parametrize("score", [-1.0, 1.5, 6.0])
def test_a_sample_on_a_rail_is_drawn_from_its_normal_beyond_the_rail(x64, score):
    whitener, rail = np.array([1, -0.6]), -1.0 * (np.arange(5) == 2)
    trace = np.array([0.1, 0.3, 0, -0.1, 0.2])
    mean, deviation = 0.6 * (trace[1] + trace[3]) / (1 + 0.6**2), 0.2 / np.sqrt(1 + 0.6**2)
    trace[2] = mean - score * deviation
    problem, state = fitted(trace, [1.0], {}, True, whitener, rail=rail)
    errors = noise.innovations(problem, state)
    seeds = jax.random.key_data(jax.random.split(jax.random.key(0), 2000))
    drawn = jax.vmap(lambda seed: repairs.draw(problem, state, errors, seed, YES, NO, jnp.inf))(seeds)
    scores = (mean - drawn.repairs.values[:, 2]) / deviation
    assert stats.kstest(scores, stats.truncnorm(score, np.inf).cdf).pvalue > 1e-3
    np.testing.assert_allclose(drawn.errors, signal.lfilter(whitener, 1, drawn.repairs.values), atol=1e-12)


def test_a_tail_is_a_long_wavelet_to_the_echoes_the_windows_and_the_sweep(x64):
    rng, decay, whitener = np.random.default_rng(0), 0.98, [1, -0.5]
    taps = np.array([0.0, 0.4, 0.6, 0.5, 0.48]) / np.linalg.norm([0.4, 0.6, 0.5, 0.48])
    design = oracles.design(np.r_[taps, taps[-1] * decay ** np.arange(1, 900)], 900)[:, -904:]
    # The sweep passes over most windows between the last two.
    trace = design[:, [20, 90, 800]] @ [1.0, 2.0, -1.5] + 0.2 * rng.normal(size=900)
    seen = 1.0 * (rng.random(900) > 0.05)
    placed = {20: event(Kind.ON_GRID, coefficients=[0.7])}
    problem, state = fitted(trace, taps, placed, True, whitener, seen=seen, decay=decay)
    np.testing.assert_allclose(state.echoes[MOST_ORDER:], 0.7 * design[:, 20], atol=1e-9)

    medium = window.cut(window.medium_of(state, 48), 18)
    column = window.whitened(medium, 2, echoes.mode(state.shapes, placed[20], model.WAVELET_MODE, window.extra(medium)))
    np.testing.assert_allclose(medium.roots * window.copy_at(medium, 2), column, atol=1e-9)
    assert column @ column == pytest.approx(seen @ signal.lfilter(whitener, 1, design[:, 20]) ** 2 / 0.04)

    @jax.jit
    def climb(state, seed):
        manner = planning.Manner(anneals=YES, greedy=YES, reluctance=0.0)
        swept = sweep.sweep(Rules(), problem, state, noise.innovations(problem, state), seed, evenly(3), manner)
        return prior.completed(problem, state._replace(events=swept.events)), swept.errors

    for seed in jax.random.key_data(jax.random.split(jax.random.key(0), 4)):
        before = density.log_likelihood(problem, state)
        state, errors = climb(state, seed)
        np.testing.assert_allclose(errors, seen * noise.innovations(problem, state), atol=1e-9)
        assert density.log_likelihood(problem, state) > before - 20
    assert state.listed.length >= 3


def test_the_levels_draws_equal_enumeration(x64):
    trace = 0.2 * np.random.default_rng(0).normal(size=21) * np.repeat([1.5, 3, 1.5], 8)[:21]
    problem, state = fitted(trace, [1.0], {}, False)
    paths = np.array(list(itertools.product(range(len(model.LEVELS)), repeat=3)))
    ends = np.pad(paths, [(0, 0), (1, 1)])
    logs = stats.norm.logpdf(trace, scale=0.2 * np.repeat(model.LEVELS[paths], 8, 1)[:, :21] ** 0.5).sum(1)
    exact = special.softmax(logs + np.log(model.LEVEL_STEPS[ends[:, :-1], ends[:, 1:]]).sum(1)) @ paths

    def advance(old, uniform):
        now = state._replace(noise=state.noise._replace(levels=old))
        return (levels.draw(now, jnp.array(trace), uniform[0], uniform[1:], NO, 1.0),) * 2

    uniforms = jax.random.uniform(jax.random.key(0), (40, 2000, 4))
    drawn = jax.vmap(lambda uniform: jax.lax.scan(advance, state.noise.levels, uniform)[1])(uniforms)
    oracles.assert_mean_is(np.mean(drawn[:, 200:], 1), exact)


def test_the_spike_variance_s_draws_equal_quadrature(x64):
    amplitudes = {1: 0.5, 4: -1.2, 7: 14.0}
    problem, state = fitted(
        np.arange(9.0), [1.0], {site: event(Kind.TIMED, coefficients=[a, 0.1]) for site, a in amplitudes.items()}, False
    )
    logs = np.linspace(-5, 8, 2000)
    deviations = np.sqrt(np.exp(logs)[:, None] * model.SIZES)
    shares = np.array([0, model.ALIKE_SHARE])[:, None, None]
    by_size = [
        model.SIZE_WEIGHTS
        * ((1 - shares) * stats.rayleigh.pdf(abs(a) / deviations) + shares * prior.ALIKE.pdf(abs(a) / deviations))
        / deviations
        * stats.norm.pdf(0.1, scale=model.SLOPE_DEVIATION * deviations)
        for a in amplitudes.values()
    ]
    weights = stats.invgamma.pdf(np.exp(logs), 3, scale=4) * np.exp(logs) * np.prod(np.sum(by_size, -1), 0)
    weights *= [[1 - model.ALIKE_CHANCE], [model.ALIKE_CHANCE]]
    size = by_size[2] @ np.arange(len(model.SIZES)) / by_size[2].sum(-1)
    exact = [np.sum(values * weights) / weights.sum() for values in (logs, logs**2, size, np.array([[0], [1]]))]

    def advance(state, key):
        state = population.update(
            Rules(),
            problem,
            state,
            jax.random.key_data(key),
            jax.random.uniform(jax.random.fold_in(key, 0), (3,)),
            NO,
            NO,
        )
        return state, jnp.array(
            [jnp.log(state.spike_var), jnp.log(state.spike_var) ** 2, state.events.size[7], state.alike]
        )

    drawn = jax.lax.map(
        lambda keys: jax.lax.scan(advance, state, keys)[1], jax.random.split(jax.random.key(0), (30, 500))
    )
    oracles.assert_mean_is(np.mean(drawn[:, 20:], 1), exact)


def test_the_wavelet_s_steps_reach_least_squares(x64):
    rng, taps = np.random.default_rng(0), np.array([0.2, 0.7, -0.6, 0.3, 0.1])
    trace, spikes = oracles.spiky(rng, taps, 80, 0.1, 0.1)
    placed = {site: event(Kind.ON_GRID, coefficients=[spikes[site]]) for site in np.flatnonzero(spikes)}
    problem, state = fitted(trace, np.full(5, 5**-0.5), placed, True)
    improve = jax.jit(
        lambda state: prior.completed(problem, wavelet.improve(state, noise.innovations(problem, state), NO))
    )
    for _ in range(12):
        state = improve(state)
    best = np.linalg.lstsq(np.array([np.convolve(spikes, unit, "valid") for unit in np.eye(5)]).T, trace)[0]
    np.testing.assert_allclose(state.wavelet, best / np.linalg.norm(best), atol=1e-6)
    np.testing.assert_allclose(state.echoes[MOST_ORDER:], np.convolve(spikes, best, "valid"), atol=1e-6)


def test_simplifying_a_wavelet_takes_noise_and_not_the_wavelet(x64):
    truth, errors = np.pad(BURST, 25), []
    lags = jnp.eye(len(truth))[0] / 0.01**2
    for noisy in truth + 0.01 * np.random.default_rng(0).normal(size=(20, len(truth))):
        simplified, first, cost = wavelet_prior.simplified(jnp.array(noisy), lags)
        assert np.count_nonzero(simplified) < 35 and np.flatnonzero(simplified)[0] == first
        # No more than all the taps would cost under their plain prior.
        assert 0 < cost < len(truth) / 2 * np.log1p(lags[0] / len(truth))
        shrunk = wavelet_prior.shrunk(jnp.array(noisy), lags)
        errors.append(
            [
                2 - 2 * np.correlate(taps, truth, "full").max() / np.linalg.norm(taps)
                for taps in (noisy, simplified, shrunk)
            ]
        )
    raw, *cleaned = np.mean(errors, 0)
    assert max(cleaned) < raw / 2


def test_the_evidence_of_lone_rigid_events_is_their_marginal_likelihood(x64):
    rng, taps = np.random.default_rng(0), np.array([0.6, -0.8])
    design = oracles.design(taps, 30)
    trace = design[:, [5, 20]] @ [1.0, -2.0] + 0.2 * rng.normal(size=30)
    found, exact = [], []
    for sites in ([], [20], [5, 20]):
        columns = design[:, sites]
        means = np.linalg.solve(columns.T @ columns + 0.04 / 2 * np.eye(len(sites)), columns.T @ trace)
        problem, state = fitted(
            trace,
            taps,
            {site: event(Kind.ON_GRID, coefficients=[mean]) for site, mean in zip(sites, means, strict=True)},
            True,
        )
        found.append(density.log_evidence(Rules(), problem, state))
        likelihood = stats.multivariate_normal.logpdf(trace, cov=0.04 * np.eye(30) + 2 * columns @ columns.T)
        exact.append(likelihood + special.betaln(2 + len(sites), 24 + 31 - len(sites)))
    np.testing.assert_allclose(np.diff(found), np.diff(exact), atol=1e-5)


def test_the_repulsion_is_nothing_where_the_model_holds_and_grows_where_it_does_not(x64):
    white = 0.2 * np.random.default_rng(0).uniform(-1.7, 1.7, 200) * (np.arange(200) != 80)

    def repulsion(coefficients, left_over=0.0):
        placed = {100: event(Kind.LOOSE, coefficients=coefficients)}
        echo = fitted(white, BURST, placed, False)[1].echoes[MOST_ORDER:]
        return caution.repulsion(*fitted(white + echo + left_over, BURST, placed, False))

    assert repulsion([5.0, 0.3, 0.3]) == 0
    shapes = burst_shapes()
    modes = np.array([echoes.mode(shapes, event(Kind.LOOSE), index) for index in range(5)]) / 0.2
    columns = 2**0.5 * model.DEVIATIONS[Kind.STRETCHED, :3, None] * modes[:3]
    left = np.linalg.solve(np.eye(modes.shape[1]) + columns.T @ columns, 3 * modes[model.ATTENUATION_MODE])
    assert repulsion([5.0, 0, 0, 0, 3.0]) == pytest.approx(3 * left @ left / 2, rel=1e-6)
    # A squared score of 25 under the echo is 16 beyond a plain one.
    assert repulsion([5.0], left_over=1.0 * (np.arange(200) == 80)) == pytest.approx(3 * 0.25 * 16 / 2, rel=1e-6)


def test_shared_tails_give_the_exact_volume_of_plain_decays(x64):
    decay, sites, length = 0.95, np.array([10, 16, 30, 34, 70]), 400
    taps = decay ** np.arange(3.0)
    placed = {site: event(Kind.ON_GRID) for site in sites}
    _, state = fitted(np.zeros(length), taps, placed, True, variance=1e-6, decay=decay)
    ages = np.arange(length)[:, None] - sites
    columns = np.where(ages >= 0, decay ** np.maximum(ages, 0), 0)
    exact = -np.linalg.slogdet(columns.T @ columns / np.sum(columns**2, 0))[1] / 2
    assert density._shared_tails(state) == pytest.approx(exact, rel=1e-4)


def test_a_burst_is_free_under_an_echo_and_costly_elsewhere(x64):
    _, state = fitted(np.zeros(200), BURST, {100: event(Kind.TIMED, coefficients=[30.0])}, False)
    state = state._replace(tuning=state.tuning._replace(ceilings=levels.ceilings(state)))

    def prior_of_burst(sample):
        raised = state.noise.levels.at[sample // model.LEVEL_BLOCK].set(2)
        return levels.log_prior(state._replace(noise=state.noise._replace(levels=raised)))

    assert prior_of_burst(80) - prior_of_burst(160) == pytest.approx(2 * model.BURST_COST)


@pytest.mark.parametrize(
    ("taps", "onset"),
    [
        ([1, 0.8, 0.6], 0),
        ([0, 0, 0.6, 0.9, 1, 0.9], 2),
        ([0.12, 0.11, 0.13, 0.11, 0.4, 0.9, 1, 0.8], 4),
        ([0, 0.3, 0, 0, 0, 0, 0, 0.5, 1, 0.5], 7),
        ([0, 0, -0.4, -0.7, 0.02, 0.8, 1, 0, -0.5], 2),
    ],
)
def test_the_onset_is_where_the_rise_to_the_peak_begins(taps, onset):
    assert [echoes.onset(sign * jnp.array(taps)) for sign in (1, -3)] == [onset, onset]
