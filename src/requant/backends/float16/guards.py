"""Bring the argument of a function that no factor can cross into range, without changing its result."""

from dataclasses import replace

import onnx_ir as ir

from requant.backends.float16.analysis.ops import is_float32
from requant.backends.float16.windows import Windows
from requant.graph.constants import is_constant
from requant.graph.lifted import PAIR, QUANTIZE, node_grid
from requant.graph.nodes import attribute, nodes_of, op_of, operand
from requant.passes.job import Job

_FLAT = 32.0
"""Beyond this, Tanh, Sigmoid and Erf have reached their ends, and a logit under the largest has no weight."""


def guard_arguments(job: Job, windows: Windows) -> None:
    for node in nodes_of(job.model, "Softmax", "Tanh", "Sigmoid", "Erf", PAIR, QUANTIZE):
        source = operand(node)
        if not is_float32(source) or is_constant(source) or windows[source].empty or windows.extents[source].unbounded:
            continue
        if op_of(node) in (PAIR, QUANTIZE):
            # Some kernels divide by the scale in float16, and send an infinite quotient to the wrong end.
            grid = node_grid(node)
            saturates_far = windows.extents[source].likely > windows.limit * grid.step
            if grid.storage.bits <= 8 and saturates_far and not source.is_graph_input():
                _clamp(job, windows, node, source, *grid.bounds)
        elif windows[source].low > 0 and op_of(node) == "Softmax":
            _clamp(job, windows, node, _below_largest(job, windows, node), -_FLAT, 0.0)
        elif windows[source].low > 0:
            _clamp(job, windows, node, source, -_FLAT, _FLAT)


def _below_largest(job: Job, windows: Windows, softmax: ir.Node) -> ir.Value:
    """Softmax is not scale-invariant, but it does ignore an offset."""
    edit, logits = job.editor.exact("subtract-largest-logit", softmax), operand(softmax)
    largest = edit.at(softmax).reduce("ReduceMax", logits, [attribute(softmax, "axis", -1)])
    below = edit.at(softmax).Sub(logits, largest, like=logits)
    extent = windows.extents[logits]
    windows.extents[largest], windows.extents[below] = extent, replace(extent, top=2 * extent.top, saturates=True)
    return below


def _clamp(job: Job, windows: Windows, node: ir.Node, source: ir.Value, low: float, high: float) -> None:
    edit = job.editor.lossy("clamp-argument", node, f"to {low:g}..{high:g}", allow="")
    assert edit is not None
    clamped = edit.at(node).Clip(source, low, high, like=source)
    edit.set_input(node, 0, clamped)
    top, extent = max(-low, high), windows.extents[source]
    resolution = min(extent.resolution, top * 2.0**-16)
    windows.extents[clamped] = replace(extent, top=top, likely=top, source="weights", resolution=resolution)
