"""A replicate function compiled once, for chunks of replicates spread over every device."""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jbg.core import batching, compiling

_CACHED_BYTES = 1 << 21  # the largest array of a chunk should stay in a CPU's cache
_CPU_BYTES = 1 << 26
_ACCELERATOR_BYTES = 1 << 29


class Program:
    """`leaves` holds the shape and type of each array that one replicate returns, by its dotted path."""

    def __init__(self, replicate_fn: Callable[[Array], Any], key: Array, replicates: int, chunk_size: int | None):
        self._one, self._impl = jax.jit(replicate_fn), jax.random.key_impl(key)
        self.key_data = np.asarray(jax.random.key_data(key))
        self._devices = jax.devices()
        traced = self._trace()
        paths, self._structure = jax.tree.flatten_with_path(traced.out_info)
        if not paths:
            raise ValueError("replicate_fn must return at least one array")
        self._is_key = [jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) for _, leaf in paths]
        self.leaves = {
            jax.tree_util.keystr(path, simple=True, separator=".") or "value": jax.eval_shape(_plain, leaf) for path, leaf in paths
        }
        if len(self.leaves) < len(paths):
            raise ValueError("the arrays that replicate_fn returns must have distinct paths")
        count = len(self._devices)
        self._share = min(-(-replicates // count), -(-chunk_size // count) if chunk_size else _fitting_share(traced))

    def chunks(self, start: int, stop: int) -> Iterator[dict[str, np.ndarray]]:
        """The results of replicates `start` to `stop`, a chunk at a time, on every process."""
        size = self._share * len(self._devices)
        # With several processes each needs a whole copy; one process reads the shards where they are.
        whole = NamedSharding(batching.mesh_of(self._devices), PartitionSpec()) if jax.process_count() > 1 else None
        compute = jax.jit(self._over(self._devices, self._share), out_shardings=whole)
        pending: list[tuple[int, list[Array]]] = []
        for first in range(start, stop, size):
            pending.append((first, compute(self.key_data, np.uint32(first))))
            # One chunk stays in flight, so that the devices work while the host stores.
            while len(pending) > (first + size < stop):
                begin, arrays = pending.pop(0)
                yield {name: np.asarray(array)[: stop - begin] for name, array in zip(self.leaves, arrays, strict=True)}

    def tree(self, arrays: dict[str, np.ndarray]) -> Any:
        """Named arrays, back in the shape that the replicate function gave them."""
        pairs = zip((arrays[name] for name in self.leaves), self._is_key, strict=True)
        return self._structure.unflatten(jax.random.wrap_key_data(a, impl=self._impl) if is_key else a for a, is_key in pairs)

    def fingerprint(self) -> str:
        """A hash of what the function computes, its constants included, whatever the chunks and devices."""
        text = jax.jit(self._over(jax.local_devices()[:1], 1)).lower(self.key_data, np.uint32(0)).as_text()
        return hashlib.sha256(text.encode()).hexdigest()

    def _over(self, devices: list[Any], share: int) -> Callable[[Array, Array], list[Array]]:
        def chunk(key_data: Array, first: Array) -> list[Array]:
            indices = first + jnp.arange(share * len(devices), dtype=jnp.uint32)
            return batching.shard(on_device, devices)(jnp.tile(key_data, (len(devices), 1)), indices)

        def on_device(key_data: Array, indices: Array) -> list[Array]:
            keys = batching.fold_in_each(jax.random.wrap_key_data(key_data[0], impl=self._impl), indices)
            return [_plain(leaf) for leaf in jax.tree.leaves(jax.vmap(self._one)(keys))]

        return chunk

    def _trace(self) -> Any:
        """Traced as on a device, so that running it later finds the same trace."""
        traces = []

        def probe(key_data: Array) -> Array:
            traces.append(self._one.trace(jax.random.wrap_key_data(key_data[0], impl=self._impl)))
            return key_data

        jax.eval_shape(batching.shard(probe, self._devices), np.tile(self.key_data, (len(self._devices), 1)))
        return traces[0]


def _plain(leaf: Array) -> Array:
    return jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf


def _fitting_share(traced: Any) -> int:
    """Replicates a device, as a power of two, from the largest array that one of them makes."""
    values: list[Any] = [value.aval for equation in compiling.equations(traced.jaxpr.jaxpr) for value in equation.outvars]
    largest = max([32, *(value.size * value.dtype.itemsize for value in values if hasattr(value, "dtype"))])
    share = min(max(_CACHED_BYTES // largest, 64), _CPU_BYTES // largest) if batching.on_cpu() else _ACCELERATOR_BYTES // largest
    return 1 << max(share, 1).bit_length() - 1
