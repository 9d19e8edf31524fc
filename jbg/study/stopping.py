"""When a study that runs until a measure is precise enough may stop."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jbg.study import paths
from jbg.study.moments import Measure

_FIRST_LOOK, _GROWTH = 200, 1.2
_SHARES = ("coverage", "failed")


class Until(NamedTuple):
    """Stop once the Monte Carlo `error` of a `measure` is reached, for every path that ends in `quantity`."""

    measure: str
    quantity: str
    error: float


def looks(most: int) -> Iterator[int]:
    """The counts at which a study may stop. They are fixed, so that chunks and devices cannot change where it does."""
    count = _FIRST_LOOK
    while count < most:
        yield count
        count = math.ceil(count * _GROWTH)
    yield most


def is_reached(until: Until, measures: dict[str, dict[str, Measure]]) -> bool:
    named = [found for path, found in measures.items() if paths.ends_with(path, until.quantity)]
    wanted = [found[until.measure] for found in named if until.measure in found]
    if not wanted:
        listed = "; ".join(f"{path} has {', '.join(found)}" for path, found in measures.items())
        raise ValueError(f"until names the {until.measure!r} of {until.quantity!r}, but {listed}")
    # A share of exactly 0 or 1 shows no error, but is not known to better than one replicate.
    least_count = 1 / until.error if until.measure in _SHARES else 0
    return all(np.all((measure.error <= until.error) & (measure.count >= least_count)) for measure in wanted)
