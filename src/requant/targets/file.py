"""Read and check a user's target file. Its keys are the fields of `Target`, and keep their meaning in every release."""

import difflib
import json
import re
import tomllib
import typing
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import onnx.defs

from requant.grid import STORAGES, Grid
from requant.options import ALLOWANCES
from requant.support.errors import InputError
from requant.targets.target import Target, middle_code

FORMAT_VERSION = 1
Choices = Mapping[str, Sequence[str]]
"""The values that `backend` and `runtime` may have. The back ends say which there are."""
_ACCUMULATOR_BITS = range(16, 65)
_OLDEST_OPSET = 13
_KINDS = {key: kind for key, kind in typing.get_type_hints(Target).items() if key != "name"}
KEYS = ("format_version", "extends", "backend", "runtime", "kernels", *_KINDS)


def read_settings(path: Path, choices: Choices) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        settings = tomllib.loads(data.decode(json.detect_encoding(data), errors="replace"))
    except OSError as error:
        raise InputError(f"cannot read the target file {path}: {error.strerror}") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}", 'each line reads `key = value`, with "text" in quotes'
        ) from error
    try:
        _check_version(settings.pop("format_version", FORMAT_VERSION))
        if not settings:
            raise InputError("it has no settings", 'start with `extends = "generic"`')
        for key, value in settings.items():
            _check(key, value, {**choices, "kernels": ("qdq", "onnxruntime")})
    except InputError as error:
        raise InputError(f"{path}: {error.message}", error.remedy) from None
    return settings


def check_together(target: Target, path: Path) -> None:
    """Keys that are each well formed may still contradict each other, or those that the file inherits."""
    for key in (key for key in ("activation_types", "weight_types") if not getattr(target, key)):
        raise InputError(f"{path}: opset {target.max_opset} has none of the `{key}`", "raise `max_opset`, or add int8")
    signed_weights = any(STORAGES[name].signed for name in target.weight_types)
    if target.weight_zero_points == "zero" and not signed_weights:
        message = f'{path}: `weight_zero_points = "zero"` needs a signed type in `weight_types`'
        raise InputError(message, 'add "int8", or choose any, shared or per-tensor')
    for op, grids in target.fixed_grids.items():
        if op in target.same_grid_ops:
            raise InputError(f"{path}: `{op}` is in both `same_grid_ops` and `fixed_grids`", "keep it in one of them")
        for name, (_, zero_point) in grids.items():
            key, storage = f"fixed_grids.{op}.{name}", STORAGES[name]
            if name in target.activation_types and target.symmetric(storage) and zero_point != middle_code(storage):
                message = f"{path}: `{key}` has the zero point {zero_point}, but activations are symmetric"
                raise InputError(message, f"the only zero point is {middle_code(storage)}")


def _check_version(version: object) -> None:
    if type(version) is not int or version < 1:
        raise _wrong("format_version", version, str(FORMAT_VERSION))
    if version > FORMAT_VERSION:
        message = f"`format_version` is {version}, and this release reads up to {FORMAT_VERSION}"
        raise InputError(message, "upgrade requant")


def _check(key: str, value: Any, choices: Choices) -> None:
    if key not in KEYS:
        raise InputError(f"unknown key `{key}`", f"{_guess(key, KEYS)}The keys are {', '.join(KEYS)}")
    kind = _KINDS.get(key, str)
    if key == "fixed_grids":
        _check_fixed_grids(value)
    elif key in choices or typing.get_origin(kind) is Literal:
        _check_choice(key, value, typing.get_args(kind) or choices[key])
    elif typing.get_origin(kind) is tuple:
        _check_list(key, value)
    elif key == "oldest_version" and not re.fullmatch(
        r"1\.(1[89]|[2-9]\d)(\.\d+)?|", value if type(value) is str else "?"
    ):
        raise _wrong(key, value, 'a release of ONNX Runtime in quotes, "1.18" or later')
    elif key == "max_opset":
        if type(value) is not int or not (value == 0 or value >= _OLDEST_OPSET):
            raise _wrong(key, value, f"a whole number from {_OLDEST_OPSET} up, or 0 for any")
    elif kind is int and (type(value) is not int or value not in _ACCUMULATOR_BITS):
        raise _wrong(key, value, f"a whole number from {_ACCUMULATOR_BITS[0]} to {_ACCUMULATOR_BITS[-1]}")
    elif type(value) is not kind:
        raise _wrong(key, value, "true or false, without quotes" if kind is bool else "text in quotes")


def _check_list(key: str, value: Any) -> None:
    choices = None if key.endswith("_ops") else tuple(ALLOWANCES if key == "implies" else STORAGES)
    needed = key in ("activation_types", "weight_types")
    if not isinstance(value, list) or (needed and not value):
        members = "ONNX op names" if choices is None else ", ".join(choices)
        raise _wrong(key, value, f"a list in square brackets, of {'one or more of ' if needed else ''}{members}")
    for member in value:
        _check_op(key, member) if choices is None else _check_choice(key, member, choices)


def _check_choice(key: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(
            f"`{key}` cannot take {_shown(value)}", f"{_guess(value, choices)}The choices are {', '.join(choices)}"
        )


def _check_op(key: str, op: Any) -> None:
    ops = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    if not isinstance(op, str) or op not in ops:
        remedy = f"{_guess(op, ops)}The choices are the ops of the ONNX standard, such as Concat, MaxPool and Softmax"
        raise InputError(f"`{key}` cannot take {_shown(op)}", remedy)


def _check_fixed_grids(table: Any) -> None:
    if not isinstance(table, dict):
        raise _wrong("fixed_grids", table, "a table with lines like `Softmax = { uint8 = [0.00390625, 0] }`")
    for op, grids in table.items():
        if op in KEYS:
            raise InputError(f"`{op}` is inside the table `fixed_grids`", "move it above the table's header")
        _check_op("fixed_grids", op)
        if not isinstance(grids, dict):
            raise _wrong(f"fixed_grids.{op}", grids, "a table like `{ uint8 = [0.00390625, 0] }`")
        for name, entry in grids.items():
            _check_choice(f"fixed_grids.{op}", name, STORAGES)
            storage = STORAGES[name]
            numbers = isinstance(entry, list) and [type(part) for part in entry] in ([float, int], [int, int])
            in_range = numbers and 0 < entry[0] < 1e30 and storage.lowest <= entry[1] <= storage.highest
            if not in_range or not Grid.of(storage, float(entry[0]), entry[1]).stable:
                allowed = f"[a positive scale, a zero point from {storage.lowest} to {storage.highest}]"
                raise _wrong(f"fixed_grids.{op}.{name}", entry, allowed)


def _wrong(key: str, value: object, allowed: str) -> InputError:
    return InputError(f"`{key}` cannot be {_shown(value)}", f"it takes {allowed}")


def _shown(value: object) -> str:
    return json.dumps(value, default=str, ensure_ascii=False)[:80]


def _guess(word: object, choices: Collection[str]) -> str:
    by_lowercase = {choice.lower(): choice for choice in sorted(choices)}
    nearest = difflib.get_close_matches(str(word).lower(), by_lowercase, n=1)
    return f"did you mean `{by_lowercase[nearest[0]]}`? " if nearest else ""
