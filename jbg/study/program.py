"""A replicate function compiled once, for chunks of replicates spread over every device."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal
from jax.sharding import NamedSharding, PartitionSpec

from jbg._backend import batching, compiling, dispatch
from jbg._backend.devices import mesh_of, shard
from jbg.study.summaries import by_path


class Program:
    """`leaves` holds the shape and type of each array that one replicate returns, by its dotted path."""

    def __init__(
        self, replicate_fn: Callable[[Array], Any], key: Array, replicates: int, chunk_size: int | None
    ) -> None:
        # A new function each time: JAX would reuse an earlier trace, with the globals that it saw then.
        self._one = jax.jit(lambda key: replicate_fn(key))
        self._impl = jax.random.key_impl(key)
        self.key_data = np.asarray(jax.random.key_data(key))
        self._devices = tuple(jax.devices())
        self._traced = traced = self._trace()
        self._structure = jax.tree.structure(traced.out_info)
        leaves = by_path(traced.out_info)
        self._is_key = [jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) for leaf in leaves.values()]
        self.leaves = {name: jax.eval_shape(_plain, leaf) for name, leaf in leaves.items()}
        count = len(self._devices)
        self._share = min(-(-replicates // count), -(-chunk_size // count) if chunk_size else _fitting_share(traced))

    def chunks(self, start: int, stop: int) -> Iterator[dict[str, np.ndarray]]:
        """The results of replicates `start` to `stop`, a chunk at a time, on every process."""
        size = self._share * len(self._devices)
        firsts = range(start, stop, size)
        run = self._compiled
        # One chunk stays in flight, so that the devices work while the host stores.
        results = dispatch.ahead((run(self.key_data, np.uint32(first)) for first in firsts), 1)
        for first, arrays in zip(firsts, results, strict=True):
            yield {name: np.asarray(array)[: stop - first] for name, array in zip(self.leaves, arrays, strict=True)}

    def tree(self, arrays: dict[str, np.ndarray]) -> Any:
        """Named arrays, back in the shape that the replicate function gave them."""
        pairs = zip((arrays[name] for name in self.leaves), self._is_key, strict=True)
        return jax.tree.unflatten(
            self._structure,
            [jax.random.wrap_key_data(jnp.asarray(a), impl=self._impl) if is_key else a for a, is_key in pairs],
        )

    def fingerprint(self) -> str:
        """A hash of what the function computes, its constants included, whatever the chunks and devices."""
        return self._digest(self._lower(tuple(jax.local_devices()[:1]), share=1).as_text())

    @functools.cached_property
    def _compiled(self) -> Callable[..., list[Array]]:
        lowered = self._lower(self._devices, self._share)
        text = lowered.as_text()
        if "callback" in text:  # The text does not say which Python function is called.
            return lowered.compile()
        return _compile_once(_Lowered(self._digest(text), self._devices, lowered))

    def _lower(self, devices: tuple, share: int) -> Any:
        return _chunk.lower(self._one, self._impl, devices, share, self.key_data, np.uint32(0))

    def _digest(self, text: str) -> str:
        digest = hashlib.sha256(text.encode())
        jaxpr = self._traced.jaxpr
        # Newer versions of JAX pass array constants beside the program rather than in it.
        operands = [operand for equation in compiling.equations(jaxpr.jaxpr) for operand in equation.invars]
        literals = [operand.val for operand in (*operands, *jaxpr.jaxpr.outvars) if isinstance(operand, Literal)]
        for constant in (*jaxpr.consts, *literals):
            digest.update(np.asarray(_plain(constant) if isinstance(constant, Array) else constant).tobytes())
        return digest.hexdigest()

    def _trace(self) -> Any:
        """Traced as on a device, so that running it later finds the same trace."""
        traces = []

        def probe(key_data: Array) -> Array:
            traces.append(self._one.trace(jax.random.wrap_key_data(key_data[0], impl=self._impl)))
            return key_data

        jax.eval_shape(shard(probe, self._devices), np.tile(self.key_data, (len(self._devices), 1)))
        return traces[0]


@dataclasses.dataclass(frozen=True)
class _Lowered:
    """Equal to another that computes the same thing on the same devices."""

    digest: str
    devices: tuple
    program: Any = dataclasses.field(compare=False)


@functools.lru_cache(16)
def _compile_once(lowered: _Lowered) -> Callable[..., list[Array]]:
    return lowered.program.compile()


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _chunk(one: Callable, impl: Any, devices: tuple, share: int, key_data: Array, first: Array) -> list[Array]:
    def on_device(key_data: Array, indices: Array) -> list[Array]:
        keys = batching.fold_in_each(jax.random.wrap_key_data(key_data[0], impl=impl), indices)
        return [_plain(leaf) for leaf in jax.tree.leaves(jax.vmap(one)(keys))]

    indices = first + jnp.arange(share * len(devices), dtype=jnp.uint32)
    arrays = shard(on_device, devices)(jnp.tile(key_data, (len(devices), 1)), indices)
    if len({device.process_index for device in devices}) == 1:
        return arrays
    return jax.lax.with_sharding_constraint(arrays, NamedSharding(mesh_of(devices), PartitionSpec()))


def _plain(leaf: Array) -> Array:
    return jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf


def _fitting_share(traced: Any) -> int:
    """Replicates a device, as a power of two, from the largest array that one of them makes."""
    values: list[Any] = [
        value.aval for equation in compiling.equations(traced.jaxpr.jaxpr) for value in equation.outvars
    ]
    largest = max([32, *(value.size * value.dtype.itemsize for value in values if hasattr(value, "dtype"))])
    return batching.fitting_share(largest)
