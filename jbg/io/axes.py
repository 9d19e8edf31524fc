"""From a file's list of times or places to its axis: its unit, its direction and its gaps."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jbg.io.recording import POSIX_SECONDS
from jbg.limits import MOST_MISSING

_SECONDS = {
    "fs": 1e-15,
    "ps": 1e-12,
    "ns": 1e-9,
    "us": 1e-6,
    "μs": 1e-6,
    "ms": 1e-3,
    "s": 1.0,
    "min": 60.0,
    "h": 3600.0,
}
_SPELLED = {"femto": "f", "pico": "p", "nano": "n", "micro": "u", "milli": "m", "sec(ond)?s?$": "s"}
_SPELLED |= {"min(ute)?s?$": "min", "^(hour|hr)s?$": "h"}
_SECONDS |= dict.fromkeys(("d", "day", "days"), 86400.0)
TIME_NAME = re.compile(
    r"(?<![^\W\d_])((date|elapsed)?time(s|stamps?)?|twt|seconds|zeit|temps|tiempo)(?![^\W\d_])", re.I
)
COUNT_NAME = re.compile(r"\W*((samples?|index|idx|frames?|tap|n|no|sequence|point|record|row)\b.*)?", re.I)
_RATES = ("fs", "sr", "fps", "hertz", "samplerate", "samplingrate", "samplingfrequency", "framerate")
_INTERVALS = ("dt", "increment", "sampleinterval", "samplinginterval")
_STARTS = ("t0", "start", "starttime", "startingtime")
IN_SECONDS: dict[str, Any] = {"unit": "s", "seconds": 1.0}
_SINCE_1970: dict[str, Any] = {"unit": POSIX_SECONDS, "seconds": 1.0}
_SPREADSHEET_1970 = 25569
_OFF_GRID = 0.25  # of a step, by which a step may miss a whole number of them
_ROUNDED_SHARE = 0.1  # Long steps that are rarer than this are gaps.
_LEAST_GAP = 3  # times both its neighbours, on an axis that has no grid


class Axis(NamedTuple):
    """`places` has the sample that each of the file's entries is. `fields` are those of a `Recording`."""

    places: np.ndarray | slice
    length: int
    fields: dict[str, Any]

    def spread(self, traces: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
        """Traces as the file has them, as rows in order and with NaN in the gaps."""
        whole = np.full((len(traces), self.length), np.nan)
        for row, trace in zip(whole, traces, strict=True):
            row[self.places] = trace
        return whole


def seconds_in(unit: str) -> float | None:
    unit = unit.strip("[]() ").casefold()
    for pattern, short in _SPELLED.items():
        unit = re.sub(pattern, short, unit)
    return _SECONDS.get(unit)


def unit_in(name: str) -> dict[str, Any]:
    """The unit that a name gives, as in "Time (µs)" or "time_ms". One that jbg does not know stays a label.

    A time that gives no unit has no fields.
    """
    bracketed = re.findall(r"[\[(](.*?)[\])]", name)
    words = bracketed or re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name))
    if known := [word for word in words if seconds_in(word) and (len(words) > 1 or bracketed or word != "d")]:
        return {"unit": known[-1].strip(), "seconds": seconds_in(known[-1])}
    bare = re.fullmatch(rf"\W*(t\d*|(elapsed|relative)?\W*{TIME_NAME.pattern})?\W*", name.replace("_", " "), re.I)
    return {} if bare else {"unit": name.strip()}


def from_scalars(scalars: Mapping[str, float], length: int) -> Axis:
    """The axis that numbers such as `fs` or `dt` give, in hertz and seconds."""
    named = {re.sub(r"[\W_]", "", name.lower()): value for name, value in scalars.items()}
    intervals = [1 / named[name] for name in _RATES if named.get(name, 0) > 0]
    intervals += [named[name] for name in _INTERVALS if named.get(name, 0) > 0]
    start = next((named[name] for name in _STARTS if name in named), 0.0)
    fields = IN_SECONDS | {"start": start, "interval": intervals[0]} if intervals else {}
    return Axis(slice(None), length, fields)


def dated(start: float, interval: Any) -> bool:
    """Whether seconds since 1970 still tell samples apart, to a hundredth."""
    return bool(np.spacing(abs(start)) < np.min(np.abs(interval)) / 100)


def from_values(values: np.ndarray, name: str, traces: int, where: Callable[[int], str]) -> Axis:
    """The axis that a file lists for this many traces. `where` names an entry's place in it, for an error."""
    values, unit = _numbers(values, name)
    if not np.isfinite(values).all():
        raise ValueError(
            f"{where(int(np.argmin(np.isfinite(values))))}: the time column {name!r} has no time that jbg can read"
        )
    if len(values) < 2:
        return Axis(slice(None), len(values), {})
    interval = (values[-1] - values[0]) / (len(values) - 1)
    if interval > 0 and _is_even(values, np.arange(len(values), dtype=float), interval):
        return Axis(slice(None), len(values), unit | {"start": values[0], "interval": interval})
    falls = interval < 0
    places, values = _places(-values if falls else values, name, where)
    missing = places[-1] + 1 - len(values)
    if missing * traces > MOST_MISSING:
        raise ValueError(
            f"{where(int(np.argmax(np.diff(places))) + 1)}: gaps in {name!r} leave out {missing * traces:,.0f} "
            f"samples, past the limit of {MOST_MISSING:,}; split the file there, or pass --time-column none"
        )
    places = places.astype(int, copy=False)
    values = -values if falls else values
    if falls and "seconds" in unit:  # The newest came first, and a wavelet runs forward in time.
        places = places[-1] - places
    length = int(max(places[0], places[-1])) + 1
    order = slice(None, None, -1 if places[0] else 1)
    start = values[order][0]
    interval = (values[order][-1] - start) / (length - 1)
    fields = unit | {"start": start, "interval": interval}
    if not _is_even(values, places.astype(float), interval):
        fields["positions"] = np.interp(np.arange(length), places[order], values[order])
    return Axis(places, length, fields)


def _is_even(values: np.ndarray, places: np.ndarray, interval: float) -> bool:
    """Whether the values are on a line, to a thousandth of a step. It overwrites `places`, which may be large."""
    places *= interval
    places -= values
    return bool(np.ptp(places) < abs(interval) / 1000 + 4 * np.spacing(abs(values[0])))


def _numbers(values: np.ndarray, name: str) -> tuple[np.ndarray, dict[str, Any]]:
    """The axis as floats, and their unit."""
    second = np.timedelta64(1, "s")
    if values.dtype.kind == "m":
        return values / second, IN_SECONDS
    if values.dtype.kind == "M":
        first = (values[0] - np.datetime64(0, "s")) / second
        elapsed = (values - values[0]) / second
        if not dated(first, elapsed[-1] / len(values) or 1):
            return elapsed, {"unit": f"s since {values[0]} UTC", "seconds": 1.0}
        return first + elapsed, _SINCE_1970
    values, unit = values.astype(float, copy=False), unit_in(name)
    if re.fullmatch(r"(?i)date\W*(time)?", name) and 20_000 < values[0] < 80_000:  # a spreadsheet's count of days
        return np.round(86400 * (values - _SPREADSHEET_1970), 3), _SINCE_1970
    if name.lower() == "date" and 1e7 < values[0] < 3e7:  # as in 20240314
        iso = [f"{digits[:4]}-{digits[4:6]}-{digits[6:]}" for digits in values.astype(int).astype(str)]
        return _numbers(np.array(iso, "datetime64[s]"), name)
    if unit:
        return values, {} if "seconds" not in unit and COUNT_NAME.fullmatch(name.replace("_", " ")) else unit
    if values[0] >= 1e9:  # A time with no unit that is this large counts from 1970, in some power of 1000.
        return values / 1000 ** (np.log10(values[0] / 1e9) // 3), _SINCE_1970
    if not name and values[-1] < values[0]:
        return values, {"unit": "x"}
    return values, {} if np.all(np.diff(values[:3]) == 1) else IN_SECONDS


def _places(values: np.ndarray, name: str, where: Callable[[int], str]) -> tuple[np.ndarray, np.ndarray]:
    """Each entry's sample on an axis that should rise, and the values without what rounding did to them."""
    steps = np.diff(values)
    count = np.arange(len(values))
    least, most = steps.min(), steps.max()
    if least > 0 and most < (1 + _OFF_GRID) * least:
        return count, values
    # Times printed with too few digits repeat or skip again and again, but stay within one digit of an even line.
    digit = np.min(steps[steps > 0], initial=np.inf)
    slope, intercept = np.polyfit(count, values - values[0], 1)
    spread = np.ptp(values - slope * count)
    uneven = min(np.mean(steps > 1.001 * least), np.mean(steps < 0.999 * most))
    if least >= 0 and uneven > max(2 / len(steps), _ROUNDED_SHARE * (least > 0)) and spread <= 1.3 * digit:
        return count, values[0] + intercept + slope * count
    if least <= 0:
        raise ValueError(
            f"{where(int(np.argmax(steps <= 0)) + 1)}: the time column {name!r} repeats or turns back; "
            "name another with --time-column, or pass --time-column none"
        )
    usual = np.quantile(steps, 0.25, method="lower")
    multiples = steps / np.mean(steps[np.abs(steps / usual - 1) < _OFF_GRID])
    if np.mean(np.abs(multiples - np.rint(multiples)) < _OFF_GRID) < 0.95:
        beside = np.pad(steps, 1, "reflect")
        longer = np.maximum(beside[:-2], beside[2:])
        multiples = steps / longer
        multiples[multiples < _LEAST_GAP] = 1
    strides = np.rint(multiples).clip(min=1)
    return np.r_[0, strides.cumsum()], values
