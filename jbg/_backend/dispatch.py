"""Batches of kernels that take milliseconds to run and seconds to compile."""

import functools
import math
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbg._backend import batching, compiling
from jbg._backend.batching import Kernel
from jbg._backend.devices import cores, on_cpu

_IN_FLIGHT = 16  # calls ahead of the one being read, so that no core waits for another
_MOST_SHARE, _NUMBERS_A_CALL = 16, 1 << 20  # for each core: a call costs milliseconds, so short replicates share it
_COMPILERS = ThreadPoolExecutor(2)

Item = TypeVar("Item")


def heavy(kernel: Kernel, options: tuple, footprint: int, only_compile: bool = False) -> Kernel:
    """`batching.rows` for kernel(*options, key, *arrays), one replicate at a time on a CPU.

    Outside `jit` the host makes the loop, so one compilation serves every batch size. With `only_compile`,
    a call starts that compilation in the background, and returns None.
    """
    share = min(max(_NUMBERS_A_CALL // footprint, 1), _MOST_SHARE)

    def run(keys: Array, *args: Any) -> Any:
        if tracing(keys, args) or not on_cpu() or not len(keys):
            return None if only_compile else _batched(kernel, options, batching.chunk_width(footprint, 1))(keys, *args)
        size = len(keys)
        width = 1 if size == share == 1 else share * len(cores())  # A long replicate is not copied to idle cores.
        args = jax.device_get((jax.random.key_data(keys), *args))
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((width, *leaf.shape[1:]), leaf.dtype), args)
        program = _program(kernel, options, jax.random.key_impl(keys), shapes, jax.dtypes.canonicalize_dtype(float))
        if only_compile:
            return None

        def start(first: int) -> tuple[np.ndarray, Any]:
            rows = first + np.arange(width).reshape(share, -1).T.ravel()  # dealt to the cores in turn
            part = jax.tree.map(lambda leaf: leaf[np.minimum(rows, size - 1)], args)
            return rows, program.result()(rows < size, *part)

        out = jax.tree.map(lambda leaf: _aligned((size, *leaf.shape[1:]), leaf.dtype), program.result().out_info)
        for rows, result in ahead(map(start, range(0, size, width)), _IN_FLIGHT):
            for whole, part in zip(jax.tree.leaves(out), jax.tree.leaves(result), strict=True):
                whole[rows[rows < size]] = np.asarray(part)[rows < size]
        return out

    return run


def ahead(calls: Iterable[Item], count: int) -> Iterator[Item]:
    """The results of calls that JAX runs in the background, with `count` more started than have been given."""
    pending: deque[Item] = deque()
    for call in calls:
        pending.append(call)
        if len(pending) > count:
            yield pending.popleft()
    yield from pending


@functools.lru_cache(64)
def _program(kernel: Kernel, options: tuple, impl: Any, shapes: tuple, _precision: np.dtype) -> Future:
    """The kernel for one call's replicates, on its way to being compiled. Those not `wanted` cost nothing."""

    @jax.jit
    def one(words: Array, *args: Any) -> Any:
        return kernel(*options, jax.random.wrap_key_data(words, impl=impl), *args)

    def if_wanted(wanted: Array, *args: Any) -> Any:
        return lax.cond(wanted, one, lambda *args: jax.tree.map(jnp.zeros_like, one.eval_shape(*args)), *args)

    wanted = jax.ShapeDtypeStruct(shapes[0].shape[:1], bool)
    lowered = jax.jit(batching.rows(if_wanted, 1)).lower(wanted, *shapes)
    return _COMPILERS.submit(lowered.compile, compiling.quick_options())


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array on a 64-byte boundary, which JAX can take over without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def tracing(*values: Any) -> bool:
    """Whether these values, or any computed here, are only placeholders inside a transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((values, jnp.logical_not(False))))


@functools.cache
def _batched(kernel: Kernel, options: tuple, width: int) -> Kernel:
    return jax.jit(lambda *args: batching.rows(functools.partial(kernel, *options), width)(*args))
