"""Activations in arithmetic on codes. A table stays on the CPU beside an NPU, and at 16 bits it takes 128 KiB."""

import numpy as np
import onnx_ir as ir

from requant.graph.nodes import attribute, op_of, operand
from requant.grid import INT16, Grid
from requant.ops import Affine
from requant.program.layout import View
from requant.program.lower.scaling import scaled_codes
from requant.program.lower.translation import Translation, fixed_grid
from requant.program.ops import Kind

_CURVES = {"Sigmoid": Kind.SIGMOID, "Tanh": Kind.TANH, "Swish": Kind.SIGMOID}
_UNIT = Grid.of(INT16, 2.0**-15)


def without_table(t: Translation, node: ir.Node) -> bool:
    op, view, wanted = op_of(node), t.view(operand(node)), t.wanted
    source = view.tensor.grid
    if source is None or wanted is None or not (t.capabilities.for_npu or source.storage == INT16):
        return False
    if op == "HardSigmoid":
        made = _ramp(t, node, attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5), wanted)
    elif op == "HardSwish" and source.storage == INT16:
        made = _gated(t, view, _ramp(t, node, 1 / 6, 0.5, _UNIT), wanted)
    elif op in _CURVES and attribute(node, "alpha", 1.0) == 1:
        made = _curve(t, op, view, wanted)
    else:
        return False
    if made is not None:
        t.views[node.outputs[0]] = made
    return made is not None


def _ramp(t: Translation, node: ir.Node, slope: float, offset: float, grid: Grid) -> View | None:
    wanted, t.wanted = t.wanted, grid
    line = scaled_codes(t, node, Affine(0, np.array(slope), np.array(offset)))
    t.wanted = wanted
    return line and line.holding(t.clamp(line.tensor, 0.0, 1.0))


def _curve(t: Translation, op: str, view: View, wanted: Grid) -> View | None:
    """In the 16-bit kernel, if a few of its steps are less than one of the result."""
    source, kind = view.tensor.grid, _CURVES[op]
    assert source is not None
    gain = max(map(abs, source.bounds)) if op == "Swish" else 1
    if wanted.step < 2 * gain * _UNIT.step or source.step > 1 or fixed_grid(t.job.target, kind, INT16) != _UNIT:
        return None
    if (x := t.finer(view.tensor)) is None:
        return None
    gate = view.holding(t.unary(kind, x, _UNIT))
    return _gated(t, view.holding(x), gate, wanted) if op == "Swish" else gate


def _gated(t: Translation, view: View, gate: View | None, wanted: Grid) -> View | None:
    if gate is None:
        return None
    (x, y), layout = t.aligned([view, gate])
    product = t.binary(Kind.MUL, x, y, wanted if wanted.storage == INT16 else x.grid)
    return layout.holding(product) if isinstance(layout, View) else View.of(product, layout)
