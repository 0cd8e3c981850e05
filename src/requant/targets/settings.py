"""Find a target's file, and merge it with those that it extends. Only back ends may ask whose target it is."""

import os
import tomllib
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from requant.support.errors import InputError, unknown_name
from requant.targets.file import Choices, check_together, read_settings
from requant.targets.target import Target

_ON_ONNXRUNTIME = ("onnxruntime", "qoperator", "ort-native")
"""The back ends that the older key `kernels` calls `onnxruntime`."""


def built_in_targets() -> list[str]:
    files = (file.name for file in resources.files("requant.targets").iterdir())
    return sorted(name.removesuffix(".toml") for name in files if name.endswith(".toml"))


class Settings(NamedTuple):
    target: Target
    backend: str
    runtime: str
    """Where results are verified, if not in the reference."""


def read_target(name: str | os.PathLike[str], choices: Choices) -> Settings:
    """A built-in target by its name, or a target file by its path."""
    if isinstance(name, str) and not _names_a_file(name):
        return _settings(name, _built_in(name))
    path = Path(name)
    settings = _settings(path.name, _from_file(path, choices, ()))
    check_together(settings.target, path)
    return settings


def _names_a_file(name: str) -> bool:
    return name not in built_in_targets() and bool(Path(name).suffix or Path(name).name != name)


def _settings(name: str, keys: dict[str, Any]) -> Settings:
    backend, runtime = keys.pop("backend", None), keys.pop("runtime", "")
    limits: dict[str, Any] = {key: tuple(value) if isinstance(value, list) else value for key, value in keys.items()}
    target = Target(name, **limits).within_opset()
    # A file that describes the NPU from scratch, and names no back end, has only its runtime to tell it by.
    return Settings(target, backend or ("qnn" if runtime == "qnn" and not target.unlimited else "qdq"), runtime)


def _built_in(name: str) -> dict[str, Any]:
    if name not in built_in_targets():
        error = unknown_name("target", name, built_in_targets())
        raise InputError(error.message, f"{error.remedy}, or the path of a .toml file")
    file = resources.files("requant.targets") / f"{name}.toml"
    settings = tomllib.loads(file.read_text(encoding="utf-8"))
    return _merged(_built_in(settings.pop("extends")) if "extends" in settings else {}, settings)


def _from_file(path: Path, choices: Choices, children: tuple[Path, ...]) -> dict[str, Any]:
    settings = read_settings(path, choices)
    if path.resolve() in children:
        raise InputError(f"{path}: `extends` leads back to this file", "extend a built-in target, or another file")
    parent = settings.pop("extends", None)
    if parent is None:
        return _merged({}, settings)
    if _names_a_file(parent):
        return _merged(_from_file(path.parent / parent, choices, (*children, path.resolve())), settings)
    try:
        return _merged(_built_in(parent), settings)
    except InputError as error:
        raise InputError(f"{path}: `extends` names an {error.message}", error.remedy) from None


def _merged(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """A key replaces the base's value whole, but for `fixed_grids`, where each op does."""
    if (kernels := own.pop("kernels", None)) and (kernels == "onnxruntime") != (base.get("backend") in _ON_ONNXRUNTIME):
        own.setdefault("backend", kernels)
    fixed = base.get("fixed_grids", {}) | own.get("fixed_grids", {})
    return base | own | {"fixed_grids": {op: grids for op, grids in fixed.items() if grids}}
