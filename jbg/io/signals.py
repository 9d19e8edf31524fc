"""Sampled signals with a rate of their own: WAV through libsndfile, and Axon's ABF through pyABF."""

import io
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np

from jbg import extras
from jbg.io import arrays
from jbg.io.recording import Layout, Recording, Result, numbered, padded

_UNKNOWN_SIZE = 0x7FFF0000  # A writer that cannot go back, as into a pipe, declares 0 or at least this.
_BLOCK = 1 << 16


def read_wav(path: Path, _: Layout) -> Recording:
    """Each channel is a trace, with full scale at ±1."""
    soundfile = extras.require("soundfile", "reading WAV")
    with path.open("rb") as file:
        start = file.read(28)
    info = soundfile.info(path)
    # libsndfile reads what there is of a short file, and says so only in its log, if at all.
    declared = re.search(r"^data *: *(\d+) \(should be", info.extra_info, re.M)
    short_rf64 = start[:4] == b"RF64" and struct.unpack("<q", start[20:28])[0] + 8 > path.stat().st_size
    if short_rf64 or (declared and 0 < int(declared[1]) < _UNKNOWN_SIZE):
        raise ValueError("the file is cut short")
    source: Any = path
    if not info.frames:  # libsndfile takes a size of 0 at its word, but reads a larger one to the file's end.
        source = io.BytesIO(path.read_bytes().replace(b"data\0\0\0\0", b"data\xff\xff\xff\x7f", 1))
    sound = soundfile.SoundFile(source)

    def load(rows: np.ndarray) -> np.ndarray:
        sound.seek(0)
        return np.hstack([block.T[rows] for block in sound.blocks(_BLOCK, always_2d=True)])

    def save(target: Path, result: Result) -> None:
        soundfile.write(target, result.signal.T, info.samplerate, "FLOAT")

    return Recording(numbered(info.channels), sound.frames, load, save, 0.0, 1 / info.samplerate, "s", 1.0)


def read_abf(path: Path, _: Layout) -> Recording:
    """Each sweep of each channel is a trace. pyABF writes only 16 bits, so the signal is NPZ."""
    pyabf = extras.require("pyabf", "reading ABF")
    abf = pyabf.ABF(path, loadData=False)
    if path.stat().st_size < abf.dataByteStart + abf.dataPointCount * abf.dataPointByteSize:
        raise ValueError("the file is cut short")
    traces = {}
    for channel in abf.channelList:
        for sweep in abf.sweepList:
            abf.setSweep(sweep, channel)
            traces[f"channel {channel} sweep {sweep}"] = abf.sweepY
    names = list(traces)
    length = max(map(len, traces.values()))
    # pyABF's public rate is rounded down to whole hertz.
    first_version = abf.abfVersion["major"] == 1
    microseconds = (
        abf._headerV1.fADCSampleInterval * abf.channelCount
        if first_version
        else abf._protocolSection.fADCSequenceInterval
    )

    def load(rows: np.ndarray) -> np.ndarray:
        return padded([traces[names[row]] for row in rows], length)

    def save(target: Path, result: Result) -> None:
        time = recording.times(0, result.first + np.arange(result.signal.shape[1]))
        signals = {names[row]: signal for row, signal in zip(result.rows, result.signal, strict=True)}
        arrays.write_npz(target, {"time": time} | signals)

    recording = Recording(names, length, load, save, 0.0, microseconds / 1e6, "s", 1.0, signal_suffix=".npz")
    return recording
