"""Long recursions over small arrays, in the form that each device runs fastest."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg._backend.compiling import single_kernel
from jbg._backend.devices import CPU_LANES, MOST_UNROLLED, on_cpu, unrolling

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


def scan(step: Run, carry: Any, inputs: Any, period: int, reverse: bool = False) -> tuple[Any, Any]:
    """`lax.scan`, where the carry's integers repeat after each `period` of steps.

    An accelerator takes whole periods a turn, so that XLA knows those integers and spends no launches on them.
    """
    count, left = divmod(len(jax.tree.leaves(inputs)[0]), period)
    if on_cpu() or left or period > MOST_UNROLLED:
        return lax.scan(step, carry, inputs, reverse=reverse, unroll=unrolling(_UNROLLED_STEPS))

    def turn(floats: Any, block: Any) -> tuple[Any, Any]:
        end, outputs = lax.scan(step, _with_floats(carry, floats), block, reverse=reverse, unroll=True)
        return _floats_of(end), outputs

    blocks = jax.tree.map(lambda values: values.reshape(count, period, *values.shape[1:]), inputs)
    floats, outputs = lax.scan(turn, _floats_of(carry), blocks, reverse=reverse, unroll=-(-_UNROLLED_STEPS // period))
    return _with_floats(carry, floats), jax.tree.map(lambda values: lax.collapse(values, 0, 2), outputs)


def in_blocks(run: Run, carry: Any, inputs: Any, period: int, reverse: bool = False) -> Any:
    """The outputs of a scan, run(carry, inputs) -> (carry, outputs), which may be taken a block of steps at a time.

    The carry has replicates on its last axis, but for its integers, which repeat after each `period` of steps. Inputs
    and outputs with more than a number a replicate must be read and written in one chain of operations.
    """
    steps = len(jax.tree.leaves(inputs)[0])
    length = _cpu_block(carry, inputs) if on_cpu() else _accelerator_block(carry, steps, period)
    if length == steps:
        return single_kernel(run)(carry, inputs)[1]
    count = -(-steps // length)
    extra = count * length - steps

    def blocked(values: Array) -> Array:
        padding = [(extra, 0) if reverse else (0, extra)] + [(0, 0)] * (values.ndim - 1)
        return jnp.pad(values, padding, "edge").reshape(count, length, *values.shape[1:])

    outputs = (_in_turn if on_cpu() or count == 1 else _abreast)(run, carry, jax.tree.map(blocked, inputs), reverse)
    start = extra if reverse else 0
    return jax.tree.map(lambda values: lax.collapse(values, 0, 2)[start : start + steps], outputs)


def _cpu_block(carry: Any, inputs: Any) -> int:
    """The steps in a block. A lone trace gets as few as a chunk does, since its derivatives have no mark."""
    first = jax.tree.leaves(inputs)[0]
    replicates = max(jax.tree.leaves(carry)[0].shape[-1], CPU_LANES)
    count = -(-len(first) * replicates * first.dtype.itemsize // _LOOP_BYTES)
    return -(-len(first) // count)


def _accelerator_block(carry: Any, steps: int, period: int) -> int:
    """The steps in a block, filled up to whole periods for `scan`. There is one unless many would fit abreast."""
    most = max(_BUSY_NUMBERS // sum(leaf.size for leaf in jax.tree.leaves(carry)), 1)
    length = period * max(-(-max(steps // most, _SHORTEST_BLOCK) // period), _FEWEST_PERIODS)
    if -(-steps // length) >= _FEWEST_BLOCKS:
        return length
    return period * -(-steps // period) if period <= MOST_UNROLLED else steps


def _in_turn(run: Run, carry: Any, blocks: Any, reverse: bool) -> Any:
    return lax.scan(single_kernel(run), carry, blocks, reverse=reverse)[1]


def _abreast(run: Run, carry: Any, blocks: Any, reverse: bool) -> Any:
    """Run all the blocks at once, each from where the one before it last ended, until those ends stop changing.

    A filter forgets its start, so a few passes do. One that forgets nothing takes a pass for each block, and is
    right all the same.
    """
    count = len(jax.tree.leaves(blocks)[0])
    first = _floats_of(carry)

    @jax.vmap
    def run_each(start: Any, block: Any) -> tuple[Any, Any]:
        end, outputs = run(_with_floats(carry, start), block)
        return _floats_of(end), outputs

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


def _floats_of(carry: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf if jnp.issubdtype(leaf.dtype, jnp.floating) else None, carry)


def _with_floats(carry: Any, floats: Any) -> Any:
    return jax.tree.map(lambda leaf, own: leaf if own is None else own, carry, floats)
