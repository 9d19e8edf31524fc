"""What MGML and GL converge to as the sample grows: section 3, and Figure 3."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbg import _outcomes
from jbg._backend import batching
from jbg._backend.entry import public
from jbg._numerics import arrays, checks, roots
from jbg.mixture import generalized, model, tails
from jbg.mixture.model import Estimate, Params
from jbg.status import Status, failed

_GRID = 512


@public
def limit_criterion(threshold: Any, params: Params) -> Array:
    """L″_∞ of equation (11). At thresholds of 0 and infinity it is ln E[z²].

    Args:
        threshold: (...), on z².
        params: Each (...).

    Returns:
        (...), the broadcast leading axes.
    """
    params = model.checked_params(params)
    threshold = checks.floats("threshold", threshold, like=params.rate)
    batching.batch_shape(threshold=(threshold, 0), params=(params, model.RANKS))
    return on_params(_limit_criterion, params, threshold)


@public
def mgml_limit(params: Params) -> Estimate:
    """Equation (12) at the global minimum of L″_∞, which is not always its only local one.

    Args:
        params: The truth, each (...).

    Returns:
        Each field (...).
    """
    return on_params(_mgml_limit, model.checked_params(params))


@public
def limit_minima(params: Params) -> Array:
    """How many interior local minima L″_∞ has. The paper conjectures one; dense mixtures have two.

    Args:
        params: The truth, each (...).

    Returns:
        (...).
    """
    return on_params(_count_minima, model.checked_params(params))


@public
def gl_limit(params: Params) -> Estimate:
    """GL's local optimum of least threshold, or the status NO_ESTIMATE where that branch has ended.

    An optimum that doubles the noise variance has lost the spikes to the noise, and is not that branch.

    Args:
        params: The truth, each (...).

    Returns:
        Each field (...).
    """
    return on_params(_gl_limit, model.checked_params(params))


@partial(jax.jit, static_argnums=0, static_argnames="points")
def on_params(kernel: batching.Kernel, params: Params, *scalars: Array, points: int = _GRID) -> Any:
    """A kernel on each mixture, which it evaluates at up to this many `points` at a time."""
    batched = batching.lanes(kernel, batching.chunk_width(32 * points, 64))
    return batching.broadcast_call(
        batched,
        None,
        params=(params, model.RANKS),
        **{str(i): (jnp.asarray(x, params.rate.dtype), 0) for i, x in enumerate(scalars)},
    )


def standardised(params: Params) -> tuple[Params, Array]:
    """The parameters at unit noise variance, or harmless ones if they are not inside Δ, and a status."""
    rate, spike_var, noise_var = params
    valid = (rate >= 0) & (rate <= 1) & (spike_var >= 0) & (noise_var > 0) & jnp.isfinite(spike_var + noise_var)
    one_gaussian = (rate == 0) | (rate == 1) | (spike_var == 0)
    status = _outcomes.first_status((~valid, Status.BAD_PARAMETERS), (one_gaussian, Status.NO_SPIKES))
    rate, spike_var, noise_var = arrays.select(status == 0, params, Params(0.1, 100, 1))
    return Params(rate, spike_var / noise_var, jnp.ones_like(rate)), status


def _excess_over_rate(division: tails.Division, power: Array) -> Array:
    """(L″_∞ − ln E[z²]) / λ_∞, which stays accurate however small λ_∞ is."""
    rate, rest, wide_var, narrow_var = division.classes
    small = jnp.minimum(rate * wide_var / power, 0.5)
    near = 3 * _log_complement_over(jnp.minimum(rate, 0.5)) - wide_var / power * _log_complement_over(small)
    far = (jnp.log(narrow_var / power) - 2 * jnp.log(rest)) / jnp.where(small < 0.5, 1, rate)
    return jnp.log(wide_var / power) - 2 * division.log_rate + rest * jnp.where(small < 0.5, near, far)


def _log_complement_over(x: Array) -> Array:
    """−ln(1 − x) / x."""
    return jnp.where(x < 1e-6, 1 + x / 2 + x * x / 3, -jnp.log1p(-x) / jnp.maximum(x, 1e-6))


def _limit_criterion(params: Params, threshold: Array) -> Array:
    power, at_end = model.power(params), (threshold <= 0) | jnp.isposinf(threshold)
    unit_power = Params(params.rate, params.spike_var / power, params.noise_var / power)
    division = tails.divide_at(jnp.where(at_end, power, threshold) / power, unit_power)
    return jnp.log(power) + jnp.where(
        at_end, 0, division.classes.rate * _excess_over_rate(division, jnp.ones_like(power))
    )


def _mgml_slope(log_threshold: Array, params: Params) -> Array:
    """dL″_∞/dT, over the density of z²."""
    threshold = jnp.exp(log_threshold)
    (_, rest, wide_var, narrow_var), log_rate = tails.divide_at(threshold, params)
    return threshold * (1 / narrow_var - 1 / wide_var) - jnp.log(wide_var / narrow_var) - 2 * (jnp.log(rest) - log_rate)


def _gl_slope(log_threshold: Array, given: tuple[Params, Array]) -> Array:
    threshold = jnp.exp(log_threshold)
    _, proposed, exists = generalized.gl_params(tails.divide_at(threshold, given[0]).classes, given[1])
    return jnp.where(exists, 1 - proposed / threshold, jnp.nan)


def _rises(slope: Callable[[Array, Any], Array], given: Any, params: Params) -> tuple[Array, Array]:
    """A grid of ln T that reaches past the tail minimum, and the intervals where `slope` rises through 0."""
    far = 500 * model.power(params) * (1 + 1 / params.spike_var) / (1 - params.rate)
    grid = jnp.linspace(jnp.full_like(far, -8), jnp.log(far), _GRID)
    values = slope(grid, given)
    return grid, (values[:-1] < 0) & (values[1:] >= 0)


def _refined(slope: Callable[[Array, Any], Array], given: Any, grid: Array, interval: Array) -> Array:
    below, above = (jnp.take_along_axis(grid, interval + side, 0) for side in (0, 1))
    return roots.bisect(lambda point: slope(point, given), below, above)


def _count_minima(params: Params) -> Array:
    standard, status = standardised(params)
    return jnp.where(status == 0, jnp.sum(_rises(_mgml_slope, standard, standard)[1], 0), 0)


def _mgml_limit(params: Params) -> Estimate:
    standard, status = standardised(params)
    held = lax.stop_gradient(standard)
    grid, rises = _rises(_mgml_slope, held, held)
    # There are at most two minima: the first rise and the last.
    both = _refined(_mgml_slope, held, grid, jnp.stack([jnp.argmax(rises, 0), _GRID - 2 - jnp.argmax(rises[::-1], 0)]))
    division = tails.divide_at(jnp.exp(both), held)
    depth = division.log_rate + jnp.log(jnp.maximum(-_excess_over_rate(division, model.power(held)), 0))
    root = jnp.where(depth[0] >= depth[1], both[:1], both[1:])
    threshold = jnp.exp(roots.implicit(_mgml_slope, root, standard)[0])
    found = generalized.mgml_params(tails.divide_at(threshold, standard).classes)
    status = _outcomes.first_status(
        (status != 0, status), (~jnp.any(rises, 0), Status.ILL_CONDITIONED), (found.rate == 0, Status.NO_SPIKES)
    )
    return estimate(params, found, threshold, status)


def _gl_limit(params: Params) -> Estimate:
    standard, status = standardised(params)
    given = (standard, jnp.sqrt(jnp.where(status == 0, params.noise_var, 1)))
    held = lax.stop_gradient(given)
    grid, rises = _rises(_gl_slope, held, held[0])
    root = _refined(_gl_slope, held, grid, jnp.argmax(rises, 0)[None])
    exists = jnp.any(rises, 0)
    given = arrays.select(exists, given, (Params(0.1, 100, 1), 1))
    threshold = jnp.exp(roots.implicit(_gl_slope, jnp.where(exists, root, 2.5), given)[0])
    found, _, _ = generalized.gl_params(tails.divide_at(threshold, given[0]).classes, given[1])
    exists &= (found.noise_var < 2) & (status == 0)
    return estimate(
        params, found, threshold, _outcomes.first_status((failed(status), status), (~exists, Status.NO_ESTIMATE))
    )


def estimate(given: Params, found: Params, threshold: Array, status: Array) -> Estimate:
    """A result at unit noise variance, back in the units of `given`."""
    given = arrays.select(failed(status), Params(0, 0, 1), given)
    numbers = (
        Params(found.rate, found.spike_var * given.noise_var, found.noise_var * given.noise_var),
        threshold * given.noise_var,
    )
    numbers = arrays.select(status == Status.NO_SPIKES, (Params(0, 0, model.power(given)), jnp.inf), numbers)
    return Estimate(*_outcomes.with_status(status, *numbers))
