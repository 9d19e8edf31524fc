"""Every public estimator on a GPU: its kernel launches, its waits for the host, and its time beside the peers'.

Without a card it only counts, from what XLA compiles for an H100. That needs JAX's CUDA plugin:
`pip install "jax[cuda12]"`, and `JAX_PLATFORMS=cpu`.
"""

import argparse
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import pandas as pd

from experiments.benchmarks import census
from experiments.benchmarks.jobs import JOBS, Job
from experiments.benchmarks.timing import error_of, timed

_PAPER = (16_384, 200, 10)
_LONG = (1, 100_000, 10)
_ON_THE_HOST = ("blind", "known", "posterior")  # They launch nothing, and can only be timed.
SIZES = {
    "mgml": [(1 << 20, 70), (800, 6000)],
    "gl": [(1 << 20, 70)],
    "corrected_mgml": [(1 << 20, 70)],
    "ml": [(1 << 18, 70)],
    "likelihood": [_PAPER, (3000, 450, 23), _LONG],
    "gradient": [_PAPER, _LONG],
    "filter": [_PAPER],
    "smoother": [_PAPER, _LONG, (1, 1_000_000, 31)],
    "m2": [_PAPER],
    "m1": [_PAPER, _LONG],
    "ep": [_PAPER, (2048, 300, 31), (1, 100_000, 31)],
    "student_t": [_PAPER],
    "hybrid": [_PAPER],
    "direct": [(1024, 200, 10)],
    "local_search": [_PAPER],
    "blind": [(1024, 200, 10)],
    "known": [(512, 300)],
    "posterior": [(16, 200, 10)],
}


def _lowered(job: Job, device: Any) -> jax.stages.Lowered:
    where = jax.sharding.make_single_device_sharding(device)
    keys = jax.ShapeDtypeStruct((len(job.data[0]),), jax.random.key(0).dtype, sharding=where)
    data = (jax.ShapeDtypeStruct(array.shape, np.float32, sharding=where) for array in job.data)
    with mock.patch("jax.default_backend", lambda: "gpu"):
        return jax.jit(job.ours).lower(keys, *data)


def _compiled(options: dict[str, Any], lowered: jax.stages.Lowered) -> tuple[jax.stages.Compiled, float]:
    began = time.perf_counter()
    return lowered.compile(options), time.perf_counter() - began


def _times(job: Job, compiled: jax.stages.Compiled) -> Iterator[dict[str, Any]]:
    data = [jax.device_put(array.astype(np.float32)) for array in job.data]
    ours = timed(partial(compiled, jax.random.split(jax.random.key(0), len(data[0])), *data))
    answer = np.asarray(job.answer(ours.result)) if job.gpu_peers or job.truth is not None else None
    yield {
        "method": "jbg",
        "seconds": ours.seconds,
        "error": np.nan if answer is None else error_of(job, answer, answer),
    }
    for name, peer in (job.gpu_peers or {}).items():
        timing = timed(partial(peer, *data))
        error = error_of(job, np.asarray(timing.result), answer)
        yield {"method": name, "seconds": timing.seconds, "ratio": timing.seconds / ours.seconds, "error": error}


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.benchmarks.gpu", description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(SIZES), help=f"any of: {', '.join(SIZES)}")
    parser.add_argument("--out", type=Path, default=Path("out/gpu.csv"))
    options = parser.parse_args()
    options.out.parent.mkdir(parents=True, exist_ok=True)

    present = jax.default_backend() == "gpu"
    device = jax.devices()[0] if present else census.absent_h100()
    setting = {"device": device.device_kind if present else "H100, modelled", "jax": jax.__version__}
    cases = [(name, size) for name in options.jobs if present or name not in _ON_THE_HOST for size in SIZES[name]]
    jobs = [JOBS[name][0](*size) for name, size in cases]
    # All are compiled before any is timed.
    with ThreadPoolExecutor() as threads:
        compile_one = partial(_compiled, {} if present else {"xla_gpu_autotune_level": 0})
        programs = list(threads.map(compile_one, (_lowered(job, device) for job in jobs)))

    rows: list[dict[str, Any]] = []
    for (name, size), job, (compiled, seconds) in zip(cases, jobs, programs, strict=True):
        ours, *peers = _times(job, compiled) if present else [{"method": "jbg"}]
        ours |= census.of(compiled)._asdict() | {"compile_seconds": seconds}
        rows += [{"job": name, "size": " x ".join(map(str, size))} | row | setting for row in (ours, *peers)]
        pd.DataFrame(rows).to_csv(options.out, index=False, float_format="%.3g")
    print(
        pd.DataFrame(rows).drop(columns=list(setting)).to_string(index=False, na_rep="", float_format="{:.3g}".format)
    )


if __name__ == "__main__":
    main()
