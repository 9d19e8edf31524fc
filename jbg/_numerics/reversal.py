"""Sums over an iteration, with a reverse mode whose memory does not depend on the number of steps."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg._numerics import arrays

CHECKPOINTS = 64  # A longer iteration repeats the steps between them.


class Iteration(NamedTuple):
    """A step has a costly part with a reverse mode of its own, and a cheap one that JAX differentiates.

    Attributes:
        solve: (given, state) -> solution.
        pull_back: (given, state, solution, the solution's cotangent) -> the cotangents of given and state.
        advance: (given, state, solution, the schedule's row) -> the next state, and a term of the sum.
    """

    solve: Callable[..., Any]
    pull_back: Callable[..., Any]
    advance: Callable[..., Any]


class _Point(NamedTuple):
    state: Any
    solution: Any


def summed(iteration: Iteration, given: Any, start: Any, schedule: Any) -> Any:
    """The sum of each step's term. The schedule is constant, and has a row for each step."""
    return _run(iteration, given, start, schedule, keep=False)[0]


summed_reversibly = jax.custom_vjp(summed, nondiff_argnums=(0,))


def _run(iteration: Iteration, given: Any, start: Any, schedule: Any, keep: bool) -> tuple[Any, Any]:
    stride = _stride(schedule)

    def step(carry: tuple, now: tuple[Array, Any]) -> tuple[tuple, None]:
        (state, total, kept), (index, row) = carry, now
        point = _Point(state, iteration.solve(given, state))
        if keep:  # The last step to write to a slot is a multiple of the stride.
            kept = jax.tree.map(lambda slots, leaf: arrays.put(slots, -(-index // stride), leaf), kept, point)
        state, term = iteration.advance(given, *point, row)
        return (state, jax.tree.map(jnp.add, total, term), kept), None

    like = _Point(start, jax.eval_shape(iteration.solve, given, start))
    _, term = jax.eval_shape(iteration.advance, given, *like, _row(schedule, 0))
    kept = jax.tree.map(lambda leaf: jnp.zeros((CHECKPOINTS + 1, *leaf.shape), leaf.dtype), like) if keep else None
    first = (start, jax.tree.map(jnp.zeros_like, term), kept)
    return lax.scan(step, first, (_indices(schedule), schedule))[0][1:]


def _keeping(iteration: Iteration, given: Any, start: Any, schedule: Any) -> tuple[Any, tuple]:
    total, kept = _run(iteration, given, start, schedule, keep=True)
    return total, (given, schedule, kept)


def _reversed(iteration: Iteration, saved: tuple, total_slope: Any) -> tuple:
    given, schedule, kept = saved

    def step_back(slopes: tuple[Any, Any], index: Array) -> tuple[tuple[Any, Any], None]:
        given_slope, state_slope = slopes
        point = _replayed(iteration, given, schedule, kept, index)
        _, pull_back = jax.vjp(partial(iteration.advance, row=_row(schedule, index)), given, *point)
        *direct, solution_slope = pull_back((state_slope, total_slope))
        indirect = iteration.pull_back(given, *point, solution_slope)
        on_given, on_state = jax.tree.map(jnp.add, tuple(direct), indirect)
        return (jax.tree.map(jnp.add, given_slope, on_given), on_state), None

    nothing = jax.tree.map(jnp.zeros_like, (given, _row(kept, 0).state))
    return (*lax.scan(step_back, nothing, _indices(schedule), reverse=True)[0], None)


summed_reversibly.defvjp(_keeping, _reversed)


def _replayed(iteration: Iteration, given: Any, schedule: Any, kept: _Point, index: Array) -> _Point:
    """A step's point, from the last checkpoint before it."""
    stride = _stride(schedule)

    def following(point: _Point, earlier: Array) -> _Point:
        state, _ = iteration.advance(given, *point, _row(schedule, earlier))
        return _Point(state, iteration.solve(given, state))

    def replay(point: _Point, earlier: Array) -> tuple[_Point, None]:
        return lax.cond(earlier < index, following, lambda point, _: point, point, earlier), None

    point = _row(kept, index // stride)
    return (
        lax.scan(replay, point, index - index % stride + _indices(schedule)[: stride - 1])[0] if stride > 1 else point
    )


def _row(table: Any, index: Array | int) -> Any:
    return jax.tree.map(lambda column: arrays.at(column, index), table)


def _indices(schedule: Any) -> Array:
    return lax.iota(jnp.int32, len(jax.tree.leaves(schedule)[0]))


def _stride(schedule: Any) -> int:
    return -(-len(jax.tree.leaves(schedule)[0]) // CHECKPOINTS)
