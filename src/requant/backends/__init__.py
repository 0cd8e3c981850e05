"""Back ends, formats and runtimes by name. Only this package knows which one a run is for."""

import os
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from requant.backends.backend import Backend, Emitter
from requant.backends.expand_qdq import cast_boundaries
from requant.passes.dialects import report_leftovers
from requant.passes.job import Job
from requant.passes.legalize.float_pairs import spell_out_unfitted_pairs
from requant.passes.legalize.unmet import report_unmet_limits
from requant.passes.manager import Hook, PassManager, Run, Step
from requant.record import Finding
from requant.support.errors import unknown_name
from requant.targets import Target
from requant.targets.settings import read_target
from requant.verification.runtime import REFERENCE, Runtime

__all__ = ["FORMATS", "Format", "find_format", "find_runtime", "load_backend", "overflow_findings", "pass_manager"]

# These name what they stand for, so that a run imports only the folders that it needs.
_BACKENDS = {
    "qdq": "backend:Backend",
    "onnxruntime": "onnxruntime:OnnxRuntime",
    "qoperator": "onnxruntime:QOperator",
    "openvino": "openvino:OpenVino",
    "qnn": "qnn:Qnn",
    "tensorrt": "tensorrt:TensorRT",
    "tflite": "tflite:TFLite",
    "circle": "tflite:Circle",
    "tflite-micro": "tflite:TFLiteMicro",
    "ethos-u": "tflite:EthosU",
}
_RUNTIMES = {
    "onnxruntime": "onnxruntime:RUNTIME",
    "openvino": "openvino:RUNTIME",
    "qnn": "qnn:RUNTIME",
    "tvm": "relax.writer:TVM",
}
_KEYED: dict[str, Callable[[Target], object]] = {
    "qnn:KEYED": lambda target: target.ties == "up" or target.rescaling != "exact",
    "openvino:KEYED": lambda target: target.saturating_pairs or target.emulated_types,
}
"""Passes that a target's keys switch on, whichever back end it has."""


def _imported(name: str) -> Any:
    return pkgutil.resolve_name(f"{__name__}.{name}")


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
    suffixes: tuple[str, ...] = (".onnx",)
    """Those of its files. With no `--format`, the first format that has the output's suffix is written."""

    def emitter(self, backend: Backend) -> Emitter:
        writer = backend.writer if backend.writer and backend.format == self.name else self.writer
        emit: Emitter = _imported(f"{writer}:emit") if writer else backend.emit
        return emit


FORMATS = {
    format.name: format
    for format in (
        Format("qdq", "ort-cpu"),
        Format("integer", "onnx-integer", "onnxruntime.integer.writer"),
        Format("primitives", "generic", "primitives", fits_target=False, falls_back=False),
        Format("float16", "generic", "float16.writer", fits_target=False),
        Format("relax", "tvm", "relax.writer", suffixes=(".json",)),
        Format("tflite", "tflite", "tflite.writer", checks_limits=True, suffixes=(".tflite",)),
        Format("circle", "circle", "tflite.circle", checks_limits=True, suffixes=(".circle",)),
    )
}


def find_format(name: str) -> Format:
    if name not in FORMATS:
        raise unknown_name("format", name, FORMATS)
    return FORMATS[name]


def find_runtime(name: str) -> Runtime:
    if name not in (names := (REFERENCE.name, *_RUNTIMES)):
        raise unknown_name("runtime", name, names)
    runtime: Runtime = _imported(_RUNTIMES[name]) if name in _RUNTIMES else REFERENCE
    return runtime


def load_backend(target: str | os.PathLike[str]) -> Backend:
    """For a built-in target by its name, or a target file by its path."""
    settings = read_target(target)
    kind: type[Backend] = _imported(_BACKENDS[settings.backend])
    if settings.runtime == "onnxruntime":
        return kind(settings.target, _imported("onnxruntime:runtime_on")(settings.target))
    return kind(settings.target, find_runtime(settings.runtime))


def overflow_findings(model: ir.Model) -> Iterator[Finding]:
    """What float16 would do to a lifted model."""
    from requant.backends.float16 import analysis

    return analysis.overflow_findings(model)


def pass_manager(job: Job, backend: Backend, format: Format) -> PassManager:
    keyed = tuple(_imported(name) for name, wanted in _KEYED.items() if wanted(job.target))
    hooks = {**backend.hooks, Hook.ENCODED: (keyed, cast_boundaries, backend.hooks.get(Hook.ENCODED, ()))}
    left_to_writer = (report_unmet_limits, report_leftovers, spell_out_unfitted_pairs) if format.checks_limits else ()
    skipped: dict[Run, Step] = dict.fromkeys(left_to_writer, ())
    return PassManager(job, hooks, {**backend.substitutes, **skipped})
