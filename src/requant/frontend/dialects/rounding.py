"""Rounding that is spelled out in arithmetic, in any order of its steps, becomes Q and DQ."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from requant.graph.constants import declared_constant, read, tensor_of, values_of
from requant.graph.editor import Editor
from requant.graph.evaluate import Evaluator
from requant.graph.lifted import DEQUANTIZE, QUANTIZE
from requant.graph.nodes import attribute, dims, name_of, nodes_of, op_of, operand, optional_operand, produced_by
from requant.graph.opset import opset_of
from requant.grid import INT8, INT16, INT32, UINT8, UINT16, Array, Grid, Storage, storage_of
from requant.ops import Trait, has_trait
from requant.ops.qoperators import is_layer
from requant.record import RewriteName

_FLOAT = ir.DataType.FLOAT
_WIDE = (_FLOAT, ir.DataType.DOUBLE, ir.DataType.INT32, ir.DataType.INT64)
"""They hold every code exactly."""
_SHIFTS_AND_CLAMPS = ("Add", "Sub", "Clip", "Max", "Min", "Relu")


@dataclass(frozen=True)
class _Count:
    """Says that a tensor is clip(round(source / scale), low, high) + offset. With no scale, the source is codes."""

    source: ir.Value
    scale: Array | None
    low: Array = field(default_factory=lambda: np.array(-math.inf))
    high: Array = field(default_factory=lambda: np.array(math.inf))
    offset: Array = field(default_factory=lambda: np.zeros(()))
    zero_point: Array = field(default_factory=lambda: np.zeros(()))
    """The offset at which it was clamped."""
    exact: bool = True


def spells_rounding(model: ir.Model) -> bool:
    """A quick test, which errs on the side of yes."""
    return any(node.op_type == "Round" or _widens_codes(node) for node in nodes_of(model, "Round", "Cast"))


def _storage(value: ir.Value) -> Storage | None:
    return None if value.dtype is None or not value.dtype.is_integer() else storage_of(value.dtype.numpy())


def _widens_codes(node: ir.Node) -> bool:
    """An int32 is taken for codes only where it is a layer's bias."""
    storage = _storage(operand(node)) if op_of(node) == "Cast" and attribute(node, "to") in _WIDE else None
    if storage != INT32:
        return storage is not None
    near = [after for product in node.successors() if op_of(product) == "Mul" for after in product.successors()]
    near += [before for add in near if op_of(add) == "Add" for before in add.predecessors()]
    return declared_constant(operand(node)) is not None and any(is_layer(each.op_type) for each in near)


class RoundingReader:
    def __init__(self, editor: Editor) -> None:
        self._editor, self._counts, self._fixed = editor, dict[ir.Value, _Count](), set[ir.Value]()

    def run(self) -> None:
        for node in nodes_of(self._editor.model):
            steady = op_of(node) == "Constant" or has_trait(node, Trait.FOLDABLE | Trait.ELEMENTWISE)
            if steady and not node.domain and all(value is None or self._is_fixed(value) for value in node.inputs):
                self._fixed.update(node.outputs)
            self._visit(node)
        # Some exporters compute on the counts themselves, and apply the scales after each layer.
        for value, count in reversed(self._counts.items()):
            maker, levels = value.producer(), float(np.max(count.high - count.low))
            whole = count.scale is not None and levels > 1 and math.frexp(levels + 2 - levels % 2)[0] == 0.5
            if whole and value.dtype == _FLOAT and maker is not None and maker.graph is not None:
                self._dequantize(maker, value, count, np.ones((), np.float32))

    def _is_fixed(self, value: ir.Value) -> bool:
        return value in self._fixed or tensor_of(value) is not None

    def _constant(self, value: ir.Value | None) -> Array | None:
        if value is None or not self._is_fixed(value):
            return None
        if (tensor := declared_constant(value)) is not None:
            return read(tensor)
        node = value.producer()
        if node is None or op_of(node) in (DEQUANTIZE, "Constant"):
            return values_of(value)
        return Evaluator(node, opset_of(self._editor.model))(list(map(self._constant, node.inputs)))[value.index() or 0]

    def _visit(self, node: ir.Node) -> None:
        op, count = op_of(node), None
        source = next((value for value in node.inputs if value in self._counts), None)
        if op == "Round" and operand(node).dtype == _FLOAT:
            count = self._rounding(node)
        elif source is None:
            if _widens_codes(node) and (storage := _storage(operand(node))) is not None:
                count = _Count(operand(node), None, np.array(storage.lowest), np.array(storage.highest))
        elif op in _SHIFTS_AND_CLAMPS:
            count = self._moved(node, source, self._counts[source])
        elif op == "Identity" or (op == "Cast" and attribute(node, "to") in _WIDE):
            count = self._counts[source]
        elif op == "Cast":
            self._quantize(node, self._counts[source])
        elif op in ("Mul", "Div") and source.dtype == _FLOAT and (factor := self._factor(node, source)) is not None:
            count = self._counts[source]
            self._dequantize(
                node, source, replace(count, exact=count.exact and op == "Mul"), factor if op == "Mul" else 1 / factor
            )
            return
        if count is not None:
            self._counts[node.outputs[0]] = count

    def _other(self, node: ir.Node, source: ir.Value) -> Array | None:
        """The constant beside `source`, which must come first where the order matters."""
        first = node.inputs[0] is source
        if len(node.inputs) != 2 or node.inputs[0] is node.inputs[1] or (not first and node.op_type in ("Sub", "Div")):
            return None
        return self._constant(node.inputs[first])

    def _factor(self, node: ir.Node, source: ir.Value) -> Array | None:
        factor = self._other(node, source)
        return (
            factor if factor is not None and factor.size and (factor > 0).all() and np.isfinite(factor).all() else None
        )

    def _rounding(self, node: ir.Node) -> _Count:
        """Shifts and clamps may come before the Round as well as after it."""
        value, steps = operand(node), []
        plain = _Count(value, np.ones((), np.float32))
        while (maker := produced_by(value, "Mul", "Div", *_SHIFTS_AND_CLAMPS)) is not None:
            value = next((each for each in maker.inputs if each and not self._is_fixed(each)), operand(maker))
            if maker.op_type in _SHIFTS_AND_CLAMPS:
                steps.append((maker, value))
                continue
            if (factor := self._factor(maker, value)) is None:
                break
            divides = maker.op_type == "Div"
            count: _Count | None = _Count(
                value, factor if divides else 1 / factor, exact=divides or bool((np.frexp(factor)[0] == 0.5).all())
            )
            for step in reversed(steps):
                count = count and self._moved(*step, count)
            # A sum in floats loses low bits, and an odd offset turns the ties.
            return plain if count is None else replace(count, exact=count.exact and not count.offset.any())
        return plain

    def _moved(self, node: ir.Node, source: ir.Value, count: _Count) -> _Count | None:
        op, low, high = node.op_type, np.array(-math.inf), np.array(math.inf)
        if op == "Clip":
            ends = (optional_operand(node, index) for index in (1, 2))
            given = [
                default if end is None else self._constant(end) for end, default in zip(ends, (low, high), strict=True)
            ]
        else:
            given = [np.zeros(()) if op == "Relu" else self._other(node, source)]
        numbers = [each.astype(np.float64) for each in given if each is not None and (each == np.rint(each)).all()]
        if len(numbers) < len(given) or (op == "Clip" and node.inputs[0] is not source):
            return None
        if op in ("Add", "Sub"):
            return replace(count, offset=count.offset + (numbers[0] if op == "Add" else -numbers[0]))
        if count.scale is None:
            return None
        low, high = numbers if op == "Clip" else (low, numbers[0]) if op == "Min" else (numbers[0], high)
        low, high = (np.clip(end, low - count.offset, high - count.offset) for end in (count.low, count.high))
        return replace(count, low=low, high=high, zero_point=count.offset)

    def _quantize(self, cast: ir.Node, count: _Count) -> None:
        result, storage = cast.outputs[0], _storage(cast.outputs[0])
        if count.scale is None:
            if result.dtype == count.source.dtype and not count.offset.any() and not result.is_graph_output():
                self._editor.exact(RewriteName.READ_ROUNDING, cast).replace(result, count.source)
        elif (
            storage
            and (grid := _input_grid(count, storage, count.offset)) is not None
            and (edit := self._editor.exact_if(count.exact, RewriteName.READ_ROUNDING, cast))
        ):
            edit.rebuild(cast, edit.lifted(QUANTIZE, count.source, grid, cast))

    def _dequantize(self, node: ir.Node, counts: ir.Value, count: _Count, scale: Array) -> None:
        """Replace a node that gives `counts` times a scale."""
        fixed, rounding, storage = self._is_fixed(counts), None, _storage(count.source)
        zero_point = np.zeros(())
        if count.scale is not None:
            choices = [
                (each, zero)
                for pair in ((UINT8, INT8), (UINT16, INT16))
                for zero in (count.zero_point, -count.low)
                for each in pair
            ]
            found = ((grid, zero) for each, zero in choices if (grid := _input_grid(count, each, zero)) is not None)
            rounding, zero_point = next(found, (None, zero_point))
            wide = fixed and np.isfinite(count.high - count.low).all()
            storage = rounding.storage if rounding else INT32 if wide else None
        grid = None if storage is None else _grid(count.source, storage, scale, zero_point - count.offset)
        if grid is None:
            return
        edit = self._editor.respell()
        if fixed and count.scale is not None:
            whole = np.asarray(self._constant(counts), np.float64) + (zero_point - count.offset)
            if not grid.storage.lowest <= whole.min(initial=0) <= whole.max(initial=0) <= grid.storage.highest:
                return
            codes = edit.constant(whole.astype(grid.storage.dtype), f"{name_of(node.outputs[0])}_codes")
        else:
            codes = count.source if rounding is None else edit.lifted(QUANTIZE, count.source, rounding, node)
        if self._editor.exact_if(count.exact or (fixed and node.op_type != "Div"), RewriteName.READ_ROUNDING, node):
            edit.rebuild(node, real := edit.lifted(DEQUANTIZE, codes, grid, node))
            self._fixed.update([real] if fixed and tensor_of(codes) is not None else [])


def _input_grid(count: _Count, storage: Storage, zero_point: Array) -> Grid | None:
    """The grid that the source is rounded to, if it has these codes."""
    assert count.scale is not None
    with np.errstate(invalid="ignore"):
        low, high = (np.unique(end + zero_point) for end in (count.low, count.high))
    if low.size != 1 or high.size != 1 or not storage.lowest <= low[0] < high[0] <= storage.highest:
        return None
    grid = _grid(count.source, storage, count.scale, zero_point)
    return grid.but(codes=(int(low[0]), int(high[0]))) if grid is not None and grid.stable else None


def _grid(source: ir.Value, storage: Storage, scale: Array, zero_point: Array) -> Grid | None:
    """None unless the parameters vary along at most one axis, and leave the source's shape as it is."""
    (scale, zero_point), sizes = np.broadcast_arrays(scale, zero_point), dims(source)
    if not storage.lowest <= zero_point.min() <= zero_point.max() <= storage.highest:
        return None
    if not scale.ndim:
        return Grid.of(storage, scale, zero_point)
    if sizes is None or scale.ndim > len(sizes):
        return None
    varying = [at for at, size in enumerate(scale.shape, len(sizes) - scale.ndim) if size > 1]
    if len(varying) > 1 or (varying and sizes[varying[0]] != scale.size):
        return None
    return Grid.of(storage, scale.ravel(), zero_point.ravel(), varying[0] if varying else None)
