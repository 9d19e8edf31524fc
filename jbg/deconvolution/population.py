"""The prior of the events: how many there are, of which kinds, and how large."""

import math
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbg._backend import streams
from jbg._numerics import arrays
from jbg.deconvolution import echoes, model
from jbg.deconvolution.model import Event, Kind, Problem, Rules, State

_FORBIDDEN = 1e12  # finite, so that events which a change of the wavelet has left too close can part
_TYPICAL = math.sqrt(2)  # the root mean square of a standard Rayleigh variable
_CANDIDATES = 16  # values of `spike_var` that one draw chooses among


def kind_shares(counts: Array, rigid: Array) -> Array:
    """The chance of each `Kind` for one more event, given the counts of the others."""
    weights = counts + jnp.asarray(model.KIND_COUNTS, counts.dtype)
    return jnp.where(rigid, jnp.arange(len(Kind)) == Kind.ON_GRID, weights / jnp.sum(weights))


def log_kind_prior(counts: Array, rigid: Array, kind: Array) -> Array:
    """The log of that chance for one kind, its looseness included."""
    share = arrays.at(kind_shares(counts, rigid), jnp.minimum(kind, Kind.LOOSE))
    return jnp.log(jnp.where(kind >= Kind.LOOSE, share / len(model.LOOSENESS), share))


def counted(kind: Array, dtype: jnp.dtype) -> Array:
    """What an event adds to the counts."""
    return ((jnp.arange(len(Kind), dtype=jnp.int32) == jnp.minimum(kind, Kind.LOOSE)) & (kind != Kind.NONE)).astype(
        dtype
    )


def log_odds(rate_prior: tuple[Array, Array], count: Array, sites: Array) -> Array:
    """The prior log odds of an event at one site, given `count` at the others."""
    return jnp.log((count + rate_prior[0]) / (sites - count - 1 + rate_prior[1]))


def mean_rate(problem: Problem, state: State) -> Array:
    """The posterior mean of the rate, given the events."""
    events, gaps = problem.priors.rate
    return (jnp.sum(state.counts) + events) / (problem.site_count + events + gaps)


def reach(rules: Rules, taps: int, sites: int) -> int:
    """The greatest distance at which two events can repel each other."""
    return min(max(rules.min_distance - 1, taps // 2), sites)


def pair_potential(rules: Rules, state: State, length: int, reluctance: Array | float = 0.0) -> Array:
    """What two events take from the log prior, for each distance between their sites from 0 on."""
    geometry = state.shapes.geometry
    taps = len(state.wavelet)
    distance = jnp.arange(length, dtype=state.spike_var.dtype)
    free = ~state.rigid & (distance <= taps // 2)
    unresolved = free & (distance * geometry.sharpness < model.CORE_TURN)
    crowded = free & (distance <= model.CROWDING_SPACINGS * geometry.spacing)
    return jnp.where(
        unresolved | (distance < rules.min_distance), _FORBIDDEN, crowded * (state.tuning.repulsion + reluctance)
    )


def log_stretch_prior(stretch: Array) -> Array:
    mass = 2 * model.STRETCH_SCALE * float(-np.expm1(-model.MOST_STRETCH / model.STRETCH_SCALE))
    density = -jnp.abs(stretch) / model.STRETCH_SCALE - float(np.log(mass))
    return jnp.where(jnp.abs(stretch) <= model.MOST_STRETCH, density, -jnp.inf)


def draw_stretch(uniform: Array) -> Array:
    side = 2 * uniform - 1
    mass = float(-np.expm1(-model.MOST_STRETCH / model.STRETCH_SCALE))
    return -model.STRETCH_SCALE * jnp.sign(side) * jnp.log(1 - mass * jnp.abs(side))


def deviations(event: Event, spike_var: Array) -> Array:
    """The prior deviation of each of an event's coefficients."""
    size = arrays.at(jnp.asarray(model.SIZES, spike_var.dtype), event.size)
    return jnp.sqrt(spike_var * size) * arrays.at(jnp.asarray(model.DEVIATIONS, spike_var.dtype), event.kind)


def is_rayleigh(rules: Rules, rigid: Array) -> Array:
    """Whether an amplitude's size has Rayleigh's prior, which vanishes at 0 and so keeps noise from passing for faint
    events. Only the papers' own case keeps their normal prior.
    """
    return rules.positive | ~rigid


def log_amplitude_factor(rules: Rules, rigid: Array, alike: Array, standardised: Array) -> Array:
    """The log of an amplitude's prior density over the normal one."""
    size = jnp.maximum(standardised, 0) if rules.positive else jnp.abs(standardised)
    deviation = _TYPICAL * model.ALIKE_DEVIATION
    peak = jnp.exp((size**2 - ((size - _TYPICAL) / deviation) ** 2) / 2) * (size > 0) / deviation
    rayleigh = math.sqrt(math.tau) * size
    factor = jnp.where(alike, (1 - model.ALIKE_SHARE) * rayleigh + model.ALIKE_SHARE * peak, rayleigh)
    return jnp.where(is_rayleigh(rules, rigid), jnp.log(factor if rules.positive else factor / 2), 0)


def log_alike_prior(alike: Array) -> Array:
    return jnp.where(alike, math.log(model.ALIKE_CHANCE), math.log1p(-model.ALIKE_CHANCE))


def log_size_weights(rigid: Array, dtype: jnp.dtype) -> Array:
    return jnp.log(jnp.where(rigid, jnp.arange(len(model.SIZES)) == 0, jnp.asarray(model.SIZE_WEIGHTS, dtype)))


def log_size_densities(
    rules: Rules, rigid: Array, alike: Array, event: Event, spike_var: Array, anneals: Array
) -> Array:
    """ln p(size, coefficients), less a constant, for each size on the first axis and each `spike_var` on the next.

    Most of a loose event's coefficients only echo the size that they were drawn with, and would hold it back. So
    while annealing an event counts as one number: its amplitude, or its typical coefficient if that is larger.
    """
    dtype = spike_var.dtype
    squares = arrays.divide(event.coefficients, arrays.at(jnp.asarray(model.DEVIATIONS, dtype), event.kind)) ** 2
    modes = echoes.mode_count(event.kind).astype(dtype)
    energy = jnp.where(anneals, jnp.maximum(squares[model.WAVELET_MODE], jnp.sum(squares) / modes), jnp.sum(squares))
    freedom = jnp.where(anneals, 1, modes)
    sizes = jnp.asarray(model.SIZES, dtype)[:, None]
    misfit = freedom * (jnp.log(sizes) + jnp.log(spike_var)) + energy / sizes / spike_var
    standardised = event.coefficients[model.WAVELET_MODE] * lax.rsqrt(sizes * spike_var)
    factor = log_amplitude_factor(rules, rigid, alike, jnp.maximum(jnp.abs(standardised), 1e-12))
    return log_size_weights(rigid, dtype)[:, None] - misfit / 2 + factor


def log_variance_prior(variance: Array, prior: tuple[Array, Array], least: Array | float) -> Array:
    """The inverse-gamma density of a variance's logarithm, cut off at `least`, less a constant."""
    shape, scale = prior
    return jnp.where(variance >= least, -shape * jnp.log(variance) - scale / variance, -jnp.inf)


def update(
    rules: Rules, problem: Problem, state: State, seed: Array, uniform: Array, anneals: Array, greedy: Array
) -> State:
    """Draw `spike_var` and whether events are alike, with the sizes summed out; and then the sizes.

    The draw is from a lattice that passes through the present value at a random place, which leaves the
    posterior as it is.
    """
    dtype = state.spike_var.dtype
    modes = jnp.sum(state.counts * jnp.where(anneals, 1, jnp.asarray(model.MODE_COUNTS[: len(Kind)], dtype)))
    step = (0.5 + uniform[0]) * jnp.sqrt(2 / (modes + 2))  # about a posterior deviation
    place = jnp.where(greedy, _CANDIDATES // 2, (uniform[1] * _CANDIDATES).astype(jnp.int32))
    candidates = state.spike_var * jnp.exp(step * (jnp.arange(_CANDIDATES, dtype=jnp.int32) - place).astype(dtype))
    candidates = jnp.tile(candidates, 2)
    alikes = jnp.arange(len(candidates)) >= _CANDIDATES

    def add_event(_: Array, event: Event, total: Array) -> Array:
        logs = log_size_densities(rules, state.rigid, alikes, event, candidates, anneals)
        top = jnp.max(logs, 0)
        summed = top + jnp.log(jnp.sum(jnp.exp(logs - top), 0))
        return total + (summed - summed[0])

    prior = log_variance_prior(candidates, problem.priors.spike_var, state.tuning.least_spike_var)
    prior += log_alike_prior(alikes)
    # The papers' normal amplitudes have one size, and their sum of squares says it all.
    rayleigh = is_rayleigh(rules, state.rigid)
    values = echoes.amplitudes(state)
    log_normal = -(jnp.sum(state.counts) * jnp.log(candidates) + arrays.matmul(values, values) / candidates) / 2
    logs = arrays.when(rayleigh, lambda _: echoes.over_events(state, add_event, prior), prior + log_normal)
    chances = arrays.softmax(logs, greedy)
    choice = arrays.choose(chances, uniform[2])
    spike_var = arrays.at(candidates, choice)
    alike = choice >= _CANDIDATES

    def resize(site: Array, event: Event, sizes: Array) -> Array:
        chances = arrays.softmax(log_size_densities(rules, state.rigid, alike, event, spike_var, anneals)[:, 0], greedy)
        return arrays.put(sizes, site, arrays.choose(chances, streams.uniform_at(seed, 1, site)))

    sizes = arrays.when(~state.rigid, partial(echoes.over_events, state, resize), state.events.size)
    return state._replace(spike_var=spike_var, alike=alike, events=state.events._replace(size=sizes))
