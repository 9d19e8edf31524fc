"""Axes and layouts as people and instruments write them."""

import runpy
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from jbg import io
from jbg.io.recording import POSIX_SECONDS

A, B = np.random.default_rng(0).normal(size=(2, 40)).round(4)
K = np.arange(40)
KEPT = np.r_[0:17, 20:43]
MOMENTS = pd.Timestamp("2024-03-14 23:59:00") + pd.to_timedelta(5 * KEPT, "s")


def read(tmp_path, head, *columns, sep=",", foot="", **options):
    rows = [sep.join(map(str, row)) for row in zip(*columns, strict=True)]
    (tmp_path / "t.csv").write_text(head + "\n".join(rows) + "\n" + foot, "utf-8")
    recording = io.read(tmp_path / "t.csv", **options)
    return recording, recording.load(np.arange(len(recording.names)))


def step(recording):
    return np.diff(recording.times(0, [0, 1]))[0] * recording.seconds


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S.%fZ", "%Y/%m/%d %H:%M:%S", "%Y-%m-%d %H:%M:%S+02:00"),
        *("%m/%d/%Y %H:%M:%S", "%d/%m/%Y %H:%M:%S", "%d.%m.%Y %H:%M:%S", "%m/%d/%y %I:%M:%S %p", "%d-%b-%Y %H:%M:%S"),
        *('"%b %d, %Y %H:%M:%S"', "%H:%M:%S", "%I:%M:%S %p", "%H:%M:%S.%f", "%d/%m/%Y,%H:%M:%S", "%Y-%m-%d,%H:%M:%S"),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_dates_and_clocks_keep_their_gaps_across_midnight_in_either_order(tmp_path, form, order):
    head = "Date,Time,a\n" if ",%H" in form else "when,a\n"
    recording, traces = read(tmp_path, head, MOMENTS.strftime(form)[::order], A[::order])
    np.testing.assert_array_equal(traces[0, KEPT], A)
    assert (traces.shape, recording.names, step(recording)) == ((1, 43), ["a"], 5)
    if "%d" in form:
        assert recording.times(0, 0) == MOMENTS[0].timestamp() - 7200 * ("+02" in form)


def test_the_order_of_day_and_month_is_never_guessed(tmp_path):
    days = [f"{day:02}/03/2024" for day in range(1, 13)]
    with pytest.raises(ValueError, match="--day-first or --month-first"):
        read(tmp_path, "date,a\n", days, A[:12])
    assert step(read(tmp_path, "date,a\n", days, A[:12], day_first=True)[0]) == 86400
    recording, _ = read(tmp_path, "date,a\n", [f"03/04/2024 10:00:{second:02}" for second in K], A)
    assert (step(recording), recording.unit, recording.start) == (1, "s", 36000)


@pytest.mark.parametrize(
    ("head", "times", "seconds"),
    [
        ("Time (ps),a\n", K / 2, 5e-13),
        ("time_h,a\n", K / 2, 1800),
        ("t [µs],a\n", K, 1e-6),
        ("TimeMs,a\n", 2 * K, 2e-3),
        ("Time/ns,a\n", K, 1e-9),
        ("Elapsed time in minutes,a\n", K / 2, 30),
        ("days,a\n", K / 2, 43200),
        ("Zeit (s),a\n", K, 1),
        ("Time,a\nmsec,mV\n", K, 1e-3),
        ("Time,a\n[s],[V]\nSmp,Avg\n", K, 1),
        ("x-axis,a\nsecond,Volt\n", K / 8, 0.125),
        ("Gain,Offset\n40,0\nTime,a\n", K / 8, 0.125),
        ("date,a\n", 45356 + K, 86400),
        ("date,a\n-,-\n", pd.date_range("2024-01-01", periods=40), 86400),
        ("date,a\n", pd.date_range("2024-03-14", periods=40).strftime("%Y%m%d"), 86400),
        ("month,a\n", pd.date_range("2024-03-01", periods=40, freq="MS").strftime("%Y-%m"), 31 * 86400),
        ("t,a\n", pd.to_timedelta(K, "s"), 1),
        ("time,a\n", [f"10:00:00:{10 * k:03}" for k in K], 0.01),
        ("TIMESTAMP,a\nTS,degC\n,Smp\n", pd.date_range("2024-03-14", periods=40), 86400),
        ("timestamp,a\n", 1_700_000_000_000 + 250 * K, 0.25),
        ("time,a\n", (K * 0.0125).round(2), 0.0125),
        ("time,a\n", (K * 0.4).round(0), 0.4),
        ("time,a\n", [f"00:{k / 2:04.1f}" for k in K], 0.5),
        ("X,a,Start,Increment\nSequence,Volt,-1e-3,2e-6\n", K, 2e-6),
    ],
)
def test_the_unit_is_the_file_s(tmp_path, head, times, seconds):
    recording, traces = read(tmp_path, head, times, A)
    np.testing.assert_array_equal(traces, [A])
    assert recording.names == ["a"] and step(recording) == pytest.approx(seconds, rel=0.01, abs=0)


@pytest.mark.parametrize(
    ("name", "places"),
    [
        ("Wavenumber (1/cm)", 4000 - 2.0 * K),
        ("Time (fortnights)", K / 2),
        ("Depth (m)", np.cumsum(1 + A / 5)),
        ("shift", 3 * K - K**2 / 100),
        ("Frequency", 1.2**K),
    ],
)
def test_any_other_axis_is_a_label_and_positions_are_read_off_it(tmp_path, name, places):
    recording, traces = read(tmp_path, f"{name},a\n", places, A)
    np.testing.assert_array_equal(traces, [A])
    assert (recording.unit, recording.seconds) == (name, None)
    np.testing.assert_allclose(recording.times(0, K[1:] - 0.5), (places[1:] + places[:-1]) / 2)


@pytest.mark.parametrize(
    ("head", "columns", "options"),
    [
        ("t,a,,t,b\n", (K / 4, A, [""] * 40, K / 4, B), {}),
        ('"time" "a" "b"\n', ([f'"{k + 1}"' for k in K], K / 4, A, B), {"sep": " "}),
        ("Time (s)   a   b\n", (K / 4, A, B), {"sep": "   "}),
        ("sample,time_s,time_ms,a,b\n", (K, K / 4, 250 * K, A, B), {}),
        ("time,site,a,b\n", (K / 4, ["pier"] * 40, A, B), {"foot": "Total,,1,2\nMean,,3,4\n"}),
        ("site,a,b\n", (["pier"] * 40, A, B), {"foot": "Total,1,2\n\nEnd\n"}),
        ("% made by a script\n% a b\n", (A, B), {"sep": " "}),
        ("sep=;\na;b\n", [np.char.replace(values.astype(str), ".", ",") for values in (A, B)], {"sep": ";"}),
        ("a,b,Comment\n", (A, B, ["", "door", *[""] * 38]), {}),
        ("T,a,b\n", (K / 4, A, B), {}),
    ],
)
def test_only_the_traces_are_taken_for_traces(tmp_path, head, columns, options):
    recording, traces = read(tmp_path, head, *columns, **options)
    np.testing.assert_array_equal(traces, [A, B])
    assert recording.names == ["a", "b"]


def test_each_ambiguity_names_the_option_that_settles_it(tmp_path):
    rising = np.cumsum(np.abs(A) + 0.01)
    with pytest.raises(ValueError, match="--time-column 0, or --time-column none"):
        read(tmp_path, "strain,load\n", rising, B)
    assert read(tmp_path, "strain,load\n", rising, B, time_column="none")[0].names == ["strain", "load"]
    assert read(tmp_path, "strain,load\n", rising, B, time_column="strain")[0].times(0, 0) == rising[0]

    with pytest.raises(ValueError, match="time columns differ"):
        read(tmp_path, "t1,a,t2,b\n", K / 4, A, K / 2, B)

    in_rows = [["time", "a", "b"], *zip(K / 4, A, B, strict=True)]
    with pytest.raises(ValueError, match="--traces-in rows"):
        read(tmp_path, "", *in_rows)
    recording, traces = read(tmp_path, "", *in_rows, traces_in="rows")
    assert (recording.names, step(recording), traces.tolist()) == (["a", "b"], 0.25, [A.tolist(), B.tolist()])

    with pytest.raises(ValueError, match="--header or --no-header"):
        read(tmp_path, "0\n", A)
    assert [read(tmp_path, "0\n", A, header=header)[0].length for header in (True, False)] == [40, 41]


def test_a_sample_rate_overrules_the_axis_and_keeps_its_gaps(tmp_path):
    recording, traces = read(tmp_path, "time,a\n", KEPT / 4, A, sample_rate=100)
    assert (step(recording), traces.shape) == (0.01, (1, 43))
    assert read(tmp_path, "time,a\n", MOMENTS, A, sample_rate=100)[0].unit == POSIX_SECONDS


def test_a_vast_gap_is_refused_at_once(tmp_path):
    tracemalloc.start()
    with pytest.raises(ValueError, match="line 41.*past the limit"):
        read(tmp_path, "t,a,b\n", np.r_[K[:-1], 9_000_000], A, B)
    assert tracemalloc.get_traced_memory()[1] < 2e7
    tracemalloc.stop()


def test_damage_far_past_the_first_lines_is_found(tmp_path):
    rows = [f"{k / 4},{k % 7}.5" for k in range(30_000)]
    for damage, cause in [("5000.0,x", "line 20002, column 2"), ("5000.0,1,5", "line 20002"), ("t,a", "line 20002")]:
        with pytest.raises(ValueError, match=cause):
            read(tmp_path, "t,a\n", [*rows[:20_000], damage, *rows[20_001:]])


def test_the_shared_layouts_are_all_read_rightly(data):

    assert runpy.run_path(str(data.parent / "cases/tables.py"))["faults"](data / "tables") == {}
