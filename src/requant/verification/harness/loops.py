"""Bound the Loops that end only when their data says so, which generated data may never do."""

import numpy as np
import onnx_ir as ir

from requant.graph.constants import declared_constant, read
from requant.graph.edit import Edit
from requant.graph.nodes import bodies, op_of, optional_operand

_ENDLESS = 10_000
"""Exporters write a `while` as a Loop with a huge trip count."""


def open_loops(model: ir.Model) -> list[ir.Node]:
    nodes = [*model.graph.all_nodes(), *(node for each in model.functions.values() for node in each.all_nodes())]
    return [node for node in nodes if op_of(node) == "Loop" and _is_open(node)]


def bound_loops(edit: Edit, trips: int) -> None:
    for loop in open_loops(edit.model):
        if (count := _trip_count(loop)) is None or count > trips:
            edit.set_input(loop, 0, edit.constant(np.array(trips, np.int64), "trips"))


def limit_loops(edit: Edit, trips: int) -> None:
    """Make a run fail where a Loop would go on for more than so many trips."""
    for loop in open_loops(edit.model):
        (body,) = bodies(loop)
        table = ir.node("Constant", [], {"value": ir.tensor(np.ones(trips, bool))})
        within = ir.node("Gather", [table.outputs[0], body.inputs[0]])
        again = ir.node("And", [body.outputs[0], within.outputs[0]])
        for node in (table, within, again):
            node.outputs[0].name, node.outputs[0].dtype = edit.names.value("within_limit"), ir.DataType.BOOL
        body.extend([table, within, again])
        body.outputs[0] = again.outputs[0]


def _is_open(loop: ir.Node) -> bool:
    if optional_operand(loop, 0) is None:
        return True
    (body,) = bodies(loop)
    condition = _source(body.outputs[0])
    steady = condition is body.inputs[1] or declared_constant(condition) is not None
    return not steady and (_trip_count(loop) or 0) > _ENDLESS


def _trip_count(loop: ir.Node) -> int | None:
    """None if there is none, or it is computed."""
    count = optional_operand(loop, 0)
    tensor = None if count is None else declared_constant(_source(count))
    return None if tensor is None or tensor.size != 1 else int(read(tensor).item())


def _source(value: ir.Value) -> ir.Value:
    while (node := value.producer()) and op_of(node) in ("Identity", "Cast", "Squeeze", "Unsqueeze") and node.inputs[0]:
        value = node.inputs[0]
    return value
