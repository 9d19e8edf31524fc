"""A broad family of traces with plain events: any pulse, rate, sizes and noise, and one of a recorder's faults."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import signal

import jbg

LENGTH, TAPS = 600, 32
_ONSET = 4  # taps before a causal pulse starts
Pulse = Callable[[np.ndarray], np.ndarray]


class Drawn(NamedTuple):
    """`times` are those of the wavelet's first tap."""

    trace: np.ndarray
    wavelet: np.ndarray
    times: np.ndarray
    pulse: str
    noise: str
    fault: str


def _burst(rng: Any) -> Pulse:
    period, width, phase = rng.uniform(5, 11), rng.uniform(2.5, 5.5), rng.uniform(0, np.pi)
    return lambda age: np.cos(2 * np.pi * (age - 15) / period + phase) * np.exp(-(((age - 15) / width) ** 2))


def _bell(rng: Any) -> Pulse:
    early, late = rng.uniform(1.2, 3.5, 2)
    return lambda age: np.exp(-(((age - 14) / np.where(age < 14, early, late)) ** 2) / 2)


def _ring(rng: Any) -> Pulse:
    period, fall = rng.uniform(5, 10), rng.uniform(2, 4)

    def pulse(age: np.ndarray) -> np.ndarray:
        age = np.maximum(age - _ONSET, 0)
        return np.sin(2 * np.pi * age / period) * np.exp(-age / fall) * -np.expm1(-age)

    return pulse


def _decay(rng: Any) -> Pulse:
    rise, fall = rng.uniform(0.7, 2), rng.uniform(2.5, 4.5)
    return lambda age: np.exp(-np.maximum(age - _ONSET, 0) / fall) * -np.expm1(-np.maximum(age - _ONSET, 0) / rise)


def _glitches(rng: Any, trace: np.ndarray, _: float) -> np.ndarray:
    for start in rng.integers(0, LENGTH, rng.integers(1, 6)):
        trace[start : start + rng.integers(1, 3)] += rng.choice([-1, 1]) * 10 ** rng.uniform(0.5, 6)
    return trace


def _dropout(rng: Any, trace: np.ndarray, _: float) -> np.ndarray:
    start = rng.integers(0, LENGTH)
    trace[start : start + rng.integers(2, 7)] = rng.choice([-999, 32767, np.nan])
    return trace


def _rounding(rng: Any, trace: np.ndarray, deviation: float) -> np.ndarray:
    step = min(deviation * rng.uniform(1, 6), 0.2)
    return step * np.round(trace / step)


def _clipping(rng: Any, trace: np.ndarray, deviation: float) -> np.ndarray:
    rail = rng.uniform(0.45, 0.8) * np.abs(trace).max()
    return np.clip(trace, -rail, rail) + rng.choice([0, 0.2]) * deviation * rng.normal(size=LENGTH)


def _jump(rng: Any, trace: np.ndarray, deviation: float) -> np.ndarray:
    return trace + rng.choice([-1, 1]) * deviation * rng.uniform(5, 40) * (np.arange(LENGTH) > rng.integers(50, 550))


def _louder(rng: Any, trace: np.ndarray, deviation: float) -> np.ndarray:
    late = np.arange(LENGTH) > rng.integers(150, 450)
    return trace + min(deviation * rng.uniform(2, 8), 0.1) * rng.normal(size=LENGTH) * (late ^ (rng.random() < 0.5))


def _drift(rng: Any, trace: np.ndarray, _: float) -> np.ndarray:
    return trace + rng.uniform(0.2, 2) * np.sin(np.arange(LENGTH) / rng.uniform(80, 300) + rng.uniform(0, 7))


def _padding(rng: Any, trace: np.ndarray, _: float) -> np.ndarray:
    return np.where(np.arange(LENGTH) < rng.integers(LENGTH - 40, LENGTH - 5), trace + rng.uniform(-5, 5), 0)


PULSES = {"burst": _burst, "bell": _bell, "ring": _ring, "decay": _decay}
NOISES = {"white": [1], "red": [1, -0.7], "blue": [1, 0.5], "resonant": [1, 0.6, 0.6]}
FAULTS = {
    "none": lambda _, trace, __: trace,
    "glitches": _glitches,
    "dropout": _dropout,
    "rounding": _rounding,
    "clipping": _clipping,
    "jump": _jump,
    "louder": _louder,
    "drift": _drift,
    "padding": _padding,
}


def draw(rng: Any) -> Drawn:
    """Events are at least 12 samples apart and 5 noise deviations high, so that each can be found."""
    pulse_name, noise_name, fault = (rng.choice(list(names)) for names in (PULSES, NOISES, FAULTS))
    pulse = PULSES[pulse_name](rng)
    peak = np.abs(pulse(np.arange(TAPS))).max()
    count = rng.integers(4, 20)
    times = 10 + np.sort(rng.uniform(0, LENGTH - 85 - 12 * count, count)) + 12 * np.arange(count)
    times = np.rint(times) if rng.random() < 0.5 else times
    sizes = rng.uniform(0.5, 0.5 + rng.choice([0.1, 1, 3]), count)
    sizes *= rng.choice([-1, 1], count) if rng.random() < 0.5 else 1

    deviation = 10 ** rng.uniform(-2.3, -1)
    noise = signal.lfilter([1], NOISES[noise_name], rng.normal(size=LENGTH))
    trace = pulse(np.arange(LENGTH)[:, None] - times) @ sizes / peak + deviation * noise / noise.std()
    trace = FAULTS[fault](rng, trace, deviation)
    return Drawn(trace, pulse(np.arange(TAPS)) / peak, times, pulse_name, noise_name, fault)


def f1_scores(drawn: list[Drawn], fit: jbg.Fit, tolerance: float = 2.5) -> np.ndarray:
    """For each trace, with events matched one to one at the best common lag."""
    table = jbg.events(fit)

    def score(found: np.ndarray, true: np.ndarray) -> float:
        near = np.abs(found[:, None, None] - np.arange(-5, TAPS + 5)[:, None] - true) <= tolerance
        # True events are further apart than twice the tolerance, so no row is near two.
        return 2 * near.any(0).sum(1).max() / (len(found) + len(true))

    return np.array([score(table["time"][table["trace"] == row], one.times) for row, one in enumerate(drawn)])
