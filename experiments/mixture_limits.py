"""Champagnat and Idier, Figure 3: what each estimator of the rate converges to, at 10 dB."""

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from experiments.common import main, panels
from jbg import mixture


def experiment(seed: int, quick: bool) -> tuple[pd.DataFrame, Figure]:
    rate = np.linspace(0.01, 0.4, 4 if quick else 79)
    with jax.enable_x64():
        at = {noise_var: mixture.Params(rate, 10 * noise_var / rate, noise_var) for noise_var in (1.0, 0.1)}
        biased = mixture.mgml_limit(at[1.0]).params
        curves = {"MGML": biased.rate, "corrected MGML": mixture.invert_limit(biased).params.rate}
        curves |= {
            f"GL, noise_var {noise_var:g}": mixture.gl_limit(params).params.rate for noise_var, params in at.items()
        }
    table = pd.DataFrame({"rate": rate} | {name: np.asarray(values) for name, values in curves.items()})

    figure, ax = panels(1, 1)
    ax.plot(rate, rate, color="0.75", linewidth=5, label="truth, and ML")
    for name, style in zip(curves, ("--", "-", ":", "."), strict=True):
        ax.plot(rate, table[name], style, label=name, markersize=4)
    ax.set(xlabel="true rate", ylabel="limit of the estimate", title="Figure 3")
    ax.legend()
    return table, figure


if __name__ == "__main__":
    main(experiment)
