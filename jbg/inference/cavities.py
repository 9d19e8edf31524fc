"""The Gaussian half of expectation propagation: one pass of the banded smoother, and its reverse mode.

The noise variance is 1, and replicates are on the last axis.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg._backend import folding
from jbg._backend.compiling import single_kernel
from jbg._backend.elementary import log
from jbg._numerics import arrays
from jbg.inference import banded


class Likelihood(NamedTuple):
    """`band` is that of HᵀWH. No value depends on it: reverse mode gathers there what the weights and taps owe."""

    trace: Array
    weights: Array
    wavelet: Array
    band: Any


class StandIns(NamedTuple):
    """Each site's prior is replaced by exp(shift · x − precision · x² / 2)."""

    precision: Array
    shift: Array


class Cavities(NamedTuple):
    """The posterior under the stand-ins.

    Attributes:
        mean: Each site's mean.
        precision: What the data and the other stand-ins add to a site's own precision.
        cost: The weighted sum of squared residuals, plus twice the information that the sites share: the log of their
            variances' product over their covariance's determinant.
    """

    mean: Array
    precision: Array
    cost: Array


def band_of(weights: Array, wavelet: Array) -> Array:
    """HᵀWH between each site and the one j later, on the second axis. Past j = 0 each counts for both its halves."""
    taps = len(wavelet)
    padded = arrays.pad(wavelet, taps, 0)

    def diagonal(lag: Array) -> Array:
        products = wavelet * arrays.cut(padded, taps - lag, taps)
        return arrays.back_project(weights, jnp.where(lag > 0, 2 * products, products))

    return jnp.moveaxis(lax.map(diagonal, lax.iota(jnp.int32, taps)), 0, 1)


def solve(likelihood: Likelihood, stand_ins: StandIns) -> Cavities:
    found, _ = _smoothed(likelihood, stand_ins, lags=1)
    residual = likelihood.trace - arrays.convolve(found.mean, likelihood.wavelet)
    return found._replace(cost=found.cost + folding.total(likelihood.weights * residual * residual))


@jax.custom_jvp
def solve_forwards(likelihood: Likelihood, stand_ins: StandIns) -> Cavities:
    """`solve`, with a forward mode that is one kernel, and no reverse mode."""
    return solve(likelihood, stand_ins)


solve_forwards.defjvp(single_kernel(lambda primals, tangents: jax.jvp(solve, primals, tangents)))


def pull_back(
    likelihood: Likelihood, stand_ins: StandIns, found: Cavities, slopes: Cavities
) -> tuple[Likelihood, StandIns]:
    """The reverse mode of `solve`.

    The posterior's moments are the gradient of its log normaliser, whose Hessian is symmetric. So pulling them back is
    pushing them forward, which needs no record of the smoother's matrices.
    """
    trace, weights, wavelet, _ = likelihood
    marginal = stand_ins.precision + found.precision
    on_variance = (slopes.cost - slopes.precision * marginal) * marginal
    # With no data and no shifts the mean is 0, so that the precisions' tangent does not move it.
    centred = likelihood._replace(trace=jnp.zeros_like(trace), band=None)

    @single_kernel
    def pushed(point: StandIns, direction: StandIns) -> tuple[Cavities, Array]:
        (_, lags), (moved, moved_lags) = jax.jvp(
            lambda point: _smoothed(centred, point, len(wavelet)), (point,), (direction,)
        )
        return moved, moved_lags + slopes.cost * lags

    point = stand_ins._replace(shift=jnp.zeros_like(marginal))
    on_mean = slopes.mean - 2 * slopes.cost * (stand_ins.precision * found.mean - stand_ins.shift)
    moved, on_band = pushed(point, StandIns(on_variance, on_mean))

    residual = trace - arrays.convolve(found.mean, wavelet)
    echo = arrays.convolve(moved.mean, wavelet)
    on_trace = weights * (echo + 2 * slopes.cost * residual)
    on_taps = arrays.correlate(moved.mean, weights * residual) - arrays.correlate(found.mean, on_trace)
    on_likelihood = Likelihood(on_trace, (echo + slopes.cost * residual) * residual, on_taps[::-1], on_band)
    on_precision = -moved.precision / marginal / marginal - moved.mean * found.mean
    return on_likelihood, StandIns(on_precision, moved.mean)


def _smoothed(likelihood: Likelihood, stand_ins: StandIns, lags: int) -> tuple[Cavities, Array]:
    """The cavities, with no residuals in their cost; and the band of the covariance."""
    variances = 1 / stand_ins.precision
    pivots = banded.eliminate(likelihood.trace, likelihood.weights, likelihood.wavelet, variances, stand_ins.shift)
    marginals = banded.substitute(pivots, variances, lags)
    # The marginal's precision less the stand-in's, in a form that does not cancel where the stand-in's is far greater.
    taken = marginals.shared / (1 + variances * pivots.d)
    widening = 1 + variances * taken
    precision = (pivots.d - taken) / widening
    return Cavities(marginals.mean, precision, folding.total(log(widening))), marginals.lags
