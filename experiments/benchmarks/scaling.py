"""A study against a bare loop over jit(vmap), the largest jobs' memory, and the command's first results."""

import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

import jbg
from experiments.benchmarks.timing import peak_mb, run_command, timed
from jbg import mixture, study


def _replicate(n: int, key: jax.Array) -> Any:
    return mixture.mgml(mixture.sample(key, mixture.Params(0.1, 100.0, 1.0), n)).params


def runner(count: int, n: int) -> Iterator[dict[str, Any]]:
    key, replicate = jax.random.key(0), partial(_replicate, n)
    ours = timed(lambda: study.run(replicate, key, count))
    yield {"method": "jbg", "seconds": ours.seconds, "ratio": 1.0, "compile_seconds": ours.compile_seconds}
    bare = jax.jit(jax.vmap(lambda index: replicate(jax.random.fold_in(key, index))))

    def loop(size: int) -> Any:
        parts = [bare(np.arange(first, first + size, dtype=np.uint32)) for first in range(0, count, size)]
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)

    seconds = min(timed(partial(loop, size)).seconds for size in (1 << 10, 1 << 13, 1 << 16))
    yield {"method": "bare jit(vmap) at its best size", "seconds": seconds, "ratio": seconds / ours.seconds}


def sweep(cells: int, count: int, n: int) -> Iterator[dict[str, Any]]:
    """One cell and then many over a float, each with its compilation."""

    def replicate(key: jax.Array, rate: float) -> Any:
        return mixture.ml(mixture.sample(key, mixture.Params(rate, 10 / rate, 1.0), n))

    def seconds(rates: np.ndarray, seed: int) -> float:
        jax.clear_caches()
        began = time.perf_counter()
        # A study keeps what it compiles, so each has a size of its own.
        study.sweep(replicate, jax.random.key(0), count + 2 * seed, {"rate": rates.tolist()})
        return time.perf_counter() - began

    _, one, many = (seconds(np.linspace(0.05, 0.3, size), seed) for seed, size in enumerate((1, 1, cells)))
    yield {"method": "one cell", "seconds": one, "ratio": 1.0}
    yield {"method": "every cell", "seconds": many, "ratio": many / one}


def reading(rows: int, columns: int) -> Iterator[dict[str, Any]]:
    """A CSV of a time column and traces, into one array. Memory is the most that the call allocates."""
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(rows, columns - 1))).add_prefix("trace_")
    table.insert(0, "time_s", np.arange(rows) / 1000)

    def ours(path: Path) -> np.ndarray:
        recording = jbg.io.read(path)
        return recording.load(np.arange(len(recording.names)))

    def measured(read: Callable[[Path], Any], path: Path) -> tuple[float, float]:
        seconds = timed(partial(read, path)).seconds
        tracemalloc.start()
        read(path)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return seconds, peak / 1e6

    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(path := Path(folder) / "table.csv", index=False, float_format="%.7g")
        found = {"jbg": measured(ours, path), "pandas": measured(pd.read_csv, path)}
    for method, (seconds, peak) in found.items():
        yield {"method": method, "seconds": seconds, "ratio": seconds / found["jbg"][0], "peak_mb": peak}


def memory(count: int, n: int, taps: int) -> Iterator[dict[str, Any]]:
    """One blind call, compilation included. A large batch runs at the least effort, which needs the same memory."""
    wavelet = np.random.default_rng(0).normal(size=taps)
    params = jbg.Params(wavelet, 0.3 / taps, 1.0, 0.0, 0.01)
    traces = np.resize(jbg.simulate(jax.random.split(jax.random.key(0), min(count, 100)), params, n).trace, (count, n))
    began = time.perf_counter()
    jax.block_until_ready(jbg.deconvolve(jax.random.key(1), traces, taps, effort=1.0 if count == 1 else 0.02))
    yield {"method": "jbg", "seconds": time.perf_counter() - began, "peak_mb": peak_mb()}


def first_results(files: int, n: int, taps: int) -> Iterator[dict[str, Any]]:
    """The command on a folder of one-trace files, each a little longer than the last, from an empty cache."""
    params = jbg.Params(np.random.default_rng(0).normal(size=taps), 0.3 / taps, 1.0, 0.0, 0.01)
    trace = np.asarray(jbg.simulate(jax.random.key(0), params, 2 * n).trace)
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "traces").mkdir()
        for index in range(files):
            np.savetxt(Path(folder) / "traces" / f"{index}.csv", trace[: n + index * n // (2 * files)])
        addition = [sys.executable, "-c", "import jax.numpy as jnp; (jnp.ones(1) + 1).block_until_ready()"]
        yield {"method": "JAX, one addition", "seconds": timed(partial(subprocess.run, addition, check=True)).seconds}
        for words in (["--help"], ["deconvolve", "traces", "-o", "out", "--force", "--wavelet-length", str(taps)]):
            timing = timed(partial(run_command, folder, *words))
            yield {"method": f"jbg {words[0]}", "seconds": timing.seconds, "compile_seconds": timing.compile_seconds}


# Like `jobs.JOBS`, but each makes its own rows.
MEASURES: dict[str, tuple[Any, list[tuple[int, ...]]]] = {
    "study": (runner, [(1 << 21, 70)]),
    "study_on_one_core": (runner, [(1 << 21, 70)]),
    "sweep": (sweep, [(20, 1000, 70)]),
    "reading": (reading, [(1_000_000, 4), (1000, 2000)]),
    "first_results": (first_results, [(1, 600, 20), (12, 600, 20)]),
    "memory": (memory, [(1, 1_000_000, 64), (100_000, 200, 10)]),
}
