"""Give a model's random ops the same noise in every run, so that two versions of it can be compared.

A seed is not enough: a session's generator moves on with each run, and each runtime has its own.
"""

from collections import Counter

import numpy as np
import onnx_ir as ir

from requant.graph.builder import Builder
from requant.graph.edit import Edit, copy_of
from requant.graph.nodes import attribute, name_of, nodes_of, operand
from requant.graph.opset import opset_of
from requant.grid import Array
from requant.ops import Trait, ops_with

_PERIOD = 65_521
"""A prime, so that the noise does not repeat along any axis."""
_OPSET_OF_RANGE = 11
_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64


def with_fixed_noise(model: ir.Model) -> ir.Model:
    """A copy that reads its noise from tables, or the model itself if it draws none. It may be lifted or not."""
    random = ops_with(Trait.RANDOM)
    if not any(nodes_of(model, *random)) or opset_of(model) < _OPSET_OF_RANGE:
        return model
    edit, drawn = Edit(copy := copy_of(model)), Counter[bool]()
    # Tools reorder nodes more often than they rename tensors.
    for node in sorted(nodes_of(copy, *random), key=lambda node: name_of(node.outputs[0])):
        drawn[normal := "Normal" in node.op_type] += 1
        rng = np.random.default_rng([normal, drawn[normal]])
        if normal:
            table = rng.normal(attribute(node, "mean", 0.0), attribute(node, "scale", 1.0), _PERIOD)
        else:
            table = rng.uniform(attribute(node, "low", 0.0), attribute(node, "high", 1.0), _PERIOD)
        result = node.outputs[0]
        noise = _drawn(edit.at(node, hint=name_of(result)), node, table.astype(np.float32))
        noise.type, noise.shape = result.type, result.shape
        edit.rebuild(node, noise)
    return copy


def _drawn(at: Builder, node: ir.Node, table: Array) -> ir.Value:
    dtype = attribute(node, "dtype")
    if not node.inputs:
        return at.Cast(np.resize(table, list(attribute(node, "shape"))), to=ir.DataType(dtype or _FLOAT))
    x = operand(node)
    if node.op_type == "Multinomial":
        return at.Cast(
            _classes(at, x, attribute(node, "sample_size", 1), table), to=ir.DataType(dtype or ir.DataType.INT32)
        )
    noise = _shaped_like(at, x, table)
    if node.op_type == "Bernoulli":
        noise = at.Less(noise, at.Cast(x, to=_FLOAT), dtype=ir.DataType.BOOL)
    return at.Cast(noise, to=ir.DataType(dtype or x.dtype or _FLOAT))


def _shaped_like(at: Builder, x: ir.Value, table: Array) -> ir.Value:
    places = at.Mod(at.Range(np.int64(0), at.Size(x, dtype=_INT64), 1), _PERIOD)
    return at.Reshape(at.Gather(table, places), at.Shape(x))


def _classes(at: Builder, logits: ir.Value, count: int, uniform: Array) -> ir.Value:
    """The largest of the logits plus Gumbel noise is a draw from their softmax."""
    logits, gumbel = at.Cast(logits, to=_FLOAT), -np.log(-np.log(uniform.clip(1e-7, 1 - 1e-7)))
    noisy = (at.Add(logits, _shaped_like(at, logits, np.roll(gumbel, 7919 * turn))) for turn in range(count))
    return at.Concat(*(at.ArgMax(each, axis=1, dtype=_INT64) for each in noisy), axis=1)
