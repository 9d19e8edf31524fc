"""How well the mixture's parameters can be known: Fisher's information, and asymptotic covariances.

Expectations are sums over quadrature nodes, on the first axis, with replicates on the last.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbg._backend import folding
from jbg._backend.entry import public
from jbg._numerics import checks, roots
from jbg.mixture import limits, model
from jbg.mixture.model import Params

_NODES = 48  # on each side of the threshold
_REACH = 9.0  # deviations of the wide class


class _Quadrature(NamedTuple):
    """`scores` are the log density's derivatives by logit(rate), ln spike_var and ln noise_var."""

    squares: Array
    masses: Array
    scores: list[Array]


@public
def fisher_information(params: Params, samples: int = 1) -> Array:
    """The expected information in that many samples, about (rate, spike_var, noise_var), on two last axes of 3.

    It is NaN where the mixture is one Gaussian, or a parameter is outside its range.

    Args:
        params: Each (...).
        samples: N.

    Returns:
        (..., 3, 3).
    """
    return limits.on_params(_information, model.checked_params(params), float(checks.whole("samples", samples)))


@public
def cramer_rao_bound(params: Params, samples: int = 1) -> Array:
    """The inverse of `fisher_information`: the least covariance of an unbiased estimator, and ML's in the limit.

    Args:
        params: Each (...).
        samples: N.

    Returns:
        (..., 3, 3).
    """
    return limits.on_params(_bound, model.checked_params(params), float(checks.whole("samples", samples)))


@public
def corrected_covariance(params: Params, threshold: Array) -> Array:
    """N times corrected MGML's covariance, as N grows, where MGML has this threshold.

    The correction matches three moments: the share of squares above the threshold, and their sum on each side. They
    hold at any threshold, so its own error adds nothing in the limit.
    """
    standard, status = limits.standardised(params)
    nodes = _quadrature(standard, jnp.where(status == 0, threshold / params.noise_var, 9))
    above = (np.arange(2 * _NODES) >= _NODES).astype(threshold.dtype)[:, None]
    moments = [above + jnp.zeros_like(nodes.squares), above * nodes.squares, (1 - above) * nodes.squares]
    centred = [moment - folding.total(nodes.masses * moment) for moment in moments]
    return _covariance(nodes, centred) * _outer_slopes(params, status)


def _information(params: Params, samples: Array) -> Array:
    nodes, status = _whole(params)
    return samples * _products(nodes, nodes.scores, nodes.scores) / _outer_slopes(params, status)


def _bound(params: Params, samples: Array) -> Array:
    nodes, status = _whole(params)
    return _covariance(nodes, nodes.scores) * _outer_slopes(params, status) / samples


def _whole(params: Params) -> tuple[_Quadrature, Array]:
    standard, status = limits.standardised(params)
    # The scores change fastest at the threshold of decision, so that is where the nodes crowd.
    split = jnp.clip(model.decision_threshold(standard), 4, _REACH**2)
    return _quadrature(standard, split), status


def _quadrature(standard: Params, split: Array) -> _Quadrature:
    """Gauss-Legendre nodes in z up to a square of `split`, and in ln z past it. The noise variance is 1."""
    rate, spike_var, _ = standard
    wide_var = 1 + spike_var
    points, weights = (jnp.asarray(values[:, None], rate.dtype) for values in np.polynomial.legendre.leggauss(_NODES))
    edge = jnp.sqrt(split)
    span = jnp.log1p(_REACH * jnp.sqrt(wide_var) / edge)
    far = edge * jnp.exp(span * (1 + points) / 2)
    squares = jnp.concatenate([edge * (1 + points) / 2, far]) ** 2
    widths = jnp.concatenate([edge * weights, far * span * weights])

    log_wide = jnp.log(rate) - (jnp.log(wide_var) + squares / wide_var) / 2
    log_narrow = jnp.log1p(-rate) - squares / 2
    chance = jax.nn.sigmoid(log_wide - log_narrow)
    on_wide = chance * (squares / wide_var - 1) / (2 * wide_var)
    on_narrow = jax.nn.sigmoid(log_narrow - log_wide) * (squares - 1) / 2
    masses = widths * (jnp.exp(log_wide) + jnp.exp(log_narrow)) / math.sqrt(math.tau)
    return _Quadrature(squares, masses, [chance - rate, spike_var * on_wide, on_wide + on_narrow])


def _covariance(nodes: _Quadrature, moments: list[Array]) -> Array:
    """Of the estimator that sets the means of these centred moments to 0.

    They are made orthonormal first. At low signal-to-noise ratios they are too nearly parallel for float32.
    """
    basis: list[Array] = []
    for moment in moments:
        for earlier in basis:
            moment -= earlier * folding.total(nodes.masses * earlier * moment)
        basis.append(moment / jnp.sqrt(folding.total(nodes.masses * moment * moment)))
    slopes = _products(nodes, basis, nodes.scores)
    inverse = jnp.stack([roots.solve(slopes, unit) for unit in np.eye(3).tolist()])
    return jnp.sum(inverse[:, :, None] * inverse[:, None], 0)


def _products(nodes: _Quadrature, left: list[Array], right: list[Array]) -> Array:
    return folding.total(nodes.masses[:, None, None] * jnp.stack(left, 1)[:, :, None] * jnp.stack(right, 1)[:, None])


def _outer_slopes(params: Params, status: Array) -> Array:
    """Products of the parameters' derivatives by the scores' coordinates."""
    slopes = jnp.stack([params.rate * (1 - params.rate), params.spike_var, params.noise_var])
    return jnp.where(status == 0, slopes[:, None] * slopes, jnp.nan)
