"""Attention masks: constants whose huge negative entries only ever say "far below the rest"."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from requant.graph.constants import is_constant, scalar_of, values_of
from requant.graph.lifted import PAIR, grid_of, node_grid
from requant.graph.nodes import SIZE_OPS, nodes_of, op_of, operand
from requant.ops import Kind, clamp_limits, rule_of

MASKING = -1e8
"""Added to a logit in float32, anything lower leaves nothing of it."""
_NEAR = -1e3
"""A clamp at this or above gives the same for any fill."""
_MOST_HOPS = 32


@dataclass
class Mask:
    """One use of a fill, and all that lies between it and the Softmaxes or clamps that end its effect."""

    reader: ir.Node
    index: int
    path: dict[ir.Value, None] = field(default_factory=dict)
    logits: dict[ir.Value, None] = field(default_factory=dict)
    """The tensors that it is added to, or takes the place of."""
    softmaxes: list[ir.Node] = field(default_factory=list)

    @property
    def fill(self) -> ir.Value:
        return operand(self.reader, self.index)


def masks_of(model: ir.Model, is_fill: Callable[[ir.Value], bool]) -> Iterator[Mask]:
    for node in nodes_of(model):
        if op_of(node) not in ("Add", "Sum", "Mul") and rule_of(node).kind not in (Kind.MOVE, Kind.JOIN):
            continue
        for index, value in enumerate(node.inputs):
            if value is not None and is_fill(value) and _follow(mask := Mask(node, index)):
                yield mask


def holds_fill(constant: ir.Value, highest: float) -> bool:
    """Whether some of its entries are at `highest` or under, and all the others are small."""
    if (grid := grid_of(constant)) is not None and grid.bounds[0] > highest:
        return False
    array = np.asarray(values_of(constant))
    return bool(array.min(initial=0) <= highest and ((array <= highest) | (np.abs(array) < -_NEAR)).all())


def _follow(mask: Mask) -> bool:
    """Whether every reader, however far down, would do the same with a less extreme fill."""
    uses = [(mask.reader, mask.index)]
    for node, index in uses:
        op, rule = op_of(node), rule_of(node)
        others = [value for at, value in rule.data_inputs(node) if at != index]
        if op == "Softmax":
            mask.softmaxes.append(node)
        if op == "Softmax" or _ignores_size(node, index):
            continue
        if op in ("Add", "Sum", "Min", "Max") or rule.kind in (Kind.MOVE, Kind.JOIN):
            mask.logits.update(dict.fromkeys(others))
        elif not ((op == "Clip" and index == 0) or (op == "Mul" and is_indicator(others[0]))):
            return False
        for output in rule.data_outputs(node):
            if output.is_graph_output():
                return False
            if output not in mask.path:
                mask.path[output] = None
                uses += output.uses()
    return True


def _ignores_size(node: ir.Node, index: int) -> bool:
    op = op_of(node)
    if op == PAIR:
        return node_grid(node).bounds[0] >= _NEAR
    if op in ("Equal", "Less", "Greater"):
        return scalar_of(node.inputs[1 - index]) == 0
    limits = clamp_limits(node) if index == 0 else None
    to_bool = op == "Cast" and node.outputs[0].dtype == ir.DataType.BOOL
    return op in SIZE_OPS or to_bool or (limits is not None and limits.low >= _NEAR)


def is_indicator(value: ir.Value) -> bool:
    """Whether the value is made of zeros and ones: cast from integers, or the `1 - mask` of a float input."""
    pending = [(value, False)]
    for current, inverted in pending:
        node = current.producer()
        if len(pending) > _MOST_HOPS:
            return False
        if is_constant(current):
            if not np.isin(np.asarray(values_of(current)).round(3), (0, 1)).all():
                return False
        elif node is None:
            if not inverted:
                return False
        elif op_of(node) == "Cast" and (kind := operand(node).dtype) is not None and not kind.is_floating_point():
            continue
        elif op_of(node) == "Sub" and abs((scalar_of(node.inputs[0]) or 0) - 1) < 1e-3:
            pending.append((operand(node, 1), True))
        elif op_of(node) in ("Mul", PAIR) or rule_of(node).commutes:
            pending += [(source, inverted) for _, source in rule_of(node).data_inputs(node)]
        else:
            return False
    return True
