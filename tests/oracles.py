"""Textbook answers in NumPy, independent of jbg: dense Gaussian algebra and enumeration."""

import itertools

import numpy as np
from scipy.special import softmax


def design(wavelet, n):
    """H, such that H @ x is the valid convolution."""
    return np.array([np.convolve(unit, wavelet, "valid") for unit in np.eye(n + len(wavelet) - 1)]).T


def gaussian(trace, wavelet, variances, noise_var, weights=None):
    """The log likelihood, and the posterior mean and covariance of the sites."""
    weights = np.ones(len(trace)) if weights is None else weights
    seen = weights > 0
    h, y = design(wavelet, len(trace))[seen], trace[seen]
    covariance = (h * variances) @ h.T + np.diag(noise_var / weights[seen])
    gain = np.linalg.solve(covariance, h * variances).T
    quadratic = y @ np.linalg.solve(covariance, y)
    log_likelihood = -(quadratic + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2
    return log_likelihood, gain @ y, np.diag(variances) - gain @ (h * variances)


def enumerate_supports(trace, params, weights=None, allowed=lambda spikes: True):
    """Every support, its log joint density, and the exact spike probabilities, mean and variance."""
    sites = len(trace) + len(params.wavelet) - 1
    supports = np.array([q for q in itertools.product([False, True], repeat=sites) if allowed(np.array(q))])
    logs, means, squares = [], [], []
    for spikes in supports:
        variances = np.where(spikes, params.spike_var, params.background_var)
        log_likelihood, mean, covariance = gaussian(trace, params.wavelet, variances, params.noise_var, weights)
        logs.append(log_likelihood + np.log(np.where(spikes, params.rate, 1 - params.rate)).sum())
        means.append(mean)
        squares.append(np.diag(covariance) + mean**2)
    share = softmax(logs)
    mean = share @ np.array(means)
    return supports, np.array(logs), share @ supports, mean, share @ np.array(squares) - mean**2


def ricker(taps=31, cycles=0.1):
    phase = (np.pi * cycles * (np.arange(taps) - taps // 2)) ** 2
    wavelet = (1 - 2 * phase) * np.exp(-phase)
    return wavelet / np.linalg.norm(wavelet)


def spiky(rng, wavelet, n, rate, noise_std):
    """A trace and its signal."""
    sites = n + len(wavelet) - 1
    signal = (rng.random(sites) < rate) * rng.normal(size=sites)
    return np.convolve(signal, wavelet, "valid") + noise_std * rng.normal(size=n), signal


def assert_mean_is(draws, truth, deviations=4.5, slack=1e-9):
    """Independent estimates, one a row, average to the truth within their Monte Carlo error."""
    draws = np.asarray(draws, float)
    error = draws.std(0, ddof=1) / np.sqrt(len(draws))
    np.testing.assert_array_less(np.abs(draws.mean(0) - truth), deviations * error + slack)
