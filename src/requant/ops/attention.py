"""The parts of attention that an exporter spelled out in small ops: shared heads and rotary embeddings.

Heads lie on axis 1 of four: batch, heads, sequence and the features of a head. Sizes are compared by their symbols.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from requant.graph.constants import array_of, is_constant, scalar_of, values_of
from requant.graph.lifted import DEQUANTIZE, PAIR, QUANTIZE, node_grid
from requant.graph.nodes import attribute, dims, op_of, operand, optional_operand, produced_by, rank, sole_reader

Size = int | ir.SymbolicDim


def symbolic_sizes(value: ir.Value) -> list[Size]:
    """Empty if the rank is unknown. The -1 of a Reshape may be inferred as a formula that comes to a number."""
    return [int(str(size)) if str(size).isdecimal() else size for size in value.shape or ()]


def same_sizes(first: Sequence[Size], second: Sequence[Size]) -> bool:
    """Whether two shapes are known to be equal at every run."""
    return list(first) == list(second) and all(isinstance(size, int) or size.value is not None for size in first)


def fixed_size(value: ir.Value, axis: int) -> int | None:
    sizes = symbolic_sizes(value)
    return size if -len(sizes) <= axis < len(sizes) and isinstance(size := sizes[axis], int) else None


def _four_sizes(value: ir.Value) -> list[Size] | None:
    return symbolic_sizes(value) if rank(value) == 4 else None


def treats_all_alike(node: ir.Node | None) -> bool:
    """Whether it does the same to each element of its first input, so that it commutes with any movement."""
    if node is None or is_constant(node.outputs[0]):
        return False
    if op_of(node) in (PAIR, QUANTIZE, DEQUANTIZE):
        return node_grid(node).per_tensor
    if op_of(node) in ("Mul", "Div"):
        return scalar_of(node.inputs[1]) is not None and rank(operand(node, 1)) in (0, 1)
    return op_of(node) in ("Cast", "Cos", "Sin")


class SharedHeads(NamedTuple):
    """Keys or values in which each head is repeated, once for each query head of its group."""

    source: ir.Value
    group: int
    steps: tuple[ir.Node, ...]
    """The pairs and factors on the way, in running order."""
    transposed: bool
    """Whether the last two axes are swapped on the way."""


def shared_heads(value: ir.Value) -> SharedHeads | None:
    steps: list[ir.Node] = []
    transposed = False
    while True:
        value = _before_steps(value, steps)
        if (swapped := _swapped(value, steps)) is None:
            break
        value, transposed = swapped, not transposed
    repeated, node = _four_sizes(value), value.producer()
    source = None if node is None or repeated is None else _repeated(node, steps)
    sizes = None if source is None else _four_sizes(source)
    if source is None or sizes is None or repeated is None:
        return None
    heads, count = sizes.pop(1), repeated.pop(1)
    if not (isinstance(heads, int) and isinstance(count, int) and 0 < heads < count and same_sizes(sizes, repeated)):
        return None
    return SharedHeads(source, count // heads, tuple(reversed(steps)), transposed)


def _before_steps(value: ir.Value, steps: list[ir.Node]) -> ir.Value:
    while (node := value.producer()) is not None and treats_all_alike(node):
        steps.append(node)
        value = operand(node)
    return value


def _swapped(value: ir.Value, steps: list[ir.Node]) -> ir.Value | None:
    """What has its last two axes swapped in `value`. One exporter joins batch and heads for that, and parts them."""
    if (node := produced_by(value, "Transpose")) is not None:
        return operand(node) if list(attribute(node, "perm", ())) == [0, 1, 3, 2] else None
    met: list[ir.Node] = []
    parted = produced_by(value, "Reshape")
    node = parted and produced_by(_before_steps(operand(parted), met), "Transpose")
    if node is None or list(attribute(node, "perm", ())) != [0, 2, 1]:
        return None
    if (joined := produced_by(_before_steps(operand(node), met), "Reshape")) is None:
        return None
    sizes = _four_sizes(source := operand(joined))
    if sizes is None or not same_sizes(symbolic_sizes(operand(node))[1:], sizes[2:]):
        return None
    if not same_sizes(symbolic_sizes(value), [*sizes[:2], sizes[3], sizes[2]]):
        return None
    steps += met
    return source


def _repeated(node: ir.Node, steps: list[ir.Node]) -> ir.Value | None:
    """What a node repeats along axis 1, with the copies of each head side by side, if the other sizes agree."""
    if op_of(node) == "Gather":
        indices, heads = array_of(node.inputs[1]), fixed_size(operand(node), 1)
        if attribute(node, "axis", 0) not in (1, -3) or indices is None or not heads:
            return None
        in_order = np.array_equal(indices, np.repeat(np.arange(heads), indices.size // heads))
        return operand(node) if in_order else None
    copier = produced_by(_before_steps(operand(node), steps), "Expand", "Tile") if op_of(node) == "Reshape" else None
    opener = copier and produced_by(_before_steps(operand(copier), steps), "Unsqueeze", "Reshape")
    if copier is None or opener is None or (sizes := _four_sizes(operand(opener))) is None:
        return None
    if not same_sizes(symbolic_sizes(opener.outputs[0]), [*sizes[:2], 1, *sizes[2:]]):
        return None
    # If the new axis alone accounts for the growth in heads, no other axis grew.
    copies, heads = _copies(copier), fixed_size(node.outputs[0], 1)
    return operand(opener) if copies and isinstance(sizes[1], int) and heads == copies * sizes[1] else None


def _copies(copier: ir.Node) -> int | None:
    """The size that axis 2 of five gets. TorchScript hides it behind a Where that turns each -1 into 1."""
    if rank(copier.outputs[0]) == 5 and (size := fixed_size(copier.outputs[0], 2)):
        return size
    shape = operand(copier, 1)
    if (where := produced_by(shape, "Where")) is not None:
        equal, shape = produced_by(where.inputs[0], "Equal"), operand(where, 2)
        marks = array_of(equal.inputs[1]) if equal is not None and equal.inputs[0] is shape else None
        if marks is None or (marks != -1).any():
            return None
    if (flattened := produced_by(shape, "Reshape")) is not None:
        shape = operand(flattened)
    parts = () if (joined := produced_by(shape, "Concat")) is None else joined.inputs
    if len(parts) != 5 or any(part is None or dims(part) != [1] for part in parts):
        return None
    return int(scalar_of(parts[2]) or 0) or None


class DecomposedRotary(NamedTuple):
    """x * cos + concat(-x2, x1) * sin for the halves of x, with no pair on the way.

    Both halves of a head have the same angles, and so have all heads.
    """

    source: ir.Value
    cos: ir.Value
    sin: ir.Value


def decomposed_rotary(last: ir.Node) -> DecomposedRotary | None:
    products = [node for value in last.inputs if (node := produced_by(value, "Mul"))] if op_of(last) == "Add" else []
    for straight, crossed in (products, products[::-1]) if len(products) == 2 else ():
        for side in (0, 1):
            source, sin = _half_turned(operand(crossed, side)), operand(crossed, 1 - side)
            if source is None or source not in straight.inputs:
                continue
            if not same_sizes(symbolic_sizes(source), symbolic_sizes(last.outputs[0])):
                continue
            cos = operand(straight, int(straight.inputs[0] is source))
            if all(_fits_heads(table, source) and _has_equal_halves(table) for table in (cos, sin)):
                return DecomposedRotary(source, cos, sin)
    return None


def _half_turned(value: ir.Value) -> ir.Value | None:
    """x, where the value is concat(-x2, x1)."""
    joined = produced_by(value, "Concat")
    if joined is None or len(joined.inputs) != 2 or rank(value) != 4 or attribute(joined, "axis") not in (3, -1):
        return None
    negated = produced_by(joined.inputs[0], "Neg")
    source = negated and _halved(operand(negated), 1)
    return source if source is _halved(operand(joined, 1), 0) else None


def _halved(value: ir.Value, which: int) -> ir.Value | None:
    """The tensor of whose last axis a value is the first or the second half."""
    node = produced_by(value, "Slice", "Split")
    if node is None or rank(value) != 4 or (before := _four_sizes(operand(node))) is None:
        return None
    if not (half := fixed_size(value, -1)) or before[3] != 2 * half:
        return None
    if op_of(node) == "Split":
        return operand(node) if len(node.outputs) == 2 and node.outputs[which] is value else None
    starts, _, axes, strides = (array_of(optional_operand(node, index)) for index in range(1, 5))
    if starts is None or axes is None or axes.tolist() not in ([3], [-1]):
        return None
    forward = optional_operand(node, 4) is None or (strides is not None and strides.tolist() == [1])
    return operand(node) if forward and starts.item() in ((0,), (half, -half))[which] else None


def _fits_heads(table: ir.Value, source: ir.Value) -> bool:
    return fixed_size(table, -1) == fixed_size(source, -1) and symbolic_sizes(table)[-3:-2] in ([], [1])


def _has_equal_halves(table: ir.Value) -> bool:
    """Along its last axis."""
    if (array := values_of(table)) is not None:
        half = array.shape[-1] // 2 if array.ndim else 0
        return half > 0 and np.array_equal(array[..., :half], array[..., half:])
    if (node := table.producer()) is None or not (count := rank(table)) or not node.inputs:
        return False
    op, width = op_of(node), fixed_size(table, -1)
    if op == "Concat":
        twice = len(node.inputs) == 2 and node.inputs[0] is node.inputs[1]
        return twice and attribute(node, "axis") in (-1, count - 1)
    if op == "Gather":
        keeps_rows = attribute(node, "axis", 0) == 0 and (rank(operand(node)) or 0) > 1
    else:
        keeps_rows = op in ("Unsqueeze", "Squeeze", "Reshape", "Expand") or treats_all_alike(node)
        keeps_rows = keeps_rows and width is not None and fixed_size(operand(node), -1) == width
    return keeps_rows and _has_equal_halves(operand(node))


def split_into_heads(value: ir.Value) -> ir.Value | None:
    """The same features with their heads on axis 1, if nothing else reads them."""
    parted = sole_reader(value, "Reshape")
    moved = parted and sole_reader(parted.outputs[0], "Transpose")
    if parted is None or moved is None or list(attribute(moved, "perm", ())) != [0, 2, 1, 3] or rank(value) != 3:
        return None
    result = moved.outputs[0]
    if not fixed_size(result, 1) or not fixed_size(result, 3) or len(value.uses()) + len(parted.outputs[0].uses()) > 2:
        return None
    return result if same_sizes(symbolic_sizes(value)[:2], symbolic_sizes(parted.outputs[0])[:2]) else None
