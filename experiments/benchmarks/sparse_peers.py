"""Other ways to deconvolve. Each imports its package on use, so that the others run without it."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from scipy.linalg import convolution_matrix

_MCP_THRESHOLDS = np.geomspace(0.7, 0.01, 9)
_MCP_CONCAVITIES = (1e6, 300, 100, 30, 10, 3)  # The first is as good as the Lasso.


def in_parallel(solve: Callable, items: Iterable, *args: Any) -> list:
    from joblib import Parallel, delayed

    return Parallel(-1)(delayed(solve)(item, *args) for item in items)


def design(wavelet: np.ndarray, n: int) -> np.ndarray:
    return convolution_matrix(wavelet, n + len(wavelet) - 1, "valid")


def lasso_cv(trace: np.ndarray, wavelet: np.ndarray) -> np.ndarray:
    from sklearn.linear_model import LassoLarsCV
    from sklearn.model_selection import KFold

    # Shuffled folds: a contiguous one would hide whole echoes from the fit.
    solver = LassoLarsCV(fit_intercept=False, cv=KFold(5, shuffle=True, random_state=0))
    with warnings.catch_warnings(action="ignore"):
        return solver.fit(design(wavelet, len(trace)), trace).coef_[-len(trace) :]


def mcp_path(problem: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """A trace's signal under its wavelet for a grid of penalties. Each fit starts from a less concave one."""
    from skglm import MCPRegression

    trace, wavelet = problem
    n = len(trace)
    columns = np.asfortranarray(design(wavelet, n)) * np.sqrt(n) / np.linalg.norm(wavelet)
    signals = []
    with warnings.catch_warnings(action="ignore"):
        for threshold in _MCP_THRESHOLDS:
            solver = MCPRegression(alpha=threshold / np.sqrt(n), fit_intercept=False, warm_start=True, tol=1e-6)
            for concavity in _MCP_CONCAVITIES:
                signals.append(solver.set_params(gamma=concavity).fit(columns, trace).coef_[-n:].copy())
    return np.array(signals)


def susie(trace: np.ndarray, wavelet: np.ndarray) -> np.ndarray:
    import pysusie

    with warnings.catch_warnings(action="ignore"):
        fit = pysusie.susie(
            design(wavelet, len(trace)), trace, L=len(trace) // 12, standardize=False, intercept=False, coverage=None
        )
    return pysusie.susie_get_posterior_mean(fit)[-len(trace) :]


def fista(traces: np.ndarray, wavelet: np.ndarray) -> np.ndarray:
    """A whole batch at once, in its own precision."""
    import pylops

    count, n = traces.shape
    step = float(1 / np.max(np.abs(np.fft.rfft(wavelet, 1024))) ** 2)
    operator = pylops.MatrixMult(design(wavelet, n).astype(traces.dtype), otherdims=(count,), dtype=traces.dtype)
    found = pylops.optimization.sparsity.fista(operator, traces.T.ravel(), niter=300, eps=0.05, alpha=step)[0]
    return found.reshape(-1, count).T[:, -n:]


def sporco(traces: np.ndarray, taps: int, penalty: float, starts: int = 3) -> tuple[np.ndarray, np.ndarray]:
    """One wavelet for all the rows: the best of some runs of 120 iterations, from the most energetic windows."""
    from sporco.dictlrn.cbpdndlmd import ConvBPDNMaskDictLearn as Learner

    windows = np.lib.stride_tricks.sliding_window_view(traces, taps, 1).reshape(-1, taps)
    energy = np.sum(windows**2, 1)
    data = np.pad(traces, [(0, 0), (0, taps)]).T / np.sqrt(energy.max())
    mask = (np.arange(len(data)) < traces.shape[1])[:, None] * np.ones_like(data)
    runs = []
    for _ in range(starts):
        place = np.argmax(energy)
        energy[max(place - taps, 0) : place + taps] = -1
        options = Learner.Options({"MaxMainIter": 120}, dmethod="cns")
        learner = Learner(windows[place][:, None], data, penalty, mask, options, dmethod="cns", dimN=1)
        wavelet = learner.solve().ravel()
        runs.append((learner.getitstat().ObjFun[-1], learner.getcoef().reshape(len(data), -1).T[:, :-taps], wavelet))
    return min(runs, key=lambda run: run[0])[1:]
