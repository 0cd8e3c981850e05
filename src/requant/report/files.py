"""Reports on disk."""

import os
from pathlib import Path

from requant.record import Report
from requant.report.json import from_json, to_json
from requant.support.errors import InputError

_HTML = (".html", ".htm")


def is_html(path: Path) -> bool:
    """Refuses a name that says neither JSON nor HTML."""
    if path.suffix.lower() not in (".json", *_HTML):
        raise InputError(f"cannot tell the format of the report {path}", "end its name in .json or .html")
    return path.suffix.lower() in _HTML


def save_report(report: Report, path: str | os.PathLike[str]) -> None:
    """Write a report as .json or .html. If that fails, what was at `path` is still there."""
    from requant.graph.atomic import write_atomically
    from requant.report.html import to_html

    text = to_html(report) if is_html(Path(path)) else to_json(report) + "\n"
    write_atomically(path, text.encode(errors="backslashreplace"))


def load_report(path: str | os.PathLike[str]) -> Report:
    """Read a JSON report of this or any earlier release."""
    try:
        return from_json(Path(path).read_bytes(), os.fspath(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}", "give the path of a .json report") from error
