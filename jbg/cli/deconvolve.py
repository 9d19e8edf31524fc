"""`jbg deconvolve`: stream a file's traces through the library, a chunk at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jbg
from jbg.cli import runtime
from jbg.cli.jobs import Job, Settings
from jbg.cli.report import Report
from jbg.deconvolution import Fit, spread_traces
from jbg.progress import progress

_LIBRARY_OPTIONS = ("positive", "min_distance", "effort", "noise_var", "noise_order")


def write_results(job: Job, settings: Settings, chunk_size: int | None, folder: Path) -> list[str]:
    """Returns what to tell the user."""
    runtime.start(deconvolves=True)
    report = Report(job, settings, folder)
    with progress(job.path.name, len(job.rows)) as advance:
        for places in _gathers(job, settings):
            for traces, fit in _fits(job, settings, chunk_size, places):
                report.add(traces, fit)
                advance(len(traces))
    return report.finish()


def _gathers(job: Job, settings: Settings) -> list[np.ndarray]:
    """The places among the job's rows of each set of traces that may share a wavelet."""
    places = np.arange(len(job.rows))
    if not (settings.shared and job.recording.gather):
        return [places]
    return np.split(places, np.flatnonzero(np.diff(job.rows // job.recording.gather)) + 1)


def _fits(job: Job, settings: Settings, chunk_size: int | None, gather: np.ndarray) -> Iterator[tuple[np.ndarray, Fit]]:
    """A trace's key depends only on its number in the file, so chunks and choices change nothing."""
    length = len(job.window)
    padded = runtime.padded_length(length)
    options: dict[str, Any] = {name: getattr(settings, name) for name in _LIBRARY_OPTIONS}

    def load(places: np.ndarray) -> tuple[jax.Array, np.ndarray]:
        traces = np.full((len(places), padded), np.nan)
        traces[:, :length] = job.recording.load(job.rows[places])[:, job.window.start : job.window.stop]
        return runtime.trace_keys(settings.seed, job.rows[places]), traces

    own_wavelets = job.wavelets is not None and len(job.wavelets) > 1
    wavelet: dict[str, Any] = {"wavelet_length": job.taps} if job.wavelets is None else {"wavelet": job.wavelets}
    if settings.shared and not own_wavelets and len(gather) > 1:
        keys, traces = load(gather[spread_traces(len(gather), padded)])
        wavelet = {"wavelet": jbg.learn_wavelet(keys, traces, shared=True, **wavelet, **options)}

    size = chunk_size or runtime.chunk_size(padded)
    for places in np.split(gather, range(size, len(gather), size)):
        keys, traces = load(places)
        if job.wavelets is not None and own_wavelets:
            wavelet = {"wavelet": job.wavelets[places]}
        fit = jbg.deconvolve(keys, traces, origin=job.origin, **wavelet, **options)
        yield traces[:, :length], jax.device_get(fit).cropped(length)
