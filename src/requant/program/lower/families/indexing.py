"""Gather, and the ops that make shapes and positions."""

import numpy as np
import onnx_ir as ir

from requant.graph.constants import Stored, read, stored_of
from requant.graph.lifted import PAIR, origin_of
from requant.graph.nodes import attribute, operand, sole_reader
from requant.grid import INT8, UINT8
from requant.program.ir import FLOAT, INDEX, Tensor
from requant.program.lower.translation import Translation
from requant.program.lower.weights import dequantized_blocks
from requant.program.ops import Kind
from requant.program.sizes import symbol


def _gather(t: Translation, node: ir.Node) -> None:
    source, indices = operand(node), t.place(t.view(node.inputs[1]))
    shape, stored = t.shape_of(source), stored_of(source)
    axis = attribute(node, "axis", 0) % len(shape)
    if indices.is_constant and isinstance(size := shape[axis], int):
        indices = t.indices(indices.data % size)
    elif indices.is_constant and (indices.data < 0).any():
        count = t.sizes([shape[axis]], t.place(t.view(source)))
        indices = t.reshape(t.binary(Kind.FLOOR_MOD, t.indices(indices.data), count), indices.shape)
    elif not indices.is_constant and not _is_never_negative(t, indices):
        indices = _from_the_end(t, indices, source, axis)
    if stored is not None and (rows := _from_narrow_table(t, node, stored, indices, axis)) is not None:
        return t.give(node, rows, None)
    (view,) = t.shared(Kind.GATHER, source)
    count_added = len(indices.shape)
    order = [
        new
        for old in view.order
        for new in (range(axis, axis + count_added) if old == axis else [old + (count_added - 1) * (old > axis)])
    ]
    t.give(node, t.gather(t.place(view, view.order), indices, view.order.index(axis)), order)


def _is_never_negative(t: Translation, indices: Tensor) -> bool:
    maker = next((operator for operator in reversed(t.program.operators) if indices in operator.outputs), None)
    if maker is not None and maker.kind in (Kind.CAST, Kind.RESHAPE, Kind.SLICE, Kind.TRANSPOSE):
        return _is_never_negative(t, maker.inputs[0])
    return maker is not None and maker.kind in (
        Kind.ARG_MAX,
        Kind.ARG_MIN,
        Kind.NON_MAX_SUPPRESSION,
        Kind.SHAPE,
        Kind.NON_ZERO,
    )


def _from_the_end(t: Translation, indices: Tensor, source: ir.Value, axis: int) -> Tensor:
    """ONNX counts a negative index from the end, and GATHER takes none. An index out of range stays out of range."""
    size = t.shape_of(source)[axis]
    count = t.indices([size]) if isinstance(size, int) else t.sizes([size], t.place(t.view(source)))
    given = t.cast(indices, np.dtype(np.int64) if t.capabilities.wide_indices else INDEX)
    count = t.cast(count, given.dtype)
    given = given if given.shape else t.reshape(given, (1,))
    negative = t.binary(Kind.MAXIMUM, t.binary(Kind.MINIMUM, given, [0]), [-1])
    return t.reshape(
        t.binary(Kind.ADD, given, t.binary(Kind.MUL, negative, t.binary(Kind.MUL, count, [-1]))), indices.shape
    )


def _from_narrow_table(t: Translation, node: ir.Node, table: Stored, indices: Tensor, axis: int) -> Tensor | None:
    """The rows as floats, from a table that keeps its codes. None if it is to be stored on the grid that follows."""
    grid, pair = table.grid, sole_reader(node.outputs[0], PAIR)
    if not (grid.storage.bits <= 4 and t.job.target.keeps_4_bit_weights):
        derived = pair is not None and origin_of(pair).how == "derived" and not t.capabilities.integer_only
        if grid.per_tensor or grid.storage.bits > 8 or (t.wanted is not None and not derived):
            return None
    if grid.axis == axis and not grid.block_size and grid.storage in (INT8, UINT8):
        return _scaled_rows(t, table, indices, axis)
    whole = dequantized_blocks(t, table, np.asarray)
    return None if whole is None else t.gather(whole, indices, axis)


def _scaled_rows(t: Translation, table: Stored, indices: Tensor, axis: int) -> Tensor:
    """An embedding with a scale for each row stays in codes. Only the rows that are picked become floats."""
    grid, rows = table.grid, t.cast(t.gather(t.constant(table.codes(), role="table"), indices, axis), FLOAT)
    for kind, entries in ((Kind.SUB, grid.zero_point), (Kind.MUL, grid.scale)):
        if entries.any():
            column = entries.astype(FLOAT).reshape([-1 if at == axis else 1 for at in range(len(table.shape))])
            rows = t.binary(kind, rows, t.gather(t.constant(column), indices, axis))
    return rows


def _shape(t: Translation, node: ir.Node) -> None:
    view = t.view(operand(node))
    sizes = t.sizes(view.shape[attribute(node, "start", 0) : attribute(node, "end")], view.tensor)
    t.give(node, t.cast(sizes, np.dtype(np.int64)), None)


def _constant(t: Translation, node: ir.Node) -> None:
    tensor = ir.convenience.get_const_tensor(node.outputs[0])
    if tensor is None:
        raise t.unsupported("it is sparse")
    t.give(node, _number(t, read(tensor)), None)


def _constant_of_shape(t: Translation, node: ir.Node) -> None:
    given = attribute(node, "value")
    value = _number(t, np.zeros((), FLOAT) if given is None else read(given).reshape(()))
    sizes = t.cast(t.place(t.view(operand(node))), INDEX)
    result = node.outputs[0]
    unknown = [symbol(f"{result.name}[{axis}]") for axis in range(*t.fixed(sizes.shape))]
    t.give(
        node,
        t.add(
            Kind.FILL,
            [sizes, value],
            unknown if result.shape is None and not t.capabilities.size_formulas else t.shape_of(result),
            value.dtype,
        ),
        None,
    )


def _number(t: Translation, array: np.ndarray) -> Tensor:
    return t.constant(array.astype(FLOAT) if array.dtype.kind == "f" else array)


def _range(t: Translation, node: ir.Node) -> None:
    bounds = [t.reshape(t.operand(value, None).tensor, ()) for value in node.inputs]
    narrow = [x if x.is_float else t.cast(x, INDEX) for x in bounds]
    t.give(node, t.cast(t.add(Kind.RANGE, narrow, t.shape_of(node.outputs[0])), bounds[0].dtype), None)


TABLE = {
    "Gather": _gather,
    "Shape": _shape,
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Range": _range,
}
