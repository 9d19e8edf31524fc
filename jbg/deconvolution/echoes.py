"""An event's echo: the wavelet at any time and stretch, and the modes by which it may depart from that."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbg._backend.compiling import single_kernel
from jbg._numerics import arrays
from jbg.deconvolution import model
from jbg.deconvolution.model import Event, Geometry, Shapes, State

# The wavelet is tabulated this finely by a Kaiser-windowed sinc, and read off linearly. Up to a quarter of a cycle a
# sample, both steps err by about 1e-4.
_PHASES = 32
_SINC_REACH = 8
_KAISER_BETA = 8.0
_CLOUD_DURATIONS = 1.2  # the cloud's width, in the wavelet's root-mean-square durations
_MOST_CLOUD_TURN = 1.5  # radians between its copies: any more, and they would miss part of the band

Carry = TypeVar("Carry")


def taps_of(shapes: Shapes) -> int:
    return shapes.tables.shape[1] // _PHASES - 2 * _SINC_REACH - 1


def margin(taps: int) -> int:
    """The samples by which an echo may outreach the wavelet at each end. It is cut off there."""
    return _SINC_REACH + taps // 4


def span(taps: int) -> int:
    return taps + 2 * margin(taps)


def geometry_of(wavelet: Array) -> Geometry:
    """The scales of a wavelet of unit energy."""
    peak = jnp.argmax(jnp.abs(wavelet)).astype(wavelet.dtype)
    taps = jnp.arange(len(wavelet), dtype=wavelet.dtype)
    steps = jnp.diff(arrays.pad(wavelet, 1, 1))
    step_times = arrays.pad(taps + 1, 1, 0) - 0.5 - peak
    frequency = 2 * jnp.arcsin(jnp.minimum(jnp.linalg.norm(steps) / 2, 1))
    centre = jnp.sum(taps * wavelet**2)
    duration = jnp.sqrt(jnp.sum((taps - centre) ** 2 * wavelet**2) + 1 / 12)
    return Geometry(
        peak=peak,
        frequency=frequency,
        stretch_gain=jnp.linalg.norm(step_times * steps),
        spacing=jnp.minimum(_CLOUD_DURATIONS * duration / model.CLOUD_WIDTH, _MOST_CLOUD_TURN / frequency),
    )


def shapes_of(wavelet: Array, geometry: Geometry) -> Shapes:
    return Shapes(single_kernel(_tabulate)(wavelet), geometry)


def mode(shapes: Shapes, event: Event, index: Array | int) -> Array:
    """One of an event's modes over its span, at about unit norm."""
    geometry = shapes.geometry
    in_cloud = index >= model.FIRST_CLOUD_MODE
    place = index - model.FIRST_CLOUD_MODE + float(model.CLOUD_PLACES[0])
    samples = jnp.arange(span(taps_of(shapes)), dtype=shapes.tables.dtype) - margin(taps_of(shapes))
    age = (samples - geometry.peak - event.delay) * jnp.exp(-event.stretch)
    age -= jnp.where(in_cloud, place * geometry.spacing, 0)

    length = shapes.tables.shape[1]
    position = jnp.clip((age + geometry.peak + _SINC_REACH) * _PHASES, 0, length - 2)
    entry = position.astype(jnp.int32)
    turned = (index == model.PHASE_MODE) | (index == model.ATTENUATION_MODE)
    flat_entry = entry + jnp.where(turned, length, 0).astype(jnp.int32)
    before = arrays.take(shapes.tables.ravel(), flat_entry)
    rise = arrays.take(shapes.tables.ravel(), flat_entry + 1) - before
    value = before + (position - entry.astype(position.dtype)) * rise
    slope = (
        -_PHASES * rise * jnp.where(index == model.STRETCH_MODE, age / geometry.stretch_gain, 1 / geometry.frequency)
    )
    return jnp.where(in_cloud | (index == model.WAVELET_MODE) | (index == model.PHASE_MODE), value, slope)


def mode_count(kind: Array) -> Array:
    return arrays.take(model.MODE_COUNTS, kind)


def echo(shapes: Shapes, event: Event) -> Array:
    """An event's echo over its span."""

    def add_mode(index: Array, total: Array) -> Array:
        return total + arrays.at(event.coefficients, index) * mode(shapes, event, index)

    return lax.fori_loop(
        jnp.int32(0), mode_count(event.kind), add_mode, jnp.zeros(span(taps_of(shapes)), shapes.tables.dtype)
    )


def event_at(events: Event, index: Array) -> Event:
    return jax.tree.map(lambda field: arrays.at(field, index), events)


def over_events(state: State, visit: Callable[[Array, Event, Carry], Carry], carry: Carry) -> Carry:
    """Pass `carry` through visit(site, event, carry) for each event, in time order."""

    def turn(index: Array, carry: Carry) -> Carry:
        site = arrays.at(state.listed.places, index)
        return visit(site, event_at(state.events, site), carry)

    return lax.fori_loop(jnp.int32(0), state.listed.length, turn, carry)


def by_span(samples: Array, taps: int, extra: int = 0) -> Array:
    """Samples padded so that site k's span starts at entry k, with room for `extra` after the last span."""
    reach = taps - 1 + margin(taps)
    return arrays.pad(samples, reach, reach + extra)


def synthesise(state: State, shapes: Shapes) -> Array:
    """The sum of the state's echoes, had they these shapes, at each sample from `MOST_ORDER` before the first."""

    def add_echo(site: Array, event: Event, total: Array) -> Array:
        return arrays.add_at(total, site, echo(shapes, event))

    taps = len(state.wavelet)
    total = over_events(state, add_echo, by_span(jnp.zeros_like(state.noise.weights), taps))
    return total[taps - 1 + margin(taps) - model.MOST_ORDER :][: len(state.echoes)]


def _tabulate(wavelet: Array) -> Array:
    """The wavelet and its Hilbert transform, from `_SINC_REACH` samples before the first tap. Both end in zeros."""
    taps = len(wavelet)
    lags = np.arange(taps - 1, -taps, -1)
    hilbert = np.where(lags % 2, 2 / np.pi / np.where(lags, lags, 1), 0)
    rows = jnp.stack([wavelet, arrays.correlate(jnp.asarray(hilbert, wavelet.dtype), wavelet)[::-1]])

    distances = np.arange(1 - _SINC_REACH, _SINC_REACH + 1)[:, None] - np.arange(_PHASES) / _PHASES
    kernels = np.sinc(distances) * np.i0(_KAISER_BETA * np.sqrt(1 - (distances / _SINC_REACH) ** 2))
    kernels = np.round(kernels / kernels.sum(0), 12)
    padded = arrays.pad(rows, 2 * _SINC_REACH - 1, 2 * _SINC_REACH + 1, axis=1)
    return arrays.correlate(padded[..., None], jnp.asarray(kernels[None], wavelet.dtype), axis=1).reshape(2, -1)
