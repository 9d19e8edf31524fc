"""Turn the arguments of `jbg deconvolve` into a job for each file. What can be refused is, before any work on it."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jbg import io
from jbg.cli import folders, wavelets
from jbg.io import Recording
from jbg.limits import MOST_EFFORT, MOST_SAMPLES, MOST_TAPS

_READING = ("time_column", "traces_in", "array", "sample_rate", "header", "day_first")


class Settings(NamedTuple):
    wavelet_length: int | None
    wavelet: Path | None
    ricker: float | None
    origin: int | str | None
    shared: bool
    positive: bool
    min_distance: int | None
    window: str | None
    traces: str | None
    sample_rate: float | None
    min_probability: float
    effort: float
    noise_var: float | None
    noise_order: int | None
    seed: int
    time_column: str | None
    traces_in: str | None
    array: str | None
    header: bool | None
    day_first: bool | None


class Job(NamedTuple):
    """One file. `wavelets` has one row, or one for each of `rows`; `origin` is None for the largest tap."""

    path: Path
    folder: Path
    recording: Recording
    rows: np.ndarray
    window: range
    taps: int
    wavelets: np.ndarray | None
    origin: int | str | None

    @property
    def signal_name(self) -> str:
        return folders.signal_name(self.path, self.recording.signal_suffix)


def plan(files: list[Path], out: Path, settings: Settings) -> dict[Path, Path]:
    """Each file's folder. One file's results go in `out`. Several files, or a folder, get a subfolder each."""
    if sum(value is not None for value in (settings.wavelet_length, settings.wavelet, settings.ricker)) != 1:
        raise ValueError("give exactly one of --wavelet-length, --wavelet and --ricker")
    for name in ("effort", "noise_var", "ricker", "sample_rate"):
        if (value := getattr(settings, name)) is not None and not 0 < value < math.inf:
            raise ValueError(f"--{name.replace('_', '-')} must be a positive number, not {value}")
    if settings.effort > MOST_EFFORT:
        raise ValueError(f"--effort must be at most {MOST_EFFORT}, not {settings.effort:g}")
    paths = [path for file in files for path in _files_in(file)]
    if len({path.name for path in paths}) < len(paths):
        raise ValueError("two of the files have the same name, so their results would too; run them apart")
    return {path: out if paths == files[:1] else out / path.name for path in paths}


def checked_origin(text: str | None) -> int | str | None:
    if text is None or text == "onset":
        return text
    if not text.isdecimal():
        raise ValueError(f"--origin must be a tap's number from 0, or onset, not {text!r}")
    return int(text)


def chosen_rows(recording: Recording, choice: str | None) -> np.ndarray:
    """The traces that a choice like "left,3,10:20" names, in the file's order."""
    count = len(recording.names)
    if choice is None:
        return np.arange(count)
    rows: set[int] = set()
    for part in [choice] if choice in recording.names else map(str.strip, choice.split(",")):
        if part in recording.names:
            rows.update(row for row, name in enumerate(recording.names) if name == part)
        elif ":" in part:
            rows.update(_span("--traces", part, count))
        elif part.isdecimal() and int(part) < count:
            rows.add(int(part))
        else:
            raise ValueError(
                f"--traces: there is no trace {part!r}; the file has {count}, the first named {recording.names[0]!r}"
            )
    return np.array(sorted(rows))


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = [file for file in path.iterdir() if file.suffix.lower() in io.SUFFIXES and file.is_file()]
    if not (files := sorted(file for file in files if not file.name.startswith("."))):
        raise ValueError(f"{path}: the folder holds no file of traces")
    return files


def _span(option: str, text: str, count: int) -> range:
    start, colon, stop = (part.strip() for part in text.partition(":"))
    if not colon or not all(part.isdecimal() for part in (start, stop) if part):
        raise ValueError(f"{option} must be START:STOP in whole numbers from 0, not {text!r}")
    if not (span := range(int(start or 0), min(int(stop or count), count))):
        raise ValueError(f"{option} {text} holds none of the {count} that the file has")
    return span


def job_of(path: Path, folder: Path, settings: Settings) -> Job:
    recording = io.read(path, **{name: getattr(settings, name) for name in _READING})
    rows, window = (
        chosen_rows(recording, settings.traces),
        _span("--window", settings.window or ":", recording.length),
    )
    if len(window) > MOST_SAMPLES:
        raise ValueError(f"{path}: {len(window):,} samples a trace is past the limit of {MOST_SAMPLES:,}; use --window")
    intervals = recording.intervals[rows]
    if (settings.shared or settings.wavelet_length is None) and not np.allclose(
        intervals, intervals[0], rtol=1e-3, atol=0
    ):
        raise ValueError(f"{path}: the traces differ in sample rate, so one wavelet cannot serve them; use --traces")

    given, origin = None, None
    interval = recording.seconds and recording.seconds * intervals[0]
    if settings.ricker:
        given, origin = wavelets.of_ricker(path, settings.ricker, interval)
    elif settings.wavelet:
        given, origin = wavelets.read(settings.wavelet, rows, len(recording.names), interval)
    taps = settings.wavelet_length or 0 if given is None else given.shape[1]
    if not 1 <= taps <= MOST_TAPS:
        raise ValueError(
            f"the wavelet's length (--wavelet-length) must be from 1 to {MOST_TAPS:,} samples, not {taps:,}"
        )
    if taps > len(window) and (given is None or len(rows) >= taps):
        advice = "; if its traces run the other way, pass --traces-in" * (len(rows) >= taps)
        raise ValueError(
            f"{path}: a wavelet of {taps} taps is more than the {len(window)} samples of each of its {len(rows)} traces"
            + advice
        )
    wanted = origin if settings.origin is None else settings.origin
    if isinstance(wanted, int) and not 0 <= wanted < taps:
        raise ValueError(f"--origin must be from 0 to {taps - 1}, not {wanted}")
    return Job(path, folder, recording, rows, window, taps, given, wanted)
