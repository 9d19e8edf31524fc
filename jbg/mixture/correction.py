"""MGML without its asymptotic bias: the parameters whose MGML limit is the estimate.

The limit map is one to one, since 1, v, P(z² ≥ T | v) and E[z²; z² ≥ T | v] are a Chebyshev system in the
variance v. It is not onto, so an estimate may have no inverse.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg import _outcomes
from jbg._backend.compiling import single_kernel
from jbg._backend.entry import public
from jbg._numerics import checks, roots
from jbg.mixture import information, limits, model, tails
from jbg.mixture.generalized import mgml
from jbg.mixture.model import Estimate, Params
from jbg.status import Status, failed

_MOST_STEPS = 100
_MOST_SPREAD = 5.0  # the standard error of logit(rate) or ln(spike_var / noise_var) that is still of use


class Corrected(NamedTuple):
    """An `Estimate` with its asymptotic standard errors."""

    params: Params
    threshold: Array
    status: Array
    standard_errors: Params


@public
def corrected_mgml(z: Any) -> Corrected:
    """A consistent estimator: MGML, then a correction whose cost does not grow with N.

    The status is NO_ESTIMATE where MGML's estimate has no inverse, as when it finds no spike, and
    ILL_CONDITIONED where inverting would magnify its sampling error past use.

    Args:
        z: (..., N), with the samples on the last axis.

    Returns:
        Each field (...).
    """
    z = checks.floats("z", z, 1)
    biased = mgml(z)
    found = invert_limit(biased.params, z.shape[-1])
    found = found._replace(status=_first_failure(biased.status, found.status))
    return Corrected(*found, limits.on_params(_standard_errors, found.params, biased.threshold, float(z.shape[-1])))


@public
def invert_limit(params: Params, samples: int | None = None) -> Estimate:
    """The inverse of `mgml_limit`.

    Args:
        params: Each (...).
        samples: N, if `params` is an estimate from that many. Its sampling error, and not only rounding, then decides
            what is ill-conditioned.

    Returns:
        Each field (...).
    """
    params = model.checked_params(params)
    exact = 1e-4 / float(jnp.finfo(params.rate.dtype).eps) ** 2
    count = exact if samples is None else float(checks.whole("samples", samples))
    return limits.on_params(_inverse, params, count, points=1)


@jax.jit
def _first_failure(first: Array, second: Array) -> Array:
    return jnp.where(failed(first), first, second)


def _standard_errors(params: Params, threshold: Array, samples: Array) -> Params:
    covariance = information.corrected_covariance(params, threshold)
    return Params(*(jnp.sqrt(covariance[index, index] / samples) for index in range(3)))


def _at(point: Array) -> Params:
    """The mixture of unit power with this logit(rate) and ln(spike_var / noise_var)."""
    rate, ratio = jax.nn.sigmoid(point[0]), jnp.exp(point[1])
    noise_var = 1 / (1 + rate * ratio)
    return Params(rate, ratio * noise_var, noise_var)


def _mismatch(point: Array, target: Array) -> Array:
    """How far the classes that `point` has at the target's threshold are from the target's own."""
    wanted = _at(target)
    (_, rest, wide_var, narrow_var), log_rate = tails.divide_at(model.decision_threshold(wanted), _at(point))
    return jnp.stack(
        [log_rate - jnp.log(rest) - target[0], jnp.log(wide_var / narrow_var) - jax.nn.softplus(target[1])]
    )


def _linearised(point: Array, target: Array) -> tuple[Array, Array]:
    return roots.jacobian(lambda point: _mismatch(point, target), point)


def _newton(target: Array) -> tuple[Array, Array]:
    tolerance = 100 * jnp.finfo(target.dtype).eps * (1 + jnp.max(jnp.abs(target), 0))

    def step(carry: tuple) -> tuple:
        count, point, done = carry
        value, matrix = single_kernel(_linearised)(point, target)
        move = -roots.solve(matrix, value)
        point = jnp.where(done, point, point + move / jnp.maximum(jnp.max(jnp.abs(move), 0), 1))
        return count + 1, point, done | (jnp.max(jnp.abs(value), 0) < tolerance)

    def unfinished(carry: tuple) -> Array:
        return jnp.any(~carry[2] & (jnp.max(jnp.abs(carry[1]), 0) < 60)) & (carry[0] < _MOST_STEPS)

    return lax.while_loop(unfinished, step, (jnp.int32(0), target, jnp.zeros(target.shape[1:], bool)))[1:]


def _inverse(biased: Params, samples: Array) -> Estimate:
    standard, status = limits.standardised(biased)
    # No mixture has a class below T whose mean square reaches T / 3.
    possible = (status == 0) & (model.decision_threshold(lax.stop_gradient(standard)) > 3)
    harmless = jnp.array([[-2.5], [4.8]], standard.rate.dtype)
    target = jnp.where(
        possible, jnp.stack([jax.scipy.special.logit(standard.rate), jnp.log(standard.spike_var)]), harmless
    )
    point, solved = _newton(lax.stop_gradient(target))
    point, target = jnp.where(solved, point, harmless), jnp.where(solved, target, harmless)

    held = lax.stop_gradient(target)
    matrix = single_kernel(_linearised)(point, held)[1]
    pull = roots.jacobian(lambda target: _mismatch(point, target), held)[1]
    magnification = jnp.sqrt(sum(jnp.sum(roots.solve(matrix, pull[:, k]) ** 2, 0) for k in range(2)))
    status = _outcomes.first_status(
        (failed(status), status),
        (~(possible & solved), Status.NO_ESTIMATE),
        (~(magnification < _MOST_SPREAD * jnp.sqrt(samples * standard.rate)), Status.ILL_CONDITIONED),
    )
    found = model.rescaled(_at(roots.implicit(_mismatch, point, target)), jnp.sqrt(model.power(standard)))
    return limits.estimate(biased, found, model.decision_threshold(found), status)
