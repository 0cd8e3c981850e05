"""Recurrent layers on integers: an LSTM has a kernel, and the others are unrolled into matrix products."""

import numpy as np
import onnx_ir as ir

from requant.graph.constants import stored_of
from requant.graph.lifted import grid_of
from requant.graph.nodes import (
    CONTRIB,
    attribute,
    count_along,
    name_of,
    nodes_of,
    operand,
    optional_operand,
    produced_by,
    static_shape,
)
from requant.grid import INT8, Array
from requant.ops import Trait, before_moves, ops_with
from requant.passes.job import Job
from requant.record import RewriteName


def unroll_recurrences(job: Job) -> None:
    """Only where the products can then be put on integers."""
    options, everything = job.editor.options, not job.support.picks_by_speed
    for node in nodes_of(job.model, *ops_with(Trait.RECURRENT)) if job.calibrates else ():
        from requant.passes.decompose.expansion import expand  # few models need that package
        from requant.passes.decompose.recurrent import unrolled

        coded = "weights" in options.allow or all(grid_of(before_moves(operand(node, index))) for index in (1, 2))
        if not coded or (recipe := unrolled(node)) is None:
            continue
        steps = count_along(operand(node), [attribute(node, "layout", 0)])
        pays = (
            node.op_type != "LSTM"
            and count_along(operand(node, 2), slice(None)) >= job.support.costs.weights_to_unroll * steps**0.5
        )
        if (everything or pays) and (edit := job.editor.bounded("replace-op", node, node.op_type)):
            expand(edit, node, recipe)


def round_lstms_at_run_time(job: Job) -> None:
    """Run LSTMs on the integer kernel that rounds the input, and the state at each step."""
    for node in () if job.editor.options.standard_ops else nodes_of(job.model, "LSTM"):
        matrices = [found for index in (1, 2) if (found := _gate_columns(operand(node, index))) is not None]
        if len(matrices) < 2 or attribute(node, "layout") or operand(node).dtype != ir.DataType.FLOAT:
            continue
        if (edit := job.editor.lossy(RewriteName.ROUND_INPUTS, node, allow="calibrate")) is None:
            continue
        weights, grids = [], list[ir.Value]()
        for index, (codes, scales) in enumerate(matrices, 1):
            hint = name_of(operand(node, index))
            weights.append(edit.constant(codes, f"{hint}_columns"))
            grids += [
                edit.constant(scales, f"{hint}_scales"),
                edit.constant(np.zeros_like(scales, np.int8), f"{hint}_zero_points"),
            ]
        inputs = [operand(node), *weights, *(optional_operand(node, index) for index in range(3, 8)), *grids]
        attributes = {name: attr for name, attr in node.attributes.items() if name != "layout"}
        outputs = edit.at(node).outputs(
            f"{CONTRIB}.DynamicQuantizeLSTM", inputs, node.outputs, ir.DataType.FLOAT, attributes
        )
        edit.rebuild_all(node, outputs)


def _gate_columns(weight: ir.Value) -> tuple[Array, Array] | None:
    """Symmetric int8 codes with a column for each row of the gates, and each direction's scales."""
    reshape, shape = produced_by(weight, "Reshape"), static_shape(weight)
    stored = stored_of(weight if reshape is None else operand(reshape))
    if stored is None or shape is None or stored.grid.block_size or stored.shape[-1] != shape[-1]:
        return None
    grid, codes = stored.grid, stored.centered().reshape(shape)
    if grid.axis == len(stored.shape) - 1 or codes.min() < INT8.lowest or codes.max() > INT8.highest:
        return None
    scales = np.broadcast_to(grid.spread(grid.scale, stored.shape), (*stored.shape[:-1], 1)).reshape(shape[:2])
    return codes.astype(np.int8).transpose(0, 2, 1), scales.astype(np.float32)
