"""Which of several names belongs with another. It needs no JAX."""

import itertools
import operator
from collections.abc import Sequence


def kinship(left: Sequence[str], right: Sequence[str]) -> int:
    """How many leading characters, or parts, two names share."""
    return sum(itertools.takewhile(bool, map(operator.eq, left, right, strict=False)))
