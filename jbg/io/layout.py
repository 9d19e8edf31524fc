"""Which rows of a table are its header and its data, and which columns hold numbers."""

import re

from jbg.io import cells
from jbg.io.cells import Row
from jbg.io.recording import numbered


def numeric_columns(rows: list[Row]) -> list[int]:
    """A column of mostly words is a label. One with a fair share of numbers must be all numbers, or it is refused."""
    data = [row.cells for row in rows if any(map(cells.is_number, row.cells))]
    sample = data[:: max(len(data) // 500, 1)]
    numeric = []
    for column in range(max(map(len, data), default=0)):
        filled = [row[column] for row in sample if column < len(row) and row[column].lower() not in cells.MISSING]
        used = any(column < len(row.cells) and row.cells[column] for row in rows)
        if used and 5 * sum(map(cells.is_number, filled)) >= len(filled):
            numeric.append(column)
    if not numeric:
        raise ValueError("it has no column of numbers")
    return numeric


def header_and_body(rows: list[Row], numeric: list[int]) -> tuple[list[str], list[str], list[Row]]:
    """Column names, units if they have a row of their own, and the rows of data, all of one width."""
    width = max(len(row.cells) for row in rows)
    full = [Row(row.line, row.cells + [""] * (width - len(row.cells))) for row in rows]

    def is_data(row: Row) -> bool:
        values = [row.cells[column] for column in numeric]
        return all(map(cells.is_value, values)) and (any(values) or not any(row.cells))

    def has_number(row: Row) -> bool:
        return any(cells.is_number(row.cells[column]) for column in numeric)

    start = next((index for index, row in enumerate(full) if is_data(row) and has_number(row)), None)
    if start is None:
        raise ValueError("no row has a number in every numeric column")
    start += _counts_columns(full[start:], numeric)
    # Below a row of words, a row with numbers or gaps is data, however damaged. Dashes there stand for units.
    words = [
        index
        for index, row in enumerate(full[:start])
        if not has_number(row)
        and sum(map(bool, row.cells)) >= len(numeric)
        and (not is_data(row) or "-" in row.cells)
        and not (index and re.fullmatch(r"\w+ [-+]?\d+[.,]\d+", row.cells[0]) and index == start - 1)
    ]
    start = words[-1] + 1 if words else start
    while not words and start and is_data(full[start - 1]) and not has_number(full[start - 1]):
        start -= 1
    end = max(index for index, row in enumerate(full) if is_data(row) or has_number(row)) + 1
    body = [row for row in full[start:end] if not row.cells[0].startswith("#") or cells.is_value(row.cells[0])]
    lengths = [len(row.cells) for row in rows[start:end]]
    if len(lengths) > 2 and lengths[-1] <= numeric[-1] < lengths[-2]:
        raise ValueError(
            f"line {rows[end - 1].line} has {lengths[-1]} cells, not {lengths[-2]}: is the file cut short?"
        )

    above = [row.cells for row in full[:start]]
    blank = [""] * width
    has_units = len(above) > 1 and all(re.fullmatch(r"[\[(].*[\])]|\S{0,3}", cell) for cell in above[-1])
    has_units = (
        has_units and (len(numeric) > 1 or not above[-1][0].isalnum()) and sum(map(bool, above[-2])) >= len(numeric)
    )
    names, units = (above[-2], above[-1]) if has_units else (above[-1] if above else blank, blank)
    if names[0] == "#":
        names = [*names[1:], ""]
    if sum(map(bool, names)) < min(len(numeric), 2) and names[0]:
        names = blank  # a title, with no header under it
    return [names[0].lstrip("# "), *names[1:]], units, body


def _counts_columns(rows: list[Row], numeric: list[int]) -> bool:
    """Whether the first row is pandas' default header 0, 1, 2, ... above numbers of another look."""
    first = [rows[0].cells[column] for column in numeric]
    first = first[1:] if first[0] == "" else first
    below = [row.cells[numeric[-1]] for row in rows[1:20]]
    return len(first) > 1 and first == numbered(len(first)) and bool(below) and not any(map(str.isdigit, below))
