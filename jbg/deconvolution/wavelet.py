"""The wavelet given everything else. The echoes are linear in it, so this is a regression."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jbg._backend.compiling import single_kernel
from jbg._numerics import arrays, toeplitz
from jbg.deconvolution import echoes, noise, transients, wavelet_prior
from jbg.deconvolution.model import MOST_ORDER, WAVELET_MODE, Event, Problem, State, Transient

_RIDGE = 1e-4  # of the information's diagonal, which keeps it positive definite in float32
_STEP_RIDGE = 1e-5
_PROBE = 0.1
# For each column of a step, what is added to the transient's three logarithms and to its time. The first column is
# the free taps' direction, and the second the transient as it is.
_PROBES = _PROBE * np.array([[0, 0, 0, 0], [0, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, -1]])
_MOST_TRANSIENT_STEP = 0.4  # in those logarithms


def information(state: State) -> Array:
    """The first row of the taps' precision, which would be a Toeplitz matrix but for the ends, gaps and shapes."""
    taps = len(state.wavelet)
    # Each event counts as much as the sample under its peak, bursts included. At an end, a gap or a change of
    # regime the mean of the samples under it may be more, and the taps must pay for what they can fit there.
    sites = len(state.events.kind)
    padded = arrays.pad(jnp.stack([state.noise.weights, state.tuning.weights], 1), taps - 1, taps - 1)
    at_peak, plain = arrays.cut(padded, state.shapes.geometry.peak.astype(jnp.int32), sites).T
    reach = (taps - 1) // 2
    means = arrays.moving_sum(padded[:, 1], reach)[reach:][:sites] / (2 * reach + 1)
    weights = jnp.where(plain > 0, arrays.divide(at_peak, plain), 1) * jnp.maximum(plain, means)
    signal = noise.whiten(echoes.amplitudes(state) * jnp.sqrt(weights), state.noise.whitener)
    lags = arrays.autocorrelation(signal, taps) / state.noise.variance
    return lags + (jnp.arange(taps) == 0) * (_RIDGE * lags[0] + 1e-12)


def improve(state: State, errors: Array, shrinks: Array) -> State:
    """One step toward the least-squares wavelet, in O(nL), and then to unit energy. It is exact along its direction."""
    taps = len(state.wavelet)
    free = jnp.arange(taps) < state.free_taps
    lags = information(state)
    direction = free * single_kernel(toeplitz.solve)(lags, _gradient(state, errors), state.free_taps)
    step, transient = _step(state, errors, direction)
    remainder = state.wavelet - transients.wavelet_of(state.transient, taps) + step * direction
    remainder = jnp.where(shrinks, wavelet_prior.shrunk(remainder, lags), remainder)
    wavelet = free * remainder + transients.wavelet_of(transient, taps)
    return _with_wavelet(state._replace(transient=transient), wavelet)


def simplified(state: State) -> tuple[Array, Array]:
    """The wavelet, at unit energy, with no more freedom than the data support; and what that takes from ln p."""
    taps = len(state.wavelet)
    lags = single_kernel(information)(state)
    transient = transients.wavelet_of(state.transient, taps)
    remainder, first, cost = wavelet_prior.simplified(state.wavelet - transient, lags)
    remainder *= jnp.arange(taps) < state.free_taps
    chosen = jnp.where(state.transient.height != 0, remainder + transient, arrays.shift(remainder, -first))
    # Each of the two time constants is known about as well as one tap is.
    transient_cost = jnp.log1p(lags[0] * arrays.matmul(transient, transient))
    return chosen / jnp.linalg.norm(chosen), jnp.where(state.free_taps > 0, cost, 0) + transient_cost


def draw(problem: Problem, state: State, errors: Array, key: Array) -> State:
    """Draw the taps from their posterior, in O(nL²), and then the scale that the likelihood cannot see.

    Here and in `improve`, `errors` are the innovations, and the state's `echoes` are left for the caller to renew.
    """
    taps = len(state.wavelet)
    dtype = state.wavelet.dtype
    tap_key, scale_key = jax.random.split(key)
    columns = lax.map(lambda unit: _response(state, unit, state.shapes.decay), jnp.eye(taps, dtype=dtype))
    weighted = columns * state.noise.weights / state.noise.variance
    factor = jnp.linalg.cholesky(arrays.matmul(weighted, columns.T) + taps * jnp.eye(taps, dtype=dtype))
    gradient = arrays.matmul(weighted, errors) - taps * state.wavelet
    pull = solve_triangular(factor, gradient, lower=True) + jax.random.normal(tap_key, (taps,), dtype)
    wavelet = state.wavelet + solve_triangular(factor, pull, trans="T", lower=True)
    state = state._replace(wavelet=wavelet, shapes=echoes.shapes_of(wavelet, state.shapes.geometry, state.shapes.decay))

    shape, scale = problem.priors.spike_var
    square = (taps * jnp.sum(wavelet**2) / 2 + scale / state.spike_var) / jax.random.gamma(
        scale_key, shape + taps / 2, dtype=dtype
    )
    allowed = square * state.spike_var >= state.tuning.least_spike_var
    return _rescaled(state, jnp.where(allowed, jnp.sqrt(square), 1))


def _rescaled(state: State, scale: Array) -> State:
    """The same echoes, from larger events and a smaller wavelet."""

    def enlarge(site: Array, event: Event, coefficients: Array) -> Array:
        return arrays.put(coefficients, site, event.coefficients * scale)

    return state._replace(
        wavelet=state.wavelet / scale,
        transient=state.transient._replace(height=state.transient.height / scale),
        shapes=state.shapes._replace(tables=state.shapes.tables / scale),
        events=state.events._replace(coefficients=echoes.over_events(state, enlarge, state.events.coefficients)),
        spike_var=state.spike_var * scale**2,
    )


def _response(state: State, wavelet: Array, decay: Array) -> Array:
    """What the events would add to the innovations, had they this wavelet."""
    return arrays.convolve(echoes.synthesise_with(state, wavelet, decay), state.noise.whitener)


def _gradient(state: State, errors: Array) -> Array:
    """Nearly the gradient: the residual under each event, added up."""
    taps = len(state.wavelet)
    scaled = errors * state.noise.weights / state.noise.variance
    pull = arrays.correlate(echoes.by_span(scaled, taps, MOST_ORDER), state.noise.whitener)
    ages = jnp.arange(taps, dtype=errors.dtype) - state.shapes.geometry.peak

    def add_event(site: Array, event: Event, total: Array) -> Array:
        width = jnp.exp(event.stretch)
        position = echoes.margin(taps) + state.shapes.geometry.peak + event.delay + width * ages
        position = jnp.clip(position, 0, echoes.span(taps) - 2)
        entry = position.astype(jnp.int32)
        before = arrays.take(pull, site + entry)
        after = arrays.take(pull, site + entry + 1)
        under = before + (position - entry.astype(position.dtype)) * (after - before)
        return total + width * event.coefficients[WAVELET_MODE] * under

    return echoes.over_events(state, add_event, jnp.zeros_like(state.wavelet))


def _step(state: State, errors: Array, direction: Array) -> tuple[Array, Transient]:
    """How far to go along the direction, and the new transient, by Gauss-Newton with finite differences.

    A slower rise is much like a later one, and a decay like a level. So those two are fitted too, though not kept.
    """
    taps = len(direction)
    old = state.transient

    def respond(index: Array, columns: Array) -> Array:
        probe = arrays.at(jnp.asarray(_PROBES, errors.dtype), index)
        transient = transients.moved(old, probe[:-1])
        wavelet = jnp.where(index == 0, direction, transients.wavelet_of(transient, taps, delay=probe[-1]))
        column = _response(state, wavelet, transients.decay_of(transient))
        return arrays.put(columns, index, column - (index > 1) * columns[1])

    def fit_together(_: tuple[Array, Transient]) -> tuple[Array, Transient]:
        weighted = state.noise.weights * columns
        products = lax.map(partial(arrays.matmul, weighted), columns)
        products += jnp.eye(len(columns), dtype=errors.dtype) * jnp.where(products > 0, _STEP_RIDGE * products, 1)
        steps = arrays.solve_definite(products, arrays.matmul(weighted, errors))
        logs = steps[1:4] * jnp.array([1, _PROBE, _PROBE], errors.dtype)
        trust = _MOST_TRANSIENT_STEP / jnp.maximum(jnp.linalg.norm(logs), _MOST_TRANSIENT_STEP)
        return trust * steps[0], transients.moved(old, trust * logs)

    count = jnp.where(old.height != 0, len(_PROBES), 1).astype(jnp.int32)
    level = jnp.ones_like(errors)
    columns = lax.fori_loop(jnp.int32(0), count, respond, arrays.pad(level[None], len(_PROBES), 0))
    along = state.noise.weights * columns[0]
    alone = arrays.divide(arrays.matmul(along, errors), arrays.matmul(along, columns[0]))
    return arrays.when(old.height != 0, fit_together, (alone, old))


def _with_wavelet(state: State, wavelet: Array) -> State:
    norm = jnp.linalg.norm(wavelet)
    decay = transients.decay_of(state.transient)
    geometry = echoes.geometry_of(wavelet / norm, decay)._replace(peak=state.shapes.geometry.peak)
    return _rescaled(state._replace(wavelet=wavelet, shapes=echoes.shapes_of(wavelet, geometry, decay)), norm)
