"""Batches of kernels that take milliseconds to run and seconds to compile."""

import functools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbg._backend import batching, compiling, stored
from jbg._backend.batching import Kernel
from jbg._backend.devices import cores, on_cpu

_IN_FLIGHT = 64  # calls ahead of the one being read, so that no core waits for a slow replicate
_COMPILERS = ThreadPoolExecutor(3)
_REHEARSING = ContextVar("rehearsing", default=False)

Item = TypeVar("Item")


def heavy(kernel: Kernel, options: tuple, footprint: int) -> Kernel:
    """`batching.rows` for kernel(*options, *arrays), one replicate at a time on a CPU.

    Outside `jit` the host makes the loop, with a thread for each core, so one compilation serves every batch size.
    """

    def run(*args: Any) -> Any:
        size = len(jax.tree.leaves(args)[0])
        if tracing(args) or not on_cpu() or not size:
            batched = _batched(kernel, options, batching.chunk_width(footprint, 1))
            return _blank(batched.eval_shape(*args), ()) if _REHEARSING.get() else batched(*args)
        leaves, structure = jax.tree.flatten(args)
        impls = tuple(jax.random.key_impl(leaf) if _is_key(leaf) else None for leaf in leaves)
        leaves = jax.device_get([jax.random.key_data(leaf) if _is_key(leaf) else leaf for leaf in leaves])
        shapes = tuple(jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype) for leaf in leaves)
        precise = jax.dtypes.canonicalize_dtype(float) == np.float64
        like, compilation = _program(kernel, options, structure, impls, shapes, precise)
        if _REHEARSING.get():
            return _blank(like, (size,))
        program = compilation.result()
        out = jax.tree.map(lambda leaf: _aligned((size, *leaf.shape), leaf.dtype), like)

        def fill(row: int) -> None:
            with jax.enable_x64(precise):  # Each thread has its own setting.
                result = program(*(leaf[row] for leaf in leaves))
            for whole, part in zip(jax.tree.leaves(out), jax.tree.leaves(result), strict=True):
                whole[row] = np.asarray(part)

        threads = ThreadPoolExecutor(len(cores()))
        try:
            for call in ahead((threads.submit(fill, row) for row in range(size)), _IN_FLIGHT * len(cores())):
                call.result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        return out

    return run


def compiling_ahead(pipeline: Callable[[], Item]) -> Item:
    """The result of several `heavy` calls in turn. They are rehearsed on zeros, so that they compile side by side."""
    if on_cpu() and not tracing():
        token = _REHEARSING.set(True)
        try:
            pipeline()
        finally:
            _REHEARSING.reset(token)
    return pipeline()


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
def _program(
    kernel: Kernel, options: tuple, structure: Any, impls: tuple, shapes: tuple, precise: bool
) -> tuple[Any, Future]:
    """The shapes of the kernel's results for one replicate, and the kernel on its way to being compiled."""

    def one(*leaves: Array) -> Any:
        pairs = zip(leaves, impls, strict=True)
        args = [leaf if impl is None else jax.random.wrap_key_data(leaf, impl=impl) for leaf, impl in pairs]
        return kernel(*options, *jax.tree.unflatten(structure, args))

    entry = stored.entry_of(kernel.__module__, kernel.__name__, options, structure, impls, shapes, precise)
    with jax.set_mesh(None):
        if (program := stored.load(entry)) is not None:
            return program.out_info, _COMPILERS.submit(lambda: program)
        lowered = jax.jit(one).lower(*shapes)
    settings = compiling.quick_options()
    return lowered.out_info, _COMPILERS.submit(lambda: stored.save(entry, lowered.compile(settings)))


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _blank(like: Any, leading: tuple[int, ...]) -> Any:
    """Zeros that take no memory."""
    return jax.tree.map(lambda leaf: np.broadcast_to(np.zeros((), leaf.dtype), leading + leaf.shape), like)


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array on a 64-byte boundary, which JAX can take over without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def tracing(*values: Any) -> bool:
    """Whether these values, or any computed here, are only placeholders inside a transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((values, jnp.logical_not(False))))


@functools.cache
def _batched(kernel: Kernel, options: tuple, width: int) -> Any:
    return jax.jit(lambda *args: batching.rows(functools.partial(kernel, *options), width)(*args))
