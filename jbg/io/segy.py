"""SEG-Y, and SU, which is its traces alone. Both are mapped as NumPy records.

segyio 1.9 miscounts the traces of revision 2, trusts fields that older revisions left free, and stops SU at 32,767
samples. The tests still check against it.
"""

import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jbg.io.recording import Layout, Recording, Result, in_place, numbered

_IBM_FLOAT, _IEEE_FLOAT = 1, 5
_NUMBERS = {1: "u4", 2: "i4", 3: "i2", 5: "f4", 6: "f8", 8: "i1", 9: "i8", 10: "u4", 11: "u2", 12: "u8", 16: "u1"}
_FILE_HEADER, _TEXT_HEADER, _TRACE_HEADER = 3600, 3200, 240
# Each field's type, and its offset in a trace's header.
_FIELDS = {"code": ("i2", 28), "delay": ("i2", 108), "length": ("u2", 114), "interval": ("u2", 116)}
_FIELDS["scalar"] = ("i2", 214)
# Trace identification codes: dead, dummy, and the auxiliary channels of the recorder, the guns and the vibrator.
_NOT_DATA = (*range(2, 11), *range(18, 22))
_DEPTH = (25, 130)  # in SEG-Y's revision 2, and in SU
_SCALARS = (10, 100, 1000, 10_000)


class _Frame(NamedTuple):
    """Where a file's traces are, in bytes, and how they are stored."""

    order: str
    start: int
    stop: int
    header: int
    length: int
    number_format: int

    @property
    def dtype(self) -> np.dtype:
        fields = _FIELDS | {"samples": (f"({self.length},){_NUMBERS[self.number_format]}", self.header)}
        placed: Any = {name: (self.order + kind, offset) for name, (kind, offset) in fields.items()}
        return np.dtype(placed)

    @property
    def fits(self) -> bool:
        return self.length > 0 and self.stop > self.start and (self.stop - self.start) % self.dtype.itemsize == 0

    def traces(self, path: Path) -> np.ndarray:
        return np.memmap(path, self.dtype, "r", self.start, (self.stop - self.start) // self.dtype.itemsize)


def read_segy(path: Path, _: Layout) -> Recording:
    """The signal keeps every header and every trace, as IEEE floats, with zeros where it was not asked for."""
    order = "<" if _field(path, ">B", 3225) else ">"

    def field(kind: str, byte: int) -> Any:
        return _field(path, order + kind, byte)

    revision = max(field("B", 3501), field("B", 3502))
    revision = revision if revision <= 2 else 0
    frame = _segy_frame(path, order, field, revision)
    if not frame.fits and _lengths_differ(path, frame):
        raise ValueError("its traces differ in length, which jbg cannot read; export them at one length")
    if not frame.fits:
        raise ValueError(f"it is cut short: its size does not fit traces of {frame.length} samples")
    traces = frame.traces(path)
    # Before revision 1 the scalar's bytes were free for any use.
    sizes = np.abs(traces["scalar"])
    defined = np.isin(sizes, _SCALARS) & (revision > 0)
    scalar = np.where(defined, traces["scalar"], 1)
    starts = traces["delay"] * np.maximum(scalar, 1.0) / np.maximum(-scalar, 1)
    # Past 32,767 an interval may be a negative number that means none, so a smaller one comes first.
    intervals = sorted([field("H", 3217), int(traces["interval"][0])], key=lambda interval: interval > 32767)
    exact = field("d", 3273) if revision == 2 else 0
    return _recording(path, frame, starts, next((value for value in (exact, *intervals) if 0 < value < np.inf), 0))


def read_su(path: Path, _: Layout) -> Recording:
    """SU does not say its byte order. The wrong one misfits the file's size, or makes numbers of wild sizes."""
    size = path.stat().st_size
    frames = [_Frame(order, 0, size, _TRACE_HEADER, _field(path, f"{order}H", 115), _IEEE_FLOAT) for order in "><"]
    frames = [frame for frame in frames if frame.fits and np.all(frame.traces(path)["length"][:100] == frame.length)]
    if not frames:
        raise ValueError("its size does not fit traces of one length in either byte order: is it cut short, or not SU?")

    @np.errstate(invalid="ignore")
    def wildness(frame: _Frame) -> tuple[int, bool]:
        traces = frame.traces(path)
        sizes = np.abs(traces["samples"][:: -(-len(traces) // 16)].astype(float))
        return np.sum((sizes != 0) & ~((sizes > 1e-25) & (sizes < 1e25))), traces["interval"][0] % 25 != 0

    frame = min(frames, key=wildness)
    traces = frame.traces(path)
    return _recording(path, frame, traces["delay"].astype(float), int(traces["interval"][0]))


def _field(path: Path, kind: str, byte: int) -> Any:
    """The value at a byte, counted from 1 as the standard does; or 0 past the end."""
    with path.open("rb") as file:
        file.seek(byte - 1)
        return struct.unpack_from(kind, file.read(8).ljust(8, b"\0"))[0]


def _segy_frame(path: Path, order: str, field: Callable[[str, int], Any], revision: int) -> _Frame:
    number_format = field("H", 3225)
    if not 1 <= number_format <= 16:
        raise ValueError("it is not SEG-Y: its header names no number format")
    if number_format not in _NUMBERS:
        raise ValueError(f"it has number format {number_format}, which jbg cannot read; export it as IEEE floats")
    texts = field("h", 3505)
    start = _FILE_HEADER + _TEXT_HEADER * (_count_of_texts(path) if texts == -1 and revision else max(texts, 0))
    length = field("H", 3221) or field("H", start + 115)
    frame = _Frame(order, start, path.stat().st_size, _TRACE_HEADER, length, number_format)
    if revision < 2:
        return frame
    # Revision 2.0 counts the trace header's extensions in four bytes, and 2.1 in the first two.
    extensions = field("H", 3507) or (0 if min(field("B", 3501), field("B", 3502)) else field("H", 3509))
    return frame._replace(
        start=field("Q", 3521) or start,
        stop=frame.stop - _TEXT_HEADER * max(field("i", 3529), 0),
        header=_TRACE_HEADER * (1 + extensions),
        length=field("I", 3269) or length,
    )


def _count_of_texts(path: Path) -> int:
    """Extended text headers of no stated count end with one that says so, in ASCII or in EBCDIC."""
    with path.open("rb") as file:
        file.seek(_FILE_HEADER)
        for count, text in enumerate(iter(partial(file.read, _TEXT_HEADER), b""), 1):
            if "endtext" in (text.decode("latin-1") + text.decode("cp037")).lower():
                return count
    raise ValueError("its extended text headers have neither a count nor an EndText stanza")


def _lengths_differ(path: Path, frame: _Frame) -> bool:
    """Whether the traces' own lengths lead exactly to the end of the file."""
    place = frame.start
    while place < frame.stop and (length := _field(path, f"{frame.order}H", place + 115)):
        place += frame._replace(length=length).dtype.itemsize
    return place == frame.stop > frame.start


def _from_ibm(words: np.ndarray) -> np.ndarray:
    """A sign, a power of 16 in excess of 64, and a fraction of 24 bits."""
    power = (words >> 24 & 127).astype(int) - 64
    return np.where(words >> 31, -1, 1) * np.ldexp((words & 0xFFFFFF).astype(float), 4 * power - 24)


def _recording(path: Path, frame: _Frame, starts: np.ndarray, microseconds: float) -> Recording:
    """Dead and auxiliary traces keep their numbers, and have no samples."""
    traces = frame.traces(path)
    dead = np.isin(traces["code"], _NOT_DATA)
    dead &= not dead.all()  # Then the field has some other use.

    def load(rows: np.ndarray) -> np.ndarray:
        samples = traces["samples"][rows]
        samples = _from_ibm(samples) if frame.number_format == _IBM_FLOAT else samples
        return np.where(dead[rows, None], np.nan, samples.astype(float))

    def save(target: Path, result: Result) -> None:
        places = {row: index for index, row in enumerate(result.rows.tolist())}
        with path.open("rb") as source, target.open("wb") as copy:
            preamble = bytearray(source.read(frame.start))
            if preamble:
                struct.pack_into(f"{frame.order}H", preamble, 3224, _IEEE_FLOAT)
            copy.write(preamble)
            for row in range(len(traces)):
                signal = in_place(result, places[row], frame.length) if row in places else np.zeros(frame.length)
                copy.write(source.read(traces.itemsize)[: frame.header] + signal.astype(f"{frame.order}f4").tobytes())
            copy.write(source.read())

    unit: tuple = ("depth", None) if np.isin(traces["code"], _DEPTH).any() else ("ms", 1e-3)
    axis: tuple = (starts, microseconds / 1000, *unit) if microseconds else ()
    return Recording(numbered(len(traces)), frame.length, load, save, *axis)
