"""Round in float arithmetic where the target takes neither a pair's grid nor, without a loss, another one."""

import numpy as np
import onnx_ir as ir

from requant.graph.lifted import PAIR, node_grid
from requant.graph.nodes import dims, nodes_of, operand
from requant.passes.job import Job

_FLOAT = ir.DataType.FLOAT


def spell_out_unfitted_pairs(job: Job) -> None:
    for pair in nodes_of(job.model, PAIR) if job.unfitted else ():
        if pair.name in job.unfitted:
            spell_out_pair(job, pair)


def spell_out_pair(job: Job, pair: ir.Node) -> None:
    """With the same bits. Scales along an axis need a known rank, and blocks a known length."""
    grid, source, result = node_grid(pair), operand(pair), pair.outputs[0]
    sizes = [] if grid.per_tensor else dims(source)
    if sizes is None or (grid.block_size and sizes[grid.axis or 0] is None):
        return
    shape = tuple(size or 1 for size in sizes)
    scale, zero = (grid.spread(np.asarray(each, np.float32), shape) for each in (grid.scale, grid.zero_point))
    edit = job.editor.exact("legalize", pair, str(grid))
    at = edit.at(pair, like=result)
    steps = at.Round(at.Div(at.cast(source, _FLOAT), scale, dtype=_FLOAT), dtype=_FLOAT)
    codes = at.Clip(at.Add(steps, zero, dtype=_FLOAT), grid.qmin, grid.qmax, dtype=_FLOAT)
    edit.rebuild(pair, at.cast(at.Mul(at.Add(codes, -zero, dtype=_FLOAT), scale, dtype=_FLOAT), result.dtype))
