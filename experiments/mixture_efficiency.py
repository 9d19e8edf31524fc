"""Corrected MGML's efficiency for the rate: the Cramér-Rao bound over its variance, as N grows."""

import jax
import numpy as np
import pandas as pd
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from experiments.common import main, panels
from jbg import mixture
from jbg.mixture import information, limits


def experiment(seed: int, quick: bool) -> tuple[pd.DataFrame, Figure]:
    rates = np.array([0.1, 0.3]) if quick else np.arange(1, 21) / 50
    decibels = np.array([0, 10]) if quick else np.arange(-3, 21)
    rate, snr_db = (values.ravel() for values in np.meshgrid(rates, decibels))
    with jax.enable_x64():
        params = mixture.Params(rate, 10 ** (snr_db / 10) / rate, np.ones_like(rate))
        variance = limits.on_params(information.corrected_covariance, params, mixture.mgml_limit(params).threshold)
        efficiency = np.asarray(mixture.cramer_rao_bound(params)[:, 0, 0] / variance[:, 0, 0])
    table = pd.DataFrame({"rate": rate, "snr_db": snr_db, "efficiency": efficiency})

    figure, ax = panels(1, 1)
    image = efficiency.reshape(len(decibels), -1)
    figure.colorbar(ax.pcolormesh(rates, decibels, image, norm=LogNorm(1e-3, 1)), label="efficiency", extend="min")
    ax.clabel(ax.contour(rates, decibels, image, [0.01, 0.1, 0.5, 0.9], colors="k", linewidths=0.7))
    ax.set(xlabel="rate", ylabel="rate · spike_var / noise_var (dB)")
    return table, figure


if __name__ == "__main__":
    main(experiment)
