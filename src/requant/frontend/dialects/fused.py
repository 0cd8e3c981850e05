"""ONNX Runtime's fused norms, activations and layers, in standard ops."""

import math
from typing import Any

import onnx
import onnx_ir as ir

from requant.frontend.dialects.operators import biased, dequantized
from requant.frontend.dialects.reader import Reader, Unreadable, inputs, known, length, require_defaults, results
from requant.graph.builder import Builder
from requant.graph.nodes import CONTRIB, attribute, operand, optional_operand, rank
from requant.graph.opset import opset_of

_LAYER_NORM_FROM, _GELU_FROM = 17, 20


def normalized(
    at: Builder,
    x: ir.Value,
    gain: ir.Value | None,
    bias: ir.Value | None,
    epsilon: float,
    *,
    centred: bool,
    axis: int = -1,
) -> ir.Value:
    """LayerNormalization, or if it is not `centred`, an RMS norm. Statistics are taken in float32."""
    if centred and opset_of(at.edit.model) >= _LAYER_NORM_FROM:
        return at.LayerNormalization(x, gain, bias, axis=axis, epsilon=epsilon)
    axes = list(range(axis if axis < 0 else axis - known(rank(x), "the rank of its input is unknown"), 0))
    wide = at.cast(x, ir.DataType.FLOAT)
    if centred:
        wide = at.Sub(wide, at.reduce("ReduceMean", wide, axes))
    spread = at.Sqrt(at.Add(at.reduce("ReduceMean", at.Pow(wide, 2), axes), epsilon))
    return biased(at, at.Mul(at.cast(at.Div(wide, spread), (gain or x).dtype), gain), bias)


def _rms_norm(at: Builder, node: ir.Node) -> dict[ir.Value, ir.Value]:
    epsilon, axis = attribute(node, "epsilon", 1e-5), attribute(node, "axis", -1)
    return results(node, normalized(at, operand(node), operand(node, 1), None, epsilon, centred=False, axis=axis))


def _skip_norm(at: Builder, node: ir.Node) -> dict[ir.Value, ir.Value]:
    centred = node.op_type == "SkipLayerNormalization"
    _, skip, gain, *rest = inputs(node, 4 + centred)
    total = at.Add(biased(at, operand(node), rest[-1]), skip)
    result = normalized(
        at, total, gain, rest[0] if centred else None, attribute(node, "epsilon", 1e-12), centred=centred
    )
    return results(node, result, None, None, total)


def _embedding_norm(at: Builder, node: ir.Node) -> dict[ir.Value, ir.Value]:
    quantized, ids = node.op_type.startswith("Q"), operand(node)
    given = inputs(node, 18 if quantized else 9)
    tables, mask, positions = given[2:7], given[7], None if quantized else given[8]
    if quantized:
        tables = [codes and dequantized(at, codes, given[8 + i], given[13 + i]) for i, codes in enumerate(tables)]
    words, places, segments, gain, bias = tables
    total = at.Add(at.Gather(words, ids), at.Gather(places, positions or at.Range(0, length(at, ids, 1), 1)))
    if segments is not None and given[1] is not None:
        total = at.Add(total, at.Gather(segments, given[1]))
    result = normalized(at, total, gain, bias, attribute(node, "epsilon", 1e-12), centred=True)
    lengths = at.ReduceSum(mask or at.Mul(ids, 0), [1], keepdims=0)
    return results(node, result, lengths, total)


def gelu(at: Builder, x: ir.Value, *, fast: bool) -> ir.Value:
    if opset_of(at.edit.model) >= _GELU_FROM:
        return at.Gelu(x, approximate="tanh" if fast else None)
    if fast:
        gate = at.Tanh(at.Mul(at.Add(x, at.Mul(at.Pow(x, 3), 0.044715)), math.sqrt(2 / math.pi)))
    else:
        gate = at.Erf(at.Div(x, math.sqrt(2)))
    return at.Mul(at.Mul(x, at.Add(gate, 1)), 0.5)


def _gelu(at: Builder, node: ir.Node) -> dict[ir.Value, ir.Value]:
    x = biased(at, operand(node), optional_operand(node, 1))
    return results(node, gelu(at, x, fast=node.op_type == "FastGelu"))


def _quick_gelu(at: Builder, node: ir.Node) -> dict[ir.Value, ir.Value]:
    x, alpha = operand(node), attribute(node, "alpha", 1.702)
    return results(node, at.Mul(x, at.Sigmoid(x if alpha == 1 else at.Mul(x, alpha))))


def _activated_layer(at: Builder, node: ir.Node) -> dict[ir.Value, ir.Value]:
    *operands, skip = inputs(node, 4)
    own = {name: attr for name, attr in node.attributes.items() if not name.startswith("activation")}
    result = biased(at, at[node.op_type.removeprefix("Fused")](*operands, **own), skip)
    op, names = attribute(node, "activation", ""), ("alpha", "beta", "gamma")
    parameters: list[Any] = attribute(node, "activation_params") or [attribute(node, f"activation_{n}") for n in names]
    if op == "Clip":
        return results(node, at.Clip(result, *parameters))
    if op and not onnx.defs.has(op):
        raise Unreadable(f"its activation is {op}")
    return results(node, at[op](result, **dict(zip(names, parameters, strict=False))) if op else result)


def _scaled_matmul(at: Builder, node: ir.Node) -> dict[ir.Value, ir.Value]:
    require_defaults(node, transBatchA=0, transBatchB=0)
    operands = [operand(node), operand(node, 1)]
    for index, value in enumerate(operands):
        if attribute(node, f"trans{'AB'[index]}") and (count := known(rank(value), "a rank is unknown")) > 1:
            operands[index] = at.Transpose(value, perm=[*range(count - 2), count - 1, count - 2])
    product, alpha = at.MatMul(*operands), attribute(node, "alpha", 1.0)
    return results(node, product if alpha == 1 else at.Mul(product, alpha))


_CONTRIB_OPS: dict[str, Reader] = {
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), _skip_norm),
    **dict.fromkeys(("EmbedLayerNormalization", "QEmbedLayerNormalization"), _embedding_norm),
    **dict.fromkeys(("Gelu", "BiasGelu", "FastGelu"), _gelu),
    **dict.fromkeys(("FusedConv", "FusedGemm"), _activated_layer),
    "QuickGelu": _quick_gelu,
    "FusedMatMul": _scaled_matmul,
}
FUSED = {"SimplifiedLayerNormalization": _rms_norm} | {f"{CONTRIB}.{op}": read for op, read in _CONTRIB_OPS.items()}
