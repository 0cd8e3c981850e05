"""With no samples, a tensor may take a grid that covers those of the tensors that it is made from."""

import onnx_ir as ir

from requant.analysis.facts import fit_like, usable_grid
from requant.graph.lifted import Origin
from requant.graph.nodes import name_of, nodes_of, operand
from requant.grid import Grid, Interval
from requant.passes.job import Job
from requant.passes.quantize.proved import wanted_among

_AVERAGES = ("AveragePool", "GlobalAveragePool")


def borrow_grids(job: Job) -> None:
    """An average lies within its input's range. 16 bits have room for the ranges of all inputs of a Concat."""
    if job.calibrates or "merge-grids" not in job.editor.options.allow:
        return
    nodes = {node.outputs[0]: node for node in nodes_of(job.model, *_AVERAGES, "Concat")}
    for value in wanted_among(job, list(nodes)):
        node = nodes[value]
        grid = _covering(job, node) if node.op_type == "Concat" else usable_grid(operand(node))
        if grid is None or not grid.per_tensor or not job.target.takes_activation(grid):
            continue
        if edit := job.editor.lossy("borrow-grid", node, grid, allow="merge-grids"):
            edit.pair_for_all(value, grid, Origin("forward", name_of(node), name_of(operand(node))))


def _covering(job: Job, node: ir.Node) -> Grid | None:
    grids = [usable_grid(operand(node, index)) for index in range(len(node.inputs))]
    wide = [grid for grid in grids if grid is not None and grid.per_tensor and grid.storage.bits == 16]
    if len(wide) < len(grids):
        return None
    span = Interval(min(grid.bounds[0] for grid in wide), max(grid.bounds[1] for grid in wide))
    widest = next((grid for grid in wide if tuple(grid.bounds) == tuple(span)), None)
    return widest or fit_like(wide[0], span, symmetric=job.target.symmetric(wide[0].storage))
