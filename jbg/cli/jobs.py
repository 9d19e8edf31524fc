"""Turn the arguments of `jbg deconvolve` into jobs. Whatever can be refused is refused here, before any work."""

import dataclasses
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jbg import io
from jbg.io import Recording
from jbg.limits import MOST_SAMPLES, MOST_TAPS
from jbg.wavelets import ricker

OUTPUTS = ("events.csv", "traces.csv", "wavelet.csv", "summary.json", "figure.png")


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
        return "signal" + self.path.suffix.lower()


def plan(files: list[Path], out: Path, settings: Settings, force: bool) -> list[Job]:
    """One file's results go in `out`. Several files, or a folder, get a subfolder each."""
    if sum(value is not None for value in (settings.wavelet_length, settings.wavelet, settings.ricker)) != 1:
        raise ValueError("give exactly one of --wavelet-length, --wavelet and --ricker")
    for name in ("effort", "noise_var", "ricker", "sample_rate"):
        if (value := getattr(settings, name)) is not None and not 0 < value < math.inf:
            raise ValueError(f"--{name.replace('_', '-')} must be a positive number, not {value}")
    paths = [path for file in files for path in _files_in(file)]
    if len({path.name for path in paths}) < len(paths):
        raise ValueError("two of the files have the same name, so their results would too; run them apart")
    jobs = [_job(path, out if paths == files[:1] else out / path.name, settings) for path in paths]
    inputs = {path.resolve() for path in (*paths, settings.wavelet) if path}
    for job in jobs:
        if blocker := next((path for path in (job.folder, *job.folder.parents) if path.is_file()), None):
            raise ValueError(f"{blocker} is a file, so the results cannot go in {job.folder}")
        for target in (job.folder / name for name in (*OUTPUTS, job.signal_name)):
            if target.resolve() in inputs:
                raise ValueError(f"the results would replace the input {target}; choose another folder")
            if target.is_dir() or (target.exists() and not force):
                raise ValueError(f"{target} exists; choose another folder, or pass --force to replace it")
    return jobs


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


def _job(path: Path, folder: Path, settings: Settings) -> Job:
    recording = io.read(path)
    if settings.sample_rate:
        if recording.seconds:
            raise ValueError(f"{path}: the file has its own times, so leave out --sample-rate")
        recording = dataclasses.replace(recording, start=0.0, interval=1 / settings.sample_rate, unit="s", seconds=1.0)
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

    wavelets, origin = None, settings.origin
    interval = recording.seconds and recording.seconds * intervals[0]
    if settings.ricker:
        wavelets = _ricker(path, settings.ricker, interval)[None]
        origin = wavelets.shape[1] // 2 if origin is None else origin
    elif settings.wavelet:
        wavelets, origin = _read_wavelets(settings.wavelet, rows, len(recording.names), interval), origin or 0
    taps = settings.wavelet_length or 0 if wavelets is None else wavelets.shape[1]
    if not 1 <= taps <= MOST_TAPS:
        raise ValueError(
            f"the wavelet's length (--wavelet-length) must be from 1 to {MOST_TAPS:,} samples, not {taps:,}"
        )
    if wavelets is None and taps > len(window):
        raise ValueError(
            f"{path}: --wavelet-length {taps} is more than the {len(window)} samples of each of its {len(rows)} traces"
        )
    if isinstance(origin, int) and not 0 <= origin < taps:
        raise ValueError(f"--origin must be from 0 to {taps - 1}, not {origin}")
    return Job(path, folder, recording, rows, window, taps, wavelets, origin)


def _ricker(path: Path, hertz: float, interval: float | None) -> np.ndarray:
    if not interval:
        raise ValueError(f"{path}: --ricker needs a sample interval, which the file does not give; pass --sample-rate")
    if not 3 / MOST_TAPS < hertz * interval < 0.5:
        raise ValueError(f"--ricker must lie between {3 / MOST_TAPS / interval:g} and {0.5 / interval:g} Hz for {path}")
    return ricker(hertz * interval)


def _read_wavelets(path: Path, rows: np.ndarray, count: int, interval: float | None) -> np.ndarray:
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
    return wavelets
