"""LiteRT's interpreter on the CPU, as it comes: XNNPACK takes the operators that it can."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from requant.execution.child import Remote, call
from requant.execution.executable import Executable, StoredPort
from requant.execution.session import Feed, require
from requant.grid import Array, Grid, storage_of
from requant.support.errors import InputError, as_run_error

_NAME = "LiteRT"


def load(source: Path | bytes, like: ir.Model | None = None, threads: int = 0) -> Executable:
    """A .tflite file from any tool."""
    require("ai_edge_litert", "tflite")
    try:
        content = source if isinstance(source, bytes) else Path(source).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}", "check the path") from error
    if content[4:8] != b"TFL3":
        raise InputError(f"{source!s} is not a TFLite model", "convert or copy it again")
    session = Remote(_NAME, _Interpreter, lambda: contextlib.nullcontext((content, threads or os.cpu_count())))
    return Executable.of_ports("litert", session, *call(_NAME, _Interpreter.ports, session))


def run(content: bytes, feeds: Sequence[Sequence[Array]]) -> list[list[Array]]:
    """The outputs of a .tflite file for each list of inputs."""
    return call(_NAME, _run, content, feeds)


def _run(content: bytes, feeds: Sequence[Sequence[Array]]) -> list[list[Array]]:
    return list(map(_Interpreter(content, None).run, feeds))


class _Interpreter:
    """A LiteRT interpreter, which lives in the child process."""

    def __init__(self, content: bytes, threads: int | None) -> None:
        with as_run_error(_NAME, "load"):
            module = require("ai_edge_litert.interpreter", "tflite")
            self._runner = module.Interpreter(model_content=content, num_threads=threads)
            self._inputs, self._outputs = self._runner.get_input_details(), self._runner.get_output_details()
            # A symbolic size starts as 1, which some operators refuse.
            self._allocated = all(size >= 0 for port in self._inputs for size in port["shape_signature"])
            if self._allocated:
                self._runner.allocate_tensors()
            # A signature has the names that the user gave; tensors have those of the converter.
            for key in list(self._runner.get_signature_list())[:1]:
                signature = self._runner.get_signature_runner(key)
                sides = (signature.get_input_details(), signature.get_output_details())
                for ports, named in zip((self._inputs, self._outputs), sides, strict=True):
                    names = {port["index"]: name for name, port in named.items()}
                    for port in ports:
                        port["name"] = names.get(port["index"], port["name"])
                del signature  # the interpreter refuses to run while a signature runner refers to it

    def ports(self) -> tuple[list[StoredPort], list[StoredPort]]:
        return list(map(_described, self._inputs)), list(map(_described, self._outputs))

    def __call__(self, feed: Feed) -> list[Array]:
        return self.run([feed[port["name"]] for port in self._inputs])

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        with as_run_error(_NAME, "run"):
            for port, array in zip(self._inputs, arrays, strict=True):
                if tuple(port["shape"]) != array.shape:
                    self._runner.resize_tensor_input(port["index"], array.shape, strict=True)
                    port["shape"], self._allocated = array.shape, False
            if not self._allocated:
                self._runner.allocate_tensors()
                self._allocated = True
            for port, array in zip(self._inputs, arrays, strict=True):
                self._runner.set_tensor(port["index"], array)
            self._runner.invoke()
            return [self._runner.get_tensor(port["index"]) for port in self._outputs]


def _described(port: dict[str, Any]) -> StoredPort:
    dtype, (scale, zero_point) = np.dtype(port["dtype"]), port["quantization"]
    storage = storage_of(dtype) if scale else None
    shape = tuple(int(size) if size >= 0 else None for size in port["shape_signature"])
    return StoredPort(port["name"], dtype, shape, None if storage is None else Grid.of(storage, scale, zero_point))
