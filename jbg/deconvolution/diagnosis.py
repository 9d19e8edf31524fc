"""Whether the model describes a trace: the residual should be noise, and the events independent and like the wavelet.

Each sign of trouble must be both large, and beyond chance.
"""

import jax.numpy as jnp
from jax import Array

from jbg._numerics import arrays
from jbg.deconvolution import echoes, model, noise
from jbg.deconvolution.background import LEAST_WEIGHT, Split
from jbg.deconvolution.model import Problem
from jbg.deconvolution.tally import Tally

_BEYOND_CHANCE = 4.0  # standard errors
_MOST_KURTOSIS = 3.0  # in excess of a normal's
_NEGLIGIBLE = 1e-4  # of the trace's power. A residual that is weaker does no harm, whatever its shape.
_MOST_LEFT = 0.1  # of the echoes' energy, which the residual may have under them beyond its noise
_UNDER_ECHO = 0.01  # of the echoes' greatest power
_MOST_MISFIT = 0.4  # of the echoes' energy, which may be off the wavelet's shape
_MOST_GROUPED = 0.25  # of the events, which may be in groups beyond those that chance would make
_GROUPS_BEYOND_CHANCE = 2.5  # Fewer will do, as the error of a count that is near its total is overstated.


def is_poor(problem: Problem, mean: Tally, split: Split, wavelet: Array, decay: Array) -> Array:
    """`mean` is the posterior's, and the wavelet has unit energy."""
    residual = problem.seen.ravel() * (mean.repaired - mean.baseline - mean.echoes)
    arrivals = mean.arrivals
    misfit = arrays.divide(arrivals.amplitude_square * arrivals.misfit, arrivals.probability)
    geometry = echoes.geometry_of(wavelet, decay)
    # One echo that is told as two, or as a thicket of more.
    reaches = jnp.stack([model.CORE_TURN / geometry.sharpness, model.GROUP_DURATIONS * geometry.duration])
    return (
        _is_spiky(residual, mean)
        | _follows_echoes(problem.seen.ravel(), residual - problem.seen.ravel() * split.echoes, mean.echoes)
        | (jnp.sum(misfit) > _MOST_MISFIT * jnp.sum(arrivals.amplitude_square))
        | _is_grouped(problem, mean.spikes, reaches)
    )


def _is_spiky(residual: Array, mean: Tally) -> Array:
    squares = mean.weights * noise.whiten(residual, mean.whitener) ** 2
    count = jnp.sum(mean.weights > LEAST_WEIGHT, dtype=squares.dtype)
    # Rounded or exact data may have less noise than the model's least.
    variance = jnp.maximum(jnp.sum(squares) / count, jnp.maximum(mean.noise_var, _NEGLIGIBLE))
    kurtosis = jnp.sum((squares / variance) ** 2) / count - 3
    return kurtosis > jnp.maximum(_MOST_KURTOSIS, _BEYOND_CHANCE * jnp.sqrt(24 / count))


def _follows_echoes(seen: Array, residual: Array, echoes: Array) -> Array:
    power = seen * echoes**2
    under = power > _UNDER_ECHO * jnp.max(power)
    count = jnp.sum(under, dtype=power.dtype)
    quiet = jnp.sum(jnp.where(under, 0, residual**2)) / (jnp.sum(seen) - count)
    excess = jnp.sum(jnp.where(under, residual**2, 0)) - count * quiet
    return (excess > _MOST_LEFT * jnp.sum(power)) & (excess > quiet * (count + _BEYOND_CHANCE * jnp.sqrt(2 * count)))


def _is_grouped(problem: Problem, spikes: Array, reaches: Array) -> Array:
    """Whether too many events have a neighbour within the first reach, or two within the second."""
    total = jnp.sum(spikes)
    sites = jnp.arange(len(spikes))
    reaches = jnp.maximum(reaches, 1).astype(sites.dtype)[:, None]
    sums = arrays.pad(jnp.cumsum(spikes), 1, 0)
    within = arrays.take(sums, jnp.minimum(sites + reaches + 1, len(spikes))) - arrays.take(
        sums, jnp.maximum(sites - reaches, 0)
    )
    grouped = jnp.sum(spikes * (within > jnp.array([[1.5], [2.5]], spikes.dtype)), 1)

    expected = 2 * reaches[:, 0].astype(spikes.dtype) * total / problem.sample_count
    chance = 1 - jnp.exp(-expected) * (1 + expected * jnp.array([0, 1], spikes.dtype))
    # Events join groups two or three at a time.
    error = jnp.sqrt(jnp.array([2, 3], spikes.dtype) * (1 + total * chance * (1 - chance)))
    return jnp.any(grouped - total * chance > jnp.maximum(_MOST_GROUPED * total, _GROUPS_BEYOND_CHANCE * error))
