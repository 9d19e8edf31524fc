"""`deconvolve`: check the arguments, find the wavelet if it is not given, and average the posterior."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbg import _outcomes
from jbg._backend import batching, dispatch
from jbg._numerics import checks
from jbg.deconvolution import averaging, chain, cleaning, excerpt, options, results, search
from jbg.deconvolution.model import Rules
from jbg.deconvolution.options import LARGEST_TAP
from jbg.deconvolution.results import Fit
from jbg.deconvolution.search import Learned
from jbg.estimation.bayesian import Priors
from jbg.limits import MOST_TAPS
from jbg.status import Status

_SEARCH_STREAM = 0x5EA2C4  # folded into a trace's key, and far from any replicate's number
_NUMBERS_A_SITE = 128  # about what a chain holds, which sets how many traces go in a call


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
    """Find the events in each trace, with the wavelet given or estimated. NaN marks a missing sample.

    Args:
        key: One JAX key, or one for each trace.
        traces: Samples on the last axis.
        wavelet_length: An upper bound on the length of a wavelet that is to be estimated.
        wavelet: The wavelet, if it is known: amplitudes are then multiples of it. Or what `learn_wavelet` gave.
        shared: Estimate one wavelet for all the traces along the second last axis.
        positive: No event is negative.
        min_distance: The least number of samples between two events.
        origin: The tap that an event's time marks: by default 0 for a given wavelet, else the largest.
        effort: Multiplies the number of starts and of draws, and so the time.
    """
    key = checks.keys(key)
    traces, offset = options.checked_traces(traces)
    if (wavelet is None) == (wavelet_length is None):
        raise ValueError("give either wavelet_length, to estimate the wavelet, or wavelet")
    rules = options.checked_rules(positive, min_distance)
    effort = checks.positive("effort", effort)
    checks.choice("shared", shared, (False, True))
    estimated = wavelet is None or isinstance(wavelet, Learned)
    if wavelet is None:
        taps = options.checked_length(wavelet_length, traces)
        learned = _given(np.zeros(taps, traces.dtype))
    else:
        learned = _checked_wavelet(wavelet, traces.dtype)
        taps = learned.wavelet.shape[-1]
    origin = options.checked_origin(origin, taps, default=LARGEST_TAP if estimated else 0)
    keys = batching.replicate_keys(key, batching.batch_shape(key, traces=(traces, 1), wavelet=(learned.wavelet, 1)))

    def apply(kernel: batching.Kernel, learned: Learned) -> Fit:
        return batching.broadcast_call(
            kernel,
            keys,
            traces=(traces, 1),
            learned=(learned, search.LEARNED_RANKS),
            effort=(np.asarray(effort, traces.dtype), 0),
            origin=(np.asarray(origin, np.int32), 0),
            offset=(offset, 0),
        )

    fitting = partial(dispatch.heavy, _fit, (rules,), _NUMBERS_A_SITE * (traces.shape[-1] + taps))
    if wavelet is None:
        # The two halves compile side by side, the longer first.
        learn(keys, traces, taps, rules, effort, shared, only_compile=True)
        apply(fitting(only_compile=True), learned)
        learned = learn(keys, traces, taps, rules, effort, shared)
    return jax.device_put(apply(fitting(), learned), may_alias=True)


def learn_wavelet(
    key: Array,
    traces: Any,
    wavelet_length: int,
    *,
    shared: bool = False,
    positive: bool = False,
    min_distance: int | None = None,
    effort: float = 1.0,
) -> Learned:
    """Only estimate the wavelet, as `deconvolve` would with these arguments.

    Returns:
        A `wavelet` and a `status` for each trace; with `shared`, the traces' axis has length 1. Pass the result to
        `deconvolve` as its `wavelet`, to apply it to these traces or to others.
    """
    key = checks.keys(key)
    traces, _ = options.checked_traces(traces)
    taps = options.checked_length(wavelet_length, traces)
    rules = options.checked_rules(positive, min_distance)
    checks.choice("shared", shared, (False, True))
    keys = batching.replicate_keys(key, batching.batch_shape(key, traces=(traces, 1)))
    return jax.device_put(learn(keys, traces, taps, rules, checks.positive("effort", effort), shared))


def learn(
    keys: Array, traces: Any, taps: int, rules: Rules, effort: float, shared: bool, only_compile: bool = False
) -> Learned:
    """`learn_wavelet` on checked arguments, with a key for each trace."""
    if shared and keys.ndim and keys.shape[-1] > 1:
        spread = excerpt.spread_traces(keys.shape[-1], traces.shape[-1])
        keys = keys[..., :1]
        traces = traces.reshape(*traces.shape[:-2], 1, -1, traces.shape[-1])
        traces = traces[..., spread % traces.shape[-2], :]
    else:
        traces = traces[..., None, :]
    kernel = dispatch.heavy(
        _learn, (rules, taps), _NUMBERS_A_SITE * traces.shape[-2] * (traces.shape[-1] + taps), only_compile
    )
    return batching.broadcast_call(kernel, keys, traces=(traces, 2), effort=(np.asarray(effort, traces.dtype), 0))


def _given(wavelet: Any) -> Learned:
    """A wavelet about which nothing has been learned."""
    return Learned(wavelet, status=np.int32(Status.OK), rigid_odds=np.zeros((), wavelet.dtype), coloured=np.False_)


def _checked_wavelet(wavelet: Any, dtype: np.dtype) -> Learned:
    taps = checks.real_array("wavelet", wavelet.wavelet if isinstance(wavelet, Learned) else wavelet, 1).astype(dtype)
    checks.whole("the length of wavelet", taps.shape[-1], most=MOST_TAPS)
    return wavelet._replace(wavelet=taps) if isinstance(wavelet, Learned) else _given(taps)


def _learn(rules: Rules, taps: int, key: Array, traces: Array, effort: Array) -> Learned:
    cleaned = lax.map(partial(cleaning.clean, taps=taps), traces)
    # Dead traces count for nothing, unless there are no others.
    counts = (cleaned.status == 0) | jnp.all(cleaned.status != 0)
    rows = excerpt.excerpt(jax.tree.map(lambda values: values * counts[:, None], cleaned.observed), taps)
    problem = chain.problem_of(rows, taps, Priors())
    learned = search.find_wavelet(rules, taps, problem, jax.random.fold_in(key, _SEARCH_STREAM), effort)
    sign = 1 if rules.positive else jnp.sign(learned.wavelet[jnp.argmax(jnp.abs(learned.wavelet))])
    return learned._replace(wavelet=sign * learned.wavelet)


def _fit(rules: Rules, key: Array, trace: Array, learned: Learned, effort: Array, origin: Array, offset: Array) -> Fit:
    wavelet = learned.wavelet
    taps = len(learned.wavelet)
    cleaned = cleaning.clean(trace, taps)
    peak = jnp.max(jnp.abs(wavelet))
    norm = peak * jnp.linalg.norm(wavelet / peak)
    usable = jnp.isfinite(peak) & (peak > 0)
    problem = chain.problem_of(jax.tree.map(lambda values: values[None], cleaned.observed), taps, Priors())
    unit_wavelet = jnp.where(usable, wavelet / norm, taps**-0.5)
    mean, advice = averaging.average(rules, problem, key, learned._replace(wavelet=unit_wavelet), effort)
    status = _outcomes.first_status(
        (cleaned.status != 0, cleaned.status),
        (~usable, Status.BAD_PARAMETERS),
        (~jnp.all(jnp.isfinite(mean.signal_square)) | ~jnp.isfinite(mean.noise_var), Status.NOT_CONVERGED),
        (advice != 0, advice),
        (True, learned.status),
    )
    origin = options.resolved_origin(origin, wavelet)
    return results.assemble(trace, cleaned, mean, wavelet, norm, origin, offset, status)
