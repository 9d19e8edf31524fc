"""NPY, NPZ and WAV. Nothing is ever unpickled."""

import zipfile
from pathlib import Path

import numpy as np

from jbg import extras
from jbg.io.recording import Recording, Result, numbered, padded


def read_npy(path: Path) -> Recording:
    """Samples are on the last axis, once axes of length 1 are dropped."""
    array = np.lib.format.open_memmap(path, mode="r")
    traces = _traces("the array", array)

    def save(path: Path, result: Result) -> None:
        whole = result.signal.size == array.size
        np.save(path, result.signal.reshape(array.shape) if whole else result.signal)

    def load(rows: np.ndarray) -> np.ndarray:
        return traces[np.unravel_index(rows, traces.shape[:-1])].astype(float)

    return Recording(numbered(traces.size // max(traces.shape[-1], 1)), traces.shape[-1], load, save)


def read_npz(path: Path) -> Recording:
    """Every numeric array holds traces, but for scalars and an evenly spaced one named `time` or `t`."""
    if not zipfile.is_zipfile(path):
        raise ValueError("it is not an NPZ archive, or it is cut short")
    with np.load(path, allow_pickle=False) as archive:
        arrays = {name: array for name, array in archive.items() if array.size > 1 and array.dtype.kind not in "SU"}
    axis = {}
    for name in [
        name for name in arrays if name.lower() in ("time", "t") and arrays[name].ndim == 1 and len(arrays) > 1
    ]:
        time = arrays.pop(name).astype(float)
        interval = (time[-1] - time[0]) / (len(time) - 1)
        if not np.all(np.abs(np.diff(time) - interval) < interval / 2):
            raise ValueError(f"{name!r} does not rise in even steps")
        axis = {"start": time[0], "interval": interval, "unit": "s", "seconds": 1.0}
    names, traces = [], []
    for name, array in arrays.items():
        rows = _traces(repr(name), array)
        rows = rows.reshape(-1, rows.shape[-1])
        names += [name] if len(rows) == 1 else [f"{name}[{row}]" for row in range(len(rows))]
        traces += list(rows)
    length = max(map(len, traces), default=0)

    def save(path: Path, result: Result) -> None:
        by_array: dict[str, list[np.ndarray]] = {}
        for row, signal in zip(result.rows, result.signal, strict=True):
            name = names[row] if names[row] in arrays else names[row].rpartition("[")[0]
            by_array.setdefault(name, []).append(signal[: max(len(traces[row]) - result.first, 0)])
        with zipfile.ZipFile(path, "w") as archive:  # np.savez would take a name like "file" for its own argument
            for name, rows in by_array.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(
                        member,
                        np.reshape(rows, arrays[name].shape)
                        if np.size(rows) == arrays[name].size
                        else np.squeeze(rows),
                    )

    return Recording(names, length, lambda rows: padded([traces[row] for row in rows], length), save, **axis)


def read_wav(path: Path) -> Recording:
    """Each channel is a trace, with full scale at ±1."""
    soundfile = extras.require("soundfile", "reading WAV")
    with path.open("rb") as file, soundfile.SoundFile(file) as sound:
        # libsndfile reads what there is of a short file, and says so only in its log.
        if any(line.startswith("data") and "should be" in line for line in sound.extra_info.splitlines()):
            raise ValueError("the file is cut short")
        channels, rate = sound.read(always_2d=True).T, sound.samplerate

    def save(path: Path, result: Result) -> None:
        soundfile.write(path, result.signal.T, rate, "FLOAT")

    return Recording(numbered(len(channels)), channels.shape[1], channels.__getitem__, save, 0.0, 1 / rate, "s", 1.0)


def _traces(name: str, array: np.ndarray) -> np.ndarray:
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} holds {array.dtype}, not real numbers")
    return np.atleast_2d(array.squeeze())
