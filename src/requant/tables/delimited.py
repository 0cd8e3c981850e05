"""Tables of text, as spreadsheets and people save them. ONNX Runtime's calibration.cache is one too."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass

from requant.support.errors import InputError
from requant.tables.entry import Entries, checked_range, shown, symmetric_range
from requant.tables.numerals import decimal_mark, is_numeral, parse_numeral

_DELIMITERS = "\t;|,"
_HEADINGS = {
    "name": ("tensor", "name", "tensorname", "activation"),
    "min": ("min", "minimum", "minvalue", "minval", "low", "lowest"),
    "max": ("max", "maximum", "maxvalue", "maxval", "high", "highest"),
    "amax": ("amax", "absmax", "maxabs"),
}
_SHAPE = "give a header row `tensor,min,max`, and a row for each tensor"

Row = tuple[int, list[str]]
"""A line number and the cells, without empty ones at the end."""


@dataclass(frozen=True)
class _Layout:
    rows: list[Row]
    name: int
    numbers: tuple[int, ...]
    width: int
    delimiter: str


def read(text: str) -> Entries:
    tables = {delimiter: list(_rows(text, delimiter)) for delimiter in _DELIMITERS + " "}
    layouts = (find(rows, delimiter) for find in (_with_header, _without_header) for delimiter, rows in tables.items())
    layout = next(filter(None, layouts), None)
    if layout is None:
        raise InputError(
            "no row names the columns `tensor`, `min` and `max`" if text.strip() else "it is empty", _SHAPE
        )
    cells = [_cell(row, column) for _, row in layout.rows for column in layout.numbers]
    mark = decimal_mark(cells, layout.delimiter)
    entries: Entries = []
    for line, row in layout.rows:
        name, place = _cell(row, layout.name), f"line {line}"
        if len(row) > layout.width:
            remedy = "quote cells that hold the separator, or use semicolons with decimal commas"
            raise InputError(f"{place} has {len(row)} cells where {layout.width} are expected", remedy)
        if not name:
            raise InputError(f"{place} names no tensor", _SHAPE)
        ends = [parse_numeral(_cell(row, column), mark, f"{place} ({shown(name)})") for column in layout.numbers]
        span = checked_range(ends[0], ends[1], place) if len(ends) == 2 else symmetric_range(ends[0], place)
        entries.append((name, span))
    return entries


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not (cells[0].startswith("#") and _columns(cells) is None):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"line {reader.line_num} cannot be read: {error}", _SHAPE) from error


def _cell(row: list[str], column: int) -> str:
    return row[column] if column < len(row) else ""


def _columns(row: list[str]) -> tuple[int, tuple[int, ...]] | None:
    """The name's column and the numbers', if the row is a header."""
    words = [re.sub(r"\(.*\)|[^a-z]", "", cell.lower()) for cell in row]
    found = {role: words.index(word) for role, names in _HEADINGS.items() for word in names[::-1] if word in words}
    roles = ("min", "max") if "min" in found and "max" in found else ("amax",)
    if not found.keys() >= set(roles):
        return None
    numbers = tuple(found[role] for role in roles)
    unnamed = 0 if 0 not in numbers and not row[0] else None  # as pandas writes an index
    name = found.get("name", unnamed)
    return None if name is None else (name, numbers)


def _with_header(rows: list[Row], delimiter: str) -> _Layout | None:
    for at, (_, header) in enumerate(rows):
        if (columns := _columns(header)) is not None and not (delimiter == " " and _is_prose(header)):
            return _Layout([row for row in rows[at + 1 :] if row[1] != header], *columns, len(header), delimiter)
    return None


def _is_prose(words: list[str]) -> bool:
    return len(words) > 3 or any(mark in "".join(words) for mark in _DELIMITERS)


def _without_header(rows: list[Row], delimiter: str) -> _Layout | None:
    """Rows of a name and one or two numbers, after a title at most. Unknown headings might mean anything."""
    if delimiter == " ":
        rows = [(line, _name_and_numbers(row)) for line, row in rows]
    for at, (_, row) in enumerate(rows):
        if len(row) in (2, 3) and all(map(is_numeral, row[1:])):
            if delimiter == " " and any(mark in row[0] for mark in "\t;"):
                return None
            return _Layout(rows[at:], 0, tuple(range(1, len(row))), len(row), delimiter)
        if len(row) > 1:
            return None
    return None


def _name_and_numbers(words: list[str]) -> list[str]:
    """Between spaces, a name may have spaces of its own. Paddle2ONNX ends it with a colon."""
    count = next((count for count in (2, 1) if len(words) > count and all(map(is_numeral, words[-count:]))), 0)
    return [" ".join(words[: len(words) - count]).removesuffix(":").rstrip(), *words[len(words) - count :]]
