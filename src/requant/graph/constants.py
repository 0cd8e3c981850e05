"""Read constants and derive new ones, without holding a large model's weights in memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from requant.graph.lifted import DEQUANTIZE, node_grid
from requant.graph.nodes import attribute, dims, operand, produced_by
from requant.grid import Array, Grid, Storage
from requant.support.errors import InputError

LAZY_FROM = 1 << 16
"""Tensors with this many elements are computed when they are read, and not kept."""


def tensor_of(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The tensor of an initializer that callers cannot override."""
    return None if value is None or value.is_graph_input() else value.const_value


def declared_constant(value: ir.Value) -> ir.TensorProtocol | None:
    """Before a model is normalized: the tensor of a Constant, or of an initializer that may be an input too."""
    node = produced_by(value, "Constant")
    if node is None:
        return value.const_value
    if len(node.attributes) == 1 and isinstance(tensor := attribute(node, "value"), ir.serde.TensorProtoTensor):
        return tensor  # onnx-ir would check it against a protocol, which takes a hundred times as long
    return None if "sparse_value" in node.attributes else ir.convenience.get_const_tensor(value)


def read(tensor: ir.TensorProtocol) -> Array:
    if not isinstance(tensor, ir.ExternalTensor):
        return np.asarray(tensor.numpy())
    try:
        if tensor.dtype.bitwidth >= 8:  # mapping and then copying would take twice the memory
            return np.fromfile(tensor.path, tensor.dtype.numpy(), tensor.size, offset=tensor.offset or 0).reshape(
                shape_of(tensor)
            )
        array = np.array(tensor.numpy())
        tensor.release()  # a mapped tensor holds a file descriptor
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read `{tensor.name}` from {tensor.path}: {error}", "copy the file again") from error
    return array


def array_of(value: ir.Value | None) -> Array | None:
    tensor = tensor_of(value)
    return None if tensor is None else read(tensor)


def shape_of(tensor: ir.TensorProtocol) -> tuple[int, ...]:
    return tuple(tensor.shape.numpy())


def computed(compute: Callable[[], Array], dtype: DTypeLike, shape: Sequence[int]) -> ir.TensorProtocol:
    """A tensor of what `compute` returns: at once if it is small, else each time that it is read."""

    def build() -> ir.TensorProtocol:
        return ir.Tensor(np.asarray(compute(), order="C").astype(dtype, copy=False).reshape(shape))

    if math.prod(shape) < LAZY_FROM:
        return build()
    return ir.LazyTensor(build, ir.DataType.from_numpy(np.dtype(dtype)), ir.Shape(shape))


@dataclass(frozen=True)
class Stored:
    """A constant held as integer codes on a grid."""

    tensor: ir.TensorProtocol
    grid: Grid

    @staticmethod
    def rounding(tensor: ir.TensorProtocol, grid: Grid) -> Stored:
        return Stored(computed(lambda: grid.quantize(read(tensor)), grid.storage.dtype, shape_of(tensor)), grid.full)

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.tensor)

    def codes(self) -> Array:
        return read(self.tensor)

    def centered(self) -> Array:
        return self.grid.centered(self.codes())

    def values(self) -> Array:
        return self.grid.dequantize(self.codes())

    def as_floats(self) -> ir.TensorProtocol:
        return computed(self.values, self.grid.scale.dtype, self.shape)

    def rounded_to(self, grid: Grid) -> Stored:
        """What a pair on `grid` makes of this constant."""
        own = self.grid
        if not (own.per_tensor and grid.per_tensor and own.storage.bits == 8):
            return Stored.rounding(self.as_floats(), grid)
        table = grid.quantize(own.dequantize(np.arange(256, dtype=np.uint8).view(own.storage.dtype)))
        return Stored(computed(lambda: table[self.codes().view(np.uint8)], table.dtype, self.shape), grid.full)

    def recoded(self, grid: Grid, change: Callable[[Array], Array] = lambda centered: centered) -> Stored:
        """A constant on `grid` whose centered codes are `change` of this one's."""

        def codes() -> Array:
            centered = change(self.centered())
            return np.asarray(centered + grid.spread(grid.zero_point.astype(centered.dtype), self.shape))

        return Stored(computed(codes, grid.storage.dtype, self.shape), grid)

    def retyped(self, storage: Storage) -> Stored:
        """The same values in a type that is as wide, with shifted codes, or in a wider one."""
        own = self.grid.storage
        return self.recoded(self.grid.shifted(storage, (storage.lowest - own.lowest) * (storage.bits == own.bits)).full)

    def times(self, factor: Array, axis: int | None) -> Stored:
        """This constant times a factor along `axis`: its magnitude goes to the scales, its sign to the codes."""
        if not factor.ndim or (factor == factor.flat[0]).all():
            factor, axis = np.asarray(factor.flat[0]), None
        grid = self.grid.times(np.where(factor == 0, 1.0, factor), axis)
        if (factor > 0).all():
            return Stored(self.tensor, grid)
        signs = np.sign(factor).astype(np.int8)
        if axis is not None:
            signs = signs.reshape([-1] + [1] * (len(self.shape) - axis - 1))
        return self.recoded(grid, lambda centered: centered * signs)


def stored_of(value: ir.Value | None) -> Stored | None:
    node = produced_by(value, DEQUANTIZE)
    tensor = None if node is None else tensor_of(operand(node))
    return None if node is None or tensor is None else Stored(tensor, node_grid(node))


def is_constant(value: ir.Value | None) -> bool:
    return tensor_of(value) is not None or stored_of(value) is not None


def values_of(value: ir.Value | None) -> Array | None:
    """The values of a constant, whether it is stored as they are or as codes."""
    stored = stored_of(value)
    return array_of(value) if stored is None else stored.values()


def scalar_of(value: ir.Value | None) -> float | None:
    if value is None or any(size != 1 for size in dims(value) or ()):
        return None
    array = values_of(value)
    return float(array.item()) if array is not None and array.size == 1 else None


def as_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The real values of a constant, whether it is stored as they are or as codes, without reading them."""
    stored = stored_of(value)
    return tensor_of(value) if stored is None else stored.as_floats()
