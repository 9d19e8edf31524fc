"""A fit, scored against the simulation that it came from."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbg import metrics
from jbg._backend import batching
from jbg._backend.entry import public
from jbg._numerics import arrays, checks
from jbg.deconvolution.results import Fit
from jbg.deconvolution.table import events
from jbg.model import Simulation


class FitScores(NamedTuple):
    """For each trace, over the sites that the fit covers.

    Attributes:
        mse_signal, mse_wavelet, hits, false_alarms, spikes: As in `jbg.metrics.scores`.
        events: The rows of `jbg.events`.
        matched: How many of them lie within the tolerance of a true spike, one to one.
        f1: 2 · matched / (events + spikes), or 1 if there are neither.
        squared_time_error: Summed over the matched events, in samples squared.
        status: The fit's, so that a study leaves out a failure.
    """

    mse_signal: Array
    mse_wavelet: Array
    hits: Array
    false_alarms: Array
    spikes: Array
    events: Array
    matched: Array
    f1: Array
    squared_time_error: Array
    status: Array


@public
def score(
    fit: Fit, simulation: Simulation, wavelet: Any, tolerance: float = 1.0, remove_shift: bool = True
) -> FitScores:
    """Score a fit of `simulation.trace`, whatever its origin and its wavelet's length. It works inside a study.

    Args:
        fit: What `deconvolve` gave.
        simulation: What `simulate` gave for Model 1.
        wavelet: The true wavelet, or the `Params` that hold it.
        tolerance: The samples by which an event may miss its spike.
        remove_shift: Take out the whole number of samples that fits best, which no blind method can know.
    """
    if not isinstance(fit, Fit) or not isinstance(simulation, Simulation) or simulation.spikes is None:
        raise ValueError("score takes a Fit, and then a Simulation of Model 1")
    wavelet = checks.floats("wavelet", getattr(wavelet, "wavelet", wavelet), 1, checks.floats("fit.signal", fit.signal))
    checks.length("simulation.signal", simulation.signal, fit.signal.shape[-1] + wavelet.shape[-1] - 1, "site")
    return _score(fit, simulation, wavelet, checks.positive("tolerance", tolerance), remove_shift)


@partial(jax.jit, static_argnums=(3, 4))
def _score(fit: Fit, simulation: Simulation, wavelet: Array, tolerance: float, remove_shift: bool) -> FitScores:
    signal, spikes, wide_wavelet, wide_estimate = batching.broadcast_call(
        batching.rows(
            partial(_aligned, remove_shift), batching.chunk_width(fit.signal.shape[-1] * wavelet.shape[-1], 64)
        ),
        signal=(simulation.signal.astype(wavelet.dtype), 1),
        spikes=(simulation.spikes, 1),
        wavelet=(wavelet, 1),
        estimate=((fit.signal, fit.wavelet, fit.origin), (1, 1, 0)),
    )
    paper = metrics.scores(signal, spikes, wide_wavelet, fit.signal, fit.spike_probability > 0.5, wide_estimate)
    paper = paper._replace(mse_wavelet=paper.mse_wavelet * wide_wavelet.shape[-1] / wavelet.shape[-1])
    like = jax.ShapeDtypeStruct((*spikes.shape[:-1], 3), jnp.float32)
    counts = jax.pure_callback(partial(_matches, tolerance), like, fit, spikes, vmap_method="broadcast_all")
    found, matched = (counts[..., column].astype(paper.spikes.dtype) for column in (0, 1))
    f1 = jnp.where(found + paper.spikes > 0, arrays.divide(2 * matched, found + paper.spikes), 1)
    return FitScores(*paper, found, matched, f1.astype(wavelet.dtype), counts[..., 2].astype(wavelet.dtype), fit.status)


def _aligned(
    remove_shift: bool, signal: Array, spikes: Array, wavelet: Array, estimate: tuple[Array, Array, Array]
) -> tuple[Array, Array, Array, Array]:
    """The truth on the fit's samples, and both wavelets on one axis that holds every tap."""
    found, taps, origin = estimate
    margin = len(wavelet) + len(taps)
    signal, spikes = (arrays.pad(values, margin, margin) for values in (signal, spikes))
    # The estimated wavelet starts `lag` samples before the true one.
    unshifted = margin + len(wavelet) - 1 - origin
    lag = jnp.zeros_like(origin)
    if remove_shift:
        near = arrays.cut(signal, unshifted - (len(wavelet) - 1), len(found) + margin - 2)
        likeness = jnp.abs(arrays.lagged_products(near, found))
        lag = jnp.where(jnp.max(likeness) > 0, jnp.argmax(likeness).astype(lag.dtype) - (len(wavelet) - 1), 0)
    signal, spikes = (arrays.cut(values, unshifted + lag, len(found)) for values in (signal, spikes))
    wide_taps = arrays.shift(arrays.pad(taps, margin, margin + len(wavelet)), -lag)
    return signal, spikes, arrays.pad(wavelet, margin, margin + len(taps)), wide_taps


def _matches(tolerance: float, fit: Fit, spikes: Any) -> np.ndarray:
    """For each trace: its events, those that match a spike, and their squared errors in time."""
    table = events(jax.tree.map(np.asarray, fit))
    rows = np.asarray(spikes).reshape(-1, spikes.shape[-1])
    counts = np.zeros((len(rows), 3), np.float32)
    for row, times in enumerate(np.split(table["time"], np.searchsorted(table["trace"], range(1, len(rows))))):
        waiting = list(np.flatnonzero(rows[row])[::-1])
        counts[row, 0] = len(times)
        for time in times:  # Taking the earliest spike in reach matches the most.
            while waiting and waiting[-1] < time - tolerance:
                waiting.pop()
            if waiting and waiting[-1] <= time + tolerance:
                counts[row, 1:] += 1, (waiting.pop() - time) ** 2
    return counts.reshape(*spikes.shape[:-1], 3)
