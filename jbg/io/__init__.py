"""Read traces from the files that people have, and write a signal back in the same format."""

import importlib
from pathlib import Path

from jbg.io.recording import Recording

__all__ = ["SUFFIXES", "Recording", "read"]

_READERS = {
    ("tables", "read"): (".csv", ".tsv", ".txt", ".dat", ".asc"),
    ("arrays", "read_npy"): (".npy",),
    ("arrays", "read_npz"): (".npz",),
    ("arrays", "read_wav"): (".wav",),
    ("seismic", "read_segy"): (".sgy", ".segy"),
    ("seismic", "read_su"): (".su",),
    ("seismic", "read_sac"): (".sac",),
    ("seismic", "read_miniseed"): (".mseed", ".miniseed", ".msd", ".ms"),
}
SUFFIXES = {suffix: reader for reader, suffixes in _READERS.items() for suffix in suffixes}


def read(path: str | Path) -> Recording:
    """Open a file by its suffix. Any fault in it is a ValueError that names the file and the cause."""
    path = Path(path)
    if not path.is_file():
        raise ValueError(f"{path}: no such file")
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"{path}: cannot tell the format; the name must end in one of {' '.join(SUFFIXES)}")
    if path.stat().st_size == 0:
        raise ValueError(f"{path}: the file is empty")
    module, name = SUFFIXES[path.suffix.lower()]
    try:
        recording = getattr(importlib.import_module(f"jbg.io.{module}"), name)(path)
    except ImportError:
        raise
    except Exception as error:  # The libraries raise many types for a damaged file, bare Exception included.
        raise ValueError(f"{path}: {error or type(error).__name__}") from error
    if not recording.names or not recording.length:
        raise ValueError(f"{path}: it holds no samples")
    return recording
