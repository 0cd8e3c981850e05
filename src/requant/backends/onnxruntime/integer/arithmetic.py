"""Sums, products and averages of codes: ONNX Runtime's quantized ops where permitted, else fixed-point arithmetic."""

from typing import Any

import numpy as np
import onnx_ir as ir

from requant.backends.onnxruntime.integer.averages import write_pool, write_reduction
from requant.backends.onnxruntime.integer.codes import (
    Coded,
    coded,
    has_kernels,
    may_end_empty,
    quantizer_of,
    source_of,
    write_kernel,
)
from requant.backends.onnxruntime.integer.fixed_point import FixedPoint, code_span, has_arithmetic, widened
from requant.graph.constants import is_constant, values_of
from requant.graph.editor import Editor
from requant.graph.lifted import node_grid
from requant.graph.nodes import attribute, count_along, nodes_of, op_of, operand, rank
from requant.grid import Array
from requant.ops import affine_of

_POINTWISE = ("Add", "Sub", "Sum", "Mul", "Div", "BatchNormalization")
_REDUCTIONS = ("GlobalAveragePool", "ReduceMean", "ReduceSum")


def write_arithmetic(editor: Editor) -> None:
    for node in nodes_of(editor.model, *_POINTWISE, *_REDUCTIONS, "AveragePool"):
        quantize = quantizer_of(node.outputs[0])
        if quantize is None or not has_arithmetic(node_grid(quantize)) or len(node.outputs) > 1:
            continue
        sources = [coded(value) for value in node.inputs if value is not None and not is_constant(value)]
        if not sources or any(source is None or not has_arithmetic(source.grid) for source in sources):
            continue
        if not editor.options.standard_ops and _write_contrib(editor, node, quantize):
            continue
        if op_of(node) == "AveragePool":
            write_pool(editor, node, quantize)
        elif op_of(node) in _REDUCTIONS:
            write_reduction(editor, node, quantize)
        elif op_of(node) == "Mul" and len(sources) == 2:
            _write_product(editor, node, quantize)
        else:
            _write_sum(editor, node, quantize)


def _write_contrib(editor: Editor, node: ir.Node, quantize: ir.Node) -> bool:
    op, grid = op_of(node), node_grid(quantize)
    sources = [source for value in node.inputs if (source := coded(value)) and has_kernels(source.grid)]
    if op not in ("Add", "Mul", "AveragePool", "GlobalAveragePool") or len(sources) < len(node.inputs):
        return False
    if any(source.grid.storage != grid.storage for source in sources):
        return False
    operands = [source.codes for source in sources]
    if (
        op in ("Add", "Mul")
        and any(map(may_end_empty, operands))
        and any(count_along(v, slice(None)) == 1 for v in operands)
    ):
        return False
    attributes: dict[str, Any] = {**node.attributes, "dilations": None}
    if set(attribute(node, "dilations", ())) - {1} or (
        attribute(node, "ceil_mode") and attribute(node, "count_include_pad")
    ):
        return False
    if op.endswith("Pool") and not 1e-3 < sources[0].grid.step / grid.step < 256:  # the kernel refuses the rest
        return False
    if edit := editor.bounded("integer-kernel", node, f"QLinear{op}"):
        write_kernel(edit, node, quantize, f"QLinear{op}", sources, **attributes)
    return True


def _write_sum(editor: Editor, node: ir.Node, quantize: ir.Node) -> None:
    """Whatever is linear in its activations, with constants of any shape."""
    if (linear := _as_linear(node)) is None:
        return
    terms, offset = linear
    units = [factor * source.grid.step for source, factor in terms]
    offset = offset - sum(unit * int(source.grid.zero_point) for unit, (source, _) in zip(units, terms, strict=True))
    scaling = FixedPoint.onto(node_grid(quantize), units, [code_span(source.grid) for source, _ in terms], offset)
    if scaling is not None and (edit := editor.bounded("fixed-point", node)):
        scaling.write(edit, node, quantize, [source.codes for source, _ in terms])


def _as_linear(node: ir.Node) -> tuple[list[tuple[Coded, Array]], Array] | None:
    """Each activation with its factor, and the constant that is added."""
    op = op_of(node)
    constants = {
        at: array.astype(np.float64) for at, v in enumerate(node.inputs) if (array := values_of(v)) is not None
    }
    if op == "BatchNormalization":
        affine, count = affine_of(node), rank(operand(node))
        if affine is None or count is None:
            return None
        shape = [-1] + [1] * (count - 2)
        return [(source_of(node.inputs[0]), affine.factor.reshape(shape))], affine.offset.reshape(shape)
    if op == "Div":
        return (
            ([(source_of(node.inputs[0]), 1 / constants[1])], np.zeros(()))
            if 1 in constants and constants[1].all()
            else None
        )
    if op == "Mul":
        ((at, factor),) = constants.items()
        return [(source_of(node.inputs[1 - at]), factor)], np.zeros(())
    signs = np.array([1.0, -1.0] if op == "Sub" else [1.0] * len(node.inputs))
    terms = [(source_of(value), signs[at]) for at, value in enumerate(node.inputs) if at not in constants]
    return terms, np.asarray(sum(signs[at] * array for at, array in constants.items()))


def _write_product(editor: Editor, node: ir.Node, quantize: ir.Node) -> None:
    left, right = map(source_of, node.inputs)
    largest = code_span(left.grid) * code_span(right.grid)
    scaling = FixedPoint.onto(node_grid(quantize), [left.grid.step * right.grid.step], [largest])
    if scaling is not None and (edit := editor.bounded("fixed-point", node)):
        at = edit.at(quantize)
        sides = [(widened(at, codes, scaling.dtype), int(grid.zero_point)) for codes, grid in (left, right)]
        scaling.write(edit, node, quantize, [at.Mul(*(at.Sub(wide, zero) if zero else wide for wide, zero in sides))])
