"""R-hat: how far chains disagree, as Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021) define it."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri
from jax.scipy.stats import rankdata

from jbg._numerics import arrays

_BLOM_OFFSET = 3 / 8


def r_hat(draws: Array) -> Array:
    """The rank-normalised split R-hat of draws shaped (chain, draw): the worse of the bulk's and the tails'."""
    halves = _halves(draws)
    folded = jnp.abs(halves - jnp.median(halves))
    return jnp.max(jax.vmap(lambda values: _ratio(_normal_scores(values)))(jnp.stack([halves, folded])))


def pooled_r_hat(draws: Array) -> Array:
    """The split R-hat of draws shaped (chain, draw, entry), with the variances summed over the entries.

    Most entries of a sparse signal hardly ever leave 0, so one by one their R-hats would be mostly chance.
    """
    return _ratio(_halves(draws))


def _halves(draws: Array) -> Array:
    half = draws.shape[1] // 2
    return jnp.concatenate([draws[:, :half], draws[:, draws.shape[1] - half :]])


def _normal_scores(values: Array) -> Array:
    ranks = rankdata(values.ravel()).reshape(values.shape).astype(values.dtype)
    return ndtri((ranks - _BLOM_OFFSET) / (values.size + 1 - 2 * _BLOM_OFFSET))


def _ratio(chains: Array) -> Array:
    count = chains.shape[1]
    within = jnp.sum(jnp.mean(jnp.var(chains, 1, ddof=1), 0))
    between = jnp.sum(jnp.var(jnp.mean(chains, 1), 0, ddof=1))
    return jnp.sqrt((count - 1) / count + arrays.divide(between, within))
