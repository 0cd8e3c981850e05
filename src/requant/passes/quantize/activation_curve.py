"""A tensor as the rest of the model sees it: through the pointwise ops after it, and the grid after those."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from requant.graph.constants import is_constant, values_of
from requant.graph.evaluate import Evaluator
from requant.graph.lifted import grid_after, grid_of
from requant.graph.nodes import readers, sole_reader, static_shape
from requant.grid import Array, Grid, Interval
from requant.ops import Trait, clamp_limits, has_trait

_LONGEST_CHAIN = 12
_POINTS = 4097


@dataclass(frozen=True)
class ActivationCurve:
    """A function, as a table, and the step to which its result is rounded next: 0 if that is not known."""

    inputs: Array
    outputs: Array
    step: float = 0.0

    def __call__(self, values: Array) -> Array:
        seen = np.interp(values, self.inputs, self.outputs)
        return np.asarray(np.rint(seen / self.step) * self.step if self.step else seen)

    def trimmed(self, span: Interval) -> Interval:
        """`span` without the ends over which nothing changes, such as the far negative side of a SiLU."""
        inside = (self.inputs >= span.low) & (self.inputs <= span.high)
        inputs, outputs = self.inputs[inside], self.outputs[inside]
        if inputs.size < 2:
            return span
        tolerance = self.step / 4 or np.ptp(outputs) / 1024
        rising, falling = (np.flatnonzero(np.abs(outputs - outputs[end]) > tolerance) for end in (0, -1))
        if not rising.size or not falling.size:
            return span
        # A slope, however gentle, goes on beyond the samples: only a long flat stretch is a plateau.
        plateau = inputs.size // 8
        low = inputs[rising[0] - 1] if rising[0] > plateau else span.low
        high = inputs[falling[-1] + 1] if inputs.size - falling[-1] > plateau else span.high
        return Interval(float(low), float(high)) if low < high else span


def activation_curve(value: ir.Value, extent: Interval, opset: int) -> ActivationCurve:
    reach = 2 * max(extent.magnitude, 1e-30)
    inputs = np.linspace(-reach, reach, _POINTS).astype(np.float32)
    chain = _pointwise_chain(value)
    arrays = {value: inputs}
    for node in chain:
        operands = [None if v is None else arrays[v] if v in arrays else _scalar(v) for v in node.inputs]
        arrays[node.outputs[0]] = Evaluator(node, opset)(operands)[0]
    end = chain[-1].outputs[0] if chain else value
    outputs = arrays[end].astype(np.float64)
    if not np.isfinite(outputs).all():
        return ActivationCurve(inputs, inputs)
    grid = grid_after(end)
    if grid is not None and grid.per_tensor and grid.stable:
        return ActivationCurve(inputs, outputs.clip(*grid.bounds), grid.step)
    return ActivationCurve(inputs, outputs, _step_after_sum(end))


def _scalar(value: ir.Value) -> Array:
    return np.asarray(values_of(value), np.float32).reshape(())


def _pointwise_chain(start: ir.Value) -> list[ir.Node]:
    """The most nodes that compute one tensor from `start` and scalars alone, and show nothing else of it."""
    nodes: list[ir.Node] = []
    values, closed = [start], 0
    while len(nodes) < _LONGEST_CHAIN:
        ready = (n for v in values for n in readers(v) if n not in nodes and _is_pointwise(n, values))
        if (node := next(ready, None)) is None:
            break
        nodes.append(node)
        if not any(v.is_graph_output() or not set(readers(v)).issubset(nodes) for v in values):
            closed = len(nodes)
        values.append(node.outputs[0])
    return nodes[:closed]


def _is_pointwise(node: ir.Node, known: list[ir.Value]) -> bool:
    others = [value for value in node.inputs if value is not None and value not in known]
    scalars = all(is_constant(value) and set(static_shape(value) or ()) <= {1} for value in others)
    return has_trait(node, Trait.GENTLE) and scalars


def _step_after_sum(value: ir.Value) -> float:
    """Adding whole steps of the next grid changes no rounding, as with a residual on powers of two."""
    adder = sole_reader(value, "Add", "Sub")
    if adder is None:
        return 0.0
    total = adder.outputs[0]
    if (clamp := sole_reader(total)) is not None and clamp_limits(clamp) is not None:
        total = clamp.outputs[0]
    other: Grid | None = grid_of(adder.inputs[1 if adder.inputs[0] is value else 0])
    grid = grid_after(total)
    if other is None or grid is None or not (other.per_tensor and grid.per_tensor and grid.stable):
        return 0.0
    return grid.step if (other.step / grid.step).is_integer() else 0.0
