"""Warn of tensors that a plain conversion to float16 would turn into infinities."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from requant.backends.float16.analysis.extents import Extents
from requant.backends.float16.analysis.ops import is_float32, model_grid
from requant.graph.constants import is_constant
from requant.graph.lifted import PAIR
from requant.graph.nodes import name_of, nodes_of, op_of, operand
from requant.kernels.layer import LAYER_OPS
from requant.ops.patterns import power_of
from requant.options import FLOAT16_MAX
from requant.record import Finding

_HELP = "`requant optimize --format float16` rescales by powers of two, and keeps the function"


class _Risk(NamedTuple):
    node: ir.Node
    top: float
    note: str


def overflow_findings(model: ir.Model, limit: float = FLOAT16_MAX) -> Iterator[Finding]:
    """For a lifted model, one finding for each node at which its own numbers pass `limit`, stated grids first.
    Worst-case sums are left out, as nearly every layer has a large one."""
    extents = Extents(model)
    nodes = [n for n in nodes_of(model) if n.outputs and is_float32(n.outputs[0]) and not is_constant(n.outputs[0])]
    risks = sorted(_grids(nodes, extents), key=lambda risk: -risk.top)
    risks += [*_constants(nodes, extents), *_growth(nodes, extents, limit)]
    named: set[ir.Node] = set()
    for node, top, note in risks:
        if top > limit and node not in named:
            named.add(node)
            message = f"{node.op_type} `{node.name}` can reach {top:.5g}, and {_ends(limit)}"
            yield Finding("float16-overflow", "warning", message, name_of(node), (note,), _HELP)


def _grids(nodes: list[ir.Node], extents: Extents) -> Iterator[_Risk]:
    for node in nodes:
        if (grid := model_grid(node.outputs[0])) is not None:
            maker = operand(node).producer() if op_of(node) == PAIR else None
            yield _Risk(maker or node, extents[node.outputs[0]].top, f"it is quantized as {grid}")


def _constants(nodes: list[ir.Node], extents: Extents) -> Iterator[_Risk]:
    known: set[ir.Value] = set()
    for node in nodes:
        for value in () if op_of(node) in ("Clip", "Min", "Max") else node.inputs:
            if value is not None and is_float32(value) and is_constant(value) and value not in known:
                known.add(value)
                # An infinity is a float16 like any other, until it is multiplied by zero.
                span = (extents.bounds.proved if op_of(node) == "Mul" else extents.bounds.likely)(value)
                yield _Risk(node, span.magnitude, f"it reads the constant `{value.name}`")


def _growth(nodes: list[ir.Node], extents: Extents, limit: float) -> Iterator[_Risk]:
    for node in nodes:
        power = power_of(node) or 0
        if power <= 1 and op_of(node) not in LAYER_OPS:
            continue
        source, result = extents[operand(node)], extents[node.outputs[0]]
        # Where a grid follows, it tells the size better than this estimate does.
        if source.step and source.top <= limit and not result.saturates:
            how = f"raises to the power {power:g}" if power else "sums products of"
            yield _Risk(node, result.likely, f"it {how} values of up to {source.top:.5g}")


def _ends(limit: float) -> str:
    return f"float16 ends at {limit:g}" if limit == FLOAT16_MAX else f"the limit is {limit:g}"
