"""Maximum likelihood as section 4.1 finds it: a grid, then EM, finished here by Newton steps.

The unknowns are logit(rate) and the logarithms of the two variances, for squares that average 1.
Samples are on the first axis and replicates on the last.
"""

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
from jbg._numerics import arrays, checks, roots
from jbg.mixture import model
from jbg.mixture.model import Params
from jbg.status import Status

_GRID_SIDE = 10
_EM_STEPS = 3
_MOST_STEPS = 500


class MLEstimate(NamedTuple):
    """Standard errors come from the observed Fisher information.

    With the status BOUNDARY one Gaussian fits best: the rate, `spike_var` and their errors are 0.
    """

    params: Params
    standard_errors: Params
    log_likelihood: Array
    threshold: Array
    status: Array


class _Sums(NamedTuple):
    """With γ a sample's chance of being a spike and s its square, means of: ln p less that of one Gaussian;
    γ, γs, 1 − γ and (1 − γ)s; and γ(1 − γ) times 1, s and s²."""

    gain: Array
    wide: Array
    wide_power: Array
    narrow: Array
    narrow_power: Array
    doubt: Array
    doubt_1: Array
    doubt_2: Array


def ml(z: Any) -> MLEstimate:
    """The local maximum of the likelihood reached from the best point of a 10 x 10 grid.

    The gradient ends below 1e-8, or at what the precision allows, and the Hessian is checked.
    """
    return _ml_batch(checks.floats("z", z, 1))


@jax.jit
def _ml_batch(z: Array) -> MLEstimate:
    return model.on_samples(_ml, z)


def _mean(values: Array) -> Array:
    return folding.total(values) / len(values)


def _log_odds(point: Array) -> tuple[Array, Array]:
    """A sample's log odds of being a spike, as an intercept and a slope in its square."""
    return point[0] + (point[2] - point[1]) / 2, (jnp.exp(-point[2]) - jnp.exp(-point[1])) / 2


def _wide_gain(point: Array) -> Array:
    """`_gain` if every sample were a spike."""
    return -jax.nn.softplus(-point[0]) - (point[1] + jnp.exp(-point[1]) - 1) / 2


def _gain(point: Array, values: Array) -> Array:
    """The mean of ln p, less that of one Gaussian."""
    intercept, slope = _log_odds(point)
    odds = intercept + slope * values
    return _wide_gain(point) + _mean(jnp.maximum(-odds, 0) + log(1 + jnp.exp(-jnp.abs(odds))))


def _sums(point: Array, values: Array) -> _Sums:
    intercept, slope = _log_odds(point)
    against = jnp.exp(jnp.minimum(-intercept - slope * values, 60))
    wide = 1 / (1 + against)
    narrow, doubt = against * wide, against * wide * wide
    terms = (wide, wide * values, narrow, narrow * values, doubt, doubt * values, doubt * values * values)
    return _Sums(_gain(point, values), *map(_mean, terms))


def _score(point: Array, sums: _Sums) -> Array:
    wide, narrow = sums.wide_power * jnp.exp(-point[1]), sums.narrow_power * jnp.exp(-point[2])
    on_rate = sums.wide * jax.nn.sigmoid(-point[0]) - sums.narrow * jax.nn.sigmoid(point[0])
    return jnp.stack([on_rate, (wide - sums.wide) / 2, (narrow - sums.narrow) / 2])


def _information(point: Array, sums: _Sums, damping: Array | float = 0.0) -> list[list[Array]]:
    """Louis's identity: the complete information less the missing part. Damping toward 1 keeps only the
    first, which makes a Newton step an EM step."""
    wide, narrow, one = jnp.exp(-point[1]) / 2, jnp.exp(-point[2]) / 2, jnp.ones_like(point[0])
    complete = (
        jax.nn.sigmoid(point[0]) * jax.nn.sigmoid(-point[0]),
        sums.wide_power * wide,
        sums.narrow_power * narrow,
    )
    # The derivatives of a sample's log odds, each as an intercept and a slope in its square.
    lines = ((one, 0 * one), (-one / 2, wide), (one / 2, -narrow))

    def entry(i: int, j: int) -> Array:
        (a, b), (c, d) = lines[i], lines[j]
        missing = a * c * sums.doubt + (a * d + b * c) * sums.doubt_1 + b * d * sums.doubt_2
        return (complete[i] if i == j else 0) - (1 - damping) * missing

    return [[entry(i, j) for j in range(3)] for i in range(3)]


def _is_definite(matrix: list[list[Array]]) -> Array:
    minors = [roots.determinant([row[:size] for row in matrix[:size]]) > 0 for size in (1, 2, 3)]
    return minors[0] & minors[1] & minors[2]


def _em_step(sums: _Sums) -> Array:
    return jnp.log(jnp.stack([sums.wide / sums.narrow, sums.wide_power / sums.wide, sums.narrow_power / sums.narrow]))


def _best_of_grid(values: Array) -> Array:
    """Midpoints in (rate, noise_var), on the surface rate · spike_var + noise_var = 1 that holds the maximum."""
    rate, noise_var = (np.indices((_GRID_SIDE, _GRID_SIDE)).reshape(2, -1) + 0.5) / _GRID_SIDE
    grid = np.log([rate / (1 - rate), noise_var + (1 - noise_var) / rate, noise_var]).T
    # Eight samples share a logarithm: on this grid their product cannot overflow. An infinite square adds nothing.
    rough = jnp.pad(values.astype(jnp.float32), [(0, -len(values) % 8), (0, 0)], constant_values=jnp.inf)
    points = jnp.asarray(grid.T, jnp.float32)

    def gain(line: tuple[Array, Array]) -> Array:
        factors = (1 + jnp.exp(-line[0] - line[1] * part) for part in jnp.split(rough, 8))
        return folding.total(log(math.prod(factors))) / len(values)

    gains = _wide_gain(points)[:, None] + lax.map(gain, _log_odds(points))
    return jnp.asarray(grid, values.dtype)[jnp.argmax(gains, 0)].T


def _flat_gain(values: Array) -> float:
    """A mean gain over one Gaussian that rounding alone could give."""
    return 1e-11 if values.dtype == jnp.float64 else 5e-7


def _climb(values: Array) -> tuple[Array, _Sums, Array]:
    eps, flat = jnp.finfo(values.dtype).eps, _flat_gain(values)

    def step(carry: tuple) -> tuple:
        count, trial, point, sums, damping, done = carry
        new = _sums(trial, values)
        taken = ~done & ((new.gain > sums.gain - 16 * eps * (1 + jnp.abs(sums.gain))) | (damping >= 1))
        point, sums = arrays.select(taken, (trial, new), (point, sums))
        damping = jnp.where(count < _EM_STEPS, 1, jnp.where(taken, damping / 8, jnp.minimum(16 * damping + 1e-6, 1)))

        def stiffen(_: Array, damping: Array) -> Array:
            return jnp.where(
                _is_definite(_information(point, sums, damping)), damping, jnp.minimum(4 * damping + 0.01, 1)
            )

        damping, score = lax.fori_loop(0, 5, stiffen, damping), _score(point, sums)
        move = single_kernel(roots.solve)(single_kernel(_information)(point, sums, damping), score)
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
    carry = (jnp.int32(0), start, start, _Sums(*[zero] * 8), zero + 1, zero > 0)
    _, _, point, sums, _, done = lax.while_loop(lambda c: ~jnp.all(c[5]) & (c[0] < _MOST_STEPS), step, carry)
    point = _em_step(sums)  # exactly onto the power surface
    return jnp.where(point[1] < point[2], jnp.stack([-point[0], point[2], point[1]]), point), sums, done


def _ml(z: Array) -> MLEstimate:
    values, unit, status = model.squares(z)
    size, power = len(values), _mean(values)
    values, unit = values / power, unit * jnp.sqrt(power)
    point, sums, converged = _climb(lax.stop_gradient(values))
    interior = sums.gain > 2 * _flat_gain(values)
    point = jnp.where(interior, point, jnp.array([[0.0], [1.0], [-1.0]], z.dtype))
    point = roots.implicit(lambda point, values: _score(point, _sums(point, values)), point, values)

    sums = _sums(point, values)
    information = _information(point, sums)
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
        (~(converged & _is_definite(information)), Status.NOT_CONVERGED),
    )
    threshold = model.decision_threshold(params)
    threshold = jnp.where(interior, jnp.where(interior, threshold, 0) * unit * unit, jnp.inf)
    likelihood = size * (gain - math.log(2 * math.pi * math.e) / 2 - jnp.log(unit))
    numbers = model.rescaled(params, unit), model.rescaled(errors, unit), likelihood, threshold
    return MLEstimate(*_outcomes.with_status(status, *numbers))
