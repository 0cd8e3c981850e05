"""Tell where factors begin, and what stays in float32 and why."""

from collections.abc import Iterator

import onnx_ir as ir

from requant.backends.float16.analysis.ops import is_float32
from requant.backends.float16.planner import Plan
from requant.backends.float16.windows import Windows
from requant.graph.lifted import DEQUANTIZE, QUANTIZE
from requant.graph.nodes import connected, name_of, op_of
from requant.kernels.layer import LAYER_OPS
from requant.passes.job import Job
from requant.record import Finding

_NAMED_NODES = 6


def report_plan(job: Job, plan: Plan, windows: Windows) -> None:
    for node, step in plan.items():
        if step.output and op_of(node) != "Identity":
            job.editor.exact("rescale", node, f"by 2^{-step.output}")
    for first, *others in _islands(plan):
        extent = f" with {len(others)} more {'node' if len(others) == 1 else 'nodes'}" if others else ""
        notes = [plan[first].reason]
        if others:
            more = ", ..." if len(others) > _NAMED_NODES else ""
            notes.append("the others are " + ", ".join(f"`{node.name}`" for node in others[:_NAMED_NODES]) + more)
        message = f"{first.op_type} `{first.name}` stays in float32{extent}"
        job.editor.find(Finding("float32-island", "note", message, name_of(first), tuple(notes)))
    layers = [node for node, step in plan.items() if op_of(node) in LAYER_OPS and not step.half]
    if loose := [node for node in layers if any(_is_unbounded(v, windows) for v in (*node.inputs, *node.outputs))]:
        first, count = loose[0], len(loose)
        message = f"nothing bounds {first.op_type} `{first.name}`, so it stays in float32"
        notes = [f"the same goes for {count - 1} more layers"] if count > 1 else []
        remedy = "`--samples FILE` measures the range of every tensor outside the bodies of If, Loop and Scan"
        help = remedy if job.samples is None else ""
        job.editor.find(Finding("float16-unbounded", "warning", message, name_of(first), tuple(notes), help))


def _is_unbounded(value: ir.Value | None, windows: Windows) -> bool:
    return value is not None and is_float32(value) and windows.extents[value].unbounded


def _islands(plan: Plan) -> Iterator[list[ir.Node]]:
    """Connected float32 nodes, in running order. Integer inputs and outputs are no islands."""
    order = {node: at for at, (node, step) in enumerate(plan.items()) if step.reason}
    nodes = [node for node in order if op_of(node) not in (QUANTIZE, DEQUANTIZE)]
    for island in connected(nodes, lambda node: (*node.predecessors(), *node.successors())):
        yield sorted(island, key=order.__getitem__)
