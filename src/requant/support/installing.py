"""Commands that add packages to the environment that requant runs in, and never replace its ONNX Runtime."""

import importlib.util
import re
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

_PLAIN = "onnxruntime"


def how_to_add_extra(extra: str) -> str:
    """It names the extra's own packages, since installing requant again would bring the plain ONNX Runtime."""
    try:
        lines = metadata.requires("requant") or []
    except metadata.PackageNotFoundError:
        lines = []
    packages = [line.partition(";")[0].strip() for line in lines if re.search(rf"extra == .{extra}.$", line)]
    if not packages:
        return f"install the packages that requant's pyproject.toml lists for `{extra}`"
    # ONNX Runtime's plug-ins depend on its plain build.
    brings_runtime = any(package.startswith(_PLAIN) for package in packages)
    return how_to_install(packages, ["--no-deps"] * (brings_runtime and _other_variant() is not None))


def how_to_restore_runtime() -> str:
    """All variants of ONNX Runtime share one folder, so removing one of two damages the other."""
    if (variant := _other_variant()) is not None:
        return how_to_install([f"{variant.name}=={variant.version}"], ["--force-reinstall", "--no-deps"])
    return how_to_install([_PLAIN], ["--force-reinstall", "--no-deps"] * any(metadata.distributions(name=_PLAIN)))


def how_to_install(packages: Sequence[str], flags: Sequence[str] = ()) -> str:
    return f"run `{' '.join([*_installer(), *flags, *map(_quoted, packages)])}`"


def _installer() -> list[str]:
    """A bare `pip` may belong to another environment, and those of pipx and uv have none of their own."""
    home, python = Path(sys.prefix), _quoted(sys.executable)
    if (home / "pipx_metadata.json").exists():
        return ["pipx", "runpip", _quoted(home.name), "install"]
    if importlib.util.find_spec("pip") is None:
        return ["uv", "pip", "install", "--python", python]
    return [python, "-m", "pip", "install"]


def _other_variant() -> metadata.Distribution | None:
    """Such as onnxruntime-gpu. Its record of files outlasts the files, and tells it from a plug-in of a like name."""
    for each in metadata.distributions():
        files = each.read_text("RECORD") or ""
        if re.search(rf"^{_PLAIN}/__init__\.py,", files, re.MULTILINE) and each.name.lower() != _PLAIN:
            return each
    return None


def _quoted(word: str) -> str:
    """Double quotes work in the shells of every system."""
    return word if re.fullmatch(r"[\w./\\:=-]+", word) else f'"{word}"'
