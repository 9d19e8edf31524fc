import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jbg
from jbg import _staging
from jbg.cli import main, runtime

SAMPLES, AMPLITUDES = np.array([[40, 100, 190], [60, 130, 170], [50, 120, 200]]), np.array([1.0, -0.7, 1.3])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The command in its own process, since it changes JAX's settings."""
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache"))}

    def start(*args):
        command = [sys.executable, "-m", "jbg", *map(str, args)]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment)

    def run(*args):
        process = start(*args)
        printed, errors = process.communicate(timeout=400)
        assert (process.returncode, errors) == (0, "")
        return printed

    run.start = start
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


def truncated(cache, pattern, under):
    """Damage the cache's small entries, which are quick to compile again."""
    entries = [entry for entry in Path(cache, "jbg").glob(pattern) if entry.stat().st_size < under]
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:100])
    return entries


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

    run("deconvolve", table, "--wavelet", tmp_path / "a/wavelet.csv", "--chunk-size", 3, "-o", tmp_path / "b")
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


def test_a_folder_runs_past_a_bad_file_and_then_does_only_what_is_left(run, table, tmp_path):
    folder, out = tmp_path / "in", tmp_path / "out"
    folder.mkdir()
    (folder / "a.csv").write_text("t,x\n" + "".join(f"{k / 250},0\n" for k in range(240)))
    (folder / "b.csv").write_text(table.read_text())
    process = run.start("deconvolve", folder, "--ricker", 25, "-o", out)
    errors = process.communicate()[1].splitlines()
    assert process.returncode == 1 and "a.csv: no trace" in errors[0] and "1 of 2 files" in errors[1]
    assert os.listdir(out) == ["b.csv"]
    written = (out / "b.csv/events.csv").stat().st_mtime_ns
    (folder / "a.csv").write_text(table.read_text())
    assert "b.csv: already done" in run("deconvolve", folder, "--ricker", 25, "-o", out)
    assert (out / "b.csv/events.csv").stat().st_mtime_ns == written and len(strong_events(out / "a.csv")) == 9
    assert run.start("deconvolve", folder, "--ricker", 20, "-o", out).communicate()[1].count("--force") == 2

    np.save(tmp_path / "c.npy", pd.read_csv(table).a)
    run("deconvolve", tmp_path / "c.npy", "--ricker", 25, "--sample-rate", 250, "-o", out / "a.csv", "--force")
    assert [path.name for path in (out / "a.csv").glob("signal*")] == ["signal.npy"]


def test_of_two_runs_into_one_folder_one_is_refused_and_a_stopped_one_leaves_nothing(run, table, tmp_path):
    both = [run.start("deconvolve", table, "--ricker", 25, "--seed", seed, "-o", tmp_path / "out") for seed in (0, 1)]
    assert sorted(process.wait() for process in both) == [0, 1]
    assert both[json.loads((tmp_path / "out/summary.json").read_text())["seed"]].returncode == 0
    process = run.start("deconvolve", table, "--ricker", 25, "--effort", 100, "-o", tmp_path / "stopped")
    while process.poll() is None and not list(tmp_path.glob(".jbg-*/work")):
        time.sleep(0.05)
    process.terminate()
    assert process.wait(60) == 143 and sorted(os.listdir(tmp_path)) == ["in.csv", "out"]


def test_a_stop_that_lands_in_the_garbage_collector_is_not_lost():
    code = """
import gc, signal, time
from jbg import cli

def app():
    gc.callbacks.append(lambda *_: signal.raise_signal(signal.SIGTERM))
    gc.collect()
    gc.callbacks.clear()
    for _ in range(1000):
        time.sleep(0.01)

cli.app = app
cli.main()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (143, "jbg: stopped\n")


def test_a_locked_output_leaves_the_earlier_results_whole(tmp_path, monkeypatch):
    old, new = ([tmp_path / age / name for name in "ab"] for age in ("old", "new"))
    for path in old + new:
        path.parent.mkdir(exist_ok=True)
        path.write_text(path.parent.name)
    replace = Path.replace

    def locked(path, target):
        if path == new[1]:
            raise PermissionError(target)
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", locked)
    with pytest.raises(PermissionError):
        _staging.publish(new, tmp_path / "old", lambda: old)
    assert {path: path.read_text() for path in (tmp_path / "old").iterdir()} == dict.fromkeys(old, "old")


def test_the_cache_mends_a_truncated_entry_and_keeps_to_its_size(run, table, tmp_path, monkeypatch):
    arguments = ("deconvolve", table, "--ricker", 25, "-o", tmp_path / "a", "--force")
    printed = run(*arguments)
    entries = truncated(run.cache, "jbg-*", under=1e6)
    assert run(*arguments) == printed and any(entry.stat().st_size > 100 for entry in entries)
    for age in range(3):
        (tmp_path / f"{age}-cache").write_bytes(bytes(10))
        os.utime(tmp_path / f"{age}-cache", (100 - age, 100))
    monkeypatch.setattr(runtime, "_CACHE_BYTES", 25)
    runtime._prune(tmp_path)
    assert sorted(path.name for path in tmp_path.glob("*-cache")) == ["0-cache", "1-cache"]


@pytest.mark.long
def test_each_gather_of_an_array_has_its_own_shared_wavelet(run, table, tmp_path):
    traces = pd.read_csv(table)[["a", "=b", "c"]].to_numpy().T
    np.save(tmp_path / "a.npy", [traces, np.gradient(traces, axis=1)])
    run("deconvolve", tmp_path / "a.npy", "--wavelet-length", 31, "--shared", "-o", tmp_path / "out")
    wavelets = pd.read_csv(tmp_path / "out/wavelet.csv", index_col="tap").to_numpy().T
    assert np.unique(wavelets, axis=0, return_inverse=True)[1].tolist() in ([0, 0, 0, 1, 1, 1], [1, 1, 1, 0, 0, 0])


@pytest.mark.long
def test_a_shared_wavelet_is_learned_from_the_file(run, table, tmp_path):
    run("deconvolve", table, "--wavelet-length", 31, "--shared", "-o", tmp_path / "out")
    wavelet, ricker = pd.read_csv(tmp_path / "out/wavelet.csv").wavelet, jbg.ricker(0.1)
    assert np.correlate(wavelet, ricker, "full").max() / np.linalg.norm(ricker) > 0.99
    np.testing.assert_array_equal(strong_events(tmp_path / "out")["sample"], SAMPLES.ravel())


@pytest.mark.long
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
    entries = truncated(run.cache, "jit_*", under=1e4)
    assert f"{first['ml']['rate']:.4g}" in (text := run("mixture", tmp_path / "z.csv")) and "[bold]z" in text
    assert any(entry.exists() and entry.stat().st_size > 100 for entry in entries)


@pytest.mark.long
def test_mixture_keeps_ragged_columns_in_order(run, tmp_path):
    z = np.random.default_rng(1).normal(size=(40, 4)) * [1, 10, 100, 1000]
    z[30:, 1] = np.nan
    pd.DataFrame(z, columns=list("abcd")).to_csv(tmp_path / "z.csv", index=False)
    columns = json.loads(run("mixture", tmp_path / "z.csv", "--json"))["columns"]
    assert [(column["name"], column["samples"]) for column in columns] == [("a", 40), ("b", 30), ("c", 40), ("d", 40)]
    found = [column["mgml"] for column in columns]
    powers = [params["rate"] * params["spike_var"] + params["noise_var"] for params in found]
    np.testing.assert_allclose(powers, np.nanmean(z**2, 0), rtol=1e-9)


@pytest.mark.long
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
        ("in.csv --ricker 25 --effort 1e6 -o out", "at most 100"),
        ("in.csv --ricker 25 --array y -o out", "does not apply"),
        ("tall.npy --ricker 25 --sample-rate 250 -o out", "--traces-in"),
        ("in.csv --ricker 25 -o old", "--force"),
        ("in.csv --ricker 25 -o bad.csv", "is a file"),
        ("old/signal.csv --ricker 25 -o old --force", "replace the input"),
    ],
)
def test_a_refusal_is_one_line_and_changes_nothing(table, tmp_path, monkeypatch, args, cause):
    (tmp_path / "bad.csv").write_text("x\n1\nten\n2\n3\n")
    (tmp_path / "plain.csv").write_text("1\n5\n2\n")
    np.save(tmp_path / "tall.npy", np.ones((200, 10)))
    (tmp_path / "old").mkdir()
    (tmp_path / "old/signal.csv").write_text(table.read_text())
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["jbg", "deconvolve", *args.split()])
    with pytest.raises(SystemExit, match=cause) as exit:
        main()
    assert "\n" not in exit.value.code
    assert before == {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
