"""`jbg deconvolve`: stream each file's traces through the solver, a chunk at a time."""

from collections.abc import Iterator

import jax
import numpy as np

from jbg import deconvolution
from jbg._backend import batching
from jbg._backend.devices import cores, on_cpu
from jbg._staging import staged
from jbg.cli import runtime
from jbg.cli.jobs import Job, Settings
from jbg.cli.report import Report
from jbg.deconvolution import Fit
from jbg.estimation import excerpt
from jbg.estimation.search import Learned
from jbg.progress import progress

_SAMPLES_A_CPU_CHUNK = 1 << 15  # for each core
_SAMPLES_AN_ACCELERATOR_CHUNK = 1 << 23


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
    rules, length = deconvolution.checked_rules(settings.positive, settings.min_distance), len(job.window)
    padded, key = runtime.padded_length(length), jax.random.key(settings.seed)

    def load(places: np.ndarray) -> tuple[jax.Array, np.ndarray]:
        traces = np.full((len(places), padded), np.nan)
        traces[:, :length] = job.recording.load(job.rows[places])[:, job.window.start : job.window.stop]
        return batching.fold_in_each(key, job.rows[places]), traces

    def learn(keys: jax.Array, traces: np.ndarray, gather: bool) -> Learned:
        deconvolution.prepare_to_apply(keys, traces, job.taps, rules)
        return deconvolution.learn_wavelet(keys, traces, job.taps, rules, settings.effort, gather)

    common = None
    if settings.shared and job.wavelets is None and len(job.rows) > 1:
        common = learn(*load(excerpt.spread_traces(len(job.rows), padded)), gather=True)

    budget = _SAMPLES_A_CPU_CHUNK if on_cpu() else _SAMPLES_AN_ACCELERATOR_CHUNK
    size = chunk_size or len(cores()) * max(budget // padded, 1)
    for first in range(0, len(job.rows), size):
        places = np.arange(first, min(first + size, len(job.rows)))
        keys, traces = load(places)
        if job.wavelets is not None:
            learned = Learned(job.wavelets[places % len(job.wavelets)], np.zeros((), np.int32))
        else:
            learned = common or learn(keys, traces, gather=False)
        origin = deconvolution.LARGEST_TAP if job.origin is None else job.origin
        fit = jax.device_get(deconvolution.apply_wavelet(keys, traces, learned, rules, settings.effort, origin))
        by_sample = {name: getattr(fit, name) for name in deconvolution.BY_SAMPLE}
        yield traces[:, :length], fit._replace(**jax.tree.map(lambda leaf: leaf[:, :length], by_sample))
