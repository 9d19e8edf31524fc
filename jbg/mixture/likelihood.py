"""Maximum likelihood as section 4.1 finds it: a grid, then EM, finished here by Newton steps."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbg import _outcomes
from jbg._backend import folding
from jbg._backend.compiling import single_kernel
from jbg._backend.elementary import log
from jbg._backend.entry import public
from jbg._numerics import arrays, checks, roots
from jbg.mixture import model, surface
from jbg.mixture.model import Params
from jbg.status import Status

_GRID_SIDE = 10
_FACTORS = 8  # This many samples share a logarithm, since on the grid their product cannot overflow.
_EM_STEPS = 3
_MOST_STEPS = 500


class MLEstimate(NamedTuple):
    """Standard errors come from the observed Fisher information. In small samples they mislead: use `ml_intervals`.

    With the status BOUNDARY one Gaussian fits best: the rate, `spike_var` and their errors are 0.
    """

    params: Params
    standard_errors: Params
    log_likelihood: Array
    threshold: Array
    status: Array


@public
def ml(z: Any) -> MLEstimate:
    """The local maximum of the likelihood reached from the best point of a 10 x 10 grid.

    The gradient ends below 1e-8, or at what the precision allows, and the Hessian is checked.

    Args:
        z: (..., N), with the samples on the last axis.

    Returns:
        Each field (...).
    """
    return _ml_batch(checks.floats("z", z, 1))


@jax.jit
def _ml_batch(z: Array) -> MLEstimate:
    return model.on_samples(maximise, z)


def _em_step(sums: surface.Sums) -> Array:
    return jnp.log(jnp.stack([sums.wide / sums.narrow, sums.wide_power / sums.wide, sums.narrow_power / sums.narrow]))


def _best_of_grid(values: Array) -> Array:
    """Midpoints in (rate, noise_var), on the surface rate · spike_var + noise_var = 1 that holds the maximum."""
    rate, noise_var = (np.indices((_GRID_SIDE, _GRID_SIDE)).reshape(2, -1) + 0.5) / _GRID_SIDE
    grid = np.log([rate / (1 - rate), noise_var + (1 - noise_var) / rate, noise_var]).T
    # An infinite square adds nothing.
    rough = jnp.pad(values.astype(jnp.float32), [(0, -len(values) % _FACTORS), (0, 0)], constant_values=jnp.inf)
    points = jnp.asarray(grid.T, jnp.float32)

    def gain(line: tuple[Array, Array]) -> Array:
        factors = (1 + jnp.exp(-line[0] - line[1] * part) for part in jnp.split(rough, _FACTORS))
        return folding.total(log(math.prod(factors))) / len(values)

    gains = surface.wide_gain(points)[:, None] + lax.map(gain, surface.log_odds(points))
    return jnp.asarray(grid, values.dtype)[jnp.argmax(gains, 0)].T


def _flat_gain(values: Array) -> float:
    """A mean gain over one Gaussian that rounding alone could give."""
    return 1e-11 if values.dtype == jnp.float64 else 5e-7


def _climb(values: Array) -> tuple[Array, surface.Sums, Array]:
    eps, flat = jnp.finfo(values.dtype).eps, _flat_gain(values)

    def step(carry: tuple) -> tuple:
        count, trial, point, sums, damping, done = carry
        new = surface.sums_at(trial, values)
        taken = ~done & ((new.gain > sums.gain - 16 * eps * (1 + jnp.abs(sums.gain))) | (damping >= 1))
        point, sums = arrays.select(taken, (trial, new), (point, sums))
        damping = jnp.where(count < _EM_STEPS, 1, jnp.where(taken, damping / 8, jnp.minimum(16 * damping + 1e-6, 1)))

        def stiffen(_: Array, damping: Array) -> Array:
            return jnp.where(
                surface.is_definite(surface.information(point, sums, damping)),
                damping,
                jnp.minimum(4 * damping + 0.01, 1),
            )

        damping, score = lax.fori_loop(0, 5, stiffen, damping), surface.score(point, sums)
        move = single_kernel(roots.solve)(single_kernel(surface.information)(point, sums, damping), score)
        trial = jnp.where(damping < 1, point + move / jnp.maximum(jnp.max(jnp.abs(move), 0), 1), _em_step(sums))
        # The paper's bound is on the summed gradient in (rate, spike_var, noise_var).
        steepness, smallest = (
            jnp.max(jnp.abs(score), 0),
            jnp.minimum(jnp.exp(point[2]), jax.nn.sigmoid(-jnp.abs(point[0]))),
        )
        done |= steepness < jnp.maximum(1e-9 * smallest / len(values), 8 * eps * jnp.minimum(sums.wide, sums.narrow))
        done |= (steepness < 64 * eps) & (count > _EM_STEPS) & (damping < 1e-4)
        done |= (jnp.abs(sums.gain) < flat) & (steepness < 10 * flat)
        return count + 1, trial, point, sums, damping, done

    start = _best_of_grid(values)
    zero = jnp.zeros_like(start[0])
    carry = (jnp.int32(0), start, start, surface.Sums(*[zero] * 8), zero + 1, zero > 0)
    _, _, point, sums, _, done = lax.while_loop(lambda c: ~jnp.all(c[5]) & (c[0] < _MOST_STEPS), step, carry)
    point = _em_step(sums)  # exactly onto the power surface
    return jnp.where(point[1] < point[2], jnp.stack([-point[0], point[2], point[1]]), point), sums, done


def maximise(z: Array) -> MLEstimate:
    """`ml`, with samples on the first axis and replicates on the last."""
    values, unit, status = model.squares(z)
    size, power = len(values), surface.mean(values)
    values, unit = values / power, unit * jnp.sqrt(power)
    point, sums, converged = _climb(lax.stop_gradient(values))
    interior = sums.gain > 2 * _flat_gain(values)
    point = jnp.where(interior, point, jnp.array([[0.0], [1.0], [-1.0]], z.dtype))
    point = roots.implicit(lambda point, values: surface.score(point, surface.sums_at(point, values)), point, values)

    sums = surface.sums_at(point, values)
    information = surface.information(point, sums)
    rate, wide_var, noise_var, zero = (
        jax.nn.sigmoid(point[0]),
        jnp.exp(point[1]),
        jnp.exp(point[2]),
        jnp.zeros_like(unit),
    )
    slopes = ((rate * (1 - rate), zero, zero), (zero, wide_var, -noise_var), (zero, zero, noise_var))
    errors = (jnp.sum(jnp.stack(slope) * roots.solve(information, slope), 0) / size for slope in slopes)
    found = (
        Params(rate, wide_var - noise_var, noise_var),
        Params(*(arrays.sqrt(jnp.maximum(v, 0)) for v in errors)),
        sums.gain,
    )
    params, errors, gain = arrays.select(interior, found, (Params(0, 0, 1), Params(0, 0, math.sqrt(2 / size)), 0))

    status = _outcomes.first_status(
        (status != 0, status),
        (~interior, Status.BOUNDARY),
        (~(converged & surface.is_definite(information)), Status.NOT_CONVERGED),
    )
    threshold = model.decision_threshold(params)
    threshold = jnp.where(interior, jnp.where(interior, threshold, 0) * unit * unit, jnp.inf)
    likelihood = size * (gain - math.log(2 * math.pi * math.e) / 2 - jnp.log(unit))
    numbers = model.rescaled(params, unit), model.rescaled(errors, unit), likelihood, threshold
    return MLEstimate(*_outcomes.with_status(status, *numbers))
