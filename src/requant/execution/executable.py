"""A loaded model of any format, which takes and gives real values as another version of the model does."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from requant.execution.session import Feed, Session
from requant.graph.interface import fed_inputs
from requant.graph.nodes import fits, name_of
from requant.grid import Array, Grid, Interval
from requant.support.errors import InputError

Outputs = dict[str, Array]


class StoredPort(NamedTuple):
    """An input or output of a file that is no ONNX model."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]
    grid: Grid | None

    def as_value(self) -> ir.Value:
        dtype = ir.DataType.FLOAT if self.grid else ir.DataType.from_numpy(self.dtype)
        value = ir.Value(name=self.name, type=ir.TensorType(dtype), shape=ir.Shape(self.shape))
        value.meta["span"] = self.grid and Interval(*self.grid.bounds)
        return value

    def stored(self, array: Array) -> Array:
        """Integers are taken for codes. uint8 and int8 codes of one grid lie 128 apart."""
        if self.grid and array.dtype.kind == "f":
            return self.grid.quantize(array)
        if self.grid and array.dtype != self.dtype and array.itemsize == self.dtype.itemsize == 1:
            return np.asarray(array.view(np.uint8) ^ 128).view(self.dtype)
        return array.astype(self.dtype, copy=False)


@dataclass(frozen=True)
class Executable:
    model: ir.Model
    """For a file with stored ports, only its inputs and outputs, with floats in the place of codes."""
    runtime: str
    session: Session
    """It takes and gives what the file stores, and is what gets timed."""
    stored_inputs: Sequence[StoredPort] = ()
    stored_outputs: Sequence[StoredPort] = ()

    @staticmethod
    def of_ports(
        runtime: str, session: Session, inputs: Sequence[StoredPort], outputs: Sequence[StoredPort]
    ) -> "Executable":
        sides = ([port.as_value() for port in ports] for ports in (inputs, outputs))
        return Executable(ir.Model(ir.Graph(*sides, nodes=[]), ir_version=10), runtime, session, inputs, outputs)

    @property
    def has_graph(self) -> bool:
        return not self.stored_outputs

    def fitted(self, feed: Feed) -> Feed | None:
        """Another version's feed, by name or else by position, with channels moved if need be. None if it cannot be."""
        inputs = fed_inputs(self.model)
        arrays = _paired(list(map(name_of, inputs)), feed)
        if arrays is None:
            return None
        fitted = {}
        for value, array in zip(inputs, arrays, strict=True):
            moved = _moved(array, partial(_may_have, value))
            dtype = array.dtype if value.dtype is None or value.meta.get("span") else value.dtype.numpy()
            if moved is None or (dtype.kind == "f") != (array.dtype.kind == "f"):
                return None
            fitted[name_of(value)] = moved.astype(dtype, copy=False)
        return fitted

    def stored(self, feed: Feed) -> Feed:
        """What `session` takes."""
        return feed if self.has_graph else {port.name: port.stored(feed[port.name]) for port in self.stored_inputs}

    def run(self, feed: Feed, like: Outputs | None = None) -> Outputs:
        """With `like`, the outputs have its names and layouts, and stay codes where it has integers."""
        arrays = self.session(self.stored(feed))
        if not all(isinstance(array, np.ndarray | np.generic) for array in arrays):
            raise InputError("an output is a sequence or a map, which no metric reads", "cut it off with `--outputs`")
        outputs = dict(zip(map(name_of, self.model.graph.outputs), map(np.asarray, arrays), strict=True))
        partners = dict(zip(outputs, _paired(list(outputs), like or {}) or (), strict=False))
        for name, _, _, grid in self.stored_outputs:
            if grid and (name not in partners or partners[name].dtype.kind == "f"):
                outputs[name] = grid.dequantize(outputs[name])
        if like is None:
            return outputs
        if (paired := _paired(list(like), outputs)) is None:
            message = f"one model has {len(like)} outputs, and another {len(outputs)} with other names"
            raise InputError(message, "give versions of one model")
        moved = (_moved(array, want.shape.__eq__) for array, want in zip(paired, like.values(), strict=True))
        return {name: array if new is None else new for name, array, new in zip(like, paired, moved, strict=True)}


def _may_have(value: ir.Value, shape: tuple[int, ...]) -> bool:
    return value.shape is None or fits(value, shape)


def _paired(names: Sequence[str], arrays: Mapping[str, Array]) -> list[Array] | None:
    if set(names) <= set(arrays):
        return [arrays[name] for name in names]
    return list(arrays.values()) if len(arrays) == len(names) else None


def _moved(array: Array, suits: Callable[[tuple[int, ...]], bool]) -> Array | None:
    """The array in a layout that suits: as it is, or with its channels last or first."""
    turned = [np.moveaxis(array, 1, -1), np.moveaxis(array, -1, 1)] if array.ndim > 2 else []
    return next((np.asarray(each, order="C") for each in [array, *turned] if suits(each.shape)), None)
