"""The one way to add nodes: `edit.at(node).Mul(x, 0.5)`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from requant.graph.nodes import name_of
from requant.graph.opset import opset_of

if TYPE_CHECKING:
    from requant.graph.edit import Edit

Input = ir.Value | ArrayLike | None
"""NumPy data keeps its type, a list is int64, and a plain number takes the type of the node's first input."""


@dataclass(frozen=True)
class Builder:
    edit: Edit
    before: ir.Node | None
    hint: str = ""
    """What the names of new values begin with. By default, the name of their first input."""
    like: ir.Value | None = None
    """What new values are typed and shaped like, unless a call says otherwise."""

    def __getattr__(self, op: str) -> Callable[..., ir.Value]:
        if not op[0].isupper():
            raise AttributeError(op)
        return self[op]

    def __getitem__(self, op: str) -> Callable[..., ir.Value]:
        """An op of another domain has it as a prefix."""
        return functools.partial(self._add, op)

    def _add(
        self,
        op: str,
        *inputs: Input,
        name: str = "",
        like: ir.Value | None = None,
        shape: Sequence[int | None] | None = None,
        dtype: ir.DataType | None = None,
        **attributes: Any,
    ) -> ir.Value:
        """A node with one output. With nothing to be `like`, that has its first input's type and no known shape."""
        domain, _, op = op.rpartition(".")
        first, like = self._value(inputs[0], None, self.hint), like or self.like
        assert first is not None
        hint = name or f"{self.hint or name_of(first)}_{op.lower()}"
        values = _trimmed([first, *(self._value(each, first.dtype, hint) for each in inputs[1:])])
        dtype = dtype or (ir.DataType.INT64 if op == "Shape" else attributes.get("to")) or (like or first).dtype
        output = ir.Value(name=self.edit.names.value(hint), type=None if dtype is None else ir.TensorType(dtype))
        if shape is not None:
            output.shape = ir.Shape(shape)
        elif like is not None and like.shape is not None:
            output.shape = like.shape.copy()
        if domain:
            self.edit.model.opset_imports.setdefault(domain, 1)
        node = ir.node(op, values, attributes, domain=domain, outputs=[output], name=self.edit.names.node(hint))
        self.edit.insert(node, self.before)
        return output

    def reduce(self, op: str, x: ir.Value, axes: list[int]) -> ir.Value:
        """Any reduction but ReduceSum, whose axes became an input earlier."""
        return self[op](x, axes=axes) if opset_of(self.edit.model) < 18 else self[op](x, axes)

    def cast(self, x: ir.Value, dtype: ir.DataType | None) -> ir.Value:
        return x if x.dtype == dtype else self.Cast(x, to=dtype)

    def outputs(
        self,
        op: str,
        inputs: Sequence[ir.Value | None],
        like: Sequence[ir.Value],
        dtype: ir.DataType | None,
        attributes: Mapping[str, Any],
    ) -> Sequence[ir.Value]:
        """A node with several outputs, each shaped like another value."""
        kind, (domain, _, op) = None if dtype is None else ir.TensorType(dtype), op.rpartition(".")
        if domain:
            self.edit.model.opset_imports.setdefault(domain, 1)
        names = (self.edit.names.value(f"{self.hint or name_of(value)}_{op.lower()}") for value in like)
        outputs = [ir.Value(name=name, type=kind, shape=value.shape) for name, value in zip(names, like, strict=True)]
        node = ir.node(
            op,
            _trimmed(inputs),
            attributes,
            domain=domain,
            outputs=outputs,
            name=self.edit.names.node(name_of(outputs[0])),
        )
        self.edit.insert(node, self.before)
        return outputs

    def _value(self, data: Input, dtype: ir.DataType | None, hint: str) -> ir.Value | None:
        if data is None or isinstance(data, ir.Value):
            return data
        if not isinstance(data, np.ndarray | np.generic):
            data = np.array(data, np.int64 if isinstance(data, Sequence) or dtype is None else dtype.numpy())
        return self.edit.constant(data, f"{hint}_constant")


def _trimmed(inputs: Sequence[ir.Value | None]) -> Sequence[ir.Value | None]:
    return _trimmed(inputs[:-1]) if inputs[-1] is None else inputs
