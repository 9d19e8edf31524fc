"""How the time of a study grows with cores, and how it compares with a bare loop over jit(vmap)."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from experiments.benchmarks.timing import timed
from jbg import mixture, study


def replicate(key: jax.Array) -> Any:
    return mixture.mgml(mixture.sample(key, mixture.Params(0.1, 100.0, 1.0), 70)).params


def measure(count: int) -> Iterator[dict[str, Any]]:
    key = jax.random.key(0)
    ours = timed(lambda: study.run(replicate, key, count))
    yield {"method": "jbg", "seconds": ours.seconds, "ratio": 1.0, "compile_seconds": ours.compile_seconds}
    bare = jax.jit(jax.vmap(lambda index: replicate(jax.random.fold_in(key, index))))

    def loop(size: int) -> Any:
        parts = [bare(np.arange(first, first + size, dtype=np.uint32)) for first in range(0, count, size)]
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)

    seconds = min(timed(partial(loop, size)).seconds for size in (1 << 10, 1 << 13, 1 << 16))
    yield {"method": "bare jit(vmap) at its best size", "seconds": seconds, "ratio": seconds / ours.seconds}
