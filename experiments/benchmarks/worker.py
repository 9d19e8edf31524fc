"""What one fresh process of the benchmark does."""

import os
from typing import Any

import jax

import jbg
from experiments.benchmarks import scaling, timing
from experiments.benchmarks.jobs import JOBS


def one_run(name: str, size: tuple[int, ...], dtype: str, interfaces: bool) -> list[dict[str, Any]]:
    if name == "study_on_one_core":
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
    jbg.use_all_cores()
    jax.config.update("jax_enable_x64", dtype == "float64")
    rows = timing.measure(JOBS[name][0](*size), dtype, interfaces) if name in JOBS else scaling.MEASURES[name][0](*size)
    setting = {"job": name, "size": " x ".join(map(str, size)), "dtype": dtype}
    machine = {"device": jax.devices()[0].device_kind, "jax": jax.__version__}
    return [setting | machine | row for row in rows]
