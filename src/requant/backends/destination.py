"""Which format goes to which file."""

from collections.abc import Iterable
from pathlib import Path

from requant.backends.record import Format
from requant.backends.registry import FORMATS, find_format
from requant.graph.atomic import check_destination, entry_of, same_file
from requant.support.errors import InputError

_ONNX = ".onnx"
_FOREIGN = {".ort": "ONNX Runtime's own format"}
"""Suffixes of formats that requant does not write, and under which ONNX Runtime will not load an ONNX file."""


def choose_format(name: str | None, output: Path) -> Format:
    """With no name, the first format that has the suffix of `output`, or else the first of all."""
    return next(iter(_owners(output) or FORMATS.values())) if name is None else find_format(name)


def check_output(output: Path, format: Format, source: Path | None, read: Iterable[Path | None]) -> None:
    """`source` is the input model, and `read` are the other files that the run reads. Only ONNX may replace the
    input, and only under the input's own name: behind a link, the user may not know that it is the input."""
    in_place = source is not None and _ONNX in format.suffixes and entry_of(source) == entry_of(output)
    if source is not None and not in_place and same_file(source, output):
        raise InputError(f"this would overwrite {output}, which is the original", "give it another name")
    check_destination(output, read)
    rename = f"end the name in {format.suffixes[0]}"
    if (owners := _owners(output)) and format not in owners:
        message = f"{output} is named as a {owners[0].suffixes[0]} file, but the format is {format.name}"
        raise InputError(message, f"{rename}, or give `--format {owners[0].name}`")
    if (foreign := _FOREIGN.get(output.suffix.lower())) is not None:
        raise InputError(f"{output} is named as a file in {foreign}, but the format is {format.name}", rename)


def _owners(output: Path) -> list[Format]:
    return [format for format in FORMATS.values() if output.suffix.lower() in format.suffixes]
