"""One cell of a study, from its checkpoint to its last replicate."""

import itertools
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jbg._backend import devices
from jbg.progress import progress
from jbg.study import checkpoints, replay, stopping
from jbg.study.checkpoints import Stored
from jbg.study.paths import Arrays
from jbg.study.program import Program
from jbg.study.settings import Cell
from jbg.study.stopping import Until
from jbg.study.summaries import Stack, Totals

_WORK_A_SAVE = 30  # computing time between checkpoints, as a multiple of the time that one takes


class Driver:
    """Feeds a stack, a tally or both. The checkpoint holds the stack if there is one."""

    def __init__(self, program: Program, cell: Cell, stack: Stack | None, tally: Totals | None) -> None:
        self._program = program
        self._cell = cell
        self._stack = stack
        self._tally = tally
        self._keepers = [keeper for keeper in (stack, tally) if keeper is not None]
        self._done = 0
        truth = {} if stack or not tally else {name: value.tolist() for name, value in sorted(tally.truth.items())}
        self._record = checkpoints.record_of(program.key_data, cell.labels)
        self._record |= {"kind": self._keepers[0].kind, "truth": truth}

    def run(self, replicates: int, path: Path | None, until: Until | None) -> dict[str, Any]:
        """Returns the study's record."""
        stored = self._resume(path, replicates) if path else None
        saved = stored.record["done"] if stored else 0
        looks = list(stopping.looks(replicates)) if until else [replicates]
        leader = jax.process_index() == 0
        next_save = 0.0
        with progress("replicates", replicates, self._done, leader) as advance:
            finished = self._is_finished(looks, until)
            for part in () if finished else self._parts(stored, looks):
                advance(self._add(part))
                finished = self._is_finished(looks, until)
                if path and leader and self._done > saved and (finished or time.monotonic() >= next_save):
                    began = time.monotonic()
                    checkpoints.save(path, self._record | {"done": self._done}, self._keepers[0].state(self._done))
                    next_save = began + _WORK_A_SAVE * (time.monotonic() - began)
                if finished:
                    break
        if until and not self._is_reached(until):
            warnings.warn(f"{until} was not reached in {replicates:,} replicates at {self._cell.labels}", stacklevel=4)
        return self._record | {"done": self._done}

    def _add(self, part: Arrays) -> int:
        for keeper in self._keepers:
            keeper.add(self._done, part)
        self._done += _count(part)
        return _count(part)

    def _is_finished(self, looks: list[int], until: Until | None) -> bool:
        return self._done == looks[-1] or (until is not None and self._done in looks and self._is_reached(until))

    def _is_reached(self, until: Until) -> bool:
        return self._tally is not None and stopping.is_reached(until, self._tally.measures())

    def _parts(self, stored: Stored | None, looks: list[int]) -> Iterator[Arrays]:
        """The replicates still to be added, stored ones first, cut at each look."""
        start = self._done
        leaves = self._program.leaves
        kept = []
        if stored and self._stack:
            kept = [{path: stored.arrays[path].view(leaf.dtype) for path, leaf in leaves.items()}]
        fresh = self._program.chunks(self._cell, start + sum(map(_count, kept)), looks[-1])
        for chunk in itertools.chain(kept, fresh):
            cuts = [0, *(look - start for look in looks if 0 < look - start < _count(chunk)), _count(chunk)]
            for first, last in itertools.pairwise(cuts):
                yield {path: values[first:last] for path, values in chunk.items()}
            start += _count(chunk)

    def _resume(self, path: Path, replicates: int) -> Stored | None:
        """Check the checkpoint, and bring a lone tally up to it."""
        self._record["function"] = self._program.fingerprint
        stored = checkpoints.load(path) if path.exists() else None
        done = stored.record["done"] if stored else 0
        if jax.process_count() > 1 and not devices.agreed(done):
            raise ValueError(f"every process must see the same checkpoint at {path}")
        if stored is None:
            return None
        if done > replicates and stored.record["kind"] == self._record["kind"] == Totals.kind:
            raise ValueError(f"checkpoint {path} already sums {done} replicates, more than {replicates}")
        checkpoints.require_same(path, stored.record, self._record, lambda: self._replays(stored))
        if self._tally and not self._stack and not self._done:
            self._tally.restore(stored.arrays)
            self._done = done
        return stored

    def _replays(self, stored: Stored) -> bool:
        done = stored.record["done"]
        tolerance = np.finfo(stored.record["precision"]).eps ** 0.5
        if self._stack:
            chunks = list(self._program.chunks(self._cell, 0, min(done, replay.FIRST_OF_A_RUN)))
            first = jax.tree.map(lambda *parts: np.concatenate(parts), *chunks)
            return replay.same_replicates(first, stored.arrays, tolerance)
        # A summary keeps no replicates, so all are computed again. That also gives what an older format lacks.
        with progress("checking the checkpoint", done, wanted=jax.process_index() == 0) as advance:
            for chunk in self._program.chunks(self._cell, 0, done):
                advance(self._add(chunk))
        return replay.same_moments(self._keepers[0].state(done), stored.arrays, tolerance)


def _count(chunk: Arrays) -> int:
    return len(next(iter(chunk.values())))
