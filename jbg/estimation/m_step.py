"""The M-step for the wavelet and the noise, which both models share, for one replicate."""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jbg._numerics import arrays, checks
from jbg.inference.problem import Observed


class Regression(NamedTuple):
    """Expected sums over samples of wXXᵀ, wXy and wy², with X the state of eq. (4), and their number."""

    gram: Array
    cross: Array
    energy: Array
    samples: Array


def regression(observed: Observed, mean: Array, lag_covariance: Array | None = None) -> Regression:
    """The E-step's statistics, from a drawn signal or from the smoother's mean and lag covariances."""
    trace, weights = observed
    taps = len(mean) - len(trace) + 1
    states = arrays.sliding(mean, len(trace))[::-1]
    gram = arrays.matmul(states * weights, states.T)
    if lag_covariance is not None:
        # by_lag[i, j] sums the covariance of tap i's site with the site j later, which is tap i − j's.
        by_lag = arrays.matmul(arrays.sliding(arrays.pad(weights, taps - 1, taps - 1), len(mean)), lag_covariance)
        row, column = jnp.indices((taps, taps))
        gram += by_lag[jnp.maximum(row, column), jnp.abs(row - column)]
    count = jnp.sum(weights > 0).astype(trace.dtype)
    return Regression(gram, arrays.matmul(states, weights * trace), jnp.sum(weights * trace * trace), count)


def maximise(stats: Regression, wavelet: Array, noise_var: Array, fixed: Collection[str]) -> tuple[Array, Array]:
    """Least squares for the wavelet, then the expected squared residual for the noise."""
    info = jnp.finfo(wavelet.dtype)
    if "wavelet" not in fixed:
        # The ridge damps the step rather than the wavelet: taps that no spike has met keep their values.
        ridge = len(wavelet) * info.eps * jnp.trace(stats.gram) + info.tiny
        damped = stats.gram + ridge * jnp.eye(len(wavelet), dtype=wavelet.dtype)
        wavelet = wavelet + arrays.solve_definite(damped, stats.cross - arrays.matmul(stats.gram, wavelet))
    if "noise_var" not in fixed:
        explained = jnp.sum(wavelet * (2 * stats.cross - arrays.matmul(stats.gram, wavelet)))
        noise_var = jnp.maximum(stats.energy - explained, 8 * info.eps * stats.energy) / stats.samples
    return wavelet, noise_var


def checked_fixed(fixed: Any, names: Collection[str]) -> frozenset[str]:
    """The names of the parameters to hold."""
    fixed = [fixed] if isinstance(fixed, str) else list(fixed)
    for name in fixed:
        checks.choice("each of fixed", name, names)
    return frozenset(fixed)
