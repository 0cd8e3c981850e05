"""Read ranges and grids that were measured elsewhere. The format is told from the contents, not from the name."""

import json
from pathlib import Path

from requant.support.errors import InputError
from requant.tables.entry import UNBOUNDED, Encoding, Entries, Entry, Unusable

__all__ = ["Encoding", "Entry", "Unusable", "holds_signed_maxima", "read_table"]

_FORMATS = (
    "a scale table is JSON or CSV with tensor ranges, an ONNX Runtime or TensorRT calibration table, or AIMET encodings"
)


def read_table(path: Path) -> dict[str, Entry]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the scale table {path}: {error.strerror or error}", _FORMATS) from error
    try:
        return _by_name(_entries(data))
    except InputError as error:
        raise InputError(f"{path}: {error.message}", error.remedy or _FORMATS) from error


def holds_signed_maxima(path: Path) -> bool:
    """Whether it is one of ONNX Runtime's tables for TensorRT. Only its name tells the text from other lists."""
    data = path.read_bytes()
    return _is_flatbuffer(data) or (path.suffix == ".cache" and not data.startswith(b"TRT-"))


def _is_flatbuffer(data: bytes) -> bool:
    """A flatbuffer begins with a small offset."""
    return data[1:4] == b"\0\0\0"


def _entries(data: bytes) -> Entries:
    from requant.tables import calibration_caches, delimited, json_tables  # every job needs `Entry`, and few these

    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError("this is a workbook or an archive", "save the sheet as CSV")
    if _is_flatbuffer(data):
        return calibration_caches.read_flatbuffer(data)
    text = data.decode(json.detect_encoding(data), errors="replace")
    if "\0" in text:
        raise InputError("this is neither text nor a calibration.flatbuffers")
    if json_tables.is_json(text):
        return json_tables.read(text)
    return calibration_caches.read_tensorrt(text) if calibration_caches.is_tensorrt(text) else delimited.read(text)


def _by_name(entries: Entries) -> dict[str, Entry]:
    table: dict[str, Entry] = {}
    for name, entry in entries:
        if table.setdefault(name, entry) != entry:
            raise InputError(f"`{name}` is listed twice, with different values", "keep one of the two")
    if not table:
        raise InputError("the table lists no tensor")
    if all(entry == UNBOUNDED for entry in table.values()):
        raise InputError(
            f"the range of `{next(iter(table))}` is not finite, and nor is any other", "measure them again"
        )
    return table
