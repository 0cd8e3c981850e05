"""For each float32 tensor, the largest value that it must hold and the smallest error that would matter."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from requant.analysis.downstream_tolerance import addend_window
from requant.backends.float16.analysis.bounds import TRUSTED_SLACK, Bounds
from requant.backends.float16.analysis.ops import is_float32, linear_inputs, model_grid, scaling_of
from requant.backends.float16.analysis.weights import Weights
from requant.decoders.masks import is_indicator
from requant.graph.constants import is_constant, stored_of
from requant.graph.lifted import PAIR, QUANTIZE, node_grid
from requant.graph.nodes import SIZE_OPS, attribute, nodes_of, op_of, operand, optional_operand
from requant.grid import Interval
from requant.kernels.layer import LAYER_OPS
from requant.ops import Kind, Scaling, rule_of
from requant.ops.patterns import power_of
from requant.options import FLOAT16_MAX

Source = Literal["grid", "weights", "samples", "estimate", "guess"]

SMALLEST = 2.0**-24
SMALLEST_NORMAL = 2.0**-14
_RELATIVE = 2.0**-16
"""An error under this part of a tensor's size would not show on a 16-bit grid."""
_SIGNIFICAND = 2.0**-10
_ARGUMENT = 2.0**-12
"""What matters in the argument of Softmax, Tanh and their like, however large the other elements are."""
_SAMPLED_LEAST_MARGIN = 4


class Seen(NamedTuple):
    """The largest and the smallest finite magnitude that a tensor had on the samples."""

    peak: float
    least: float


@dataclass(frozen=True)
class Extent:
    top: float
    """The magnitude that the tensor may reach."""
    source: Source
    """Where `top` comes from. `grid` and `weights` are proofs; a `guess` rests on an unbounded input."""
    likely: float
    resolution: float
    """The largest absolute error that does no harm."""
    step: float = 0.0
    """The step of the grids that the tensor was summed or moved from, if it has any."""
    saturates: bool = False
    """Whether every reader clamps it to a grid, so that an infinity in it would do no harm."""

    @property
    def proved(self) -> bool:
        return self.source in ("grid", "weights")

    @property
    def unbounded(self) -> bool:
        """Whether some input may take it past any `top`, and do harm there."""
        return self.source in ("estimate", "guess") and not self.saturates


class Extents:
    def __init__(
        self, model: ir.Model, seen: Mapping[ir.Value, Seen] | None = None, weights: Weights | None = None
    ) -> None:
        self.bounds = Bounds(model, weights or Weights())
        self.seen = seen or {}
        self._known: dict[ir.Value, Extent] = {}
        self._steep: set[ir.Value] = set()
        nodes = [node for node in nodes_of(model) if not (node.outputs and is_constant(node.outputs[0]))]
        self._windows = _windows(nodes, self.bounds)
        for node in nodes:
            for value in filter(is_float32, node.outputs):
                self._known[value] = self._of_result(node, value)
        for node in reversed(nodes):
            for value, resolution in self._needs(node):
                varies = is_float32(value) and not is_constant(value) and self[value].top > 0
                if varies and 0 < resolution < self[value].resolution:
                    self[value] = replace(self[value], resolution=resolution)

    def __getitem__(self, value: ir.Value) -> Extent:
        if value not in self._known:
            self._known[value] = self._of_constant(value) if is_constant(value) else self._of_tensor(value)
        return self._known[value]

    def __setitem__(self, value: ir.Value, extent: Extent) -> None:
        self._known[value] = extent

    def least(self, value: ir.Value) -> float:
        """The smallest magnitude that the tensor is known or was seen to keep; 0 if there is none."""
        low, high = self.bounds.proved(value)
        sampled = self.seen[value].least / _SAMPLED_LEAST_MARGIN if value in self.seen else 0.0
        return max(low, -high, sampled, 0.0)

    def _of_constant(self, value: ir.Value) -> Extent:
        top, stored = self.bounds.likely(value).magnitude, stored_of(value)
        if stored is None or stored.grid.storage.bits > 8:
            return Extent(top, "weights", top, top * _RELATIVE or math.inf)
        widest = float(np.abs(stored.grid.scale).max())  # it should stay a normal float16
        resolution = min(top * _RELATIVE, widest * _SIGNIFICAND) or math.inf
        return Extent(top, "weights", top, resolution, stored.grid.step)

    def _of_tensor(self, value: ir.Value) -> Extent:
        span, window = self.bounds.proved(value), self._windows.get(value, Interval())
        proof, clamped = span.magnitude, span.clamped(window).magnitude
        gridded = model_grid(value) is not None
        source: Source = "guess" if self.bounds.is_guess(value) else "estimate"
        likely = self.bounds.likely(value).magnitude
        if value in self.seen:
            source, likely = "samples", self.seen[value].peak
        top = max(likely, clamped) if window.finite else likely
        if window.finite and source == "guess":
            source, likely = "estimate", clamped
        # With nothing else to go by, a loose proof still serves while it needs no factor.
        trusted = max(top * TRUSTED_SLACK, 0.0 if window.finite or source == "samples" else FLOAT16_MAX)
        if math.isfinite(proof) and (gridded or proof <= trusted):
            source, top = "grid" if gridded else "weights", proof
        return Extent(top, source, likely, (likely or top) * _RELATIVE or math.inf, saturates=window.finite)

    def _of_result(self, node: ir.Node, value: ir.Value) -> Extent:
        extent, op, grid = self._of_tensor(value), op_of(node), model_grid(value)
        top, resolution, step = extent.top, extent.resolution, 0.0
        if op in LAYER_OPS:  # the product is rounded before `alpha` and the bias come in
            bias = optional_operand(node, 2)
            top = (top + (0 if bias is None else self[bias].top)) / (min(abs(attribute(node, "alpha", 1)), 1) or 1)
        elif op != PAIR and scaling_of(node) == Scaling.LINEAR:
            inputs = [source for _, source in linear_inputs(node)]
            step = min((self[source].step for source in inputs), default=0.0)
            if rule_of(node).kind != Kind.SELECT:  # samples may have missed a constant, or seen it cancel
                top = max([top, *(self[source].top for source in inputs if is_constant(source))])
        if grid is None:
            resolution = min(resolution, max(self._inherited(node), SMALLEST))
        else:
            step = grid.step
            if grid.storage.bits <= 8:  # the pair stays, and its scales must be normal numbers
                top, resolution = max(top, float(np.abs(grid.scale).max())), min(resolution, step * _SIGNIFICAND)
        # The bound of an exponential says nothing of its usual size, nor of anything computed from it.
        steep = op == "Exp" or any(source in self._steep for source in node.inputs)
        if steep and grid is None and value not in self.seen and extent.likely * _RELATIVE > _ARGUMENT:
            self._steep.add(value)
            resolution = _ARGUMENT
        if (power_of(node) or 0) < 0 and (least := self.least(value)):
            resolution = min(resolution, least * _SIGNIFICAND)
        return replace(extent, top=top, resolution=resolution, step=step)

    def _inherited(self, node: ir.Node) -> float:
        """The resolution of the values that pass through a node. A huge fill beside them does not coarsen it."""
        if (gain := self._gain(node)) is not None:
            return self[gain[0]].resolution * gain[1] or math.inf
        inputs = linear_inputs(node) if scaling_of(node) == Scaling.LINEAR else []
        return min((self[value].resolution for _, value in inputs if not is_constant(value)), default=math.inf)

    def _gain(self, node: ir.Node) -> tuple[ir.Value, float] | None:
        """For a tensor times or over a constant: the tensor, and about how many times larger it gets."""
        constants = [index for index, value in enumerate(node.inputs) if is_constant(value)]
        if (op_of(node), constants) not in (("Mul", [0]), ("Mul", [1]), ("Div", [1])):
            return None
        source, size = operand(node, 1 - constants[0]), self[operand(node, constants[0])].top
        return (source, size if op_of(node) == "Mul" else 1 / size) if size else None

    def _needs(self, node: ir.Node) -> list[tuple[ir.Value, float]]:
        """The resolution that a node asks of its inputs."""
        op, scaling = op_of(node), scaling_of(node)
        inputs = [value for value in node.inputs if value is not None]
        if op == "Div" and not is_constant(inputs[1]):
            return [(inputs[1], self.least(inputs[1]) * _SIGNIFICAND)]
        if op == "Log" or ((power := power_of(node)) is not None and power < 1):
            return [(inputs[0], self.least(inputs[0]) * _SIGNIFICAND)]
        if not node.outputs or not is_float32(node.outputs[0]) or power is not None:
            return []
        needed = self[node.outputs[0]].resolution
        if scaling == Scaling.LINEAR:
            low, high = self.bounds.proved(node.outputs[0])
            return [(value, needed) for _, value in linear_inputs(node)] if low < high else []
        if (gain := self._gain(node)) is not None:
            return [] if is_indicator(gain[0]) else [(gain[0], needed / gain[1])]
        return [(inputs[0], _ARGUMENT)] if scaling == Scaling.NONE and inputs else []


def _windows(nodes: list[ir.Node], bounds: Bounds) -> dict[ir.Value, Interval]:
    """For each tensor, the range outside which the grids after it cannot tell its values apart. A plain Clip starts
    none: its limits may be the ends of float32, and say nothing of a size."""
    windows: dict[ir.Value, Interval] = {}
    for node in reversed(nodes):
        op, rule, window = op_of(node), rule_of(node), Interval()
        if op in SIZE_OPS:
            continue
        if op in (PAIR, QUANTIZE):
            window = Interval(*node_grid(node).bounds)
        elif rule.preimage is not None and len(node.outputs) == 1:
            output = node.outputs[0]
            after = Interval() if output.is_graph_output() else windows.get(output, Interval())
            if (grid := model_grid(output)) is not None:
                after = after.clamped(Interval(*grid.bounds))
            window = rule.preimage(node, after) if after != Interval() else after
        for value in node.inputs:
            if value is not None and is_float32(value):
                seen = _addend_window(node, value, windows, bounds) if op in ("Add", "Sub") else window
                own = Interval() if value.is_graph_output() or not seen.low <= seen.high else seen
                windows[value] = own.hull(windows.get(value, own))
    return windows


def _addend_window(node: ir.Node, value: ir.Value, windows: Mapping[ir.Value, Interval], bounds: Bounds) -> Interval:
    """Where nothing else tells a term's size, the grid of the sum does."""
    if node.outputs[0].is_graph_output() or is_constant(value) or not bounds.is_guess(value):
        return Interval()
    return addend_window(node, value, windows.get(node.outputs[0], Interval()), bounds.proved)
