"""`deconvolve`: check the arguments, find the wavelet if it is not given, and average the posterior."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbg import _outcomes
from jbg._backend import batching, dispatch
from jbg._numerics import arrays, checks
from jbg.estimation import averaging, cleaning, excerpt, search
from jbg.estimation.search import Learned
from jbg.estimation.tally import Arrivals
from jbg.inference.window import Rules
from jbg.limits import MOST_SAMPLES, MOST_TAPS
from jbg.model import Params
from jbg.status import Status, failed

BY_SAMPLE = ("signal", "signal_std", "spike_probability", "fitted", "baseline", "arrivals")
LARGEST_TAP = -1  # as an origin
_SEARCH_STREAM = 0x5EA2C4  # folded into a trace's key, and far from any replicate's number


class Fit(NamedTuple):
    """The result of `deconvolve`. The fields in `BY_SAMPLE` are shaped like the traces.

    `signal` is the posterior mean, and `fitted` is `baseline` plus its echoes. The noise follows
    noise[k] = Σ noise_ar[i] · noise[k − 1 − i] + an innovation of variance `params.noise_var`.
    A trace whose status is a failure has zeros throughout.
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
    rules, effort = checked_rules(positive, min_distance), checks.positive("effort", effort)
    checks.choice("shared", shared, (False, True))
    default_origin = LARGEST_TAP if wavelet is None else 0
    tap = default_origin if origin is None else checks.whole("origin", origin, 0, taps - 1)
    shape = batching.batch_shape(key, traces=(traces, 1), wavelet=(wavelet, None if wavelet is None else 1))
    gather = bool(shared) and wavelet is None and bool(shape) and shape[-1] > 1

    def solve(keys: Array, traces: Any, wavelet: Any) -> Fit:
        traces, offset = within_precision(traces)
        if wavelet is None:
            prepare_to_apply(keys, traces, taps, rules)
            learned = learn_wavelet(keys, traces, taps, rules, effort, gather)
        else:
            learned = Learned(wavelet.astype(traces.dtype), np.zeros((), np.int32))
        return apply_wavelet(keys, traces, learned, rules, effort, tap, offset)

    keys = batching.replicate_keys(key, shape)
    fit = solve(keys, traces, wavelet)
    if not dispatch.tracing(fit.status):
        fit = _again_in_float64(fit, solve, keys, (traces, wavelet), gather)
    return jax.device_put(fit, may_alias=True)


def checked_traces(traces: Any) -> Any:
    traces = checks.real_array("traces", traces, 1)
    checks.whole("the length of traces", traces.shape[-1], most=MOST_SAMPLES)
    return traces


def checked_length(wavelet_length: Any, traces: Any) -> int:
    return checks.whole("wavelet_length", wavelet_length, most=min(MOST_TAPS, traces.shape[-1]))


def checked_rules(positive: bool, min_distance: int | None) -> Rules:
    checks.choice("positive", positive, (False, True))
    return Rules(bool(positive), None if min_distance is None else checks.whole("min_distance", min_distance, 0))


def within_precision(traces: Any) -> tuple[Any, Any]:
    """Traces as floats, less any offset that would swamp their detail once rounded; and that offset."""
    dtype = checks.float_type(traces)
    if isinstance(traces, Array) or traces.dtype == dtype:
        return traces.astype(dtype), np.zeros((), dtype)
    high, low = (extreme.reduce(traces, -1).astype(float) for extreme in (np.fmax, np.fmin))
    with np.errstate(invalid="ignore"):
        offset = np.where(np.abs(high + low) > 16 * (high - low), (high + low) / 2, 0)
    return (traces - offset[..., None]).astype(dtype), offset.astype(dtype)


def learn_wavelet(keys: Array, traces: Any, taps: int, rules: Rules, effort: float, gather: bool) -> Learned:
    """The first half of `deconvolve`: a wavelet for each trace, or for each gather. `keys` has one a trace."""
    if gather:
        spread = excerpt.spread_traces(keys.shape[-1], traces.shape[-1])
        keys, traces = keys[..., :1], traces.reshape(*traces.shape[:-2], 1, -1, traces.shape[-1])
        traces = traces[..., spread % traces.shape[-2], :]
    else:
        traces = traces[..., None, :]
    kernel = dispatch.heavy(_learn, (rules, taps), 128 * traces.shape[-2] * (traces.shape[-1] + taps))
    return batching.broadcast_call(kernel, keys, traces=(traces, 2), effort=(np.asarray(effort, traces.dtype), 0))


def apply_wavelet(
    keys: Array,
    traces: Any,
    learned: Learned,
    rules: Rules,
    effort: float,
    origin: int,
    offset: Any = 0.0,
    only_compile: bool = False,
) -> Fit:
    """The second half of `deconvolve`."""
    return batching.broadcast_call(
        dispatch.heavy(_apply, (rules,), 128 * (traces.shape[-1] + learned.wavelet.shape[-1]), only_compile),
        keys,
        traces=(traces, 1),
        learned=(learned, Learned(1, 0)),
        effort=(np.asarray(effort, traces.dtype), 0),
        origin=(np.asarray(origin, np.int32), 0),
        offset=(np.asarray(offset, traces.dtype), 0),
    )


def prepare_to_apply(keys: Array, traces: Any, taps: int, rules: Rules) -> None:
    """Have the second half compile in the background, while the first compiles and runs."""
    placeholder = Learned(np.zeros(taps, traces.dtype), np.zeros((), np.int32))
    apply_wavelet(keys, traces, placeholder, rules, 1.0, 0, only_compile=True)


def _again_in_float64(fit: Fit, solve: Callable[..., Fit], keys: Array, inputs: tuple, gather: bool) -> Fit:
    """Redo the traces that are too clean for float32; in a gather, all of them."""
    needed = np.asarray(fit.status) == Status.PRECISION_LIMITED
    needed = needed.any(-1) if gather else needed
    if not needed.any():
        return fit
    inputs = jax.tree.map(lambda a: np.broadcast_to(a, keys.shape + a.shape[-1:])[needed].astype(float), inputs)
    keys = jax.random.wrap_key_data(np.asarray(jax.random.key_data(keys))[needed], impl=jax.random.key_impl(keys))
    with jax.enable_x64():
        wide = jax.device_get(solve(keys, *inputs))
    fit = jax.tree.map(lambda leaf: np.require(leaf, requirements="W"), fit)
    for old, new in zip(jax.tree.leaves(fit), jax.tree.leaves(wide), strict=True):
        old[needed] = new
    return fit


def _learn(rules: Rules, taps: int, key: Array, traces: Array, effort: Array) -> Learned:
    cleaned = lax.map(partial(cleaning.clean, taps=taps), traces)
    # Dead traces count for nothing, unless there are no others.
    counts = (cleaned.status == 0) | jnp.all(cleaned.status != 0)
    data = excerpt.excerpt(jax.tree.map(lambda values: values * counts[:, None], cleaned.observed), taps)
    wavelet, status = search.find_wavelet(rules, taps, jax.random.fold_in(key, _SEARCH_STREAM), data, effort)
    return Learned(wavelet if rules.positive else wavelet * jnp.sign(wavelet[jnp.argmax(jnp.abs(wavelet))]), status)


def _apply(
    rules: Rules, key: Array, trace: Array, learned: Learned, effort: Array, origin: Array, offset: Array
) -> Fit:
    wavelet, taps = learned.wavelet, len(learned.wavelet)
    cleaned = cleaning.clean(trace, taps)
    peak = jnp.max(jnp.abs(wavelet))
    norm, usable = peak * jnp.linalg.norm(wavelet / peak), jnp.isfinite(peak) & (peak > 0)
    unit_wavelet = jnp.where(usable, wavelet / norm, taps**-0.5)
    mean, advice = averaging.average(
        rules, key, cleaned.observed, unit_wavelet, effort, learned.status == Status.NO_SPIKES
    )
    status = _outcomes.first_status(
        (cleaned.status != 0, cleaned.status),
        (~usable, Status.BAD_PARAMETERS),
        (~jnp.all(jnp.isfinite(mean.signal_square)) | ~jnp.isfinite(mean.noise_var), Status.NOT_CONVERGED),
        ((advice != 0) & (learned.status != Status.PRECISION_LIMITED), advice),
        (True, learned.status),
    )
    origin = jnp.where(origin == LARGEST_TAP, jnp.argmax(jnp.abs(wavelet)).astype(jnp.int32), origin)

    def by_sample(sites: Array) -> Array:
        return jnp.where(cleaned.muted, 0, lax.dynamic_slice_in_dim(sites, taps - 1 - origin, len(trace)))

    signal, arrivals, size = (by_sample(mean.signal), jax.tree.map(by_sample, mean.arrivals), cleaned.scale / norm)
    baseline = offset + jnp.where(cleaned.muted, trace, cleaned.offset + cleaned.scale * mean.baseline)
    fit = Fit(
        signal=size * signal,
        signal_std=size * jnp.sqrt(jnp.maximum(by_sample(mean.signal_square) - signal * signal, 0)),
        spike_probability=by_sample(mean.spikes),
        fitted=baseline + jnp.where(cleaned.muted, 0, cleaned.scale * arrays.convolve(mean.signal, unit_wavelet)),
        baseline=baseline,
        wavelet=wavelet,
        origin=origin,
        params=Params(
            wavelet, mean.rate, size**2 * mean.spike_var, jnp.zeros_like(size), cleaned.scale**2 * mean.noise_var
        ),
        noise_ar=0 - mean.whitener[1:],
        arrivals=arrivals._replace(
            amplitude=size * arrivals.amplitude, amplitude_square=size**2 * arrivals.amplitude_square
        ),
        status=status,
    )
    return arrays.select(failed(status), jax.tree.map(jnp.zeros_like, fit), fit)._replace(status=status)
