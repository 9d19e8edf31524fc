"""Where a move tries to put an event, and what shape it tries to give one."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbg._numerics import arrays
from jbg._numerics.regression import Regression
from jbg.deconvolution import model, population
from jbg.deconvolution.model import Event, Geometry, Kind, Rules
from jbg.deconvolution.window import Medium, Placed

# A scan compares this many cells and nowhere. XLA is slow to reduce more entries, and wider windows mix no better.
CELLS = 31
NOWHERE = CELLS
# The scan takes every event for a rigid one. This share of its proposals ignore it, so that none is out of reach.
_BLIND_SHARE = 0.02
_SOFTNESS = 1.7  # makes the softplus follow the mean of a unit normal's positive part
# The chance that a reshaping tries each `Kind`, a row for each that it starts from. Near kinds are likelier to do.
_KIND_STEPS = np.array(
    [[1, 0, 0, 0, 0], [0, 1, 0, 0, 0], [0, 0, 0.35, 0.35, 0.30], [0, 0, 0.20, 0.40, 0.40], [0, 0, 0.15, 0.15, 0.70]]
)
_SAME_LOOSENESS = 0.4  # the chance that an event which stays loose keeps its looseness
# A step in time and stretch changes the echo by a share between these, evenly in the logarithm. With a new kind
# most steps must be small.
_LEAST_STEP, _LEAST_STEP_WITH_KIND, _MOST_STEP = 0.03, 0.003, 1.5
_FIRST_STRETCH = 0.02  # the scale of the Cauchy stretch that an event starts from when it is freed
_MERGING_TURN = 2.5  # radians: events of one sign that are closer than this merge at their centre of mass


class Scanner(NamedTuple):
    """A column for each cell of `stride` sites, with the whitened wavelet at its middle; and zeros for nowhere."""

    echoes: Array
    squares: Array
    stride: Array

    @property
    def sites(self) -> Array:
        """Those of a window."""
        return CELLS * self.stride


class Aim(NamedTuple):
    """If `taken`, this step replaces the random one. It is not reversible, so only annealing aims."""

    taken: Array
    splits: Array
    delay: Array
    stretch: Array


class Lone(NamedTuple):
    """One more rigid event, with a normal prior.

    Attributes:
        gain: What it adds to the log evidence.
        score: Its amplitude's posterior mean, in posterior deviations.
        spread: Its amplitude's prior variance over the posterior one.
    """

    gain: Array
    score: Array
    spread: Array


def lone_event(match: Array, energy: Array, variance: Array) -> Lone:
    """From its echo's products with the residual and with itself, at unit noise, and its prior variance."""
    spread = 1 + variance * jnp.maximum(energy, 0)
    score = match * jnp.sqrt(variance / spread)
    return Lone((score**2 - jnp.log(spread)) / 2, score, spread)


def new_event(counts: Array, rigid: Array, uniform: Array) -> Event:
    """An event from the prior, but for its coefficients."""
    kind = arrays.choose(population.kind_shares(counts, rigid), uniform[0])
    return Event(
        kind=kind + jnp.where(kind == Kind.LOOSE, uniform[4] * len(model.LOOSENESS), 0).astype(jnp.int32),
        delay=jnp.where(kind >= Kind.TIMED, uniform[1] - 0.5, 0),
        stretch=jnp.where(kind >= Kind.STRETCHED, population.draw_stretch(uniform[2]), 0),
        size=jnp.where(rigid, 0, arrays.choose(jnp.asarray(model.SIZE_WEIGHTS, uniform.dtype), uniform[3])),
        coefficients=jnp.zeros(model.MODES, uniform.dtype),
    )


def scan(
    rules: Rules,
    rigid: Array,
    medium: Medium,
    scanner: Scanner,
    energies: Array,
    fit: Regression,
    variance: Array,
    log_odds: Array,
    greedy: Array,
) -> Array:
    """The chance of proposing each cell, and last of none: the posterior of one more rigid event, given the fit.

    `energies` are those of the scanner's echoes in this window. `variance` is the event's, and `log_odds` has its prior
    for each cell.
    """
    samples = len(medium.roots)

    def matches(values: Array) -> Array:
        return arrays.matmul(medium.roots * values[:samples], scanner.echoes)

    def unexplained(index: Array, energy: Array) -> Array:
        return energy - matches(arrays.at(fit.basis, index)) ** 2

    energy = lax.fori_loop(jnp.int32(0), fit.columns, unexplained, energies)
    gain, score, spread = lone_event(matches(fit.residual), energy, variance)
    gain += log_odds
    # Nearly the posterior mean of the amplitude's size. One that is clearly of the wrong sign gets no credit.
    size = jax.nn.softplus(_SOFTNESS * score) / _SOFTNESS if rules.positive else jnp.sqrt(score**2 + 2 / math.pi)
    factor = population.log_amplitude_factor(rules, rigid, medium.alike, size * lax.rsqrt(spread))
    if rules.positive:
        factor -= jnp.minimum(score, 0) ** 2 / 2
    gain += jnp.where(jnp.arange(CELLS + 1) == NOWHERE, 0, factor)
    weights = jnp.exp(gain - arrays.short_max(jnp.maximum(gain, 0)))
    weights = jnp.where(greedy, weights == 1, weights)
    blind = jnp.asarray([*[0.5 / CELLS] * CELLS, 0.5], gain.dtype)
    return (1 - _BLIND_SHARE) / jnp.sum(weights) * weights + _BLIND_SHARE * blind


def reshape(
    geometry: Geometry, counts: Array, placed: Placed, uniform: Array, normal: Array, aim: Aim, hops: Array
) -> tuple[Placed, Array]:
    """Another kind, time and stretch for an event; and the log ratio of their priors over their proposals.

    A stretch that the old kind lacks is drawn first, so that the step is a symmetric walk.
    """
    site, old = placed
    steps = jnp.asarray(_kind_steps(), uniform.dtype)
    kind = arrays.choose(arrays.at(steps, old.kind), uniform[0])
    kind = jnp.where(aim.splits & (old.kind > Kind.TIMED), Kind.TIMED, kind)
    first_stretch = jnp.where(aim.taken, 0, _FIRST_STRETCH * normal[0] / normal[1])
    stretch = jnp.where(old.kind >= Kind.STRETCHED, old.stretch, first_stretch)

    least = jnp.where(kind == old.kind, math.log(_LEAST_STEP), math.log(_LEAST_STEP_WITH_KIND))
    walk = jnp.exp(least + (math.log(_MOST_STEP) - least) * uniform[1]) * normal[2:]
    turn = walk[0] + hops * math.pi * jnp.sign(walk[0])
    time = old.delay + jnp.where(aim.taken, aim.delay, turn / geometry.frequency)
    stretches = (kind >= Kind.STRETCHED) | (old.kind >= Kind.STRETCHED)
    new_stretch = stretch + jnp.where(stretches, jnp.where(aim.taken, aim.stretch, walk[1] / geometry.stretch_gain), 0)
    whole = jnp.floor(time + 0.5)

    def log_weight(kind: Array, other: Array, stretch: Array) -> Array:
        unused = -jnp.log(math.pi * _FIRST_STRETCH * (1 + jnp.where(aim.taken, 1, stretch / _FIRST_STRETCH) ** 2))
        density = jnp.where(kind >= Kind.STRETCHED, population.log_stretch_prior(stretch), unused)
        return (
            population.log_kind_prior(counts, kind == Kind.ON_GRID, kind)
            + density
            + jnp.log(arrays.at(arrays.at(steps, kind), other))
        )

    new = old._replace(
        kind=kind,
        delay=jnp.where(kind >= Kind.TIMED, time - whole, 0),
        stretch=jnp.where(kind >= Kind.STRETCHED, new_stretch, 0),
    )
    log_ratio = log_weight(kind, old.kind, new_stretch) - log_weight(old.kind, kind, stretch)
    return Placed(site + whole.astype(jnp.int32), new), log_ratio


def aim_of(geometry: Geometry, reshaped: Placed, merged: Placed, taken: Array, places: Array) -> Aim:
    """A step to where the slopes' coefficients point, which is Newton's; or toward an event that is to be merged."""
    event = reshaped.event
    amplitude = event.coefficients[model.WAVELET_MODE]
    other = merged.event.coefficients[model.WAVELET_MODE]
    slopes = jnp.clip(arrays.divide(event.coefficients[model.DELAY_MODE : model.STRETCH_MODE + 1], amplitude), -1, 1)
    gap = (merged.site - reshaped.site).astype(amplitude.dtype) + merged.event.delay - event.delay
    joins = (
        (merged.event.kind != Kind.NONE) & (amplitude * other > 0) & (jnp.abs(gap) * geometry.sharpness < _MERGING_TURN)
    )
    newton = slopes[0] * jnp.exp(event.stretch) / geometry.frequency
    splits = taken & places & (merged.event.kind == Kind.NONE)
    return Aim(
        taken,
        splits,
        jnp.where(joins, gap * arrays.divide(other, amplitude + other), newton),
        slopes[1] / geometry.stretch_gain,
    )


def _kind_steps() -> np.ndarray:
    """`_KIND_STEPS` with a row and a column for each looseness."""
    rungs = len(model.LOOSENESS)
    family = np.minimum(np.arange(model.KINDS), Kind.LOOSE)
    steps = _KIND_STEPS[family][:, family]
    steps[: Kind.LOOSE, Kind.LOOSE :] /= rungs
    steps[Kind.LOOSE :, Kind.LOOSE :] *= np.where(np.eye(rungs), _SAME_LOOSENESS, (1 - _SAME_LOOSENESS) / (rungs - 1))
    return steps
