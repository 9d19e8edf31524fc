"""The devices that jbg computes on."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, PartitionSpec


def use_all_cores() -> None:
    """Spread batches over every CPU core. Call it once, before JAX's first computation."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if jax.config.values["jax_num_cpu_devices"] == count:
        return
    try:
        jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError as error:
        raise RuntimeError("call jbg.use_all_cores() before JAX's first computation") from error


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def branches_cheaply() -> bool:
    """Whether it pays to skip rare work. An accelerator would have to ask the host whether there is any."""
    return on_cpu()


def cores() -> list[Any]:
    """The devices that a batch is spread over: one a core after `use_all_cores`, unless it is spread already."""
    asked = on_cpu() and jax.config.values["jax_num_cpu_devices"] > 1 and jax.sharding.get_abstract_mesh().empty
    return jax.local_devices() if asked else jax.local_devices()[:1]


def mesh_of(devices: Sequence[Any]) -> Mesh:
    return Mesh(np.array(devices), ("replicate",), axis_types=(AxisType.Auto,))


def shard(run: Callable[..., Any], devices: Sequence[Any]) -> Callable[..., Any]:
    """`run` on an equal share of the first axis on each device."""
    spec = PartitionSpec("replicate")
    return jax.shard_map(run, mesh=mesh_of(devices), in_specs=spec, out_specs=spec, check_vma=False)
