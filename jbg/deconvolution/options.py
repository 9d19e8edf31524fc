"""Checks of what users pass to `deconvolve`, `learn_wavelet` and `posterior`."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbg._numerics import checks
from jbg.deconvolution.model import Rules
from jbg.limits import MOST_SAMPLES, MOST_TAPS

LARGEST_TAP = -1  # as an origin
_SWAMPING = 8  # An offset is removed before rounding if it is this many times the trace's range.


def checked_traces(traces: Any) -> tuple[Any, Any]:
    """Traces as floats, less any offset that would swamp their detail once rounded; and that offset."""
    traces = checks.real_array("traces", traces, 1)
    checks.whole("the length of traces", traces.shape[-1], most=MOST_SAMPLES)
    dtype = checks.float_type(traces)
    if isinstance(traces, Array) or traces.dtype == dtype:
        return traces.astype(dtype), np.zeros((), dtype)
    high = np.fmax.reduce(traces, -1).astype(float)
    low = np.fmin.reduce(traces, -1).astype(float)
    with np.errstate(invalid="ignore"):
        middle = (high + low) / 2
        offset = np.where(np.abs(middle) > _SWAMPING * (high - low), middle, 0)
    return (traces - offset[..., None]).astype(dtype), offset.astype(dtype)


def checked_length(wavelet_length: Any, traces: Any) -> int:
    return checks.whole("wavelet_length", wavelet_length, most=min(MOST_TAPS, traces.shape[-1]))


def checked_rules(positive: bool, min_distance: int | None) -> Rules:
    checks.choice("positive", positive, (False, True))
    distance = 0 if min_distance is None else checks.whole("min_distance", min_distance, 0)
    return Rules(bool(positive), max(distance, 1))


def resolved_origin(origin: Array, wavelet: Array) -> Array:
    return jnp.where(origin == LARGEST_TAP, jnp.argmax(jnp.abs(wavelet)).astype(jnp.int32), origin)


def checked_origin(origin: int | None, taps: int, default: int) -> int:
    return default if origin is None else checks.whole("origin", origin, 0, taps - 1)
