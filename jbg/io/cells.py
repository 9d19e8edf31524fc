"""Text as rows of cells, and cells as numbers, in the ways that spreadsheets and people write them."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer

MISSING = {"", "nan", "-nan", "na", "n/a", "#n/a", "null", "none", "-", "--", "?"}
MISSING |= {"#div/0!", "#value!", "#num!", "#ref!"}
_NUMBER = re.compile(r"[-+]?(?:(?:\d[\d.,]*|[.,]\d+)(?:e[-+]?\d+)?|inf(?:inity)?)", re.IGNORECASE)
_GROUPING = re.compile(r"(?<=\d)[ '’](?=\d{3}(?!\d))")
_ONLY_DECIMAL = re.compile(
    r"[-+]?(?:0?[.,]\d+|\d{4,}[.,]\d+|\d+[.,](?:\d{0,2}|\d{4,}))(?:e[-+]?\d+)?|.*e.*", re.IGNORECASE
)
_SAMPLED_LINES = 200


class Row(NamedTuple):
    line: int
    cells: list[str]


def rows_of(path: Path) -> tuple[list[Row], str]:
    """The rows that are not blank, and the delimiter."""
    text = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
    if text is None or "\0" in str(text):
        raise ValueError("it is not a text table")
    lines = io.StringIO(str(text).removeprefix("\ufeff").rstrip("\x1a"), newline=None).readlines()
    delimiter = _delimiter([line for line in lines if line.strip()])
    # A lone "" is how a table of one column spells a missing sample.
    return [row for row in _split(lines, delimiter) if any(row.cells) or lines[row.line - 1].strip() == '""'], delimiter


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(_plain(cell)) is not None


def is_value(cell: str) -> bool:
    return cell.lower() in MISSING or is_number(cell)


def decimal_mark(cells: Iterable[tuple[int, str]], delimiter: str) -> str:
    """The first number that can be read only one way decides for the whole table."""
    doubtful = None
    for line, cell in cells:
        marks = re.findall("[.,]", cell)
        if not marks or not is_number(cell):
            continue
        if len(marks) > 1:
            return marks[-1] if marks[0] != marks[-1] else ",."[marks[0] == ","]
        if _ONLY_DECIMAL.fullmatch(_plain(cell)):
            return marks[0]
        if marks[0] == "," or delimiter == ";":
            doubtful = doubtful or (line, cell)
    if doubtful:
        raise ValueError(
            f"line {doubtful[0]}: {doubtful[1]!r} may have a decimal mark or a thousands separator; "
            "save it with decimal points, commas between columns and no grouping"
        )
    return "."


def number(cell: str, mark: str) -> float:
    if cell.lower() in MISSING:
        return float("nan")
    whole, found, fraction = _plain(cell).partition(mark)
    grouping = "," if mark == "." else "."
    if "_" in cell or (grouping in whole and not re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}(?:[{grouping}]\d{{3}})+", whole)):
        raise ValueError(cell)
    return float(whole.replace(grouping, "") + ("." + fraction if found else ""))


def write(
    path: Path,
    columns: Mapping[str, Iterable[Any]] | list[tuple[str, Iterable[Any]]],
    delimiter: str = ",",
    append: bool = False,
) -> None:
    """A table in UTF-8. Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    names, values = zip(*(columns.items() if isinstance(columns, Mapping) else columns), strict=True)
    with path.open("a" if append else "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
        if not append:
            writer.writerow(map(_inert, names))
        writer.writerows(map(_inert, row) for row in zip(*values, strict=True))


def _inert(value: Any) -> Any:
    if isinstance(value, str):
        return "'" + value if value.lstrip().startswith(("=", "+", "-", "@")) else value
    return f"{value:.16g}" if isinstance(value, float) else value


def _plain(cell: str) -> str:
    return _GROUPING.sub("", unicodedata.normalize("NFKC", cell)).replace("\u2212", "-")


def _split(lines: list[str], delimiter: str) -> list[Row]:
    lines = [" ".join(line.split()) for line in lines] if delimiter == " " else lines
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    return [Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]


def _delimiter(lines: list[str]) -> str:
    """Judged on the last lines, which are data rather than title."""
    tail = lines[-_SAMPLED_LINES:]

    def divides(delimiter: str) -> bool:
        split = [row.cells for row in _split(tail, delimiter) if len(row.cells) > 1]
        return 2 * sum(any(map(is_number, cells)) for cells in split) >= len(tail) or len(split) == len(tail)

    for delimiter in ";\t|":
        if divides(delimiter):
            return delimiter
    spaced = [line.split() for line in tail]
    if 2 * sum(len(cells) > 1 and all(is_number(c) and c[-1] != "," for c in cells) for cells in spaced) > len(tail):
        return " "
    # "0,25" is one number if the header has one name, or if some digits after the comma start with 0.
    data = [line.strip() for line in lines if re.match(r"\s*[-+\u2212]?[\d.]+(,|\s*$)", line)]
    if data and all(
        re.fullmatch(r"[-+\u2212]?\d[\d.]*(,\d+([eE][-+]?\d+)?)?", line) and "." not in line.partition(",")[2]
        for line in data
    ):
        above = lines[: next(index for index, line in enumerate(lines) if line.strip() == data[0])]
        if (above and "," not in above[-1] and not above[-1].startswith("#")) or any(
            re.search(r",0\d|^-0,", line) for line in data
        ):
            return ";"
    return "," if divides(",") or not divides(" ") else " "
