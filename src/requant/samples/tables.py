"""The rows of the tables that a model's inputs pick from. They are all in the file, so none need be left to chance."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from requant.execution.session import Feed
from requant.execution.stepper import reference_session
from requant.graph.edit import Edit
from requant.graph.interface import fed_inputs
from requant.graph.names import values_by_name
from requant.graph.nodes import attribute, dims, fixed_values, is_float, name_of, operand, producer_of, sole_reader
from requant.grid import Array
from requant.samples.generate import TABLE_AXES, reached

_SKETCH = 32
"""The number of random projections that serve as a row's fingerprint."""


class Lookup(NamedTuple):
    input: str
    node: ir.Node
    rows: int


class RowSummary(NamedTuple):
    """Of the real values in each row."""

    lows: Array
    highs: Array
    norms: Array
    sketches: Array


def lookups(model: ir.Model) -> Iterator[Lookup]:
    """The nodes of the main graph that pick rows of a constant by the values of an input."""
    integers = [value for value in fed_inputs(model) if value.dtype is not None and value.dtype.is_integer()]
    fixed = fixed_values(model) if integers else set()
    for source in integers:
        for value, node in reached(source):
            if node.op_type in TABLE_AXES and node.inputs[1] is value and node.inputs[0] in fixed:
                first_axis = attribute(node, TABLE_AXES[node.op_type], 0) == 0 and node.graph is model.graph
                if first_axis and is_float(_real(node.outputs[0])) and (rows := (dims(operand(node)) or [0])[0]):
                    yield Lookup(name_of(source), node, rows)


def summarize(model: ir.Model, lookup: Lookup, feed: Feed) -> RowSummary:
    """The lookup itself reads the rows, so any storage will do. `feed` is any that the model takes."""
    edit = Edit(probe := model.clone())
    picked = values_by_name(probe)[name_of(lookup.node.outputs[0])]
    node, real = producer_of(picked), _real(picked)
    edit.set_input(node, 1, edit.constant(np.arange(lookup.rows), "rows"))
    for value in (picked, *(each for reader in picked.consumers() for each in reader.outputs), real):
        value.shape = None
    at = edit.at()
    rows = at.Reshape(at.Cast(real, to=ir.DataType.FLOAT), [lookup.rows, -1])
    width = at.Slice(at.Shape(rows), [1], [2])
    blank = at.ConstantOfShape(at.Concat(width, [_SKETCH], axis=0), dtype=ir.DataType.FLOAT)
    directions = at.RandomNormalLike(blank, seed=0.0)
    sketches = at.MatMul(directions, directions)  # a node stands after its first input, and this must wait for both
    edit.set_input(producer_of(sketches), 0, rows)
    edit.expose([*(at.reduce(op, rows, [1]) for op in ("ReduceMin", "ReduceMax", "ReduceL2")), sketches])
    lows, highs, norms, sums = reference_session(probe)(feed)
    return RowSummary(lows.ravel(), highs.ravel(), norms.ravel(), sums)


def most_extreme_first(summary: RowSummary) -> Array:
    """The rows that set the ranges after a lookup: the longest, those with the largest and the smallest entry, and
    those whose entries stand out most once they are normalized."""
    lows, highs, norms, _ = summary
    lengths = np.maximum(norms, np.finfo(np.float32).tiny)
    keys = np.stack([-norms, -highs, lows, -highs / lengths, lows / lengths])
    in_turns = np.argsort(keys, axis=1, kind="stable").T.ravel()
    return in_turns[np.sort(np.unique(in_turns, return_index=True)[1])]


def picking(feed: Feed, name: str, rows: Array) -> Feed:
    """The feed with these rows, repeated, in the place of an input."""
    return {**feed, name: np.resize(rows, feed[name].shape).astype(feed[name].dtype)}


def _real(value: ir.Value) -> ir.Value:
    """Codes are often dequantized after they are picked."""
    reader = None if is_float(value) else sole_reader(value)
    return reader.outputs[0] if reader is not None and reader.op_type in ("DequantizeLinear", "Cast") else value
