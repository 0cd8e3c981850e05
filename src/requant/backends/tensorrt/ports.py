"""Inputs and outputs of int8, which only QuantizeLinear and DequantizeLinear may read or write."""

import onnx_ir as ir

from requant.graph.constants import tensor_of
from requant.graph.lifted import DEQUANTIZE, QUANTIZE, node_grid
from requant.graph.nodes import nodes_of, op_of, operand
from requant.grid import INT8, Grid
from requant.passes.job import Job


def convert_signed_ports(job: Job) -> None:
    """No Cast takes int8, so a port's zero point is added or subtracted beside a conversion with the scale 1."""
    for node in nodes_of(job.model, QUANTIZE, DEQUANTIZE):
        grid, source, result = node_grid(node), operand(node), node.outputs[0]
        if grid.storage != INT8 or not (grid.per_tensor and grid.zero_point) or tensor_of(source) is not None:
            continue
        edit, unit = job.editor.exact("legalize", node), Grid.of(INT8, 1.0, codes=(grid.qmin, grid.qmax))
        at, scale, real = edit.at(node, like=result), grid.scale.astype("float32"), ir.DataType.FLOAT
        if op_of(node) == DEQUANTIZE:
            steps = at.Sub(edit.lifted(DEQUANTIZE, source, unit, node), int(grid.zero_point), dtype=real)
            value = at.Mul(steps, scale, dtype=real)
            edit.rebuild(node, at.cast(value, result.dtype))
        else:
            value = at.cast(source, real)
            steps = at.Add(at.Round(at.Div(value, scale, dtype=real), dtype=real), int(grid.zero_point), dtype=real)
            edit.rebuild(node, edit.lifted(QUANTIZE, steps, unit, node))
