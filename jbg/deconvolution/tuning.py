"""What a chain sets from the data while it anneals, and holds while it samples."""

import jax.numpy as jnp
from jax import Array

from jbg._numerics import arrays
from jbg.deconvolution import baseline, changes, echoes, model, noise, population
from jbg.deconvolution.model import MOST_ORDER, Kind, Problem, State, Tuning

_ROW_PRIOR_SAMPLES = 8  # a row's own noise level is pulled toward the common one as by this many samples
_QUIETEST_ROW = 0.01  # as a share of the common variance, so that no row takes over
_HOT_MARGIN = (
    3.0  # While the chain is hot a rail counts only where the fit is far short, or echoes would take its shape.
)
_RAIL_DOUBT = 1e-3  # the variance of a value past a rail, as a share of the largest square
_LONG_RUN = 4  # suspects among five samples
_CLEAR = 0.5  # An innovation with less weight than this owes more to a gap than to the noise.
_HIDING_GAIN = 0.3  # A whitener that passes less of a constant can hide a jump from the baseline.


def with_jumps(problem: Problem, state: State, wanted: Array) -> Tuning:
    """The tuning with the baseline's jumps chosen anew, if there is a sign of any."""

    def choose(tuning: Tuning) -> Tuning:
        jumps, cost = changes.jumps(problem, state)
        return tuning._replace(jumps=jumps, jump_cost=cost)

    moves = (state.baseline.drift > 0) | (jnp.sum(state.noise.whitener) < _HIDING_GAIN) | (state.tuning.jump_cost > 0)
    # A slow decay starts as a jump does, and is the likelier reading of one.
    distinct = state.shapes.decay ** baseline.block_length(len(state.wavelet)) < model.FADED
    return arrays.when(wanted & moves & distinct, choose, state.tuning)


def reweighted(problem: Problem, state: State, errors: Array, surveys: Array) -> Tuning:
    """The tuning with new weights for the innovations `errors`; and if it `surveys`, with new regimes."""
    weights, clear = _plain_weights(problem, state, errors)

    def survey(tuning: Tuning) -> Tuning:
        least_var = jnp.maximum(tuning.hot_var, problem.least_noise_var)
        regimes, cost = changes.regimes(state, weights * errors**2, clear, least_var)
        counted = (weights > 0).astype(weights.dtype)
        regimes /= jnp.exp(arrays.matmul(counted, jnp.log(regimes)) / jnp.sum(counted))
        return tuning._replace(regimes=regimes, regime_cost=cost)

    tuning = arrays.when(surveys, survey, state.tuning)
    return tuning._replace(weights=weights * tuning.regimes)


def cooled(problem: Problem, state: State, cooling: Array) -> Tuning:
    """The tuning once the events' signal-to-noise ratio has grown by this factor, or as far as the noise lets it."""
    whitened = noise.whitened_wavelet(state)
    amplitudes = echoes.amplitudes(state)
    gain = arrays.matmul(whitened, whitened)
    least_spike_var = model.LEAST_SNR * state.noise.variance / gain
    mean_square = arrays.matmul(amplitudes, amplitudes) / jnp.maximum(jnp.sum(state.counts), 1)
    energy = gain * jnp.maximum(mean_square, least_spike_var)
    snr = jnp.minimum(energy / state.noise.variance, state.tuning.snr * cooling)
    return state.tuning._replace(
        least_spike_var=least_spike_var,
        hot_var=jnp.where(snr < energy / state.noise.variance, energy / snr, 0),
        snr=snr,
        rate=population.mean_rate(problem, state),
        loose_share=population.kind_shares(state.counts, state.rigid)[Kind.LOOSE],
        background_wavelet=state.wavelet,
    )


def _plain_weights(problem: Problem, state: State, errors: Array) -> tuple[Array, Array]:
    """The weights but for the regimes; and 1 where an innovation is clear of any gap."""
    counted = _counted(problem, state)
    # What is missing may be as large as anything that was seen. What is past a rail is known nearly as the fit is.
    known = counted + (1 - _RAIL_DOUBT) * (problem.seen.ravel() - counted)
    unseen = arrays.convolve(1 - arrays.pad(known, MOST_ORDER, 0), state.noise.whitener**2)
    clarity = 1 / (1 + unseen * problem.peak_power / state.noise.variance)
    weights = counted * clarity
    if len(problem.trace) > 1:
        weights = _by_row(problem, weights, errors)
    return weights, counted * (clarity > _CLEAR)


def _counted(problem: Problem, state: State) -> Array:
    """The observed samples, less those on a rail that the fit has passed: there the bound says nothing.

    Nor does a long run of suspects, in which an echo and the values drawn for it would hold each other in place.
    """
    fitted = state.echoes[MOST_ORDER:] + noise.whole_baseline(state)
    margin = jnp.sqrt(state.noise.variance) - _HOT_MARGIN * jnp.sqrt(state.tuning.hot_var)
    passed = (problem.rail != 0) & (problem.rail * (fitted - problem.recorded) > margin)
    suspects = problem.suspect.astype(fitted.dtype)
    in_a_run = problem.suspect & (arrays.moving_max(arrays.moving_sum(suspects, 2), 2) >= _LONG_RUN)
    return jnp.where(passed | in_a_run, 0, problem.seen.ravel())


def _by_row(problem: Problem, weights: Array, errors: Array) -> Array:
    """The weights, with a level of noise for each row."""
    weights = weights.reshape(problem.trace.shape)
    energies = jnp.sum(weights * errors.reshape(weights.shape) ** 2, 1)
    counts = jnp.sum(problem.seen, 1)
    common = jnp.maximum(jnp.sum(energies) / problem.sample_count, problem.least_noise_var)
    variances = (energies + _ROW_PRIOR_SAMPLES * common) / (counts + _ROW_PRIOR_SAMPLES)
    variances = jnp.maximum(variances, _QUIETEST_ROW * common)
    return (weights * (jnp.exp(jnp.mean(jnp.log(variances))) / variances)[:, None]).ravel()
