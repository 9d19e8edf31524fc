"""`deconvolve` with default settings on the synthetic cases, beside the peers and a sampler given the truth."""

import runpy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import jbg
from experiments.benchmarks import sparse_peers
from experiments.common import main, panels
from jbg.inference import gibbs

# SPORCO's taps and penalty, which were tuned with the truth on other seeds.
SPORCO = {"table1": (20, 0.05), "ringing": (27, 0.03), "gather": (31, 0.08)}


def cases_of(module: dict[str, Any], seed: int, quick: bool) -> Iterator[tuple[str, Any, dict, tuple | None]]:
    """Each case with its options, and its true rate, background variance and noise variance."""
    for snr_db in (20,) if quick else (20, 10, 40, 60):
        case = module["band_limited"](seed, 4 if quick else 100, snr_db)
        yield (f"band_limited {snr_db} dB", case, {"wavelet": case.wavelet}, (0.05, 0, 0.05 * 10 ** (-snr_db / 10)))
    if quick:
        return
    at_15_db = (0.05, 0, 0.05 * 10**-1.5)
    for name, case, truth in [
        ("table1", module["table1"](seed, 500), (0.03, 1e-4, 0.01)),
        ("ringing", module["ringing"](seed, 30), at_15_db),
    ]:
        yield name, case, {"wavelet_length": case.wavelet.shape[1]}, truth
        yield f"{name} at twice the length", case, {"wavelet_length": 2 * case.wavelet.shape[1]}, None
    for index in range(seed, seed + 3):
        yield "gather", module["gather"](index), {"wavelet_length": 31, "shared": True}, at_15_db
    yield "field", module["field"](seed, 100), {"wavelet_length": 10}, None


def best_mcp(case: Any, wavelets: np.ndarray, score: Callable[..., dict]) -> tuple:
    """skglm's signal, detections and wavelet, at the penalty that the truth shows to be best for the case."""
    problems = zip(case.traces, np.broadcast_to(wavelets, (len(case.traces), wavelets.shape[-1])), strict=True)
    signals = np.stack(sparse_peers.in_parallel(sparse_peers.mcp_path, problems), 1)
    return min(((signal, signal != 0, wavelets) for signal in signals), key=lambda found: score(case, *found)["mse"])


def methods(
    name: str, case: Any, options: dict, truth: tuple | None, key: jax.Array, quick: bool, score: Callable[..., dict]
) -> Iterator[tuple]:
    """Each method's name, signal, detections and wavelet."""
    fit = jbg.deconvolve(key, case.traces, origin=0, **options)
    yield "jbg", fit.signal, fit.spike_probability > 0.5, fit.wavelet
    if truth is None or quick:
        return
    rate, background_var, noise_var = truth
    with jax.enable_x64():
        params, n = jbg.Params(case.wavelet, rate, 1.0, background_var, noise_var), case.traces.shape[1]
        told = jax.device_get(gibbs.sample(key, case.traces, params, 1000))
    yield "M1 given the truth", told.mean[:, -n:], told.spike_probability[:, -n:] > 0.5, case.wavelet
    if name in SPORCO:
        groups = [case.traces] if options.get("shared") else case.traces[:, None]
        signals, wavelets = zip(*sparse_peers.in_parallel(sparse_peers.sporco, groups, *SPORCO[name]), strict=True)
        signal = np.concatenate(signals)
        yield ("SPORCO, tuned", signal, np.abs(signal) > 0.1 * np.abs(signal).max(1, keepdims=True), np.array(wavelets))
        yield "SPORCO, then MCP, tuned", *best_mcp(case, np.array(wavelets), score)
    elif name.endswith(("20 dB", "10 dB")):
        signal = np.array(sparse_peers.in_parallel(sparse_peers.lasso_cv, case.traces, case.wavelet[0]))
        yield "LassoLarsCV", signal, signal != 0, case.wavelet
        yield "MCP, tuned", *best_mcp(case, case.wavelet, score)


def experiment(seed: int, quick: bool, cases: Path) -> tuple[pd.DataFrame, Figure]:
    module, key, rows = runpy.run_path(str(cases)), jax.random.key(seed), []
    for name, case, options, truth in cases_of(module, seed, quick):
        for method, *found in methods(name, case, options, truth, key, quick, module["score"]):
            rows.append({"case": name, "method": method} | module["score"](case, *found))
    table = pd.DataFrame(rows).groupby(["case", "method"], sort=False, as_index=False).mean()

    figure, ax = panels(1, 1)
    figure.set_size_inches(8, 4)
    for (method, part), marker in zip(table.groupby("method", sort=False), "ox^vsD", strict=False):
        ax.semilogx(part.relative_mse, part.case, marker, label=method)
    ax.set_xlabel("relative MSE of the signal")
    ax.invert_yaxis()
    ax.legend()
    return table, figure


if __name__ == "__main__":
    main(experiment, cases="the file that defines the cases and their score")
