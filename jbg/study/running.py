"""Run a replicate function over many keys: keep every result, summarise as it goes, or sweep a grid."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
from jax import Array

from jbg._numerics import checks
from jbg.study import checkpoints
from jbg.study.driver import Driver
from jbg.study.program import Program
from jbg.study.settings import Cell, cell_of, cells_of
from jbg.study.stopping import Until
from jbg.study.summaries import Stack, Summary, Totals

_MOST_PROGRAMS = 32  # that a sweep holds for its later cells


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

    Args:
        replicate_fn: (key, **settings) -> any pytree of arrays. It is traced.
        key: The study's one key.
        replicates: How many.
        chunk_size: Replicates at a time, over all devices. By default as many as suit the memory.
        checkpoint: A file from which an interrupted study resumes, and a finished one can be extended.
        settings: Keywords for the function.
    """
    cell = cell_of(settings)
    with jax.set_mesh(None):  # A study has a mesh of its own.
        program = _program(replicate_fn, key, replicates, chunk_size, cell)
        stack = Stack(program.leaves, replicates)
        Driver(program, cell, stack, None).run(replicates, _file(checkpoint), None)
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
    keep: bool = False,
    until: Until | None = None,
) -> Summary:
    """Like `run`, but give the measures of the results, in memory that does not grow unless they are kept.

    Args:
        replicate_fn, key, replicates, chunk_size, checkpoint, settings: As for `run`.
        truth: True values by the ends of their paths, as in {"rate": 0.1}. A NamedTuple will do.
        keep: Keep every result too.
        until: Stop once a measure is this precise. `replicates` is then the most that are run.
    """
    cell = cell_of(settings)
    with jax.set_mesh(None):
        program = _program(replicate_fn, key, replicates, chunk_size, cell)
        return _summary(program, cell, replicates, _file(checkpoint), truth, keep, until)


def sweep(
    replicate_fn: Callable[..., Any],
    key: Array,
    replicates: int,
    grid: Mapping[str, Iterable[Any]],
    chunk_size: int | None = None,
    checkpoint: str | Path | None = None,
    *,
    truth: Any = None,
    keep: bool = False,
    until: Until | None = None,
) -> list[Summary]:
    """`summarize` at every combination of the grid's settings, the last varying fastest.

    Each uses the same keys, which sharpens comparisons. Cells that differ only in numbers that can be traced share a
    compilation.

    Args:
        replicate_fn, key, replicates, chunk_size, keep, until: As for `summarize`.
        grid: The levels of each setting.
        checkpoint: A folder.
        truth: As for `summarize`, or a function of the settings that gives it.
    """
    cells = cells_of(grid)
    files = [None] * len(cells) if checkpoint is None else checkpoints.files_of(Path(checkpoint), cells)
    programs: list[Program] = []
    summaries = []
    with jax.set_mesh(None):
        for cell, file in zip(cells, files, strict=True):
            program = next((program for program in programs if program.serves(cell)), None)
            if program is None:
                program = _program(replicate_fn, key, replicates, chunk_size, cell)
                programs = [*programs[1 - _MOST_PROGRAMS :], program]
            true = truth(**cell.values) if callable(truth) else truth
            summaries.append(_summary(program, cell, replicates, file, true, keep, until))
    return summaries


def _file(checkpoint: str | Path | None) -> Path | None:
    return None if checkpoint is None else checkpoints.file_of(checkpoint)


def _program(function: Callable, key: Array, replicates: int, chunk_size: int | None, cell: Cell) -> Program:
    key = checks.keys(key)
    if key.shape:
        raise ValueError(f"key must be a single key, but has shape {key.shape}")
    if not callable(function):
        raise ValueError("replicate_fn must be a function of a key")
    replicates = checks.whole("replicates", replicates, most=2**32 - 1)
    chunk_size = None if chunk_size is None else checks.whole("chunk_size", chunk_size)
    return Program(function, key, replicates, chunk_size, cell)


def _summary(
    program: Program, cell: Cell, replicates: int, file: Path | None, truth: Any, keep: bool, until: Until | None
) -> Summary:
    if until is not None:
        until = Until(*until)
        checks.positive("until.error", until.error)
    stack = Stack(program.leaves, replicates) if keep else None
    tally = Totals(program.leaves, truth)
    record = Driver(program, cell, stack, tally).run(replicates, file, until)
    return tally.summary(record, program.tree(stack.state(record["done"])) if stack else None)
