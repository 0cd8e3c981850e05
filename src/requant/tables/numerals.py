"""Numbers as they are written around the world: 1.5, 1,5, 1 234,5, 1,234.5 and 1.5E-03."""

import re
from collections.abc import Sequence

from requant.support.errors import InputError
from requant.tables.entry import shown

_SPELLINGS = str.maketrans({"\u2212": "-", "\u2013": "-", "\u00a0": " ", "\u202f": " ", "\u2019": "'"})
_PATTERNS = {
    mark: re.compile(rf"[-+]?(?=[{mark}]?\d)([1-9]\d{{0,2}}([{other} ']\d{{3}})+|\d*)([{mark}]\d*)?([eE][-+]?\d+)?")
    for mark, other in (".,", ",.")
}


def is_numeral(text: str) -> bool:
    return bool(_readings(text)) or text.lower().lstrip("+-") in ("nan", "inf")


def decimal_mark(cells: Sequence[str], delimiter: str) -> str:
    """The mark that decides what 1,234 and 1.234 mean in this table. Empty if the table does not tell."""
    marks = {next(iter(readings)) for readings in map(_readings, cells) if len(readings) == 1}
    if marks:
        return marks.pop() if len(marks) == 1 else ""
    has_commas, has_points = (any(mark in cell for cell in cells) for mark in ",.")
    if not has_commas:
        return "."
    return "," if delimiter == ";" and not has_points else ""


def parse_numeral(text: str, mark: str, place: str) -> float:
    readings = _readings(text)
    if not readings:
        raise InputError(f"{place} has {shown(text)} where a finite number should be", "correct or remove that line")
    if len(set(readings.values())) > 1 and mark not in readings:
        meanings = " or ".join(f"{value:g}" for value in readings.values())
        raise InputError(f"{place} has `{text}`, which may mean {meanings}", "write it with one more decimal")
    return readings.get(mark, next(iter(readings.values())))


def _readings(text: str) -> dict[str, float]:
    """The value of the text under each decimal mark that makes it a number."""
    plain = text.translate(_SPELLINGS)
    return {
        mark: float(re.sub(rf"[^-+\deE{mark}]", "", plain).replace(",", "."))
        for mark, pattern in _PATTERNS.items()
        if pattern.fullmatch(plain)
    }
