"""Checks of what users pass to `deconvolve`, `learn_wavelet` and `posterior`."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbg._backend import dispatch
from jbg._numerics import checks
from jbg.deconvolution import echoes
from jbg.deconvolution.model import MOST_ORDER, Rules
from jbg.limits import MOST_SAMPLES, MOST_TAPS

LARGEST_TAP, ONSET = -1, -2  # as origins
_SWAMPING = 8  # An offset is removed before rounding if it is this many times the trace's range.


class Settings(NamedTuple):
    """Checked options. A `noise_var` of 0 and a `noise_order` of −1 are not known."""

    rules: Rules
    shared: bool
    effort: Any
    noise_var: Any
    noise_order: Any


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


def checked_settings(
    dtype: np.dtype,
    shared: bool = False,
    positive: bool = False,
    min_distance: int | None = None,
    effort: float = 1.0,
    noise_var: Any = None,
    noise_order: int | None = None,
) -> Settings:
    checks.choice("shared", shared, (False, True))
    checks.choice("positive", positive, (False, True))
    distance = 0 if min_distance is None else checks.whole("min_distance", min_distance, 0)
    order = -1 if noise_order is None else checks.whole("noise_order", noise_order, 0, MOST_ORDER)
    return Settings(
        rules=Rules(bool(positive), max(distance, 1)),
        shared=bool(shared),
        effort=np.asarray(checks.positive("effort", effort), dtype),
        noise_var=np.zeros((), dtype) if noise_var is None else _checked_noise_var(noise_var, dtype),
        noise_order=np.asarray(order, np.int32),
    )


def _checked_noise_var(noise_var: Any, dtype: np.dtype) -> Any:
    values = checks.real_array("noise_var", noise_var, 0).astype(dtype)
    if not dispatch.tracing(values) and not np.all((values > 0) & np.isfinite(values)):
        raise ValueError(f"noise_var must be positive and finite, not {noise_var!r}")
    return values


def resolved_origin(origin: Array, wavelet: Array) -> Array:
    peak = jnp.argmax(jnp.abs(wavelet)).astype(jnp.int32)
    return jnp.where(origin == LARGEST_TAP, peak, jnp.where(origin == ONSET, echoes.onset(wavelet), origin))


def checked_origin(origin: int | str | None, taps: int, default: int) -> int:
    if isinstance(origin, str):
        if origin != "onset":
            raise ValueError(f'origin must be the number of a tap or "onset", not {origin!r}')
        return ONSET
    return default if origin is None else checks.whole("origin", origin, 0, taps - 1)
