import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import jbg
from jbg.cli import main

SAMPLES, AMPLITUDES = np.array([[40, 100, 190], [60, 130, 170], [50, 120, 200]]), np.array([1.0, -0.7, 1.3])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The command in its own process, since it changes JAX's settings."""
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache"))}

    def run(*args):
        command = [sys.executable, "-m", "jbg", *map(str, args)]
        done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=400)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    run.cache = environment["XDG_CACHE_HOME"]
    return run


@pytest.fixture
def table(tmp_path):
    signal = np.zeros((3, 240))
    np.put_along_axis(signal, SAMPLES, AMPLITUDES, 1)
    traces = [np.convolve(row, jbg.ricker(0.1), "same") for row in signal] + 0.02 * np.random.default_rng(0).normal(
        size=signal.shape
    )
    columns = {"time_ms": 100 + 4.0 * np.arange(240), "a": traces[0], "=b": traces[1], "c": traces[2], "dead": 0.0}
    pd.DataFrame(columns).to_csv(tmp_path / "in.csv", index=False)
    return tmp_path / "in.csv"


def strong_events(folder):
    return pd.read_csv(folder / "events.csv").query("abs(amplitude) > 0.2")


def test_results_are_in_the_file_s_terms_whatever_the_chunks_and_choices(run, table, tmp_path):
    printed = run("deconvolve", table, "--ricker", 25, "-o", tmp_path / "a")
    assert "1 trace: the data are constant" in printed
    events = strong_events(tmp_path / "a")
    np.testing.assert_array_equal(events[["trace", "sample"]].T, [np.repeat([0, 1, 2], 3), SAMPLES.ravel()])
    np.testing.assert_allclose(events.time, 100 + 4 * SAMPLES.ravel(), atol=1)
    np.testing.assert_allclose(events.amplitude, np.tile(AMPLITUDES, 3), atol=0.06)
    assert list(pd.read_csv(tmp_path / "a/signal.csv")) == ["time_ms", "a", "'=b", "c", "dead"]
    summary = json.loads((tmp_path / "a/summary.json").read_text())
    assert (summary["seed"], summary["version"], summary["settings"]["ricker"]) == (0, jbg.__version__, 25)
    explained = pd.read_csv(tmp_path / "a/traces.csv").explained
    assert summary["explained"] == pytest.approx(np.median(explained[:3])) and explained[:3].min() > 0.97
    assert f"explains {summary['explained']:.1%}" in printed and not events.clipped.any()
    assert (tmp_path / "a/figure.png").read_bytes().startswith(b"\x89PNG")
    assert not os.stat(f"{run.cache}/jbg").st_mode & 0o077

    run(
        "deconvolve",
        table,
        "--wavelet",
        tmp_path / "a/wavelet.csv",
        "--origin",
        15,
        "--chunk-size",
        3,
        "-o",
        tmp_path / "b",
    )
    pd.testing.assert_frame_equal(strong_events(tmp_path / "b"), events)
    run("deconvolve", table, "--ricker", 25, "--origin", "onset", "-o", tmp_path / "b", "--force")
    early = 15 - np.argmax(np.abs(jbg.ricker(0.1)) >= 0.1)
    np.testing.assert_array_equal(strong_events(tmp_path / "b")["sample"], SAMPLES.ravel() - early)
    run("deconvolve", table, "--ricker", 25, "--traces", "c,1", "--window", "80:", "-o", tmp_path / "b", "--force")
    assert strong_events(tmp_path / "b")[["trace", "sample"]].values.tolist() == [
        [1, 130],
        [1, 170],
        [2, 120],
        [2, 200],
    ]


def test_a_folder_of_unequal_files_compiles_nothing_more_and_ignores_number_types(run, table, tmp_path):
    traces = np.rint(1000 * pd.read_csv(table)[["a", "c"]].to_numpy().T)
    (tmp_path / "in").mkdir()
    for name, values in {"a": traces, "b": traces.astype(np.int16), "c": traces[:, :211]}.items():
        np.save(tmp_path / f"in/{name}.npy", values)
    options = ("--ricker", 25, "--sample-rate", 250)
    run("deconvolve", tmp_path / "in/a.npy", *options, "-o", tmp_path / "first")
    compiled = set(os.listdir(f"{run.cache}/jbg"))
    run("deconvolve", tmp_path / "in", *options, "-o", tmp_path / "out")
    assert set(os.listdir(f"{run.cache}/jbg")) == compiled
    assert (tmp_path / "out/a.npy/events.csv").read_text() == (tmp_path / "out/b.npy/events.csv").read_text()
    assert np.load(tmp_path / "out/c.npy/signal.npy").shape == (2, 211)


def test_a_shared_wavelet_is_learned_from_the_file(run, table, tmp_path):
    run("deconvolve", table, "--wavelet-length", 31, "--shared", "-o", tmp_path / "out")
    wavelet, ricker = pd.read_csv(tmp_path / "out/wavelet.csv").wavelet, jbg.ricker(0.1)
    assert np.correlate(wavelet, ricker, "full").max() / np.linalg.norm(ricker) > 0.99
    np.testing.assert_array_equal(strong_events(tmp_path / "out")["sample"], SAMPLES.ravel())


def test_steel_s_three_strongest_echoes_are_10_mm_apart(run, data, tmp_path):
    run("deconvolve", data / "steel_10mm.csv", "--wavelet-length", 60, "-o", tmp_path)
    events = pd.read_csv(tmp_path / "events.csv")
    assert set(np.diff(np.sort(events["sample"][events.amplitude.abs().nlargest(3).index]))) <= {202, 203}


def test_mixture_prints_what_the_library_finds(run, tmp_path):
    z = np.random.default_rng(0).normal(size=2000) * np.where(np.arange(2000) % 10, 1, 101**0.5)
    pd.DataFrame({"[bold]z": z, "zeros": 0.0}).to_csv(tmp_path / "z.csv", index=False)
    first, second = json.loads(run("mixture", tmp_path / "z.csv", "--json"))["columns"]
    for name in ("mgml", "corrected_mgml", "ml"):
        assert first[name]["rate"] == pytest.approx(float(getattr(jbg.mixture, name)(z).params.rate), rel=1e-4)
        assert (second[name]["rate"], second[name]["status"]) == (None, "CONSTANT")
    assert f"{first['ml']['rate']:.4g}" in (text := run("mixture", tmp_path / "z.csv")) and "[bold]z" in text


def test_mixture_keeps_ragged_columns_in_order(run, tmp_path):
    z = np.random.default_rng(1).normal(size=(40, 4)) * [1, 10, 100, 1000]
    z[30:, 1] = np.nan
    pd.DataFrame(z, columns=list("abcd")).to_csv(tmp_path / "z.csv", index=False)
    columns = json.loads(run("mixture", tmp_path / "z.csv", "--json"))["columns"]
    assert [(column["name"], column["samples"]) for column in columns] == [("a", 40), ("b", 30), ("c", 40), ("d", 40)]
    found = [column["mgml"] for column in columns]
    powers = [params["rate"] * params["spike_var"] + params["noise_var"] for params in found]
    np.testing.assert_allclose(powers, np.nanmean(z**2, 0), rtol=1e-9)


def test_the_demo_beats_the_paper(run):
    line = next(line for line in run("demo", "--traces", 20).splitlines() if "jbg.deconvolve" in line)
    mse_x, _, detection, false_alarms = map(float, line.replace("│", " ").split()[1:])
    assert mse_x < 0.0052 and detection > 0.8 and false_alarms < 2.2


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("missing.csv --ricker 25 -o out", "no such file"),
        ("bad.csv --ricker 25 -o out", "line 3"),
        ("in.csv -o out", "exactly one of"),
        ("in.csv --wavelet-length 5000 -o out", "1,024"),
        ("in.csv --wavelet-length 500 -o out", "more than the 240"),
        ("in.csv --ricker 200 -o out", "125 Hz"),
        ("plain.csv --ricker 25 -o out", "sample interval"),
        ("in.csv --ricker 25 --window 300: -o out", "--window"),
        ("in.csv --ricker 25 --traces z -o out", "no trace 'z'"),
        ("in.csv --ricker 25 --origin peak -o out", "or onset"),
        ("in.csv --ricker 25 -o old", "--force"),
        ("in.csv --ricker 25 -o bad.csv", "is a file"),
        ("old/signal.csv --ricker 25 -o old --force", "replace the input"),
    ],
)
def test_a_refusal_is_one_line_and_changes_nothing(table, tmp_path, monkeypatch, args, cause):
    (tmp_path / "bad.csv").write_text("x\n1\nten\n2\n3\n")
    (tmp_path / "plain.csv").write_text("1\n5\n2\n")
    (tmp_path / "old").mkdir()
    (tmp_path / "old/signal.csv").write_text(table.read_text())
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["jbg", "deconvolve", *args.split()])
    with pytest.raises(SystemExit, match=cause) as exit:
        main()
    assert "\n" not in exit.value.code
    assert before == {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
