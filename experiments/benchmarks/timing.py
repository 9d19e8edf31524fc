"""Time one job at one size and precision, in this process: through each interface, then its peers."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.signal import correlate
from threadpoolctl import threadpool_limits

import jbg
from experiments.benchmarks.jobs import Job


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float
    compile_seconds: float
    result: Any


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _cpu_time() -> float:
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def timed(call: Callable[[], Any]) -> Timing:
    """The best of up to seven calls after the first, whose extra time is compilation."""
    runs: list[tuple[float, float]] = []
    while len(runs) < 2 or (len(runs) < 8 and sum(wall for wall, _ in runs[1:]) < 1):
        wall, cpu = time.perf_counter(), _cpu_time()
        result = jax.block_until_ready(call())
        runs.append((time.perf_counter() - wall, _cpu_time() - cpu))
    seconds, cpu_seconds = min(runs[1:])
    return Timing(seconds, cpu_seconds, max(runs[0][0] - seconds, 0), result)


def measure(job: Job, dtype: str, interfaces: bool) -> Iterator[dict[str, Any]]:
    """Rows whose `ratio` is their time over that of jbg's batched call."""
    data = [array.astype(dtype) for array in job.data]
    count, on_device = len(data[0]), [jnp.asarray(array) for array in data]
    keys = jax.random.split(jax.random.key(0), count)
    ours = timed(lambda: job.ours(keys, *on_device))
    answer = np.asarray(job.answer(ours.result)) if job.peers else None

    def row(name: str, timing: Timing, share: float = 1) -> dict[str, Any]:
        ratios = {
            "ratio": timing.seconds / share / ours.seconds,
            "cpu_ratio": timing.cpu_seconds / share / ours.cpu_seconds,
        }
        return {"method": name, "seconds": timing.seconds / share, **ratios, "compile_seconds": timing.compile_seconds}

    yield row("jbg", ours) | {"peak_mb": peak_mb(), "error": error_of(job, answer, answer) if job.peers else np.nan}
    for name, variant in (job.variants or {}).items():
        yield row(f"jbg, {name}", timed(partial(variant, *on_device))) | {"peak_mb": peak_mb()}
    if interfaces:
        yield row("jbg in jit(vmap)", timed(partial(jax.jit(jax.vmap(job.ours)), keys, *on_device)))
        yield row("jbg in study.run", _through_study(job, on_device, count))
        if job.command and dtype == "float64":  # the command's precision
            yield row(f"jbg {job.command[0]}", _through_command(job, data[0]))
    for name, peer in (job.peers or {}).items():
        part = [array[: peer.most] for array in data]
        with threadpool_limits(1 if job.serial else None):
            timing = timed(partial(peer.call, *part))
        yield row(name, timing, len(part[0]) / count) | {"error": error_of(job, np.asarray(timing.result), answer)}


def error_of(job: Job, found: np.ndarray, ours: Any) -> float:
    """The median over replicates of the distance from jbg's answer; or from the truth, at the best gain and shift."""
    found = found.reshape(len(found), -1).astype(float)
    if job.truth is None:
        ours = ours[: len(found)].reshape(found.shape)
        return float(np.median(np.linalg.norm(found - ours, axis=1) / np.linalg.norm(ours, axis=1)))
    pairs = zip(found, job.truth.astype(float), strict=False)
    return float(
        np.nanmedian([1 - np.max(correlate(a, b, "same") ** 2) / (a @ a * (b @ b) or np.nan) for a, b in pairs])
    )


def _through_study(job: Job, data: list[jax.Array], count: int) -> Timing:
    """Each replicate takes one of a few of the job's inputs."""
    pool = [array[:32] for array in data]

    def replicate(key: jax.Array) -> Any:
        row = jax.random.randint(key, (), 0, len(pool[0]))
        return job.ours(key, *(array[row] for array in pool))

    return timed(lambda: jbg.study.run(replicate, jax.random.key(0), count))


def _through_command(job: Job, traces: np.ndarray) -> Timing:
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder) / "traces.npy", traces)
        return timed(partial(run_command, folder, *job.command, "traces.npy"))


def run_command(folder: str, *words: str) -> None:
    """`jbg` in a process of its own, with its compilation cache in the folder (on Linux)."""
    environment = os.environ | {"XDG_CACHE_HOME": folder, "PYTHONPATH": str(Path(jbg.__file__).parents[1])}
    subprocess.run([sys.executable, "-m", "jbg", *words], cwd=folder, env=environment, check=True, capture_output=True)
