"""The op table. A new op is one row in the file of its kind, and one test."""

from __future__ import annotations

import onnx_ir as ir

from requant.graph.nodes import op_of
from requant.ops import arithmetic, movement, scaling, selection
from requant.ops.rule import Kind, Link, Rule, Scaling, Table
from requant.ops.scaling import Affine, affine_of
from requant.ops.selection import clamp_limits

__all__ = ["TABLE", "Affine", "Kind", "Link", "Rule", "Scaling", "affine_of", "clamp_limits", "rule_of"]

TABLE: Table = {**movement.TABLE, **selection.TABLE, **scaling.TABLE, **arithmetic.TABLE}
_UNKNOWN = Rule(Kind.OPAQUE, data=None)


def rule_of(node: ir.Node) -> Rule:
    for rule in TABLE.get(op_of(node), ()):
        if rule.when(node):
            return rule
    return _UNKNOWN
