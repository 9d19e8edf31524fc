"""Dates and clock times as people write them, parsed by pandas."""

import re
import warnings

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from jbg.io.cells import CLOCK

_DAY = np.timedelta64(86400, "s")


def parsed(columns: pd.DataFrame, day_first: bool | None) -> np.ndarray:
    """A column of dates, of clock times or one of each, as `datetime64` in UTC; with no day, as `timedelta64`."""
    text = columns.iloc[:, 0].fillna("").astype(str).str.strip()
    if columns.shape[1] > 1 and ":" not in text.iloc[0]:
        text += " " + columns.iloc[:, 1].astype(str)
    text = text.str.replace(r"(?<=:\d\d),(?=\d)", ".", regex=True) if "," in text.iloc[0] else text
    first = text.iloc[0]
    if re.match(r"-?\d+ days?\b", first):
        return pd.to_timedelta(text, errors="coerce").to_numpy()
    if re.search(r"\d:\d\d:\d\d:\d{3}$", first):  # Some loggers put a colon before the milliseconds.
        return parsed(text.str.replace(r":(?=\d{3}$)", ".", regex=True).to_frame(), day_first)
    if text.head(1).str.fullmatch(CLOCK).all():
        # Two parts are hours and minutes, unless the second has a fraction.
        text = text if first.count(":") == 2 else "0:" + text if "." in first else text + ":00"
        return _unwrapped(pd.to_timedelta(text, errors="coerce").to_numpy())
    if text.head(1).str.match(CLOCK).all():
        return _unwrapped(_since_midnight(_dates(text, day_first=False)))
    if first[:4].isdigit() or day_first is not None:
        return _dates(text, bool(day_first) and not first[:4].isdigit())

    readings = [_dates(text, day_first) for day_first in (True, False)]
    orderly = [dates for dates in readings if len({*np.sign(np.diff(dates) / _DAY)} - {0}) <= 1]
    orderly = sorted(orderly or readings, key=lambda dates: (np.isnat(dates).sum(), np.ptp(dates)))
    if len(orderly) < 2 or np.array_equal(orderly[0], orderly[1]) or np.isnat(orderly[1]).any() or "." in first[:3]:
        return readings[0] if "." in first[:3] else orderly[0]
    if np.max(np.abs(np.diff(orderly[0]))) >= _DAY:
        raise ValueError(f"{first!r} may have its day or its month first; pass --day-first or --month-first")
    # The order does not change the intervals, so the dates can be left out.
    return _since_midnight(orderly[0]) if np.ptp(orderly[0]) == np.ptp(orderly[1]) else orderly[0]


def _dates(text: pd.Series, day_first: bool) -> np.ndarray:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of a first date that fits only one order
        iso = text.head(1).str.match(r"\d{4}-\d\d-\d\d($|[ T][\d:.]+($|Z|[-+]))").all()
        form = "ISO8601" if iso else guess_datetime_format(text.iloc[0], day_first) or "mixed"
        dates = pd.to_datetime(text, format=form, dayfirst=day_first, utc=True, errors="coerce")
        if dates.isna().any() and "%d" in form and text[dates.isna()].str.len().min() != text.str.len().max():
            dates = pd.to_datetime(text, format="mixed", dayfirst=day_first, utc=True, errors="coerce")
    return dates.dt.tz_localize(None).to_numpy()


def _since_midnight(dates: np.ndarray) -> np.ndarray:
    return dates - np.min(dates[~np.isnat(dates)], initial=dates[0]).astype("datetime64[D]")


def _unwrapped(times: np.ndarray) -> np.ndarray:
    """A clock that passes midnight goes on counting."""
    days = np.nan_to_num(np.diff(times) / _DAY)
    turns = np.cumsum(np.r_[0, (days < -0.5) * 1 - (days > 0.5) * (np.median(days) < 0 if len(days) else 0)])
    return times + _DAY * turns
