"""Yildirim, Cemgil and Ertüzün, Table 1: all 12 rows, with and without removing the time shift."""

import itertools

import jax
import pandas as pd
from matplotlib.figure import Figure

from experiments.common import main, panels, table1_trace
from jbg import metrics, plot, study
from jbg.estimation import hybrid

GRID = {"schedule": ("mcem", "sem", "saem"), "sampler": ("collapsed", "joint"), "start": ("student_t", "random")}
# The paper's columns, each as a quantity and a measure. Its rows are in the grid's order.
COLUMNS = {
    "MSE_g": ("mse_wavelet", "mean"),
    "MSE_x": ("mse_signal", "mean"),
    "detection": ("hits", "detection"),
    "false alarms": ("false_alarms", "mean"),
}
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
    scores = {
        f"shift {word}": metrics.scores(*args, found.params.wavelet, word == "removed") for word in ("left", "removed")
    }
    return scores | {"status": found.status}


def experiment(seed: int, quick: bool) -> tuple[pd.DataFrame, Figure]:
    grid = {"schedule": ["mcem"], "sampler": ["joint"], "start": ["student_t"]} if quick else GRID
    summaries = study.sweep(replicate, jax.random.key(seed), 8 if quick else 1024, grid, keep=True)
    table = study.table(summaries, quantiles=[0.5], ratios={"detection": ("hits", "spikes")})
    table = table.query("measure != 'empirical_se'")
    methods = table.assign(method=table.schedule + ", " + table.sampler + ", " + table.start).drop(columns=list(GRID))

    figure, axes = panels(2, 2, sharex=True)
    names = [", ".join(row) for row in itertools.product(*GRID.values())]
    for ax, title, theirs in zip(axes.flat, COLUMNS, zip(*PAPER, strict=True), strict=True):
        quantity, measure = COLUMNS[title]
        plot.measure(methods, measure, "method", quantity, ax)
        ax.plot(names, theirs, "kx", label="paper")
        ax.set(xlabel="", ylabel=title)
        ax.tick_params("x", labelrotation=90, labelsize="small")
    axes[0, 0].legend()
    figure.set_figheight(9)
    return table, figure


if __name__ == "__main__":
    main(experiment)
