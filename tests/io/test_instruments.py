"""What instruments and other programs put in binary files."""

import struct
import zipfile

import h5py
import numpy as np
import obspy
import pytest
import scipy.io
import soundfile
from pyabf import abfWriter

from jbg import io
from jbg.io.recording import POSIX_SECONDS
from tests.io.test_formats import TRACES, everything, write


def step(recording):
    return np.diff(recording.times(0, [0, 1]))[0] * recording.seconds


def patched(path, *fields):
    """Each field is a byte counted from 1, a format and a value."""
    data = bytearray(path.read_bytes())
    for byte, form, value in fields:
        struct.pack_into(f">{form}", data, byte - 1, value)
    path.write_bytes(data)
    return path


def write_matlab_7_3(path, arrays):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in arrays.items():
            file[name] = np.atleast_2d(array).T
            file[name].attrs["MATLAB_class"] = np.bytes_("char" if name == "note" else "double")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


@pytest.mark.parametrize("save", [scipy.io.savemat, write_matlab_7_3])
def test_matlab_s_traces_are_its_one_large_array_s_columns(tmp_path, save):
    path = tmp_path / "a.mat"
    note = "x" * 40 if save is scipy.io.savemat else np.full(40, 120, np.uint16)
    save(path, {"scan": TRACES.T, "fs": 500.0, "speeds": [1.0, 2, 3], "note": note})
    np.testing.assert_array_equal(everything(io.read(path)), TRACES)
    assert step(io.read(path)) == 0.002
    save(path, {"scan": TRACES, "other": TRACES[0]})
    with pytest.raises(ValueError, match=r"scan \(3, 1024\).*--array NAME"):
        io.read(path)
    with pytest.raises(ValueError, match="--traces-in"):
        io.read(path, array="scan")
    np.testing.assert_array_equal(everything(io.read(path, array="scan", traces_in="rows")), TRACES)


def test_structs_and_groups_are_searched_and_the_times_say_which_way_traces_run(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"run": {"y": TRACES, "time_us": 2.0 * np.arange(1024), "who": "lab"}})
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["run/y"] = TRACES.T
        file["run/t"] = 2.0 * np.arange(1024)
        file["run/t"].attrs["units"] = "us"
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file["run/y"] = TRACES
        file["run/y"].attrs["sampling_rate"] = 5e5
    for name in ("a.mat", "a.h5", "b.h5"):
        np.testing.assert_array_equal(everything(io.read(tmp_path / name)), TRACES)
        assert step(io.read(tmp_path / name)) == pytest.approx(2e-6)


@pytest.mark.parametrize("start", [np.timedelta64(0, "ms"), np.datetime64("2024-01-01", "ms")])
def test_numpy_s_times_keep_their_unit(tmp_path, start):
    np.savez(tmp_path / "a.npz", t=start + np.timedelta64(4, "ms") * np.arange(1024), y=TRACES.T)
    recording = io.read(tmp_path / "a.npz")
    np.testing.assert_array_equal(everything(recording), TRACES)
    assert step(recording) == pytest.approx(0.004, rel=1e-3)
    assert (recording.unit == POSIX_SECONDS) == isinstance(start, np.datetime64)


def test_an_archive_that_inflates_too_far_is_refused_before_it_does(tmp_path, monkeypatch):
    monkeypatch.setattr("jbg.io.arrays.MOST_INFLATION", 10**6)
    zeros = np.zeros(200_000)
    np.savez_compressed(tmp_path / "a.npz", y=zeros)
    scipy.io.savemat(tmp_path / "a.mat", {"inside": {"y": zeros}}, do_compression=True)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("y", (10**6, 10**6), float, chunks=(10, 10))
    monkeypatch.setattr(zipfile.ZipExtFile, "read", None)
    for name in ("a.npz", "a.mat", "a.h5"):
        with pytest.raises(ValueError, match="unpacks to"):
            io.read(tmp_path / name)


def test_axon_s_sweeps_are_traces(tmp_path):
    abfWriter.writeABF1(TRACES / 100, str(tmp_path / "a.abf"), 30_000)
    recording = io.read(tmp_path / "a.abf")
    np.testing.assert_allclose(everything(recording), TRACES / 100, atol=1e-3)
    assert step(recording) == pytest.approx(1 / 30_000, rel=1e-6)


@pytest.mark.parametrize("hertz", [400e3, 2.5e6, 100])
@pytest.mark.parametrize("version", [6, 7])
def test_sac_keeps_its_interval(tmp_path, hertz, version):
    path = tmp_path / "a.sac"
    obspy.Trace(TRACES[0], {"sampling_rate": hertz, "starttime": "2024-01-01"}).write(str(path), "SAC", byteorder=">")
    path.write_bytes(patched(path, (305, "i", version)).read_bytes() + bytes(176 * (version == 7)))
    np.testing.assert_array_equal(everything(io.read(path)), TRACES[:1])
    assert step(io.read(path)) == pytest.approx(1 / hertz, rel=1e-4)


def test_overlapping_segments_are_one_trace_and_a_warning_is_no_refusal(tmp_path):
    parts = [obspy.Trace(TRACES[0, a:b], {"starttime": a}) for a, b in [(0, 600), (500, 1024), (100, 200)]]
    obspy.Stream(parts).write(str(tmp_path / "a.mseed"), "MSEED", reclen=512)
    np.testing.assert_array_equal(everything(io.read(tmp_path / "a.mseed")), TRACES[:1])
    np.testing.assert_array_equal(everything(io.read(patched(tmp_path / "a.mseed", (40, "B", 5)))), TRACES[:1])
    (tmp_path / "b.mseed").write_bytes(b"MS\x03" + bytes(200))
    with pytest.raises(ValueError, match="miniSEED 3"):
        io.read(tmp_path / "b.mseed")


@pytest.mark.parametrize(
    ("fields", "start", "interval"),
    [
        ([(3217, "H", 40_000), (3600 + 117, "H", 40_000)], 100, 40),
        ([(3501, "H", 0x200), (3273, "d", 0.125)], 100, 0.000125),
        ([(3501, "H", 0), (3600 + 215, "h", 10)], 100, 2),
        ([(3501, "H", 0x100), (3600 + 215, "h", 1234)], 100, 2),
        ([(3501, "H", 0x100), (3600 + 215, "h", -10)], 10, 2),
        ([(3501, "H", 0x1000), (3269, "i", 77), (3273, "d", 5.0)], 100, 2),
    ],
)
def test_segy_s_fields_count_only_in_the_revisions_that_have_them(tmp_path, fields, start, interval):
    recording = io.read(patched(write(tmp_path / "a.sgy"), *fields))
    np.testing.assert_array_equal(everything(recording), TRACES)
    assert (recording.times(0, 0), recording.interval) == (start, interval)


def test_segy_s_extensions_and_dead_traces_are_not_data(tmp_path):
    path = patched(write(tmp_path / "a.sgy"), (3501, "H", 0x200), (3505, "h", -1), (3507, "i", 1), (3529, "i", 1))
    data = patched(path, (3600 + 2288 + 29, "h", 2)).read_bytes()
    texts = b"".join(text.ljust(3200).encode("cp037") for text in ("notes", "((SEG: EndText))"))
    records = (data[place : place + 2288] for place in range(3600, len(data), 2288))
    path.write_bytes(
        data[:3600] + texts + b"".join(one[:240] + b"x" * 240 + one[240:] for one in records) + bytes(3200)
    )
    expected = np.where([[False], [True], [False]], np.nan, TRACES)
    recording = io.read(path)
    np.testing.assert_array_equal(everything(recording), expected)
    recording.save(tmp_path / "b.sgy", io.recording.Result(TRACES, np.arange(3), 0))
    np.testing.assert_array_equal(everything(io.read(tmp_path / "b.sgy")), expected)
    assert step(io.read(path, sample_rate=5e9)) == pytest.approx(2e-10, rel=1e-9, abs=0)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("length", [514, 40_000])
def test_su_of_whole_numbers_and_any_length_has_its_byte_order_found(tmp_path, order, length):
    traces = np.resize(TRACES, (3, length))
    header = bytes(114) + struct.pack(f"{order}HH", length, 4000) + bytes(122)
    (tmp_path / "a.su").write_bytes(b"".join(header + trace.astype(f"{order}f4").tobytes() for trace in traces))
    np.testing.assert_array_equal(everything(io.read(tmp_path / "a.su")), traces)


@pytest.mark.parametrize("size", [0xFFFFFFFF, 0x7FFFFFFF, 0])
def test_wav_from_a_pipe_is_whole_and_a_short_rf64_is_not(tmp_path, size):
    path = tmp_path / "a.wav"
    soundfile.write(path, TRACES.T.astype(np.int16), 500)
    data = bytearray(path.read_bytes())
    data[4:8] = data[40:44] = struct.pack("<I", size)
    path.write_bytes(data)
    np.testing.assert_array_equal(everything(io.read(path)), TRACES / 32768)
    soundfile.write(path, TRACES.T.astype(np.int16), 500, format="RF64")
    assert io.read(path).length == 1024
    path.write_bytes(path.read_bytes()[:-600])
    with pytest.raises(ValueError, match="cut short"):
        io.read(path)
