"""Conv, ConvTranspose, Gemm and MatMul, seen as one thing: input times weight, plus bias."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from requant.graph.constants import Stored, is_constant, stored_of, values_of
from requant.graph.lifted import grid_of
from requant.graph.nodes import (
    attribute,
    dims,
    is_float,
    name_of,
    nodes_of,
    op_of,
    operand,
    optional_operand,
    rank,
    sole_reader,
)
from requant.grid import Array, Grid, Interval
from requant.ops import affine_of

LAYER_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def layers_of(model: ir.Model, *ops: str) -> Iterator[Layer]:
    return (Layer(node) for node in nodes_of(model, *(ops or LAYER_OPS)) if is_float(node.inputs[1]))


@dataclass(frozen=True)
class Layer:
    """A live view: it follows edits to the node."""

    node: ir.Node

    @property
    def op(self) -> str:
        return op_of(self.node)

    @property
    def name(self) -> str:
        return name_of(self.node)

    @property
    def input(self) -> ir.Value:
        return operand(self.node, 0)

    @property
    def weight(self) -> ir.Value:
        return operand(self.node, 1)

    @property
    def input_grid(self) -> Grid | None:
        """The input's grid, if it is one that factors out of the sum."""
        grid = grid_of(self.input)
        return grid if grid is not None and grid.per_tensor and grid.stable else None

    @property
    def stored(self) -> Stored | None:
        return stored_of(self.weight)

    @property
    def groups(self) -> int:
        return int(attribute(self.node, "group", 1))

    @property
    def depthwise(self) -> bool:
        return self.op == "Conv" and self.groups > 1 and (dims(self.weight) or [])[:2] == [self.groups, 1]

    @property
    def weight_axis(self) -> int | None:
        """The axis of the weight along which output channels differ."""
        sizes = dims(self.weight) or []
        if self.op == "ConvTranspose":
            return 0 if sizes[:2] == [self.groups, 1] else 1
        if self.op == "MatMul":
            return 1 if len(sizes) == 2 else None
        return 0 if self.op == "Conv" or attribute(self.node, "transB") else 1

    @property
    def output_axis(self) -> int | None:
        if self.op != "MatMul":
            return 1
        count = rank(self.node.outputs[0])
        return count - 1 if count and rank(self.weight) == 2 else None

    @property
    def slots(self) -> Array | None:
        """For each output channel, its position on the weight's axis. Groups of a ConvTranspose share theirs."""
        sizes, axis = dims(self.weight), self.weight_axis
        if sizes is None or axis is None or not (count := sizes[axis]):
            return None
        slots = np.arange(count)
        return np.tile(slots, self.groups) if self.op == "ConvTranspose" and axis == 1 else slots

    @property
    def weight_scales(self) -> Array | None:
        """One scale per output channel, if the weight is an integer constant whose scales factor out of the sum."""
        stored, slots = self.stored, self.slots
        return None if stored is None or slots is None else self._by_output_channel(stored.grid, slots)

    @property
    def product_scales(self) -> Array | None:
        """The real value of one count of each channel's accumulator."""
        scales = self.weight_scales if self.stored is not None else self._computed_weight_scales
        if scales is None or (grid := self.input_grid) is None:
            return None
        return np.asarray(scales * grid.step * attribute(self.node, "alpha", 1.0))

    @property
    def _computed_weight_scales(self) -> Array | None:
        """The same for a weight that is computed at run time, where a bias needs them."""
        grid, slots = grid_of(self.weight), self.slots
        if grid is None or slots is None or self.bias_value is None or not grid.stable:
            return None
        return self._by_output_channel(grid, slots)

    def _by_output_channel(self, grid: Grid, slots: Array) -> Array | None:
        if grid.block_size or grid.axis not in (None, self.weight_axis):
            return None
        scale = grid.scale.astype(np.float64)
        return np.full(slots.size, scale) if grid.per_tensor else scale[slots]

    @property
    def bias_slot(self) -> tuple[ir.Node, int] | None:
        """Where the bias is read: by the node, or by the Add of a constant row that follows a MatMul."""
        if self.op != "MatMul":
            return None if optional_operand(self.node, 2) is None else (self.node, 2)
        adder = sole_reader(self.node.outputs[0], "Add") if is_constant(self.weight) else None
        affine = None if adder is None else affine_of(adder)
        if adder is None or affine is None or self.output_axis is None or affine.axis not in (None, self.output_axis):
            return None
        return adder, 1 - affine.source

    @property
    def bias_value(self) -> ir.Value | None:
        slot = self.bias_slot
        return None if slot is None else operand(*slot)

    @property
    def output(self) -> ir.Value:
        """The result, bias included."""
        slot = self.bias_slot
        return (self.node if slot is None else slot[0]).outputs[0]

    def bias(self) -> Array | None:
        """What is added, in float64 with channels last: zeros if nothing is, None if that is not a constant.
        Only a Gemm's bias can have more than one row."""
        slots, value = self.slots, self.bias_value
        bias = np.zeros(()) if value is None else values_of(value)
        if slots is None or bias is None:
            return None
        bias = bias.astype(np.float64) * attribute(self.node, "beta", 1.0)
        if bias.shape == slots.shape:
            return np.asarray(bias)
        table = bias.reshape(-1, bias.shape[-1] if bias.ndim else 1)
        table = np.broadcast_to(table, (len(table), slots.size))
        return table[0] if len(table) == 1 else table

    def by_channel(self, weights: Array) -> Array:
        """Weights as one row per output channel, in the order in which kernels walk them: channels innermost."""
        if self.op == "ConvTranspose":
            grouped = weights.reshape(self.groups, -1, weights.shape[1], weights[0, 0].size)
            return grouped.transpose(0, 2, 3, 1).reshape(self.groups * weights.shape[1], -1)
        if self.op == "Conv":
            return np.moveaxis(weights, 1, -1).reshape(len(weights), -1)
        return weights if self.weight_axis == 0 else weights.T

    def reach(self, inputs: Interval) -> Interval:
        """Bounds of the output, for any input within `inputs`."""
        weights, bias = values_of(self.weight), self.bias()
        if weights is None or bias is None or not inputs.finite:
            return Interval()
        low, high = inputs.hull(Interval(0.0, 0.0))
        rows, alpha = self.by_channel(weights).astype(np.float32, copy=False), attribute(self.node, "alpha", 1.0)
        rows = rows if alpha == 1 else rows * alpha
        plus, minus = rows.clip(min=0).sum(1, dtype=np.float64), rows.clip(max=0).sum(1, dtype=np.float64)
        return Interval(
            float((plus * low + minus * high + bias).min()), float((plus * high + minus * low + bias).max())
        )
