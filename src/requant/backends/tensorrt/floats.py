"""Compute in float what lies on a grid that TensorRT refuses. No bit changes.

Such a grid is left where `--exact` forbids a new one, or where a new one cost too much accuracy.
"""

from requant.backends.tensorrt.blocks import takes_blocks
from requant.graph.constants import stored_of
from requant.graph.lifted import DEQUANTIZE, PAIR, node_grid
from requant.graph.nodes import name_of, nodes_of
from requant.grid import INT8
from requant.passes.job import Job
from requant.passes.legalize.float_pairs import spell_out_pair


def spell_out_misfit_pairs(job: Job) -> None:
    for pair in nodes_of(job.model, PAIR):
        if not job.target.takes_activation(node_grid(pair)):
            spell_out_pair(job, pair)


def dequantize_misfit_constants(job: Job) -> None:
    for node in nodes_of(job.model, DEQUANTIZE):
        if (stored := stored_of(result := node.outputs[0])) is None:
            continue
        grid = stored.grid
        if not (
            takes_blocks(grid, stored.shape) if grid.block_size else grid.storage == INT8 and not grid.zero_point.any()
        ):
            edit = job.editor.exact("dequantize-ahead", node, f"`{name_of(result)}`")
            edit.supersede(result, edit.constant(stored.as_floats(), name_of(result)))
