"""Find the node at which a run fails."""

import bisect

import onnx_ir as ir

from requant.execution.segments import can_cross
from requant.execution.session import Feed
from requant.execution.stepper import reference_session
from requant.graph.edit import Edit
from requant.graph.nodes import name_of, needs
from requant.support.errors import RunError


def failing_node(model: ir.Model, feed: Feed) -> str | None:
    """The name of the first node of the main graph that does not run on the feed. None if all do."""

    def fails(count: int) -> bool:
        nodes = list((probe := model.clone()).graph)[:count]
        read = {value for node in nodes for value in needs(node) if all(map(can_cross, node.outputs))}
        ends = [value for node in nodes for value in node.outputs if value.name and value not in read]
        if not (ends := list(filter(can_cross, ends))):
            return False
        (edit := Edit(probe)).expose(ends)
        edit.prune_all()
        try:
            reference_session(probe)(feed)
        except RunError:
            return True
        return False

    if not fails(len(model.graph)):
        return None
    return name_of(model.graph[bisect.bisect_left(range(1, len(model.graph)), True, key=fails)])
