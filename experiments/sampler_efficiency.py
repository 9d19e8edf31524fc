"""M1 against M2 in effective samples a second, on the paper's wavelets and on a Ricker of the same energy.

Independent chains on one trace scatter by (posterior variance) / (effective samples), which also counts
a chain that is stuck. The variance is that of the signal, summed over sites, and pooled over all chains.
"""

import time

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import jbg
from experiments.common import main, panels, table1_trace
from jbg.inference import gibbs


def experiment(seed: int, quick: bool) -> tuple[pd.DataFrame, Figure]:
    traces, chains, sweeps = (2, 4, 20) if quick else (32, 8, 2000)
    data_key, chain_key = jax.random.split(jax.random.key(seed))
    ricker = jbg.ricker(0.1) * np.sqrt(40 / np.sum(jbg.ricker(0.1) ** 2))
    rows = []
    for name, wavelet in list({"paper's": None, "Ricker": ricker}.items())[: 1 if quick else 2]:
        params, truth = jax.vmap(table1_trace, (0, None))(jax.random.split(data_key, traces), wavelet)
        for sampler in ("collapsed", "joint"):
            for _ in range(2):  # The first call compiles.
                began = time.perf_counter()
                found = gibbs.sample(
                    jax.random.split(chain_key, (chains, traces)), truth.trace, params, sweeps, sampler
                )
                seconds = (jax.block_until_ready(found), time.perf_counter() - began)[1] / (chains * traces)
            scatter = np.var(found.mean, 0, ddof=1).sum(-1)
            effective = (np.mean(found.variance, 0).sum(-1) + scatter) / scatter
            low, median, high = np.quantile(effective / seconds, [0.25, 0.5, 0.75])
            rows.append(
                {
                    "wavelet": name,
                    "sampler": sampler,
                    "sweeps_a_second": sweeps / seconds,
                    "effective_samples": np.median(effective),
                }
                | {"effective_a_second": median, "lower_quartile": low, "upper_quartile": high}
            )
    table = pd.DataFrame(rows)

    figure, ax = panels(1, 1)
    spread = [table.effective_a_second - table.lower_quartile, table.upper_quartile - table.effective_a_second]
    ax.errorbar(table.effective_a_second, table.wavelet + ", " + table.sampler, xerr=spread, fmt="o")
    ax.set(xscale="log", xlabel="effective samples a second\n(median and quartiles over traces)", ymargin=0.15)
    return table, figure


if __name__ == "__main__":
    main(experiment)
