"""Write QuantizeLinear and DequantizeLinear as plain arithmetic, with the same bits."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from requant.frontend.inference import call_of
from requant.frontend.lift import RAW_OPS
from requant.graph.constants import LAZY_FROM, array_of, computed, read, shape_of, tensor_of
from requant.graph.edit import Edit
from requant.graph.editor import Editor
from requant.graph.lifted import DEQUANTIZE, QUANTIZE, node_grid
from requant.graph.lower import parameters, tidy
from requant.graph.nodes import (
    attribute,
    name_of,
    nodes_of,
    op_of,
    operand,
    optional_operand,
    producer_of,
    static_shape,
)
from requant.graph.opset import opset_of, upgrade
from requant.grid import storage_of
from requant.grid.linear import largest_float
from requant.passes.job import Job
from requant.qdq_ops.signature import Call
from requant.record import Finding

_FLOAT, _INT8, _INT32 = ir.DataType.FLOAT, ir.DataType.INT8, ir.DataType.INT32
_PACKED = {ir.DataType.INT4: 21, ir.DataType.UINT4: 21, ir.DataType.INT2: 25, ir.DataType.UINT2: 25}
"""With the opset from which Cast takes them. Few back ends do, so their codes travel as int8 wherever they can."""


def expand_qdq(editor: Editor, keeps: Callable[[Call], bool] = lambda call: False) -> None:
    """Replace the Q and DQ nodes of a lowered model, but for those that the back end `keeps`."""
    as_bytes: dict[ir.Value, ir.Value] = {}
    for node in nodes_of(editor.model, *RAW_OPS):
        call = call_of(node, opset_of(editor.model))
        if keeps(call):
            continue
        if call.output_type() is None:
            message = f"{call.place} is left as it is"
            editor.find(Finding("opaque-grid", "warning", message, name_of(node), ("its types are unknown",)))
            continue
        expansion = _Expansion(editor.exact("legalize", node), node, call, as_bytes)
        expansion.replace_with(expansion.quantize() if call.quantizes else expansion.dequantize())
    tidy(editor.model)
    casts = nodes_of(editor.model, "Cast")
    upgrade(
        editor.model,
        max((_PACKED.get(v.dtype or _FLOAT, 0) for n in casts for v in (operand(n), *n.outputs)), default=0),
    )


class _Expansion:
    """The nodes that stand for one Q or DQ. All arithmetic is in float32, where every 16-bit code is exact."""

    def __init__(self, edit: Edit, node: ir.Node, call: Call, as_bytes: dict[ir.Value, ir.Value]) -> None:
        """`as_bytes` has the int8 form of each packed tensor that was met so far."""
        self._edit, self._node, self._call, self._bytes = edit, node, call, as_bytes
        self._x, self._result = operand(node), node.outputs[0]
        self._at = edit.at(node, hint=name_of(self._result))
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
                self._edit.set_input(reader, index, self._edit.at().Identity(real, like=real))
            elif position or real.is_graph_output():
                wide = operand(producer_of(real))
                self._edit.set_input(reader, index, self._edit.at().Cast(wide, like=real, to=real.dtype))

    def quantize(self) -> ir.Value:
        precision, dtype = self._call.precision or _FLOAT, self._output_type
        x, scale = (self._rounded(value, precision) for value in (self._x, operand(self._node, 1)))
        value = self._rounded(self._at.Div(x, self._spread(scale), like=x), precision)
        storage = storage_of(dtype.numpy())
        if storage is not None:
            value = self._at.Round(value, like=value)
        if (zero := self._zero_point(_FLOAT, dtype)) is not None:
            value = self._at.Add(value, zero, like=value)
        if storage is None:
            if saturate := attribute(self._node, "saturate", 1):  # not every back end's Cast does
                value = self._clip(value, -largest_float(dtype.numpy()), largest_float(dtype.numpy()))
            return self._at.Cast(value, like=value, to=dtype, saturate=saturate)
        # float32 cannot hold the highest int32.
        value = self._clip(
            self._cast(value, ir.DataType.DOUBLE) if storage.bits > 16 else value, storage.lowest, storage.highest
        )
        if storage.signed and storage.bits <= 16:
            # NaN passes a Clip. As an int32 it is the lowest, and so gets the lowest code, as in the reference.
            value = self._clip(self._cast(value, _INT32), storage.lowest, storage.highest)
        if dtype in _PACKED:
            wide = self._cast(value, _INT8)
            value = self._cast(wide, dtype)
            self._bytes[value] = wide
        return self._cast(value, dtype)

    def dequantize(self) -> ir.Value:
        value, dtype = self._unpacked(self._x), self._call.x.dtype or _FLOAT
        subtract_in = _INT32 if dtype == _INT32 else _FLOAT
        if (zero := self._zero_point(subtract_in, dtype)) is not None:
            value = self._at.Sub(self._cast(value, subtract_in), zero, like=value, dtype=subtract_in)
        scale = self._spread(self._parameter(operand(self._node, 1), _FLOAT))
        return self._cast(self._at.Mul(self._cast(value, _FLOAT), scale, like=value, dtype=_FLOAT), self._output_type)

    def _zero_point(self, dtype: ir.DataType, code_type: ir.DataType) -> ir.Value | None:
        zero = optional_operand(self._node, 2)
        known = array_of(zero)
        # That of a float8 type has to be 0, and adding it would lose the sign of -0.
        needed = not code_type.name.startswith("FLOAT8") if known is None else known.astype(np.float32).any()
        return self._spread(self._parameter(zero, dtype)) if zero is not None and needed else None

    def _unpacked(self, codes: ir.Value) -> ir.Value:
        if codes not in self._bytes and (tensor := tensor_of(codes)) is not None and tensor.dtype in _PACKED:
            wide = computed(lambda: read(tensor), np.int8, shape_of(tensor))
            self._bytes[codes] = self._edit.constant(wide, f"{name_of(codes)}_int8")
        return self._bytes.get(codes, codes)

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
        ones = self._at.Clip(self._at.Slice(self._at.Shape(self._x), [call.axis + 1], [np.iinfo(np.int64).max]), 1, 1)
        return self._at.Reshape(entries, self._at.Concat([-1], ones, axis=0))

    def _reshaped(self, entries: ir.Value, shape: list[int]) -> ir.Value:
        if entries.shape is not None and len(entries.shape) == len(shape):
            return entries
        if (array := array_of(entries)) is not None:
            return self._edit.constant(array.reshape(shape), f"{name_of(entries)}_spread")
        return self._at.Reshape(entries, shape)

    def _by_block(self, entries: ir.Value) -> ir.Value:
        axis, block_size, sizes = self._call.axis, self._call.block_size, self._call.x.shape
        length = None if sizes is None else sizes[axis]
        if isinstance(length, int):
            blocks = np.arange(length) // block_size
            shape = static_shape(self._x)
            if shape is not None and math.prod(shape) < LAZY_FROM and (array := array_of(entries)) is not None:
                return self._edit.constant(np.take(array, blocks, axis), f"{name_of(entries)}_spread")
            return self._at.Gather(entries, blocks, axis=axis)
        positions = self._at.Range(0, self._at.Gather(self._at.Shape(self._x), axis), 1)
        return self._at.Gather(entries, self._at.Div(positions, block_size), axis=axis)

    def _clip(self, value: ir.Value, low: float, high: float) -> ir.Value:
        return self._at.Clip(value, low, high, like=value)

    def _cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if value.dtype == dtype:
            return value
        if value.dtype == ir.DataType.FLOAT16 and op_of(value.producer()) not in ("", "Cast"):
            # ONNX Runtime widens the op before, and would drop this Cast with its own, and so a rounding.
            value = self._at.Identity(value, like=value)
        return self._at.Cast(value, like=value, to=dtype)


def cast_boundaries(job: Job) -> None:
    """Inputs and outputs keep their types, so a lone Q or DQ that the target lacks becomes arithmetic."""
    target, edit, places = job.target, job.editor.respell(), set()
    for node in nodes_of(job.model, QUANTIZE, DEQUANTIZE) if target.cast_boundaries else ():
        grid, source, result = node_grid(node), operand(node), node.outputs[0]
        legal = grid.storage.name in target.activation_types and target.takes_activation(grid)
        if legal or tensor_of(source) is not None or grid.narrowed or grid.block_size:
            continue
        inputs = [source, *parameters(edit, grid, name_of(result))]
        spelled = edit.at(node)[f"{node.op_type}Linear"](*inputs, like=result, axis=grid.axis or 0)
        edit.rebuild(node, spelled)
        places.add(call_of(producer_of(spelled), opset_of(job.model)).place)
    if places:
        expand_qdq(job.editor, keeps=lambda call: call.place not in places)
