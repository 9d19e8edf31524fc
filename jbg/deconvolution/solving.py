"""`deconvolve`: check the arguments, find the wavelet if it is not given, and average the posterior."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbg import _outcomes
from jbg._backend import batching, dispatch
from jbg._backend.entry import public
from jbg._numerics import checks
from jbg.deconvolution import averaging, background, chain, cleaning, diagnosis, learning, options, pooling, results
from jbg.deconvolution.cleaning import DEFECT_RANKS, Attempt, Defects
from jbg.deconvolution.learning import LEARNED_RANKS, Learned
from jbg.deconvolution.model import KnownColour, Rules
from jbg.deconvolution.options import LARGEST_TAP
from jbg.deconvolution.results import Fit
from jbg.limits import MOST_TAPS
from jbg.status import Status

_MOST_DISAGREEMENT = 0.1  # the share of the signal's energy by which the chains' means may differ


@public
def deconvolve(
    key: Array,
    traces: Any,
    wavelet_length: int | None = None,
    *,
    wavelet: Any = None,
    shared: bool = False,
    positive: bool = False,
    min_distance: int | None = None,
    origin: int | str | None = None,
    effort: float = 1.0,
    noise_var: Any = None,
    noise_order: int | None = None,
) -> Fit:
    """Find the events in each trace, with the wavelet given or estimated. NaN marks a missing sample.

    Args:
        key: One JAX key, or one for each trace.
        traces: Samples on the last axis.
        wavelet_length: An upper bound on the length of a wavelet that is to be estimated, less any smooth decay.
        wavelet: The wavelet, if it is known: amplitudes are then multiples of it. Or what `learn_wavelet` gave.
        shared: The traces along the second last axis have one wavelet, and lend each other their rate and colour.
        positive: No event is negative.
        min_distance: The least number of samples between two events.
        origin: The tap that an event's time marks, or "onset" for where the wavelet starts to rise. By default it is
            0 for a given wavelet, and else the largest.
        effort: Multiplies the number of starts and of draws, and so the time.
        noise_var: The variance of the noise's innovations, if it is known: one, or one for each trace.
        noise_order: The order of the noise's autoregression, if it is known. 0 is white noise.
    """
    key = checks.keys(key)
    traces, wavelet, noise_var = checks.not_differentiated("deconvolve", traces, wavelet, noise_var)
    traces, offset = options.checked_traces(traces)
    settings = options.checked_settings(traces.dtype, shared, positive, min_distance, effort, noise_var, noise_order)
    learned = _checked_wavelet(wavelet_length, wavelet, traces)
    taps = learned.wavelet.shape[-1]
    blind = wavelet is None
    origin = options.checked_origin(origin, taps, default=LARGEST_TAP if blind or isinstance(wavelet, Learned) else 0)
    keys = _keys(key, traces, learned.wavelet, settings)

    one_wavelet = learned.wavelet.shape[-2:-1] in ((), (1,))
    pools = shared and one_wavelet and keys.ndim > 0 and keys.shape[-1] > 1 and not isinstance(wavelet, Learned)

    def fit(found: Learned) -> Fit:
        return batching.broadcast_call(
            dispatch.heavy(_fit, (settings.rules,)),
            keys,
            traces=(traces, 1),
            defects=(cleaning.survey(traces, taps), DEFECT_RANKS),
            learned=(found, LEARNED_RANKS),
            noise_var=(settings.noise_var, 0),
            noise_order=(settings.noise_order, 0),
            effort=(settings.effort, 0),
            origin=(np.asarray(origin, np.int32), 0),
            offset=(offset, 0),
        )

    dispatch.rehearse(partial(fit, learned))
    if blind or pools:
        learned = learning.learn(keys, traces, learned.wavelet, blind, settings)
    return jax.device_put(fit(learned), may_alias=True)


@public
def learn_wavelet(
    key: Array,
    traces: Any,
    wavelet_length: int | None = None,
    *,
    wavelet: Any = None,
    shared: bool = False,
    positive: bool = False,
    min_distance: int | None = None,
    effort: float = 1.0,
    noise_var: Any = None,
    noise_order: int | None = None,
) -> Learned:
    """Only estimate the wavelet, as `deconvolve` would with these arguments; or for a given one, what a gather lends.

    Returns:
        A `wavelet` and a `status` for each trace; with `shared`, the traces' axis has length 1. Pass the result to
        `deconvolve` as its `wavelet`, to apply it to these traces or to others.
    """
    key = checks.keys(key)
    traces, wavelet, noise_var = checks.not_differentiated("learn_wavelet", traces, wavelet, noise_var)
    traces, _ = options.checked_traces(traces)
    settings = options.checked_settings(traces.dtype, shared, positive, min_distance, effort, noise_var, noise_order)
    taps = _checked_wavelet(wavelet_length, wavelet, traces).wavelet
    learn = partial(learning.learn, _keys(key, traces, taps, settings), traces, taps, wavelet is None, settings)
    dispatch.rehearse(learn)
    return jax.device_put(learn())


def _keys(key: Array, traces: Any, wavelet: Any, settings: options.Settings) -> Array:
    shape = batching.batch_shape(key, traces=(traces, 1), wavelet=(wavelet, 1), noise_var=(settings.noise_var, 0))
    return batching.replicate_keys(key, shape)


def _checked_wavelet(wavelet_length: Any, wavelet: Any, traces: Any) -> Learned:
    """What is known of the wavelet. One that is to be estimated is all zeros."""
    if (wavelet is None) == (wavelet_length is None):
        raise ValueError("give either wavelet_length, to estimate the wavelet, or wavelet")
    if wavelet is None:
        return learning.given(np.zeros(options.checked_length(wavelet_length, traces), traces.dtype))
    learned = isinstance(wavelet, Learned)
    taps = checks.real_array("wavelet", wavelet.wavelet if learned else wavelet, 1).astype(traces.dtype)
    checks.whole("the length of wavelet", taps.shape[-1], most=MOST_TAPS)
    if traces.ndim > 1 and traces.shape[-1] < taps.shape[-1] <= traces.shape[-2]:
        raise ValueError(
            f"traces of shape {traces.shape} are shorter than the wavelet's {taps.shape[-1]} taps; "
            "samples go on the last axis, so transpose them"
        )
    blank = learning.given(taps)
    return jax.tree.map(lambda field, like: field.astype(like.dtype), wavelet, blank) if learned else blank


def _fit(
    rules: Rules,
    key: Array,
    trace: Array,
    defects: Defects,
    learned: Learned,
    noise_var: Array,
    noise_order: Array,
    effort: Array,
    origin: Array,
    offset: Array,
) -> Fit:
    taps = len(learned.wavelet)
    unit_wavelet, norm = learning.unit_energy(learned.wavelet)
    known = KnownColour(noise_order, learned.pooled.whitener)
    origin = options.resolved_origin(origin, learned.wavelet)

    def attempt(wary: Array) -> Attempt:
        cleaned = cleaning.clean(trace, defects, noise_var, wary)
        row = jax.tree.map(lambda values: values[None], cleaned.samples)
        problem = chain.problem_of(row, taps, pooling.priors(learned.pooled), known)
        averaged = averaging.average(rules, problem, key, learned._replace(wavelet=unit_wavelet), effort)
        mean = averaged.mean
        unfounded = learned.status == Status.NO_SPIKES
        split = background.split(rules, problem, mean, unit_wavelet, learned.decay, unfounded)
        energy = jnp.sum(averaged.visible * (mean.signal_square + split.signal**2))
        status = _outcomes.first_status(
            (cleaned.status != 0, cleaned.status),
            (jnp.isnan(norm), Status.BAD_PARAMETERS),
            (~jnp.all(jnp.isfinite(mean.signal_square)) | ~jnp.isfinite(mean.noise_var), Status.NOT_CONVERGED),
            (diagnosis.is_poor(problem, mean, split, unit_wavelet, learned.decay), Status.POOR_FIT),
            (averaged.spikeless, Status.NO_SPIKES),
            (averaged.disagreement > _MOST_DISAGREEMENT * energy, Status.DISAGREEMENT),
            (True, learned.status),
        )
        fit = results.assemble(trace, cleaned, mean, split, learned, norm, origin, offset, status)
        return Attempt(fit, averaged.evidence, row)

    return cleaning.either_way(attempt, margin=0.0)
