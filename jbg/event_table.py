"""From a fit's probabilities, sample by sample, to one row an event."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jbg.deconvolution import Fit

_REACH = 4  # samples either way over which one event's probability may be spread
_MOST_MASS = 1.15  # one event has a probability of at most 1, give or take sampling error


def events(fit: "Fit", min_probability: float = 0.5) -> dict[str, np.ndarray]:
    """The events more probable than `min_probability`, as columns that `pandas.DataFrame` takes.

    `trace` counts traces in C order and `sample` is the nearest whole sample. `time` is in samples too, and
    may fall between them. `time_std` and `amplitude_std` hold given that the event is there.
    """
    if not 0 <= min_probability <= 1:
        raise ValueError(f"min_probability must lie between 0 and 1, not {min_probability!r}")
    length = fit.signal.shape[-1]
    fields = [np.asarray(field).reshape(-1, length) for field in fit.arrivals]
    trace, sample = np.nonzero(fields[0] > 0)
    mass, amplitude, amplitude_square, offset, offset_square = (field[trace, sample].astype(float) for field in fields)
    leader, share = _leaders(trace * (length + 4 * _REACH) + sample, mass)
    lag = sample - sample[leader]

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(leader, share * values, len(mass))

    probability = np.minimum(total(mass), 1)
    kept = np.flatnonzero(probability > min_probability)

    def mean_and_std(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean, square = (total(values)[kept] / probability[kept] for values in (first, second))
        return mean, np.sqrt(np.maximum(square - mean * mean, 0))

    delay, time_std = mean_and_std(offset + lag * mass, offset_square + 2 * lag * offset + lag * lag * mass)
    amplitude, amplitude_std = mean_and_std(amplitude, amplitude_square)
    time = sample[kept] + delay
    return {
        "trace": trace[kept],
        "sample": np.clip(np.rint(time), 0, length - 1).astype(int),
        "time": time,
        "time_std": time_std,
        "amplitude": amplitude,
        "amplitude_std": amplitude_std,
        "probability": probability[kept],
    }


def _leaders(place: np.ndarray, mass: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each entry, the entry that leads its event, and the share of it that counts. `place` ascends.

    The most probable entries lead first, and take in neighbours, nearest first, while they add up to one event.
    What goes past 1 is a faint spike that comes with the event, not another place for it.
    """
    leader, share = np.full(len(place), -1), np.ones(len(place))
    while len(free := np.flatnonzero(leader < 0)):
        at, weight = (np.pad(place[free], 2 * _REACH, constant_values=-8 * _REACH), np.pad(mass[free], 2 * _REACH))
        index = np.arange(len(free)) + 2 * _REACH
        for step in range(1, 2 * _REACH + 1):
            before = (np.abs(at[index - step] - at[index]) <= 2 * _REACH) & (weight[index - step] >= weight[index])
            after = (np.abs(at[index + step] - at[index]) <= 2 * _REACH) & (weight[index + step] > weight[index])
            index = index[~(before | after)]
        leads, total = free[index - 2 * _REACH], weight[index]
        leader[leads] = leads
        for step in sorted(range(-_REACH, _REACH + 1), key=abs)[1:]:
            joins = (np.abs(at[index + step] - at[index]) <= _REACH) & (total + weight[index + step] <= _MOST_MASS)
            taken = free[index[joins] + step - 2 * _REACH]
            leader[taken], share[taken] = leads[joins], np.clip((1 - total[joins]) / mass[taken], 0, 1)
            total = total + joins * weight[index + step]
    return leader, share
