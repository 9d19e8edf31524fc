"""Run a replicate function over many keys: keep every result, summarise as it goes, or sweep a grid."""

import itertools
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils

from jbg._numerics import checks
from jbg.progress import progress
from jbg.study import checkpoints
from jbg.study.program import Program
from jbg.study.replay import replays
from jbg.study.summaries import Moments, Stack, Summary

_WORK_A_SAVE = 30  # computing time between checkpoints, as a multiple of the time that one takes


def run(
    replicate_fn: Callable[..., Any],
    key: Array,
    replicates: int,
    chunk_size: int | None = None,
    checkpoint: str | Path | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
) -> Any:
    """`replicate_fn(fold_in(key, i), **settings)` for each i, as NumPy arrays stacked along a first axis.

    `chunk_size` replicates run at a time, over all devices; by default as many as suit the memory. With a
    `checkpoint` file, an interrupted study resumes and a finished one can be extended.
    """
    program = _program(replicate_fn, key, replicates, chunk_size, settings)
    stack = Stack(program.leaves, replicates)
    _drive(program, stack, replicates, checkpoint, settings or {}, {})
    return program.tree(stack.arrays)


def summarize(
    replicate_fn: Callable[..., Any],
    key: Array,
    replicates: int,
    chunk_size: int | None = None,
    checkpoint: str | Path | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    truth: Any = None,
) -> Summary:
    """Like `run`, but keep only means, biases and mean squared errors, so that memory does not grow.

    `truth` maps the ends of paths to true values, as in {"rate": 0.1}; a NamedTuple will do.
    """
    program = _program(replicate_fn, key, replicates, chunk_size, settings)
    moments = Moments(program.leaves, truth)
    return moments.summary(_drive(program, moments, replicates, checkpoint, settings or {}, moments.truth))


def sweep(
    replicate_fn: Callable[..., Any],
    key: Array,
    replicates: int,
    grid: Mapping[str, Iterable[Any]],
    chunk_size: int | None = None,
    checkpoint: str | Path | None = None,
    *,
    truth: Any = None,
) -> list[Summary]:
    """`summarize` at every combination of the grid's settings, the last varying fastest.

    Each uses the same keys, which sharpens comparisons. `truth` may be a function of the settings, and
    `checkpoint` is a folder. A summary's settings are in `record["settings"]`.
    """
    summaries = []
    for index, values in enumerate(itertools.product(*grid.values())):
        settings = dict(zip(grid, values, strict=True))
        file = None if checkpoint is None else Path(checkpoint) / f"{index}.npz"
        true = truth(**settings) if callable(truth) else truth
        summaries.append(summarize(replicate_fn, key, replicates, chunk_size, file, settings=settings, truth=true))
    return summaries


def _program(function: Callable, key: Array, replicates: int, chunk_size: int | None, settings: Any) -> Program:
    key = checks.keys(key)
    if key.shape:
        raise ValueError(f"key must be a single key, but has shape {key.shape}")
    if not callable(function):
        raise ValueError("replicate_fn must be a function of a key")
    replicates = checks.whole("replicates", replicates, most=2**32 - 1)
    chunk_size = None if chunk_size is None else checks.whole("chunk_size", chunk_size)
    return Program(partial(function, **settings) if settings else function, key, replicates, chunk_size)


def _drive(
    program: Program, keeper: Stack | Moments, replicates: int, checkpoint: Any, settings: Mapping, truth: Mapping
) -> dict[str, Any]:
    """Feed the keeper every replicate that the checkpoint lacks. Returns the study's record."""
    record = checkpoints.record_of(program.key_data, settings)
    record |= {"kind": keeper.kind, "truth": {name: value.tolist() for name, value in sorted(truth.items())}}
    path, done, leader = (None if checkpoint is None else checkpoints.file_of(checkpoint), 0, jax.process_index() == 0)
    if path is not None:
        record["function"] = program.fingerprint()
        done = _resume(path, record, program, keeper, replicates)
    next_save = 0.0

    with progress("replicates", replicates, done, leader) as advance:
        for chunk in program.chunks(done, replicates):
            keeper.add(done, chunk)
            count = len(next(iter(chunk.values())))
            done += count
            advance(count)
            if path is not None and leader and (done == replicates or time.monotonic() >= next_save):
                began = time.monotonic()
                checkpoints.save(path, record | {"done": done}, keeper.state(done))
                next_save = began + _WORK_A_SAVE * (time.monotonic() - began)
    return record | {"done": replicates}


def _resume(path: Path, record: dict[str, Any], program: Program, keeper: Stack | Moments, replicates: int) -> int:
    done = 0
    if path.exists():
        stored = checkpoints.load(path)
        checkpoints.require_same(path, stored.record, record, partial(replays, program, stored))
        done = stored.record["done"]
        if done > replicates and isinstance(keeper, Moments):
            raise ValueError(f"checkpoint {path} already sums {done} replicates, more than {replicates}")
        keeper.restore(stored.arrays)
    if jax.process_count() > 1:
        multihost_utils.assert_equal(np.uint32(done), f"every process must see the same checkpoint at {path}")
    return min(done, replicates)
