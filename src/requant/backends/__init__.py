"""Output formats. Each is a module with an `emit` function, imported only when asked for."""

from __future__ import annotations

import importlib
from dataclasses import dataclass

from requant.backends.artifact import Emitter
from requant.errors import unknown_name


@dataclass(frozen=True)
class Format:
    name: str
    default_target: str
    writer: str
    fits_target: bool = True
    """Whether grids are completed and fitted first. If not, the emitter gets the graph as it was lifted."""

    def emitter(self) -> Emitter:
        emit: Emitter = importlib.import_module(f"requant.backends.{self.writer}").emit
        return emit


FORMATS = {
    format.name: format
    for format in (
        Format("qdq", "ort-cpu", "qdq"),
        Format("integer", "onnx-integer", "qoperator.writer"),
        Format("primitives", "generic", "primitives", fits_target=False),
        Format("float16", "generic", "float16.writer", fits_target=False),
        Format("relax", "tvm", "relax"),
        Format("tflite", "tflite", "tflite.writer"),
        Format("circle", "circle", "tflite.circle"),
    )
}


def find_format(name: str) -> Format:
    if name not in FORMATS:
        raise unknown_name("format", name, FORMATS)
    return FORMATS[name]
