"""Reshape images with their channels last.

ONNX Runtime's integer convolutions keep channels last, so these Transposes cancel against its own.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from requant.graph.editor import Edit
from requant.graph.nodes import dims


class Layout:
    """Adds nodes before one place in the graph. Ranks must be known; sizes may be symbolic."""

    def __init__(self, edit: Edit, before: ir.Node) -> None:
        self._edit, self._before = edit, before

    def op(self, op: str, inputs: Sequence[ir.Value], sizes: Sequence[int | None], **attributes: object) -> ir.Value:
        hint = f"{self._before.name}_{op.lower()}"
        value = self._edit.add(op, inputs, attributes, before=self._before, dtype=inputs[0].dtype, hint=hint)
        value.shape = ir.Shape(sizes)
        return value

    def integers(self, values: Sequence[int]) -> ir.Value:
        return self._edit.constant(np.array(values, np.int64), f"{self._before.name}_sizes")

    def transposed(self, value: ir.Value, order: Sequence[int]) -> ir.Value:
        return self.op("Transpose", [value], [sizes_of(value)[axis] for axis in order], perm=list(order))

    def channels_last(self, value: ir.Value) -> ir.Value:
        return self.transposed(value, [0, *range(2, len(sizes_of(value))), 1])

    def channels_first(self, value: ir.Value) -> ir.Value:
        last = len(sizes_of(value)) - 1
        return self.transposed(value, [0, last, *range(1, last)])

    def with_tail(self, value: ir.Value, kept: int, tail: Sequence[int]) -> ir.Value:
        """Reshape all but the first `kept` axes."""
        shape = self.integers([0] * kept + list(tail))
        return self.op("Reshape", [value, shape], [*sizes_of(value)[:kept], *(n if n > 0 else None for n in tail)])

    def stretched(self, value: ir.Value, like: ir.Value, factors: Sequence[int], channels: int) -> ir.Value:
        """Reshape to the channels-last shape of `like`, with its spatial sizes multiplied."""
        batch, *spatial, _ = sizes_of(like)
        spatial = [size and size * factor for size, factor in zip(spatial, factors, strict=True)]
        if spatial.count(None) <= 1:
            shape = self.integers([0, *(size or -1 for size in spatial), channels])
        else:
            shape = self._edit.add("Shape", [like], before=self._before, dtype=ir.DataType.INT64)
            for op, operand in (("Mul", [1, *factors, 0]), ("Add", [0] * (len(factors) + 1) + [channels])):
                shape = self.op(op, [shape, self.integers(operand)], [len(operand)])
        return self.op("Reshape", [value, shape], [batch, *spatial, channels])


def sizes_of(value: ir.Value) -> list[int | None]:
    sizes = dims(value)
    assert sizes is not None
    return sizes
