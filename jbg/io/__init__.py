"""Read traces from the files that people have, and write a signal back in the same format."""

import dataclasses
import importlib
import math
from pathlib import Path

from jbg.io.recording import POSIX_SECONDS, Layout, Recording

__all__ = ["SUFFIXES", "Recording", "read"]

_TABLE_OPTIONS = ("time_column", "traces_in", "header", "day_first")
_ARCHIVE_OPTIONS = ("time_column", "traces_in", "array")
# Each reader's module and name, its suffixes, and the options that it takes.
_READERS = {
    ("tables", "read", _TABLE_OPTIONS): (".csv", ".tsv", ".txt", ".dat", ".asc", ".lvm"),
    ("arrays", "read_npy", ("traces_in",)): (".npy",),
    ("arrays", "read_npz", _ARCHIVE_OPTIONS): (".npz",),
    ("arrays", "read_mat", _ARCHIVE_OPTIONS): (".mat",),
    ("arrays", "read_hdf5", _ARCHIVE_OPTIONS): (".h5", ".hdf5", ".hdf"),
    ("signals", "read_wav", ()): (".wav",),
    ("signals", "read_abf", ()): (".abf",),
    ("segy", "read_segy", ()): (".sgy", ".segy"),
    ("segy", "read_su", ()): (".su",),
    ("seismograms", "read_sac", ()): (".sac",),
    ("seismograms", "read_miniseed", ()): (".mseed", ".miniseed", ".msd", ".ms"),
}
SUFFIXES = {suffix: reader for reader, suffixes in _READERS.items() for suffix in suffixes}
_RADAR = (".dzt", ".dt1")


def read(
    path: str | Path,
    *,
    time_column: str | int | None = None,
    traces_in: str | None = None,
    array: str | None = None,
    sample_rate: float | None = None,
    header: bool | None = None,
    day_first: bool | None = None,
) -> Recording:
    """Open a file by its suffix. Any fault in it is a ValueError that names the file and the cause.

    Args:
        path: The file. The other arguments are needed only where an error asks for them.
        time_column: The axis: a column's name or number from 0, an array's name, or "none".
        traces_in: "rows" or "columns".
        array: The array that holds the traces.
        sample_rate: In hertz. It overrules the file's own axis.
        header: Whether a table's first row names its columns.
        day_first: Whether 03/04/2024 is in April.
    """
    path = Path(path)
    layout = Layout(None if time_column is None else str(time_column), traces_in, array, header, day_first)
    if traces_in not in (None, "rows", "columns"):
        raise ValueError(f"--traces-in must be rows or columns, not {traces_in!r}")
    if sample_rate is not None and not 0 < sample_rate < math.inf:
        raise ValueError(f"--sample-rate must be a positive number, not {sample_rate}")
    try:
        recording = _opened(path, layout)
    except ImportError:
        raise
    except Exception as error:  # The libraries raise many types for a damaged file, bare Exception included.
        raise ValueError(f"{path}: {str(error) or type(error).__name__}") from error
    return recording if sample_rate is None else _at_rate(recording, sample_rate)


def _opened(path: Path, layout: Layout) -> Recording:
    suffix = path.suffix.lower()
    if not path.is_file():
        raise ValueError("no such file")
    if suffix in _RADAR:
        raise ValueError("jbg has no reader for this radar format; export it as SEG-Y, and pass --sample-rate")
    if suffix not in SUFFIXES:
        raise ValueError(f"cannot tell the format; the name must end in one of {' '.join(SUFFIXES)}")
    if path.stat().st_size == 0:
        raise ValueError("the file is empty")
    module, name, options = SUFFIXES[suffix]
    for option, value in layout._asdict().items():
        if value not in (None, "none") and option not in options:
            raise ValueError(f"--{option.replace('_', '-')} does not apply to this format")
    recording = getattr(importlib.import_module(f"jbg.io.{module}"), name)(path, layout)
    if not recording.names or not recording.length:
        raise ValueError("it holds no samples")
    return recording


def _at_rate(recording: Recording, hertz: float) -> Recording:
    """A date stays. Any other start was in the unit that is overruled, so it keeps its length in samples."""
    dated = recording.unit == POSIX_SECONDS
    start = recording.start if dated else recording.start / recording.interval / hertz * bool(recording.seconds)
    unit = recording.unit if dated else "s"
    return dataclasses.replace(recording, start=start, interval=1 / hertz, unit=unit, seconds=1.0, positions=None)
