"""Find the int8 weights that can overflow a CPU's kernels in a plain ONNX model, and turn them into uint8.

Older x86 and Arm cores add each two products of an activation and an int8 weight in 16 bits. Kernels for uint8 weights
widen first, and are right everywhere. "Weights" are a product's second operand, which need not be a constant.
"""

import enum
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from requant.graph.constants import computed, declared_constant, read, shape_of
from requant.graph.edit import Edit
from requant.graph.nodes import attribute, dims, name_of, nodes_of, op_of, operand, optional_operand, static_shape
from requant.graph.opset import opset_of
from requant.grid import INT8
from requant.ops import before_moves
from requant.ops.qoperators import SIGNATURES, WEIGHT_AT

SAFE_CODE = 64
"""Two products of a uint8 and a weight up to this size fit 16 bits."""
BYTE_SUMS_OPSET = 14
"""The first whose Add takes uint8."""
ADDS_BYTES = "adds_bytes"
"""A key of a model's `meta`: false if its runtime may be too old to add uint8 tensors."""

_PLACES: dict[str, tuple[tuple[int, ...], ...]] = {
    **{op: (SIGNATURES[op].operands[1][::2],) for op in WEIGHT_AT},
    **dict.fromkeys(("ConvInteger", "MatMulInteger", "DynamicQuantizeMatMul"), ((1, 3),)),
    "QAttention": ((1, 7),),
    "DynamicQuantizeLSTM": ((1, 9), (2, 11)),
    "DequantizeLinear": ((0, 2),),
}
"""The input indices of each weight and its zero point."""
_FUSED = ("Conv", "Gemm", "MatMul")
"""Runtimes make an integer kernel of these and the DequantizeLinear nodes before them."""


class Overflow(enum.Flag):
    NONE = 0
    SATURATION = enum.auto()
    """On x86 without VNNI, a sum of two products sticks at the limits of int16."""
    WRAPPING = enum.auto()
    """On Arm without dot products, -128 * -128 twice wraps around."""
    ANY = SATURATION | WRAPPING


@dataclass(frozen=True)
class SignedWeights:
    layer: ir.Node
    holder: ir.Node
    """The node that reads the int8 values: the layer itself, or the DequantizeLinear before it."""

    @property
    def signed_input(self) -> bool:
        source = before_moves(operand(self.layer)).producer()
        return self.holder is not self.layer and source is not None and operand(source).dtype == ir.DataType.INT8

    @property
    def depthwise(self) -> bool:
        """Whether the layer is depthwise. Such kernels widen each product on x86, but wrap on every Arm core."""
        groups, weights = attribute(self.layer, "group", 1), self._weights()[0]
        sizes = (dims(weights) or []) if (tensor := _constant(weights)) is None else list(shape_of(tensor))
        return self.layer.op_type in ("Conv", "QLinearConv") and groups > 1 and sizes[:2] == [groups, 1]

    def overflow(self) -> Overflow:
        """What these weights can cause on some input, whichever of them a kernel pairs."""
        found = Overflow.NONE
        for value in self._weights():
            if (tensor := _constant(value)) is None:
                found = Overflow.ANY
                break
            codes = read(tensor)
            if codes.max(initial=0) > SAFE_CODE or codes.min(initial=0) < -SAFE_CODE:
                found |= Overflow.SATURATION
            within_channel = tuple(range(1, codes.ndim)) if self.depthwise else None
            if np.any(np.count_nonzero(codes == INT8.lowest, axis=within_channel) > 1):
                found |= Overflow.WRAPPING
        return found & Overflow.WRAPPING if self.depthwise else found

    def _weights(self) -> list[ir.Value]:
        return [operand(self.holder, index) for index, _ in _PLACES[self.holder.op_type]]


def signed_weights(model: ir.Model) -> Iterator[SignedWeights]:
    return filter(None, map(signed_weights_of, nodes_of(model)))


def signed_weights_of(layer: ir.Node) -> SignedWeights | None:
    if op_of(layer) in _FUSED:
        source, holder = (before_moves(operand(layer, index)).producer() for index in (0, 1))
        if source is None or holder is None or {source.op_type, holder.op_type} != {"DequantizeLinear"}:
            return None
        fuses = _stored_type(source, 0, 2) in (ir.DataType.UINT8, ir.DataType.INT8)
        if not fuses or attribute(holder, "block_size"):
            return None
    elif layer.op_type in _PLACES and layer.op_type != "DequantizeLinear":
        holder = layer
        if operand(layer).dtype == ir.DataType.INT8:  # no kernel takes an int8 input with uint8 weights
            return None
    else:
        return None
    signed = all(_stored_type(holder, *places) == ir.DataType.INT8 for places in _PLACES[holder.op_type])
    return SignedWeights(layer, holder) if signed else None


def _stored_type(node: ir.Node, codes: int, zero_point: int) -> ir.DataType | None:
    zero = optional_operand(node, zero_point)
    return operand(node, codes).dtype or (zero.dtype if zero is not None else None)


def _constant(value: ir.Value) -> ir.TensorProtocol | None:
    return None if value.is_graph_input() else declared_constant(value)


def unsign_weights(edit: Edit, holder: ir.Node) -> None:
    """Add 128 to the weights and to their zero point, so that every product stays what it was."""
    for codes, zero_point in _PLACES[holder.op_type]:
        zero = _unsigned_zero_point(edit, holder, zero_point)
        edit.set_input(holder, codes, _unsigned(edit, operand(holder, codes), holder))
        edit.set_input(holder, zero_point, zero)


def _unsigned_zero_point(edit: Edit, node: ir.Node, index: int) -> ir.Value:
    if (zero := optional_operand(node, index)) is not None:
        return _unsigned(edit, zero, node, shares=False)
    shape = static_shape(operand(node, 1)) if node.op_type.endswith("uantizeLinear") else None
    return edit.constant(np.full(shape or (), -INT8.lowest, np.uint8), f"{name_of(node)}_zero_point")


def _unsigned(edit: Edit, value: ir.Value, reader: ir.Node, *, shares: bool = True) -> ir.Value:
    """Weights that another node `shares` stay in the file once: the runtime converts them as it loads the model."""
    tensor, source, name = _constant(value), value.producer(), f"{name_of(value)}_uint8"
    if tensor is not None and not (shares and len(value.uses()) > 1):
        return edit.constant(computed(lambda: read(tensor).view(np.uint8) ^ 128, np.uint8, shape_of(tensor)), name)
    at = edit.at(reader, like=value)
    if source is not None and source.op_type == "QuantizeLinear":
        inputs = [*source.inputs[:2], _unsigned_zero_point(edit, source, 2)]
        attributes = {**source.attributes, "output_dtype": None}
        return at[f"{source.domain}.{source.op_type}"](*inputs, name=name, dtype=ir.DataType.UINT8, **attributes)
    # Bytes wrap around to the same result, and take a quarter of the memory while the runtime folds them.
    adds_bytes = opset_of(edit.model) >= BYTE_SUMS_OPSET and edit.model.meta.get(ADDS_BYTES, True)
    wide = ir.DataType.UINT8 if adds_bytes else ir.DataType.INT32
    shifted = at.Add(at.Cast(value, to=wide), -INT8.lowest, name=name, dtype=wide)
    return at.cast(shifted, ir.DataType.UINT8)
