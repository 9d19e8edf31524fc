"""From a fit's probabilities, sample by sample, to one row an event."""

from typing import Any

import numpy as np

from jbg.deconvolution.results import Fit
from jbg.deconvolution.tally import Arrivals

# One event's probability may be spread over a little more than half a cycle either way, where its sign is in doubt.
_REACH_TURN = 3.5
_LEAST_REACH = 2
_MOST_MASS = 1.15  # one event has a probability of at most 1, give or take sampling error


def events(fit: Fit, min_probability: float = 0.5) -> dict[str, np.ndarray]:
    """The events more probable than `min_probability`, by trace and then in time order.

    Args:
        fit: What `deconvolve` gave, for any batch of traces.
        min_probability: From 0 to 1.

    Returns:
        Columns that `pandas.DataFrame` takes. `trace` counts traces in C order, `time` is in samples and `sample` is
        the nearest whole one. `misfit` is the share of the echo's energy that is off the wavelet's shape. These,
        `amplitude`, `time_std` and `amplitude_std` hold given that the event is there, which has `probability`.
        `clipped` says that the echo touches a saturated sample.
    """
    if not 0 <= min_probability <= 1:
        raise ValueError(f"min_probability must lie between 0 and 1, not {min_probability!r}")
    length = fit.signal.shape[-1]
    fields: list[Any] = [np.asarray(field).reshape(-1, length) for field in fit.arrivals]
    trace, sample = np.nonzero(Arrivals(*fields).probability > 0)
    moments: Any = Arrivals._make(field[trace, sample].astype(float) for field in fields)
    mass = np.asarray(moments.probability)
    reach = _reaches(np.asarray(fit.wavelet), length)[trace]
    leader, share = _leaders(trace * 4 * length + sample, mass, reach)

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(leader, share * values, len(mass))

    expected = total(mass)
    kept = np.flatnonzero(np.minimum(expected, 1) > min_probability)

    def mean(values: np.ndarray) -> np.ndarray:
        return total(values)[kept] / expected[kept]

    def deviation(values: np.ndarray, squares: np.ndarray) -> np.ndarray:
        return np.sqrt(np.maximum(mean(squares) - mean(values) ** 2, 0))

    lag = sample - sample[leader]
    delay = moments.offset + lag * mass
    delay_square = moments.offset_square + 2 * lag * moments.offset + lag**2 * mass
    time = sample[kept] + mean(delay)
    table: dict[str, Any] = {
        "trace": trace[kept],
        "sample": time.round().clip(0, length - 1).astype(int),
        "time": time,
        "time_std": deviation(delay, delay_square),
        "amplitude": mean(moments.amplitude),
        "amplitude_std": deviation(moments.amplitude, moments.amplitude_square),
        "probability": np.minimum(expected[kept], 1),
        "misfit": mean(moments.misfit),
        "clipped": mean(moments.clipped) > 0.5,
    }
    order = np.lexsort((time, table["trace"]))
    return {name: column[order] for name, column in table.items()}


def _reaches(wavelets: np.ndarray, length: int) -> np.ndarray:
    """For each trace, the samples either way over which one event's probability may be spread."""
    wavelets = wavelets.reshape(-1, wavelets.shape[-1]).astype(float)
    slopes = np.linalg.norm(np.diff(wavelets, prepend=0, append=0), axis=1)
    samples_a_radian = np.linalg.norm(wavelets, axis=1) / np.where(slopes > 0, slopes, 1)
    return (_REACH_TURN * samples_a_radian).clip(_LEAST_REACH, length).astype(int)


def _leaders(place: np.ndarray, mass: np.ndarray, reach: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each entry, the entry that leads its event, and the share of it that counts. `place` ascends.

    The most probable entries lead first, and take in neighbours, nearest first, while they add up to one event.
    What goes past 1 is a faint event beside that one, not another place for it.
    """
    leader = np.full(len(place), -1)
    share = np.ones(len(place))
    widest = int(reach.max(initial=0))
    margin = 2 * widest
    while len(free := np.flatnonzero(leader < 0)):
        at = np.pad(place[free], margin, constant_values=-2 * margin)
        weight = np.pad(mass[free], margin)
        span = np.pad(reach[free], margin)
        # Entries lead together if they are too far apart to want the same neighbour.
        index = np.arange(len(free)) + margin
        for step in range(1, margin + 1):
            before = _gap(at, index, index - step) <= 2 * span[index]
            before &= weight[index - step] >= weight[index]
            after = _gap(at, index, index + step) <= 2 * span[index]
            after &= weight[index + step] > weight[index]
            index = index[~(before | after)]
        leads = free[index - margin]
        total = weight[index]
        leader[leads] = leads
        # The next entry on each side, of which the nearer is offered first.
        early = index - 1
        late = index + 1
        for _ in range(margin):
            early_gap = _gap(at, index, early)
            late_gap = _gap(at, index, late)
            goes_early = (early_gap < late_gap) | ((early_gap == late_gap) & (weight[early] > weight[late]))
            offered = np.where(goes_early, early, late)
            near = np.minimum(early_gap, late_gap) <= span[index]
            joins = near & (total + weight[offered] <= _MOST_MASS)
            taken = free[offered[joins] - margin]
            leader[taken] = leads[joins]
            share[taken] = np.clip((1 - total[joins]) / mass[taken], 0, 1)
            total = total + joins * weight[offered]
            early = early - (near & goes_early)
            late = late + (near & ~goes_early)
    return leader, share


def _gap(places: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Apart, since mypy takes minutes over NumPy calls within NumPy calls."""
    return abs(places[second] - places[first])
