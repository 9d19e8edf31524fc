"""The wavelet and the noise that maximise the Kalman likelihood for given site variances, by L-BFGS."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jbg import _outcomes
from jbg._backend import batching, derivatives
from jbg._backend.entry import public
from jbg._numerics import arrays, checks, descent
from jbg.estimation import scaling
from jbg.inference import kalman
from jbg.inference.problem import Observed
from jbg.status import Status, failed

_NO_DERIVATIVE = (
    "direct.fit cannot be differentiated: the derivative of its line searches is not that of their optimum. "
    "kalman.log_likelihood can be, and so can jbg.inference.ep.posterior"
)


class DirectFit(NamedTuple):
    wavelet: Array
    noise_var: Array
    log_likelihood: Array
    status: Array


@public
def fit(
    trace: Any, wavelet: Any, variances: Any, noise_var: Any, *, most_steps: int = 200, weights: Any = None
) -> DirectFit:
    """Climb from `wavelet` and `noise_var` until the gradient vanishes. EM reaches the same optimum.

    Args:
        trace: (..., n). NaN marks a missing sample.
        wavelet, noise_var: The start, (..., L) and (...).
        variances: (..., n + L − 1), one for each site; or a number for them all.
        most_steps: Of L-BFGS.
        weights: (..., n). Sample k has noise of variance `noise_var / weights[k]`.

    Returns:
        A `wavelet` of (..., L), and the rest (...).
    """
    args = kalman.checked(trace, wavelet, variances, noise_var, weights)
    args = derivatives.refused(_NO_DERIVATIVE, args)
    return _fit_batch(*args, checks.whole("most_steps", most_steps))


def _fit(most_steps: int, given: Observed, wavelet: Array, variances: Array, noise_var: Array) -> DirectFit:
    (trace, weights), unit, status = scaling.to_unit_size(given)
    tap_unit = arrays.unit_of(jnp.max(jnp.abs(wavelet)))
    scaled_variances = variances * (tap_unit / unit) ** 2
    tolerance = jnp.sqrt(jnp.finfo(trace.dtype).eps)

    def loss(point: Array) -> Array:
        return -kalman.log_likelihood(trace, point[:-1], scaled_variances, jnp.exp(point[-1]), weights) / len(trace)

    start = jnp.append(wavelet / tap_unit, jnp.log(noise_var / unit / unit))
    end = descent.minimum(loss, start, tolerance, most_steps)
    status = scaling.outcome(status, end.place)
    converged = end.steepness < 100 * tolerance
    status = _outcomes.first_status((failed(status), status), (~converged, Status.NOT_CONVERGED))
    likelihood = -len(trace) * end.loss - jnp.sum(weights > 0) * jnp.log(unit)
    result = end.place[:-1] * tap_unit, jnp.exp(end.place[-1]) * unit * unit, likelihood
    return DirectFit(*_outcomes.with_status(status, *result))


@partial(jax.jit, static_argnums=4)
def _fit_batch(observed: Observed, wavelet: Array, variances: Array, noise_var: Array, most_steps: int) -> DirectFit:
    width = batching.chunk_width(4 * variances.shape[-1] * wavelet.shape[-1] ** 2, 1)
    return kalman.broadcast(batching.rows(partial(_fit, most_steps), width), observed, wavelet, variances, noise_var)
