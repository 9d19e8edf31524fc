"""`jbg demo`: the setting of the paper's Table 1, solved blind."""

import time

import jax
import numpy as np
from rich.console import Console
from rich.table import Table

import jbg
from jbg import metrics
from jbg.cli import runtime

_TAPS, _SAMPLES = 10, 200
# Yildirim, Cemgil and Ertüzün, Table 1, SEM with M2: MSE_x, MSE_g, detection rate and false alarms.
_PAPER = {"paper, Student-t start": (0.0052, 0.2347, 0.78, 2.20), "paper, random start": (0.0272, 3.7820, 0.63, 24.2)}


def run(count: int, seed: int) -> None:
    runtime.start(deconvolves=True)
    console, began = Console(), time.perf_counter()
    wavelet_key, data_key, fit_key = jax.random.split(jax.random.key(seed), 3)
    wavelets = 2 * jax.random.normal(wavelet_key, (count, _TAPS))
    truth = jax.device_get(jbg.simulate(data_key, jbg.Params(wavelets, 0.03, 1.0, 1e-4, 0.01), _SAMPLES))
    with console.status("Compiling, then deconvolving"):
        fit = jax.device_get(jbg.deconvolve(fit_key, truth.trace, _TAPS, origin=0))
    known = truth.signal[:, _TAPS - 1 :], truth.spikes[:, _TAPS - 1 :], wavelets
    rows = {}
    for name, remove_shift in {"jbg.deconvolve": True, "the same, shift left in": False}.items():
        scores = metrics.scores(*known, fit.signal, fit.spike_probability > 0.5, fit.wavelet, remove_shift)
        errors = np.mean(scores.mse_signal), np.mean(scores.mse_wavelet)
        rows[name] = *errors, scores.detection_rate, np.mean(scores.false_alarms)

    table = Table(
        "",
        "MSE_x",
        "MSE_g",
        "detection",
        "false alarms",
        title=f"{count} traces of {_SAMPLES} samples, each with its own unknown wavelet",
    )
    for name, (mse_x, mse_g, detection, false_alarms) in {**rows, **_PAPER}.items():
        table.add_row(name, f"{mse_x:.5f}", f"{mse_g:.4g}", f"{detection:.2f}", f"{false_alarms:.2f}")
    console.print(table)
    console.print("Blind, a whole-sample shift cannot be known. The first row removes it; the paper does not.")
    console.print(
        f"Left in, a few shifted traces make the mean MSE_g. Its median is {np.median(scores.mse_wavelet):.2g}."
    )
    console.print(f"{time.perf_counter() - began:.0f} s, compilation included.")
