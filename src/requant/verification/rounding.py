"""Hold lossy passes to what they claim: they round, and change nothing else.

No run can tell their faults from their loss, so the lifted graphs before and after are compared edge by edge.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from requant.analysis.dynamic import MEASURES, unrounded
from requant.graph.constants import is_constant, stored_of, tensor_of, values_of
from requant.graph.lifted import PAIR, node_grid, origin_of
from requant.graph.nodes import LIFTED, fixed_values, name_of, nodes_of, op_of, operand, produced_by
from requant.record import RegionCheck, Rewrite, RewriteName


class _Edge(NamedTuple):
    source: ir.Value
    pairs: list[ir.Node]

    @staticmethod
    def to(value: ir.Value) -> "_Edge":
        pairs = []
        while not is_constant(value):
            if (node := produced_by(value, PAIR, "Identity")) is not None:
                pairs += [node] * (node.op_type == PAIR)
                value = operand(node)
            elif (source := unrounded(value)) is not None:
                value = source
            else:
                break
        return _Edge(value, pairs)


def more_than_rounding(before: ir.Model, after: ir.Model, lossy: Sequence[Rewrite]) -> Iterator[RegionCheck]:
    """A failed check for each node that changed in a way that these rewrites do not record."""
    recorded = {grid for rewrite in lossy for grid in (rewrite.before, rewrite.after)}
    replaced = {
        rewrite.node for rewrite in lossy if rewrite.name in (RewriteName.ROUND_INPUTS, RewriteName.DROP_DYNAMIC)
    }
    twins, fixed = {node.name: node for node in nodes_of(after)}, fixed_values(after)

    constant = fixed_values(before)

    def faults(old: ir.Value | None, new: ir.Value | None, reader: ir.Node | None) -> Iterator[str]:
        if old is None or new is None:
            yield from ["an input came or went"] * (old is not new)
            return
        was, now = _Edge.to(old), _Edge.to(new)
        if is_constant(was.source) and is_constant(now.source):
            if not _only_rounded(was.source, now.source, reader):
                yield f"`{old.name}` changed by more than rounding"
        elif was.source.name != now.source.name and not (is_constant(was.source) and now.source in fixed):
            yield f"it reads `{now.source.name}` in the place of `{was.source.name}`"
        stated = {node_grid(pair) for pair in was.pairs if origin_of(pair).how not in ("calibrated", "forward")}
        olds, news = set(map(node_grid, was.pairs)), set(map(node_grid, now.pairs))
        for grid in (news - olds) | (stated - news):
            if grid not in recorded:
                yield f"`{old.name}` {'gained' if grid in news else 'lost'} a Q/DQ pair ({grid}) with no record of it"

    for node in nodes_of(before):
        if node.domain == LIFTED or node.op_type in ("Identity", MEASURES) or node.name in replaced:
            continue
        twin = twins.get(node.name)
        if twin is None and constant.issuperset(node.outputs):
            continue  # its readers tell
        if twin is None or _spelling(twin) != _spelling(node):
            found = iter(["the node was removed or changed"])
        else:
            found = (fault for pair in zip(node.inputs, twin.inputs, strict=True) for fault in faults(*pair, node))
        if fault := next(found, ""):
            yield _failed(node.outputs[0], node, fault)
    for old, new in zip(before.graph.outputs, after.graph.outputs, strict=True):
        maker = _Edge.to(old).source.producer() or old.producer()
        if maker is not None and (fault := next(faults(old, new, None), "")):
            yield _failed(old, maker, fault)


def _failed(value: ir.Value, node: ir.Node, fault: str) -> RegionCheck:
    return RegionCheck(
        name_of(value), name_of(node), node.op_type, False, -math.inf, detail=f"in a lossy pass, {fault}"
    )


def _spelling(node: ir.Node) -> object:
    plain = {name: attr.value for name, attr in node.attributes.items() if attr.type != ir.AttributeType.GRAPH}
    return op_of(node), len(node.inputs), plain


def _only_rounded(old: ir.Value, new: ir.Value, reader: ir.Node | None) -> bool:
    was, now = stored_of(old), stored_of(new)
    if was is not None and now is not None and was.tensor is now.tensor and was.grid == now.grid:
        return True
    if was is None and now is None and tensor_of(old) is tensor_of(new):
        return True
    wanted, given = np.asarray(values_of(old)), np.asarray(values_of(new))
    if now is None or wanted.shape != given.shape:
        return np.array_equal(wanted, given)
    if op_of(reader) == "Add" and given.any():  # it may be cut where it only saturates the sum
        wanted = np.clip(wanted, given.min(), given.max())
    steps = np.abs(now.grid.spread(now.grid.scale, given.shape))
    return bool((np.abs(now.grid.round(wanted) - given) <= steps / 2).all())
