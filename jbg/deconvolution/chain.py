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
from jbg._numerics import arrays, gamma
from jbg.deconvolution import (
    baseline,
    colour,
    echoes,
    grid,
    levels,
    model,
    noise,
    planning,
    population,
    repairs,
    sweep,
    transients,
    tuning,
    wavelet,
)
from jbg.deconvolution.model import (
    MOST_ORDER,
    Baseline,
    Event,
    Kind,
    KnownColour,
    Noise,
    Problem,
    Repairs,
    Rules,
    Samples,
    State,
    Tuning,
)
from jbg.deconvolution.repairs import Repaired
from jbg.deconvolution.sweep import Swept
from jbg.estimation.bayesian import Priors

_WAVELET_STREAM = 0
# Of the noise that a burst or a wild sample must pass, for each unit of reluctance: births go first.
_RELUCTANT_RISE = 0.08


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
    """What a schedule tells one step. The default samples every part.

    Attributes:
        cooling: The factor by which the events' signal-to-noise ratio may grow.
        reluctance: What is added to the repulsion of free events.
        drifts: Whether a new baseline may drift.
        wild: Whether a sample may turn wild.
        baseline, colour, changes, repairs, levels, events, wavelet: Whether to update that part.
    """

    phase: Any = Phase.SAMPLE
    cooling: Any = 1.0
    reluctance: Any = 0.0
    drifts: Any = True
    wild: Any = True
    baseline: Any = True
    colour: Any = True
    changes: Any = True
    repairs: Any = True
    levels: Any = True
    events: Any = True
    wavelet: Any = True


class _Dice(NamedTuple):
    """A step's uniforms and normals, but for those of its moves."""

    drift: Array
    knots: Array
    order: Array
    colour: Array
    parity: Array
    levels: Array
    gamma_uniform: Array  # a row for the noise variance, and two for the rate
    gamma_normal: Array
    sweep: Array
    spike_var: Array


def problem_of(samples: Samples, taps: int, priors: Priors, known: KnownColour) -> Problem:
    """The problem of cleaned rows, for a wavelet of this length."""
    trace, seen = samples.trace, samples.seen
    possible = arrays.back_project(seen.ravel(), jnp.ones(taps, trace.dtype)) > 0
    peak_power = jnp.max(trace**2)
    count = jnp.sum(seen)
    least_noise_var = jnp.maximum(model.LEAST_NOISE * peak_power, jnp.sum(samples.rounding_var) / count)
    known_var = jnp.exp(jnp.sum(arrays.times_log(seen, samples.known_var)) / count)
    return Problem(
        trace=trace,
        seen=seen,
        recorded=samples.recorded.ravel(),
        suspect=samples.suspect.ravel() > 0,
        rail=samples.rail.ravel(),
        possible=possible,
        sample_count=count,
        site_count=jnp.sum(possible, dtype=trace.dtype),
        peak_power=peak_power,
        priors=jax.tree.map(lambda value: jnp.asarray(value, trace.dtype), priors),
        least_noise_var=least_noise_var,
        known_var=jnp.where(known_var > 0, jnp.maximum(known_var, least_noise_var), 0),
        known=known,
    )


def init(problem: Problem, taps: Array, rigid: Array | bool, decay: Array | float = 0.0) -> State:
    """No events, and all of the trace white noise. `taps` is a wavelet of unit energy."""
    rows, length = problem.trace.shape
    sites = len(problem.possible)
    dtype = taps.dtype
    seen = problem.seen.ravel()
    zero = jnp.zeros((), dtype)
    at_sites = jnp.zeros(sites, dtype)
    indices = jnp.zeros(sites, jnp.int32)
    power = jnp.sum(problem.trace**2) / problem.sample_count
    return State(
        rigid=jnp.asarray(rigid),
        events=Event(indices, at_sites, at_sites, indices, jnp.zeros((sites, model.MODES), dtype)),
        spike_var=model.LEAST_SNR * power,
        alike=jnp.array(False),
        wavelet=taps,
        transient=transients.none(dtype),
        free_taps=jnp.int32(len(taps)),
        shapes=echoes.shapes_of(taps, echoes.geometry_of(taps, zero + decay), zero + decay),
        noise=Noise(
            whitener=jnp.eye(MOST_ORDER + 1, dtype=dtype)[0],
            colour=jnp.int32(0),
            variance=power,
            excess=zero + 1,
            levels=jnp.zeros(levels.block_count(len(seen)), jnp.int32),
            log_volume=zero,
            weights=seen,
        ),
        baseline=Baseline(
            knots=jnp.zeros((rows, baseline.knot_count(length, len(taps))), dtype),
            drift=jnp.int32(0),
            log_volume=zero,
            tangents=jnp.zeros((2, len(seen)), dtype),
        ),
        repairs=Repairs(values=problem.trace.ravel(), wild=problem.suspect),
        tuning=Tuning(
            weights=seen,
            least_spike_var=model.LEAST_SNR * power,
            repulsion=zero,
            regimes=jnp.ones_like(seen),
            regime_cost=zero,
            jumps=jnp.zeros_like(seen),
            jump_cost=zero,
            background_wavelet=taps,
            ceilings=jnp.full(levels.block_count(len(seen)), len(model.LEVELS), dtype),
            hot_var=power,
            snr=zero + model.LEAST_SNR,
            rate=zero,
            loose_share=zero,
        ),
        listed=Listing(indices, jnp.int32(0)),
        counts=jnp.zeros(len(Kind), dtype),
        echoes=jnp.zeros(MOST_ORDER + len(seen), dtype),
    )


def freed(state: State) -> State:
    """A rigid state with its events off the grid, where they were."""
    kinds = jnp.where(state.events.kind == Kind.ON_GRID, Kind.TIMED, state.events.kind).astype(jnp.int32)
    return state._replace(
        rigid=jnp.array(False),
        events=state.events._replace(kind=kinds),
        counts=jnp.sum(state.counts) * population.counted(jnp.int32(Kind.TIMED), state.counts.dtype),
    )


def step(rules: Rules, mode: Wavelet, problem: Problem, seed: Array, state: State, control: Control) -> State:
    """Update each part of the state in turn: the baseline, the noise, the events, their sizes and the wavelet."""
    dice = single_kernel(_roll)(seed, state)
    state, errors = single_kernel(_update_noise)(problem, state, control, dice, seed)

    def update_events(state: State) -> State:
        state, left = _update_events(rules, problem, state, errors, seed, control, dice)
        if mode == Wavelet.MAXIMISE:
            shrinks = control.phase == Phase.ANNEAL
            improve = single_kernel(lambda state: wavelet.improve(state, left, shrinks))
            state = arrays.when(control.wavelet, improve, state)
        if mode == Wavelet.DRAW:
            key = jax.random.wrap_key_data(streams.fold_in(seed, _WAVELET_STREAM), impl="threefry2x32")
            state = arrays.when(control.wavelet, lambda state: wavelet.draw(problem, state, left, key), state)
        return state._replace(echoes=single_kernel(echoes.synthesise)(state))

    return arrays.when(control.events, update_events, state)


def _roll(seed: Array, state: State) -> _Dice:
    knots = state.baseline.knots
    tries = gamma.TRIES
    uniforms = {
        "drift": (),
        "order": (),
        "parity": (),
        "levels": state.noise.levels.shape,
        "sweep": (3,),
        "spike_var": (3,),
        "gamma_uniform": (3, tries + 1),
    }
    normals = {"knots": knots.shape, "colour": (MOST_ORDER,), "gamma_normal": (3, tries)}
    return _Dice(**streams.named_draws(seed, 0, uniforms, normals, knots.dtype))


def _update_noise(problem: Problem, state: State, control: Control, dice: _Dice, seed: Array) -> tuple[State, Array]:
    """The state with a new baseline, repairs, noise and tuning; and its innovations."""
    anneals = control.phase != Phase.SAMPLE
    greedy = control.phase == Phase.CLIMB
    surveys = anneals & control.changes
    tolerance = 1 + control.reluctance * _RELUCTANT_RISE

    def recolour(state: State) -> State:
        return state._replace(noise=colour.draw(problem, state, dice.order, dice.colour, anneals, greedy))

    def redraw_baseline(state: State) -> State:
        whitener = state.noise.whitener
        # Under a decay, a baseline that takes over what is slow would take the echoes too.
        frees_drift = (control.phase == Phase.ANNEAL) & (state.shapes.decay == 0)
        whitener = jnp.where(frees_drift, noise.without_unit_root(whitener), whitener)
        given = state._replace(noise=state.noise._replace(whitener=whitener))
        whitened = noise.whitened_data(problem, given)
        drawn = single_kernel(baseline.draw)(problem, given, whitened, dice.drift, dice.knots, greedy, control.drifts)
        return state._replace(baseline=drawn)

    def relevel(state: State) -> State:
        ceilings = arrays.when(anneals, lambda _: levels.ceilings(state), state.tuning.ceilings)
        state = state._replace(tuning=state.tuning._replace(ceilings=ceilings))
        drawn = levels.draw(state, errors, dice.parity, dice.levels, greedy, tolerance)
        return state._replace(noise=state.noise._replace(levels=drawn))

    def repair(_: Repaired) -> Repaired:
        wild_tolerance = jnp.where(control.wild, tolerance, jnp.inf)
        return repairs.draw(problem, state, errors, seed, anneals, greedy, wild_tolerance)

    def rescale(state: State) -> State:
        gammas = dice.gamma_uniform[0], dice.gamma_normal[0]
        variance = noise.draw_variance(problem, state, errors, *gammas, anneals, greedy)
        state = state._replace(noise=state.noise._replace(variance=variance))
        tuned = arrays.when(anneals, lambda _: tuning.cooled(problem, state, control.cooling), state.tuning)
        return state._replace(tuning=tuned, spike_var=jnp.maximum(state.spike_var, tuned.least_spike_var))

    state = arrays.when(control.colour, recolour, state)
    state = state._replace(tuning=tuning.with_jumps(problem, state, surveys))
    state = arrays.when(control.baseline, redraw_baseline, state)
    errors = noise.innovations(problem, state)

    state = arrays.when(control.levels & ~state.rigid, relevel, state)
    tuned = arrays.when(anneals, lambda _: tuning.reweighted(problem, state, errors, surveys), state.tuning)
    weights = levels.weights(tuned.weights, state.noise.levels)
    state = state._replace(tuning=tuned, noise=state.noise._replace(weights=weights))

    repaired, errors = arrays.when(control.repairs, repair, Repaired(state.repairs, errors))
    return rescale(state._replace(repairs=repaired)), errors


def _update_events(
    rules: Rules, problem: Problem, state: State, errors: Array, seed: Array, control: Control, dice: _Dice
) -> tuple[State, Array]:
    """The state with new events and sizes, but not yet their echoes; and the innovations that they leave."""
    greedy = control.phase == Phase.CLIMB
    manner = planning.Manner(anneals=control.phase != Phase.SAMPLE, greedy=greedy, reluctance=control.reluctance)

    def general(_: Swept) -> Swept:
        return single_kernel(partial(sweep.sweep, rules))(problem, state, errors, seed, dice.sweep, manner)

    def on_grid(_: Swept) -> Swept:
        return single_kernel(grid.sweep)(
            problem, state, errors, seed, dice.gamma_uniform[1:], dice.gamma_normal[1:], greedy
        )

    swept = Swept(state.events, state.counts, errors)
    if rules == Rules():
        plain = single_kernel(_is_plain)(state)
        events, counts, errors = arrays.when(~plain, general, arrays.when(plain, on_grid, swept))
    else:
        events, counts, errors = general(swept)

    def resize(state: State) -> State:
        state = state._replace(listed=single_kernel(listing)(state.events.kind != Kind.NONE))
        return population.update(rules, problem, state, seed, dice.spike_var, manner.anneals, greedy)

    return single_kernel(resize)(state._replace(events=events, counts=counts)), errors


def _is_plain(state: State) -> Array:
    return state.rigid & (planning.stride_of(state) == 1) & (state.shapes.decay == 0) & grid.resolves(state)
