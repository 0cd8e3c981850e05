"""Bring the many spellings of a model to one: no functions, no Constant or Identity nodes, no constant arithmetic."""

import math

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, LiftSubgraphInitializersToMainGraphPass

from requant.graph.constants import LAZY_FROM, array_of, computed, declared_constant, read, tensor_of
from requant.graph.editor import Editor
from requant.graph.evaluate import Evaluator
from requant.graph.names import name_nodes, name_values
from requant.graph.nodes import FLOATS, attribute, bodies, dims, name_of, nodes_of, op_of, operand, static_shape
from requant.graph.opset import opset_of, upgrade
from requant.graph.shapes import infer_shapes
from requant.kernels.layer import LAYER_OPS
from requant.ops import Trait, has_trait
from requant.ops.qoperators import multiplies_codes
from requant.record import Finding

OLDEST_OPSET = 13
"""The first with per-axis grids. Rules and passes know no older spelling of any op."""

_WEIGHT_READERS = (*LAYER_OPS, "QuantizeLinear", "DequantizeLinear", "BatchNormalization")
_FOLDABLE_ON_SIZES = frozenset("CumSum Mod ReduceMax ReduceMin ReduceProd ReduceSum ScatterND".split())


def flatten(model: ir.Model) -> None:
    """The part of normalizing that replaces the graph, and so comes before editing. Shapes must be inferred."""
    outdated = 0 < opset_of(model) < OLDEST_OPSET
    reshaped = outdated or bool(model.functions)
    if model.functions:
        InlinePass()(model)
        name_nodes(model)
    if any(bodies(node) for node in model.graph):
        name_values(model)
        LiftSubgraphInitializersToMainGraphPass()(model)
    model.ir_version = max(model.ir_version, 4)
    model.opset_imports.setdefault("", OLDEST_OPSET)
    if outdated:
        upgrade(model, OLDEST_OPSET)
    if reshaped:
        infer_shapes(model)


def normalize(editor: Editor) -> None:
    model, edit = editor.model, editor.respell()
    freeze_weights(editor)
    edit.prune_all()
    for node in nodes_of(model):
        if node.outputs and node.outputs[0].is_graph_output():
            continue
        if _is_identity(node):
            edit.replace(node.outputs[0], operand(node))
        elif (tensors := _constant_outputs(node, opset_of(model))) is not None:
            for output, tensor in zip(node.outputs, tensors, strict=True):
                constant = edit.constant(tensor, "constant")
                edit.supersede(output, constant)


def _is_identity(node: ir.Node) -> bool:
    if op_of(node) == "Cast":  # of float16, it tells a runtime where to round
        dtype = operand(node).dtype
        return dtype == attribute(node, "to") and (dtype == ir.DataType.FLOAT or dtype not in FLOATS)
    return op_of(node) == "Identity" or (op_of(node) == "Concat" and len(node.inputs) == 1)


def freeze_weights(editor: Editor) -> None:
    """Some exporters list every initializer as an input. Runtimes then fold and pack none of them."""
    graph = editor.model.graph
    listed = [value for value in graph.inputs if value.is_initializer()]
    if len(listed) < len(graph.initializers):
        listed = [value for value in listed if any(map(_reads_weights, value.consumers()))]
    if listed:
        frozen = set(listed)
        kept = [value for value in graph.inputs if value not in frozen]
        graph.inputs.clear()
        graph.inputs.extend(kept)
        message = f"{len(listed)} initializers were also inputs, and can no longer be overridden"
        editor.find(Finding("frozen-inputs", "note", message, notes=(f"the first is `{name_of(listed[0])}`",)))


def _reads_weights(node: ir.Node) -> bool:
    return node.op_type in _WEIGHT_READERS or multiplies_codes(node.op_type, accuracy_level=4)


def _constant_outputs(node: ir.Node, opset: int) -> list[ir.TensorProtocol] | None:
    op = op_of(node)
    if op == "Constant":
        tensor = declared_constant(node.outputs[0])
        return None if tensor is None else [ir.Tensor(read(tensor)) if tensor.size < LAZY_FROM else tensor]
    if op == "Size" and (whole := static_shape(operand(node))) is not None:
        return [ir.Tensor(np.array(math.prod(whole), np.int64))]
    if op in ("Shape", "Gather") and (sizes := _known_sizes(node)) is not None:
        return [ir.Tensor(sizes)]
    if any(value is not None and tensor_of(value) is None for value in node.inputs) or not _is_foldable(node):
        return None
    tensors, run = [tensor_of(value) for value in node.inputs], Evaluator(node, opset)
    shapes = [static_shape(value) for value in node.outputs]
    size_before = sum(tensor.size for tensor in tensors if tensor is not None)

    def results() -> list[np.ndarray]:
        return run([None if tensor is None else read(tensor) for tensor in tensors])

    if any(shape is None or value.dtype is None for shape, value in zip(shapes, node.outputs, strict=True)):
        grows = op in ("ConstantOfShape", "Expand", "Range", "Tile")
        return None if grows or size_before >= LAZY_FROM else [ir.Tensor(np.array(r, order="C")) for r in results()]
    folded = []
    for position, (shape, value) in enumerate(zip(shapes, node.outputs, strict=True)):
        assert shape is not None and value.dtype is not None
        if math.prod(shape) > max(size_before, LAZY_FROM) or _widens_weights(node) or _ties_weights(node):
            return None
        folded.append(computed(lambda at=position: results()[at], value.dtype.numpy(), shape))  # type: ignore[misc]
    return folded


def _is_foldable(node: ir.Node) -> bool:
    if op_of(node) in _FOLDABLE_ON_SIZES:
        return node.outputs[0].dtype in (ir.DataType.INT64, ir.DataType.BOOL) and 0 not in (dims(operand(node)) or ())
    return has_trait(node, Trait.FOLDABLE)


def _widens_weights(node: ir.Node) -> bool:
    source, result = tensor_of(node.inputs[0]), node.outputs[0].dtype
    return (
        source is not None
        and result is not None
        and source.size >= LAZY_FROM
        and result.itemsize > source.dtype.itemsize
    )


def _ties_weights(node: ir.Node) -> bool:
    """A table that is another view of a layer's packed weights would be stored twice."""
    shared = op_of(node) == "Reshape" and len(operand(node).uses()) > 1
    return shared and all(reader.op_type == "GatherBlockQuantized" for reader in node.successors())


def _known_sizes(node: ir.Node) -> np.ndarray | None:
    """The result of a Shape, or of a Gather from one, where the dimensions that it holds are fixed."""
    shape = node if op_of(node) == "Shape" else operand(node).producer()
    sizes = dims(operand(shape)) if shape is not None and op_of(shape) == "Shape" else None
    if shape is None or sizes is None:
        return None
    known = np.array([-1 if size is None else size for size in sizes], np.int64)
    known = known[attribute(shape, "start", 0) : attribute(shape, "end")]
    if node is not shape:
        indices = array_of(node.inputs[1])
        if indices is None or (indices >= known.size).any() or (indices < -known.size).any():
            return None
        known = np.asarray(known[indices])
    return None if (known < 0).any() else known
