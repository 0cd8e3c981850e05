"""The ONNX Runtime that is installed. It may be any variant, and older than the newest that requant knows."""

import importlib
from typing import Any

from requant.support.errors import InputError


def import_onnxruntime() -> Any:
    try:
        module = importlib.import_module("onnxruntime")
        module.InferenceSession  # noqa: B018, as removing one of two variants leaves an empty folder
    except (ImportError, AttributeError) as error:
        from requant.support.installing import how_to_restore_runtime

        raise InputError(f"ONNX Runtime is missing or damaged ({error})", how_to_restore_runtime()) from error
    return module


def onnxruntime_minor() -> int:
    """22 for release 1.22.1."""
    return int(import_onnxruntime().__version__.split(".")[1])
