"""Batches of kernels that take milliseconds to run and seconds to compile."""

import functools
import math
from collections import deque
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbg.core import batching
from jbg.core.batching import Kernel
from jbg.core.devices import cores, on_cpu

_IN_FLIGHT = 16  # calls ahead of the one being read, so that no core waits for another


def heavy(kernel: Kernel, options: tuple, footprint: int) -> Kernel:
    """`batching.rows` for kernel(*options, key, *arrays), one replicate at a time on a CPU.

    Outside `jit` the host makes the loop, so one compilation serves every batch size.
    """
    compiled = _compiled(kernel, options, batching.chunk_width(footprint, 1))

    def run(keys: Array, *args: Any) -> Any:
        if tracing(keys, args) or not on_cpu() or not len(keys):
            return compiled(keys, *args)
        size, impl = len(keys), jax.random.key_impl(keys)
        width = 1 if size == 1 else len(cores())
        words, args = jax.device_get((jax.random.key_data(keys), args))
        pending: deque[tuple[np.ndarray, Any]] = deque()
        out = None
        for first in range(0, size, width):
            rows = np.minimum(np.arange(first, first + width), size - 1)
            chunk = jax.tree.map(lambda leaf, rows=rows: leaf[rows], args)
            pending.append((rows, compiled(jax.random.wrap_key_data(words[rows], impl=impl), *chunk)))
            if out is None:
                out = jax.tree.map(lambda leaf: _aligned((size, *leaf.shape[1:]), leaf.dtype), pending[0][1])
            while len(pending) > (_IN_FLIGHT if first + width < size else 0):
                rows, result = pending.popleft()
                for whole, part in zip(jax.tree.leaves(out), jax.tree.leaves(result), strict=True):
                    whole[rows] = part
        return out

    return run


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array on a 64-byte boundary, which JAX can take over without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def tracing(*values: Any) -> bool:
    """Whether these values, or any computed here, are only placeholders inside a transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((values, jnp.logical_not(False))))


@functools.cache
def _compiled(kernel: Kernel, options: tuple, width: int) -> Kernel:
    return jax.jit(lambda *args: batching.rows(functools.partial(kernel, *options), width)(*args))
