"""An event's echo: the wavelet at any time and stretch, and the modes by which it may depart from that."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbg._backend.compiling import single_kernel, sum_needs_library
from jbg._numerics import arrays
from jbg.deconvolution import model, tails
from jbg.deconvolution.model import Event, Geometry, Shapes, State

# The wavelet is tabulated this finely by a Kaiser-windowed sinc, and read off linearly. Up to a quarter of a cycle a
# sample, both steps err by about 1e-4.
_PHASES = 32
_SINC_REACH = 8
_KAISER_BETA = 8.0
_CLOUD_DURATIONS = 1.2  # the cloud's width, in the wavelet's root-mean-square durations
_MOST_CLOUD_TURN = 1.5  # radians between its copies: any more, and they would miss part of the band
_FOOT = 0.1  # of the peak
_LEAST_SKEW = 2.5  # A decay stays above its foot for this many times as long as it took to rise.


def taps_of(shapes: Shapes) -> int:
    return shapes.tables.shape[1] // _PHASES - 2 * _SINC_REACH - 1


def margin(taps: int) -> int:
    """The samples by which an echo may outreach the wavelet at each end. It is cut off there."""
    return _SINC_REACH + taps // 4


def span(taps: int) -> int:
    return taps + 2 * margin(taps)


def geometry_of(wavelet: Array, decay: Array) -> Geometry:
    """The scales of a wavelet of unit energy."""
    peak = jnp.argmax(jnp.abs(wavelet)).astype(wavelet.dtype)
    taps = jnp.arange(len(wavelet), dtype=wavelet.dtype)
    steps = jnp.diff(arrays.pad(tails.extended(wavelet, decay, 1), 1, 0))
    step_times = arrays.pad(taps + 1, 1, 0) - 0.5 - peak
    # Decays all look alike, so what sets an echo apart from its neighbours is the pulse that drives its decay.
    pole = jnp.where(decay > 0, decay, _pole(wavelet))
    pulse = wavelet - pole * arrays.pad(wavelet, 1, -1)
    pulse /= jnp.linalg.norm(pulse)
    sharpness = _frequency(jnp.diff(arrays.pad(pulse, 1, 1)))
    centre = jnp.sum(taps * pulse**2)
    duration = jnp.sqrt(jnp.sum((taps - centre) ** 2 * pulse**2) + 1 / 12)
    return Geometry(
        peak=peak,
        frequency=_frequency(steps),
        pole=pole,
        sharpness=sharpness,
        duration=duration,
        stretch_gain=jnp.linalg.norm(step_times * steps),
        spacing=jnp.minimum(_CLOUD_DURATIONS * duration / model.CLOUD_WIDTH, _MOST_CLOUD_TURN / sharpness),
    )


def _pole(wavelet: Array) -> Array:
    """The decay of a wavelet that keeps its sign, and falls far more slowly than it rises. For any other, 0."""
    peak = jnp.argmax(jnp.abs(wavelet))
    shape = wavelet / arrays.at(wavelet, peak)
    falling = jnp.sum((shape > _FOOT) & (jnp.arange(len(shape)) > peak), dtype=shape.dtype)
    rising = jnp.sum(shape > _FOOT, dtype=shape.dtype) - falling
    decays = (jnp.min(shape) > -_FOOT) & (falling >= _LEAST_SKEW * rising)
    return jnp.where(decays, _FOOT ** (1 / (falling + 1)), 0)


def onset(wavelet: Array) -> Array:
    """The first tap above the foot of the rise to the peak. A dip shorter than a radian is only a zero crossing."""
    sizes = jnp.abs(wavelet) / jnp.max(jnp.abs(wavelet))
    taps = jnp.arange(len(wavelet), dtype=jnp.int32)
    longest_dip = 1 + jnp.linalg.norm(sizes) / jnp.linalg.norm(jnp.diff(arrays.pad(jnp.sign(wavelet) * sizes, 1, 1)))
    # An estimated wavelet may stand on a low pedestal.
    large = sizes >= _FOOT + jnp.minimum(jnp.min(jnp.where(taps <= jnp.argmax(sizes), sizes, 1)), _FOOT)
    earlier = lax.cummax(arrays.pad(jnp.where(large, taps + 1, 0), 1, -1))
    begins = large & ((earlier == 0) | ((taps - earlier).astype(sizes.dtype) > longest_dip))
    return jnp.max(jnp.where(begins & (taps <= jnp.argmax(sizes)), taps, 0))


def _frequency(steps: Array) -> Array:
    return 2 * jnp.arcsin(jnp.minimum(jnp.linalg.norm(steps) / 2, 1))


def shapes_of(wavelet: Array, geometry: Geometry, decay: Array) -> Shapes:
    return Shapes(single_kernel(_tabulate)(wavelet, decay, geometry.pole > 0), geometry, decay)


def mode(shapes: Shapes, event: Event, index: Array | int, extra: tuple[int, int] = (0, 0)) -> Array:
    """One of an event's modes over its span, at about unit norm; with `extra` zeros before it and decay after it."""
    geometry = shapes.geometry
    in_cloud = index >= model.FIRST_CLOUD_MODE
    place = index - model.FIRST_CLOUD_MODE + float(model.CLOUD_PLACES[0])
    taps = taps_of(shapes)
    samples = np.arange(-extra[0], span(taps) + extra[1], dtype=shapes.tables.dtype)
    within = np.clip(samples, 0, span(taps) - 1)
    age = (within - margin(taps) - geometry.peak - event.delay) * jnp.exp(-event.stretch)
    age -= jnp.where(in_cloud, place * geometry.spacing, 0)

    length = shapes.tables.shape[1]
    wanted = (age + geometry.peak + _SINC_REACH) * _PHASES
    position = jnp.clip(wanted, 0, length - 2)
    log_decay = jnp.log(jnp.maximum(shapes.decay, jnp.finfo(age.dtype).eps))
    beyond = jnp.maximum(wanted - position, 0) / _PHASES + np.maximum(samples - within, 0)
    fading = (samples >= 0).astype(samples.dtype) * jnp.exp(beyond * log_decay)
    turned = (index == model.PHASE_MODE) | (index == model.ATTENUATION_MODE)
    entries = position.astype(jnp.int32) + jnp.where(turned, length, 0).astype(jnp.int32)
    # A gather would keep all that is fused with it from being vectorised.
    before, after = single_kernel(_neighbours)(shapes.tables.ravel(), entries).T
    rise = after - before
    value = before + (position - jnp.floor(position)) * rise
    slope = (
        -_PHASES * rise * jnp.where(index == model.STRETCH_MODE, age / geometry.stretch_gain, 1 / geometry.frequency)
    )
    return fading * jnp.where(in_cloud | (index == model.WAVELET_MODE) | (index == model.PHASE_MODE), value, slope)


def _neighbours(table: Array, entries: Array) -> Array:
    return jax.vmap(lambda entry: arrays.cut(table, entry, 2))(entries)


def mode_count(kind: Array) -> Array:
    return arrays.take(model.MODE_COUNTS, kind)


def echo(shapes: Shapes, event: Event, extra: tuple[int, int] = (0, 0)) -> Array:
    """An event's echo over its span, and `extra` as in `mode`."""

    def add_mode(index: Array, total: Array) -> Array:
        return total + arrays.at(event.coefficients, index) * mode(shapes, event, index, extra)

    blank = jnp.zeros(span(taps_of(shapes)) + sum(extra), shapes.tables.dtype)
    return lax.fori_loop(jnp.int32(0), mode_count(event.kind), add_mode, blank)


def event_at(events: Event, index: Array) -> Event:
    return jax.tree.map(lambda field: arrays.at(field, index), events)


def over_events[Carry](state: State, visit: Callable[[Array, Event, Carry], Carry], carry: Carry) -> Carry:
    """Pass `carry` through visit(site, event, carry) for each event, in time order."""

    def turn(index: Array, carry: Carry) -> Carry:
        site = arrays.at(state.listed.places, index)
        return visit(site, event_at(state.events, site), carry)

    def loop(carry: Carry) -> Carry:
        return lax.fori_loop(jnp.int32(0), state.listed.length, turn, carry)

    # In a long trace the caller's own sums keep it from being a kernel.
    return (single_kernel(loop) if sum_needs_library(state.events.kind) else loop)(carry)


def by_span(samples: Array, taps: int, extra: int = 0) -> Array:
    """Samples padded so that site k's span starts at entry k, with room for `extra` after the last span."""
    reach = taps - 1 + margin(taps)
    return arrays.pad(samples, reach, reach + extra)


def amplitudes(state: State) -> Array:
    """At each site, the coefficient of the wavelet itself."""
    return jnp.where(state.events.kind != model.Kind.NONE, state.events.coefficients[:, model.WAVELET_MODE], 0)


def synthesise(state: State) -> Array:
    """The sum of the state's echoes, at each sample from `MOST_ORDER` before the first."""
    return _synthesised(state, state.wavelet, state.shapes.decay, lambda: state.shapes)


def synthesise_with(state: State, wavelet: Array, decay: Array) -> Array:
    """The same, had they this wavelet."""
    return _synthesised(state, wavelet, decay, lambda: shapes_of(wavelet, state.shapes.geometry, decay))


def _synthesised(state: State, wavelet: Array, decay: Array, shapes: Callable[[], Shapes]) -> Array:
    # The papers' own echoes are copies of the wavelet, and need no tables.
    def add_copy(site: Array, event: Event, total: Array) -> Array:
        return arrays.add_at(total, site + model.MOST_ORDER, event.coefficients[model.WAVELET_MODE] * wavelet)

    def on_grid() -> Array:
        blank = arrays.pad(jnp.zeros_like(state.echoes), len(wavelet) - 1, len(wavelet) - 1)
        return over_events(state, add_copy, blank)[len(wavelet) - 1 :][: len(state.echoes)]

    return lax.cond(state.rigid & (decay == 0), on_grid, lambda: _added_up(state, shapes()))


def _added_up(state: State, shapes: Shapes) -> Array:
    def add_echo(site: Array, event: Event, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        shape = echo(shapes, event)
        return arrays.add_at(totals[0], site, shape), arrays.add_at(totals[1], site + len(shape), shape[-1:])

    taps = len(state.wavelet)
    blank = by_span(jnp.zeros_like(state.noise.weights), taps, 1)
    spans, ends = over_events(state, add_echo, (blank, blank))
    total = spans + shapes.decay * tails.accumulated(ends, shapes.decay)
    return total[taps - 1 + margin(taps) - model.MOST_ORDER :][: len(state.echoes)]


def _tabulate(wavelet: Array, decay: Array, kinked: Array) -> Array:
    """The wavelet and its Hilbert transform, from `_SINC_REACH` samples before the first tap."""
    taps = len(wavelet)
    lags = np.arange(taps - 1, -taps, -1)
    hilbert = np.where(lags % 2, 2 / np.pi / np.where(lags, lags, 1), 0)
    turned = arrays.correlate(jnp.asarray(hilbert, wavelet.dtype), wavelet)[::-1]
    after = 2 * _SINC_REACH + 1
    rows = jnp.stack([tails.extended(wavelet, decay, after), arrays.pad(turned, 0, after)])

    distances = np.arange(1 - _SINC_REACH, _SINC_REACH + 1)[:, None] - np.arange(_PHASES) / _PHASES
    kernels = np.sinc(distances) * np.i0(_KAISER_BETA * np.sqrt(1 - (distances / _SINC_REACH) ** 2))
    kernels = np.round(kernels / kernels.sum(0), 12)
    # A response that decays starts with a kink, at which a sinc would ring. Straight lines fit a rise and a decay.
    chosen = jnp.where(kinked, np.maximum(1 - np.abs(distances), 0), kernels).astype(wavelet.dtype)
    padded = arrays.pad(rows, 2 * _SINC_REACH - 1, 0, axis=1)
    return arrays.correlate(padded[..., None], chosen[None], axis=1).reshape(2, -1)
