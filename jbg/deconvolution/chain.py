"""The Markov chain: `init` and `step`. The search, the averaging and `jbg.posterior` are schedules of this one step."""

from enum import Enum, IntEnum
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jbg._backend import streams
from jbg._backend.compiling import single_kernel
from jbg._backend.listing import Listing, listing
from jbg._numerics import arrays
from jbg.deconvolution import baseline, echoes, levels, model, noise, population, sweep, wavelet
from jbg.deconvolution.model import MOST_ORDER, Baseline, Event, Kind, Noise, Problem, Rules, State, Tuning
from jbg.estimation.bayesian import Priors
from jbg.inference.problem import Observed


class Wavelet(Enum):
    """What a step does with the wavelet. It is static."""

    HOLD = 0
    MAXIMISE = 1
    DRAW = 2


class Phase(IntEnum):
    """What a step does with everything else."""

    ANNEAL = 0  # Draw, as if the noise were stronger, and adapt the tuning.
    SAMPLE = 1  # Draw. This leaves the posterior as it is.
    CLIMB = 2  # Take the best in place of each draw, and adapt the tuning.


class Control(NamedTuple):
    """What a schedule tells one step.

    Attributes:
        cooling: The factor by which the events' signal-to-noise ratio may grow.
        events: Whether to move the events.
        coloured: Whether to draw the noise's colour.
    """

    phase: Any = Phase.SAMPLE
    cooling: Any = 1.0
    events: Any = True
    coloured: Any = True
    reluctance: Any = 0.0
    bursts: Any = True
    learns: Any = True


def problem_of(observed: Observed, taps: int, priors: Priors) -> Problem:
    """The problem of cleaned rows, for a wavelet of this length."""
    trace, seen = observed
    reached = arrays.back_project(seen.ravel(), jnp.ones(taps, trace.dtype))
    priors = jax.tree.map(lambda value: jnp.asarray(value, trace.dtype), priors)
    return Problem(trace, seen, reached > 0, priors, model.LEAST_NOISE * jnp.max(trace**2))


def init(problem: Problem, taps: Array, rigid: Array) -> State:
    """No events, and all of the trace white noise. `taps` is a wavelet of unit energy."""
    rows, length = problem.trace.shape
    sites, dtype = len(problem.possible), taps.dtype
    zero, at_sites, indices = jnp.zeros((), dtype), jnp.zeros(sites, dtype), jnp.zeros(sites, jnp.int32)
    power = jnp.sum(problem.trace**2) / jnp.sum(problem.seen)
    return State(
        rigid=jnp.asarray(rigid),
        events=Event(indices, at_sites, at_sites, indices, jnp.zeros((sites, model.MODES), dtype)),
        spike_var=10 * power,
        wavelet=taps,
        shapes=echoes.shapes_of(taps, echoes.geometry_of(taps)),
        noise=Noise(jnp.eye(MOST_ORDER + 1, dtype=dtype)[0], order=jnp.int32(0), variance=power, levels=jnp.zeros(levels.block_count(rows * length), jnp.int32), log_volume=zero),
        baseline=Baseline(jnp.zeros((rows, baseline.knot_count(length, len(taps))), dtype), jnp.int32(0), zero),
        tuning=Tuning(
            weights=problem.seen.ravel(),
            least_spike_var=10 * power,
            hot_var=power,
            snr=zero + 10,
            rate=zero,
            loose_share=zero,
            repulsion=zero,
        ),
        listed=Listing(indices, jnp.int32(0)),
        counts=jnp.zeros(len(Kind), dtype),
        echoes=jnp.zeros(rows * length, dtype),
    )


def step(rules: Rules, mode: Wavelet, problem: Problem, seed: Array, state: State, control: Control) -> State:
    """Update each part of the state in turn: the baseline, the noise, the events, their sizes and the wavelet."""
    uniform, normal = streams.draws(seed, 0, (_SCALAR_DRAWS + max(state.baseline.knots.size, len(state.noise.levels)),), state.wavelet.dtype)
    state, errors = single_kernel(_update_noise)(problem, state, control, uniform, normal)

    def update_events(state: State) -> State:
        state = single_kernel(partial(_update_events, rules))(problem, state, errors, seed, control, uniform[4:10])
        if mode == Wavelet.MAXIMISE:
            return arrays.when(control.learns, lambda state: wavelet.improve(problem, state, shrinks=control.phase == Phase.ANNEAL), state)
        if mode == Wavelet.DRAW:
            return wavelet.draw(problem, state, jax.random.wrap_key_data(streams.fold_in(seed, 0), impl="threefry2x32"))
        return state

    return arrays.when(control.events, update_events, state)


_SCALAR_DRAWS = MOST_ORDER + 2


def _update_noise(problem: Problem, state: State, control: Control, uniform: Array, normal: Array) -> tuple[State, Array]:
    """The state with a new baseline, noise and tuning; and its innovations."""
    greedy = control.phase == Phase.CLIMB
    knot_normals = normal[_SCALAR_DRAWS:][: state.baseline.knots.size].reshape(state.baseline.knots.shape)
    state = state._replace(baseline=baseline.draw(problem, state, uniform[0], knot_normals, greedy, control.coloured))

    def recolour(_: Noise) -> Noise:
        return noise.draw_colour(problem, state, uniform[1], normal[:MOST_ORDER], greedy)

    state = state._replace(noise=arrays.when(control.coloured, recolour, state.noise))
    errors = noise.innovations(problem, state)

    def relevel(old: Array) -> Array:
        return levels.draw(problem, state, errors, uniform[3], uniform[_SCALAR_DRAWS:][: len(old)], greedy)

    state = state._replace(noise=state.noise._replace(levels=arrays.when(control.bursts & ~state.rigid, relevel, state.noise.levels)))
    variance = noise.draw_variance(problem, state, errors, uniform[2], normal[MOST_ORDER], greedy)
    state = state._replace(noise=state.noise._replace(variance=variance))
    adapt = control.phase != Phase.SAMPLE
    tuning = arrays.when(adapt, lambda _: _adapted(problem, state, errors, control), state.tuning)
    return state._replace(tuning=tuning, spike_var=jnp.maximum(state.spike_var, tuning.least_spike_var)), errors


def _adapted(problem: Problem, state: State, errors: Array, control: Control) -> Tuning:
    gain = jnp.sum(noise.whiten(arrays.pad(state.wavelet, 0, MOST_ORDER), state.noise.whitener) ** 2)
    least_spike_var = model.LEAST_SNR * state.noise.variance / gain
    count = jnp.sum(state.counts)
    energy = gain * jnp.maximum(jnp.sum(population.amplitudes(state) ** 2) / jnp.maximum(count, 1), least_spike_var)
    snr = jnp.minimum(energy / state.noise.variance, state.tuning.snr * control.cooling)
    return state.tuning._replace(
        weights=noise.weights_for(problem, state, errors),
        least_spike_var=least_spike_var,
        hot_var=jnp.where(snr < energy / state.noise.variance, energy / snr, 0),
        snr=snr,
        rate=population.mean_rate(problem, state),
        loose_share=population.kind_shares(state.counts, state.rigid)[Kind.LOOSE],
    )


def _update_events(
    rules: Rules, problem: Problem, state: State, errors: Array, seed: Array, control: Control, uniform: Array
) -> State:
    climbs, greedy = control.phase != Phase.SAMPLE, control.phase == Phase.CLIMB
    events, counts = sweep.sweep(rules, problem, state, errors, seed, uniform[:3], climbs, greedy, control.reluctance)
    state = state._replace(events=events, counts=counts, listed=listing(events.kind != Kind.NONE))
    state = population.update(rules, problem, state, seed, uniform[3:], control.phase == Phase.ANNEAL, greedy)
    return state._replace(echoes=echoes.synthesise(state, state.shapes))
