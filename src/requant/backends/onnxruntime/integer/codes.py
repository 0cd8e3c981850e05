"""Find the codes on either side of an op, and put a new op between them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from requant.graph.builder import Builder, Input
from requant.graph.edit import Edit
from requant.graph.lifted import DEQUANTIZE, QUANTIZE, node_grid
from requant.graph.lower import clamp_codes, parameters
from requant.graph.nodes import attribute, dims, name_of, op_of, operand, produced_by, producer_of, rank, sole_reader
from requant.graph.opset import opset_of
from requant.grid import Array, Grid
from requant.ops.qoperators import SIGNATURES

_SEARCH_DEPTH = 16


class Coded(NamedTuple):
    codes: ir.Value
    grid: Grid

    @property
    def zero_point(self) -> Array:
        return self.grid.zero_point.astype(self.grid.storage.dtype)


def coded(value: ir.Value | None) -> Coded | None:
    """The codes that a float value is made from."""
    node = produced_by(value, DEQUANTIZE)
    return None if node is None else Coded(operand(node), node_grid(node))


def quantizer_of(value: ir.Value) -> ir.Node | None:
    """The Quantize that is all that reads a float value."""
    return sole_reader(value, QUANTIZE)


def has_kernels(grid: Grid) -> bool:
    """Whether ONNX Runtime's integer ops take codes on this grid."""
    return grid.per_tensor and grid.stable and grid.storage.bits == 8 and grid.scale.dtype == np.float32


def between_codes(node: ir.Node, *sources: ir.Value) -> ir.Node | None:
    """The Quantize after a node, if an integer op could go from the codes of `sources` to its codes."""
    quantize = quantizer_of(node.outputs[0])
    if quantize is None or not has_kernels(grid := node_grid(quantize)):
        return None
    before = map(coded, sources)
    return quantize if all(c and has_kernels(c.grid) and c.grid.storage == grid.storage for c in before) else None


def ties_agree(source: Grid, factor: float, result: Grid) -> bool:
    """Whether any order of float arithmetic rounds factor * x to nearly always the same code.

    Where many values fall halfway between two codes, the reference's own float error decides which they take.
    """
    slope = factor * source.step / result.step
    if all(math.frexp(number)[0] == 0.5 for number in (source.step, result.step)) and factor * 1024 % 1 == 0:
        return bool(result.zero_point % 2 == 0)  # nothing is rounded before the end
    return int(np.count_nonzero(np.abs(np.arange(256) * slope % 1 - 0.5) < 2e-4)) <= 2


def replace_quantizer(edit: Edit, quantize: ir.Node, codes: ir.Value) -> None:
    """Put `codes`, which span their whole storage, in the place of a Quantize."""
    old, grid = quantize.outputs[0], node_grid(quantize)
    result = clamp_codes(edit, codes, grid, quantize)
    if "meaning" in old.meta and "meaning" not in result.meta:
        result.meta["meaning"] = old.meta["meaning"]
    edit.replace(old, result)


def qoperator(
    at: Builder, op: str, sources: Sequence[Coded], result: Grid | None, bias: Input = None, **attributes: Any
) -> ir.Value:
    """An op of the table of signatures. It writes codes on the `result` grid, or with none, floats."""
    domain, _, op = op.rpartition(".")
    signature, inputs = SIGNATURES[op], dict[int, Input]()
    for places, (codes, grid) in zip(signature.operands, sources, strict=True):
        inputs.update(zip(places, [codes, *parameters(at.edit, grid, name_of(codes))], strict=True))
    if result is not None and signature.output is not None:
        inputs.update(
            enumerate(parameters(at.edit, result, f"{at.hint or name_of(sources[0].codes)}_output"), signature.output)
        )
    if bias is not None and signature.bias is not None:
        inputs[signature.bias] = bias
    dtype = ir.DataType.FLOAT if result is None else ir.DataType.from_numpy(result.storage.dtype)
    return at[f"{domain or signature.domain}.{op}"](*map(inputs.get, range(max(inputs) + 1)), dtype=dtype, **attributes)


def write_kernel(
    edit: Edit,
    node: ir.Node,
    quantize: ir.Node,
    op: str,
    sources: Sequence[Coded],
    bias: Input = None,
    **attributes: Any,
) -> None:
    """Replace `node` and the Quantize after it with one op of the table."""
    codes = qoperator(edit.at(quantize, hint=name_of(node)), op, sources, node_grid(quantize), bias, **attributes)
    put_kernel(edit, node, quantize, codes)


def put_kernel(edit: Edit, node: ir.Node, quantize: ir.Node, codes: ir.Value) -> None:
    """Replace `node` and the Quantize after it with what makes `codes`, which span their whole storage."""
    old = quantize.outputs[0]
    name, codes.shape, producer_of(codes).name = name_of(old), old.shape, node.name
    replace_quantizer(edit, quantize, codes)
    codes.name = edit.names.value(f"{name}_kernel") if node_grid(quantize).narrowed else name


def source_of(value: ir.Value | None) -> Coded:
    source = coded(value)
    assert source is not None
    return source


def fence(edit: Edit, node: ir.Node, index: int = 0) -> None:
    """Hide from the optimizer where an input comes from. It sees through neither of these ops, and Flatten is free."""
    source = operand(node, index)
    at, count = edit.at(node, like=source), rank(source) or 0
    has_rows = op_of(node) == "Softmax" and count > 2 and attribute(node, "axis", -1) in (-1, count - 1)
    if has_rows and opset_of(edit.model) >= 14:  # attention's scores are too many to copy
        hidden = at.Reshape(at.Flatten(source, shape=[None, None]), at.Shape(source, shape=[count]), allowzero=1)
    else:
        hidden = at["Flatten" if count == 2 else "Sum"](source)
    edit.set_input(node, index, hidden)


def may_end_empty(value: ir.Value) -> bool:
    """Whether its last axis of any size but 1 may have no elements, as an empty cache has. Given that and a scalar,
    ONNX Runtime's QLinearAdd and QLinearMul crash."""
    sizes = dims(value)
    return not ((sizes is not None and next((size for size in reversed(sizes) if size != 1), 1)) or is_windowed(value))


def is_windowed(value: ir.Value) -> bool:
    """Whether it is an image that a Conv or a pool has passed over. Such an image is never empty."""
    for _ in range(_SEARCH_DEPTH):
        node = value.producer()
        if node is None or not node.inputs or op_of(node) in ("Slice", "Split", "Gather", "Reshape", "Transpose"):
            break
        if "Conv" in node.op_type or "Pool" in node.op_type:
            return True
        value = operand(node)
    return False
