"""The devices that jbg computes on."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

VECTOR = 8  # Arrays of a multiple of this length leave a CPU no remainder to loop over.
CPU_LANES = 32  # XLA unrolls a shorter loop, and then does not vectorise it.
MOST_UNROLLED = 16  # taps that an accelerator's loops are written out over; more take too long to compile


def use_all_cores() -> None:
    """Spread batches over every CPU core. Call it once, before JAX's first computation."""
    if jax.config.values["jax_num_cpu_devices"] == _core_count():
        return
    try:
        jax.config.update("jax_num_cpu_devices", _core_count())
    except RuntimeError as error:
        raise RuntimeError("call jbg.use_all_cores() before JAX's first computation") from error


def host_cores() -> int:
    """The threads that a loop on the host may use: one a core, unless the user has set a number of CPU devices."""
    chosen = jax.config.values["jax_num_cpu_devices"]
    return chosen if chosen > 0 else _core_count()


def _core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def chosen_platform() -> str | None:
    """That of `jax.default_device`, if one is set."""
    chosen = jax.config.values["jax_default_device"]
    return getattr(chosen, "platform", chosen)


def on_cpu() -> bool:
    return (chosen_platform() or jax.default_backend()) == "cpu"


def beside(values: Any) -> contextlib.AbstractContextManager:
    """A context whose default device is of the kind that these arrays are committed to."""
    if jax.default_backend() != "cpu":
        for leaf in jax.tree.leaves(values):
            if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed:
                device: Any = next(iter(leaf.sharding.addressable_devices))
                if (device.platform == "cpu") != on_cpu():
                    return jax.default_device(device)
    return contextlib.nullcontext()


@contextlib.contextmanager
def on_host(precise: bool) -> Iterator[None]:
    """For a new thread, which has settings of its own. If `precise`, it has 64-bit types."""
    with jax.default_device(jax.local_devices(backend="cpu")[0]), jax.enable_x64(precise):
        yield


def branches_cheaply() -> bool:
    """Whether it pays to skip rare work. An accelerator would have to ask the host whether there is any."""
    return on_cpu()


def unrolling(steps: int) -> int:
    """For a loop's `unroll`: this many steps on an accelerator, where the loop itself costs launches, and else one."""
    return 1 if on_cpu() else steps


def cores() -> list[Any]:
    """The devices that a batch is spread over: one a core after `use_all_cores`, unless it is spread already."""
    asked = on_cpu() and jax.config.values["jax_num_cpu_devices"] > 1 and jax.sharding.get_abstract_mesh().empty
    return jax.local_devices(backend=chosen_platform())[: None if asked else 1]


def mesh_of(devices: Sequence[Any]) -> Mesh:
    return Mesh(np.array(devices), ("replicate",), axis_types=(AxisType.Auto,))


def spreading_mesh(args: Any) -> Any:
    """The mesh to spread a batch over: the user's, or else one of every core; or None if it stays as it is."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args))]
    own = mesh_of(cores())
    # A type may name jbg's own mesh, but without its devices, which nothing else in the program need give.
    mesh = next((mesh for mesh in meshes if not mesh.empty and mesh != own.abstract_mesh), own)
    return None if mesh.size < 2 or mesh.manual_axes else mesh


def shard(run: Callable[..., Any], mesh: Any, whole: int = 0) -> Callable[..., Any]:
    """`run` on an equal share of the first axis on each device. Each gets all of the last `whole` arguments."""
    spec = PartitionSpec(mesh.axis_names)

    def sharded(*args: Any) -> Any:
        specs = (spec,) * (len(args) - whole) + (PartitionSpec(),) * whole
        if mesh.explicit_axes:
            args = jax.sharding.reshard(args, NamedSharding(mesh, PartitionSpec(mesh.explicit_axes)))
        results = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=spec, check_vma=False)(*args)
        return jax.tree.map(untyped, results)

    return sharded


def untyped(array: Any) -> Any:
    """An array with no sharding in its type. JAX refuses most operations on one that has any."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array
    mesh = sharding.mesh if isinstance(array, jax.core.Tracer) else array.sharding.mesh
    return jax.sharding.reshard(array, NamedSharding(mesh, PartitionSpec()))


def agreed(number: int) -> bool:
    """Whether every process has this number. They may have different counts of devices."""
    mesh = mesh_of(jax.devices())
    spread, whole = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in (mesh.axis_names, ()))
    numbers = jax.make_array_from_callback((mesh.size,), spread, lambda _: np.full(1, number, np.uint32))
    return bool(np.all(np.asarray(jax.jit(lambda numbers: numbers, out_shardings=whole)(numbers)) == number))
