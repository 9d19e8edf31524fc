"""The mixture's estimators written plainly in NumPy, and reference values computed apart from jbg."""

import itertools

import numpy as np
from scipy.special import xlogy

# rate, spike_var, noise_var, then the limit's threshold, rate, spike_var and noise_var.
MGML_LIMITS = np.array(
    [
        [0.01, 1000, 1, 16.48025284, 0.009027694083, 1107.285721, 1.003763244],
        [0.05, 200, 1, 12.13146572, 0.04076773521, 244.7015073, 1.024073744],
        [0.1, 100, 1, 10.43148264, 0.07590757625, 131.0456410, 1.052643016],
        [0.2, 50, 1, 8.909170457, 0.1374653749, 71.89331238, 1.117158861],
        [0.3, 100 / 3, 1, 8.141308866, 0.1909157574, 51.37289054, 1.192105695],
        [0.4, 25, 1, 7.680847806, 0.2380565074, 40.83272080, 1.279505096],
        [0.1, 10, 1, 12.72788646, 0.02853140157, 28.40535418, 1.189555433],
        [0.05, 4, 2, 43.27248493, 0.0003652033334, 51.97651293, 2.181018004],
        [0.5, 2, 1, 54.91451643, 9.411422888e-06, 58.65246811, 1.999447997],
        [0.001, 1000, 0.1, 2.314382147, 0.0009631338180, 1038.254313, 0.1000221598],
        [0.3, 10000, 1, 11.21569675, 0.2925533483, 10254.46709, 1.021317268],
        [0.8, 5000, 0.5, 3.420291034, 0.7850903120, 5094.932374, 0.5179524458],
    ]
)
# Where L″_∞ has two equal minima, at noise_var 1: rate, spike_var, and the two thresholds.
TIES = np.array(
    [
        [0.42, 14.08487742, 12.3281, 67.7718],
        [0.45, 16.57401776, 9.58243, 101.213],
        [0.5, 21.72176243, 6.95805, 177.396],
        [0.6, 37.94745242, 4.06187, 493.164],
        [0.7, 71.17666335, 2.31513, 1486.67],
        [0.8, 159.5304567, 1.11211, 6115.88],
        [0.9, 594.3762756, 0.317747, 58930.2],
    ]
)
# At 10 dB: noise_var, rate, then the limit's threshold, rate, spike_var and noise_var.
GL_LIMITS = np.array(
    [
        [1, 0.01, 18.21585, 0.008946446, 1116.204, 0.9961148],
        [1, 0.05, 13.67925, 0.03991542, 248.7069, 0.9934493],
        [1, 0.1, 11.85746, 0.07370399, 133.7125, 0.9977778],
        [1, 0.2, 10.21544, 0.1320095, 73.58469, 1.017489],
        [1, 0.3, 9.46932, 0.1813017, 52.76012, 1.052766],
        [1, 0.4, 9.716786, 0.2174884, 42.92556, 1.159731],
        [0.1, 0.01, 1.58479, 0.009066656, 110.1607, 0.09940803],
        [0.1, 0.05, 1.102615, 0.04159436, 23.91219, 0.0972941],
        [0.1, 0.1, 0.8740407, 0.07966356, 12.44368, 0.09375445],
        [0.1, 0.2, 0.5432009, 0.1646473, 6.05219, 0.0778782],
    ]
)


def draw(seed, shape, rate=0.1, spike_var=100.0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=shape) * np.sqrt(1 + spike_var * (rng.random(shape) < rate))


def brute_force(z, least):
    """The least L_N over all supports, with equations (2) and (5) for the parameters."""
    n = z.shape[-1]
    supports = np.array([q for q in itertools.product([0, 1], repeat=n) if least <= sum(q) < n])
    count, above, below = supports.sum(1), z**2 @ supports.T, z**2 @ (1 - supports).T
    with np.errstate(invalid="ignore", divide="ignore"):
        apart = xlogy(count, above / count) + xlogy(n - count, below / (n - count))
    fit = np.where((n - count) * above <= count * below, n * np.log((above + below) / n), apart)
    return np.min(fit + n - 2 * (xlogy(count, count / n) + xlogy(n - count, 1 - count / n)), -1)


def by_sorting(z, least=0):
    """MGML's count, spike_var and noise_var for one sample, from equation (6)."""
    squares, n = np.sort(np.asarray(z, float) ** 2), len(z)
    count, above, below = np.arange(n), np.r_[0, np.cumsum(squares[::-1])[:-1]], np.cumsum(squares)[::-1]
    profile = xlogy(count, above) - 3 * xlogy(count, count) + (n - count) * np.log(below / (n - count) ** 3.0)
    k = least + np.argmin(profile[least:])
    return k, above[k] / k - below[k] / (n - k) if k else 0, below[k] / (n - k)


def log_likelihood(z, rate, wide_var, narrow_var):
    parts = [np.log(w) - (z**2 / v + np.log(2 * np.pi * v)) / 2 for w, v in ((rate, wide_var), (1 - rate, narrow_var))]
    return np.logaddexp(*parts).sum(-1), np.exp(parts[0] - np.logaddexp(*parts))


def grid_and_em(z, steps):
    """The likelihood that plain EM reaches from the best of a 10 x 10 grid."""
    power = np.mean(z**2, -1, keepdims=True)
    rate, share = (np.indices((10, 10)).reshape(2, -1) + 0.5) / 10
    scores = [log_likelihood(z, r, power * (s + (1 - s) / r), power * s)[0] for r, s in zip(rate, share, strict=True)]
    rate, share = (values[np.argmax(scores, 0), None] for values in (rate, share))
    params = rate, power * (share + (1 - share) / rate), power * share
    for _ in range(steps):
        wide = log_likelihood(z, *params)[1]
        variances = [np.sum(w * z**2, -1, keepdims=True) / w.sum(-1, keepdims=True) for w in (wide, 1 - wide)]
        params = wide.mean(-1, keepdims=True), *variances
    return log_likelihood(z, *params)[0]
