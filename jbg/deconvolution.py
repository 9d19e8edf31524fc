"""`deconvolve`: check the arguments, find the wavelet if it is not given, and average the posterior."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbg.core import arrays, batching, checks
from jbg.estimation import averaging, cleaning, excerpt, search
from jbg.estimation.search import Learned
from jbg.estimation.tally import Arrivals
from jbg.inference.window import Rules
from jbg.limits import MOST_SAMPLES, MOST_TAPS
from jbg.model import Params
from jbg.status import Status, failed


class Fit(NamedTuple):
    """The result of `deconvolve`. The fields in `BY_SAMPLE` are shaped like the traces.

    `fitted` is `baseline` plus the echoes. The noise follows noise[k] = Σ noise_ar[i] · noise[k − 1 − i] plus an
    innovation of variance `params.noise_var`. A trace whose status is a failure has zeros throughout.
    """

    signal: Array
    signal_std: Array
    spike_probability: Array
    fitted: Array
    baseline: Array
    wavelet: Array
    origin: Array
    params: Params
    noise_ar: Array
    arrivals: Arrivals
    status: Array


BY_SAMPLE = ("signal", "signal_std", "spike_probability", "fitted", "baseline", "arrivals")


def deconvolve(
    key: Array,
    traces: Any,
    wavelet_length: int | None = None,
    *,
    wavelet: Any = None,
    shared: bool = False,
    positive: bool = False,
    min_distance: int | None = None,
    origin: int | None = None,
    effort: float = 1.0,
) -> Fit:
    """Find the spikes in each trace, with the wavelet given or estimated. NaN marks a missing sample.

    Args:
        key: One JAX key, or one for each trace.
        traces: Samples on the last axis.
        wavelet_length: An upper bound on the length of a wavelet that is to be estimated.
        wavelet: The wavelet, if it is known. Amplitudes are then multiples of it.
        shared: Estimate one wavelet for all the traces along the second last axis.
        positive: No spike is negative.
        min_distance: The least number of samples between two events.
        origin: The tap that a spike's sample marks: by default 0 for a given wavelet, else the largest.
        effort: Multiplies the number of starts and of draws, and so the time.
    """
    key, traces = checks.keys(key), checked_traces(traces)
    if (wavelet is None) == (wavelet_length is None):
        raise ValueError("give either wavelet_length, to estimate the wavelet, or wavelet")
    if wavelet is None:
        taps = checked_length(wavelet_length, traces)
    else:
        wavelet = checks.real_array("wavelet", wavelet, 1)
        taps = checks.whole("the length of wavelet", wavelet.shape[-1], most=MOST_TAPS)
    rules = checked_rules(positive, min_distance)
    checks.choice("shared", shared, (False, True))
    origin = checks.whole("origin", origin, 0, taps - 1) if origin is not None else -1 if wavelet is None else 0
    effort = checks.positive("effort", effort)
    shape = batching.batch_shape(key, traces=(traces, 1), wavelet=(wavelet, None if wavelet is None else 1))
    keys = batching.replicate_keys(key, shape)
    gather = bool(shared) and wavelet is None and len(shape) > 0

    def solve(keys: Array, traces: Any, wavelet: Any) -> Fit:
        traces, offset = within_precision(traces)
        if wavelet is None:
            learned = learn_wavelet(keys, traces, taps, rules, effort, gather)
        else:
            learned = Learned(checks.floats("wavelet", wavelet, 1, traces), jnp.int32(0))
        return apply_wavelet(keys, traces, learned, rules, effort, origin, offset)

    fit = solve(keys, traces, wavelet)
    if isinstance(fit.status, jax.core.Tracer) or fit.signal.dtype == jnp.float64:
        return fit
    return _again_in_float64(fit, solve, keys, traces, wavelet, gather)


def checked_traces(traces: Any) -> Any:
    traces = checks.real_array("traces", traces, 1)
    checks.whole("the length of traces", traces.shape[-1], most=MOST_SAMPLES)
    return traces


def checked_length(wavelet_length: Any, traces: Any) -> int:
    return checks.whole("wavelet_length", wavelet_length, most=min(MOST_TAPS, traces.shape[-1]))


def checked_rules(positive: bool, min_distance: int | None) -> Rules:
    checks.choice("positive", positive, (False, True))
    return Rules(bool(positive), None if min_distance is None else checks.whole("min_distance", min_distance, 0))


def within_precision(traces: Any) -> tuple[Array, Any]:
    """Traces as floats, less any offset that would swamp their detail once they are rounded to float32."""
    if isinstance(traces, Array):
        return checks.floats("traces", traces), 0.0
    dtype = checks.floats("traces", traces.ravel()[:1]).dtype
    if traces.dtype == dtype:
        return jnp.asarray(traces), 0.0
    high, low = (extreme.reduce(traces, -1).astype(float) for extreme in (np.fmax, np.fmin))
    with np.errstate(invalid="ignore"):
        offset = np.where(np.abs(high + low) > 16 * (high - low), (high + low) / 2, 0)
    return jnp.asarray(traces - offset[..., None], dtype), offset.astype(dtype)


def _again_in_float64(fit: Fit, solve: Any, keys: Array, traces: Any, wavelet: Any, gather: bool) -> Fit:
    """Redo the traces that are too clean for float32, a few at a time so that one compilation serves."""
    needed = np.asarray(fit.status) == Status.PRECISION_LIMITED
    needed = needed.any(-1) if gather else needed
    if not needed.any():
        return fit
    shape, lead = keys.shape, needed.ndim
    keys = keys.reshape(-1, *shape[lead:])
    inputs = [None if a is None else np.broadcast_to(a, shape + a.shape[-1:]) for a in (traces, wavelet)]
    inputs = [None if a is None else a.reshape(-1, *a.shape[lead:]) for a in inputs]
    merged = jax.tree.map(lambda leaf: np.array(leaf).reshape(-1, *leaf.shape[lead:]), fit)
    width = min(needed.size, jax.local_device_count() if batching.on_cpu() else 1024)
    rows = np.flatnonzero(needed)
    for start in range(0, len(rows), width):
        chunk = np.resize(rows[start : start + width], width)
        with jax.enable_x64():
            wide = jax.device_get(solve(keys[chunk], *(None if a is None else a[chunk].astype(float) for a in inputs)))
        for old, new in zip(jax.tree.leaves(merged), jax.tree.leaves(wide), strict=True):
            old[chunk] = new
    return jax.tree.map(lambda new, old: jnp.asarray(new.reshape(old.shape)), merged, fit)


def _serial(kernel: batching.Kernel, samples: int, taps: int) -> batching.Kernel:
    return batching.rows(kernel, batching.chunk_width(128 * (samples + taps), 1))


@partial(jax.jit, static_argnames=("taps", "rules", "gather"))
def learn_wavelet(keys: Array, traces: Array, taps: int, rules: Rules, effort: float, gather: bool) -> Learned:
    """The first half of `deconvolve`: a wavelet for each trace, or for each gather."""
    traces = jnp.broadcast_to(traces, keys.shape + traces.shape[-1:])
    if gather:
        keys, traces = keys[..., :1], traces[..., None, excerpt.spread_traces(*traces.shape[-2:]), :]
    else:
        traces = traces[..., None, :]

    def learn(key: Array, traces: Array, effort: Array) -> Learned:
        cleaned = lax.map(partial(cleaning.clean, taps=taps), traces)
        # Dead traces count for nothing, unless there are no others.
        counts = (cleaned.status == 0) | jnp.all(cleaned.status != 0)
        data = excerpt.excerpt(jax.tree.map(lambda values: values * counts[:, None], cleaned.observed), taps)
        wavelet, status = search.find_wavelet(rules, taps, jax.random.fold_in(key, _SEARCH_STREAM), data, effort)
        return Learned(wavelet if rules.positive else wavelet * jnp.sign(wavelet[jnp.argmax(jnp.abs(wavelet))]), status)

    kernel = _serial(learn, math.prod(traces.shape[-2:]), taps)
    return batching.broadcast_call(kernel, keys, traces=(traces, 2), effort=(jnp.asarray(effort, traces.dtype), 0))


_SEARCH_STREAM = 0x5EA2C4  # far from any replicate number that the same key might be folded with


@partial(jax.jit, static_argnames="rules")
def apply_wavelet(
    keys: Array, traces: Array, learned: Learned, rules: Rules, effort: float, origin: int, offset: Any = 0.0
) -> Fit:
    """The second half of `deconvolve`. An origin of −1 stands for the largest tap."""
    return batching.broadcast_call(
        _serial(partial(_apply, rules), traces.shape[-1], learned.wavelet.shape[-1]),
        keys,
        traces=(traces, 1),
        learned=(learned, Learned(1, 0)),  # type: ignore[arg-type]
        effort=(jnp.asarray(effort, traces.dtype), 0),
        origin=(jnp.asarray(origin, jnp.int32), 0),
        offset=(jnp.asarray(offset, traces.dtype), 0),
    )


def _apply(rules: Rules, key: Array, trace: Array, learned: Learned, effort: Array, origin: Array, offset: Array) -> Fit:
    wavelet, taps = learned.wavelet, len(learned.wavelet)
    cleaned = cleaning.clean(trace, taps)
    usable = jnp.all(jnp.isfinite(wavelet)) & jnp.any(wavelet != 0)
    peak = jnp.max(jnp.abs(wavelet))
    norm = peak * jnp.linalg.norm(wavelet / peak)
    unit_wavelet = jnp.where(usable, wavelet / norm, taps**-0.5)
    mean, advice = averaging.average(rules, key, cleaned.observed, unit_wavelet, effort, learned.status == Status.NO_SPIKES)
    status = arrays.first_status(
        (cleaned.status != 0, cleaned.status), (~usable, Status.BAD_PARAMETERS), (learned.status == Status.PRECISION_LIMITED, learned.status), (advice != 0, advice), (True, learned.status)
    )
    origin = jnp.where(origin < 0, jnp.argmax(jnp.abs(wavelet)).astype(jnp.int32), origin)
    size = cleaned.scale / norm

    def by_sample(sites: Array) -> Array:
        return jnp.where(cleaned.muted, 0, lax.dynamic_slice_in_dim(sites, taps - 1 - origin, len(trace)))

    signal, arrivals = by_sample(mean.signal), jax.tree.map(by_sample, mean.arrivals)
    baseline = offset + cleaned.offset + cleaned.scale * mean.baseline
    fit = Fit(
        signal=size * signal,
        signal_std=size * jnp.sqrt(jnp.maximum(by_sample(mean.signal_square) - signal * signal, 0)),
        spike_probability=by_sample(mean.spikes),
        fitted=baseline + cleaned.scale * arrays.convolve(mean.signal, unit_wavelet),
        baseline=baseline,
        wavelet=wavelet,
        origin=origin,
        params=Params(wavelet, mean.rate, size**2 * mean.spike_var, jnp.zeros_like(size), cleaned.scale**2 * mean.noise_var),
        noise_ar=0 - mean.whitener[1:],
        arrivals=arrivals._replace(amplitude=size * arrivals.amplitude, amplitude_square=size**2 * arrivals.amplitude_square),
        status=status,
    )
    return arrays.select(failed(status), jax.tree.map(jnp.zeros_like, fit), fit)._replace(status=status)
