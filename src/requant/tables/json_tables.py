"""The JSON formats: requant's own, ONNX Runtime's calibration.json, and AIMET's encodings."""

import json
import re
from typing import Any

from requant.support.errors import InputError
from requant.tables import aimet
from requant.tables.entry import Entries, Entry, checked_range, number, shown, symmetric_range

VERSION = 1
_START = re.compile(r'^[ \t]*(\{|\[\s*[\[{"\]])', re.MULTILINE)
_ENDS = (("min", "max"), ("lowest", "highest"))
_SHAPE = 'write {"version": 1, "tensors": {"NAME": {"min": -1.5, "max": 2}}}'


def is_json(text: str) -> bool:
    return _START.search(text) is not None


def read(text: str) -> Entries:
    try:
        document = json.loads(text, object_pairs_hook=_without_conflicts)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"this is not valid JSON: {error}", "JSON has no titles, comments or trailing commas"
        ) from error
    if not isinstance(document, dict):
        raise InputError("the JSON is a list", _SHAPE)
    if any(section in document for section in aimet.SECTIONS):
        return aimet.read(document)
    if document.get("CLS") == "TensorsData":
        document = document.get("data")
    elif "tensors" in document:
        if (version := document.get("version", VERSION)) not in (VERSION, str(VERSION)):
            raise InputError(f"the table has version {shown(version)}", f"this requant reads version {VERSION}")
        document = document["tensors"]
    elif "version" in document:
        raise InputError("the table has a `version`, but no `tensors`", _SHAPE)
    if not isinstance(document, dict):
        raise InputError("the tensors are not listed by name", _SHAPE)
    return [(name, _range(item, f"`{name}`")) for name, item in document.items()]


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    items: dict[str, Any] = {}
    for key, item in pairs:
        if key in items and items[key] != item:
            raise InputError(f"`{key}` is listed twice, with different values", "keep one of the two")
        items[key] = item
    return items


def _range(item: object, place: str) -> Entry:
    if isinstance(item, dict):
        for low, high in _ENDS:
            if low in item and high in item:
                return checked_range(min(_numbers(item[low], place)), max(_numbers(item[high], place)), place)
        if "amax" in item:
            return symmetric_range(number(item["amax"], place), place)
    elif isinstance(item, list) and len(item) == 2:
        return checked_range(number(item[0], place), number(item[1], place), place)
    raise InputError(f"{place} has no `min` and `max`", _SHAPE)


def _numbers(item: object, place: str) -> list[float]:
    """ONNX Runtime wraps each end of a range in an array."""
    data = item.get("data") if isinstance(item, dict) else item
    numbers = [number(one, place) for one in (data if isinstance(data, list) and data else [data])]
    return [one for one in numbers if one != one] or numbers  # min and max would hide a NaN
