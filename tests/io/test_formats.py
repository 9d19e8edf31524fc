import sys

import numpy as np
import obspy
import pytest
import segyio
import soundfile

from jbg import io
from jbg.io.recording import Result

TRACES = np.random.default_rng(0).integers(-900, 900, (3, 1024)).astype(np.float32)


def everything(recording):
    return recording.load(np.arange(len(recording.names)))


def write(path, endian="big"):
    if path.suffix == ".npy":
        np.save(path, TRACES.astype(">i2"))
    elif path.suffix == ".npz":
        np.savez(path, time=np.arange(1024) / 500, first=TRACES[0], file_2=TRACES[1:], gain=3)
    elif path.suffix == ".wav":
        soundfile.write(path, TRACES.T, 500, "FLOAT")
    elif path.suffix in (".mseed", ".sac"):
        stream = obspy.Stream([obspy.Trace(row, {"delta": 0.002, "channel": str(i)}) for i, row in enumerate(TRACES)])
        stream[: 1 if path.suffix == ".sac" else 3].write(str(path), path.suffix[1:].upper())
    else:
        spec = segyio.spec()
        spec.samples, spec.tracecount, spec.endian = 2 * np.arange(1024), 3, endian
        spec.format = 3 if path.suffix == ".sgy" else 5
        with segyio.create(str(path), spec) as file:
            for row, trace in enumerate(TRACES):
                file.header[row] = {
                    segyio.su.cdp: 40 + row,
                    segyio.su.delrt: 100,
                    segyio.su.dt: 2000,
                    segyio.su.ns: 1024,
                }
                file.trace[row] = trace.astype(file.dtype)
        if path.suffix == ".su":
            path.write_bytes(path.read_bytes()[3600:])
    return path


FILES = [(name, "big") for name in ("a.npy", "a.npz", "a.wav", "a[1].mseed", "a.sac", "a.sgy", "a.su")]
FILES += [("a.sgy", "little"), ("a.su", "little")]


@pytest.mark.parametrize(("name", "endian"), FILES)
def test_each_format_is_read_and_written_back(tmp_path, name, endian):
    recording = io.read(write(tmp_path / name, endian))
    rows = np.arange(len(recording.names))
    np.testing.assert_array_equal(everything(recording), TRACES[: 1 if name == "a.sac" else 3])
    assert (
        recording.seconds is None
        if name == "a.npy"
        else recording.intervals[0] * recording.seconds == pytest.approx(0.002)
    )
    recording.save(tmp_path / f"out{name}", Result(TRACES[rows] / 8.0, rows, 0))
    np.testing.assert_array_equal(everything(io.read(tmp_path / f"out{name}")), TRACES[rows] / 8)


@pytest.mark.parametrize("endian", ["big", "little"])
def test_segy_keeps_its_headers_byte_for_byte(tmp_path, endian):
    before = bytearray(write(tmp_path / "a.sgy", endian).read_bytes())
    before[3300:3304] = before[3600 + 232 : 3600 + 236] = b"mine"  # unassigned bytes
    (tmp_path / "a.sgy").write_bytes(before)
    recording = io.read(tmp_path / "a.sgy")
    recording.save(tmp_path / "b.sgy", Result(np.full((1, 10), 0.5), np.array([1]), 20))
    after = (tmp_path / "b.sgy").read_bytes()
    before[3224:3226] = (5).to_bytes(2, endian)
    assert after[:3840] == before[:3840]
    assert list(zip(*np.nonzero(everything(io.read(tmp_path / "b.sgy"))), strict=True)) == [
        (1, k) for k in range(20, 30)
    ]
    assert recording.times(1, 20) == 140


@pytest.mark.parametrize(("name", "endian"), FILES)
@pytest.mark.parametrize("damage", [lambda data: data[:-700], lambda data: b"not this format\n" * 400])
def test_a_truncated_or_wrong_file_is_refused(tmp_path, name, endian, damage):
    path = write(tmp_path / name, endian)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=path.suffix):
        io.read(path)


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_nothing_is_unpickled(tmp_path, save):
    path = tmp_path / ("a.npy" if save is np.save else "a.npz")
    save(path, np.array([{"a": 1}, None]))
    with pytest.raises(ValueError, match="(?i)object"):
        io.read(path)


def test_ibm_floats_are_what_segyio_reads(tmp_path):
    traces = (TRACES * 10.0 ** np.random.default_rng(0).uniform(-20, 20, TRACES.shape)).astype(np.float32)
    segyio.tools.from_array2D(str(tmp_path / "a.sgy"), traces, format=1)
    with segyio.open(tmp_path / "a.sgy") as file:
        np.testing.assert_array_equal(everything(io.read(tmp_path / "a.sgy")), file.trace.raw[:])


def test_a_missing_extra_gives_the_install_command(tmp_path, monkeypatch):
    path = write(tmp_path / "a.wav")
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[all\]"'):
        io.read(path)


def test_real_files_decode_to_their_known_contents(data):
    f3 = everything(io.read(data / "segy/f3.sgy"))
    assert (f3.shape, f3.sum()) == ((414, 75), 780251)
    for path in [data / "segy/f3-lsb.sgy", *data.glob("segy/Format*")]:
        recording = io.read(path)
        np.testing.assert_array_equal(everything(recording), f3)
        np.testing.assert_array_equal(recording.times(0, [0, 1]), [4, 8])
    for path in data.glob("segy/small*.su"):
        assert everything(io.read(path)).sum() == pytest.approx(4025.306)
    assert io.read(data / "segy/delay-scalar.sgy").times(0, 0) == 1000
    assert [io.read(path).interval for path in sorted(data.glob("segy/interval*"))] == [4, 2]
    assert everything(io.read(data / "pb01.mseed")).shape == (39, 2701)
    assert everything(io.read(data / "small_stack.su")).shape == (20, 200)
