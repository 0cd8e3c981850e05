"""Follow one input through the arithmetic on it, to where it meets activations. `Roles` is the way to ask."""

import enum
import math
from collections.abc import Container
from dataclasses import dataclass, field

import onnx_ir as ir

from requant.decoders.attention import FUSED, attended_keys, is_product, moves_values
from requant.graph.nodes import CONTRIB, SIZE_OPS, attribute, bodies, dims, is_float, op_of, operand, rank
from requant.ops import Trait, has_trait

WAVES = ("Sin", "Cos")
_TABLE_AXES = {"Gather": "axis", f"{CONTRIB}.GatherBlockQuantized": "gather_axis"}
_POSITION_SLOTS = {
    "RotaryEmbedding": (3,),
    f"{CONTRIB}.RotaryEmbedding": (1,),
    f"{CONTRIB}.EmbedLayerNormalization": (8,),
    "ScatterND": (1,),
    "ScatterElements": (1,),
    "TensorScatter": (2,),
    **{op: slots.positions for op, slots in FUSED.items()},
}
_EMBED_LAYER = f"{CONTRIB}.EmbedLayerNormalization"
_EMBED_LAYER_MASK = 7
_SEQUENCE_LENGTHS = 4
"""The input of a recurrent op that holds them."""


class Use(enum.Flag):
    NONE = 0
    LOOKUP = enum.auto()
    """It picks rows of a table of floats."""
    POSITION = enum.auto()
    """It becomes an angle, or says where rows are written."""
    BOUND = enum.auto()
    """It is compared with a count, or ends a Range or a recurrent layer's sequence."""
    DIVISOR = enum.auto()
    GATE = enum.auto()
    """Arithmetic on it is added to attention scores, or chooses among them."""
    BIAS = enum.auto()
    """It is added to attention scores as it is."""
    WEIGHT = enum.auto()
    """It multiplies activations."""
    TOTAL = enum.auto()
    """It is summed along an axis."""
    FEATURE = enum.auto()
    """A layer reads it."""
    BRANCH = enum.auto()


@dataclass
class Uses:
    kinds: Use = Use.NONE
    table: tuple[int, int] = (0, 0)
    """The elements and the rows of the largest table that it picks from."""
    keys: list[ir.Value] = field(default_factory=list)
    """Of each attention that it masks."""

    def has(self, kinds: Use) -> bool:
        """Whether the input has any of these uses."""
        return bool(self.kinds & kinds)


def uses_of(source: ir.Value, activations: Container[ir.Value]) -> Uses:
    """`activations` are the values that hold the model's data."""
    uses, derived, pending = Uses(), {source}, [source]
    copies = {source}
    for value in pending:
        for node, index in value.uses():
            others = [each for each in node.inputs if each is not None and each not in derived]
            if (kind := _ending(node, index, others, activations, uses)) is not None:
                masks = kind == Use.GATE and value in copies and is_float(source) and op_of(node) != "Where"
                uses.kinds |= Use.BIAS if masks else kind
                continue
            if has_trait(node, Trait.COMPARES) and not is_float(value) and any(map(_is_count, others)):
                uses.kinds |= Use.BOUND
            if value in copies and (moves_values(node) or op_of(node) == "Add"):
                copies.update(node.outputs)
            pending += (new := [each for each in node.outputs if each not in derived])
            derived.update(new)
    return uses


def _ending(
    node: ir.Node, index: int, others: list[ir.Value], activations: Container[ir.Value], uses: Uses
) -> Use | None:
    """The use that this reader makes of the input, or None if it only computes on it. Tables and keys go to `uses`."""
    op, value = op_of(node), operand(node, index)
    if op in SIZE_OPS:
        return Use.NONE
    if bodies(node):
        return Use.BRANCH if op == "If" else Use.NONE
    if op in WAVES or index in _POSITION_SLOTS.get(op, ()):
        return Use.POSITION
    if (op in _TABLE_AXES and index == 1 and _is_table(node)) or (op == _EMBED_LAYER and index == 0):
        sizes = [size or 0 for size in dims(operand(node, 2 * (op == _EMBED_LAYER))) or [0]]
        uses.table = max(
            uses.table, (math.prod(sizes), sizes[attribute(node, _TABLE_AXES.get(op, ""), 0) % len(sizes)])
        )
        return Use.LOOKUP
    if op == "Range" or (has_trait(node, Trait.RECURRENT) and index == _SEQUENCE_LENGTHS):
        return Use.BOUND
    if op in ("ReduceSum", "CumSum"):
        return Use.TOTAL
    if (fused := FUSED.get(op)) is not None and index in fused.masks:
        uses.keys.append(node.inputs[fused.keys] or operand(node))
        return Use.GATE
    if op == _EMBED_LAYER:
        return Use.GATE if index == _EMBED_LAYER_MASK else Use.NONE
    if is_product(node) and not _is_outer_product(node):
        return Use.FEATURE
    if not any(each in activations and is_float(each) for each in others):
        return None
    if op in ("Add", "Sum", "Where") and (keys := list(attended_keys(node.outputs[0], activations))):
        uses.keys += keys
        return Use.GATE
    return (
        Use.WEIGHT if op in ("Mul", "Where") else Use.DIVISOR if op == "Div" and value is node.inputs[1] else Use.NONE
    )


def _is_table(gather: ir.Node) -> bool:
    table = operand(gather)
    return op_of(gather) != "Gather" or is_float(table) or (rank(table) or 0) > 1


def _is_outer_product(node: ir.Node) -> bool:
    """Some exporters multiply positions by frequencies in a MatMul over one element."""
    return op_of(node) in ("MatMul", "Einsum") and (op_of(node) == "Einsum" or (dims(operand(node)) or [0])[-1] == 1)


def _is_count(value: ir.Value) -> bool:
    """True for 0, 1, 2 and on: a Range, or a constant with several entries."""
    while (node := value.producer()) is not None and moves_values(node):
        value = operand(node)
    return op_of(node) == "Range" or math.prod(size or 2 for size in dims(value) or ()) > 1
