"""The quantizers of Sony's Model Compression Toolkit."""

import numpy as np
import onnx_ir as ir

from requant.frontend.vendors.arithmetic import Definition, clamped, code_range, constant_at, real
from requant.graph.builder import Builder
from requant.graph.nodes import attribute, operand, rank
from requant.grid import Array


def _setting(node: ir.Node, name: str, index: int) -> Array | None:
    """An attribute for activations, and for weights an input, laid out along their channels."""
    if node.op_type.startswith("Activation"):
        return real(node.attributes[name].value)
    entries, weights = constant_at(node, index), constant_at(node, 0)
    if entries is None or not attribute(node, "per_channel"):
        return None if entries is None else real(entries).reshape(())
    count = rank(operand(node)) if weights is None else weights.ndim
    return (
        None
        if count is None
        else real(entries).reshape([-1] + [1] * (count - 1 - attribute(node, "channel_axis") % count))
    )


def _symmetric(at: Builder, node: ir.Node) -> ir.Value | None:
    if (threshold := _setting(node, "threshold", 1)) is None:
        return None
    bits, signed = np.asarray(node.attributes["num_bits"].value), attribute(node, "signed", 1)
    scale = real(threshold / 2.0 ** (bits - signed))
    return at.Mul(clamped(at, at.Round(at.Div(operand(node), scale)), *code_range(bits, signed, False)), scale)


def _uniform(at: Builder, node: ir.Node) -> ir.Value | None:
    """The range is moved so that zero is one of its points."""
    low, high = _setting(node, "min_range", 1), _setting(node, "max_range", 2)
    if low is None or high is None:
        return None
    levels = 2 ** node.attributes["num_bits"].value - 1
    low, high = np.minimum(low, 0), np.maximum(high, 0)
    scale = real((high - low) / levels)
    zero = np.rint(-low / scale)
    codes = clamped(at, at.Add(at.Round(at.Div(operand(node), scale)), real(zero)), 0, levels)
    return at.Mul(at.Sub(codes, real(zero)), scale)


def _lookup(at: Builder, node: ir.Node) -> ir.Value | None:
    """Each weight takes the nearest entry of a table of integers."""
    weights, table, threshold = constant_at(node, 0), constant_at(node, 1), _setting(node, "threshold", 2)
    if weights is None or table is None or threshold is None:
        return None
    half, table = 2.0 ** (node.attributes["lut_values_bitwidth"].value - 1), table.ravel()
    counts = np.clip(weights / (threshold + attribute(node, "eps", 1e-8)) * half, -half, half - 1)
    codes = real(table[np.abs(counts[..., None] - table).argmin(-1)])
    return at.Mul(clamped(at, at.Round(codes), -half, half - 1), real(threshold / half))


MCT: dict[str, Definition] = {
    **{f"{side}{kind}Quantizer": _symmetric for side in ("Activation", "Weights") for kind in ("POT", "Symmetric")},
    **{f"{side}UniformQuantizer": _uniform for side in ("Activation", "Weights")},
    **{f"WeightsLUT{kind}Quantizer": _lookup for kind in ("POT", "Symmetric")},
}
