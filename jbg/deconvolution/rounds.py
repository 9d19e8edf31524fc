"""The blind search's schedule: which starts it tries, and in what order."""

from enum import IntEnum
from typing import Any, NamedTuple

from jbg.deconvolution import schedule
from jbg.deconvolution.model import Rules
from jbg.deconvolution.schedule import Stage


class Source(IntEnum):
    """Where a run's first wavelet comes from."""

    WINDOW = 0  # the data's k-th most energetic window
    SPECTRUM = 1  # the data's amplitude spectrum
    TRANSIENT = 2  # a rise and a decay, whose time constant is `width` times the length
    PRUNED = 3  # the data under the parent's k strongest events
    PARENT = 4  # the parent's wavelet


class Parent(IntEnum):
    """The earlier run that a start builds on."""

    BEST = 0
    FREE = 1  # the best with free events
    TRANSIENT = 2  # the best with a rise and a decay
    TAPS = 3  # the best without one


class Start(NamedTuple):
    """A run.

    Attributes:
        delay, phase, width: The source is delayed by these samples, turned by these half turns, and tapered to this
            share of the length.
        free: The share of the taps that are free, at the least, in a wavelet with a rise and a decay.
        inherits: The run is rigid or free as its parent was, whatever its stage says.
        white: It starts with white noise even where earlier runs did better without. After the first lap it need not.
    """

    source: Any
    stage: Stage
    k: Any = 0
    delay: Any = 0.0
    phase: Any = 0.0
    width: Any = 1.0
    free: Any = 0.0
    parent: Any = Parent.TAPS
    inherits: Any = False
    white: Any = False


class Round(NamedTuple):
    """Starts that are tried in turn, `laps` times at most, until `patience` runs in a row have confirmed the parent.

    A fresh start confirms it by matching it, and any other by not beating it. A round for the `rival` is skipped
    where free events are clearly no match for rigid ones, and one of `decays` where the data have no long memory.
    """

    starts: Any
    laps: int = 1
    patience: int = 1
    fresh: bool = False
    rival: bool = False
    decays: bool = False


_RIGID = Stage(rigid=True, cooling=1.5, settling=8, white=3, held=0)
_FREE = Stage(cooling=1.5, settling=10, white=5, held=10, climbs=3)
PATIENT = _FREE._replace(cooling=1.35, settling=24, white=12)
_QUICK = _RIGID._replace(cooling=1.7, settling=6, white=2)
_SLOW = _RIGID._replace(cooling=1.3, settling=50)
_DENSE = _RIGID._replace(cooling=1.15, settling=60, white=40, held=4)
_DECAYING = PATIENT._replace(held=4)
# While only the largest events are in, a wavelet that is let go takes a burst of them for one slow rise.
_BURSTING = _SLOW._replace(cooling=1.2, white=0, held=12)
_FIRST_DECAY = Round([Start(Source.TRANSIENT, _BURSTING, width=0.3, parent=Parent.TRANSIENT)], decays=True)

_NO_EVENTS = Round([Start(Source.PARENT, schedule.NULL_MODEL)])
_FROM_THE_DATA = Round(
    [
        Start(Source.WINDOW, _RIGID, k=0),
        Start(Source.WINDOW, _RIGID._replace(white=0), k=0),
        Start(Source.SPECTRUM, _RIGID),
        Start(Source.WINDOW, _RIGID, k=1),
        Start(Source.SPECTRUM, _RIGID, phase=0.5),
        Start(Source.WINDOW, _RIGID, k=2),
        Start(Source.WINDOW, _RIGID, k=0, width=0.5),
        Start(Source.SPECTRUM, _RIGID, phase=0.25),
        Start(Source.WINDOW, _RIGID._replace(white=0), k=1),
        Start(Source.WINDOW, _RIGID._replace(white=0), k=3),
        Start(Source.SPECTRUM, _RIGID, phase=0.75),
        Start(Source.WINDOW, _RIGID, k=4),
    ],
    patience=2,
    fresh=True,
)
VARIATIONS = Round(
    [
        *(Start(Source.PRUNED, _QUICK, k=k) for k in (1, 2, 4, 32)),
        *(Start(Source.PARENT, _QUICK, delay=delay) for delay in (1.0, -1.0, 0.5, -0.5)),
    ],
    laps=4,
    patience=8,
)
_FREED = Round([Start(Source.PARENT, _FREE)])
_FREE_RIVAL = Round(
    [
        Start(Source.PARENT, PATIENT, parent=Parent.FREE),
        Start(Source.SPECTRUM, PATIENT, parent=Parent.FREE, width=0.3),
        Start(Source.PARENT, PATIENT, parent=Parent.FREE, width=0.6, white=True),
        Start(Source.WINDOW, PATIENT._replace(white=0), parent=Parent.FREE, k=0, width=0.5),
        Start(Source.WINDOW, PATIENT, parent=Parent.FREE, k=1, width=0.4),
        Start(Source.PRUNED, PATIENT, parent=Parent.FREE, k=32, width=0.5, white=True),
        Start(Source.PARENT, _RIGID, parent=Parent.FREE),
    ],
    laps=3,
    patience=7,
    rival=True,
)
_DECAYS = Round(
    [
        Start(Source.TRANSIENT, _DECAYING._replace(white=0), width=0.2, parent=Parent.TRANSIENT),
        Start(Source.TRANSIENT, _DECAYING._replace(white=0), width=1.5, parent=Parent.TRANSIENT),
        Start(Source.TRANSIENT, _RIGID._replace(white=0, held=2, settling=16), width=0.05, parent=Parent.TRANSIENT),
        Start(Source.PARENT, _DECAYING, parent=Parent.TRANSIENT),
        Start(Source.PARENT, _DECAYING, parent=Parent.TRANSIENT, free=0.5),
        Start(Source.TRANSIENT, _DENSE, width=0.15, parent=Parent.TRANSIENT),
        Start(Source.PARENT, _BURSTING, parent=Parent.TRANSIENT),
        Start(Source.PARENT, _DENSE, parent=Parent.TRANSIENT, white=True),
    ],
    laps=2,
    patience=8,
    decays=True,
)
_LAST = Round([Start(Source.PARENT, _SLOW, parent=Parent.BEST, inherits=True)])


def rounds_for(rules: Rules) -> tuple[Round, ...]:
    """Positive events mostly decay, and a decay that is found first spares most of the other starts."""
    opening = (_NO_EVENTS, _FIRST_DECAY) if rules.positive else (_NO_EVENTS,)
    return (*opening, _FROM_THE_DATA, VARIATIONS, _FREED, _FIRST_DECAY, _FREE_RIVAL, _DECAYS, _LAST)
