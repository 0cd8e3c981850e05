"""What the ops of a model require of its symbolic sizes, as tests on the formulas that shape inference gives."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from requant.graph.constants import declared_constant, read
from requant.graph.nodes import attribute, operand, optional_operand
from requant.grid import Array
from requant.ops import Trait, has_trait

Formula = str
"""A size in terms of symbols, such as `floor(t/160 - 5/2) + 1`."""

_WEIGHT_AT = {
    **dict.fromkeys(("Conv", "ConvInteger", "FusedConv", "MatMul", "MatMulInteger"), 1),
    **dict.fromkeys(("DynamicQuantizeMatMul", "MatMulIntegerToFloat"), 1),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul"), 3),
}
_BROADCASTING = frozenset(
    "Add And BitShift Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod Mul Or PRelu Pow Sub Sum "
    "Where Xor LayerNormalization RMSNormalization".split()
)
_COUNT_KEEPING = frozenset("Reshape Squeeze SpaceToDepth DepthToSpace".split())
_SHRINKING = frozenset("Conv ConvInteger QLinearConv ConvTranspose MaxPool AveragePool LpPool Slice STFT".split())
_MOST_INDICES = 1 << 16
_ENDLESS = 1 << 30
"""Exporters write a larger number for the end of an axis."""


class Rule(NamedTuple):
    test: Callable[[Array, Array], Array]
    left: Formula
    right: Formula


def rules_of(node: ir.Node) -> Iterator[Rule]:
    """Raises IndexError where an operand has too few axes, which no size mends."""
    op, shapes = node.op_type, [_formulas(value) for value in node.inputs]
    if not shapes or (x := shapes[0]) is None:
        return
    results = [_formulas(value) for value in node.outputs]
    known = [shape for shape in shapes if shape is not None]
    yield from (Rule(operator.eq, *pair) for pair in _contracted(node, x, shapes))
    if op in _BROADCASTING:
        yield from (rule for shape in known[1:] for rule in _broadcasts(x, shape))
    elif op == "Concat":
        joined = attribute(node, "axis") % len(x)
        yield from (Rule(operator.eq, x[at], shape[at]) for shape in known[1:] for at in range(len(x)) if at != joined)
    elif op in _COUNT_KEEPING and results[0] is not None:
        yield Rule(operator.eq, _count(x), _count(results[0]))
    elif op == "Split" and None not in results:
        yield Rule(operator.eq, _count(x), " + ".join(_count(shape or ()) for shape in results))
    elif op in ("Gather", "TopK") and (numbers := _constant(node, 1)):
        least = numbers[0] if op == "TopK" else max(max(numbers) + 1, -min(numbers))
        yield Rule(operator.ge, x[attribute(node, "axis", -1 if op == "TopK" else 0)], str(least))
    elif op == "Pad" and attribute(node, "mode") == "reflect":
        pads = _constant(node, 1) or attribute(node, "pads", [])
        if len(pads) == 2 * len(x):
            yield from (Rule(operator.gt, size, str(pad)) for size, pad in zip(x * 2, pads, strict=True) if pad)
    if op in _SHRINKING:
        yield from (Rule(operator.ge, size, "1") for size in results[0] or ())


def definitions_of(node: ir.Node) -> Iterator[tuple[Formula, Formula]]:
    """Formulas for sizes of a node's result to which inference gives only a new symbol."""
    x, result = _formulas(optional_operand(node, 0)), _formulas(node.outputs[0]) if node.outputs else None
    if x is None or result is None:
        return
    if node.op_type in _BROADCASTING:
        shapes = [shape for value in node.inputs if (shape := _formulas(value)) is not None]
        for at in range(1, len(result) + 1):
            yield result[-at], f"Max(0, {', '.join(shape[-at] for shape in shapes if len(shape) >= at)})"
    elif node.op_type == "STFT" and (step := _constant(node, 1)):
        window = _constant(node, 3) or _formulas(optional_operand(node, 2))
        yield from [(result[1], f"floor(({x[1]} - {window[0]}) / {step[0]}) + 1")] if window else ()
    elif node.op_type == "Slice" and (starts := _constant(node, 1)) and (ends := _constant(node, 2)):
        axes, strides = _constant(node, 3) or range(len(starts)), _constant(node, 4) or [1] * len(starts)
        for axis, start, end, stride in zip(axes, starts, ends, strides, strict=False):
            if stride > 0:
                yield result[axis], f"ceiling(({_place(end, x[axis])} - {_place(start, x[axis])}) / {stride})"


def _contracted(
    node: ir.Node, x: list[Formula], shapes: Sequence[list[Formula] | None]
) -> Iterator[tuple[Formula, Formula]]:
    """The sizes of the first input that a weight or a state fixes, each with what it must be."""
    op = node.op_type
    if op == "MatMulNBits":
        yield x[-1], str(attribute(node, "K"))
    if len(shapes) <= (at := _WEIGHT_AT.get(op, 1)) or not (w := shapes[at]):
        return
    if op in _WEIGHT_AT and "Conv" in op:
        yield x[1], f"{w[1]} * {attribute(node, 'group', 1)}"
    elif op in _WEIGHT_AT:
        yield x[-1], w[-min(2, len(w))]
    elif op == "Gemm":
        yield x[1 - attribute(node, "transA", 0)], w[attribute(node, "transB", 0)]
    elif op in ("ConvTranspose", "BatchNormalization", "InstanceNormalization"):
        yield x[1], w[0]
    elif op in ("QuantizeLinear", "DequantizeLinear") and len(w) == 1 and w != ["(1)"]:
        yield x[attribute(node, "axis", 1)], w[0]
    elif has_trait(node, Trait.RECURRENT) and not attribute(node, "layout"):
        yield x[2], w[2]
        for state in filter(None, shapes[5:7]):
            yield from zip(state, (w[0], x[1], str(attribute(node, "hidden_size"))), strict=False)


def _broadcasts(first: list[Formula], second: list[Formula]) -> Iterator[Rule]:
    """A symbolic size of 1 would broadcast too, but is seldom what the model means."""
    pairs = zip(reversed(first), reversed(second), strict=False)
    return (Rule(operator.eq, *pair) for pair in pairs if "(1)" not in pair)


def _formulas(value: ir.Value | None) -> list[Formula] | None:
    if value is None or value.shape is None or not isinstance(value.type, ir.TensorType | None):
        return None
    return [f"({size})" for size in value.shape]


def _count(shape: Sequence[Formula]) -> Formula:
    return " * ".join(["1", *shape])


def _place(index: int, size: Formula) -> Formula:
    return size if index > _ENDLESS else f"Min({index}, {size})" if index >= 0 else f"Max({size} + {index}, 0)"


def _constant(node: ir.Node, index: int) -> list[int]:
    tensor = declared_constant(operand(node, index)) if optional_operand(node, index) else None
    small = tensor is not None and tensor.size <= _MOST_INDICES
    return np.ravel(read(tensor)).tolist() if tensor is not None and small else []
