"""Back ends, formats and runtimes by name. Only this package knows which one a run is for."""

import importlib
import os
from dataclasses import dataclass

from requant.backends import onnxruntime, openvino, qnn, tensorrt, tflite
from requant.backends.backend import Backend, Emitter
from requant.backends.expand_qdq import cast_boundaries
from requant.backends.float16.analysis import overflow_findings
from requant.backends.relax import TVM
from requant.errors import unknown_name
from requant.passes.dialects import report_leftovers
from requant.passes.job import Job
from requant.passes.legalize.unmet import report_unmet_limits
from requant.passes.manager import Hook, PassManager, Run, Step
from requant.targets.settings import read_target
from requant.verification.runtime import REFERENCE, Runtime

__all__ = ["FORMATS", "Format", "find_format", "find_runtime", "load_backend", "overflow_findings", "pass_manager"]

_BACKENDS: dict[str, type[Backend]] = {
    "qdq": Backend,
    "onnxruntime": onnxruntime.OnnxRuntime,
    "qoperator": onnxruntime.QOperator,
    "openvino": openvino.OpenVino,
    "qnn": qnn.Qnn,
    "tensorrt": tensorrt.TensorRT,
    "tflite": tflite.TFLite,
    "circle": tflite.Circle,
    "tflite-micro": tflite.TFLiteMicro,
    "ethos-u": tflite.EthosU,
}
_RUNTIMES = {each.name: each for each in (REFERENCE, onnxruntime.RUNTIME, openvino.RUNTIME, qnn.RUNTIME, TVM)}
_KEYED: Step = (qnn.KEYED, openvino.KEYED, cast_boundaries)
"""Passes that a target's keys switch on, whichever back end it has."""


@dataclass(frozen=True)
class Format:
    name: str
    default_target: str
    writer: str = ""
    """The module with its `emit`, imported only when asked for. With none, the back end writes it."""
    fits_target: bool = True
    """Whether grids are completed and fitted first. If not, the writer gets the graph as it was lifted."""
    checks_limits: bool = False
    """Whether it checks the target's limits on its own operators, and not on the ONNX graph."""

    falls_back: bool = True
    """Whether it can hold a region as the input model has it."""

    def emitter(self, backend: Backend) -> Emitter:
        writer = backend.writer if backend.writer and backend.format == self.name else self.writer
        return importlib.import_module(f"{__name__}.{writer}").emit if writer else backend.emit


FORMATS = {
    format.name: format
    for format in (
        Format("qdq", "ort-cpu"),
        Format("integer", "onnx-integer", "qoperator.writer"),
        Format("primitives", "generic", "primitives", fits_target=False, falls_back=False),
        Format("float16", "generic", "float16.writer", fits_target=False),
        Format("relax", "tvm", "relax"),
        Format("tflite", "tflite", "tflite.writer", checks_limits=True),
        Format("circle", "circle", "tflite.circle", checks_limits=True),
    )
}


def find_format(name: str) -> Format:
    if name not in FORMATS:
        raise unknown_name("format", name, FORMATS)
    return FORMATS[name]


def find_runtime(name: str) -> Runtime:
    if name not in _RUNTIMES:
        raise unknown_name("runtime", name, _RUNTIMES)
    return _RUNTIMES[name]


def load_backend(target: str | os.PathLike[str]) -> Backend:
    """For a built-in target by its name, or a target file by its path."""
    settings = read_target(target)
    return _BACKENDS[settings.backend](settings.target, _RUNTIMES[settings.runtime])


def pass_manager(job: Job, backend: Backend, format: Format) -> PassManager:
    hooks = {**backend.hooks, Hook.ENCODED: (_KEYED, backend.hooks.get(Hook.ENCODED, ()))}
    skipped: dict[Run, Step] = {report_unmet_limits: (), report_leftovers: ()} if format.checks_limits else {}
    return PassManager(job, hooks, {**backend.substitutes, **skipped})
