"""Compute long attention a tile at a time, so that its scores stay in the cache from one kernel to the next."""

import math

import numpy as np
import onnx_ir as ir

from requant.graph.edit import Edit
from requant.graph.lifted import DEQUANTIZE, QUANTIZE, node_grid
from requant.graph.nodes import CONTRIB, attribute, name_of, nodes_of, op_of, operand, producer_of, static_shape
from requant.passes.job import Job

_KEYS = {"QLinearMatMul": 3, f"{CONTRIB}.MatMulIntegerToFloat": 1, "MatMul": 1}
"""By product, the input that every row of a head reads whole."""
_HEADS, _ROWS = 1, 2
_TILE = 1 << 20
"""Scores. Up to twice as many fit the cache well enough."""
_MOST_TILES = 32


def tile_attention(job: Job) -> None:
    for node in nodes_of(job.model, *(op for op in _KEYS if op != "MatMul")):
        shape = static_shape(node.outputs[0]) or ()
        if len(shape) != 4 or math.prod(shape) <= 2 * _TILE or not (chain := _chain(node)):
            continue
        if any(name_of(step) in job.editor.exact_only for step in chain) or not job.choices.wants(
            "tile-attention", node
        ):
            continue
        wanted = min(-(-math.prod(shape) // _TILE), _MOST_TILES)
        heads = _parts(shape[_HEADS], wanted)
        rows = _parts(shape[_ROWS], -(-wanted // len(heads)))
        if edit := job.editor.bounded("tile-attention", node, f"{len(heads) * len(rows)} tiles"):
            _tile(edit, chain, heads, rows)


def _chain(first: ir.Node) -> list[ir.Node]:
    """From the product that makes the scores to the one that reads their Softmax, if no step mixes rows."""
    chain, shape = [first], static_shape(first.outputs[0])
    while len(uses := tuple((value := chain[-1].outputs[0]).uses())) == 1 and not value.is_graph_output():
        node, index = uses[0]
        chain.append(node)
        shapes = [static_shape(each) for each in node.inputs if each is not None]
        if node.graph is not first.graph or None in shapes:
            break
        if op_of(node) in _KEYS:
            operands = [operand(step, at) for step in (first, node) for at in (0, _KEYS[op_of(step)])]
            regular = all(len(static_shape(each) or ()) == 4 for each in [*operands, node.outputs[0]])
            alike = (static_shape(node.outputs[0]) or ())[:3] == (shape or ())[:3]
            return chain if index == 0 and regular and alike and "Softmax" in map(op_of, chain) else []
        if not _keeps_rows_apart(node) or static_shape(node.outputs[0]) != shape:
            break
    return []


def _keeps_rows_apart(node: ir.Node) -> bool:
    if op_of(node) in (QUANTIZE, DEQUANTIZE):
        return node_grid(node).per_tensor
    if op_of(node) == "Softmax":
        return attribute(node, "axis", -1) in (-1, 3)
    return op_of(node) in ("Add", "Sub", "Mul", "Div", "Where", "Clip")


def _parts(size: int, count: int) -> list[int]:
    return [part.size for part in np.array_split(range(size), min(size, count))]


def _tile(edit: Edit, chain: list[ir.Node], heads: list[int], rows: list[int]) -> None:
    last = chain[-1]
    at, result = edit.at(last), last.outputs[0]
    splits: dict[tuple[ir.Value, int], list[ir.Value]] = {}

    def part(value: ir.Value, axis: int, sizes: list[int], number: int) -> ir.Value:
        """A value that is broadcast along the axis serves every part."""
        shape, own = static_shape(value) or (), axis - 4
        if len(sizes) == 1 or len(shape) < -own or shape[own] == 1:
            return value
        if (value, axis) not in splits:
            inputs = [value, edit.constant(np.array(sizes, np.int64), "tile_sizes")]
            splits[value, axis] = [*at.outputs("Split", inputs, [value] * len(sizes), value.dtype, {"axis": own})]
            for piece, size in zip(splits[value, axis], sizes, strict=True):
                piece.shape = ir.Shape([*shape[:own], size, *shape[own + 1 :]])
        return splits[value, axis][number]

    def tile(head: int, row: int) -> ir.Value:
        made: dict[ir.Value, ir.Value] = {}
        for node in chain:
            inputs = list(node.inputs)
            for index, value in enumerate(inputs):
                if value in made:
                    inputs[index] = made[value]
                elif value is not None:
                    value = part(value, _HEADS, heads, head)
                    inputs[index] = value if index == _KEYS.get(op_of(node)) else part(value, _ROWS, rows, row)
            old = node.outputs[0]
            batch, _, _, width = static_shape(old) or ()
            made[old] = at[f"{node.domain}.{node.op_type}"](
                *inputs,
                name=f"{name_of(old)}_tile",
                shape=[batch, heads[head], rows[row], width],
                dtype=old.dtype,
                **node.attributes,
            )
            if head == row == 0:
                producer_of(made[old]).name = node.name
        return made[result]

    def joined(parts: list[ir.Value], axis: int) -> ir.Value:
        shape = list(static_shape(parts[0]) or ())
        shape[axis] = sum(rows if axis == _ROWS else heads)
        return at.Concat(*parts, shape=shape, axis=axis) if len(parts) > 1 else parts[0]

    whole = joined([joined([tile(head, row) for row in range(len(rows))], _ROWS) for head in range(len(heads))], _HEADS)
    whole.meta.update(result.meta)
    edit.supersede(result, whole)
