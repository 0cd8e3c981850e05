"""Do ahead of time what the model does to its quantized constants."""

import math

import numpy as np
import onnx_ir as ir

from requant.graph.constants import (
    LAZY_FROM,
    Stored,
    as_tensor,
    computed,
    is_constant,
    read,
    stored_of,
    tensor_of,
    values_of,
)
from requant.graph.evaluate import Evaluator
from requant.graph.lifted import PAIR, node_grid
from requant.graph.nodes import name_of, nodes_of, op_of, operand, static_shape
from requant.graph.opset import opset_of
from requant.ops import Kind, Trait, has_trait, rule_of
from requant.ops.carry import carry
from requant.passes.job import Job
from requant.record import RewriteName


def fold_constants(job: Job) -> None:
    for node in nodes_of(job.model):
        if not node.inputs or not all(value is None or is_constant(value) for value in node.inputs):
            continue
        if op_of(node) == PAIR:
            _round_ahead(job, node)
        elif op_of(node) in ("Mul", "Div"):
            _scale_ahead(job, node)
        elif op_of(node) == "Neg":
            _negate_ahead(job, node)
        elif (
            rule_of(node).kind in (Kind.MOVE, Kind.JOIN)
            and not has_trait(node, Trait.FILLS)
            and op_of(node) != "Dropout"
        ):
            _move_ahead(job, node)


def _round_ahead(job: Job, pair: ir.Node) -> None:
    stored, tensor, grid = stored_of(operand(pair)), tensor_of(operand(pair)), node_grid(pair)
    if stored is None:
        assert tensor is not None
        rounded = Stored.rounding(tensor, grid)
    else:
        rounded = stored.rounded_to(grid)
    edit = job.editor.exact(RewriteName.ROUND_CONSTANT, pair)
    edit.rebuild(pair, edit.stored(rounded, pair, name_of(pair.outputs[0])))


def _scale_ahead(job: Job, node: ir.Node) -> None:
    """Weights times a constant, as an export writes a BatchNorm that training folded."""
    index = 0 if stored_of(node.inputs[0]) or op_of(node) == "Div" else 1
    stored, other = stored_of(node.inputs[index]), tensor_of(node.inputs[1 - index])
    if stored is None or other is None or stored.grid.block_size or static_shape(node.outputs[0]) != stored.shape:
        return
    factor = np.asarray(values_of(node.inputs[1 - index]), np.float64)
    varying = [len(stored.shape) - factor.ndim + at for at, size in enumerate(factor.shape) if size > 1]
    if len(varying) > 1 or (varying and stored.grid.axis not in (None, varying[0])) or stored.grid.storage.bits > 16:
        return
    with np.errstate(divide="ignore"):
        factor = (1 / factor if op_of(node) == "Div" else factor).ravel()
    scaled = stored.times(factor, varying[0] if varying else None) if np.isfinite(factor).all() else None
    if scaled is not None and scaled.grid.stable and (edit := job.editor.bounded("fold-into-weights", node)):
        edit.rebuild(node, edit.stored(scaled, node, name_of(node.outputs[0])))


def _negate_ahead(job: Job, node: ir.Node) -> None:
    stored = stored_of(node.inputs[0])
    if stored is not None and stored.grid.stable:
        edit = job.editor.exact("fold-into-weights", node)
        edit.rebuild(node, edit.stored(stored.times(np.array(-1.0), None), node, name_of(node.outputs[0])))


def _move_ahead(job: Job, node: ir.Node) -> None:
    rule = rule_of(node)
    data = {index: stored for index, value in rule.data_inputs(node) if (stored := stored_of(value))}
    if len(data) < len(rule.data_inputs(node)):
        return
    tensors = [data[index].tensor if index in data else tensor_of(value) for index, value in enumerate(node.inputs)]
    largest = max(LAZY_FROM, sum(stored.tensor.size for stored in data.values()))
    run, results = Evaluator(node, opset_of(job.model)), []
    for position, output in enumerate(node.outputs):
        shape = static_shape(output)
        if shape is None or math.prod(shape) > largest:
            return
        sources = [(stored.grid, rule.links(node, index, position)) for index, stored in data.items()]
        grid = carry(sources, list(shape), gaps=False)
        if grid is None:
            _move_values_ahead(job, node, shape)
            return

        def codes(position: int = position) -> np.ndarray:
            return run([None if tensor is None else read(tensor) for tensor in tensors])[position]

        results.append(Stored(computed(codes, grid.storage.dtype, shape), grid))
    edit = job.editor.exact("fold-into-weights", node)
    values = [edit.stored(stored, node, name_of(old)) for stored, old in zip(results, node.outputs, strict=True)]
    for old, new in zip(tuple(node.outputs), values, strict=True):
        edit.supersede(old, new)
        edit.prune(new)


def _move_values_ahead(job: Job, node: ir.Node, shape: tuple[int, ...]) -> None:
    """A weight that no grid can follow, as where blocks are reshaped, can still be rounded anew."""
    result, tensors = node.outputs[0], [as_tensor(value) for value in node.inputs]
    if len(node.outputs) > 1 or result.dtype is None or not {"weights", "regrid"} <= job.editor.options.allow:
        return
    run, edit = Evaluator(node, opset_of(job.model)), job.editor.exact("dequantize-ahead", node)
    values = computed(
        lambda: run([None if each is None else read(each) for each in tensors])[0], result.dtype.numpy(), shape
    )
    edit.supersede(result, edit.constant(values, name_of(result)))
