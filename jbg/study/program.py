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
from jbg._backend.devices import chosen_platform, mesh_of, on_cpu, shard
from jbg.study import settings
from jbg.study.paths import by_path
from jbg.study.settings import Cell

# A program of this many operations holds `deconvolve`, and compiles for minutes under XLA's own settings.
_LARGE_PROGRAM = 30_000


class Program:
    """`leaves` holds the shape and type of each array that one replicate returns, by its dotted path."""

    def __init__(
        self, replicate_fn: Callable[..., Any], key: Array, replicates: int, chunk_size: int | None, cell: Cell
    ) -> None:
        self._impl = jax.random.key_impl(key)
        self.key_data = np.asarray(jax.random.key_data(key))
        self._devices = tuple(jax.devices(chosen_platform()))
        self._cell = cell
        # A new function each time: JAX would reuse an earlier trace, with the globals that it saw then.
        self._one = jax.jit(lambda key, arguments: replicate_fn(key, **(cell.values | arguments)))
        self._argument_names, traced = settings.widest_trace(self._trace, cell)
        self._traced = traced
        self._structure = jax.tree.structure(traced.out_info)
        leaves = by_path(traced.out_info)
        self._is_key = [jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) for leaf in leaves.values()]
        self.leaves = {name: jax.eval_shape(_plain, leaf) for name, leaf in leaves.items()}
        count = len(self._devices)
        self._share = min(-(-replicates // count), -(-chunk_size // count) if chunk_size else _fitting_share(traced))

    def serves(self, cell: Cell) -> bool:
        """Whether a cell differs from the program's own only in the values of its arguments."""

        def signature(cell: Cell) -> tuple:
            constants = {name: label for name, label in cell.labels.items() if name not in self._argument_names}
            return settings.text_of(constants), jax.tree.map(jax.typeof, _arguments(cell, self._argument_names))

        return signature(cell) == signature(self._cell)

    def chunks(self, cell: Cell, start: int, stop: int) -> Iterator[dict[str, np.ndarray]]:
        """The results of replicates `start` to `stop`, a chunk at a time, on every process."""
        size = self._share * len(self._devices)
        firsts = range(start, stop, size)
        arguments = _arguments(cell, self._argument_names)
        # One chunk stays in flight, so that the devices work while the host stores.
        results = dispatch.ahead((self._compiled(self.key_data, np.uint32(first), arguments) for first in firsts), 1)
        for first, arrays in zip(firsts, results, strict=True):
            yield {name: np.asarray(array)[: stop - first] for name, array in zip(self.leaves, arrays, strict=True)}

    def tree(self, arrays: dict[str, np.ndarray]) -> Any:
        """Named arrays, back in the shape that the replicate function gave them."""
        pairs = zip((arrays[name] for name in self.leaves), self._is_key, strict=True)
        return jax.tree.unflatten(
            self._structure,
            [jax.random.wrap_key_data(jnp.asarray(a), impl=self._impl) if is_key else a for a, is_key in pairs],
        )

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of what the function computes, its constants included, whatever the chunks and devices."""
        return self._digest(self._lower(tuple(jax.local_devices(backend=chosen_platform())[:1]), share=1).as_text())

    @functools.cached_property
    def _compiled(self) -> Callable[..., list[Array]]:
        lowered = self._lower(self._devices, self._share)
        text = lowered.as_text()
        large = on_cpu() and sum(1 for _ in compiling.equations(self._traced.jaxpr.jaxpr)) > _LARGE_PROGRAM
        compile_it = functools.partial(lowered.compile, compiling.quick_options() if large else None)
        if "callback" in text:  # The text does not say which Python function is called.
            return compile_it()
        return _compile_once(_Lowered(self._digest(text), self._devices, compile_it))

    def _lower(self, devices: tuple, share: int) -> Any:
        arguments = _arguments(self._cell, self._argument_names)
        return _chunk.lower(self._one, self._impl, devices, share, self.key_data, np.uint32(0), arguments)

    def _digest(self, text: str) -> str:
        digest = hashlib.sha256(text.encode())
        jaxpr = self._traced.jaxpr
        # Newer versions of JAX pass array constants beside the program rather than in it.
        operands = [operand for equation in compiling.equations(jaxpr.jaxpr) for operand in equation.invars]
        literals = [operand.val for operand in (*operands, *jaxpr.jaxpr.outvars) if isinstance(operand, Literal)]
        for constant in (*jaxpr.consts, *literals):
            digest.update(np.asarray(_plain(constant) if isinstance(constant, Array) else constant).tobytes())
        return digest.hexdigest()

    def _trace(self, names: list[str]) -> Any:
        """Traced as on a device, so that running it later finds the same trace."""
        traces = []

        def probe(key_data: Array) -> Array:
            key = jax.random.wrap_key_data(key_data[0], impl=self._impl)
            traces.append(self._one.trace(key, _arguments(self._cell, names)))
            return key_data

        jax.eval_shape(shard(probe, mesh_of(self._devices)), np.tile(self.key_data, (len(self._devices), 1)))
        return traces[0]


@dataclasses.dataclass(frozen=True)
class _Lowered:
    """Equal to another that computes the same thing on the same devices."""

    digest: str
    devices: tuple
    compile: Callable = dataclasses.field(compare=False)


@functools.lru_cache(16)
def _compile_once(lowered: _Lowered) -> Callable[..., list[Array]]:
    return lowered.compile()


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _chunk(
    one: Callable, impl: Any, devices: tuple, share: int, key_data: Array, first: Array, arguments: dict
) -> list[Array]:
    def on_device(key_data: Array, indices: Array, arguments: dict) -> list[Array]:
        keys = batching.fold_in_each(jax.random.wrap_key_data(key_data[0], impl=impl), indices)
        results = batching.over_keys(keys, lambda key: one(key, arguments), keys)
        return [_plain(leaf) for leaf in jax.tree.leaves(results)]

    indices = first + jnp.arange(share * len(devices), dtype=jnp.uint32)
    arrays = shard(on_device, mesh_of(devices), whole=1)(jnp.tile(key_data, (len(devices), 1)), indices, arguments)
    if len({device.process_index for device in devices}) == 1:
        return arrays
    return jax.lax.with_sharding_constraint(arrays, NamedSharding(mesh_of(devices), PartitionSpec()))


def _arguments(cell: Cell, names: list[str]) -> dict[str, Any]:
    return {name: settings.as_argument(cell.values[name]) for name in names}


def _plain(leaf: Array) -> Array:
    return jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf


def _fitting_share(traced: Any) -> int:
    """Replicates a device, as a power of two, from the largest array that one of them makes."""
    values: list[Any] = [
        value.aval for equation in compiling.equations(traced.jaxpr.jaxpr) for value in equation.outvars
    ]
    largest = max([32, *(value.size * value.dtype.itemsize for value in values if hasattr(value, "dtype"))])
    return batching.fitting_share(largest)
