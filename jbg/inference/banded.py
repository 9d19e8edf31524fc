"""The O(nL²) recursions behind the filter, the smoother and the collapsed sampler.

Arrays have replicates on their last axis. The sites in play live in a ring, site k in slot k modulo
its size, so that the shift of equation (2) moves no data.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jbg.core import arrays, batching
from jbg.core.arrays import at
from jbg.core.compiling import LIBRARY_SIZE, single_kernel

_LANES = 32


class Pivots(NamedTuple):
    """What eliminating each site left: its pivot, its right side, and its links to the ring."""

    d: Array
    z: Array
    c: Array


class Flips(NamedTuple):
    """The other variance that each site could take, and the log likelihood ratio that it needs to."""

    variances: Array
    thresholds: Array


class Marginals(NamedTuple):
    """Each site's posterior, and what a flip gained. `lags[k, j]` is Cov(x[k], x[k + j])."""

    mean: Array
    lags: Array
    gain: Array


def chunk_width(sites: int, taps: int) -> int:
    """Short wavelets vectorise over replicates, and long ones over their own taps."""
    return batching.chunk_width(4 * sites * (taps + 2), _LANES if taps**2 * _LANES < LIBRARY_SIZE else 1)


def innovations(
    trace: Array, noise: Array, seen: Array, wavelet: Array, variances: Array, keep_means: bool
) -> tuple[Array, Array, Array]:
    """The Kalman filter in covariance form: innovations, their variances, and the state's means."""
    taps, ring = len(wavelet), _ring_of(wavelet)
    size = len(ring)

    def run(ring: Array, first: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array, Array]:
        twice = jnp.concatenate([ring, ring])

        def step(carry: tuple, now: tuple[Array, ...]) -> tuple:
            (covariance, mean, slot), (sample, noise, seen, entering) = carry, now
            g = lax.optimization_barrier(lax.dynamic_slice_in_dim(twice, size - slot, size))
            link = lax.optimization_barrier(_times(covariance, g))
            spread, innovation = _inner(link, g) + noise, sample - _inner(mean, g)
            whitener = jnp.where(seen, lax.rsqrt(jnp.where(seen, spread, 1)), 0)
            link = lax.optimization_barrier(link * whitener)
            mean = mean + link * (innovation * whitener)
            state = lax.dynamic_slice_in_dim(jnp.concatenate([mean, mean]), slot, taps if keep_means else 0)
            # The oldest site leaves its slot, and the next one enters with its prior.
            free = (slot + taps) % size
            here = (jnp.arange(size) == free)[:, None]
            covariance = _with_row(covariance - link[:, None] * link, jnp.where(here, entering, 0), free)
            return (covariance, jnp.where(here, 0, mean), _next(slot, size)), (innovation, spread, state[::-1])

        covariance = jnp.eye(size, dtype=ring.dtype)[..., None] * first
        return lax.scan(step, (covariance, jnp.zeros_like(ring), jnp.int32(0)), inputs)[1]

    first, later = arrays.pad(variances[:taps], 0, size - taps), arrays.pad(variances[taps:], 0, 1)
    return single_kernel(run)(ring, first, (trace, noise, seen, later))


def eliminate(trace: Array, weights: Array, wavelet: Array, variances: Array) -> Pivots:
    """The information filter: Gaussian elimination, site by site, of HᵀWH + diag(1 / variances) and HᵀWy.

    Pivots leave out the prior, so a variance may be 0.
    """
    ring = _ring_of(wavelet)
    size = len(ring)

    def run(ring: Array, inputs: tuple[Array, ...]) -> Pivots:
        twice = jnp.concatenate([ring, ring])

        def step(carry: tuple, now: tuple[Array, ...]) -> tuple:
            (matrix, right, slot), (weight, weighted, variance) = carry, now
            g = lax.optimization_barrier(lax.dynamic_slice_in_dim(twice, size - slot, size))
            keep = (jnp.arange(size) != slot).astype(g.dtype)[:, None]
            row = at(matrix, slot) + weight * ring[0] * g
            d, z = at(row, slot), at(right, slot) + weighted * ring[0]
            t = variance / (1 + variance * d)
            c, wg, tc, keep, z = lax.optimization_barrier((row * keep, weight * g, t * row, keep, z))
            matrix = (matrix + wg[:, None] * g - tc[:, None] * c) * keep[:, None] * keep
            return (matrix, (right + weighted * g - tc * z) * keep, _next(slot, size)), Pivots(d, z, c)

        start = (jnp.zeros((size, *ring.shape), ring.dtype), jnp.zeros_like(ring), jnp.int32(0))
        return lax.scan(step, start, inputs)[1]

    weights, weighted = (arrays.pad(values, 0, len(wavelet) - 1) for values in (weights, weights * trace))
    return single_kernel(run)(ring, (weights, weighted, variances))


def substitute(pivots: Pivots, variances: Array, lags: int, flips: Flips | None = None) -> Marginals:
    """The backward pass over the information filter's pivots, in units of the noise variance.

    With `flips` it is a Gibbs sweep: each site takes its other variance if that gains more than its
    threshold, and the moments of the ring are corrected by a rank-one update.
    """
    sites, size, width = pivots.c.shape

    def step(carry: tuple, now: tuple[Pivots, Array, Flips | None]) -> tuple[tuple, Marginals]:
        (covariance, mean, slot), ((d, z, c), v, flip) = carry, now
        h = lax.optimization_barrier(_times(covariance, c))
        a, b = _inner(h, c), z - _inner(mean, c)
        t = v / (1 + v * d)
        gain = jnp.zeros_like(t)
        if flip is not None:
            other = flip.variances / (1 + flip.variances * d)
            change = other - t
            slack = 1 - change * a
            gain = (change * b * b / slack - jnp.log((1 + flip.variances * d) * slack / (1 + v * d))) / 2
            taken = gain > flip.thresholds
            t, slack = jnp.where(taken, other, t), jnp.where(taken, slack, 1)
            pull = lax.optimization_barrier(jnp.where(taken, change, 0) / slack * h)
            covariance = covariance + pull[:, None] * h
            mean = mean - pull * b
            h, a, b = h / slack, a / slack, b / slack
        here = (jnp.arange(size) == slot)[:, None]
        row, mean = lax.optimization_barrier((jnp.where(here, t + t * t * a, -t * h), jnp.where(here, t * b, mean)))
        covariance = _with_row(covariance, row, slot)
        in_order = lax.dynamic_slice_in_dim(jnp.concatenate([row, row]) if lags > 1 else row, slot, lags)
        return (covariance, mean, _previous(slot, size)), Marginals(at(mean, slot), in_order, gain)

    def run(inputs: tuple[Pivots, Array, Flips | None]) -> Marginals:
        mean = jnp.zeros((size, width), pivots.d.dtype)
        start = (jnp.zeros((size, size, width), mean.dtype), mean, jnp.int32((sites - 1) % size))
        return lax.scan(step, start, inputs, reverse=True)[1]

    return single_kernel(run)((pivots, variances, flips))


def solve(pivots: Pivots, variances: Array, right: Array) -> Array:
    """The information filter's system solved for another right side, in O(nL)."""
    sites, size, width = pivots.c.shape

    def forward(carry: tuple[Array, Array], now: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        (ring, slot), (t, c, right) = carry, now
        tz = t * (at(ring, slot) + right)
        return (jnp.where((jnp.arange(size) == slot)[:, None], 0, ring - c * tz), _next(slot, size)), tz

    def backward(carry: tuple[Array, Array], now: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        (ring, slot), (t, c, tz) = carry, now
        x = tz - t * _inner(ring, c)
        return (lax.dynamic_update_index_in_dim(ring, x, slot, 0), _previous(slot, size)), x

    def run(t: Array, c: Array, right: Array) -> Array:
        ring = jnp.zeros((size, width), t.dtype)
        tz = lax.scan(forward, (ring, jnp.int32(0)), (t, c, right))[1]
        return lax.scan(backward, (ring, jnp.int32((sites - 1) % size)), (t, c, tz), reverse=True)[1]

    return single_kernel(run)(variances / (1 + variances * pivots.d), pivots.c, right)


def _ring_of(wavelet: Array) -> Array:
    """The taps as a sample meets its sites, oldest first, filling whole vector registers."""
    alone = wavelet.shape[1] == 1 and len(wavelet) > 4
    return arrays.pad(wavelet[::-1], 0, -len(wavelet) % 8 if alone else 0)


def _with_row(symmetric: Array, row: Array, slot: Array) -> Array:
    row = lax.optimization_barrier(row)
    for axis in (0, 1):
        symmetric = lax.dynamic_update_index_in_dim(symmetric, row, slot, axis, allow_negative_indices=False)
    return symmetric


def _next(slot: Array, size: int) -> Array:
    return jnp.where(slot == size - 1, 0, slot + 1)


def _previous(slot: Array, size: int) -> Array:
    return jnp.where(slot == 0, size - 1, slot - 1)


def _inner(left: Array, right: Array) -> Array:
    if left.shape[1] == 1:
        return arrays.matmul(left[:, 0], right[:, 0])[None]
    return jnp.sum(left * right, 0)


def _times(symmetric: Array, vector: Array) -> Array:
    if vector.shape[1] == 1:
        return arrays.matmul(vector[:, 0], symmetric[..., 0])[:, None]
    return jnp.sum(symmetric * vector[:, None], 0)
