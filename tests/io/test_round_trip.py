"""Whatever the command writes, it reads back unchanged."""

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
from pyabf import abfWriter

from jbg import io
from jbg.cli import wavelets
from jbg.io.recording import Result
from tests.io.test_formats import TRACES, everything, write

NAMES = ["a", "=b", "7", "0", "1", "left µV", "x, y", 'say "hi"', "NaN", "-3.5", "2024-01-01", "a;b"]
COUNT = np.arange(1024)
AXES = [
    {},
    {"time": COUNT / 3},
    {"Time (ps)": COUNT * 1.0},
    {"sample": COUNT + 5},
    {"Wavenumber (1/cm)": 4000 - 2 * COUNT - COUNT**2 / 1000},
    {"time_min": np.cumsum(1 + TRACES[0].astype(float) / 3000)},
    {"when": pd.date_range("1999-01-01", periods=1030, freq="250ms").delete(range(9, 15))},
    {"clock": pd.date_range("1999-01-01 23:50", periods=1024, freq="s").strftime("%H:%M:%S")},
]


def written(path, rng):
    if path.suffix in (".csv", ".txt"):
        axis = AXES[rng.integers(len(AXES))]
        names = ["first", *rng.choice(NAMES, 2, replace=False)]
        table = pd.DataFrame(axis | dict(zip(names, TRACES, strict=True)))
        table.to_csv(
            path, index=False, header=bool(axis) or rng.random() < 0.7, sep="," if path.suffix == ".csv" else "\t"
        )
    elif path.suffix == ".mat":
        scipy.io.savemat(path, {"run": {"y": TRACES.T} | [{}, {"fs": 300.0}, {"t_us": COUNT / 2}][rng.integers(3)]})
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.update({"run/y": TRACES} | [{}, {"fs": 300.0}, {"run/time_ms": COUNT / 2}][rng.integers(3)])
    elif path.suffix == ".abf":
        abfWriter.writeABF1(TRACES, str(path), 20_000)
    else:
        write(path, rng.choice(["big", "little"]))
    return path


@pytest.mark.parametrize("suffix", ["csv", "txt", "npy", "npz", "mat", "h5", "wav", "abf", "sgy", "su", "sac", "mseed"])
def test_a_signal_reads_back_with_its_values_and_its_axis(tmp_path, suffix):
    rng = np.random.default_rng(0)
    for _ in range(40 if suffix in ("csv", "txt") else 8):
        recording = io.read(written(tmp_path / f"a.{suffix}", rng))
        rows = np.flatnonzero(rng.permutation(len(recording.names)) <= rng.integers(3))
        first = rng.choice([0, 100])
        shape = (len(rows), recording.length - 2 * first)
        signal = rng.normal(size=shape) * (rng.random(shape) < rng.choice([0, 0.05, 1])) * 10.0 ** rng.integers(-20, 20)
        target = tmp_path / f"signal{recording.signal_suffix or '.' + suffix}"
        recording.save(target, Result(signal, rows, first))
        back = io.read(target)
        keeps_traces, keeps_samples = suffix in ("sgy", "su"), suffix in ("sgy", "su", "sac", "mseed")
        places = rows if keeps_traces else np.arange(len(rows))
        samples = np.arange(shape[1]) + first * keeps_samples
        assert len(back.names) == (3 if keeps_traces else len(rows))
        assert back.length == (recording.length if keeps_samples else shape[1])
        precision = np.float32 if keeps_samples or suffix == "wav" else float
        np.testing.assert_array_equal(everything(back)[places][:, samples], signal.astype(precision))
        assert (back.unit, back.seconds) == (recording.unit, recording.seconds)
        if recording.unit != "samples" and suffix != "wav":  # These have no start.
            times = recording.times(0, first + np.arange(shape[1]))
            np.testing.assert_allclose(back.times(0, samples), times, atol=1e-3 * abs(recording.intervals[0]), rtol=0)
        if suffix in ("csv", "txt"):
            assert back.names == [recording.names[row] for row in rows]


def test_wavelets_read_back_on_their_origins_with_their_decays(tmp_path):
    taps = np.array([[0.25, 1, 0.5], [1, -0.5, 0]])
    assert wavelets.write(tmp_path / "w.csv", ["0", "1"], taps, np.array([1, 0]), np.array([0.5, 0])) == 1
    found, origin = wavelets.read(tmp_path / "w.csv", np.arange(2), 2, None)
    assert (origin, found[0].tolist(), found[1, :5].tolist()) == (1, [0.25, *0.5 ** np.arange(9)], [0, 1, -0.5, 0, 0])
    (tmp_path / "format_1.csv").write_text("tap,wavelet\n0,0.25\n1,1\n2,0.5\n")
    found, origin = wavelets.read(tmp_path / "format_1.csv", np.arange(2), 2, None)
    assert (origin, found.tolist()) == (0, [[0.25, 1, 0.5]])
