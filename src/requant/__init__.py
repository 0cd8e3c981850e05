"""requant: a compiler for quantized ONNX models.

The names listed here are the public API; the modules under this package are not.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from requant.support.errors import InputError, RequantError, VerificationError

if TYPE_CHECKING:
    from requant.backends.native.library import load
    from requant.commands.evaluate import evaluate
    from requant.commands.race import race
    from requant.commands.verify import verify
    from requant.inspection.examine import inspect
    from requant.pipeline import optimize
    from requant.qdq_ops import dequantize, quantize
    from requant.record import Report, Verification
    from requant.report.files import load_report, save_report
    from requant.result import Result

__version__ = "0.2.0"
__all__ = [
    "InputError",
    "Report",
    "RequantError",
    "Result",
    "Verification",
    "VerificationError",
    "dequantize",
    "evaluate",
    "inspect",
    "load",
    "load_report",
    "optimize",
    "quantize",
    "race",
    "save_report",
    "verify",
]

# Importing onnx takes seconds, so nothing does until it is needed.
_HOMES = {
    "dequantize": "qdq_ops",
    "evaluate": "commands.evaluate",
    "inspect": "inspection.examine",
    "load": "backends.native.library",
    "load_report": "report.files",
    "optimize": "pipeline",
    "quantize": "qdq_ops",
    "race": "commands.race",
    "save_report": "report.files",
    "verify": "commands.verify",
    "Report": "record",
    "Result": "result",
    "Verification": "record",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'requant' has no attribute {name!r}")
    return getattr(importlib.import_module(f"requant.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
