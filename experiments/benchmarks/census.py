"""What a program asks of a GPU, read from XLA's optimised text. A count is not a time."""

import re
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

# What XLA needs to know of an H100 SXM to compile for one that is not there.
_H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "l2_cache_size": 50 << 20,
    "device_memory_size": 79 << 30,
    "memory_bandwidth": 3352 * 10**9,
}
_NO_KERNEL = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all", "copy-done")
_INSTRUCTION = re.compile(r" ([a-z][\w-]*)\(")


class Census(NamedTuple):
    """A loop of unknown length counts as one turn, and `open_depth` says how deeply such loops are nested."""

    launches: int = 0
    waits: int = 0
    open_depth: int = 0


def absent_h100() -> Any:
    """A device that can be compiled for, but runs nothing. It needs JAX's CUDA plugin, and no driver."""
    fields = " ".join(f"{name}: {value}" for name, value in _H100.items())
    description = f"""gpu_device_info {{ {fields} cuda_compute_capability {{ major: 9 }} }}
        platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }} device_description_str: "NVIDIA H100" """
    return topologies.get_topology_desc(platform="cuda", target_config=description, topology="1x1x1").devices[0]


def of(compiled: jax.stages.Compiled) -> Census:
    text = re.sub(r"/\*.*?\*/", "", compiled.as_text())
    bodies = dict(re.findall(r"^(ENTRY|%\S+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL))

    def of_body(name: str) -> Census:
        launches, waits, depths = zip(*map(of_line, bodies[name].splitlines()), strict=True)
        return Census(sum(launches), sum(waits), max(depths))

    def of_line(line: str) -> Census:
        kind = _INSTRUCTION.search(line)
        if kind is None or kind[1] in _NO_KERNEL:
            return Census()
        called = [name for name in re.findall(r"%[^\s,(){}]+", line[kind.end() :]) if name in bodies]
        if kind[1] == "while":
            test, body = map(of_body, called)
            if turns := re.search(r"known_trip_count\D+(\d+)", line):
                return Census(int(turns[1]) * body.launches, int(turns[1]) * body.waits, body.open_depth)
            return Census(test.launches + body.launches, body.waits + 1, body.open_depth + 1)
        if kind[1] in ("conditional", "call"):
            dearest = max(map(of_body, called))
            return dearest._replace(waits=dearest.waits + (kind[1] == "conditional"))
        return Census(launches=1)

    return of_body("ENTRY")
