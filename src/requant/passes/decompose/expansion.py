"""A builder for the nodes that take the place of one op. It infers their shapes, and folds those on constants."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from requant.graph.builder import Builder, Input
from requant.graph.constants import LAZY_FROM, declared_constant, is_constant, read, tensor_of, values_of
from requant.graph.edit import Edit
from requant.graph.evaluate import Evaluator
from requant.graph.nodes import (
    LIFTED,
    SIZE_OPS,
    attribute,
    bodies,
    is_read,
    name_of,
    operand,
    producer_of,
    static_shape,
)
from requant.graph.opset import opset_of
from requant.grid import Array
from requant.ops import Trait, has_trait

Dimension = int | ir.SymbolicDim
_NEVER_FOLDED = ("Dropout", "QuantizeLinear", "DequantizeLinear")
_SMALL = 64
"""No shape, and no list of axes or pads, has more entries."""


@dataclass(frozen=True)
class Expansion(Builder):
    made: list[ir.Node] = field(default_factory=list)

    def _add(self, op: str, *inputs: Input, **options: Any) -> ir.Value:
        return self.adopt(producer_of(super()._add(op, *inputs, **options)))[0]

    def adopt(self, node: ir.Node) -> Sequence[ir.Value]:
        """The results of a node that has just been put in."""
        self.made.append(node)
        infer_outputs(node, opset_of(self.edit.model))
        arrays = known_outputs(node, opset_of(self.edit.model))
        return node.outputs if arrays is None else [self.edit.constant(array, name_of(node)) for array in arrays]

    def number(self, number: float, like: ir.Value) -> ir.Value:
        assert like.dtype is not None
        return self.edit.constant(np.array(number, like.dtype.numpy()), f"{self.hint}_constant")

    def cut(self, x: ir.Value, axis: int, start: int, stop: int, step: int = 1) -> ir.Value:
        if (start, stop, step) == (0, sizes(x)[axis], 1):
            return x
        return self.Slice(x, [start], [stop], [axis], [step])

    def joined(self, parts: Sequence[ir.Value], axis: int) -> ir.Value:
        return parts[0] if len(parts) == 1 else self.Concat(*parts, axis=axis)

    def transposed(self, x: ir.Value, perm: Sequence[int]) -> ir.Value:
        return x if list(perm) == sorted(perm) else self.Transpose(x, perm=list(perm))

    def size(self, x: ir.Value, axis: int) -> ir.Value:
        """As a vector of one."""
        if isinstance(known := sizes(x)[axis], int):
            return self.edit.constant(np.array([known], np.int64), f"{self.hint}_size")
        return self.Gather(self.Shape(x), [axis])

    def regrouped(self, x: ir.Value, groups: Sequence[Sequence[tuple[ir.Value, int]]]) -> ir.Value:
        """A Reshape in which each new size is the product of some axes of other tensors."""
        shape = [functools.reduce(operator.mul, [sizes(v)[axis] for v, axis in each] or [1]) for each in groups]
        if shape == sizes(x):
            return x
        one = self.edit.constant(np.ones(1, np.int64), f"{self.hint}_size")
        parts = [functools.reduce(self.Mul, [self.size(*axis) for axis in each] or [one]) for each in groups]
        made = self.Reshape(x, self.joined(parts, 0) if parts else np.zeros(0, np.int64))
        made.shape = made.shape if tensor_of(made) is not None else ir.Shape(shape)
        return made


Results = Sequence[ir.Value | None]
"""What stands for each output of a node."""
Recipe = Callable[[Expansion], Results]


def sizes(value: ir.Value) -> list[Dimension]:
    assert value.shape is not None
    return list(value.shape)


def infer_outputs(node: ir.Node, opset: int) -> None:
    """Fill in what ONNX can tell of the outputs of one standard node. Sizes that were known stay."""
    inputs = {name_of(value): value for value in node.inputs if value is not None}
    if node.domain == LIFTED and (source := operand(node).shape) is not None:
        _refine(node.outputs[0], source)
    if node.domain or bodies(node) or any(value.type is None for value in inputs.values()):
        return
    types = {name: ir.serde.serialize_value(value).type for name, value in inputs.items()}
    tensors = {name: t for name, value in inputs.items() if (t := tensor_of(value)) is not None and t.size <= _SMALL}
    data = {name: ir.serde.serialize_tensor(tensor) for name, tensor in tensors.items()}
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError):
        schema, imports = onnx.defs.get_schema(node.op_type, opset), [onnx.helper.make_opsetid("", opset)]
        found = onnx.shape_inference.infer_node_outputs(
            schema, ir.serde.serialize_node(node), types, data, opset_imports=imports
        )
        for value in (value for value in node.outputs if value.name in found):
            value.type = ir.serde.deserialize_type_proto_for_type(found[name_of(value)]) or value.type
            if (shape := ir.serde.deserialize_type_proto_for_shape(found[name_of(value)])) is not None:
                _refine(value, shape)


def _refine(value: ir.Value, shape: ir.Shape) -> None:
    known = shape if value.shape is None or len(value.shape) != len(shape) else value.shape
    pairs = zip(known, shape, strict=True)
    value.shape = ir.Shape([new if isinstance(new, int) and not isinstance(old, int) else old for old, new in pairs])


def known_outputs(node: ir.Node, opset: int) -> list[Array] | None:
    """The small results of a standard node that reads only constants and fixed sizes."""
    if node.domain or bodies(node) or has_trait(node, Trait.RANDOM) or node.op_type in _NEVER_FOLDED:
        return None
    if node.op_type == "Constant":
        return None if (tensor := declared_constant(node.outputs[0])) is None else [read(tensor)]
    if node.op_type in SIZE_OPS:
        shape = None if (given := operand(node).shape) is None else list(given)
        shape = shape and shape[attribute(node, "start", 0) : attribute(node, "end")]
        if shape is None or not all(isinstance(size, int) for size in shape):
            return None
        vector = np.array(shape, np.int64)
        return [vector if node.op_type == "Shape" else np.array(vector.prod())]
    # Weights stay codes, unless they only multiply a constant, such as a recurrent layer's first state.
    inputs, stored = [value for value in node.inputs if value is not None], node.op_type == "MatMul"
    if not all(is_constant(value) if stored else tensor_of(value) is not None for value in inputs):
        return None
    if node.op_type == "Range":  # runtimes also take vectors of one, for which nothing is inferred
        start, limit, step = (np.asarray(values_of(value)).ravel()[0] for value in inputs)
        return (
            [np.arange(start, limit, step, dtype=start.dtype)] if step and (limit - start) / step < LAZY_FROM else None
        )
    shapes = [static_shape(value) for value in node.outputs]
    room = max([LAZY_FROM, *(tensor.size for value in inputs if (tensor := tensor_of(value)) is not None)])
    widens = any(value.dtype != node.outputs[0].dtype for value in inputs[:1])
    if any(shape is None or math.prod(shape) > (LAZY_FROM if widens else room) for shape in shapes):
        return None
    try:
        arrays = Evaluator(node, opset)([values_of(value) for value in node.inputs])
    except Exception:  # the evaluator raises every built-in kind, and the node can as well stay
        return None
    typed = zip(arrays, node.outputs, strict=True)
    return [np.array(array, None if value.dtype is None else value.dtype.numpy(), order="C") for array, value in typed]


def expand(edit: Edit, node: ir.Node, recipe: Recipe) -> list[ir.Node]:
    """Put a recipe's nodes in the place of one, and give those that are read."""
    at = Expansion(edit, node, name_of(node))
    results, unnamed = recipe(at), {value for each in at.made for value in each.outputs}
    for old, new in [(old, new) for old, new in zip(node.outputs, results, strict=False) if is_read(old)]:
        assert new is not None
        if new in unnamed:
            unnamed.remove(new)
            if old.shape is not None:
                new.shape, inferred = old.shape.copy(), new.shape
                _refine(new, inferred or old.shape)
            edit.supersede(old, new)
        else:
            edit.replace(old, new)
    for each in reversed(at.made):
        edit.prune(each.outputs[0])
    return [each for each in at.made if each.graph is not None]
