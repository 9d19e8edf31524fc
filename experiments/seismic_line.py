"""How much of a real post-stack line the fit explains: blind, and with a zero-phase wavelet from its spectrum."""

from pathlib import Path

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import jbg
from experiments.common import main, panels

_TAPS = 31


def zero_phase(traces: np.ndarray) -> np.ndarray:
    spectrum = np.sqrt(np.mean(np.abs(np.fft.rfft(traces, 4096)) ** 2, 0))
    return np.roll(np.fft.irfft(spectrum), _TAPS // 2)[:_TAPS] * np.hanning(_TAPS + 2)[1:-1]


def experiment(seed: int, quick: bool, data: Path) -> tuple[pd.DataFrame, Figure]:
    line = jbg.io.read(data / "penobscot_xl1155.sgy")
    traces = line.load(np.arange(0, len(line.names), 150 if quick else 1))
    wavelets = {"zero-phase": {"wavelet": zero_phase(traces), "origin": _TAPS // 2}}
    if not quick:
        wavelets["blind"] = {"wavelet_length": _TAPS, "shared": True}
    figure, axes = panels(1, len(wavelets), squeeze=False)
    rows = []
    for ax, (name, options) in zip(axes[0], wavelets.items(), strict=True):
        fit = jax.device_get(jbg.deconvolve(jax.random.key(seed), traces, **options))
        jbg.plot.section(fit.signal[:, :800], ax).set_title(name)
        left, whole = (np.sum((traces - values) ** 2) for values in (fit.fitted, fit.baseline))
        statuses = {jbg.Status(status).name: np.mean(fit.status == status) for status in np.unique(fit.status)}
        rows.append({"wavelet": name, "explained": 1 - left / whole, **statuses})
    return pd.DataFrame(rows), figure


if __name__ == "__main__":
    main(experiment, data="the folder of recordings")
