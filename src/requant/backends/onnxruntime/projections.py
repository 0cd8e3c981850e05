"""Compute queries, keys and values in one product, and split all their heads at once."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from requant.frontend.dialects.rotary import split_heads
from requant.graph.constants import computed, read, shape_of, tensor_of
from requant.graph.edit import Edit
from requant.graph.nodes import CONTRIB, attribute, name_of, nodes_of, op_of, operand, producer_of
from requant.ops.attention import fixed_size, split_into_heads
from requant.passes.job import Job

_COLUMNS = {
    f"{CONTRIB}.MatMulNBits": {1: 0, 2: 0, 3: 0, 5: 0},
    f"{CONTRIB}.MatMulIntegerToFloat": {1: 1, 3: 0, 5: 0, 6: 0},
}
"""By kernel, the inputs that have an entry for each output column, and along which axis."""


def merge_projections(job: Job) -> None:
    siblings: dict[object, list[tuple[ir.Node, ir.Value]]] = defaultdict(list)
    for node in nodes_of(job.model, *_COLUMNS):
        heads = split_into_heads(node.outputs[0]) if len(operand(node, 1).uses()) == 1 else None  # or stored twice
        if heads is not None and name_of(node) not in job.editor.exact_only and (form := _form(node)) is not None:
            siblings[node.graph, form, fixed_size(heads, 3)].append((node, heads))
    for group in siblings.values():
        nodes, results = zip(*group, strict=True)
        if len(nodes) > 1 and job.choices.wants("merge-projections", nodes[0]):
            others = ", ".join(f"`{node.name}`" for node in nodes[1:])
            if edit := job.editor.bounded("merge-projections", nodes[0], f"with {others}"):
                _merge(edit, nodes, results)


def _form(node: ir.Node) -> object:
    """All that products must have in common to be merged. None for one whose columns cannot be told apart."""
    form: list[object] = [op_of(node), *sorted((name, a.value) for name, a in node.attributes.items() if name != "N")]
    for index, value in enumerate(node.inputs):
        axis, tensor = _COLUMNS[op_of(node)].get(index), tensor_of(value)
        if value is None or axis is None:
            form.append(value)
            continue
        shape = [] if tensor is None else list(shape_of(tensor))
        if tensor is None or len(shape) <= axis or shape.pop(axis) != fixed_size(node.outputs[0], -1):
            return None
        form.append((tensor.dtype, *shape))
    return tuple(form)


def _merge(edit: Edit, nodes: Sequence[ir.Node], results: Sequence[ir.Value]) -> None:
    first, size = nodes[0], fixed_size(results[0], 3) or 0
    counts = [fixed_size(result, 1) or 0 for result in results]
    at, inputs = edit.at(first, hint=name_of(first)), list(first.inputs)
    for index, axis in _COLUMNS[op_of(first)].items():
        if index < len(inputs) and inputs[index] is not None:
            parts = [tensor for node in nodes if (tensor := tensor_of(node.inputs[index])) is not None]
            inputs[index] = edit.constant(_joined(parts, axis), f"{name_of(operand(first, index))}_merged")
    flags = {**first.attributes, "N": attribute(first, "N") and sum(counts) * size}
    product = at[op_of(first)](*inputs, dtype=first.outputs[0].dtype, shape=[None, None, sum(counts) * size], **flags)
    producer_of(product).name = first.name
    sources = [split_heads(at, product, sum(counts), size), edit.constant(np.array(counts, np.int64), "head_counts")]
    for old, new in zip(results, at.outputs("Split", sources, results, product.dtype, {"axis": 1}), strict=True):
        edit.supersede(old, new)


def _joined(parts: Sequence[ir.TensorProtocol], axis: int) -> ir.TensorProtocol:
    shape = list(shape_of(parts[0]))
    shape[axis] = sum(shape_of(part)[axis] for part in parts)
    return computed(lambda: np.concatenate(list(map(read, parts)), axis), parts[0].dtype.numpy(), shape)
