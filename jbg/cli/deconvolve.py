"""`jbg deconvolve`: stream each file's traces through the library, a chunk at a time."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jbg
from jbg._staging import staged
from jbg.cli import runtime
from jbg.cli.jobs import Job, Settings
from jbg.cli.report import Report
from jbg.deconvolution import Fit, spread_traces
from jbg.progress import progress

_LIBRARY_OPTIONS = ("positive", "min_distance", "effort", "noise_var", "noise_order")


def run(jobs: list[Job], settings: Settings, chunk_size: int | None) -> None:
    runtime.start()
    for job in jobs:
        with staged(job.folder) as scratch, progress(job.path.name, len(job.rows)) as advance:
            report = Report(job, settings, scratch)
            for traces, fit in _fits(job, settings, chunk_size):
                report.add(traces, fit)
                advance(len(traces))
            lines = report.finish()
        print("\n".join(lines))


def _fits(job: Job, settings: Settings, chunk_size: int | None) -> Iterator[tuple[np.ndarray, Fit]]:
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
    if settings.shared and not own_wavelets and len(job.rows) > 1:
        keys, traces = load(spread_traces(len(job.rows), padded))
        wavelet = {"wavelet": jbg.learn_wavelet(keys, traces, shared=True, **wavelet, **options)}

    size = chunk_size or runtime.chunk_size(padded)
    for first in range(0, len(job.rows), size):
        places = np.arange(first, min(first + size, len(job.rows)))
        keys, traces = load(places)
        if job.wavelets is not None and own_wavelets:
            wavelet = {"wavelet": job.wavelets[places]}
        fit = jbg.deconvolve(keys, traces, origin=job.origin, **wavelet, **options)
        yield traces[:, :length], jax.device_get(fit).cropped(length)
