"""Running moments, and the measures that come from them with their Monte Carlo errors."""

from typing import Any, NamedTuple

import numpy as np


class Measure(NamedTuple):
    """A value, its Monte Carlo standard error, and the number of replicates that it rests on."""

    value: Any
    error: Any
    count: Any


class Moments(NamedTuple):
    """A count, a mean, and the sums of the deviations' second, third and fourth powers."""

    size: Any
    mean: Any
    second: Any
    third: Any
    fourth: Any


@np.errstate(all="ignore")
def moments_of(values: np.ndarray, kept: Any = True) -> Moments:
    """Over the first axis, in float64."""
    kept = np.broadcast_to(kept, values.shape)
    size = kept.sum(0)
    mean = np.sum(values, 0, float, where=kept) / np.maximum(size, 1)
    centred = values - np.asarray(mean)[None]
    deviations = np.where(kept, centred, 0)
    squares = deviations * deviations
    return Moments(size.astype(float), mean, squares.sum(0), (squares * deviations).sum(0), (squares * squares).sum(0))


@np.errstate(all="ignore")
def merged(old: Moments, new: Moments) -> Moments:
    """The moments of two samples together, by expanding each one's about the common mean."""
    size = old.size + new.size
    mean = old.mean + np.where(new.size > 0, new.mean - old.mean, 0) * new.size / np.maximum(size, 1)
    return Moments(size, mean, *np.add(_sums_about(old, mean), _sums_about(new, mean)))


@np.errstate(all="ignore")
def mean(moments: Moments) -> Measure:
    size = moments.size
    return _measure(moments.mean, np.sqrt(moments.second / (size * (size - 1))), size)


@np.errstate(all="ignore")
def mean_square(moments: Moments, centre: Any) -> Measure:
    size = moments.size
    offset = moments.mean - centre
    variance = moments.second / size
    # The scatter of the squares, without the offset's fourth power, which would only cancel.
    scatter = moments.fourth - size * variance**2 + 4 * offset * (moments.third + offset * moments.second)
    return _measure(variance + offset**2, np.sqrt(np.maximum(scatter, 0) / (size * (size - 1))), size)


@np.errstate(all="ignore")
def deviation(moments: Moments) -> Measure:
    """Its error allows for heavy tails, which the usual s / √(2n − 2) does not."""
    size = moments.size
    variance = moments.second / (size - 1)
    scatter = moments.fourth / size - variance**2 * (size - 3) / (size - 1)
    return root(_measure(variance, np.sqrt(np.maximum(scatter, 0) / size), size))


@np.errstate(all="ignore")
def root(measure: Measure) -> Measure:
    value = np.sqrt(measure.value)
    return Measure(value, np.where(value == 0, 0, measure.error / (2 * value))[()], measure.count)


def _sums_about(moments: Moments, centre: Any) -> list:
    size, _, second, third, fourth = moments
    offset = np.where(size > 0, moments.mean - centre, 0)
    return [
        second + size * offset**2,
        third + 3 * offset * second + size * offset**3,
        fourth + 4 * offset * third + 6 * offset**2 * second + size * offset**4,
    ]


def _measure(value: Any, error: Any, size: Any) -> Measure:
    return Measure(np.where(size > 0, value, np.nan)[()], error, np.asarray(size).astype(int)[()])
