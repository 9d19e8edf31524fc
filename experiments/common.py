"""The options that every experiment takes, and how its numbers and its figure are kept."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import pandas as pd
from matplotlib.figure import Figure

import jbg

Experiment = Callable[..., tuple[pd.DataFrame, Figure | None]]


def main(experiment: Experiment, **paths: str) -> None:
    """Run experiment(seed, quick, **paths) on every core. `paths` are further arguments, with their help."""
    file = Path(experiment.__code__.co_filename)
    parser = argparse.ArgumentParser(
        f"python -m experiments.{file.stem}", description=experiment.__globals__["__doc__"]
    )
    for name, meaning in paths.items():
        parser.add_argument(name, type=Path, help=meaning)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="a small run, to see that it works")
    parser.add_argument("--out", type=Path, default=Path("out"), help="where the CSV and the figure go")
    options = parser.parse_args()
    jbg.use_all_cores()
    began = time.perf_counter()
    table, figure = experiment(options.seed, options.quick, **{name: getattr(options, name) for name in paths})
    options.out.mkdir(parents=True, exist_ok=True)
    table.to_csv(options.out / f"{file.stem}.csv", index=False, float_format="%.5g")
    if figure is not None:
        figure.savefig(options.out / f"{file.stem}.png", dpi=100)
    print(table.to_string(index=False, max_rows=40, float_format="{:.4g}".format))
    print(f"{time.perf_counter() - began:.0f} s; written to {options.out}")


def panels(rows: int, columns: int, **options: Any) -> tuple[Figure, Any]:
    figure = Figure((5 * columns, 3.4 * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, **options)


def table1_trace(key: jax.Array, wavelet: Any = None) -> tuple[jbg.Params, jbg.model.Simulation]:
    """The second paper's setting (section 4), with its random wavelet unless one is given."""
    wavelet_key, data_key = jax.random.split(key)
    wavelet = 2 * jax.random.normal(wavelet_key, (10,)) if wavelet is None else wavelet
    params = jbg.Params(wavelet, 0.03, 1.0, 1e-4, 0.01)
    return params, jbg.simulate(data_key, params, 200)
