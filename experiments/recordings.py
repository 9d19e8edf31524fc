"""Calcium, ECG and ultrasonic recordings, scored as their fields score them, beside each field's own tool."""

import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
import scipy.io
import scipy.signal
from matplotlib.figure import Figure

import jbg
from experiments.common import main, panels

_FACES = (517, 801)  # the samples near which the plate's two faces echo
_PLATE = slice(8, 103)  # the traces that are over it
_GATE = 12
_BEAT_REACH = 18  # samples, or 50 ms
_OASIS_THRESHOLDS = np.geomspace(0.03, 4, 15)  # in noise deviations


class Example(NamedTuple):
    """A stretch of one recording, for the figure."""

    title: str
    hertz: float
    span: tuple[int, int]
    trace: np.ndarray
    fitted: np.ndarray
    times: np.ndarray
    true_times: np.ndarray


Score = tuple[str, str, float]  # measure, method, value


def scorers(case_folder: Path) -> dict:
    sys.path.append(str(case_folder))  # real.py imports its neighbour
    return runpy.run_path(str(case_folder / "real.py"))


def solved(seed: int, traces: np.ndarray, **options: Any) -> tuple[jbg.Fit, list[pd.DataFrame]]:
    fit = jax.device_get(jbg.deconvolve(jax.random.key(seed), traces, **options))
    table = pd.DataFrame(jbg.events(fit))
    return fit, [table[table["trace"] == row] for row in range(len(traces))]


def times_of(tables: list[pd.DataFrame]) -> list[np.ndarray]:
    return [table["time"].to_numpy() for table in tables]


def oasis(real: dict, data: dict) -> dict[str, tuple[float, float]]:
    """For each indicator: the better of its two models' correlations, and their best F1 over thresholds."""
    from oasis.functions import GetSn, deconvolve

    traces = [trace[np.isfinite(trace)].astype(float) for trace in data["traces"]]
    scores = []
    for order in (1, 2):
        signals = [deconvolve(trace, g=(None,) * order, penalty=1)[1] for trace in traces]
        heights = [signal / GetSn(trace) for signal, trace in zip(signals, traces, strict=True)]
        for threshold in _OASIS_THRESHOLDS:
            times = [np.flatnonzero(height > threshold) for height in heights]
            scores.append(real["calcium_scores"](data, signals, times))
    return {name: tuple(np.max([each[name] for each in scores], 0)) for name in scores[0]}


def calcium(real: dict, folder: Path, seed: int) -> tuple[list[Score], Example]:
    data = dict(np.load(folder / "calcium_cells.npz"))
    fit, tables = solved(seed, data["traces"], wavelet_length=90, positive=True, origin="onset")
    times = times_of(tables)
    scores = []
    for method, by_indicator in [
        ("jbg", real["calcium_scores"](data, fit.signal, times)),
        ("OASIS", oasis(real, data)),
    ]:
        for measure, values in zip(("correlation", "F1"), np.transpose(list(by_indicator.values())), strict=True):
            scores.append((measure, method, values.mean()))
            scores += [(f"{measure}, {name}", method, value) for name, value in zip(by_indicator, values, strict=True)]
    cell = 8
    shown = data["traces"][cell], fit.fitted[cell], times[cell], real["true_times"](data, cell)
    return scores, Example("A neuron's calcium", data["hertz"][cell], (500, 1500), *shown)


def rows_a_beat(times: np.ndarray, beats: np.ndarray) -> np.ndarray:
    return np.sum(np.abs(times - beats[:, None]) <= _BEAT_REACH, 1)


def ecg(real: dict, folder: Path, seed: int) -> tuple[list[Score], Example]:
    from wfdb.processing import xqrs_detect

    data = dict(np.load(folder / "ecg_records.npz"))
    fit, tables = solved(seed, data["traces"], wavelet_length=40, min_distance=72)
    counts_a_millivolt = 200
    detected = [xqrs_detect(trace / counts_a_millivolt, 360, verbose=False) for trace in data["traces"]]
    scores = []
    for method, times in [("jbg", times_of(tables)), ("XQRS", detected)]:
        f1 = real["beat_f1"](data, times)
        scores.append(("F1", method, f1.mean()))
        scores += [(f"F1, {name}", method, value) for name, value in zip(data["group"], f1, strict=True)]

    free = times_of(solved(seed, data["traces"], wavelet_length=40)[1])
    rows = np.concatenate([rows_a_beat(times, real["true_times"](data, row)) for row, times in enumerate(free)])
    scores.append(("beats with one row, without min_distance", "jbg", np.mean(rows == 1)))
    scores.append(("rows a beat, without min_distance", "jbg", sum(map(len, free)) / len(rows)))
    record = 4
    shown = data["traces"][record], fit.fitted[record], times_of(tables)[record], real["true_times"](data, record)
    return scores, Example("An ECG with muscle noise", 360, (11000, 13500), *shown)


def gated_thickness(trace: np.ndarray) -> float:
    """The lag between the two faces' echoes, from the peak of their finely interpolated cross-correlation."""
    phases = 64
    front, back = (trace[face - _GATE : face + 2 * _GATE] for face in _FACES)
    products = scipy.signal.resample_poly(np.correlate(back, front, "full"), phases, 1)
    return _FACES[1] - _FACES[0] + np.argmax(products) / phases - (len(front) - 1)


def faces_of(tables: list[pd.DataFrame]) -> tuple[np.ndarray, np.ndarray]:
    """The number of rows at each face; and where both have any, the time between their largest."""
    faces = [[table[np.abs(table["time"] - face) < _GATE] for face in _FACES] for table in tables]
    found = [pair for pair in faces if all(map(len, pair))]
    picks = [[rows["time"][rows["amplitude"].abs().idxmax()] for rows in pair] for pair in found]
    return np.array([len(rows) for pair in faces for rows in pair]), np.diff(picks)


def acrylic(_: dict, folder: Path, seed: int, step: int = 1) -> tuple[list[Score], Example]:
    scan = scipy.io.loadmat(folder / "acrylic_scan.mat")
    traces = scan["ptx"].T.astype(float)[::step]
    plate = slice(-(-_PLATE.start // step), -(-_PLATE.stop // step))
    fit, tables = solved(seed, traces, wavelet_length=30, shared=True)
    rows, found = faces_of(tables[plate])
    scores: list[Score] = [("faces with one row", "jbg", np.mean(rows == 1))]
    gated = [gated_thickness(trace - trace.mean()) for trace in traces[plate]]
    for method, thickness in [("jbg", found), ("gated cross-correlation", gated)]:
        scores += [("thickness", method, np.median(thickness)), ("scatter", method, np.std(thickness))]
    row = 30 // step
    shown = traces[row], fit.fitted[row], times_of(tables)[row], np.zeros(0)
    return scores, Example("An acrylic plate's echoes", scan["fs"].item(), (470, 870), *shown)


def figure_of(examples: list[Example]) -> Figure:
    figure, axes = panels(1, len(examples), squeeze=False)
    for ax, example in zip(axes[0], examples, strict=True):
        unit, rate = ("µs", example.hertz * 1e-6) if example.hertz > 1e5 else ("s", example.hertz)
        samples = np.arange(*example.span)
        ax.plot(samples / rate, example.trace[samples], color="0.6", linewidth=0.7, label="trace")
        ax.plot(samples / rate, example.fitted[samples], color="C0", linewidth=1, label="fit")
        marks = {"transform": ax.get_xaxis_transform(), "linestyle": ""}
        ax.plot(example.times / rate, np.full(len(example.times), 0.96), "vC3", label="events found", **marks)
        ax.plot(example.true_times / rate, np.full(len(example.true_times), 0.04), "|k", label="true events", **marks)
        ax.margins(y=0.12)
        ax.set(title=example.title, xlabel=f"time ({unit})", xlim=np.divide(example.span, rate), yticks=[])
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure


def rows_of(job: str, scores: list[Score]) -> Iterator[dict]:
    for measure, method, value in scores:
        yield {"job": job, "measure": measure, "method": method, "value": value}


def experiment(seed: int, quick: bool, case_folder: Path, data: Path) -> tuple[pd.DataFrame, Figure]:
    real = scorers(case_folder)
    results = {job.__name__: job(real, data, seed) for job in (() if quick else (calcium, ecg))}
    results["acrylic"] = acrylic(real, data, seed, step=20 if quick else 1)
    table = pd.DataFrame([row for job, (scores, _) in results.items() for row in rows_of(job, scores)])
    return table, figure_of([example for _, example in results.values()])


if __name__ == "__main__":
    main(experiment, case_folder="the folder of cases.py and real.py", data="the folder of recordings")
