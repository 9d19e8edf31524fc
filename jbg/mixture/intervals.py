"""Profile-likelihood intervals for the mixture's parameters, which hold where ML's standard errors do not.

A place is logit(rate), ln spike_var and ln noise_var, for squares that average 1. Replicates are on the last axis.
"""

import math
from statistics import NormalDist
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbg import _outcomes
from jbg._backend import batching
from jbg._backend.entry import public
from jbg._numerics import arrays, checks, roots
from jbg.mixture import likelihood, model, surface
from jbg.mixture.model import Params
from jbg.status import Status, failed

_MOST_STEPS = 200
_LONGEST_MOVE = 0.5
_DAMPINGS = (0.01, 0.1, 0.3, 0.6, 1.0)  # tried in turn, where the likelihood is not concave
_TOLERANCE = 1e-3  # in standard errors


class Intervals(NamedTuple):
    """With the status BOUNDARY one Gaussian is not ruled out, so only `noise_var` is bounded, and only above."""

    lower: Params
    upper: Params
    status: Array


class _Goal(NamedTuple):
    """The end of an interval: where `fall` is lost from the `peak`, along the coordinate that `held` marks with 1."""

    values: Array
    peak: Array
    fall: Array
    held: Array
    side: Array


class _Walk(NamedTuple):
    steps: Array
    place: Array
    arrived: Array


@public
def ml_intervals(z: Any, level: float = 0.95) -> Intervals:
    """For each parameter, the values around `ml`'s estimate that a likelihood-ratio test does not reject.

    Args:
        z: Samples on the last axis.
        level: The share of samples whose interval is to hold the truth.
    """
    if checks.positive("level", level) >= 1:
        raise ValueError(f"level must be between 0 and 1, not {level!r}")
    return _batch(checks.floats("z", z, 1), NormalDist().inv_cdf((1 + level) / 2))


@jax.jit
def _batch(z: Array, deviations: float) -> Intervals:
    fall = jnp.asarray(deviations**2 / (2 * z.shape[-1]), z.dtype)
    return batching.broadcast_call(batching.lanes(_intervals, model.chunk_width(z.shape[-1])), z=(z, 1), fall=(fall, 0))


def _intervals(z: Array, fall: Array) -> Intervals:
    values, unit, _ = model.squares(z)
    power = surface.mean(values)
    values = values / power
    unit = unit * jnp.sqrt(power)
    found = likelihood.maximise(lax.stop_gradient(z))
    interior = found.status == Status.OK
    rate, spike_var, noise_var = arrays.select(
        interior, model.rescaled(found.params, lax.stop_gradient(1 / unit)), Params(0.01, 0.01, 1.0)
    )
    best = jnp.stack([jax.scipy.special.logit(rate), jnp.log(spike_var), jnp.log(noise_var)])
    peak = jnp.where(interior, surface.gain(_point(best), values), 0)
    bounded = peak > fall

    def end(way: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        held, side, always_bounded = way
        goal = _Goal(values, peak, fall, held[:, None], side)
        wanted = interior & (bounded | always_bounded)
        walk = _walk(lax.stop_gradient(goal), best, ~wanted)
        place = roots.implicit(_imbalance, jnp.where(walk.arrived, walk.place, best), goal)
        return jnp.sum(goal.held * place, 0), walk.arrived

    sides = np.repeat([-1, 1], 3).astype(z.dtype)
    ends, arrived = lax.map(end, (np.tile(np.eye(3, dtype=z.dtype), (2, 1)), sides, np.arange(6) == 5))
    lower, upper = (Params(jax.nn.sigmoid(a), jnp.exp(b), jnp.exp(c)) for a, b, c in (ends[:3], ends[3:]))
    most_noise = jnp.where(arrived[5], upper.noise_var, 0)
    most_noise = jnp.maximum(most_noise, _gaussian_end(jnp.where(bounded, fall, fall - peak)))
    lower = arrays.select(bounded, model.rescaled(lower, unit), Params(0, 0, 0))
    upper = arrays.select(bounded, model.rescaled(upper, unit), Params(1, jnp.inf, most_noise * unit * unit))
    status = _outcomes.first_status(
        (failed(found.status), found.status), (~bounded, Status.BOUNDARY), (~jnp.all(arrived, 0), Status.NOT_CONVERGED)
    )
    return Intervals(*_outcomes.with_status(status, lower, upper))


def _point(place: Array) -> Array:
    return jnp.stack([place[0], jnp.logaddexp(place[1], place[2]), place[2]])


def _by_place(place: Array, by_point: Any) -> Array:
    """The chain rule, for derivatives on the first axis."""
    share = jax.nn.sigmoid(place[1] - place[2])
    return jnp.stack([by_point[0], share * by_point[1], (1 - share) * by_point[1] + by_point[2]])


def _imbalance(place: Array, goal: _Goal) -> Array:
    """0 at the goal: the slopes along the free coordinates, and the height above the cut."""
    sums = surface.sums_at(_point(place), goal.values)
    score = _by_place(place, surface.score(_point(place), sums))
    return jnp.where(goal.held > 0, sums.gain - goal.peak + goal.fall, score)


def _walk(goal: _Goal, start: Array, arrived: Array) -> _Walk:
    """Follow the ridge outward: Newton's steps up to it, and along it toward the cut."""
    free = 1 - goal.held
    size = len(goal.values)
    tolerance = max(_TOLERANCE / math.sqrt(size), 100 * float(jnp.finfo(start.dtype).eps) * math.sqrt(size))

    def step(walk: _Walk) -> _Walk:
        place, point = walk.place, _point(walk.place)
        sums = surface.sums_at(point, goal.values)
        score = _by_place(place, surface.score(point, sums))

        def curvature(damping: Array | float) -> Array:
            half = _by_place(place, jnp.array(surface.information(point, sums, damping)))
            return _by_place(place, jnp.swapaxes(half, 0, 1))

        def across(matrix: Array) -> Array:
            return matrix * free * free[:, None] + goal.held * goal.held[:, None]

        def stiffen(matrix: Array, damping: Array) -> tuple[Array, None]:
            return jnp.where(surface.is_definite(across(matrix)), matrix, curvature(damping)), None

        matrix = lax.scan(stiffen, curvature(0.0), jnp.array(_DAMPINGS, start.dtype))[0]
        climb = roots.solve(across(matrix), free * score)
        ridge = goal.side * (goal.held - roots.solve(across(matrix), free * jnp.sum(matrix * goal.held, 1)))
        rise = jnp.sum(score * climb, 0) / 2
        # The root of the loss in height is nearly linear along the ridge.
        root = jnp.sqrt(jnp.maximum(goal.peak - sums.gain - rise, 0))
        short = jnp.sqrt(goal.fall) - root
        descent = -jnp.sum(score * ridge, 0)
        onward = jnp.where((descent > 0) & (root > tolerance), 2 * root * short / descent, jnp.sign(short) / size**0.5)
        on_ridge = jnp.max(jnp.abs(climb), 0) < _LONGEST_MOVE
        move = _shortened(climb) + on_ridge * _shortened(onward * ridge)
        arrived = (jnp.abs(short) < tolerance) & (rise < tolerance**2)
        return _Walk(walk.steps + 1, jnp.where(walk.arrived, place, place + move), walk.arrived | arrived)

    first = _Walk(jnp.int32(0), start, arrived)
    return lax.while_loop(lambda walk: ~jnp.all(walk.arrived) & (walk.steps < _MOST_STEPS), step, first)


def _shortened(move: Array) -> Array:
    return move / jnp.maximum(jnp.max(jnp.abs(move), 0) / _LONGEST_MOVE, 1)


def _gaussian_end(fall: Array) -> Array:
    """The greatest variance of one Gaussian whose mean log likelihood is within `fall` of its best."""

    def excess(log_var: Array, fall: Array) -> Array:
        return (log_var + jnp.expm1(-log_var)) / 2 - fall

    held = lax.stop_gradient(fall)
    root = roots.bisect(lambda log_var: excess(log_var, held), jnp.zeros_like(held), 2 * held + 1)
    return jnp.exp(roots.implicit(excess, root[None], fall)[0])
