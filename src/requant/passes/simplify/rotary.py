"""Rotary angles grow with the position, so no grid holds them. Up to a limit that the user gives, their sines and
cosines become rows of a table."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from requant.decoders.input_uses import WAVES
from requant.decoders.roles import WIDE_INTEGERS
from requant.execution.observe import observe
from requant.frontend.normalize import normalize
from requant.graph.constants import is_constant, values_of
from requant.graph.edit import Edit
from requant.graph.evaluate import Evaluator
from requant.graph.nodes import (
    attribute,
    fixed_values,
    is_float,
    name_of,
    nodes_of,
    op_of,
    operand,
    produced_by,
    producer_of,
    rank,
    readers,
)
from requant.graph.opset import opset_of
from requant.grid import Array
from requant.ops import Trait, has_trait
from requant.passes.job import Job
from requant.record import Finding
from requant.support.errors import InputError

ASK_FOR_TABLES = (
    "`--max-positions N`, with the longest context that you will use, makes integer tables of rotary angles"
)
_LARGEST_TABLE = 1 << 25


@dataclass(frozen=True)
class _Layout:
    """How the rows of a table lie in a tensor."""

    positions: ir.Value
    """Whole numbers as floats. They have the shape of the product, but for one element along `axis`."""
    axis: int
    order: tuple[int, ...]
    """Which axis of the product each axis of the tensor is."""


@dataclass(frozen=True)
class _Rows:
    layout: _Layout
    table: Array
    turned: bool = False
    """Whether a sine or a cosine has been taken."""


def wants_tables(job: Job) -> bool:
    asked = job.target.integer_only or job.editor.options.max_positions is not None
    return asked and any(nodes_of(job.model, *WAVES))


def tabulate_rotations(job: Job) -> None:
    _fold_fixed_angles(job)
    products = {node: product for node in job.model.graph if (product := _product(node)) is not None}
    if not _tables(job, products, 1):
        return
    if (count := job.editor.options.max_positions) is None:
        message = "rotary angles are computed in float, so that every position is right"
        job.editor.find(Finding("float-angles", "note", message, help=ASK_FOR_TABLES))
        return
    if not _tables_hold(job, list(products.values()), count):
        return
    indices: dict[tuple[ir.Value, int], ir.Value] = {}
    for value, rows in reversed(_tables(job, products, count).items()):
        node, layout = producer_of(value), rows.layout
        if edit := job.editor.bounded("tabulate-positions", node, f"{count} positions"):
            if (key := (layout.positions, layout.axis)) not in indices:
                indices[key] = _indices(edit, layout)
            edit.rebuild(node, _look_up(edit, node, rows, indices[key]))
            message = f"rotary angles are read from tables, which hold positions 0 to {count - 1} and no others"
            job.editor.find(Finding("position-limit", "note", message, help="`--max-positions N` sets their length"))


def _tables(job: Job, products: dict[ir.Node, tuple[_Layout, Array]], count: int) -> dict[ir.Value, _Rows]:
    """The last tensors that follow from a sine or a cosine alone, each with its rows for `count` positions."""
    found: dict[ir.Value, _Rows] = {}
    for node in job.model.graph:
        if node in products:
            layout, frequencies = products[node]
            found[node.outputs[0]] = _Rows(layout, np.arange(count).astype(frequencies.dtype)[:, None] * frequencies)
        elif (rows := _next_rows(node, found, opset_of(job.model))) is not None:
            found[node.outputs[0]] = rows
    return {
        value: rows
        for value, rows in found.items()
        if rows.turned and (value.is_graph_output() or any(node.outputs[0] not in found for node in readers(value)))
    }


def _fold_fixed_angles(job: Job) -> None:
    """With fixed sizes, positions that were counted from a shape are constants."""
    fixed = fixed_values(job.model)
    cone = {node.outputs[0] for node in nodes_of(job.model, *WAVES) if node.outputs[0] in fixed}
    for node in nodes_of(job.model, reverse=True) if cone else ():
        if len(node.outputs) == 1 and node.outputs[0] in cone:
            cone.update(value for value in node.inputs if value is not None)
    for node in nodes_of(job.model) if cone else ():
        if node.domain or len(node.outputs) > 1 or node.outputs[0] not in cone or has_trait(node, Trait.RANDOM):
            continue
        if all(map(is_constant, node.inputs)) and (edit := job.editor.bounded("tabulate-positions", node)):
            (array,) = Evaluator(node, opset_of(job.model))([values_of(value) for value in node.inputs])
            edit.supersede(node.outputs[0], edit.constant(array, name_of(node.outputs[0])))
    if cone:
        normalize(job.editor)


def _product(node: ir.Node) -> tuple[_Layout, Array] | None:
    """Positions times a vector of frequencies: by broadcasting, or as a matrix product over one element."""
    result = node.outputs[0].shape if op_of(node) in ("Mul", "MatMul") else None
    for side in (0, 1) if result is not None else ():
        positions, factor = operand(node, side), operand(node, 1 - side)
        factor = factor if (expand := produced_by(factor, "Expand")) is None else operand(expand)
        if result is None or not is_constant(factor) or _cast_of(positions) is None or rank(positions) != len(result):
            continue
        array = np.asarray(values_of(factor))
        array = array.reshape((1,) * (len(result) - array.ndim) + array.shape)
        varying = [at for at in range(array.ndim) if array.size and (array != array.take([0], at)).any()]
        if len(varying) != 1 or (op_of(node) == "MatMul" and (len(result) < 2 or varying != [len(result) - 1 - side])):
            continue
        (axis,) = varying
        if positions.shape == ir.Shape([1 if at == axis else size for at, size in enumerate(result)]):
            frequencies = np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)[:, 0]
            return _Layout(positions, axis, tuple(range(len(result)))), frequencies
    return None


def _cast_of(positions: ir.Value) -> ir.Node | None:
    while (move := produced_by(positions, "Unsqueeze", "Reshape", "Transpose", "Expand")) is not None:
        positions = operand(move)
    cast = produced_by(positions, "Cast")
    return cast if cast is not None and operand(cast).dtype in WIDE_INTEGERS else None


def _tables_hold(job: Job, products: list[tuple[_Layout, Array]], asked: int) -> bool:
    """Whether tables of the length that was asked for hold the samples. None holds a negative position."""
    lowest = highest = 0
    for model, values, samples in job.measuring([layout.positions for layout, _ in products]):
        for array in (array for tensors in observe(model, values, samples) for array in tensors.values()):
            lowest, highest = min(lowest, int(array.min(initial=0))), max(highest, int(array.max(initial=0)))
    width = max(frequencies.size for _, frequencies in products)
    if highest >= asked:
        message = f"the samples hold the position {highest}, which `--max-positions {asked}` leaves out"
        raise InputError(message, "give a larger limit, or other samples")
    if asked * width > _LARGEST_TABLE:
        message = f"`--max-positions {asked}` asks for rotary tables of {asked * width} elements"
        raise InputError(message, f"give at most {_LARGEST_TABLE // width}")
    return lowest == 0


def _next_rows(node: ir.Node, found: dict[ir.Value, _Rows], opset: int) -> _Rows | None:
    given = [found[value] for value in node.inputs if value in found]
    if not given or any(rows.layout != given[0].layout for rows in given) or not is_float(node.outputs[0]):
        return None
    op, layout, turned = op_of(node), given[0].layout, op_of(node) in WAVES or all(rows.turned for rows in given)
    count, along = len(layout.order), layout.order.index(layout.axis)
    if op == "Transpose":
        order = tuple(layout.order[at] for at in attribute(node, "perm", range(count)[::-1]))
        return replace(given[0], layout=replace(layout, order=order))
    if op == "Concat" and len(given) == len(node.inputs) and attribute(node, "axis") % count == along:
        return _Rows(layout, np.concatenate([rows.table for rows in given], 1), turned)
    if (op != "Cast" and not has_trait(node, Trait.ELEMENTWISE)) or node.domain or rank(node.outputs[0]) != count:
        return None
    arrays = []
    for value in node.inputs:
        if value in found:
            arrays.append(found[value].table)
        elif (array := values_of(value)) is not None and array.size in (1, ((1,) * count + array.shape)[along - count]):
            arrays.append(array.ravel() if array.ndim else array)
        else:
            return None
    return _Rows(layout, Evaluator(node, opset)(arrays)[0], turned)


def _indices(edit: Edit, layout: _Layout) -> ir.Value:
    """The positions as the integers that they were, without the axis of the frequencies."""
    cast, moves, value = _cast_of(layout.positions), list[ir.Node](), layout.positions
    while (node := producer_of(value)) is not cast:
        moves, value = [node, *moves], operand(node)
    whole = operand(node)
    for move in moves:
        (whole,) = edit.at(move).outputs(
            move.op_type, [whole, *move.inputs[1:]], move.outputs[:1], whole.dtype, move.attributes
        )
    assert layout.positions.shape is not None
    kept = ir.Shape([size for at, size in enumerate(layout.positions.shape) if at != layout.axis])
    if (added := produced_by(whole, "Unsqueeze")) is not None and operand(added).shape == kept:
        return operand(added)
    squeezed = edit.at().Squeeze(whole, [layout.axis])
    squeezed.shape = kept
    return squeezed


def _look_up(edit: Edit, node: ir.Node, rows: _Rows, indices: ir.Value) -> ir.Value:
    result, layout, build = node.outputs[0], rows.layout, edit.at(node, hint=name_of(node.outputs[0]))
    gathered = build.Gather(rows.table, indices)
    assert indices.shape is not None
    gathered.shape = ir.Shape([*indices.shape, rows.table.shape[1]])
    axes = [*(at for at in range(len(layout.order)) if at != layout.axis), layout.axis]
    perm = [axes.index(at) for at in layout.order]
    return gathered if perm == sorted(perm) else build.Transpose(gathered, perm=perm, like=result)
