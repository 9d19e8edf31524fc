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

from jbg._backend import batching, compiling
from jbg._backend.batching import Kernel
from jbg._backend.devices import cores, on_cpu

_IN_FLIGHT = 64  # calls ahead of the one being read, so that no core waits for a slow replicate
_COMPILERS = ThreadPoolExecutor(2)

Item = TypeVar("Item")


def heavy(kernel: Kernel, options: tuple, footprint: int, only_compile: bool = False) -> Kernel:
    """`batching.rows` for kernel(*options, key, *arrays), one replicate at a time on a CPU.

    Outside `jit` the host makes the loop, with a thread for each core, so one compilation serves every batch size.
    With `only_compile`, a call starts that compilation in the background, and returns None.
    """

    def run(keys: Array, *args: Any) -> Any:
        if tracing(keys, args) or not on_cpu() or not len(keys):
            return None if only_compile else _batched(kernel, options, batching.chunk_width(footprint, 1))(keys, *args)
        args = jax.device_get((jax.random.key_data(keys), *args))
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), args)
        precise = jax.dtypes.canonicalize_dtype(float) == np.float64
        compilation = _program(kernel, options, jax.random.key_impl(keys), shapes, precise)
        if only_compile:
            return None
        program = compilation.result()
        out = jax.tree.map(lambda leaf: _aligned((len(keys), *leaf.shape), leaf.dtype), program.out_info)

        def fill(row: int) -> None:
            with jax.enable_x64(precise):  # Each thread has its own setting.
                result = program(*jax.tree.map(lambda leaf: leaf[row], args))
            for whole, part in zip(jax.tree.leaves(out), jax.tree.leaves(result), strict=True):
                whole[row] = np.asarray(part)

        threads = ThreadPoolExecutor(len(cores()))
        try:
            for call in ahead((threads.submit(fill, row) for row in range(len(keys))), _IN_FLIGHT * len(cores())):
                call.result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        return out

    return run


@functools.cache
def quickly(function: Kernel, static: tuple[int, ...], nested: bool) -> Kernel:
    """`jit` for a large program. Only one that is not `nested` in another can choose how it is compiled."""
    options = compiling.quick_options() if on_cpu() and not nested else None
    return jax.jit(function, static_argnums=static, compiler_options=options)


def ahead(calls: Iterable[Item], count: int) -> Iterator[Item]:
    """The results of calls that run in the background, with `count` more started than have been given."""
    pending: deque[Item] = deque()
    for call in calls:
        pending.append(call)
        if len(pending) > count:
            yield pending.popleft()
    yield from pending


@functools.lru_cache(64)
def _program(kernel: Kernel, options: tuple, impl: Any, shapes: tuple, _precise: bool) -> Future:
    """The kernel for one replicate, on its way to being compiled."""

    def one(words: Array, *args: Any) -> Any:
        return kernel(*options, jax.random.wrap_key_data(words, impl=impl), *args)

    return _COMPILERS.submit(jax.jit(one).lower(*shapes).compile, compiling.quick_options())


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
