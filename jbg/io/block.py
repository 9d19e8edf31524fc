"""Where a table's block of data starts, and what its header says of each column."""

import itertools
import re
from collections import Counter
from typing import NamedTuple

from jbg.io import axes, cells
from jbg.io.recording import numbered

_UNIT = re.compile(r"[\[(].*[\])]|-?|[pnµμumkM]?(V|A|Pa|Hz|N|W|m|g|s|[Vv]olts?)|%|°.|counts?|a\.u\.")
_WITH_UNIT = re.compile(r"[-+]?\d+([.,]\d+)? ?([pnµμumkM]?(s|V|A|Pa|Hz|m|g)|min|h|%|°.)")
_DATE_NAME = re.compile(rf"t|date|month|({axes.TIME_NAME.pattern})(\W*\(.*\))?", re.I)
_MOST_STRAYS = 3  # rows of a preamble that look like data


class Block(NamedTuple):
    """Its first line, from 0; and for each column a letter of `cells.kind_of`, a name and a unit."""

    start: int
    kinds: str
    names: list[str]
    units: list[str]


def block_of(lines: list[str], delimiter: str, header: bool | None) -> Block:
    rows = {line: cells.split(text, delimiter) for line, text in enumerate(lines) if not cells.EMPTY.fullmatch(text)}
    looks = {
        line: "".join(map(cells.kind_of, row)) for line, row in rows.items() if not cells.COMMENT.match(lines[line])
    }
    counts = Counter(look.rstrip("m") for look in looks.values())
    usual = max(counts, key=lambda look: counts[look] * len(re.findall("[nt]", look)) ** 2, default="")
    if "n" not in usual:
        raise ValueError("it has no column of numbers")
    keys = [column for column, kind in enumerate(usual) if kind in "nt"]
    alike = [line for line, look in looks.items() if look.rstrip("m") == usual]
    middle = alike[len(alike) // 2]
    keyed = {line: "".join(look.ljust(len(usual), "m")[key] for key in keys) for line, look in looks.items()}
    headings = [line for line in looks if line < middle and _is_heading(rows[line], keyed[line])]
    strays = [line for line in alike if headings and line < headings[-1]]
    if strays and (len(keys) == 1 or len(strays) > min(_MOST_STRAYS, len(alike) / 5) or len({*rows[headings[-1]]}) < 2):
        headings = [line for line in headings if line < strays[0]]  # What follows is damage, and is refused there.
    if len(headings) > 1 and {*keyed[headings[-2]]} == {"w"} and _is_damaged(rows[headings[-1]][: len(usual)]):
        headings.pop()
    body = [line for line in looks if line > max(headings, default=-1)]
    if not headings and (header or (header is None and _is_header(lines, rows, body))):
        body.pop(0)

    columns = list(itertools.zip_longest(*(looks[line] for line in body), fillvalue="m"))
    for column, cell in enumerate(rows[middle]):
        if _WITH_UNIT.fullmatch(cell) and len({rows[line][column] for line in alike}) > max(len(alike) / 2, 2):
            raise ValueError(f"line {middle + 1}, column {column + 1}: {cell!r} has a unit; move it to the header")
    above = [row for line, row in rows.items() if line < body[0] and header is not False]
    names, units = (row + [""] * (len(columns) - len(row)) for row in _header(above, keys, len(rows[middle])))
    kinds = list(map(_column_kind, columns))
    for column, cell in enumerate(rows[middle]):  # A time in a strange form must be read or refused, never left out.
        if kinds[column] == "w" and _DATE_NAME.fullmatch(names[column]) and re.search(r"\d", cell):
            kinds[column] = "t"
    return Block(body[0], "".join(kinds), names, units)


def _is_heading(row: list[str], kinds: str) -> bool:
    titles = kinds[0] == "w" or ("n" not in kinds and "t" not in kinds and "w" in map(cells.kind_of, row))
    return titles or {*row} - {""} == {"-"} or ("n" not in kinds and "w" in kinds)


def _is_damaged(row: list[str]) -> bool:
    return cells.has_number(row) and not axes.TIME_NAME.search(row[0])


def _column_kind(kinds: tuple[str, ...]) -> str:
    """A column with a fair share of numbers must be all numbers, unless it is a sparse one of notes."""
    counts = Counter(kinds)
    if counts["t"] > counts["n"] + counts["w"]:
        return "t"
    notes = counts["w"] > 1 and 2 * counts["m"] > len(kinds)
    return "w" if notes or counts["w"] > 4 * counts["n"] else "n" if counts["n"] else "m"


def _is_header(lines: list[str], rows: dict[int, list[str]], body: list[int]) -> bool:
    """Whether a first row of numbers names the columns: in quotes, or as pandas counts them."""
    first, below = rows[body[0]], [rows[line][0] for line in body[1:]]
    if below and re.fullmatch(r'("[^",]+"[,;\t ]?)+', lines[body[0]]) and '"' not in lines[body[1]]:
        return True
    if first == ["0"] and len(below) > 20 and not any(cell.lstrip("-").isdigit() for cell in below):
        raise ValueError(f"line {body[0] + 1}: '0' may be a name or a sample; pass --header or --no-header")
    leading = [float(cell.replace(",", ".")) for cell in below[:2] if re.fullmatch(r"\d+[.,]?\d*", cell)]
    starts_an_axis = len(leading) == 2 and abs(leading[1] - 2 * leading[0]) < leading[0] / 5
    return len(first) > 1 and (
        first == ["", *numbered(len(first) - 1)] or (first == numbered(len(first)) and not starts_an_axis)
    )


def _header(above: list[list[str]], keys: list[int], width: int) -> tuple[list[str], list[str]]:
    """The names and the units, from the rows above a block whose rows have `width` cells."""
    above = [row[1:] if row[0] in ("#", "%") and row[1:] else [row[0].lstrip("#% "), *row[1:]] for row in above[-3:]]
    for names, units in itertools.pairwise(above):
        first, *others = units[keys[0] : keys[-1] + 1] or [""]
        unitlike = any(others or [first]) and all(map(_UNIT.fullmatch, others or [first]))
        unitlike = unitlike and not axes.TIME_NAME.search(first) and first != "t"
        if (unitlike or (others and axes.seconds_in(first))) and sum(map(bool, names)) >= len(keys):
            return names, [unit.strip("[]()") for unit in units]
    timed = [row for row in above if len(row) == width and axes.TIME_NAME.match(row[0]) and not cells.has_number(row)]
    names = ((timed if above and not above[-1][0] else []) or above or [[]])[-1]
    if len(names) > width:  # Between spaces, a unit in brackets became a cell of its own.
        names = re.sub(r"\0(?=[\[(])", " ", "\0".join(names)).split("\0")
    if len(names) == width - 1 > 1:  # R does not name its row names.
        names = ["", *names]
    is_title = names[:1] != [""] and sum(map(bool, names)) < min(len(keys), 2)
    return [] if is_title else names, []
