"""Batches of kernels that take milliseconds to run and seconds to compile."""

import functools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbg._backend import batching, compiling, devices, stored
from jbg._backend.batching import Kernel
from jbg._backend.entry import standard_promotion

_IN_FLIGHT = 64  # calls ahead of the one being read, so that no core waits for a slow replicate
# XLA takes milliseconds to set up a call of a large program, so a call takes this many replicates, if they are small.
_MOST_ROWS, _MOST_BYTES = 8, 1 << 18
_COMPILERS = ThreadPoolExecutor(3)
_REHEARSING = ContextVar("rehearsing", default=False)


class _Signature(NamedTuple):
    """What fixes a program, besides its kernel. `impls` names the generator of each leaf that is a key."""

    options: tuple
    structure: Any
    impls: tuple
    shapes: tuple
    precise: bool


class _Program(NamedTuple):
    """The shapes of a call's results, with a row for each replicate that it has room for; and its compilation."""

    like: Any
    compilation: Future
    precise: bool


def heavy(kernel: Kernel, options: tuple) -> Kernel:
    """`batching.rows` for kernel(*options, *arrays), one replicate at a time on each core of the host.

    Outside `jit` the host makes the loop, so one compilation serves every batch size. An accelerator hands the work
    to its host, since it would have to take every replicate through every branch.
    """

    def run(*args: Any) -> Any:
        size = len(jax.tree.leaves(args)[0])
        traced = tracing(args)
        if traced and devices.on_cpu():
            return _batched(kernel, options)(*args)
        leaves, structure = jax.tree.flatten(args)
        impls = tuple(jax.random.key_impl(leaf) if _is_key(leaf) else None for leaf in leaves)
        leaves = [jax.random.key_data(leaf) if _is_key(leaf) else leaf for leaf in leaves]
        shapes = tuple(jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype) for leaf in leaves)
        signature = _Signature(options, structure, impls, shapes, jax.dtypes.canonicalize_dtype(float) == np.float64)
        program = compiling.outside_any_trace(functools.partial(_program, kernel, signature))
        if _REHEARSING.get():
            return _blank(program.like, size)
        return _called_back(program, leaves) if traced else _each_row(program, jax.device_get(leaves))

    return run


def rehearse(pipeline: Callable[[], Any]) -> None:
    """Start to compile the `heavy` calls that a function makes, which give it zeros. Then other work can go on."""
    if not tracing():
        token = _REHEARSING.set(True)
        try:
            pipeline()
        finally:
            _REHEARSING.reset(token)


def ahead[Item](calls: Iterable[Item], count: int) -> Iterator[Item]:
    """The results of calls that run in the background, with `count` more started than have been given."""
    pending: deque[Item] = deque()
    for call in calls:
        pending.append(call)
        if len(pending) > count:
            yield pending.popleft()
    yield from pending


def tracing(*values: Any) -> bool:
    """Whether these values, or any computed here, are only placeholders inside a transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((values, jnp.logical_not(False))))


def _each_row(program: _Program, leaves: list[np.ndarray]) -> Any:
    size = len(leaves[0])
    room = jax.tree.leaves(program.like)[0].shape[0]
    out = jax.tree.map(lambda leaf: _aligned((size, *leaf.shape[1:]), leaf.dtype), program.like)
    compiled = program.compilation.result()

    def fill(rows: range) -> None:
        filled_up = np.resize(rows, room)
        with devices.on_host(program.precise):
            result = compiled(np.int32(len(rows)), *(leaf[filled_up] for leaf in leaves))
        for whole, part in zip(jax.tree.leaves(out), jax.tree.leaves(result), strict=True):
            whole[rows.start : rows.stop] = np.asarray(part)[: len(rows)]

    cores = devices.host_cores()
    threads = ThreadPoolExecutor(cores)
    try:
        for call in ahead((threads.submit(fill, rows) for rows in _shares(size, room, cores)), _IN_FLIGHT * cores):
            call.result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
    return out


def _shares(size: int, room: int, cores: int) -> Iterator[range]:
    """The rows of each call. They get fewer toward the end, so that the cores finish together."""
    start = 0
    while start < size:
        count = min(max((size - start) // (2 * cores), 1), room)
        yield range(start, start + count)
        start += count


def _called_back(program: _Program, leaves: list[Array]) -> Any:
    """`_each_row` from within an accelerator's program. Under `vmap` it gets more leading axes."""
    types = [jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype) for leaf in leaves]

    def on_host(*packed: Array) -> Any:
        leading = packed[0].shape[: -types[0].ndim - 1]
        rows = [
            np.asarray(words).reshape(-1).view(like.dtype).reshape(math.prod(leading), *like.shape)
            for words, like in zip(packed, types, strict=True)
        ]
        results = _each_row(program, rows)
        return jax.tree.map(lambda leaf: _as_words(leaf.reshape(leading + leaf.shape[1:])), results)

    like = _blank(program.like, len(leaves[0]))
    packed_like = jax.eval_shape(lambda like: jax.tree.map(_as_words, like), like)
    packed = jax.pure_callback(on_host, packed_like, *map(_as_words, leaves), vmap_method="broadcast_all")
    return jax.tree.map(lambda words, like: words.view(like.dtype)[..., 0], packed, like)


def _as_words(values: Any) -> Any:
    """With a last axis of at most 32 bits an entry. A callback's thread need not have 64-bit types enabled."""
    return values[..., None].view(np.uint32 if values.dtype.itemsize > 4 else values.dtype)


@functools.lru_cache(64)
@standard_promotion
def _program(kernel: Kernel, signature: _Signature) -> _Program:
    def one(*leaves: Array) -> Any:
        pairs = zip(leaves, signature.impls, strict=True)
        args = [leaf if impl is None else jax.random.wrap_key_data(leaf, impl=impl) for leaf, impl in pairs]
        return kernel(*signature.options, *jax.tree.unflatten(signature.structure, args))

    entry = stored.entry_of(kernel.__module__, kernel.__name__, signature)
    with devices.on_host(signature.precise):
        if kept := stored.find(entry):
            return _Program(kept.like, _COMPILERS.submit(kept.load), signature.precise)
        lowered = _lowered_loop(one, signature.shapes)
    settings = compiling.quick_options()
    compilation = _COMPILERS.submit(lambda: stored.save(entry, lowered.compile(settings)))
    return _Program(lowered.out_info, compilation, signature.precise)


def _lowered_loop(function: Callable[..., Any], shapes: tuple) -> jax.stages.Lowered:
    """A program of a count and rows of arguments, which applies the function to that many of them."""
    one = jax.jit(function)  # traced once, for the shapes and for the loop
    like = one.eval_shape(*shapes)
    row_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves((shapes, like)))
    room = min(max(_MOST_BYTES // row_bytes, 1), _MOST_ROWS)

    def loop(count: Array, *rows: Array) -> Any:
        def fill(index: Array, out: Any) -> Any:
            result = one(*(lax.dynamic_index_in_dim(leaf, index, keepdims=False) for leaf in rows))
            return jax.tree.map(lambda whole, part: lax.dynamic_update_index_in_dim(whole, part, index, 0), out, result)

        blank = jax.tree.map(lambda leaf: jnp.zeros((room, *leaf.shape), leaf.dtype), like)
        return lax.fori_loop(jnp.int32(0), count, fill, blank)

    rows = (jax.ShapeDtypeStruct((room, *leaf.shape), leaf.dtype) for leaf in shapes)
    return jax.jit(loop).lower(jax.ShapeDtypeStruct((), np.int32), *rows)


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _blank(like: Any, size: int) -> Any:
    """A batch of zeros that take no memory."""
    return jax.tree.map(lambda leaf: np.broadcast_to(np.zeros((), leaf.dtype), (size, *leaf.shape[1:])), like)


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array on a 64-byte boundary, which JAX can take over without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


@functools.cache
def _batched(kernel: Kernel, options: tuple) -> Any:
    return jax.jit(lambda *args: batching.rows(functools.partial(kernel, *options), width=1)(*args))
