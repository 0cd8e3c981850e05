"""The ONNX Runtime that is installed. It may be any flavour, and older than the newest that requant knows."""

import importlib
from typing import Any

from requant.support.errors import InputError


def import_onnxruntime() -> Any:
    try:
        module = importlib.import_module("onnxruntime")
        module.InferenceSession  # noqa: B018, as removing one of two flavours leaves an empty folder
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"ONNX Runtime is missing or damaged ({error})",
            "run `pip install --force-reinstall --no-deps onnxruntime`, or the same with your flavour's name, "
            "such as `onnxruntime-gpu`",
        ) from error
    return module


def onnxruntime_minor() -> int:
    """22 for release 1.22.1."""
    return int(import_onnxruntime().__version__.split(".")[1])
