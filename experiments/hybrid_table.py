"""Yildirim, Cemgil and Ertüzün, Table 1: all 12 rows, with and without removing the time shift."""

import itertools

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from experiments.common import main, panels, table1_trace
from jbg import metrics, study
from jbg.estimation import hybrid

ROWS = list(itertools.product(("mcem", "sem", "saem"), ("collapsed", "joint"), ("student_t", "random")))
MEASURES = ("mse_g", "mse_x", "detection", "false_alarms")
PAPER = [
    (0.2732, 0.0053, 0.76, 2.40),
    (3.4699, 0.0259, 0.69, 23.8),
    (0.2706, 0.0053, 0.78, 2.30),
    (22.376, 0.0261, 0.69, 23.5),
    (0.2250, 0.0052, 0.78, 2.40),
    (0.3722, 0.0273, 0.68, 24.0),
    (0.2347, 0.0052, 0.78, 2.20),
    (3.7820, 0.0272, 0.63, 24.2),
    (0.2314, 0.0052, 0.78, 2.4),
    (6.8040, 0.0267, 0.70, 27.4),
    (0.2368, 0.0053, 0.80, 2.25),
    (24.561, 0.0277, 0.60, 26.0),
]


def replicate(key: jax.Array, schedule: str, sampler: str, start: str) -> dict:
    data_key, fit_key = jax.random.split(key)
    params, truth = table1_trace(data_key)
    found = hybrid.fit(fit_key, truth.trace, 10, schedule, sampler, start)
    # The paper scores x at samples 0 to n − 1, not the sites before the trace.
    args = (truth.signal[9:], truth.spikes[9:], params.wavelet, found.signal[9:], found.spike_probability[9:] > 0.5)
    scores = {shift: metrics.scores(*args, found.params.wavelet, shift == "removed") for shift in ("left", "removed")}
    return {"scores": scores, "status": found.status}


def summarised(scores: metrics.Scores) -> dict[str, float]:
    detection = scores.hits.sum() / scores.spikes.sum()
    # A ratio of sums: each replicate's influence on it gives its standard error.
    influence = detection + (scores.hits - detection * scores.spikes) / scores.spikes.mean()
    row = {"mse_g_median": np.median(scores.mse_wavelet)}
    for name, values in zip(
        MEASURES, (scores.mse_wavelet, scores.mse_signal, influence, scores.false_alarms), strict=True
    ):
        row |= {
            name: np.mean(values, dtype=float),
            f"{name}_error": np.std(values, ddof=1, dtype=float) / len(values) ** 0.5,
        }
    return row


def experiment(seed: int, quick: bool) -> tuple[pd.DataFrame, Figure]:
    rows = []
    for method, paper in list(zip(ROWS, PAPER, strict=True))[2 if quick else 0 : 3 if quick else None]:
        settings = dict(zip(("schedule", "sampler", "start"), method, strict=True))
        found = study.run(replicate, jax.random.key(seed), 8 if quick else 1024, settings=settings)
        good = found["status"] == 0
        for shift, scores in found["scores"].items():
            row = (
                settings
                | {"shift": shift, "failed": np.sum(~good)}
                | summarised(metrics.Scores(*(a[good] for a in scores)))
            )
            rows.append(row | {f"paper_{name}": value for name, value in zip(MEASURES, paper, strict=True)})
    table = pd.DataFrame(rows)

    figure, axes = panels(2, 2, sharey=True)
    for ax, name in zip(axes.flat, MEASURES, strict=True):
        for shift, part in table.groupby("shift"):
            labels = part.schedule + ", " + part.sampler + ", " + part.start
            ax.errorbar(part[name], labels, xerr=2 * part[f"{name}_error"], fmt=".", label=f"shift {shift}")
        ax.plot(part[f"paper_{name}"], labels, "kx", label="paper")
        ax.set(xlabel=name, xscale="log" if name.startswith("mse") else "linear")
    axes[0, 0].invert_yaxis()
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return table, figure


if __name__ == "__main__":
    main(experiment)
