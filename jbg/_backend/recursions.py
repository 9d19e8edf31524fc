"""Long recursions over small arrays, in the form that each device runs fastest."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg._backend.compiling import single_kernel
from jbg._backend.devices import CPU_LANES, on_cpu, unrolling

Run = Callable[[Any, Any], tuple[Any, Any]]

_UNROLLED_STEPS = 4  # on an accelerator, where a loop's counter and each of its outputs are launches of their own
# Newer XLA drops the mark from a loop with two independent operations that touch 256 KiB each. One may touch four
# arrays of this size.
_LOOP_BYTES = 60_000
_BUSY_NUMBERS = 1 << 22  # An accelerator takes about as long to launch a step as to go through this many.
_SHORTEST_BLOCK, _FEWEST_PERIODS = 64, 4
_FEWEST_BLOCKS = 16  # With fewer, the passes would take as long as the plain recursion.
# Passes end at a relative change of this power of epsilon; or at the second, if it has stopped falling.
_SETTLED_POWER, _STALLED_POWER = 2 / 3, 1 / 3


class _Passes(NamedTuple):
    starts: Any
    done: Array
    change: Array
    settled: Array


def scan(step: Run, carry: Any, inputs: Any, reverse: bool = False) -> tuple[Any, Any]:
    return lax.scan(step, carry, inputs, reverse=reverse, unroll=unrolling(_UNROLLED_STEPS))


def in_blocks(run: Run, carry: Any, inputs: Any, period: int, reverse: bool = False) -> Any:
    """The outputs of a scan, run(carry, inputs) -> (carry, outputs), which may be taken a block of steps at a time.

    The carry has replicates on its last axis, but for its integers, which repeat after each `period` of steps. Inputs
    and outputs with more than a number a replicate must be read and written in one chain of operations.
    """
    first = jax.tree.leaves(inputs)[0]
    steps = len(first)
    if on_cpu():
        # A lone trace gets blocks as short as a chunk does, since its derivatives have no mark.
        replicates = max(jax.tree.leaves(carry)[0].shape[-1], CPU_LANES)
        count = -(-steps * replicates * first.dtype.itemsize // _LOOP_BYTES)
        length = -(-steps // count)
        fewest = 2
    else:
        most = max(_BUSY_NUMBERS // sum(leaf.size for leaf in jax.tree.leaves(carry)), 1)
        length = period * max(-(-max(steps // most, _SHORTEST_BLOCK) // period), _FEWEST_PERIODS)
        count = -(-steps // length)
        fewest = _FEWEST_BLOCKS
    if count < fewest:
        return single_kernel(run)(carry, inputs)[1]
    extra = count * length - steps

    def blocked(values: Array) -> Array:
        padding = [(extra, 0) if reverse else (0, extra)] + [(0, 0)] * (values.ndim - 1)
        return jnp.pad(values, padding, "edge").reshape(count, length, *values.shape[1:])

    outputs = (_in_turn if on_cpu() else _abreast)(run, carry, jax.tree.map(blocked, inputs), reverse)
    start = extra if reverse else 0
    return jax.tree.map(lambda values: lax.collapse(values, 0, 2)[start : start + steps], outputs)


def _in_turn(run: Run, carry: Any, blocks: Any, reverse: bool) -> Any:
    return lax.scan(single_kernel(run), carry, blocks, reverse=reverse)[1]


def _abreast(run: Run, carry: Any, blocks: Any, reverse: bool) -> Any:
    """Run all the blocks at once, each from where the one before it last ended, until those ends stop changing.

    A filter forgets its start, so a few passes do. One that forgets nothing takes a pass for each block, and is
    right all the same.
    """
    count = len(jax.tree.leaves(blocks)[0])
    first = jax.tree.map(lambda leaf: leaf if jnp.issubdtype(leaf.dtype, jnp.floating) else None, carry)

    @jax.vmap
    def run_each(start: Any, block: Any) -> tuple[Any, Any]:
        whole = jax.tree.map(lambda leaf, own: leaf if own is None else own, carry, start)
        end, outputs = run(whole, block)
        return jax.tree.map(lambda own, leaf: None if own is None else leaf, start, end, is_leaf=_is_none), outputs

    def handed_on(first: Array, ends: Array) -> Array:
        return jnp.concatenate([ends[1:], first[None]] if reverse else [first[None], ends[:-1]])

    def gaps(starts: Any) -> Any:
        ends, _ = run_each(starts, blocks)
        return jax.tree.map(jnp.subtract, starts, jax.tree.map(handed_on, first, ends))

    def solve(linear: Callable[[Any], Any], right: Any) -> Any:
        return _root(lambda starts: jax.tree.map(jnp.subtract, linear(starts), right), right)

    guess = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *leaf.shape)), first)
    tangent_solve = functools.partial(lax.custom_linear_solve, solve=solve, transpose_solve=solve)
    return run_each(lax.custom_root(gaps, guess, _root, tangent_solve), blocks)[1]


def _root(gaps: Callable[[Any], Any], guess: Any) -> Any:
    """The blocks' starts, each moved by its gap until all that is left is rounding."""
    leaf = jax.tree.leaves(guess)[0]
    eps = float(jnp.finfo(leaf.dtype).eps)

    def relative(gap: Array, start: Array) -> Array:
        scale = jnp.max(jnp.abs(start), range(1, start.ndim - 1), keepdims=True)
        # A failed replicate has nothing to settle.
        return jnp.max(jnp.where(jnp.abs(gap) > 0, jnp.abs(gap) / scale, 0))

    def advance(now: _Passes) -> _Passes:
        steps = gaps(now.starts)
        starts = jax.tree.map(jnp.subtract, now.starts, steps)
        change = functools.reduce(jnp.maximum, jax.tree.leaves(jax.tree.map(relative, steps, starts)))
        stalled = (change >= now.change) & (change < eps**_STALLED_POWER)
        return _Passes(starts, now.done + 1, change, settled=stalled | (change < eps**_SETTLED_POWER))

    first = _Passes(guess, done=jnp.int32(0), change=jnp.array(jnp.inf, leaf.dtype), settled=jnp.array(False))
    return lax.while_loop(lambda now: ~now.settled & (now.done < len(leaf)), advance, first).starts


def _is_none(leaf: Any) -> bool:
    return leaf is None
