"""Find the codes on either side of an op, and put a new op between them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from requant.graph.editor import Edit, producer_of
from requant.graph.lower import clamp_codes, parameters
from requant.graph.nodes import DEQUANTIZE, QUANTIZE, name_of, node_grid, operand, produced_by, sole_reader
from requant.grid import Grid


class Coded(NamedTuple):
    codes: ir.Value
    grid: Grid

    def operands(self, edit: Edit) -> list[ir.Value]:
        """Codes, scale and zero point: how integer ops take a tensor."""
        return [self.codes, *parameters(edit, self.grid, name_of(self.codes))]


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


def write_kernel(
    edit: Edit,
    node: ir.Node,
    quantize: ir.Node,
    op: str,
    inputs: Sequence[ir.Value | None],
    attributes: Mapping[str, Any] | None = None,
    domain: str = "",
) -> None:
    """Replace `node` and the Quantize after it with one op that writes codes."""
    old = quantize.outputs[0]
    codes = edit.add(op, inputs, attributes, before=quantize, like=old, hint=f"{name_of(old)}_kernel", domain=domain)
    producer_of(codes).name = node.name
    name = name_of(old)
    replace_quantizer(edit, quantize, codes)
    if not node_grid(quantize).narrowed:
        codes.name = name
