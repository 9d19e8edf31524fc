"""Yildirim, Cemgil and Ertüzün, Figure 1: one trace, by SEM with M1, from the Student-t start and a random one."""

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from experiments.common import main, table1_trace
from jbg.estimation import hybrid, stochastic_em


def experiment(seed: int, quick: bool) -> tuple[pd.DataFrame, Figure]:
    data_key, fit_key = jax.random.split(jax.random.key(seed))
    params, truth = table1_trace(data_key)
    results = {"truth": (truth.signal, params.wavelet)}
    for start in ("student_t", "random"):
        found = hybrid.fit(fit_key, truth.trace, 10, stochastic_em.sem(5 if quick else 300), "collapsed", start)
        results[f"{start} start"] = found.signal, found.params.wavelet

    columns = {"sample": np.arange(-9, 200)}
    figure = Figure((10, 6), layout="constrained")
    axes = figure.subplots(3, 2, width_ratios=[3, 1], sharex="col")
    for (name, (signal, wavelet)), (left, right) in zip(results.items(), axes, strict=True):
        columns |= {
            f"{name} signal": np.asarray(signal),
            f"{name} wavelet": np.pad(wavelet, (9, 190), constant_values=np.nan),
        }
        left.vlines(columns["sample"], 0, signal)
        left.set_title(f"x, {name}")
        right.stem(wavelet, basefmt="C7")
        right.set_title(f"g, {name}")
    return pd.DataFrame(columns), figure


if __name__ == "__main__":
    main(experiment)
