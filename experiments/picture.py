"""The README's picture: a simulated scan with overlapping echoes, drift, a glitch and a gap, deconvolved blind."""

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import jbg
from experiments.common import main

_TIMES = np.array([40.3, 95.7, 104.2, 170.5, 230.1, 265.8])
_AMPLITUDES = np.array([1.0, -0.8, 0.6, 0.35, 1.1, -0.5])
_SAMPLES = 300


def experiment(seed: int, quick: bool) -> tuple[pd.DataFrame, Figure]:
    samples = np.arange(_SAMPLES)
    phase = (np.pi * 0.1 * (samples[:, None] - _TIMES)) ** 2
    trace = (1 - 2 * phase) * np.exp(-phase) @ _AMPLITUDES
    trace += 0.3 * np.sin(samples / 70) + 0.04 * np.random.default_rng(seed).normal(size=_SAMPLES)
    trace[135] += 1.2
    trace[192:204] = np.nan
    wavelet = {"wavelet": jbg.ricker(0.1), "origin": 15} if quick else {"wavelet_length": 31}
    fit = jax.device_get(jbg.deconvolve(jax.random.key(seed), trace, **wavelet))
    figure = jbg.plot.overview(trace, fit)
    figure.set_size_inches(11, 3.8)
    return pd.DataFrame(jbg.events(fit)), figure


if __name__ == "__main__":
    main(experiment)
