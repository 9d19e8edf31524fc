"""Recognise a study by its results, where an upgrade has changed the program that it compiles to."""

import numpy as np

from jbg.study.checkpoints import Stored
from jbg.study.program import Program
from jbg.study.summaries import Moments, Stack

_FIRST_OF_A_RUN = 256
_MOST_OF_A_SUMMARY = 100_000  # It keeps no replicates, so all must be computed again.


def replays(program: Program, stored: Stored) -> bool:
    """Whether the program gives what the checkpoint holds, but for rounding."""
    record, stacked = stored.record, stored.record["kind"] == Stack.kind
    count = min(record["done"], _FIRST_OF_A_RUN) if stacked else record["done"]
    if set(stored.arrays) != set(program.leaves) or count > _MOST_OF_A_SUMMARY:
        return False
    keeper, done = Stack(program.leaves, count) if stacked else Moments(program.leaves, record["truth"]), 0
    for chunk in program.chunks(0, count):
        keeper.add(done, chunk)
        done += len(next(iter(chunk.values())))
    tolerance = np.finfo(record["precision"]).eps ** 0.5

    def alike(new: np.ndarray, old: np.ndarray) -> bool:
        if (new.shape, new.dtype) != (old.shape, old.dtype) or new.dtype.kind not in "fc":
            return new.dtype == old.dtype and np.array_equal(new, old)
        typical = np.mean(np.abs(np.where(np.isfinite(old), old, 0)), 0) if stacked else 0
        return np.allclose(new, old, tolerance, tolerance * typical, equal_nan=True)

    state = keeper.state(count)
    return all(alike(state[name], old[:count] if stacked else old) for name, old in stored.arrays.items())
