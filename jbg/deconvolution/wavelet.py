"""The wavelet given everything else. The echoes are linear in it, so this is a regression."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jbg._backend.compiling import single_kernel
from jbg._numerics import arrays, toeplitz
from jbg.deconvolution import echoes, noise, population, wavelet_prior
from jbg.deconvolution.model import MOST_ORDER, WAVELET_MODE, Event, Problem, State

_RIDGE = 1e-4  # of the information's diagonal, which keeps it positive definite in float32


def information(state: State) -> Array:
    """The first row of the taps' precision, which would be a Toeplitz matrix but for the ends, gaps and shapes."""
    taps = len(state.wavelet)
    # Each event counts as much as the sample under its peak.
    weights = arrays.pad(state.noise.weights, taps - 1, taps - 1)
    weights = arrays.cut(weights, state.shapes.geometry.peak.astype(jnp.int32), len(state.events.kind))
    signal = noise.whiten(population.amplitudes(state) * jnp.sqrt(weights), state.noise.whitener)
    lags = arrays.lagged_products(arrays.pad(signal, 0, taps - 1), signal) / state.noise.variance
    return lags + (jnp.arange(taps) == 0) * (_RIDGE * lags[0] + 1e-12)


def improve(state: State, errors: Array, shrinks: Array) -> State:
    """One step toward the least-squares wavelet, in O(nL), and then to unit energy. It is exact along its direction."""
    gradient = single_kernel(_gradient)(state, errors)
    lags = information(state)
    direction = single_kernel(toeplitz.solve)(lags, gradient)
    wavelet = state.wavelet + _step_length(state, errors, direction) * direction
    wavelet = jnp.where(shrinks, single_kernel(wavelet_prior.shrunk)(wavelet, lags), wavelet)
    return single_kernel(_with_wavelet)(state, wavelet)


def draw(problem: Problem, state: State, errors: Array, key: Array) -> State:
    """Draw the taps from their posterior, in O(nL²), and then the scale that the likelihood cannot see.

    Here and in `improve`, `errors` are the innovations, and the state's `echoes` are left for the caller to renew.
    """
    taps = len(state.wavelet)
    dtype = state.wavelet.dtype
    tap_key, scale_key = jax.random.split(key)
    columns = lax.map(lambda unit: _response(state, unit), jnp.eye(taps, dtype=dtype))
    weighted = columns * state.noise.weights / state.noise.variance
    factor = jnp.linalg.cholesky(arrays.matmul(weighted, columns.T) + taps * jnp.eye(taps, dtype=dtype))
    gradient = arrays.matmul(weighted, errors) - taps * state.wavelet
    pull = solve_triangular(factor, gradient, lower=True) + jax.random.normal(tap_key, (taps,), dtype)
    wavelet = state.wavelet + solve_triangular(factor, pull, trans="T", lower=True)
    state = state._replace(wavelet=wavelet, shapes=echoes.shapes_of(wavelet, state.shapes.geometry))

    shape, scale = problem.priors.spike_var
    square = (taps * jnp.sum(wavelet**2) / 2 + scale / state.spike_var) / jax.random.gamma(
        scale_key, shape + taps / 2, dtype=dtype
    )
    allowed = square * state.spike_var >= state.tuning.least_spike_var
    return _rescaled(state, jnp.where(allowed, jnp.sqrt(square), 1))


def _rescaled(state: State, scale: Array) -> State:
    """The same echoes, from larger events and a smaller wavelet."""
    return state._replace(
        wavelet=state.wavelet / scale,
        shapes=state.shapes._replace(tables=state.shapes.tables / scale),
        events=state.events._replace(coefficients=state.events.coefficients * scale),
        spike_var=state.spike_var * scale**2,
    )


def _response(state: State, wavelet: Array) -> Array:
    """What the events would add to the innovations, had they this wavelet."""
    return arrays.convolve(
        single_kernel(echoes.synthesise)(state, echoes.shapes_of(wavelet, state.shapes.geometry)), state.noise.whitener
    )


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


def _step_length(state: State, errors: Array, direction: Array) -> Array:
    column = _response(state, direction)
    weighted = state.noise.weights * column
    return arrays.divide(arrays.matmul(weighted, errors), arrays.matmul(weighted, column))


def _with_wavelet(state: State, wavelet: Array) -> State:
    norm = jnp.linalg.norm(wavelet)
    geometry = echoes.geometry_of(wavelet / norm)._replace(peak=state.shapes.geometry.peak)
    return _rescaled(state._replace(wavelet=wavelet, shapes=echoes.shapes_of(wavelet, geometry)), norm)
