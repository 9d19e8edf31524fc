"""What a trace holds besides its spikes: a baseline, and autoregressive noise.

Each is taken only as far as the Bayesian information criterion says that the data call for it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jbg._numerics import arrays

MOST_ORDER = 8
# White noise added to the residual, as a share of its power. Without it the whitener would magnify the
# stop band of a filtered recording until nothing else counted.
_PREWHITENING = 0.005
_DRIFT_REACH = 5  # blocks, either way


class Colour(NamedTuple):
    """`whitener` is 1, −a₁, ..., −aₚ for noise[k] = Σ aᵢ noise[k − i] + innovation, padded with zeros.

    A sample is `usable` if it and the p before it are all observed.
    """

    whitener: Array
    order: Array
    variance: Array
    usable: Array


def whiten(values: Array, whitener: Array) -> Array:
    return arrays.convolve(arrays.pad(values, len(whitener) - 1, 0), whitener)


def fit_colour(residual: Array, weights: Array, most_order: Array, data_power: Array, floor: Array) -> Colour:
    """Burg's recursion over the runs of observed samples, and the best of its orders."""
    seen = weights > 0
    count = jnp.sum(seen, dtype=residual.dtype)
    lags = jnp.arange(MOST_ORDER + 1)

    def cost(colour: Colour) -> Array:
        used = jnp.sum(colour.usable, dtype=residual.dtype)
        return used * jnp.log(colour.variance) + overhead(colour.order, used, count, data_power)

    def raise_order(_: Array, carry: tuple) -> tuple:
        forward, backward, colour, best, least = carry
        usable = colour.usable & arrays.pad(colour.usable, 1, -1)
        forward, backward = jnp.where(usable, forward, 0), jnp.where(usable, arrays.pad(backward, 1, -1), 0)
        order, whitener = colour.order + 1, colour.whitener
        mirrored = jnp.where(lags <= order, whitener[jnp.maximum(order - lags, 0)], 0)
        used = jnp.sum(usable, dtype=residual.dtype)
        power = jnp.sum(weights * (forward * forward + backward * backward)) / 2 + used * ridge * jnp.sum(whitener**2)
        reflection = -arrays.divide(
            jnp.sum(weights * forward * backward) + used * ridge * jnp.sum(whitener * mirrored), power
        )
        forward, backward = forward + reflection * backward, backward + reflection * forward
        variance = jnp.maximum(arrays.divide((1 - reflection**2) * power, used), floor)
        colour = Colour(whitener + reflection * mirrored, order, variance, usable)
        new = cost(colour)
        return forward, backward, colour, arrays.select(new < least, colour, best), jnp.minimum(new, least)

    variance = jnp.maximum(jnp.sum(weights * residual * residual) / count, floor)
    ridge = _PREWHITENING * variance
    white = Colour((lags == 0).astype(residual.dtype), jnp.int32(0), variance, seen)
    return lax.fori_loop(0, most_order, raise_order, (residual, residual, white, white, cost(white)))[3]


def overhead(order: Array, used: Array, count: Array, data_power: Array) -> Array:
    """What an order adds to −2 ln p: its coefficients, and samples after gaps that it cannot predict."""
    return order * jnp.log(count) + (count - used) * jnp.log(data_power)


def fit_baseline(residual: Array, weights: Array, taps: int, slow_power: Array) -> tuple[Array, Array]:
    """A constant for each row, or a slow drift if that stands out from `slow_power`, the noise's spectrum
    at zero frequency. Also returns what the drift's freedom adds to −2 ln p.

    The drift is a local linear fit to the means of blocks, each at least a wavelet long.
    """
    rows, length = residual.shape
    block = max(taps, 16)
    blocks = -(-length // block)

    def block_sums(values: Array) -> Array:
        return jnp.sum(arrays.pad(values, 0, blocks * block - length, 1).reshape(rows, blocks, block), 2)

    mass, total = block_sums(weights), block_sums(weights * residual)
    constant = arrays.divide(jnp.sum(total, 1), jnp.sum(mass, 1))[:, None]
    total -= constant * mass
    lag = jnp.arange(-_DRIFT_REACH, _DRIFT_REACH + 1, dtype=residual.dtype)
    kernel = 1 - jnp.abs(lag) / (_DRIFT_REACH + 1)
    kernels = jnp.stack([kernel, kernel * lag, kernel * lag * lag])[:, None]

    def moments(values: Array) -> Array:
        return arrays.correlate(arrays.pad(values, _DRIFT_REACH, _DRIFT_REACH, 1)[None], kernels, 2)

    m0, m1, m2 = moments(mass)
    m2 += m0 / 100  # keeps the slope finite where one block stands alone
    scale = arrays.divide(1, m0 * m2 - m1 * m1)

    def refine(_: Array, line: tuple[Array, Array]) -> tuple[Array, Array]:
        t0, t1, _ = moments(total - mass * line[0])
        return line[0] + (m2 * t0 - m1 * t1) * scale, line[1] + (m0 * t1 - m1 * t0) * scale

    # A second pass, on what the first leaves, takes out the bias at bends. It adds a third to the freedom.
    level, slope = lax.fori_loop(0, 2, refine, (jnp.zeros_like(mass), jnp.zeros_like(mass)))
    freedom = 4 / 3 * jnp.sum(mass * m2 * scale) * jnp.log(1 + jnp.sum(mass))
    drifts = jnp.sum(level * (2 * total - level * mass)) > freedom * slow_power

    # Join the blocks' levels by straight lines.
    before = jnp.concatenate([level[:, :1] - slope[:, :1], level[:, :-1]], 1)[..., None]
    after = jnp.concatenate([level[:, 1:], level[:, -1:] + slope[:, -1:]], 1)[..., None]
    place = (jnp.arange(block, dtype=residual.dtype) + 0.5) / block - 0.5
    drift = level[..., None] + jnp.abs(place) * (jnp.where(place < 0, before, after) - level[..., None])
    return constant + jnp.where(drifts, drift.reshape(rows, -1)[:, :length], 0), jnp.where(drifts, freedom, 0)


def fit_levels(innovations: Array, usable: Array, taps: int, calm_var: Array) -> tuple[Array, Array]:
    """Each sample's relative precision, and what that freedom adds to −2 ln p.

    Each row has its own noise level. Where the innovations stand well above `calm_var` for a stretch, as in
    a burst of interference or an echo whose shape is a little off, the samples count for that much less.
    """
    squares, levels = usable * innovations**2, jnp.ones((1, 1), innovations.dtype)
    if len(squares) > 1:
        typical = jnp.sum(squares) / jnp.sum(usable)
        variances = jnp.maximum((jnp.sum(squares, 1) + 8 * typical) / (jnp.sum(usable, 1) + 8), typical / 100)
        levels = (jnp.exp(jnp.mean(jnp.log(variances))) / variances)[:, None]
    reach = max(taps // 4, 8)
    local = arrays.moving_sum((levels * squares).ravel(), reach).reshape(squares.shape) / (2 * reach + 1)
    excess = jnp.clip(local / calm_var - 2, 0, 1e4)
    cost = jnp.sum(usable * jnp.minimum(excess, 1)) / (2 * reach + 1) * 2 * jnp.log(jnp.sum(usable))
    return levels / (1 + excess), cost
