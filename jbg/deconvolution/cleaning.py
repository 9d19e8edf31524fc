"""Decide which samples of a raw trace carry evidence, and bring it to zero mean and unit size."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jbg import _outcomes
from jbg._numerics import arrays
from jbg.inference.problem import Observed
from jbg.status import Status

_FEWEST_SAMPLES = 4


class Cleaned(NamedTuple):
    """trace = offset + scale · observed.trace. A failed trace is swapped for a short harmless one."""

    observed: Observed
    offset: Array
    scale: Array
    muted: Array
    status: Array


def clean(trace: Array, taps: int) -> Cleaned:
    """Treat NaN, mutes and clipped samples as missing."""
    present = ~jnp.isnan(trace)
    status = _outcomes.first_status(
        (jnp.any(jnp.isinf(trace)), Status.NOT_FINITE),
        (jnp.sum(present) < _FEWEST_SAMPLES, Status.TOO_FEW_SAMPLES),
        (jnp.nanmax(trace) == jnp.nanmin(trace), Status.CONSTANT),
    )
    index = jnp.arange(len(trace))
    trace = jnp.where(status == 0, trace, jnp.where(index < 32, jnp.cos(index.astype(trace.dtype) ** 2), jnp.nan))
    muted = _mutes(trace, taps)
    live = jnp.where(muted, jnp.nan, trace)
    seen = ~(jnp.isnan(live) | _clipped(live) | _clipped(-live))

    unit = arrays.unit_of(jnp.nanmax(jnp.abs(live)))
    count = jnp.sum(seen)
    values = jnp.where(seen, trace / unit, 0)
    offset = jnp.sum(values) / count
    values = jnp.where(seen, values - offset, 0)
    scale = jnp.sqrt(jnp.sum(values * values) / count)
    return Cleaned(Observed(values / scale, seen.astype(trace.dtype)), offset * unit, scale * unit, muted, status)


def _repeats(trace: Array) -> Array:
    """The share of samples that equal the one before. It is small wherever there is noise."""
    return jnp.sum(trace[1:] == trace[:-1]) / jnp.maximum(jnp.sum(~jnp.isnan(trace)), 1)


def _mutes(trace: Array, taps: int) -> Array:
    """Constant runs at the ends that are too long to be chance, if the rest is noisy."""
    present = ~jnp.isnan(trace)
    index = jnp.arange(len(trace))

    def leading_run(values: Array, present: Array) -> Array:
        return present & (index < jnp.argmax(present & (values != values[jnp.argmax(present)])))

    head = leading_run(trace, present)
    tail = leading_run(trace[::-1], present[::-1])[::-1]
    rest = jnp.where(head | tail, jnp.nan, trace)
    left = jnp.sum(~jnp.isnan(rest))
    chance = _repeats(rest)
    lone_echo = (left < 3 * taps) & (2 * left < jnp.sum(present))
    noisy = (chance < 0.5) & ~lone_echo & (left >= _FEWEST_SAMPLES)
    head, tail = (run & (jnp.maximum(chance, 0.02) ** (jnp.sum(run) - 1) < 1e-3) for run in (head, tail))
    return noisy & (head | tail)


def _clipped(trace: Array) -> Array:
    """Samples piled up at the maximum of a noisy trace: more of them than at the next value down."""
    top = trace == jnp.nanmax(trace)
    rest = jnp.where(top, jnp.nan, trace)
    piled = jnp.sum(top) > jnp.sum(rest == jnp.nanmax(rest))
    few = 3 * jnp.sum(top) < jnp.sum(~jnp.isnan(trace))
    return top & piled & few & (_repeats(rest) < 0.5)
