"""An input that takes a model to the ranges that its 16-bit pairs state. Overflows show only there."""

from collections.abc import Container

import numpy as np
import onnx_ir as ir

from requant.execution.ort import load_reference
from requant.execution.segments import can_cross
from requant.execution.session import Feed
from requant.execution.stepper import Stepper, reference_session
from requant.frontend.lift import RAW_OPS, read_grid
from requant.graph.interface import fed_inputs
from requant.graph.nodes import fixed_values, is_float, name_of, op_of, operand
from requant.grid import Array, Grid, Interval
from requant.samples.generate import expected_range
from requant.verification.variations import Case

_WORTHWHILE = 4.0
_FILL = 0.9
_LARGEST_INPUT = 3e4


def driven_to_stated_ranges(model: ir.Model, feed: Feed) -> list[Case]:
    """`feed`, multiplied until the first pair is nearly full. None if it is so already, or another would spill."""
    fixed = fixed_values(model)
    nodes = [node for node in model.graph if op_of(node) in RAW_OPS and node.op_type == "QuantizeLinear"]
    grids = {node: read_grid(node) for node in nodes if operand(node) not in fixed and can_cross(operand(node))}
    ends = {
        node: Interval(*grid.bounds).magnitude for node, grid in grids.items() if isinstance(grid, Grid) and grid.stable
    }
    if not any(node.outputs[0].dtype in (ir.DataType.INT16, ir.DataType.UINT16) for node in ends):
        return []
    free = [name_of(value) for value in fed_inputs(model) if is_float(value) and expected_range(value) is None]

    def fills(feed: Feed) -> Array:
        stepper = Stepper(model, load_reference, [feed], [name_of(operand(node)) for node in ends])
        return np.array([np.abs(stepper.take(name_of(operand(n)))[0]).max(initial=0) / end for n, end in ends.items()])

    if not free or not (before := fills(feed)).any():
        return []
    room = _LARGEST_INPUT / max(float(np.abs(feed[name]).max(initial=1)) for name in free)
    doubled = fills(_times(feed, free, 2.0))
    growing = before[doubled > 1.2 * before]
    gain = min(room, _FILL / growing.max()) if growing.any() else 1.0
    if gain < _WORTHWHILE or (fills(driven := _times(feed, free, gain)) > np.maximum(before, 1)).any():
        return []
    return [Case(driven, reference_session(model)(driven))]


def _times(feed: Feed, names: Container[str], gain: float) -> Feed:
    return {name: np.asarray(array * gain, array.dtype) if name in names else array for name, array in feed.items()}
