"""Fit text into 80 columns, and keep what a model's author wrote from steering the terminal."""

import re
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len, chop_cells

WIDTH = 80
ELLIPSIS = "..."
_LONGEST_NAME = 66
_NAME = re.compile(r"`[^`]*`")
_WORD = re.compile(r"(?:`[^`]*`|\S)+")


def printable(text: str) -> str:
    """Control characters, line breaks and marks of direction are written as escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shorten(name: str, width: int) -> str:
    """A name without its middle, since exporters tell names apart by both ends."""
    name = printable(name)
    if cell_len(name) <= width:
        return name
    room = width - len(ELLIPSIS)
    return chop_cells(name, room // 2)[0] + ELLIPSIS + chop_cells(name[::-1], room - room // 2)[0][::-1]


def wrap(text: str, first: str = "", rest: str | None = None, *, whole: bool = False) -> Iterator[str]:
    """Lines of a paragraph. What is in backticks stays on one line. With `whole`, nothing is shortened or split,
    so that a path can be copied."""
    text, rest = printable(text), " " * len(first) if rest is None else rest
    if not whole:
        text = _NAME.sub(lambda match: f"`{shorten(match[0][1:-1], _LONGEST_NAME)}`", text)
    line, fresh = first, True
    for word in _WORD.findall(text):
        for piece in [word] if whole else chop_cells(word, WIDTH - max(len(first), len(rest))):
            if not fresh and cell_len(line) + 1 + cell_len(piece) > WIDTH:
                yield line
                line, fresh = rest, True
            line, fresh = line + piece if fresh else f"{line} {piece}", False
    yield line


def table(rows: Iterable[Sequence[str]], left: int = 1, indent: str = "  ") -> Iterator[str]:
    """The first `left` columns are text and the others figures. The first gives way where the line is too long."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    widths[0] = max(12, min(widths[0], WIDTH - len(indent) - sum(width + 2 for width in widths[1:])))
    for row in cells:
        fitted = [shorten(cell, width) for cell, width in zip(row, widths, strict=True)]
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(fitted, widths, strict=True)]
        pairs = enumerate(zip(fitted, gaps, strict=True))
        yield (indent + "  ".join(cell + gap if at < left else gap + cell for at, (cell, gap) in pairs)).rstrip()
