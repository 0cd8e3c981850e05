"""Keep apart the constants and the pairs that a consumer would take for one, though their scales differ."""

import numpy as np
import onnx_ir as ir

from requant.graph.constants import Stored, stored_of
from requant.graph.lifted import DEQUANTIZE, PAIR, node_grid
from requant.graph.nodes import name_of, nodes_of, operand, produced_by
from requant.grid import Grid
from requant.passes.job import Job
from requant.targets.target import middle_code


def unshare_codes(job: Job) -> None:
    """In an integer model a tensor has one grid, so codes that are read on two must be stored twice."""
    first: dict[ir.Value, Grid] = {}
    for node in nodes_of(job.model, DEQUANTIZE) if job.target.integer_only else ():
        stored = stored_of(node.outputs[0])
        if stored is not None and first.setdefault(operand(node), stored.grid) != stored.grid:
            edit = job.editor.respell()
            copy = edit.constant(stored.recoded(stored.grid).tensor, f"{name_of(node.outputs[0])}_codes")
            edit.set_input(node, 0, copy)


def unshare_outputs(job: Job) -> None:
    """Of a lowered graph. An NPU's importer may crash on a DequantizeLinear that serves both an output and a node."""
    for output in job.model.graph.outputs if job.target.integer_only else ():
        if (node := produced_by(output, "DequantizeLinear")) is not None and output.uses():
            edit = job.editor.respell()
            inner = edit.at(node).DequantizeLinear(*node.inputs, like=output, **node.attributes)
            for reader, index in output.uses():
                edit.set_input(reader, index, inner)


def keep_pairs_apart(job: Job) -> None:
    """A product with 1 costs what a conversion does, and no optimizer takes it for nothing."""
    for pair in nodes_of(job.model, PAIR) if job.target.merges_pairs else ():
        source, grid = operand(pair), node_grid(pair)
        earlier = produced_by(source, PAIR)
        if earlier is None or node_grid(earlier).storage != grid.storage or node_grid(earlier).full == grid.full:
            continue
        edit = job.editor.exact("separate-pairs", pair)
        unit = Grid.of(grid.storage, grid.scale.dtype.type(1 / 64), middle_code(grid.storage))
        one = edit.stored(Stored.rounding(ir.Tensor(np.ones((), grid.scale.dtype)), unit), pair, "one")
        edit.set_input(pair, 0, edit.at(pair).Mul(source, one, like=source))
