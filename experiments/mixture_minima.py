"""Where L″_∞ has two local minima, against the paper's conjecture. Nothing is drawn at random."""

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from experiments.common import main, panels
from jbg import mixture


def experiment(seed: int, quick: bool) -> tuple[pd.DataFrame, Figure]:
    rates, ratios = np.linspace(0.01, 0.99, 5 if quick else 99), np.logspace(-1, 6, 8 if quick else 281)
    params = mixture.Params(rates[:, None], ratios, 1.0)
    with jax.enable_x64():
        two = np.asarray(mixture.limit_minima(params)) == 2
        found = np.asarray(mixture.mgml_limit(params).params.rate) / rates[:, None]
    least, most = (extreme(np.where(two, ratios, np.nan), axis=1) for extreme in (np.fmin.reduce, np.fmax.reduce))
    table = pd.DataFrame({"rate": rates, "two_minima_from_ratio": least, "two_minima_to_ratio": most})

    figure, ax = panels(1, 1)
    image = ax.pcolormesh(rates, ratios, found.T, cmap="Blues", vmin=0, vmax=1.05, shading="gouraud")
    ax.contourf(rates, ratios, two.T, [0.5, 1.5], colors="none", hatches=["//"])
    ax.contour(rates, ratios, two.T, [0.5], colors="C3", linewidths=1)
    figure.colorbar(image, label="MGML's limit of the rate / true rate")
    ax.set(yscale="log", xlabel="true rate", ylabel="spike_var / noise_var", title="Hatched: two local minima")
    return table, figure


if __name__ == "__main__":
    main(experiment)
