"""Whole event tables against known events: real recordings, echoes between samples, and noise; and calibration."""

import json
import runpy
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import jbg
from experiments.common import main, panels

_CALIBRATION_SEEDS = 5
# Each recording's tolerance in samples, and its options.
RECORDINGS = [
    ("steel_10mm.csv", 6, {"wavelet_length": 60, "min_distance": 60}),
    ("steel_10mm.csv", 6, {"wavelet_length": 60}),
    ("ecg.csv", 18, {"wavelet_length": 40, "min_distance": 72}),
    ("ecg.csv", 18, {"wavelet_length": 40}),
    ("calcium.csv", 6, {"wavelet_length": 90, "positive": True}),
]


def calibration(module: dict, seed: int, quick: bool) -> pd.DataFrame:
    """The mean probability, and the frequency of true spikes, in five bins."""
    case = module["band_limited"](seed, 20 if quick else 1000, 10)
    scored = slice(0, -case.ignored_tail)
    fit = jbg.deconvolve(jax.random.key(seed), case.traces, wavelet=case.wavelet)
    probability = np.asarray(fit.spike_probability)[:, scored].ravel()
    sites = pd.DataFrame({"probability": probability, "frequency": case.spikes[:, scored].ravel()})
    return sites.groupby(np.minimum(5 * probability, 4).astype(int)).mean().assign(input=f"calibration, seed {seed}")


def experiment(seed: int, quick: bool, cases: Path, data: Path) -> tuple[pd.DataFrame, Figure]:
    module, key, rows = runpy.run_path(str(cases)), jax.random.key(seed), []

    def add(name: str, options: dict, table: dict, truths: list, tolerance: int, max_lag: int) -> None:
        found = [table["sample"][table["trace"] == trace] for trace in range(len(truths))]
        if name == "calcium.csv":  # Its truth merges spikes within 6 frames of the one before.
            found = [samples[np.diff(samples, prepend=-7) > 6] for samples in found]
        scores = [module["event_f1"](a, np.array(b), tolerance, max_lag) for a, b in zip(found, truths, strict=True)]
        settings = " ".join(f"{option}={value}" for option, value in options.items())
        rows.append(
            {
                "input": name,
                "options": settings,
                "true": sum(map(len, truths)),
                "found": sum(map(len, found)),
                "f1": np.mean(scores),
            }
        )

    truths = json.loads((data / "events.json").read_text())
    for name, tolerance, options in [] if quick else RECORDINGS:
        recording = jbg.io.read(data / name)
        fit = jbg.deconvolve(key, recording.load(np.arange(len(recording.names))), **options)
        add(name, options, jbg.events(fit), [truths[name][column] for column in recording.names], tolerance, 30)
    if not quick:
        traces, times = module["off_grid"](seed, 50)
        add("off_grid", {"wavelet_length": 31}, jbg.events(jbg.deconvolve(key, traces, 31)), times, 3, 5)
        noise = np.random.default_rng(seed).normal(size=(200, 500))
        add(
            "white noise, 200 traces",
            {"wavelet_length": 10},
            jbg.events(jbg.deconvolve(key, noise, 10)),
            [[]] * 200,
            0,
            0,
        )

    bins = pd.concat([calibration(module, seed + index, quick) for index in range(1 if quick else _CALIBRATION_SEEDS)])

    figure, ax = panels(1, 1)
    ax.plot([0, 1], [0, 1], color="0.7")
    ax.plot(bins.probability, bins.frequency, "o")
    ax.set(xlabel="mean spike_probability in a bin", ylabel="frequency of true spikes")
    return pd.concat([pd.DataFrame(rows), bins]), figure


if __name__ == "__main__":
    main(experiment, cases="the file that defines the cases and their scores", data="the folder of recordings")
