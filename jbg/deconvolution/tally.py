"""What is read off each draw, and averaged."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jbg._numerics import arrays
from jbg.deconvolution import echoes, noise, population
from jbg.deconvolution.model import DELAY_MODE, MOST_ORDER, WAVELET_MODE, Event, Kind, Problem, Shapes, State

_NEWTON_STEPS = 2


class Arrivals(NamedTuple):
    """Moments of the events nearest to each sample, from which `jbg.events` makes its table.

    Each is the posterior mean of a sum over those events: of 1, of their amplitudes, of their times after the
    sample, of the squares of both, of their misfits, and of whether they touch a rail.
    """

    probability: Array
    amplitude: Array
    amplitude_square: Array
    offset: Array
    offset_square: Array
    misfit: Array
    clipped: Any


class Tally(NamedTuple):
    """The first four fields have an entry a site, and the next four an entry a sample."""

    signal: Array
    signal_square: Array
    spikes: Array
    arrivals: Arrivals
    echoes: Array
    baseline: Array
    repaired: Array
    weights: Array
    whitener: Array
    rate: Array
    spike_var: Array
    noise_var: Array


class Reading(NamedTuple):
    """An echo's time after its site, its signed height in wavelets, and its share of energy off the wavelet's shape."""

    delay: Array
    amplitude: Array
    misfit: Array


def read(shapes: Shapes, event: Event) -> Reading:
    """Match an event's echo with the wavelet at its own stretch, by Newton's method from the best half cycle."""
    amplitude = event.coefficients[WAVELET_MODE]
    frequency = shapes.geometry.frequency * jnp.exp(-event.stretch)

    def match(rigid: Reading) -> Reading:
        echo = echoes.echo(shapes, event)

        def refine(_: Array, reading: Reading) -> Reading:
            moved = event._replace(delay=reading.delay)
            atom = echoes.mode(shapes, moved, WAVELET_MODE)
            slope = echoes.mode(shapes, moved, DELAY_MODE)
            height = arrays.matmul(echo, atom) / arrays.matmul(atom, atom)
            lean = arrays.matmul(echo - height * atom, slope) / arrays.matmul(slope, slope)
            return reading._replace(
                delay=reading.delay + jnp.arctan(arrays.divide(lean, height)) / frequency, amplitude=height
            )

        def best_half_cycle(reading: Reading) -> Reading:
            delays = reading.delay + jnp.array([0, -jnp.pi, jnp.pi], echo.dtype) / frequency
            atoms = lax.map(lambda delay: echoes.mode(shapes, event._replace(delay=delay), WAVELET_MODE), delays)
            return reading._replace(delay=arrays.at(delays, jnp.argmax(jnp.abs(arrays.matmul(atoms, echo)))))

        # A cloud can move an echo's weight to the next half cycle.
        start = arrays.when(event.kind >= Kind.LOOSE, best_half_cycle, rigid)
        reading = lax.fori_loop(0, _NEWTON_STEPS, refine, start)
        atom = echoes.mode(shapes, event._replace(delay=reading.delay, stretch=jnp.zeros_like(amplitude)), WAVELET_MODE)
        rest = echo - arrays.matmul(echo, atom) / arrays.matmul(atom, atom) * atom
        return reading._replace(misfit=arrays.divide(arrays.matmul(rest, rest), arrays.matmul(echo, echo)))

    return arrays.when(event.kind != Kind.ON_GRID, match, Reading(event.delay, amplitude, jnp.zeros_like(amplitude)))


def on_sites(state: State) -> tuple[Array, Arrivals]:
    """The signal, in which each event is shared between the sites on either side of it; and the arrivals.

    Which of those are clipped does not depend on the draw, and is left for the end.
    """
    shapes = state.shapes
    sites = len(state.events.kind)

    def add_event(site: Array, event: Event, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        delay, amplitude, misfit = read(shapes, event)
        before, nearest = (
            jnp.clip(site + whole.astype(jnp.int32), 0, sites - 1) for whole in (jnp.floor(delay), jnp.round(delay))
        )
        late = jnp.clip(delay - (before - site).astype(delay.dtype), 0, 1)
        offset = delay - (nearest - site).astype(delay.dtype)
        moments = Arrivals(jnp.ones_like(delay), amplitude, amplitude**2, offset, offset**2, misfit, clipped=None)
        signal = arrays.add_at(totals[0], before, amplitude * jnp.stack([1 - late, late]))
        return signal, arrays.add_at(totals[1], nearest, jnp.stack(moments[:-1])[None])

    dtype = state.wavelet.dtype
    blank = jnp.zeros(sites + 1, dtype), jnp.zeros((sites, len(Arrivals._fields) - 1), dtype)
    signal, moments = echoes.over_events(state, add_event, blank)
    return signal[:-1], Arrivals._make([*moments.T, None])


def tally(problem: Problem, state: State) -> Tally:
    signal, arrivals = on_sites(state)
    return Tally(
        signal=signal,
        signal_square=signal**2,
        spikes=jnp.minimum(arrivals.probability, 1),
        arrivals=arrivals,
        echoes=state.echoes[MOST_ORDER:],
        baseline=noise.whole_baseline(state),
        repaired=state.repairs.values,
        weights=state.noise.weights,
        whitener=state.noise.whitener,
        rate=population.mean_rate(problem, state),
        spike_var=state.spike_var,
        noise_var=state.noise.variance,
    )
