"""The wavelets that the command is given, and `wavelet.csv`, which it can be given again."""

import math
from pathlib import Path

import numpy as np

from jbg import io
from jbg.io import writing
from jbg.limits import MOST_TAPS
from jbg.wavelets import ricker

_TAIL_END = 0.003  # of the peak


def of_ricker(path: Path, hertz: float, interval: float | None) -> tuple[np.ndarray, int]:
    """One row, and its origin."""
    if not interval:
        raise ValueError(f"{path}: --ricker needs a sample interval, which the file does not give; pass --sample-rate")
    if not 3 / MOST_TAPS < hertz * interval < 0.5:
        raise ValueError(f"--ricker must lie between {3 / MOST_TAPS / interval:g} and {0.5 / interval:g} Hz for {path}")
    wavelet = ricker(hertz * interval)
    return wavelet[None], len(wavelet) // 2


def read(path: Path, rows: np.ndarray, count: int, interval: float | None) -> tuple[np.ndarray, int]:
    """One row, or one for each of these rows out of `count`; and the origin, which is the tap numbered 0."""
    file = io.read(path)
    if len(file.names) not in (1, len(rows), count):
        raise ValueError(
            f"{path}: it holds {len(file.names)} wavelets; give one, or one for each of the {len(rows)} traces"
        )
    if interval and file.seconds and not math.isclose(own := file.seconds * file.intervals[0], interval, rel_tol=0.01):
        raise ValueError(f"{path}: the wavelet is sampled every {own:g} s, but the traces every {interval:g} s")
    wavelets = file.load(rows if len(file.names) == count else np.arange(len(file.names)))
    if not np.isfinite(wavelets).all() or not wavelets.any():
        raise ValueError(f"{path}: a wavelet must be finite numbers, and not all 0")
    return wavelets, max(-round(float(file.times(0, 0))), 0) if file.unit == "samples" else 0


def write(path: Path, names: list[str], wavelets: np.ndarray, origins: np.ndarray, decays: np.ndarray) -> int:
    """Line the wavelets up on their origins, with any decay written out. Returns the row that the origins are on."""
    origin = int(origins.max())
    columns = []
    for wavelet, decay, own in zip(wavelets, decays, origins, strict=True):
        tail = wavelet[-1] * decay ** np.arange(1, MOST_TAPS)
        tail = tail[np.abs(tail) > _TAIL_END * np.abs(wavelet).max()]
        columns.append(np.r_[np.zeros(origin - own), wavelet, tail[: max(MOST_TAPS - origin + own - len(wavelet), 0)]])
    length = max(map(len, columns))
    padded = (np.pad(column, (0, length - len(column))) for column in columns)
    writing.write(path, [("tap", range(-origin, length - origin)), *zip(names, padded, strict=True)])
    return origin
