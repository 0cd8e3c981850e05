"""Run a .tflite file from any tool as if it were the ONNX model: in real values, and with its names and layout."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from requant.execution.child import Remote, call
from requant.execution.session import Feed, require
from requant.grid import Array, Grid, Interval, storage_of
from requant.support.errors import InputError, as_run_error

RUNTIME = "litert"
_NAME = "LiteRT"


class Port(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]
    scale: float
    zero_point: int

    @property
    def grid(self) -> Grid | None:
        storage = storage_of(self.dtype) if self.scale else None
        return None if storage is None else Grid.of(storage, self.scale, self.zero_point)

    def as_value(self) -> ir.Value:
        dtype = ir.DataType.FLOAT if self.grid else ir.DataType.from_numpy(self.dtype)
        value = ir.Value(name=self.name, type=ir.TensorType(dtype), shape=ir.Shape(self.shape))
        value.meta["span"] = self.grid and Interval(*self.grid.bounds)
        return value


def is_flat(source: object) -> bool:
    """By its suffix, or the mark in its header."""
    if isinstance(source, bytes):
        return source[4:8] == b"TFL3"
    if not isinstance(source, str | os.PathLike):
        return False
    with contextlib.suppress(OSError):
        if Path(source).is_file():
            with Path(source).open("rb") as file:
                if is_flat(file.read(8)):
                    return True
    return Path(source).suffix.lower() == ".tflite"


def start_litert() -> None:
    """So that importing it does not count toward a model's load time."""
    call(_NAME, _import_litert)


def _import_litert() -> None:
    require("ai_edge_litert.interpreter", "tflite")


class FlatModel:
    def __init__(self, source: str | os.PathLike[str] | bytes, threads: int = 0) -> None:
        require("ai_edge_litert", "tflite")
        try:
            content = source if isinstance(source, bytes) else Path(source).read_bytes()
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}", "check the path") from error
        if not is_flat(content):
            raise InputError(f"{source!s} is not a TFLite model", "convert or copy it again")
        self.session = Remote(_NAME, _Interpreter, lambda: contextlib.nullcontext((content, threads)))
        """It takes and gives what the file stores."""
        self._inputs, self._outputs = call(_NAME, _Interpreter.ports, self.session)
        inputs, outputs = ([port.as_value() for port in ports] for ports in (self._inputs, self._outputs))
        self.interface = ir.Model(ir.Graph(inputs, outputs, nodes=[]), ir_version=10)
        """Its inputs and outputs, with floats in the place of codes."""

    def stored(self, feed: Feed) -> Feed:
        """Integers are taken for codes."""
        arrays = {port: feed[port.name] for port in self._inputs}
        return {
            port.name: port.grid.quantize(array) if port.grid and array.dtype.kind == "f" else _codes(port, array)
            for port, array in arrays.items()
        }

    def run(self, feed: Feed, like: Mapping[str, Array] | None = None) -> list[Array]:
        """An output stays in codes where its partner in `like` is."""
        outputs: Sequence[Array] = self.session(self.stored(feed))
        partners = list(like.values()) if like and len(like) == len(outputs) else [None] * len(outputs)
        return [
            port.grid.dequantize(array) if port.grid and _is_real((like or {}).get(port.name, partner)) else array
            for port, array, partner in zip(self._outputs, outputs, partners, strict=True)
        ]


def _is_real(array: Array | None) -> bool:
    return array is None or array.dtype.kind == "f"


def _codes(port: Port, array: Array) -> Array:
    """uint8 and int8 codes of one grid lie 128 apart."""
    if port.grid and array.dtype != port.dtype and array.itemsize == port.dtype.itemsize == 1:
        return np.asarray(array.view(np.uint8) ^ 128).view(port.dtype)
    return array.astype(port.dtype, copy=False)


class _Interpreter:
    """In the child process."""

    def __init__(self, content: bytes, threads: int) -> None:
        with as_run_error(_NAME, "load"):
            module = require("ai_edge_litert.interpreter", "tflite")
            self._runner = module.Interpreter(model_content=content, num_threads=threads or os.cpu_count())
            self._runner.allocate_tensors()
            self._inputs, self._outputs = self._runner.get_input_details(), self._runner.get_output_details()
            # A signature has the names that the user gave; tensors have those of the converter.
            for key in list(self._runner.get_signature_list())[:1]:
                signature = self._runner.get_signature_runner(key)
                sides = (signature.get_input_details(), signature.get_output_details())
                for ports, named in zip((self._inputs, self._outputs), sides, strict=True):
                    names = {port["index"]: name for name, port in named.items()}
                    for port in ports:
                        port["name"] = names.get(port["index"], port["name"])

    def ports(self) -> tuple[list[Port], list[Port]]:
        def described(port: dict[str, Any]) -> Port:
            shape = tuple(int(size) if size >= 0 else None for size in port["shape_signature"])
            return Port(port["name"], np.dtype(port["dtype"]), shape, *port["quantization"])

        return list(map(described, self._inputs)), list(map(described, self._outputs))

    def __call__(self, feed: Feed) -> list[Array]:
        with as_run_error(_NAME, "run"):
            for port in self._inputs:
                if tuple(port["shape"]) != (shape := feed[port["name"]].shape):
                    self._runner.resize_tensor_input(port["index"], shape, strict=True)
                    port["shape"], port["stale"] = shape, True
            if [port for port in self._inputs if port.pop("stale", False)]:
                self._runner.allocate_tensors()
            for port in self._inputs:
                self._runner.set_tensor(port["index"], feed[port["name"]])
            self._runner.invoke()
            return [self._runner.get_tensor(port["index"]) for port in self._outputs]
