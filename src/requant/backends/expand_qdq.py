"""Write QuantizeLinear and DequantizeLinear as plain arithmetic, with the same bits."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from requant.frontend.inference import call_of
from requant.frontend.lift import RAW_OPS
from requant.graph.constants import LAZY_FROM, array_of, computed, read, shape_of, tensor_of
from requant.graph.editor import Edit, Editor, producer_of
from requant.graph.lower import tidy
from requant.graph.nodes import attribute, name_of, nodes_of, op_of, operand, optional_operand, static_shape
from requant.graph.opset import opset_of, upgrade
from requant.grid import storage_of
from requant.grid.linear import largest_float
from requant.qdq_ops.signature import Call
from requant.record import Finding

_FLOAT, _INT8, _INT32, _INT64 = ir.DataType.FLOAT, ir.DataType.INT8, ir.DataType.INT32, ir.DataType.INT64
_PACKED = {ir.DataType.INT4: 21, ir.DataType.UINT4: 21, ir.DataType.INT2: 25, ir.DataType.UINT2: 25}
"""With the opset from which Cast takes them. Few back ends do, so their codes travel as int8 wherever they can."""


def legalize(editor: Editor, keeps: Callable[[Call], bool] = lambda call: False) -> None:
    """Replace the Q and DQ nodes of a lowered model, but for those that the back end `keeps`."""
    for node in nodes_of(editor.model, *RAW_OPS):
        call = call_of(node, opset_of(editor.model))
        if keeps(call):
            continue
        if call.output_type() is None:
            message = f"{call.place} is left as it is"
            editor.find(Finding("opaque-grid", "warning", message, name_of(node), ("its types are unknown",)))
            continue
        expansion = _Expansion(editor.exact("legalize", node), node, call)
        expansion.replace_with(expansion.quantize() if call.quantizes else expansion.dequantize())
    tidy(editor.model)
    casts = nodes_of(editor.model, "Cast")
    upgrade(
        editor.model,
        max((_PACKED.get(v.dtype or _FLOAT, 0) for n in casts for v in (operand(n), *n.outputs)), default=0),
    )


class _Expansion:
    """The nodes that stand for one Q or DQ. All arithmetic is in float32, where every 16-bit code is exact."""

    def __init__(self, edit: Edit, node: ir.Node, call: Call) -> None:
        self._edit, self._node, self._call = edit, node, call
        self._x, self._result = operand(node), node.outputs[0]
        self._codes_are_given = self._x.producer() is None
        self._output_type = call.output_type() or _FLOAT

    def replace_with(self, value: ir.Value) -> None:
        value.meta.update(self._result.meta)
        self._edit.rebuild(self._node, value)
        if value.dtype == ir.DataType.FLOAT16:
            self._widen_like_the_reference(value)

    def _widen_like_the_reference(self, real: ir.Value) -> None:
        """Where a reader has no float16 kernel, ONNX Runtime skips the rounding of a DQ to float16, reader by reader,
        unless its codes are a constant or an input. It does the same to a Cast that only that reader has."""
        for position, (reader, index) in enumerate(real.uses()):
            if self._codes_are_given:
                self._edit.set_input(reader, index, self._edit.add("Identity", [real], like=real))
            elif position or real.is_graph_output():
                wide = operand(producer_of(real))
                self._edit.set_input(reader, index, self._edit.add("Cast", [wide], {"to": real.dtype}, like=real))

    def quantize(self) -> ir.Value:
        precision, dtype = self._call.precision or _FLOAT, self._output_type
        x, scale = (self._rounded(value, precision) for value in (self._x, operand(self._node, 1)))
        value = self._rounded(self._add("Div", x, self._spread(scale)), precision)
        storage = storage_of(dtype.numpy())
        if storage is not None:
            value = self._add("Round", value)
        if (zero := self._zero_point(_FLOAT, dtype)) is not None:
            value = self._add("Add", value, zero)
        if storage is None:
            if saturate := attribute(self._node, "saturate", 1):  # not every back end's Cast does
                value = self._clip(value, -largest_float(dtype.numpy()), largest_float(dtype.numpy()))
            return self._add("Cast", value, dtype=dtype, to=dtype, saturate=saturate)
        # float32 cannot hold the highest int32.
        value = self._clip(
            self._cast(value, ir.DataType.DOUBLE) if storage.bits > 16 else value, storage.lowest, storage.highest
        )
        if storage.signed and storage.bits <= 16:
            # NaN passes a Clip. As an int32 it is the lowest, and so gets the lowest code, as in the reference.
            value = self._clip(self._cast(value, _INT32), storage.lowest, storage.highest)
        if dtype in _PACKED:
            value = self._cast(self._cast(value, _INT8), dtype)
            producer_of(value).meta["packs"] = True
        return self._cast(value, dtype)

    def dequantize(self) -> ir.Value:
        value, dtype = self._unpacked(self._x), self._call.x.dtype or _FLOAT
        subtract_in = _INT32 if dtype == _INT32 else _FLOAT
        if (zero := self._zero_point(subtract_in, dtype)) is not None:
            value = self._add("Sub", self._cast(value, subtract_in), zero)
        scale = self._spread(self._parameter(operand(self._node, 1), _FLOAT))
        return self._cast(self._add("Mul", self._cast(value, _FLOAT), scale), self._output_type)

    def _zero_point(self, dtype: ir.DataType, code_type: ir.DataType) -> ir.Value | None:
        zero = optional_operand(self._node, 2)
        known = array_of(zero)
        # That of a float8 type has to be 0, and adding it would lose the sign of -0.
        needed = not code_type.name.startswith("FLOAT8") if known is None else known.astype(np.float32).any()
        return self._spread(self._parameter(zero, dtype)) if zero is not None and needed else None

    def _unpacked(self, codes: ir.Value) -> ir.Value:
        maker, tensor = codes.producer(), tensor_of(codes)
        if maker is not None and maker.meta.get("packs"):
            return operand(maker)
        if tensor is None or tensor.dtype not in _PACKED:
            return codes
        if "unpacked" not in codes.meta:
            wide = computed(lambda: read(tensor), np.int8, shape_of(tensor))
            codes.meta["unpacked"] = self._edit.constant(wide, f"{name_of(codes)}_int8")
        unpacked: ir.Value = codes.meta["unpacked"]
        return unpacked

    def _rounded(self, value: ir.Value, precision: ir.DataType) -> ir.Value:
        """In float32, with no more bits than `precision` has."""
        convert = self._parameter if value is self._node.inputs[1] else self._cast
        return convert(value if precision == ir.DataType.DOUBLE else convert(value, precision), _FLOAT)

    def _parameter(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        array = array_of(value)
        if array is None or array.dtype == dtype.numpy():
            return self._cast(self._unpacked(value), dtype)
        return self._edit.constant(array.astype(dtype.numpy()), f"{name_of(value)}_{dtype.name.lower()}")

    def _spread(self, entries: ir.Value) -> ir.Value:
        """Scales or zero points, laid out to broadcast against x."""
        call, sizes = self._call, self._call.x.shape
        if call.block_size and not call.scale.single:
            return self._by_block(entries)
        if call.scale.single or (sizes is not None and not -len(sizes) <= call.axis < len(sizes)):
            return self._reshaped(entries, [])
        if sizes is not None or call.axis < 0:
            return self._reshaped(entries, [-1] + [1] * (-call.axis - 1 + (len(sizes or ()) if call.axis >= 0 else 0)))
        ends = (self._integers([call.axis + 1]), self._integers([np.iinfo(np.int64).max]))
        ones = self._clip(self._helper("Slice", self._helper("Shape", self._x, dtype=_INT64), *ends), 1, 1)
        ones.shape = None
        return self._helper("Reshape", entries, self._helper("Concat", self._integers([-1]), ones, axis=0))

    def _reshaped(self, entries: ir.Value, shape: list[int]) -> ir.Value:
        if entries.shape is not None and len(entries.shape) == len(shape):
            return entries
        if (array := array_of(entries)) is not None:
            return self._edit.constant(array.reshape(shape), f"{name_of(entries)}_spread")
        return self._helper("Reshape", entries, self._integers(shape))

    def _by_block(self, entries: ir.Value) -> ir.Value:
        axis, block_size, sizes = self._call.axis, self._call.block_size, self._call.x.shape
        length = None if sizes is None else sizes[axis]
        if isinstance(length, int):
            blocks = np.arange(length) // block_size
            shape = static_shape(self._x)
            if shape is not None and math.prod(shape) < LAZY_FROM and (array := array_of(entries)) is not None:
                return self._edit.constant(np.take(array, blocks, axis), f"{name_of(entries)}_spread")
            return self._helper("Gather", entries, self._integers(blocks), axis=axis)
        end = self._helper("Gather", self._helper("Shape", self._x, dtype=_INT64), self._integers(axis))
        positions = self._helper("Range", self._integers(0), end, self._integers(1))
        return self._helper("Gather", entries, self._helper("Div", positions, self._integers(block_size)), axis=axis)

    def _integers(self, numbers: Any) -> ir.Value:
        return self._edit.constant(np.asarray(numbers, np.int64), f"{name_of(self._result)}_layout")

    def _clip(self, value: ir.Value, low: float, high: float) -> ir.Value:
        dtype = (value.dtype or _FLOAT).numpy()
        return self._add("Clip", value, *(self._edit.constant(np.asarray(n, dtype), f"limit_{n}") for n in (low, high)))

    def _cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if value.dtype == dtype:
            return value
        if value.dtype == ir.DataType.FLOAT16 and op_of(value.producer()) not in ("", "Cast"):
            # ONNX Runtime widens the op before, and would drop this Cast with its own, and so a rounding.
            value = self._add("Identity", value)
        return self._add("Cast", value, dtype=dtype, to=dtype)

    def _add(self, op: str, *inputs: ir.Value, dtype: ir.DataType | None = None, **attributes: Any) -> ir.Value:
        """A node whose output is shaped like its first input."""
        hint = f"{name_of(self._result)}_{op.lower()}"
        return self._edit.add(op, inputs, attributes, before=self._node, like=inputs[0], dtype=dtype, hint=hint)

    def _helper(self, op: str, *inputs: ir.Value, dtype: ir.DataType | None = None, **attributes: Any) -> ir.Value:
        value = self._add(op, *inputs, dtype=dtype, **attributes)
        value.shape = None
        return value
