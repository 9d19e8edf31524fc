import csv

import numpy as np
import pytest

from jbg import io
from jbg.io import writing

TIME = 2.5 + 0.25 * np.arange(8)
VALUES = np.array([[0.5, -1.25, 0.0625, 3, -0.75, 1500.5, 0.125, -2], [1, 2.5, -3, 0.25, 0, 1, -1, 0.5]])
ROWS = [f"{t:g},{a:g},{b:g}" for t, a, b in zip(TIME, *VALUES, strict=True)]
CLEAN = "\n".join(["time_ms,left µV,right", *ROWS]) + "\n"


def read(tmp_path, text, encoding="utf-8", name="table.csv"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    recording = io.read(tmp_path / name)
    return recording, recording.load(np.arange(len(recording.names)))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        (CLEAN.replace(",", ";").replace(".", ","), "cp1252"),
        (CLEAN.replace(",", ";").replace(".", ",").replace("1500", "1.500"), "utf-8"),
        (CLEAN.replace("1500.5", '"1,500.5"').replace("-", "\u2212"), "utf-8"),
        ("Scan 7, probe B,,\nGain,40,\n\n" + CLEAN.replace("\n3,", "\n,,\n\n3,") + ",,\nEnd of file\n", "utf-8"),
        (CLEAN.replace("right\n", "right\n-,-,-\n").replace("0.0625", "０．０６２５"), "utf-8"),
        ("\n".join(",".join(np.roll(line.split(","), -1)) for line in CLEAN.splitlines()), "utf-8"),
        ("# " + CLEAN.replace(",", " , "), "utf-8"),
        (CLEAN.replace("\n", ",\n"), "utf-8"),
        ("\n".join(f"{i - 1 if i else ''},{line}" for i, line in enumerate(CLEAN.splitlines())), "utf-8"),
        (
            "\n".join(
                ",".join(f'"{cell.replace(".", ",")}"' for cell in line.split(",")) for line in CLEAN.splitlines()
            ),
            "utf-8",
        ),
        ("\n".join(["time,left µV,right,note", "(ms),(V),(V),", *(row + ",ok" for row in ROWS)]), "utf-8"),
    ],
)
def test_tables_as_people_save_them_read_as_the_clean_one(tmp_path, text, encoding):
    recording, traces = read(tmp_path, text, encoding)
    np.testing.assert_array_equal(traces, VALUES)
    assert (recording.names, recording.start, recording.interval, recording.seconds) == (
        ["left µV", "right"],
        2.5,
        0.25,
        1e-3,
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0.5 1\n-2   3e-1\n7\t1\n", [[0.5, -2, 7], [1, 0.3, 1]]),
        ("x\n0,5\n-1,25\n3\n", [[0.5, -1.25, 3]]),
        ("0,5\n-1,05\n3,5\n", [[0.5, -1.05, 3.5]]),
        ("a,b\n7,5\n1,25\n3,5\n", [[7, 1, 3], [5, 25, 5]]),
        ("0,1\n0.5,1.5\n-1,2.5\n4,0.5\n", [[0.5, -1, 4], [1.5, 2.5, 0.5]]),
        ('x\n1\n""\n\nNaN\n2\n', [[1, np.nan, np.nan, 2]]),
        ('Title\n""\nx,\n#DIV/0!,\n2,\n', [[np.nan, 2]]),
        ("a,b\n1,\n5,#N/A\n2,3\n,4\n", [[1, 5, 2, np.nan], [np.nan, np.nan, 3, 4]]),
        ("t,x\n0,4\n1,5\n2,3\n5,1\n6,2\n", [[4, 5, 3, np.nan, np.nan, 1, 2]]),
        ("when,x\n2020-01-01T00:00:00,4\n2020-01-01T00:00:02,5\n2020-01-01T00:00:04,1\n", [[4, 5, 1]]),
    ],
)
def test_plain_columns_missing_samples_and_gaps_in_time(tmp_path, text, expected):
    np.testing.assert_array_equal(read(tmp_path, text)[1], expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("a,b\n", "no column of numbers"),
        (CLEAN.replace("-1.25", "oops"), "line 3, column 2: 'oops'"),
        (CLEAN.replace(",0.5,1\n", ",1..2,1\n"), "line 2"),
        ("t,x\n0,(1)\n1,(2)\n2,3\n3,(4)\n", "line 2, column 2"),
        ("x\nabout 0.5\n1\n2\n", "line 2"),
        ("t,x\n0 ms,1\n2 ms,5\n4 ms,2\n", "column 1: '2 ms' has a unit"),
        ("a b c\n1 2 3\n4   6\n2 8 9\n7 1 1\n", "line 3 lacks a cell"),
        (CLEAN[:-5], "cut short"),
        (CLEAN.replace("\n3,", "\n2.6,"), "line 4: the time column"),
        ("a;b\n1,234;5,678\n2,345;6,789\n", "decimal mark or a thousands separator"),
        ("\0\1\2\3", "not a text table"),
    ],
)
def test_a_bad_table_names_the_cause(tmp_path, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, text)


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    writing.write(tmp_path / "out.csv", {"=1+1": [-1.5], "name": ["@SUM(A1)"]})
    assert list(csv.reader((tmp_path / "out.csv").read_text().splitlines())) == [
        ["'=1+1", "name"],
        ["-1.5", "'@SUM(A1)"],
    ]
