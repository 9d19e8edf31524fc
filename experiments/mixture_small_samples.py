"""Champagnat and Idier, Figures 1 and 2: the mean and the MSE of the rate and the noise variance, N = 5..70."""

import jax
import pandas as pd
from matplotlib.figure import Figure

from experiments.common import main, panels
from jbg import mixture, plot, study

TRUTH = mixture.Params(0.1, 100.0, 1.0)


def estimates(key: jax.Array, n: int) -> dict:
    z = mixture.sample(key, TRUTH, n)
    found = {
        "MGML": mixture.mgml(z),
        "MGML, at least one spike": mixture.mgml(z, min_spikes=1),
        "ML": mixture.ml(z),
        "corrected MGML": mixture.corrected_mgml(z),
    }
    return {name: {"params": result.params, "status": result.status} for name, result in found.items()}


def experiment(seed: int, quick: bool) -> tuple[pd.DataFrame, Figure]:
    grid = {"n": [5] if quick else range(5, 71)}
    summaries = study.sweep(estimates, jax.random.key(seed), 256 if quick else 20_000, grid, truth=TRUTH)
    table = study.table(summaries).query("quantity != 'params.spike_var' and measure in ('mean', 'mse')")

    figure, axes = panels(2, 2, sharex=True)
    for column, parameter in zip(axes.T, ("rate", "noise_var"), strict=True):
        for ax, measure in zip(column, ("mean", "mse"), strict=True):
            plot.measure(table, measure, "n", parameter, ax)
        column[0].axhline(getattr(TRUTH, parameter), color="0.5", linestyle=":", label="truth")
        column[0].set_title(f"Figure {1 + (parameter != 'rate')}")
    axes[0, 0].legend()
    return table, figure


if __name__ == "__main__":
    main(experiment)
