"""Learning happens on traces of about unit size, so that no floor or product depends on the user's units."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jbg import _outcomes
from jbg._numerics import arrays
from jbg.inference import problem
from jbg.inference.problem import Observed
from jbg.status import Status


def power(observed: Observed) -> Array:
    """The weighted mean square of the samples that are there."""
    return jnp.sum(observed.weights * observed.trace**2) / jnp.maximum(jnp.sum(observed.weights > 0), 1)


def to_unit_size(observed: Observed) -> tuple[Observed, Array, Array]:
    """A trace divided by a power of two, that power, and its status. A failed trace is swapped for a
    harmless one, so that it puts no NaN into a gradient."""
    trace, weights = problem.without_missing(observed)
    status = _outcomes.first_status(
        (~jnp.all(jnp.isfinite(trace)), Status.NOT_FINITE),
        (~jnp.any(weights > 0), Status.TOO_FEW_SAMPLES),
        (~jnp.any(trace != 0), Status.CONSTANT),
    )
    unit = arrays.unit_of(jnp.max(jnp.abs(trace)))
    harmless = Observed(jnp.cos(jnp.arange(len(trace), dtype=trace.dtype)), jnp.ones_like(weights))
    return arrays.select(status == 0, Observed(trace / unit, weights), harmless), unit, status


def in_units(params: Any, trace_unit: Array, tap_unit: Array) -> Any:
    """Either model's parameters for a trace and a wavelet measured in these units."""
    signal_unit = trace_unit / tap_unit
    variances = {"spike_var", "background_var", "beta"} & set(params._fields)
    return params._replace(
        wavelet=params.wavelet / tap_unit,
        noise_var=params.noise_var / trace_unit / trace_unit,
        **{name: getattr(params, name) / signal_unit / signal_unit for name in variances},
    )


def outcome(status: Array, *results: Array) -> Array:
    """The trace's status, or a failure if the parameters led to results that are not finite."""
    finite = jnp.all(jnp.array([jnp.all(jnp.isfinite(result)) for result in results]))
    return _outcomes.first_status((status != 0, status), (~finite, Status.BAD_PARAMETERS))
