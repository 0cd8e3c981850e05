"""A mixture of experts in standard ops. Every expert runs on every token, and the router weighs most of them by 0."""

import functools

import numpy as np
import onnx_ir as ir

from requant.frontend.dialects.fused import gelu
from requant.frontend.dialects.operators import biased
from requant.frontend.dialects.packed import VARYING_WEIGHTS, in_blocks, unpacked
from requant.frontend.dialects.reader import Reader, Unreadable, inputs, known, require_defaults, results
from requant.graph.builder import Builder
from requant.graph.constants import array_of, computed, read, shape_of, tensor_of
from requant.graph.nodes import CONTRIB, attribute, name_of, operand
from requant.grid import STORAGES, Array, Grid

_Layer = tuple[ir.Value | None, ir.Value | None, ir.Value | None, ir.Value | None]
"""The weights, scales, biases and zero points of one layer in all experts."""


def _mixture(at: Builder, node: ir.Node) -> dict[ir.Value, ir.Value]:
    require_defaults(node, use_sparse_mixer=0, quant_type="int", swiglu_limit_after_activation=0)
    layers: list[_Layer]
    if node.op_type == "QMoE":
        given = inputs(node, 14)
        layers = [(given[2 + 3 * n], given[3 + 3 * n], given[4 + 3 * n], given[11 + n]) for n in range(3)]
    else:
        given = inputs(node, 8)
        layers = [(given[2 + 2 * n], None, given[3 + 2 * n], None) for n in range(3)]
    if layers[2][0] is not None:
        raise Unreadable("its gate has weights of its own")
    experts, width, _ = shape_of(known(tensor_of(layers[1][0]), VARYING_WEIGHTS))
    tokens, shares = at.Reshape(operand(node), [-1, width]), _shares(at, node, experts)
    parts = []
    for expert in range(experts):
        hidden = _activated(at, node, _dense(at, node, tokens, layers[0], 1, expert))
        share = at.Slice(shares, [expert], [expert + 1], [1])
        parts.append(at.Mul(_dense(at, node, hidden, layers[1], 2, expert), share))
    return results(node, at.Reshape(functools.reduce(at.Add, parts), at.Shape(operand(node))))


def _shares(at: Builder, node: ir.Node, experts: int) -> ir.Value:
    """For each token, the weight of each expert. The quantized kernel always makes the chosen ones add up to 1."""
    scores = at.Reshape(operand(node, 1), [-1, experts])
    normalized = node.op_type == "QMoE" or attribute(node, "normalize_routing_weights")
    ranked = scores if normalized else at.Softmax(scores, axis=1)
    count = at.edit.constant(np.array([attribute(node, "k", 1)], np.int64), f"{name_of(node)}_k")
    best, chosen = at.outputs("TopK", [ranked, count], [ranked] * 2, ranked.dtype, {"axis": 1})
    chosen.type = ir.TensorType(ir.DataType.INT64)
    picks = at.Equal(at.Unsqueeze(chosen, [2]), list(range(experts)), dtype=ir.DataType.BOOL)
    weights = at.Unsqueeze(at.Softmax(best, axis=1) if normalized else best, [2])
    return at.ReduceSum(at.Mul(weights, at.cast(picks, ranked.dtype)), [1], keepdims=0)


def _dense(at: Builder, node: ir.Node, x: ir.Value, layer: _Layer, number: int, expert: int) -> ir.Value:
    weights, scales, biases, zero_points = layer
    tensor, hint = known(tensor_of(weights), VARYING_WEIGHTS), f"{name_of(node)}_fc{number}_{expert}"
    _, columns, depth = shape_of(tensor)
    if node.op_type == "MoE":
        weight = at.edit.constant(
            computed(lambda: read(tensor)[expert].T, tensor.dtype.numpy(), (depth, columns)), hint
        )
    else:
        bits = attribute(node, f"fc{number}_expert_weight_bits") or attribute(node, "expert_weight_bits", 4)
        depth *= 8 // bits
        grid = _grid(known(array_of(scales), VARYING_WEIGHTS)[expert], zero_points, expert, bits, depth)
        weight = in_blocks(
            at, node, lambda: unpacked(read(tensor)[expert], bits, depth).T, (depth, columns), grid, bits
        )
    bias = (
        None if biases is None else at.edit.constant(known(array_of(biases), VARYING_WEIGHTS)[expert], f"{hint}_bias")
    )
    return biased(at, at.MatMul(x, weight), bias)


def _grid(scale: Array, zero_points: ir.Value | None, expert: int, bits: int, depth: int) -> Grid:
    """For weights with a column for each output. The scales have a row for each, with one entry or many blocks."""
    zero = np.full(scale.shape, 2 ** (bits - 1))
    if zero_points is not None:
        zero = unpacked(known(array_of(zero_points), VARYING_WEIGHTS)[expert], bits, scale.shape[-1])
    storage = STORAGES[f"uint{max(bits, 4)}"]
    if scale.ndim == 1:
        return Grid.of(storage, scale, zero, 1)
    return Grid.of(storage, scale.T, zero.T, 0, depth // scale.shape[1])


def _activated(at: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    match attribute(node, "activation_type", "relu"):
        case "identity":
            return x
        case "relu":
            return at.Relu(x)
        case "gelu":
            return gelu(at, x, fast=True)
        case "silu":
            return at.Mul(x, at.Sigmoid(x))
        case "swiglu" if attribute(node, "swiglu_fusion") == 1:
            gate, linear = (at.Slice(x, [first], [np.iinfo(np.int64).max], [1], [2]) for first in (0, 1))
            if (limit := attribute(node, "swiglu_limit")) is not None:
                gate, linear = at.Min(gate, limit), at.Clip(linear, -limit, limit)
            swish = at.Mul(gate, at.Sigmoid(at.Mul(gate, attribute(node, "activation_alpha", 1.0))))
            return at.Mul(swish, at.Add(linear, attribute(node, "activation_beta", 0.0)))
        case other:
            raise Unreadable(f"its activation is {other}, in a layout that ONNX Runtime has no CPU kernel for")


EXPERTS: dict[str, Reader] = dict.fromkeys((f"{CONTRIB}.MoE", f"{CONTRIB}.QMoE"), _mixture)
