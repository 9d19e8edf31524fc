"""The first lines of a text table: how they are divided, and what their cells are."""

import csv
import math
import re
import unicodedata
from pathlib import Path
from typing import Any

from bs4 import UnicodeDammit

_MISSING = {
    "",
    "nan",
    "-nan",
    "na",
    "n/a",
    "#n/a",
    "null",
    "none",
    "-",
    "--",
    "?",
    "#div/0!",
    "#value!",
    "#num!",
    "#ref!",
}
MISSING = _MISSING | {*map(str.upper, _MISSING)}
EMPTY = re.compile(r'[\s,;|\x1a\ufeff]*|("",|"";)+""\s*')  # But a lone "" is one column's missing sample.
COMMENT = re.compile(r"\s*(#(?![A-Z/0]+!?(\W|$))|%|//)")
_NUMBER = re.compile(r"[-+]?((\d[\d.,]*|[.,]\d+)([ed][-+]?\d+)?|inf(inity)?)", re.I)
CLOCK = r"\d+:\d\d(?::\d\d)?(?:[.,]\d+)?"
_DAY = r"\d{1,4}[-/.](\d\d?|[a-z]{3,9})[-/.]\d{1,4}|(\d\d? [a-z]{3,9}|[a-z]{3,9} \d\d?,?) \d{4}"
_TIME = re.compile(rf"(([a-z]+,? )?({_DAY}))?[ ,T]*({CLOCK} ?([ap]m)? ?(z|utc|gmt)? ?([-+][\d:]+)?)?", re.I)
_GROUPING = re.compile(r"(?<=\d)[ '’](?=\d{3}(?!\d))")
_ONLY_DECIMAL = re.compile(r"[-+]?(0?[.,]\d+|\d{4,}[.,]\d+|\d+[.,](\d{0,2}|\d{4,}))|.*[ed].*", re.I)
_BLOCK, _FEWEST_LINES, MOST_LINES = 1 << 16, 6, 1000


def head_of(path: Path) -> tuple[list[str], str]:
    """The first lines, and the encoding."""
    with path.open("rb") as file:
        start = b""
        while max(map(start.count, b"\n\r")) < _FEWEST_LINES and (block := file.read(_BLOCK)):
            start += block
        whole = not file.read(1)
    text = UnicodeDammit(start if whole else start.rstrip(bytes(range(128, 256))), user_encodings=["utf-8", "cp1252"])
    if not text.unicode_markup or "\0" in text.unicode_markup:
        raise ValueError("it is not a text table")
    encoding = {"utf-8": "utf-8-sig", "utf-16le": "utf-16", "utf-16be": "utf-16"}.get(
        used := str(text.original_encoding), used
    )
    return re.split(r"\r\n?|\n", text.unicode_markup)[: None if whole else -1], encoding


def split(line: str, delimiter: str) -> list[str]:
    line = " ".join(line.split()) if delimiter == " " else line
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def kind_of(cell: str) -> str:
    """A letter: n for a number, t for a date or a time, m for a missing value, and w for words."""
    if _NUMBER.fullmatch(cell if cell.isascii() and " " not in cell and "'" not in cell else _plain(cell)):
        return "t" if re.fullmatch(r"\d\d?\.\d\d?\.(\d\d|\d{4})", cell) else "n"
    return "m" if cell.lower() in _MISSING else "t" if len(cell) > 3 and _TIME.fullmatch(cell) else "w"


def has_number(row: list[str]) -> bool:
    return any(kind_of(cell) == "n" or re.fullmatch(r"\w+ [-+]?\d+[.,]\d+", cell) for cell in row)


def number(mark: str, column: int, line: int, cell: Any) -> float:
    """A cell from a column that pandas did not take for numbers: grouped digits, other characters, or damage."""
    if not isinstance(cell, str) or kind_of(cell := cell.strip()) == "m":
        return math.nan if isinstance(cell, str) else cell
    grouping = "," if mark == "." else "."
    whole, _, fraction = _plain(cell).partition(mark)
    grouped = grouping not in whole or re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}([{grouping}]\d{{3}})+", whole)
    if kind_of(cell) != "n" or not grouped or re.search("[.,]", fraction):
        raise ValueError(f"line {line + 1}, column {column + 1}: {cell!r} is not a number")
    return float(re.sub("[dD]", "e", _plain(cell).replace(grouping, "").replace(mark, ".")))


def delimiter_of(lines: list[str]) -> str:
    """Judged on the last lines, which are data rather than title."""
    tail = [line[:200] for line in lines[:MOST_LINES] if line.strip()][-50:]

    def divides(delimiter: str, among: str = "nt", every: bool = False) -> bool:
        rows = [[kind_of(cell) in among and cell[-1:] != "," for cell in split(line, delimiter)] for line in tail]
        return 2 * sum(len(row) > 1 and (all(row[:20]) if every else any(row)) for row in rows) >= len(tail)

    if found := next((mark for mark in ";\t|" if divides(mark, "ntm")), " " * divides(" ", every=True)):
        return found
    # "0,25" is one number if the header has one name, or if some digits after the comma start with 0.
    data = [line.strip() for line in lines[:MOST_LINES] if re.match(r"\s*[-+\u2212]?[\d.]+(,|\s*$)", line)]
    if data and all(re.fullmatch(r"[-+\u2212]?\d[\d.]*(,\d+([eE][-+]?\d+)?)?", line) for line in data):
        above = lines[: [line.strip() for line in lines].index(data[0])]
        if (above and not re.search("^#|,", above[-1])) or any(re.search(r",0\d|^-0,", line) for line in data):
            return ";"
    return (
        " " if divides(" ") and not divides(",") and not all(kind_of(line.strip()) == "n" for line in tail[1:]) else ","
    )


def decimal_mark(lines: list[str], start: int, delimiter: str) -> str:
    """The first number that can be read only one way decides for the whole table."""
    doubt = None
    for line, cell in (
        (line, cell) for line, text in enumerate(lines[start:], start + 1) for cell in split(text, delimiter)
    ):
        marks = re.findall("[.,]", cell) if kind_of(cell) == "n" else []
        if len(marks) > 1:
            return marks[-1] if marks[0] != marks[-1] else ",."[marks[0] == ","]
        if marks and _ONLY_DECIMAL.fullmatch(_plain(cell)):
            return marks[0]
        if marks and (marks[0] == "," or delimiter == ";"):
            doubt = doubt or f"line {line}: {cell!r} may have a decimal mark or a thousands separator"
    if doubt:
        raise ValueError(f"{doubt}; save it with decimal points, commas between columns and no grouping")
    return "."


def _plain(cell: str) -> str:
    return _GROUPING.sub("", unicodedata.normalize("NFKC", cell)).replace("\u2212", "-")
