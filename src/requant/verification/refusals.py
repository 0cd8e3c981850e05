"""Find the regions of a result that its runtime refuses to run."""

import math
from collections.abc import Sequence
from functools import partial

import onnx_ir as ir

from requant.execution.segments import Segment, region
from requant.execution.session import Feed, Session
from requant.graph.edit import Edit
from requant.graph.interface import fed_inputs
from requant.graph.nodes import name_of, op_of, static_shape
from requant.record import RegionCheck
from requant.support.errors import RunError
from requant.verification.limits import culprit
from requant.verification.regions import anchors_of
from requant.verification.replay import Anchor, Column, Part, replay
from requant.verification.runtime import Runtime


def refusing_regions(
    reference: ir.Model, result: ir.Model, feeds: Sequence[Feed], runtime: Runtime
) -> list[RegionCheck]:
    """A failed check for each region that the runtime cannot run on the reference's tensors."""
    anchors, checks = anchors_of(result, reference), list[RegionCheck]()
    errors: dict[object, RunError | None] = {}

    def run(end: ir.Value, segment: Segment, inputs: list[Column]) -> list[Column]:
        for turn in range(len(feeds)):
            # A crash costs a new process, and a deep network repeats few kinds of region.
            if (kind := _kind(segment, fed := [column[turn : turn + 1] for column in inputs])) not in errors:
                errors[kind] = _error_of(segment, result, runtime, fed)
            if error := errors[kind]:
                node, tensor = culprit(end, anchors), anchors[end].reference if end in anchors else name_of(end)
                checks.append(RegionCheck(tensor, name_of(node), node.op_type, False, -math.inf, detail=error.message))
                break
        return []

    ends = dict.fromkeys(value for value in (*anchors, *result.graph.outputs) if value.producer() is not None)
    segments = {end: region(end, anchors) for end in ends}
    parts = [Part(each.inputs, [], partial(run, end, each)) for end, each in segments.items()]
    cuts = {**{value: Anchor(name_of(value)) for value in fed_inputs(result)}, **anchors}
    list(replay(reference, feeds, parts, cuts, {}))
    return checks


def _kind(segment: Segment, inputs: Sequence[Column]) -> object:
    """All of a region and its inputs but their values."""
    nodes = [
        (op_of(node), *map(str, node.attributes.values()), *(v and (v.dtype, static_shape(v)) for v in node.inputs))
        for node in segment.nodes
    ]
    return *nodes, *(array.shape for (array,) in inputs)


def _error_of(segment: Segment, result: ir.Model, runtime: Runtime, inputs: Sequence[Column]) -> RunError | None:
    def load(model: ir.Model) -> Session:
        """An empty tensor that the runtime made has no address, which is what some kernels crash on. One that is fed
        has an address, so it is copied first."""
        edit = Edit(model)
        for value, (array,) in zip(model.graph.inputs, inputs, strict=True):
            if not array.size:
                edit.interpose(value, edit.at().Concat(value, value, axis=array.shape.index(0), like=value))
        return runtime.load(model)

    try:
        segment.run(result, load, 1, inputs)
    except RunError as error:
        return error
    return None
