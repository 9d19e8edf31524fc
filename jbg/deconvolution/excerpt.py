"""The part of the data that the blind search sees. Its size is bounded, and so is the search's cost."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbg._numerics import arrays
from jbg.deconvolution import echoes
from jbg.deconvolution.model import MOST_ORDER, Samples

_PIECES = 12
_LEAST_KURTOSIS = 4.5  # of a spiky piece; noise has 3
_MOST_TRACES = 128
_MOST_SAMPLES = 1 << 24


def spread_traces(count: int, length: int) -> np.ndarray:
    """The traces of a gather that an excerpt is cut from: all, or an even spread of them."""
    return np.linspace(0, count - 1, min(count, _MOST_TRACES, max(_MOST_SAMPLES // length, 2))).round().astype(int)


def excerpt(samples: Samples, taps: int) -> Samples:
    """Rows for the search from cleaned traces, one a row: all of them, or some of their pieces that have events."""
    (count, length) = samples.trace.shape
    if count * length > budget(taps):
        pieces = -(-length // (budget(taps) // _PIECES))
        size = -(-length // pieces)
        samples = jax.tree.map(lambda a: arrays.pad(a, 0, pieces * size - length, 1).reshape(-1, size), samples)
        mean = samples.seen * arrays.divide(jnp.sum(samples.trace, 1), jnp.sum(samples.seen, 1))[:, None]
        samples = samples._replace(trace=samples.trace - mean, recorded=samples.recorded - mean)
        chosen = _typical_pieces(samples, budget(taps) // size)
        samples = jax.tree.map(lambda values: values[chosen], samples)
    gap = echoes.span(taps) + MOST_ORDER if len(samples.trace) > 1 else 0
    return jax.tree.map(lambda values: arrays.pad(values, 0, gap, 1), samples)


def budget(taps: int) -> int:
    """The most samples that are searched. An error in the wavelet adds about L over this to the noise variance."""
    return max(6144, 64 * taps)


def _typical_pieces(pieces: Samples, count: int) -> Array:
    """Pieces by their fourth moment, which is large where one is strong and spiky.

    The very strongest are often unlike the rest, so the choice is spread over as many as are spiky.
    """
    fourth = jnp.sum(pieces.trace**4, 1)
    spiky = fourth * jnp.sum(pieces.seen, 1) > _LEAST_KURTOSIS * jnp.sum(pieces.trace**2, 1) ** 2
    candidates = jnp.maximum(jnp.sum(spiky, dtype=jnp.int32), count)
    ranks = jnp.arange(count, dtype=jnp.int32) * candidates // count
    return jnp.sort(jnp.argsort(-fourth)[ranks])
