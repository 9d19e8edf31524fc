"""The part of the data that the blind search sees. Its size is bounded, and so is the search's cost."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbg._numerics import arrays
from jbg.deconvolution import echoes
from jbg.deconvolution.model import MOST_ORDER
from jbg.inference.problem import Observed

_MOST_TRACES = 128
_MOST_SAMPLES = 1 << 24


def spread_traces(count: int, length: int) -> np.ndarray:
    """The traces of a gather that an excerpt is cut from: all, or an even spread of them."""
    return np.linspace(0, count - 1, min(count, _MOST_TRACES, max(_MOST_SAMPLES // length, 2))).round().astype(int)


def excerpt(observed: Observed, taps: int) -> Observed:
    """Rows for the search from cleaned traces, one a row: all of them, or their most energetic pieces.

    An error in the wavelet adds about L / (samples searched) to the noise variance.
    """
    (count, length) = observed.trace.shape
    budget = max(6144, 64 * taps)
    if count * length > budget:
        pieces = -(-length // (budget // 12))
        size = -(-length // pieces)
        observed = jax.tree.map(lambda a: arrays.pad(a, 0, pieces * size - length, 1).reshape(-1, size), observed)
        trace, weights = observed
        mean = arrays.divide(jnp.sum(trace, 1), jnp.sum(weights, 1))[:, None]
        chosen = jnp.sort(jax.lax.top_k(_interest(weights * (trace - mean)), budget // size)[1])
        observed = Observed((weights * (trace - mean))[chosen], weights[chosen])
    gap = echoes.span(taps) + MOST_ORDER if len(observed.trace) > 1 else 0
    return jax.tree.map(lambda values: arrays.pad(values, 0, gap, 1), observed)


def _interest(pieces: Array) -> Array:
    """The fourth moment: large where a piece is both strong and spiky."""
    return jnp.sum(pieces**4, 1)
