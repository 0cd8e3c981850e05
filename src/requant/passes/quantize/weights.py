"""Store float weights as integers: exactly where they lie on a grid already, else by rounding them."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from requant.graph.constants import Stored, is_constant, read, shape_of, tensor_of
from requant.graph.edit import Edit
from requant.graph.lifted import PAIR
from requant.graph.nodes import attribute, is_float, name_of, nodes_of, operand, rank, readers
from requant.grid import Array, Grid
from requant.kernels.layer import Layer, layers_of
from requant.ops import Trait, ops_with, rule_of
from requant.ops.qoperators import is_layer
from requant.passes.job import Job
from requant.passes.quantize.weight_grids import channel_peaks, fitted_grid, hidden_grid, symmetric_grid, weight_storage
from requant.record import RewriteName

_SMALLEST_TABLE, _NARROWEST_TABLE = 1 << 16, 16
_SEARCH_DEPTH = 6
_Shared = dict[tuple[int, Grid], tuple[ir.TensorProtocol, Stored]]
"""Codes by float tensor and grid, so that layers which shared a weight still do."""


def recover_weight_grids(job: Job) -> None:
    """An exporter that folds constants leaves fake-quantized weights as floats."""
    shared: _Shared = {}
    for layer, tensor in _float_layers(job):
        weights = read(tensor)
        grid = hidden_grid(weights, layer.weight_axis if job.target.per_channel_weights else None)
        if grid is not None and (edit := job.editor.exact_if(grid.holds(weights), "recover-weights", layer.node)):
            edit.set_constant(layer.node, 1, _rounded(tensor, grid, shared))
    for node, tensors in _float_recurrences(job):
        for index, tensor in tensors.items():
            rows = _gate_rows(tensor)
            grid = hidden_grid(rows, 0 if job.target.per_channel_weights else None)
            if grid is not None and (edit := job.editor.exact_if(grid.holds(rows), "recover-weights", node)):
                _set_gate_rows(edit, node, index, rows, grid)


def round_weights(job: Job) -> None:
    shared: _Shared = {}
    for layer, tensor in _float_layers(job):
        if "weights" not in job.editor.options.allow:
            job.editor.lossy(RewriteName.ROUND_WEIGHTS, layer.node, allow="weights")
            continue
        weights = read(tensor)
        grid = fitted_grid(weights, _scale_axis(job, layer), job.target) if np.isfinite(weights).all() else None
        if (
            grid
            and grid.stable
            and (edit := job.editor.lossy(RewriteName.ROUND_WEIGHTS, layer.node, grid, allow="weights"))
        ):
            edit.set_constant(layer.node, 1, _rounded(tensor, grid, shared))
    for node, tensors in _float_recurrences(job):
        _round_recurrence(job, node, {index: _gate_rows(tensor) for index, tensor in tensors.items()})
    if "weights" in job.editor.options.allow and not job.target.integer_only:  # those round every constant anyway
        _round_embeddings(job, shared)


def _round_embeddings(job: Job, shared: _Shared) -> None:
    """A table of tokens is most of a small text model. Each row gets a scale, as rows differ much in size."""
    for node in nodes_of(job.model, "Gather"):
        tensor = tensor_of(node.inputs[0]) if is_float(node.inputs[0]) and not is_constant(node.inputs[1]) else None
        if tensor is None or len(tensor.shape) != 2 or attribute(node, "axis", 0) or tensor.size < _SMALLEST_TABLE:
            continue
        if shape_of(tensor)[1] < _NARROWEST_TABLE or not _reaches_layer(node.outputs[0]):
            continue
        weights = read(tensor)
        grid = fitted_grid(weights, 0, job.target) if np.isfinite(weights).all() else None
        if grid and grid.stable and (edit := job.editor.lossy(RewriteName.ROUND_WEIGHTS, node, grid, allow="weights")):
            edit.set_constant(node, 0, _rounded(tensor, grid, shared))


def _reaches_layer(value: ir.Value, depth: int = _SEARCH_DEPTH) -> bool:
    """Whether it is an activation. A table of anchors or of angles is none, and needs its precision."""
    return any(
        is_layer(node.op_type)
        or "Normalization" in node.op_type
        or node.op_type == "ReduceMean"
        or (depth > 0 and _passes_rows_on(node) and _reaches_layer(node.outputs[0], depth - 1))
        for node in readers(value)
    )


def _passes_rows_on(node: ir.Node) -> bool:
    scales = node.op_type == "Mul" and any(map(is_constant, node.inputs))
    return scales or node.op_type in ("Add", "Pow", "Cast", PAIR) or rule_of(node).commutes


def _scale_axis(job: Job, layer: Layer) -> int | None:
    """A stack of matrices has columns too, though kernels take only one scale for it."""
    count = rank(layer.weight) or 0
    return count - 1 if layer.op == "MatMul" and count > 2 and job.support.takes_any_grid else layer.weight_axis


def _float_layers(job: Job) -> Iterator[tuple[Layer, ir.TensorProtocol]]:
    for layer in layers_of(job.model):
        if (tensor := tensor_of(layer.weight)) is not None and tensor.size:
            yield layer, tensor


def _rounded(tensor: ir.TensorProtocol, grid: Grid, shared: _Shared) -> Stored:
    if (id(tensor), grid) not in shared:
        shared[id(tensor), grid] = tensor, Stored.rounding(tensor, grid)
    return shared[id(tensor), grid][1]


def _float_recurrences(job: Job) -> Iterator[tuple[ir.Node, dict[int, ir.TensorProtocol]]]:
    """Each recurrent node with those of W and R, by input index, that are float constants."""
    for node in nodes_of(job.model, *ops_with(Trait.RECURRENT)):
        tensors = {at: t for at in (1, 2) if is_float(node.inputs[at]) and (t := tensor_of(node.inputs[at])) and t.size}
        if tensors:
            yield node, tensors


def _gate_rows(tensor: ir.TensorProtocol) -> Array:
    return read(tensor).reshape(-1, shape_of(tensor)[-1])


def _round_recurrence(job: Job, node: ir.Node, matrices: dict[int, Array]) -> None:
    if not all(np.isfinite(rows).all() for rows in matrices.values()):
        return
    axis = 0 if job.target.per_channel_weights else None
    peaks = {index: channel_peaks(rows, axis) for index, rows in matrices.items()}
    if job.target.joint_recurrent_scales:
        peaks = dict.fromkeys(peaks, np.max(list(peaks.values()), axis=0))
    storage = weight_storage(job.target)
    grids = {index: symmetric_grid(peaks[index], storage, axis, rows.dtype) for index, rows in matrices.items()}
    if not all(grid.stable for grid in grids.values()):
        return
    if edit := job.editor.lossy(RewriteName.ROUND_WEIGHTS, node, allow="weights"):
        for index, rows in matrices.items():
            _set_gate_rows(edit, node, index, rows, grids[index])


def _set_gate_rows(edit: Edit, node: ir.Node, index: int, rows: Array, grid: Grid) -> None:
    """Scales differ by direction and by row, and a grid has one axis: two directions are stored as one matrix."""
    old, codes = operand(node, index), grid.quantize(rows)
    assert old.shape is not None
    shape, hint = old.shape.numpy(), name_of(old)
    if grid.per_tensor or shape[0] == 1:
        new = edit.stored(Stored(ir.Tensor(codes.reshape(shape)), grid.but(axis=1)), node, hint)
    else:
        matrix = edit.stored(Stored(ir.Tensor(codes), grid), node, hint)
        new = edit.at(node).Reshape(matrix, list(shape), like=old)
    edit.set_input(node, index, new)
