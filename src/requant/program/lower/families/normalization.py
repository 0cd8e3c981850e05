"""Normalizations. Their statistics have no grids, so most are spelled out in float."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from requant.graph.constants import values_of
from requant.graph.nodes import attribute, is_read, op_of, operand, optional_operand
from requant.ops import affine_of
from requant.program.ir import FLOAT, Tensor
from requant.program.layout import View, channels_last
from requant.program.lower.families.patterns import rms_norm
from requant.program.lower.scaling import scaled_codes
from requant.program.lower.translation import Translation
from requant.program.lower.windows import CHANNELS_LAST
from requant.program.ops import Kind, LocalResponseNorm, Norm, Standardize
from requant.program.sizes import product


def _standardized(t: Translation, node: ir.Node, x: Tensor, axes: Sequence[int]) -> Tensor:
    if t.capabilities.fused_kernels and list(axes) == [len(x.shape) - 1]:
        return t.unary(Standardize(attribute(node, "epsilon", 1e-5), op_of(node) != "RMSNormalization"), x)
    if op_of(node) != "RMSNormalization":
        x = t.binary(Kind.SUB, x, t.reduce(Kind.MEAN, x, axes))
    variance = t.reduce(Kind.MEAN, t.binary(Kind.MUL, x, x), axes)
    return t.binary(Kind.MUL, x, t.unary(Kind.RSQRT, t.binary(Kind.ADD, variance, attribute(node, "epsilon", 1e-5))))


def _give_scaled(t: Translation, node: ir.Node, view: View, trailing: int = 0) -> None:
    """Apply the gain and the bias, which lie `trailing` axes from the end."""
    for kind, value in ((Kind.MUL, node.inputs[1]), (Kind.ADD, optional_operand(node, 2))):
        if value is not None:
            other = t.operand(value, None)
            (x, y), layout = t.aligned([view, other.reshaped(other.shape + (1,) * trailing) or other])
            t.give(node, t.binary(kind, x, y), layout)
            view = t.view(node.outputs[0])


def _layer_norm(t: Translation, node: ir.Node) -> None:
    if any(map(is_read, node.outputs[1:])):
        raise t.unsupported("its statistics are read")
    source, gain = operand(node), values_of(node.inputs[1])
    rank = t.view(source).rank
    first = attribute(node, "axis", -1) % rank
    plain = op_of(node) == "RMSNormalization" and first == rank - 1
    if plain and gain is not None and rms_norm(t, node, source, attribute(node, "epsilon", 1e-5), gain):
        return
    view = t.operand(source, None)
    axes = [view.order.index(axis) for axis in range(first, rank)]
    _give_scaled(t, node, View.of(_standardized(t, node, t.place(view, view.order), axes), view.order))


def _instance_norm(t: Translation, node: ir.Node) -> None:
    grid, constants = t.plan(Kind.INSTANCE_NORM, operand(node)), [values_of(value) for value in node.inputs[1:]]
    vectors = [values for values in constants if values is not None and np.isfinite(values).all()]
    if grid is not None and len(vectors) == 2:
        view = t.operand(operand(node), grid)
        x = t.place(view, order := channels_last(view.rank))
        images = x if view.rank == 4 else t.reshape(x, (x.shape[0], 1, product(x.shape[1:-1]), x.shape[-1]))
        inputs = [images, *(t.by_channel(values, grid.storage) for values in vectors)]
        y = t.add(Norm(Kind.INSTANCE_NORM, attribute(node, "epsilon", 1e-5)), inputs, images.shape, grid)
        return t.give(node, t.reshape(y, x.shape), order)
    view = t.operand(operand(node), None)
    axes = [view.order.index(axis) for axis in range(2, view.rank)]
    y = _standardized(t, node, t.place(view, view.order), axes)
    _give_scaled(t, node, View.of(y, view.order), view.rank - 2)


def _group_norm(t: Translation, node: ir.Node) -> None:
    view, groups = t.operand(operand(node), None), attribute(node, "num_groups")
    if t.shape_of(operand(node, 1)) != view.shape[1:2]:
        raise t.unsupported("it has one gain for each group", "export it at opset 21 or later")
    order = channels_last(view.rank)
    x = t.place(view, order)
    grouped = t.reshape(x, (*x.shape[:-1], groups, t.fixed(x.shape[-1:])[0] // groups))
    y = t.reshape(_standardized(t, node, grouped, [*range(1, view.rank - 1), view.rank]), x.shape)
    _give_scaled(t, node, View.of(y, order), view.rank - 2)


def _batch_norm(t: Translation, node: ir.Node) -> None:
    affine = affine_of(node)
    if affine is None:
        raise t.unsupported("its statistics are not constants")
    if (scaled := scaled_codes(t, node, affine)) is not None:
        return t.give(node, scaled.tensor, scaled)
    view = t.operand(operand(node), None)
    sizes = [-1 if axis == 1 else 1 for axis in view.order]
    factor, offset = (part.astype(FLOAT).reshape(sizes) for part in (affine.factor, affine.offset))
    t.give(node, t.binary(Kind.ADD, t.binary(Kind.MUL, t.place(view, view.order), factor), offset), view.order)


def _lp_norm(t: Translation, node: ir.Node) -> None:
    view = t.operand(operand(node), None)
    x, axes = t.place(view, view.order), [view.order.index(attribute(node, "axis", -1) % view.rank)]
    if attribute(node, "p", 2) == 1:
        norm = t.reduce(Kind.SUM, t.unary(Kind.ABS, x), axes)
    else:
        norm = t.unary(Kind.SQRT, t.reduce(Kind.SUM, t.binary(Kind.MUL, x, x), axes))
    t.give(node, t.binary(Kind.DIV, x, t.binary(Kind.MAXIMUM, norm, np.finfo(FLOAT).tiny)), view.order)


def _local_response(t: Translation, node: ir.Node) -> None:
    view, size = t.operand(operand(node), None), attribute(node, "size")
    if size % 2 == 0:
        raise t.unsupported("its size is even")
    alpha, beta = attribute(node, "alpha", 1e-4) / size, attribute(node, "beta", 0.75)
    op = LocalResponseNorm(size // 2, attribute(node, "bias", 1.0), alpha, beta)
    t.give(node, t.unary(op, CHANNELS_LAST.image(t, view)), CHANNELS_LAST.order(view.rank))


TABLE = {
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _layer_norm,
    "InstanceNormalization": _instance_norm,
    "GroupNormalization": _group_norm,
    "BatchNormalization": _batch_norm,
    "LpNormalization": _lp_norm,
    "LRN": _local_response,
}
