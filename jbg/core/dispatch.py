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
from jax import Array

from jbg.core import batching, compiling
from jbg.core.batching import Kernel
from jbg.core.devices import cores, on_cpu

_IN_FLIGHT = 16  # calls ahead of the one being read, so that no core waits for another
_COMPILERS = ThreadPoolExecutor(2)

Item = TypeVar("Item")


def heavy(kernel: Kernel, options: tuple, footprint: int, only_compile: bool = False) -> Kernel:
    """`batching.rows` for kernel(*options, key, *arrays), one replicate at a time on a CPU.

    Outside `jit` the host makes the loop, so one compilation serves every batch size. With `only_compile`,
    a call starts that compilation in the background, and returns None.
    """
    batched = _batched(kernel, options, batching.chunk_width(footprint, 1))

    def run(keys: Array, *args: Any) -> Any:
        if tracing(keys, args) or not on_cpu() or not len(keys):
            return None if only_compile else batched(keys, *args)
        size, impl = len(keys), jax.random.key_impl(keys)
        words, args = jax.device_get((jax.random.key_data(keys), args))
        width, program = _program(batched, impl, (words, *args))
        if only_compile:
            return None

        def start(first: int) -> tuple[np.ndarray, Any]:
            rows = np.minimum(np.arange(first, first + width), size - 1)
            return rows, program.result()(*jax.tree.map(lambda leaf: leaf[rows], (words, *args)))

        out = jax.tree.map(lambda leaf: _aligned((size, *leaf.shape[1:]), leaf.dtype), program.result().out_info)
        for rows, result in ahead(map(start, range(0, size, width)), _IN_FLIGHT):
            for whole, part in zip(jax.tree.leaves(out), jax.tree.leaves(result), strict=True):
                whole[rows] = part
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


def _program(batched: Kernel, impl: Any, args: tuple) -> tuple[int, Future]:
    """How many replicates a call takes, and its program. A lone replicate uses whichever there is already."""
    rows = tuple((leaf.shape[1:], leaf.dtype) for leaf in jax.tree.leaves(args))
    by_width = _programs_of(batched, impl, rows, jax.dtypes.canonicalize_dtype(float))
    width = len(cores()) if len(args[0]) > 1 else min(by_width, default=1)
    if width not in by_width:
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((width, *leaf.shape[1:]), leaf.dtype), args)
        call = jax.jit(lambda words, *args: batched(jax.random.wrap_key_data(words, impl=impl), *args))
        by_width[width] = _COMPILERS.submit(call.lower(*shapes).compile, compiling.quick_options())
    return width, by_width[width]


@functools.lru_cache(64)
def _programs_of(*signature: Any) -> dict[int, Future]:
    return {}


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
