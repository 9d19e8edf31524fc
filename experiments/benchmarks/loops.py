"""The same algorithms as jbg's, written for NumPy and Numba as well as we can."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numba import njit

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
u = np.uint64
compiled = njit(nogil=True, fastmath=True, error_model="numpy")


def threaded(function: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
    with ThreadPoolExecutor(THREADS) as pool:
        parts = min(THREADS, len(arrays[0]))
        return np.concatenate(list(pool.map(function, *(np.array_split(array, parts) for array in arrays))))


def numpy_mgml(z: np.ndarray) -> np.ndarray:
    """A cache-sized block at a time. Returns the noise variance."""
    block = max(50_000 // z.shape[1], 1)
    return np.concatenate([_sorting_mgml(np, z[first : first + block])[2] for first in range(0, len(z), block)])


def cupy_mgml(z: Any) -> np.ndarray:
    import cupy

    return _sorting_mgml(cupy, cupy.from_dlpack(z))[2].get()


def _sorting_mgml(xp: Any, z: Any) -> tuple:
    """The rate, the two variances and the spikes."""
    n = z.shape[1]
    count = xp.arange(1, n, dtype=z.dtype)
    constant = -3 * (count * xp.log(count / n) + (n - count) * xp.log1p(-count / n))
    rows = xp.arange(len(z))
    squares = xp.square(z)
    ascending = xp.sort(squares, 1)
    below = xp.cumsum(ascending, 1)
    above = xp.cumsum(ascending[:, :0:-1], 1)
    profile = count * xp.log(above) + (n - count) * xp.log(below[:, -2::-1]) + constant
    best = xp.argmin(profile, 1)
    k = xp.where(profile[rows, best] < n * xp.log(below[:, -1]), best + 1, 0)
    noise_var = below[rows, n - 1 - k] / (n - k)
    spike_var = xp.where(k, above[rows, best] / (best + 1) - noise_var, 0)
    return k / n, spike_var, noise_var, squares > ascending[rows, n - 1 - k][:, None]


@compiled
def _mixture_likelihood(squares: np.ndarray, rate: float, wide: float, narrow: float) -> float:
    odds, slope = (1 - rate) / rate * math.sqrt(wide / narrow), (1 / wide - 1 / narrow) / 2
    total, product = 0.0, 1.0
    for index in range(len(squares)):
        product *= 1 + odds * math.exp(slope * squares[index])
        if index % 16 == 15:  # one logarithm for many samples
            total, product = total + math.log(product), 1.0
    return total + math.log(product) + len(squares) * (math.log(rate) - math.log(wide) / 2 - 0.5 / wide)


@compiled
def numba_ml(z: np.ndarray, tolerance: float) -> np.ndarray:
    """A 10 x 10 grid, then EM until the gradient vanishes. Returns the log likelihood."""
    found, n = np.empty(len(z)), z.shape[1]
    for row in range(len(z)):
        squares = z[row].astype(np.float64) ** 2
        power = squares.mean()
        squares /= power
        best, rate, wide, narrow = -1e300, 0.5, 1.0, 1.0
        for cell in range(100):
            r, v = (cell // 10 + 0.5) / 10, (cell % 10 + 0.5) / 10
            value = _mixture_likelihood(squares, r, v + (1 - v) / r, v)
            if value > best:
                best, rate, wide, narrow = value, r, v + (1 - v) / r, v
        for _ in range(10_000):
            odds, slope = (1 - rate) / rate * math.sqrt(wide / narrow), (1 / wide - 1 / narrow) / 2
            count = energy = 0.0
            for square in squares:
                chance = 1 / (1 + odds * math.exp(slope * square))
                count, energy = count + chance, energy + chance * square
            on_wide, on_narrow = (
                (energy / wide - count) / (2 * wide),
                ((n - energy) / narrow - n + count) / (2 * narrow),
            )
            if (count / rate - (n - count) / (1 - rate)) ** 2 + on_wide**2 + (on_wide + on_narrow) ** 2 < tolerance**2:
                break
            rate, wide, narrow = count / n, energy / count, (n - energy) / (n - count)
        found[row] = _mixture_likelihood(squares, rate, wide, narrow) - n / 2 * math.log(2 * math.pi * power)
    return found


@compiled
def numba_joint(
    rng: np.random.Generator, traces: np.ndarray, wavelets: np.ndarray, sweeps: int, shape: tuple, *prior: float
) -> np.ndarray:
    """M2, with the same three averages as jbg's. Returns the spike probabilities.

    `shape` is a tuple as long as the wavelet, which makes that length a constant, so that loops unroll.
    Indices are unsigned and nothing is sliced in the loops, which would cost more than the arithmetic.
    """
    (rate, spike_var, background_var, noise_var), n, taps = prior, traces.shape[1], len(shape)
    sites, real = n + taps - 1, traces.dtype.type
    totals = np.zeros((len(traces), sites, 3), traces.dtype)
    order = np.argsort(np.arange(sites) % taps, kind="mergesort")  # as jbg's: no site waits for the one before
    for row in range(len(traces)):
        g, residual, signal = (
            wavelets[row].copy(),
            np.zeros(sites + taps, traces.dtype),
            np.zeros(sites, traces.dtype),
        )
        residual[taps - 1 : sites] = traces[row]
        d = np.array([np.sum(g[max(taps - 1 - k, 0) : sites - k] ** 2) for k in range(sites)]) / noise_var
        t1, t0 = spike_var / (1 + spike_var * d), background_var / (1 + background_var * d)
        odds, std1, std0 = (
            (1 - rate) / rate * np.sqrt((1 + spike_var * d) / (1 + background_var * d)),
            np.sqrt(t1),
            np.sqrt(t0),
        )
        for sweep in range(sweeps):
            uniform, normal = rng.random(sites), rng.standard_normal(sites)
            for k in order:
                match = real(0)
                for i in range(taps):
                    match += g[u(i)] * residual[u(k + i)]
                b = match / noise_var + d[k] * signal[k]
                p = 1 / (1 + odds[k] * math.exp(real(max((t0[k] - t1[k]) * b * b / 2, -80))))
                t, std = (t1[k], std1[k]) if uniform[k] < p else (t0[k], std0[k])
                change = real(t * b + std * normal[k] - signal[k])
                signal[k] += change
                for i in range(taps):
                    residual[u(k + i)] -= change * g[u(i)]
                if k < taps - 1 or k >= n:
                    residual[: taps - 1] = residual[sites:] = 0
                if sweep >= sweeps // 4:
                    t = t0[k] + p * (t1[k] - t0[k])
                    totals[row, k, 0] += p
                    totals[row, k, 1] += t * b
                    totals[row, k, 2] += t + (p * t1[k] ** 2 + (1 - p) * t0[k] ** 2) * b * b
    return totals[..., 0] / (sweeps - sweeps // 4)


@compiled
def numba_collapsed(
    rng: np.random.Generator, traces: np.ndarray, wavelets: np.ndarray, sweeps: int, shape: tuple, *prior: float
) -> np.ndarray:
    """M1 on a banded matrix, which it builds once, with the rank-one update only on a flip."""
    (rate, spike_var, background_var, noise_var), n, taps = prior, traces.shape[1], len(shape)
    sites, real = n + taps - 1, traces.dtype.type
    totals = np.zeros((len(traces), sites, 3), traces.dtype)
    for row in range(len(traces)):
        gram, right = np.zeros((sites + taps, taps), traces.dtype), np.zeros(sites + taps, traces.dtype)
        g = wavelets[row, ::-1].copy()
        for k in range(n):
            for i in range(taps):
                right[k + i] += g[i] * traces[row, k] / noise_var
                for j in range(taps - i):
                    gram[k + i, j] += g[i] * g[i + j] / noise_var
        spikes, h = np.zeros(sites, np.bool_), np.zeros(taps, traces.dtype)
        # Row k holds site k's covariance with the sites from L − 1 before it to L − 1 after.
        covariance, mean = (np.zeros((sites + taps, 2 * taps), traces.dtype), np.zeros(sites + taps, traces.dtype))
        for sweep in range(sweeps):
            band, z, uniform = gram.copy(), right.copy(), rng.random(sites)
            for k in range(sites):
                v = spike_var if spikes[k] else background_var
                t = real(v / (1 + v * band[k, 0]))
                for i in range(1, taps):
                    link = t * band[u(k), u(i)]
                    z[u(k + i)] -= link * z[u(k)]
                    for j in range(taps - i):
                        band[u(k + i), u(j)] -= link * band[u(k), u(i + j)]
            for k in range(sites - 1, -1, -1):
                d, a, b = band[k, 0], real(0), z[k]
                for i in range(1, taps):
                    total = real(0)
                    for j in range(1, taps):
                        total += covariance[u(k + i), u(taps - i + j)] * band[u(k), u(j)]
                    h[u(i)], a, b = total, a + total * band[u(k), u(i)], b - band[u(k), u(i)] * mean[u(k + i)]
                v, other = (spike_var, background_var) if spikes[k] else (background_var, spike_var)
                t = v / (1 + v * d)
                change = other / (1 + other * d) - t
                slack = 1 - change * a
                against = (rate / (1 - rate) if spikes[k] else (1 - rate) / rate) * math.sqrt(
                    (1 + other * d) * slack / (1 + v * d)
                )
                flip = 1 / (1 + against * math.exp(min(-change * b * b / (2 * slack), 80.0)))
                p = 1 - flip if spikes[k] else flip
                if uniform[k] < flip:
                    spikes[k], t = not spikes[k], t + change
                    for i in range(1, taps):
                        mean[k + i] -= h[i] * change * b / slack
                        for j in range(1, taps):
                            covariance[k + i, taps - i + j] += h[i] * h[j] * change / slack
                    for i in range(1, taps):
                        h[i] /= slack
                    a, b = real(a / slack), real(b / slack)
                mean[k], covariance[k, taps] = t * b, t + t * t * a
                for i in range(1, taps):
                    covariance[u(k), u(taps + i)] = covariance[u(k + i), u(taps - i)] = -real(t) * h[u(i)]
                if sweep >= sweeps // 4:
                    totals[row, k, 0] += p
                    totals[row, k, 1] += mean[k]
                    totals[row, k, 2] += covariance[k, taps] + mean[k] ** 2
    return totals[..., 0] / (sweeps - sweeps // 4)
