"""A tensor as the rest of the model sees it: through the pointwise ops after it, and the grid after those."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from requant.graph.lifted import grid_after, grid_of
from requant.graph.nodes import sole_reader
from requant.grid import Array, Grid, Interval
from requant.kernels.table import table_after
from requant.ops import Trait, clamp_limits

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
    table = table_after(value, Trait.GENTLE)
    end, outputs = table.output, table.estimate(inputs, opset).astype(np.float64)
    if not np.isfinite(outputs).all():
        return ActivationCurve(inputs, inputs)
    grid = grid_after(end)
    if grid is not None and grid.per_tensor and grid.stable:
        return ActivationCurve(inputs, outputs.clip(*grid.bounds), grid.step)
    return ActivationCurve(inputs, outputs, _step_after_sum(end))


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
