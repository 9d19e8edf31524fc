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

CELLS = 32  # places that a scan compares. XLA is slow to reduce more entries, and wider windows mix no better.
NOWHERE = CELLS
# The scan takes every event for a rigid one. This share of its proposals ignore it, so that none is out of reach.
_BLIND_SHARE = 0.02
# A reshaping keeps its kind half the time. Otherwise it follows the trace's shares, or these, with equal chances.
_KIND_TRIES = np.array([0, 0.2, 0.3, 0.15, *[0.35 / len(model.LOOSENESS)] * len(model.LOOSENESS)])
# Its steps in time and stretch change the echo by between these shares, evenly in the logarithm.
_LEAST_STEP, _MOST_STEP = 0.03, 2.0
_FIRST_STRETCH = 0.05  # the deviation of the stretch that a rigid event starts from when it is freed


class Scanner(NamedTuple):
    """The whitened wavelet at the middle of each cell, one a row. A cell is `stride` sites."""

    echoes: Array
    squares: Array
    stride: Array


def new_event(counts: Array, uniform: Array) -> Event:
    """An event from the prior, but for its coefficients."""
    kind = arrays.choose(population.kind_shares(counts), uniform[0])
    return Event(
        kind=kind,
        delay=jnp.where(kind >= Kind.TIMED, uniform[1] - 0.5, 0),
        stretch=jnp.where(kind >= Kind.STRETCHED, population.draw_stretch(uniform[2]), 0),
        size=arrays.choose(jnp.asarray(model.SIZE_WEIGHTS, uniform.dtype), uniform[3]),
        coefficients=jnp.zeros(model.MODES, uniform.dtype),
    )


def scan(
    rules: Rules, medium: Medium, scanner: Scanner, fit: Regression, variance: Array, log_odds: Array, greedy: Array
) -> Array:
    """The chance of proposing each cell, and last of none: the posterior of one more rigid event, given the fit.

    `variance` is the event's, and `log_odds` has its prior for each cell.
    """
    samples = len(medium.roots)

    def matches(values: Array) -> Array:
        return arrays.matmul(scanner.echoes, medium.roots * values[:samples])

    def unexplained(index: Array, energy: Array) -> Array:
        return energy - matches(arrays.at(fit.basis, index)) ** 2

    energy = lax.fori_loop(jnp.int32(0), fit.count, unexplained, arrays.matmul(scanner.squares, medium.roots**2))
    spread = 1 + variance * jnp.maximum(energy, 0)
    score = matches(fit.residual) * jnp.sqrt(variance / spread)
    gain = log_odds + (score**2 - jnp.log(spread)) / 2
    if rules.positive:
        # Nearly the posterior mean of the amplitude's positive part. Clear negatives get no credit for their size.
        gain += population.log_positive_factor(jax.nn.softplus(1.7 * score) / 1.7 * lax.rsqrt(spread))
        gain -= jnp.minimum(score, 0) ** 2 / 2
    top = arrays.short_max(jnp.maximum(gain, 0))
    weights = jnp.exp(jnp.append(gain, 0) - top)
    weights = jnp.where(greedy, weights == 1, weights)
    blind = jnp.asarray([*[0.5 / CELLS] * CELLS, 0.5], gain.dtype)
    return (1 - _BLIND_SHARE) / (jnp.sum(weights[:CELLS]) + weights[CELLS]) * weights + _BLIND_SHARE * blind


def reshape(
    geometry: Geometry, counts: Array, placed: Placed, uniform: Array, normal: Array, climbs: Array
) -> tuple[Placed, Array]:
    """Another kind, time and stretch for an event; and the log ratio of their priors over their proposals.

    A delay or stretch that the old kind lacks is drawn first, so that the step is a symmetric walk. With `climbs`,
    half the steps go instead where the slopes' coefficients point. That is not reversible, and is for annealing.
    """
    site, old = placed
    shares = population.kind_shares(counts)
    tries = (shares + jnp.asarray(_KIND_TRIES, shares.dtype)) / 2
    kind = jnp.where(uniform[0] < 0.5, old.kind, arrays.choose(tries, uniform[1]))
    delay = jnp.where(old.kind >= Kind.TIMED, old.delay, uniform[2] - 0.5)
    stretch = jnp.where(old.kind >= Kind.STRETCHED, old.stretch, _FIRST_STRETCH * normal[0])

    walk = _LEAST_STEP * jnp.exp(math.log(_MOST_STEP / _LEAST_STEP) * uniform[3]) * normal[1:3]
    amplitude = old.coefficients[model.WAVELET_MODE]
    slopes = arrays.divide(old.coefficients[model.DELAY_MODE : model.STRETCH_MODE + 1], amplitude)
    newton = climbs & (uniform[4] < 0.5) & (old.kind >= Kind.TIMED)
    step = jnp.where(newton, jnp.clip(slopes, -1, 1), walk)
    # The walk in time must not depend on the stretch, or it would not be symmetric.
    time = delay + step[0] / geometry.frequency * jnp.where(newton, jnp.exp(old.stretch), 1)
    new_stretch = stretch + step[1] / geometry.stretch_gain
    whole = jnp.floor(time + 0.5)

    def log_weight(kind: Array, stretch: Array) -> Array:
        unused = -((stretch / _FIRST_STRETCH) ** 2) / 2 - math.log(_FIRST_STRETCH * math.sqrt(math.tau))
        density = jnp.where(kind >= Kind.STRETCHED, population.log_stretch_prior(stretch), unused)
        return jnp.log(arrays.at(shares / tries, kind)) + density

    # Between rigid kinds the stretch plays no part. Elsewhere a step that frees or fixes it must carry it along.
    stretches = (kind >= Kind.STRETCHED) | (old.kind >= Kind.STRETCHED)
    new_stretch = jnp.where(stretches, new_stretch, stretch)
    new = old._replace(
        kind=kind,
        delay=jnp.where(kind >= Kind.TIMED, time - whole, 0),
        stretch=jnp.where(kind >= Kind.STRETCHED, new_stretch, 0),
    )
    return Placed(site + whole.astype(jnp.int32), new), log_weight(kind, new_stretch) - log_weight(old.kind, stretch)
