"""AIMET encodings: 0.x lists channels under each name, 1.0 has a record per tensor, and 2.0 mirrors QuantizeLinear."""

from typing import Any

import numpy as np

from requant.grid import STORAGES, Array, Grid, Storage
from requant.support.errors import InputError
from requant.tables.entry import Encoding, Entries, Entry, Unusable, checked_range, number, shown

SECTIONS = ("activation_encodings", "param_encodings", "encodings")
_NOT_INTEGER = Unusable("its encoding is not one of integers with up to 16 bits")


def read(document: dict[str, Any]) -> Entries:
    entries: Entries = []
    for section in SECTIONS:
        records = document.get(section) or []
        if not isinstance(records, dict | list):
            raise InputError(f"`{section}` is {shown(records)}, not a list of encodings")
        for name, record in records.items() if isinstance(records, dict) else map(_named, records):
            try:
                entries.append((name, _entry(record, f"`{name}`")))
            except KeyError as error:
                raise InputError(f"the encoding of `{name}` has no `{error.args[0]}`") from error
            except (TypeError, ValueError, OverflowError, AttributeError) as error:
                raise InputError(f"the encoding of `{name}` is malformed: {error}") from error
    return entries


def _named(record: object) -> tuple[str, Any]:
    if not isinstance(record, dict) or not isinstance(record.get("name"), str):
        raise InputError(f"an encoding has no `name`: {shown(record)}")
    return record["name"], record


def _entry(record: Any, place: str) -> Entry:
    if isinstance(record, dict) and "output_dtype" in record:
        return _like_onnx(record, place)
    channels = record if isinstance(record, list) else [record]
    if not channels:
        raise ValueError("it is empty")
    first = channels[0]
    bits = _integer(first["bw"] if "bw" in first else first["bitwidth"])
    if (kind := str(first.get("dtype", "int")).strip().lower()) not in ("int", "float"):
        raise ValueError(f"its dtype is {shown(first['dtype'])}, not INT or FLOAT")
    if kind == "float" or not 2 <= bits <= 16:
        return _NOT_INTEGER
    if first.get("enc_type") in ("PER_BLOCK", "LPBQ") or np.any(first.get("zero_point_shift", 0)):
        return Unusable("its encoding has blocks or shifted zero points, which need version 2.0")
    if "scale" not in first and len(channels) == 1:
        return checked_range(number(first["min"], place), number(first["max"], place), place)
    scales, offsets = (np.array([one[key] for one in channels], np.float64).ravel() for key in ("scale", "offset"))
    # A value is (code + offset) * scale, with codes from zero.
    half = 2 ** (bits - 1)
    signed = bool((offsets == -half).all())
    storage = min((s for s in STORAGES.values() if s.signed == signed and s.bits >= bits), key=lambda s: s.bits)
    lowest = -half if signed else 0
    grid = _grid(storage, scales, lowest - offsets, 0, 0).but(codes=(lowest, lowest + 2 * half - 1))
    return Encoding(grid, has_axis=False)


def _like_onnx(record: dict[str, Any], place: str) -> Entry:
    storage = STORAGES.get(record["output_dtype"])
    if storage is None or storage.bits > 16:
        return _NOT_INTEGER
    if "per_block_int_scale" in record or isinstance(record.get("axis"), list):
        return Unusable("its encoding has scales on two levels or two axes")
    scales = np.array(record["y_scale"], np.float64)
    zero_points = np.array(record.get("y_zero_point") or 0, np.float64)
    axis, block_size = _integer(record.get("axis") or 0), _integer(record.get("block_size") or 0)
    if (zero_points % 1 == 0.5).any():
        return Unusable("its zero points are not integers")
    if block_size < 0 or (scales.ndim > 1 and not block_size):
        raise ValueError("its scales and its block size do not agree")
    return Encoding(_grid(storage, scales, zero_points, axis, block_size), has_axis=record.get("axis") is not None)


def _integer(item: Any) -> int:
    if not float(item).is_integer():
        raise ValueError(f"{item} is not an integer")
    return int(float(item))


def _grid(storage: Storage, scales: Array, zero_points: Array, axis: int, block_size: int) -> Grid:
    if not scales.size or not ((scales > 1e-30) & (scales < 1e30)).all():
        raise ValueError("its scales must be positive and finite")
    if not (zero_points.size and ((zero_points >= storage.lowest) & (zero_points <= storage.highest)).all()):
        raise ValueError(f"its zero points do not fit {storage}")
    return Grid.of(storage, scales, np.rint(zero_points), axis, block_size)
