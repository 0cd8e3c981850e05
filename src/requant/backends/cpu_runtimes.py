"""The runtimes that really run on this CPU: what is compiled for each, and how an application loads that."""

import importlib.util
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from requant.backends.openvino import runtime as openvino
from requant.backends.relax import runtime as relax
from requant.backends.runnable import Runnable
from requant.backends.tflite.runtimes import onert
from requant.execution import ort
from requant.execution.session import Session
from requant.graph.interface import fed_inputs
from requant.graph.nodes import name_of
from requant.support.errors import InputError, unknown_name

EMULATED = "`qnn` and other chips' runtimes are left out, as an emulator's time says nothing of the chip's"


@dataclass(frozen=True)
class CpuRuntime:
    name: str
    module: str
    extra: str
    """The extra that installs `module`."""
    format: str
    target: str
    suffix: str
    open_file: Callable[[Path, list[str], int], Session] | None = None
    """From a file, the names of its inputs in order, and a number of threads. With none, it is a .tflite file."""
    reads_onnx: bool = True
    usually_slow: bool = False
    settings: str = ""
    """What an application must set to get what was verified and timed."""

    @property
    def installed(self) -> bool:
        return importlib.util.find_spec(self.module) is not None

    def file_name(self, source: Path) -> str:
        """Of what is compiled from `source`."""
        return f"{source.stem}.{self.name}{self.suffix}"

    def load(self, path: Path, like: ir.Model, threads: int) -> Runnable:
        """The file holds a version of the model `like`."""
        if self.open_file is None:
            return Runnable.of_flat(path, threads)
        return Runnable(like, self.name, self.open_file(path.absolute(), list(map(name_of, fed_inputs(like))), threads))


def _in_onnxruntime(path: Path, inputs: list[str], threads: int) -> Session:
    return ort.load_file(path, threads)


_ALL = (
    CpuRuntime("onnxruntime", "onnxruntime", "", "qdq", "ort-cpu", ".onnx", _in_onnxruntime),
    CpuRuntime(
        "openvino", "openvino", "openvino", "qdq", "openvino", ".onnx", openvino.load_file, settings=openvino.SETTINGS
    ),
    CpuRuntime("litert", "ai_edge_litert", "tflite", "tflite", "tflite", ".tflite", reads_onnx=False),
    CpuRuntime(
        "onert", "onert", "onert", "circle", "circle", ".circle", onert.load_file, reads_onnx=False, usually_slow=True
    ),
    CpuRuntime("tvm", "tvm", "relax", "relax", "tvm", ".json", relax.load_file, usually_slow=True),
)


def cpu_runtimes(names: Iterable[str] = ()) -> list[CpuRuntime]:
    """With no names, all of them."""
    wanted, known = set(names), [runtime.name for runtime in _ALL]
    if "qnn" in wanted:
        raise InputError("`qnn` is emulated here, so its time says nothing of the chip's", "time it on the device")
    for name in sorted(wanted.difference(known)):
        raise unknown_name("runtime", name, known)
    return [runtime for runtime in _ALL if runtime.name in wanted or not wanted]
