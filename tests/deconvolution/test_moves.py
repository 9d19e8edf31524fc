"""The event moves, with everything else held, against enumeration."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import special

from jbg._backend import streams
from jbg.deconvolution import echoes, grid, model, noise, planning, sweep
from jbg.deconvolution.model import MOST_ORDER, Event, Kind, Rules
from tests import oracles
from tests.conftest import quick_jit
from tests.deconvolution import prior

pytestmark = pytest.mark.inner

SHORT = np.array([1.0, 0.8, 0.3, -0.2])
SMOOTH = np.exp(-(((np.arange(64) - 32) / 7) ** 2))  # Its cells hold two sites.
WHITENER = np.r_[1, -0.4, 0.1, np.zeros(MOST_ORDER - 2)]
NO = jnp.array(False)


def setting(wavelet, rigid, sites, spike_var, rate=0.05):
    """Two overlapping echoes in coloured noise of uneven level, and a gap. Only `sites` may have events."""
    wavelet, rng = wavelet / np.linalg.norm(wavelet), np.random.default_rng(0)
    length = len(wavelet) + 10
    signal = np.zeros(length + len(wavelet) - 1)
    signal[[sites[1], sites[-1]]] = 1.3, 0.9
    seen = (np.arange(length) != 6).astype(float)
    problem = prior.problem_of(
        np.convolve(signal, wavelet, "valid") + 0.3 * rng.normal(size=length), seen, len(wavelet)
    )
    problem = problem._replace(
        possible=jnp.isin(jnp.arange(len(signal)), jnp.array(sites)), site_count=jnp.array(float(len(sites)))
    )
    weights = seen * rng.uniform(0.5, 2, length)
    state = prior.blank_state(problem, wavelet, rigid, weights=weights, repulsion=0.5, rate=rate)
    state = state._replace(
        spike_var=jnp.array(spike_var),
        noise=state.noise._replace(whitener=jnp.array(WHITENER), variance=jnp.array(0.09)),
    )
    return problem, prior.completed(problem, state)


def chains(problem, state, move, record, count=24, sweeps=1000):
    """Each chain's mean of record(state)."""

    def advance(seed, state, index):
        seed = streams.fold_in(seed, index)
        uniform, normal = streams.draws(seed, 0, (2, 8), float)
        events, _, _ = move(state, noise.innovations(problem, state), seed, uniform, normal)
        state = prior.completed(problem, state._replace(events=events))
        return state, record(state)

    def run(seed):
        return jnp.mean(lax.scan(lambda *args: advance(seed, *args), state, jnp.arange(sweeps))[1][100:], 0)

    return np.asarray(
        quick_jit(lambda seeds: lax.map(run, seeds))(jax.random.key_data(jax.random.split(jax.random.key(0), count)))
    )


def general(rules, problem):
    manner = planning.Manner(anneals=NO, greedy=NO, reluctance=0.0)
    return lambda state, errors, seed, uniform, _: sweep.sweep(
        rules, problem, state, errors, seed, uniform[0, :3], manner
    )


def on_grid(_, problem):
    return lambda state, errors, seed, uniform, normal: grid.sweep(
        problem, state, errors, seed, uniform[:, :5], normal[:, :4], NO
    )


def scaled(state, shapes):
    """Echoes, from `MOST_ORDER` samples before the first, as the innovations that they would make at unit noise."""
    whitened = sum(tap * shapes[..., MOST_ORDER - lag : shapes.shape[-1] - lag] for lag, tap in enumerate(WHITENER))
    return whitened * np.sqrt(np.asarray(state.noise.weights / state.noise.variance))


def log_support_prior(rules, state, chosen, sites):
    counts = prior.PRIORS.rate[0] + len(chosen), prior.PRIORS.rate[1] + len(sites) - len(chosen)
    return special.betaln(*counts) + prior.log_interaction(rules, state, np.array(chosen, int))


def subsets(sites):
    return [list(chosen) for count in range(len(sites) + 1) for chosen in itertools.combinations(sites, count)]


def regress(columns, data):
    """The log evidence, less a constant, and the coefficients' mean and covariance, for standard normal priors."""
    covariance = np.linalg.inv(columns @ columns.swapaxes(-1, -2) + np.eye(columns.shape[-2]))
    mean = (covariance @ (columns @ data)[..., None])[..., 0]
    return (np.sum(mean * (columns @ data), -1) + np.linalg.slogdet(covariance)[1]) / 2, mean, covariance


@pytest.mark.parametrize(
    ("move", "rules", "wavelet", "sites", "rate"),
    [
        (on_grid, Rules(), SHORT, range(1, 9), 0.05),
        (general, Rules(), SHORT, range(1, 9), 0.05),
        (general, Rules(), SHORT, range(1, 9), 1e-7),  # The screening then passes over most visits.
        (general, Rules(min_distance=3), SHORT, range(1, 9), 0.05),
        (general, Rules(), SMOOTH, range(62, 70), 0.05),
        (general, Rules(positive=True), SHORT, range(3, 8), 0.05),
    ],
    ids=["window sampler", "general", "screened", "apart", "two sites a cell", "positive"],
)
def test_rigid_moves_equal_enumeration(x64, move, rules, wavelet, sites, rate):
    problem, state = setting(wavelet, True, list(sites), spike_var=1.0, rate=rate)
    assert planning.stride_of(state) == (2 if wavelet is SMOOTH else 1)
    data = scaled(state, np.r_[np.zeros(MOST_ORDER), problem.trace[0]])
    design = oracles.design(np.asarray(state.wavelet), len(data) + MOST_ORDER).T[MOST_ORDER:]
    rng, logs, moments = np.random.default_rng(1), [], []
    for chosen in subsets(sites):
        log_evidence, mean, covariance = regress(scaled(state, design[chosen]), data)
        square = mean**2 + np.diag(covariance)
        if rules.positive and chosen:  # Rayleigh's prior, by weighting draws from the normal posterior
            draws = rng.multivariate_normal(mean, covariance, 400_000)
            weights = np.prod(np.sqrt(2 * np.pi) * np.maximum(draws, 0), 1) + 1e-300
            log_evidence += np.log(weights.mean())
            mean, square = (np.average(values, 0, weights) for values in (draws, draws**2))
        logs.append(log_evidence + log_support_prior(rules, state, chosen, sites))
        moments.append(np.zeros((3, len(problem.possible))))
        moments[-1][:, chosen] = np.ones(len(chosen)), mean, square

    def record(state):
        amplitudes = echoes.amplitudes(state)
        return jnp.stack([amplitudes != 0, amplitudes, amplitudes**2])

    found = chains(problem, state, move(rules, problem), record)
    oracles.assert_mean_is(found, np.tensordot(special.softmax(logs), moments, 1), slack=1e-3)


def test_free_moves_equal_enumeration_with_the_shapes_summed_over(x64):
    rules, sites, draws = Rules(), [3, 4, 5, 7], 6000
    problem, state = setting(SHORT, False, sites, spike_var=2.0)
    data, rng = scaled(state, np.r_[np.zeros(MOST_ORDER), problem.trace[0]]), np.random.default_rng(1)

    @jax.jit
    @jax.vmap
    def modes(delay, stretch):
        return jax.vmap(lambda index: echoes.mode(state.shapes, Event(None, delay, stretch, None, None), index))(
            jnp.arange(model.MODES)
        )

    def summary(xp, kinds, delay, stretch):
        present = kinds != Kind.NONE
        families = [
            xp.sum(xp.minimum(kinds, Kind.LOOSE) == kind, -1) for kind in (Kind.TIMED, Kind.STRETCHED, Kind.LOOSE)
        ]
        sums = [*families, xp.sum(kinds == model.KINDS - 1, -1), xp.sum(present * stretch, -1)]
        return xp.concatenate([present, present * delay, xp.stack(sums, -1)], -1)

    logs, summaries = [], []
    for chosen in subsets(sites):
        if not np.isfinite(log_prior := log_support_prior(rules, state, chosen, sites)):
            continue
        kinds = prior.draw_kinds(rng, (draws, len(sites)), rigid=False) * np.isin(sites, chosen)
        delay, stretch, size = prior.draw_marks(rng, kinds, rigid=False)
        covariance = np.tile(np.eye(len(data)), (draws, 1, 1))
        firsts = []
        for index in np.flatnonzero(np.isin(sites, chosen)):
            deviations = model.DEVIATIONS[kinds[:, index]] * np.sqrt(2.0 * model.SIZES[size[:, index]])[:, None]
            shapes = np.pad(
                modes(delay[:, index], stretch[:, index]) * deviations[..., None], [(0, 0), (0, 0), (50, 50)]
            )
            first = 50 + len(SHORT) - 1 + echoes.margin(len(SHORT)) - sites[index] - MOST_ORDER
            columns = scaled(state, shapes[..., first : first + MOST_ORDER + len(data)])
            covariance += columns.swapaxes(1, 2) @ columns
            firsts.append(columns[:, 0])
        if chosen:  # Rayleigh's prior, by weighting draws of the amplitudes from their normal posterior
            firsts = np.stack(firsts, 1)
            gain = np.linalg.solve(covariance, firsts.swapaxes(1, 2)).swapaxes(1, 2)
            root = np.linalg.cholesky(np.eye(len(chosen)) - gain @ firsts.swapaxes(1, 2))
            amplitudes = (gain @ data)[..., None] + root @ rng.normal(size=(draws, len(chosen), 20))
            log_prior += np.log(np.prod(np.sqrt(np.pi / 2) * np.abs(amplitudes), 1).mean(1))
        logs.append(log_prior - (np.linalg.solve(covariance, data) @ data + np.linalg.slogdet(covariance)[1]) / 2)
        summaries.append(summary(np, kinds, delay, stretch))

    # Both sides are Monte Carlo estimates, so each chain is set against its own share of the shapes.
    logs, summaries = np.reshape(logs, (len(logs), 24, -1)), np.reshape(summaries, (len(logs), 24, draws // 24, -1))
    weights = special.softmax(logs)
    exact = np.einsum("sgd,sgdf->f", weights, summaries)
    scatter = 24 * np.einsum("sgd,sgdf->gf", weights, summaries - exact)

    def record(state):
        return summary(jnp, *(field[jnp.array(sites)] for field in state.events[:3]))

    oracles.assert_mean_is(
        chains(problem, state, general(rules, problem), record, count=24, sweeps=2500) - scatter, exact
    )
