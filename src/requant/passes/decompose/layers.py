"""Write a layer in a plainer form. Its weights keep their codes, and it keeps its name."""

import math

import numpy as np
import onnx_ir as ir

from requant.graph.constants import Stored, is_constant, values_of
from requant.graph.nodes import attribute, dims, name_of, producer_of, static_shape
from requant.kernels.layer import Layer
from requant.ops.geometry import Window
from requant.passes.decompose.expansion import Expansion, Recipe, Results
from requant.passes.decompose.formulas import picked


def transposed_as_conv(node: ir.Node) -> Recipe | None:
    """A Conv with mirrored taps, on the input with zeros between its elements."""
    layer, before, after = Layer(node), static_shape(Layer(node).input), static_shape(node.outputs[0])
    stored, slots = layer.stored, layer.slots
    if before is None or after is None or stored is None or slots is None or layer.weight_scales is None:
        return None
    window, grid = Window.of(node), stored.grid

    def spell(at: Expansion) -> Results:
        x, shape, fronts, backs = layer.input, list(before), list[int](), list[int]()
        for axis, (stride, reach, crop) in enumerate(zip(window.strides, window.reaches, window.pads, strict=False), 2):
            if stride > 1:
                rows = at.Reshape(x, [math.prod(shape[: axis + 1]), 1, math.prod(shape[axis + 1 :])])
                shape[axis] *= stride
                x = at.Reshape(at.Pad(rows, [0, 0, 0, 0, stride - 1, 0]), list(shape))
            front = reach - 1 - crop
            back = after[axis] + reach - 1 - front - shape[axis]
            x = at.cut(x, axis, max(-front, 0), shape[axis] + min(back, 0))
            shape[axis] += min(front, 0) + min(back, 0)
            fronts, backs = [*fronts, max(front, 0)], [*backs, max(back, 0)]
        blocks = stored.codes().reshape(layer.groups, -1, *stored.shape[1:]).swapaxes(1, 2)
        codes = np.flip(blocks.reshape(-1, *blocks.shape[2:]), tuple(range(2, len(shape))))
        own = grid if grid.per_tensor else grid.of_channels(slots).but(axis=0)
        weight = at.edit.stored(Stored(ir.Tensor(np.ascontiguousarray(codes)), own), node, name_of(layer.weight))
        y = at.Conv(x, weight, *node.inputs[2:], group=layer.groups, pads=fronts + backs, dilations=window.dilations)
        producer_of(y).name = node.name
        return [y]

    return spell if window.explicit else None


def planar_conv(node: ir.Node) -> Recipe | None:
    """A Conv on three axes as one on two: each output plane is an image, with the planes it reads as channels."""
    layer = Layer(node)
    before, after = dims(layer.input) or [], dims(node.outputs[0]) or []
    if len(before) != 5 or None in before[1:] + after[1:] or not after or not is_constant(layer.weight):
        return None
    (channels, depth, *plane), (outputs, count, *result) = ([int(n or 0) for n in each[1:]] for each in (before, after))
    window, stored = Window.of(node), layer.stored
    fronts, backs = zip(*(window.padding(axis, size) for axis, size in enumerate([depth, *plane])), strict=True)
    planes = np.add.outer(np.arange(count) * window.strides[0], np.arange(window.kernel[0]) * window.dilations[0])

    def spell(at: Expansion) -> Results:
        x, shape, name = layer.input, (outputs, -1, *window.kernel[1:]), name_of(layer.weight)
        x = at.Reshape(x, [-1, channels, depth, math.prod(plane)])
        x = at.Pad(x, [0, 0, fronts[0], 0, 0, 0, backs[0], 0]) if fronts[0] or backs[0] else x
        x = at.Reshape(picked(at, x, 2, planes.ravel()), [-1, channels, count, window.kernel[0] * math.prod(plane)])
        x = at.Reshape(at.Transpose(x, perm=[0, 2, 1, 3]), [-1, channels * window.kernel[0], *plane])
        if stored is not None and layer.weight_scales is not None:
            weight = at.edit.stored(Stored(ir.Tensor(stored.codes().reshape(shape)), stored.grid), node, name)
        else:
            weight = at.edit.constant(np.reshape(np.asarray(values_of(layer.weight)), shape), name)
        steps = {"strides": window.strides[1:], "dilations": window.dilations[1:], "pads": [*fronts[1:], *backs[1:]]}
        y = at.Conv(x, weight, *node.inputs[2:], group=layer.groups, **steps)
        producer_of(y).name = node.name
        y = at.Transpose(at.Reshape(y, [-1, count, outputs, math.prod(result)]), perm=[0, 2, 1, 3])
        return [at.Reshape(y, [-1, outputs, count, *result])]

    return spell


def plain_gemm(node: ir.Node) -> Recipe | None:
    """With neither alpha nor beta, and a bias of one row. Any other bias is added afterwards."""
    layer, alpha, beta = Layer(node), attribute(node, "alpha", 1.0), attribute(node, "beta", 1.0)

    def spell(at: Expansion) -> Results:
        assert layer.input.dtype is not None
        weight, addend, factor, bias = layer.weight, layer.bias_value, alpha, layer.bias()
        if alpha != 1 and layer.stored is not None:
            weight, factor = at.edit.stored(layer.stored.times(np.array(alpha), None), node, name_of(weight)), 1
        elif alpha != 1 and values_of(weight) is not None:
            weight, factor = at.Mul(weight, alpha), 1
        inside = addend is not None and factor == 1 and bias is not None and bias.ndim == 1
        row = [np.asarray(bias).astype(layer.input.dtype.numpy())] if inside else []
        y = at.Gemm(layer.input, weight, *row, **{name: attribute(node, name, 0) for name in ("transA", "transB")})
        if (product := y.producer()) is not None:
            product.name = node.name
        y = y if factor == 1 else at.Mul(y, factor)
        if addend is None or inside:
            return [y]
        known = values_of(addend)
        return [
            at.Add(
                y,
                known * known.dtype.type(beta) if known is not None else addend if beta == 1 else at.Mul(addend, beta),
            )
        ]

    return spell
