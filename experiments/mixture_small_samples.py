"""Champagnat and Idier, Figures 1 and 2: the mean and the MSE of the rate and the noise variance, N = 5..70."""

import jax
import pandas as pd
from matplotlib.figure import Figure

from experiments.common import main, panels
from jbg import mixture, study

TRUTH = mixture.Params(0.1, 100.0, 1.0)
LABELS = {"mgml": "MGML", "mgml_from_1": "MGML, at least one spike", "ml": "ML", "corrected": "corrected MGML"}


def estimates(key: jax.Array, n: int) -> dict:
    z = mixture.sample(key, TRUTH, n)
    found = {"mgml": mixture.mgml(z), "mgml_from_1": mixture.mgml(z, min_spikes=1), "ml": mixture.ml(z)}
    return {name: {"params": result.params, "status": result.status} for name, result in found.items()}


def experiment(seed: int, quick: bool) -> tuple[pd.DataFrame, Figure]:
    rows = []
    for n in [5] if quick else range(5, 71):
        found = study.run(estimates, jax.random.key(seed), 256 if quick else 20_000, settings={"n": n})
        # Inverting does not depend on N, so outside the replicate function it compiles only once.
        corrected = mixture.invert_limit(found["mgml"]["params"], samples=n)
        found["corrected"] = {"params": corrected.params, "status": corrected.status}
        for name, statistic in study.summary_of(found, TRUTH).statistics.items():
            estimator, _, parameter = name.split(".")
            rows.append({"n": n, "estimator": estimator, "parameter": parameter, **statistic._asdict()})
        if n % 8 == 0:
            jax.clear_caches()  # Programs for past sizes would pile up in memory.
    table = pd.DataFrame(rows).query("parameter != 'spike_var'").astype({"count": int})

    figure, axes = panels(2, 2, sharex=True)
    for column, parameter in zip(axes.T, ("rate", "noise_var"), strict=True):
        for ax, measure in zip(column, ("mean", "mse"), strict=True):
            for estimator, label in LABELS.items():
                part = table[(table.estimator == estimator) & (table.parameter == parameter)]
                ax.errorbar(part.n, part[measure], 2 * part[f"{measure}_error"], label=label, linewidth=1)
        column[0].axhline(getattr(TRUTH, parameter), color="0.5", linestyle=":", label="truth")
        column[0].set(
            ylabel=f"mean of {parameter}", title=f"Figure {1 + (parameter != 'rate')} (bars: 2 standard errors)"
        )
        column[1].set(ylabel=f"MSE of {parameter}", yscale="log", xlabel="N")
    axes[0, 0].legend()
    return table, figure


if __name__ == "__main__":
    main(experiment)
