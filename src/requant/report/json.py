"""The report as JSON, and back."""

import dataclasses
import importlib.metadata
import json
import math
from typing import Any

import msgspec

from requant.record import Report, stored_fields
from requant.support.errors import InputError

SCHEMA_VERSION = 1
"""It rises only when a field changes its meaning, and then `from_json` learns to convert the older records."""


def release() -> str:
    try:
        return importlib.metadata.version("requant")
    except importlib.metadata.PackageNotFoundError:  # a checkout that is not installed
        return ""


def to_json(report: Report, indent: int | None = 1) -> str:
    record = {"schema": SCHEMA_VERSION, "requant": release(), **_plain(report)}
    return json.dumps(record, indent=indent, allow_nan=False)


def _plain(item: Any) -> Any:
    """JSON has no infinity, so it is written as a string."""
    if dataclasses.is_dataclass(item):
        return {name: _plain(getattr(item, name)) for name in stored_fields(item)}
    if isinstance(item, dict):
        return {key: _plain(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [_plain(value) for value in item]
    item = item.item() if hasattr(item, "item") else item  # a NumPy scalar
    return str(item) if isinstance(item, float) and not math.isfinite(item) else item


def from_json(text: str | bytes, name: str = "the text") -> Report:
    """Fields that the record lacks take their defaults, and those that this release does not know are skipped."""
    try:
        record = json.loads(text)
        version = record["schema"]
        if version > SCHEMA_VERSION:
            message = f"{name} has schema {version}, and this release reads up to {SCHEMA_VERSION}"
            raise InputError(message, "upgrade requant")
        report = msgspec.convert(record, Report, strict=False)
    except (msgspec.MsgspecError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        message = f"{name} is not a requant report, or is damaged ({type(error).__name__}: {error})"
        raise InputError(message, "give a file that `--report FILE.json` or `--json` wrote") from error
    return report
