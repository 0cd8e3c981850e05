"""The op table. A new op is one row in the file of its kind, and one test."""

from collections.abc import Container

import onnx_ir as ir

from requant.graph.nodes import op_of, operand
from requant.ops import arithmetic, dimensions, movement, scaling, selection
from requant.ops.rule import OPAQUE, Kind, Link, Rule, Scaling, Table, Trait
from requant.ops.scaling import Affine, affine_of
from requant.ops.selection import clamp_limits

__all__ = [
    "TABLE",
    "Affine",
    "Kind",
    "Link",
    "Rule",
    "Scaling",
    "Trait",
    "affine_of",
    "before_moves",
    "clamp_limits",
    "has_trait",
    "ops_with",
    "picks_by_element",
    "rule_of",
]

TABLE: Table = {**movement.TABLE, **selection.TABLE, **scaling.TABLE, **arithmetic.TABLE}


def rule_of(node: ir.Node) -> Rule:
    for rule in TABLE.get(op_of(node), ()):
        if rule.when(node):
            return rule
    return OPAQUE


def has_trait(node: ir.Node, trait: Trait) -> bool:
    """Whether the node's op has any of these traits."""
    rules = TABLE.get(op_of(node))
    return rules is not None and bool(rules[0].traits & trait)


def ops_with(trait: Trait) -> list[str]:
    return [op for op, rules in TABLE.items() if rules[0].traits & trait]


def picks_by_element(node: ir.Node) -> bool:
    """Whether each output element is one of the elements that several inputs broadcast to its place."""
    rule = rule_of(node)
    return rule.commutes and rule.links is dimensions.broadcast and rule.data != (0,)


def before_moves(
    value: ir.Value, kinds: Container[Kind] = (Kind.MOVE, Kind.JOIN, Kind.SELECT), depth: int = 8
) -> ir.Value:
    """Where a value's elements come from, through the first inputs of up to `depth` ops of these kinds."""
    while depth and (node := value.producer()) is not None and rule_of(node).kind in kinds:
        value, depth = operand(node), depth - 1
    return value
