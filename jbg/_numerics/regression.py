"""Bayesian linear regression, a column at a time, with unit noise and standard normal coefficients.

Each column is extended by a row for its coefficient's prior, and made orthogonal to those before it by modified
Gram-Schmidt. No square is formed, so float32 resolves a signal 10⁴ times the noise.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jbg._numerics import arrays


class Regression(NamedTuple):
    """Vectors have an entry for each sample, and then one for each column that there is room for.

    Attributes:
        basis: The orthonormal columns, one a row. Only the first `columns` mean anything.
        residual: What the posterior mean leaves of the data, and then minus that mean.
        log_volume: Half the log determinant of the coefficients' posterior covariance.
    """

    basis: Any
    columns: Array
    residual: Array
    log_volume: Array


def workspace(samples: int, columns: int, dtype: jnp.dtype) -> Array:
    """Room for the basis. One may serve many regressions in turn."""
    return jnp.zeros((columns, samples + columns), dtype)


def start(basis: Array, data: Array) -> Regression:
    """The regression of `data` on no columns."""
    return Regression(basis, jnp.int32(0), arrays.pad(data, 0, len(basis)), jnp.zeros((), data.dtype))


def add(regression: Regression, column: Array, taken: Array | None = None) -> Regression:
    """The regression with one more column, of which this multiple was `taken` from the data, and is now put back."""
    basis, count, residual, log_volume = regression
    if taken is not None:
        # The extended column is projected out, so to add it to the samples is to take it from the prior's row.
        residual = arrays.put(residual, len(column) + count, -taken)

    def without(index: Array, column: Array) -> Array:
        earlier = arrays.at(basis, index)
        return column - arrays.matmul(earlier, column) * earlier

    column = jnp.concatenate([column, (jnp.arange(len(basis)) == count).astype(column.dtype)])
    column = lax.fori_loop(jnp.int32(0), count, without, column)
    energy = arrays.matmul(column, column)
    column *= lax.rsqrt(energy)
    return Regression(
        basis=arrays.put(basis, count, column),
        columns=count + 1,
        residual=residual - arrays.matmul(column, residual) * column,
        log_volume=log_volume - jnp.log(energy) / 2,
    )


def log_evidence(regression: Regression) -> Array:
    """The log density of the data with the coefficients integrated out, less a constant."""
    return regression.log_volume - arrays.matmul(regression.residual, regression.residual) / 2


def draw(regression: Regression, normal: Array) -> tuple[Array, Array]:
    """Posterior coefficients from a standard normal for each column, and what they leave of the data."""
    room = len(regression.basis)

    def perturb(index: Array, residual: Array) -> Array:
        return residual - arrays.at(normal, index) * arrays.at(regression.basis, index)

    residual = lax.fori_loop(jnp.int32(0), regression.columns, perturb, regression.residual)
    return -residual[-room:], residual[:-room]
