"""What the status means: how often a wrong trace is `OK` and a right one is flagged, on unkind data and on kind."""

import inspect
import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

import jbg
from experiments import family
from experiments.common import main
from jbg import Status

LEAST_F1 = 0.8  # of a right trace
_PLAIN = 0.2  # The papers' amplitudes are normal, so spikes under this share of their deviation cannot be found.


def row(group: str, case: str, f1: np.ndarray, fit: jbg.Fit, holds: Any = None, figure: str = "") -> dict[str, Any]:
    """`NO_SPIKES` is no flag on a trace that is right to have no events."""
    status = np.asarray(fit.status)
    right = f1 >= LEAST_F1
    counts = {
        "traces": len(f1),
        "right": right.sum(),
        "wrong_and_ok": np.sum(~right & (status == Status.OK)),
        "right_and_flagged": np.sum(right & (status > Status.NO_SPIKES)),
    }
    print(group, case, holds, figure, *counts.values(), np.bincount(status), flush=True)
    return {"group": group, "case": case, **counts, "holds": holds, "figure": figure}


def hard_rows(folder: Path, seed: int, names: list[str] | None) -> Iterator[dict]:
    hard = runpy.run_path(str(folder / "hard.py"))
    for group, members in hard["GROUPS"].items():
        for name in members if names is None else set(names) & set(members):
            trial = members[name](np.random.default_rng(seed))
            fit = jbg.deconvolve(jax.random.key(seed), trial.traces, **trial.options)
            table = jbg.events(fit)
            yield row(group, name, hard_f1(hard, name, trial, table), fit, *trial.judge(fit, table))


def hard_f1(hard: dict, name: str, trial: Any, table: dict) -> np.ndarray:
    """Each trace's F1, from the times and the tolerance that its case's judge holds."""
    found = np.bincount(table["trace"], minlength=len(trial.traces))
    truth = inspect.getclosurevars(trial.judge).nonlocals
    if name == "wrong_wavelet":  # Its judge knows only the count.
        return 2 * np.minimum(found, 15) / (found + 15)
    if "times" not in truth:  # Dense reflectivity has no list of events, and the rest have none.
        return np.ones(len(found)) if name == "dense_reflectivity" else 1.0 * (found == 0)
    lags = range(-truth.get("lag", 0), truth.get("lag", 0) + 1)
    matches = (hard["matched"](table, truth["times"], truth.get("tolerance", 2), lag)[0] for lag in lags)
    hits = np.max([np.bincount(table["trace"][rows], minlength=len(found)) for rows in matches], 0)
    return 2 * hits / (found + np.shape(truth["times"])[1])


def kind_rows(folder: Path, seed: int) -> Iterator[dict]:
    cases = runpy.run_path(str(folder / "cases.py"))
    known = cases["band_limited"](seed, 100)
    for name, case, options in [
        ("table1", cases["table1"](seed, 500), {"wavelet_length": 10}),
        ("band_limited", known, {"wavelet": known.wavelet}),
        ("ringing", cases["ringing"](seed, 30), {"wavelet_length": 21}),
        ("gather", cases["gather"](seed), {"wavelet_length": 31, "shared": True}),
        ("field", cases["field"](seed, 100), {"wavelet_length": 10}),
    ]:
        fit = jbg.deconvolve(jax.random.key(seed), case.traces, origin=0, **options)
        table = jbg.events(fit)
        f1 = [
            cases["event_f1"](table["sample"][table["trace"] == index], np.flatnonzero(plain), 1, 30)
            for index, plain in enumerate(np.abs(case.signal) > _PLAIN)
        ]
        yield row("cases", name, np.array(f1), fit)


def family_rows(seed: int, count: int, modes: tuple[str, ...]) -> Iterator[dict]:
    rng = np.random.default_rng(seed)
    for mode in modes:
        drawn = [family.draw(rng) for _ in range(count if mode == "given" else count // 3)]
        wavelets = np.array([one.wavelet for one in drawn])
        options = {
            "given": {"wavelet": wavelets},
            "blind": {"wavelet_length": family.TAPS},
            "another's wavelet": {"wavelet": np.roll(wavelets, 1, 0)},
        }[mode]
        fit = jbg.deconvolve(jax.random.key(seed), np.array([one.trace for one in drawn]), **options)
        f1 = family.f1_scores(drawn, fit)
        yield row("family", mode, f1, fit, figure=f"mean F1 {f1.mean():.3f}")


def experiment(seed: int, quick: bool, case_folder: Path) -> tuple[pd.DataFrame, None]:
    if quick:
        return pd.DataFrame(hard_rows(case_folder, seed, ["stretched"])), None
    rows = [*hard_rows(case_folder, seed, None), *kind_rows(case_folder, seed)]
    return pd.DataFrame([*rows, *family_rows(seed, 450, ("given", "blind", "another's wavelet"))]), None


if __name__ == "__main__":
    main(experiment, case_folder="the folder of cases.py and hard.py")
