"""The O(nL²) recursions behind the filter, the smoother and the collapsed sampler.

Arrays have replicates on their last axis. The sites in play live in `rings`. What a step reads from its matrix is
carried over from the step before: read in the step itself, XLA would copy the matrix rather than update it in place.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbg._backend.compiling import single_kernel
from jbg._backend.devices import branches_cheaply
from jbg._backend.elementary import log
from jbg._backend.recursions import in_blocks, scan
from jbg._numerics import arrays
from jbg._numerics.arrays import at
from jbg.inference import rings


class Pivots(NamedTuple):
    """What eliminating each site left: its pivot, its right side, and its links to the ring.

    A site's links lie flat, replicates and all, since XLA vectorises a copy only if it is long.
    """

    d: Array
    z: Array
    c: Array


class Flips(NamedTuple):
    """The other variance that each site could take, and the log likelihood ratio that it needs to."""

    variances: Array
    thresholds: Array


class Marginals(NamedTuple):
    """Each site's posterior, and what a flip gained. `lags[k, j]` is Cov(x[k], x[k + j]).

    `shared` is the variance, under the later sites' posterior, of what they take from a site's right side.
    """

    mean: Array
    lags: Array
    gain: Array
    shared: Array


class _Meeting(NamedTuple):
    """A site's row with its sample added, and that sample's taps, flat, and weight.

    They are carried, since newer XLA does not vectorise an update in place that does its own slicing.
    """

    row: Array
    g: Array
    weight: Array


def innovations(
    trace: Array, noise: Array, seen: Array, wavelet: Array, variances: Array, keep_means: bool
) -> tuple[Array, Array, Array]:
    """The Kalman filter in covariance form: innovations, their variances, and the state's means."""
    taps, ring = len(wavelet), rings.of_taps(wavelet)
    size = len(ring)

    def run(carry: tuple, inputs: tuple[Array, ...]) -> tuple:
        twice = jnp.concatenate([ring, ring])

        def step(carry: tuple, now: tuple[Array, ...]) -> tuple:
            (covariance, mean, slot), (sample, noise, seen, entering) = carry, now
            link, g = rings.times_turned(covariance, twice, slot), rings.turned(twice, slot)
            spread, innovation = rings.inner(link, g) + noise, sample - rings.inner(mean, g)
            whitener = jnp.where(seen, 1 / jnp.sqrt(jnp.where(seen, spread, 1)), 0)
            link = link * whitener
            mean = mean + link * (innovation * whitener)
            state = lax.dynamic_slice_in_dim(jnp.concatenate([mean, mean]), slot, taps if keep_means else 0)
            # The oldest site leaves its slot, and the next one enters with its prior.
            free = (slot + taps) % size
            here = rings.at_slot(free, size)
            covariance = rings.with_row(covariance - link[:, None] * link, jnp.where(here, entering, 0), free)
            return (covariance, jnp.where(here, 0, mean), rings.after(slot, size)), (innovation, spread, state[::-1])

        return scan(step, carry, inputs, size)

    first, later = arrays.pad(variances[:taps], 0, size - taps), arrays.pad(variances[taps:], 0, 1)
    start = (jnp.eye(size, dtype=ring.dtype)[..., None] * first, jnp.zeros_like(ring), jnp.int32(0))
    return in_blocks(run, start, (trace, noise, seen, later), size)


def eliminate(trace: Array, weights: Array, wavelet: Array, variances: Array, shifts: Array | None = None) -> Pivots:
    """The information filter: Gaussian elimination, site by site, of HᵀWH + diag(1 / variances) and HᵀWy.

    Pivots leave out the prior, so a variance may be 0. `shifts` are the prior's means over its variances.
    """
    ring = rings.of_taps(wavelet)
    size, width = ring.shape

    others = np.tile(np.arange(ring.size) >= width, 2).astype(ring.dtype)

    def run(carry: tuple, inputs: tuple) -> tuple:
        twice = jnp.concatenate([ring, ring])

        def meeting(matrix: Array, slot: Array, weight: Array) -> _Meeting:
            g = rings.turned(twice.ravel(), slot * width)
            return _Meeting(at(matrix, slot, 1) + weight * twice[0] * g.reshape(size, width), g, weight)

        def step(carry: tuple, now: tuple[Array, ...]) -> tuple:
            ((row, g, weight), matrix, right, slot), (next_weight, weighted, variance, shift) = carry, now
            g = g.reshape(size, width)
            d, z = at(row, slot), at(right, slot) + weighted * ring[0]
            z = z if shift is None else z + shift
            t = variance / (1 + variance * d)
            matrix = matrix + (weight * g)[:, None] * g - (t * row)[:, None] * row
            # The site's column was read, and its row is cleared. The rest of the column goes before it is read again.
            matrix = rings.with_slice(matrix, jnp.zeros_like(row), slot, 0)
            right = jnp.where(rings.at_slot(slot, size), 0, right + weighted * g - t * z * row)
            c = row.ravel() * rings.turned(jnp.asarray(others), slot * width)
            slot = rings.after(slot, size)
            return (meeting(matrix, slot, next_weight), matrix, right, slot), Pivots(d, z, c)

        (matrix, _, slot), (weights, *rest) = carry, inputs
        pivots: Pivots
        end, pivots = scan(step, (meeting(matrix, slot, weights[0]), *carry), (arrays.pad(weights, -1, 1), *rest), size)
        return end[1:], pivots

    weights, weighted = (arrays.pad(values, 0, len(wavelet) - 1) for values in (weights, weights * trace))
    start = (jnp.zeros((size, size, width), ring.dtype), jnp.zeros_like(ring), jnp.int32(0))
    return in_blocks(run, start, (weights, weighted, variances, shifts), size)


def substitute(pivots: Pivots, variances: Array, lags: int, flips: Flips | None = None) -> Marginals:
    """The backward pass over the information filter's pivots, in units of the noise variance.

    With `flips` it is a Gibbs sweep: each site takes its other variance if that gains more than its
    threshold, and the moments of the ring are corrected by a rank-one update.
    """
    sites, size, width = _shape_of(pivots)

    # Newer XLA drops the mark from a loop that touches large arrays in two independent places. So the links are read
    # once and carried, and the lags come from the kernel that waits for them.
    @single_kernel
    def hand_on(covariance: Array, links: Array, row: Array, slot: Array) -> tuple[Array, Array | None]:
        in_order = lax.dynamic_slice_in_dim(jnp.concatenate([row, row]), slot, lags) if lags > 1 else None
        return rings.times(covariance, links), in_order

    def step(links: Array, carry: tuple, now: tuple[Array, ...]) -> tuple[tuple, Marginals]:
        (h, c, covariance, mean, slot), (site, z, t, *flip) = carry, now
        c = c.reshape(size, width)
        a, b = rings.inner(h, c), z - rings.inner(mean, c)
        gain = jnp.zeros_like(t)
        if flip:
            change, ratio, threshold = flip
            gain = single_kernel(_flip_gain)(a, b, change, ratio)
            flipped = functools.partial(_flipped, jnp.where(gain > threshold, change, 0))
            state: tuple[Array, ...] = (covariance, mean, h, a, b, t)
            some = arrays.short_max((gain > threshold).astype(jnp.int32)) > 0
            state = arrays.when(some, flipped, state) if branches_cheaply() else flipped(state)
            covariance, mean, h, a, b, t = state
        here = rings.at_slot(slot, size).astype(t.dtype)
        variance = t + t * t * a
        row = here * variance + (here - 1) * t * h
        covariance, mean = rings.with_row(covariance, row, slot), rings.with_slice(mean, t * b, slot, 0)
        c = at(links, jnp.maximum(site - 1, 0))
        h, in_order = hand_on(covariance, c, row, slot)
        marginals = Marginals(t * b, in_order if lags > 1 else variance[None], gain, a)
        return (h, c, covariance, mean, rings.before(slot, size)), marginals

    def run(carry: tuple, inputs: tuple[Array, ...]) -> tuple:
        links, *rest = inputs
        first = (single_kernel(rings.times)(carry[0], links[-1]), links[-1], *carry)
        numbered = (lax.iota(jnp.int32, len(links)), *rest)
        end, marginals = scan(functools.partial(step, links), first, numbered, size, reverse=True)
        return end[2:], marginals

    old = 1 + variances * pivots.d
    inputs: tuple[Array, ...] = (pivots.c, pivots.z, variances / old)
    if flips is not None:
        new = 1 + flips.variances * pivots.d
        inputs += ((flips.variances - variances) / (old * new), new / old, flips.thresholds)
    mean = jnp.zeros((size, width), pivots.d.dtype)
    start = (jnp.zeros((size, size, width), mean.dtype), mean, jnp.int32((sites - 1) % size))
    return in_blocks(run, start, inputs, size, reverse=True)


def _flip_gain(a: Array, b: Array, change: Array, ratio: Array) -> Array:
    slack = 1 - change * a
    return jnp.where(slack > 0, change * b * b / slack - log(ratio * slack), jnp.nan) / 2


def _flipped(change: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
    covariance, mean, h, a, b, t = state
    growth = 1 / (1 - change * a)
    pull = change * growth * h
    return covariance + pull[:, None] * h, mean - pull * b, h * growth, a * growth, b * growth, t + change


def solve(pivots: Pivots, variances: Array, right: Array) -> Array:
    """The information filter's system solved for another right side, in O(nL)."""
    sites, size, width = _shape_of(pivots)

    def forward(carry: tuple[Array, Array], now: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        (ring, slot), (t, c, right) = carry, now
        tz = t * (at(ring, slot) + right)
        return (
            jnp.where(rings.at_slot(slot, size), 0, ring - c.reshape(size, width) * tz),
            rings.after(slot, size),
        ), tz

    def backward(carry: tuple[Array, Array], now: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        (ring, slot), (t, c, tz) = carry, now
        x = tz - t * rings.inner(ring, c.reshape(size, width))
        return (rings.with_slice(ring, x, slot, 0), rings.before(slot, size)), x

    t = variances / (1 + variances * pivots.d)
    ring = jnp.zeros((size, width), t.dtype)
    tz = in_blocks(functools.partial(scan, forward, period=size), (ring, jnp.int32(0)), (t, pivots.c, right), size)
    last = (ring, jnp.int32((sites - 1) % size))
    return in_blocks(
        functools.partial(scan, backward, period=size, reverse=True), last, (t, pivots.c, tz), size, reverse=True
    )


def _shape_of(pivots: Pivots) -> tuple[int, int, int]:
    sites, width = pivots.d.shape
    return sites, pivots.c.shape[1] // width, width
