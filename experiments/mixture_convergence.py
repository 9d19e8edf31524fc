"""Champagnat and Idier's theorem: MGML converges to equation (12), and corrected MGML to the truth."""

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from experiments.common import main, panels
from jbg import mixture, plot, study

TRUTH = mixture.Params(0.1, 100.0, 1.0)


def rates(key: jax.Array, n: int) -> dict:
    z = mixture.sample(key, TRUTH, n)
    found = {"MGML": mixture.mgml(z), "corrected MGML": mixture.corrected_mgml(z)}
    return {name: {"rate": result.params.rate, "status": result.status} for name, result in found.items()}


def experiment(seed: int, quick: bool) -> tuple[pd.DataFrame, Figure]:
    limits = {"MGML": float(mixture.mgml_limit(TRUTH).params.rate), "corrected MGML": TRUTH.rate}
    sizes = [100] if quick else [10**power for power in range(2, 7)]
    truth = {f"{name}.rate": limit for name, limit in limits.items()}
    summaries = study.sweep(rates, jax.random.key(seed), 32 if quick else 400, {"n": sizes}, truth=truth)
    table = study.table(summaries).query("measure in ('mean', 'bias', 'mse')")

    figure, (means, errors) = panels(1, 2)
    plot.measure(table, "mean", "n", ax=means)
    plot.measure(table, "mse", "n", ax=errors)
    for limit in limits.values():
        means.axhline(limit, color="0.5", linestyle=":")
    errors.loglog(sizes, 0.04 / np.array(sizes), ":", color="0.5", label="slope −1")
    means.set_ylabel("mean rate (dotted: its limit)")
    errors.set_ylabel("mean squared distance from the limit")
    errors.legend()
    return table, figure


if __name__ == "__main__":
    main(experiment)
