"""Sums, products and averages of codes: ONNX Runtime's quantized ops where permitted, else fixed-point arithmetic."""

from typing import Any

import onnx_ir as ir

from requant.backends.onnxruntime.integer.averages import write_pool, write_reduction
from requant.backends.onnxruntime.integer.codes import (
    coded,
    has_kernels,
    may_end_empty,
    quantizer_of,
    source_of,
    write_kernel,
)
from requant.backends.onnxruntime.integer.fixed_point import FixedPoint, code_span, has_arithmetic, widened
from requant.graph.constants import is_constant
from requant.graph.editor import Editor
from requant.graph.lifted import node_grid
from requant.graph.nodes import attribute, count_along, nodes_of, op_of
from requant.kernels.sum import SUM_OPS, match_sum

_REDUCTIONS = ("GlobalAveragePool", "ReduceMean", "ReduceSum")


def write_arithmetic(editor: Editor) -> None:
    for node in nodes_of(editor.model, *SUM_OPS, *_REDUCTIONS, "AveragePool"):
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
    if (found := match_sum(node)) is None:
        return
    terms, offset = [(source_of(value), factor) for value, factor in found.terms], found.offset
    units = [factor * source.grid.step for source, factor in terms]
    offset = offset - sum(unit * int(source.grid.zero_point) for unit, (source, _) in zip(units, terms, strict=True))
    scaling = FixedPoint.onto(node_grid(quantize), units, [code_span(source.grid) for source, _ in terms], offset)
    if scaling is not None and (edit := editor.bounded("fixed-point", node)):
        scaling.write(edit, node, quantize, [source.codes for source, _ in terms])


def _write_product(editor: Editor, node: ir.Node, quantize: ir.Node) -> None:
    left, right = map(source_of, node.inputs)
    largest = code_span(left.grid) * code_span(right.grid)
    scaling = FixedPoint.onto(node_grid(quantize), [left.grid.step * right.grid.step], [largest])
    if scaling is not None and (edit := editor.bounded("fixed-point", node)):
        at = edit.at(quantize)
        sides = [(widened(at, codes, scaling.dtype), int(grid.zero_point)) for codes, grid in (left, right)]
        scaling.write(edit, node, quantize, [at.Mul(*(at.Sub(wide, zero) if zero else wide for wide, zero in sides))])
