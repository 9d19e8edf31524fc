"""L-BFGS as one loop with one gradient a turn.

With a line search inside each step, a batch would wait at every step for its longest search. Here a problem that
is still searching and one that has moved on share the turn.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg._numerics import arrays

_LEAST_FALL, _MOST_SLOPE = 1e-4, 0.9  # Wolfe's conditions, as shares of the slope at the start of a line
_ROUNDING = 8  # times epsilon: a relative rise of the loss that may be no more than rounding
_MOST_TRIALS = 30  # on one line


class Point(NamedTuple):
    place: Array
    loss: Array
    gradient: Array

    @property
    def steepness(self) -> Array:
        return jnp.max(jnp.abs(self.gradient))


class _Line(NamedTuple):
    """The search from a point. Steps of `short` or less are known to be too short, and of `long` or more too long."""

    start: Point
    memory: Any
    direction: Array
    step: Array
    short: Array
    long: Array
    trials: Array


def minimum(loss: Callable[[Array], Array], place: Array, tolerance: Array, most_steps: int) -> Point:
    """Descend until no entry of the gradient exceeds `tolerance`, or no step can be found."""
    import optax  # slow to import, and needed only here

    lbfgs = optax.scale_by_lbfgs()
    zero = jnp.zeros((), place.dtype)

    def line_from(start: Point, memory: Any, direction: Array) -> _Line:
        return _Line(start, memory, direction, step=zero + 1, short=zero, long=zero + jnp.inf, trials=jnp.int32(0))

    def unfinished(line: _Line) -> Array:
        steep = line.start.steepness > tolerance
        return (line.memory.count == 0) | (steep & (line.memory.count <= most_steps) & (line.trials < _MOST_TRIALS))

    def turn(line: _Line) -> _Line:
        place = line.start.place + line.step * line.direction
        trial = Point(place, *jax.value_and_grad(loss)(place))
        ascent, memory = lbfgs.update(trial.gradient, line.memory, place)
        too_long, too_short = _faults(line, trial)
        taken = (line.memory.count == 0) | ~(too_long | too_short)
        return arrays.select(taken, line_from(trial, memory, -ascent), _narrowed(line, too_long))

    # The first turn goes nowhere, and so evaluates the start.
    flat = jnp.zeros_like(place)
    memory = lbfgs.init(place)
    memory = memory._replace(weights_memory=memory.weights_memory.astype(place.dtype))
    return lax.while_loop(unfinished, turn, line_from(Point(place, zero, flat), memory, flat)).start


def _faults(line: _Line, trial: Point) -> tuple[Array, Array]:
    """Whether the trial's step was too long, and whether it was too short."""
    first_slope = arrays.matmul(line.start.gradient, line.direction)
    slope = arrays.matmul(trial.gradient, line.direction)
    rise = trial.loss - line.start.loss
    # Near the minimum rounding hides the fall, but the mean of the two slopes still shows it.
    hidden = jnp.abs(rise) < _ROUNDING * jnp.finfo(rise.dtype).eps * (1 + jnp.abs(line.start.loss))
    mean_slope = jnp.where(hidden, (first_slope + slope) / 2, rise / line.step)
    falls = (mean_slope <= _LEAST_FALL * first_slope) & jnp.isfinite(slope)
    return ~falls, slope < _MOST_SLOPE * first_slope


def _narrowed(line: _Line, too_long: Array) -> _Line:
    short = jnp.where(too_long, line.short, line.step)
    long = jnp.where(too_long, line.step, line.long)
    step = jnp.where(jnp.isfinite(long), (short + long) / 2, 2 * short)
    return line._replace(step=step, short=short, long=long, trials=line.trials + 1)
