"""What several commands take and give."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from requant.cli.terminal import say, say_exactly
from requant.record import Report
from requant.report.files import is_html, save_report
from requant.report.json import to_json
from requant.report.text import summary
from requant.support.errors import InputError

Flag = Annotated[bool, Parameter(negative="", show_default=False)]
Repeated = Annotated[list[str] | None, Parameter(negative="")]


def parse_shapes(texts: Iterable[str] | None) -> dict[str, list[int]]:
    shapes = {}
    for text in texts or ():
        name, _, sizes = text.rpartition("=")
        if not name or not all(size.strip().isdecimal() for size in sizes.split(",")):
            raise InputError(f"cannot read the input shape `{text}`", "write it as NAME=1,3,224,224")
        shapes[name] = [int(size) for size in sizes.split(",")]
    return shapes


def parse_values(texts: Iterable[str] | None) -> dict[str, list[float]]:
    values = {}
    for text in texts or ():
        name, _, numbers = text.rpartition("=")
        try:
            values[name] = json.loads(f"[{numbers.lower().strip('[]')}]")
        except ValueError:
            name = ""
        if not name or not values[name]:
            raise InputError(f"cannot read the input value `{text}`", "write it as NAME=16000, NAME=true or NAME=1,2")
    return values


def parse_states(texts: Iterable[str] | None) -> dict[str, str]:
    states = {}
    for text in texts or ():
        taken, equals, given = text.partition("=")
        if not (taken and equals):
            raise InputError(f"cannot read the state `{text}`", "write it as INPUT=OUTPUT, such as h=hn")
        states[taken] = given
    return states


def settings_file(name: str | None) -> Path | None:
    """A target or a preprocessing is a name or a file."""
    return Path(name) if name and name.lower().endswith((".toml", ".json")) else None


def check_report_path(path: Path | None, *models: Path | None, others: Iterable[Path | None] = ()) -> None:
    """So that a slip in a path does not come to light after minutes of work."""
    if path is None:
        return
    from requant.graph.atomic import check_destination

    is_html(path)
    check_destination(path, [*models, *others, *data_files_at_risk(path, *models)])


def data_files_at_risk(path: Path, *models: Path | None) -> list[Path]:
    """The files that hold these models' weights. Finding them takes a load, and only an existing file can be one."""
    if not os.path.isfile(path):  # noqa: PTH113
        return []
    from requant.backends.registry import engine_of_file
    from requant.frontend.load import load
    from requant.frontend.parse import may_have_external_data

    split = [model for model in models if model and not engine_of_file(model) and may_have_external_data(model)]
    return [file for model in split for file in load(model).meta["data_files"]]


def present(report: Report, path: Path | None, *, json: bool = False, rewrites: bool = False) -> None:
    """The file comes first, as the reader of a pipe may leave early."""
    try:
        if path is not None:
            save_report(report, path)
    finally:
        if json:
            say_exactly(to_json(report))
        else:
            say(summary(report, rewrites=rewrites))
