"""Translate every dialect to standard ops between Q and DQ. Values that remain keep their names."""

from collections.abc import Callable

import onnx_ir as ir

from requant.frontend.dialects.attention import ATTENTION
from requant.frontend.dialects.dynamic import DYNAMIC
from requant.frontend.dialects.experts import EXPERTS
from requant.frontend.dialects.fused import FUSED
from requant.frontend.dialects.operators import OPERATORS
from requant.frontend.dialects.packed import PACKED
from requant.frontend.dialects.reader import Unreadable
from requant.frontend.dialects.rotary import ROTARY
from requant.frontend.dialects.rounding import RoundingReader, spells_rounding
from requant.frontend.inference import infer_operators
from requant.frontend.normalize import flatten, freeze_weights, normalize
from requant.graph.edit import copy_of
from requant.graph.editor import Editor
from requant.graph.lower import lower
from requant.graph.nodes import name_of, nodes_of, op_of, producer_of
from requant.graph.shapes import infer_shapes
from requant.ops.qoperators import is_layer
from requant.options import Options
from requant.record import Report, RewriteName

FUSED_OPS = {**FUSED, **ROTARY, **ATTENTION}
READERS = {**OPERATORS, **DYNAMIC, **PACKED, **EXPERTS, **FUSED_OPS}

Keeps = Callable[[ir.Node], bool]
"""Whether a node is in the best form for its target already."""


def standardize(model: ir.Model, keeps: Keeps, options: Options, report: Report) -> ir.Model:
    """A copy with inferred shapes, or the model itself if it has nothing to translate. Shapes must be inferred."""
    rounds = spells_rounding(model)
    if not rounds and not model.functions and all(map(keeps, nodes_of(model, *READERS))):
        return model
    flatten(copy := copy_of(model))
    editor = Editor(copy, options, Report())
    freeze_weights(editor)
    RoundingReader(editor).run()
    normalize(editor)
    # A reader may need a shape that inference finds only once the ops before it are standard.
    while _read_ops(editor, keeps) and not all(map(keeps, nodes_of(copy, *READERS))):
        infer_shapes(copy)
    report.withheld += editor.report.withheld
    if not editor.report.rewrites:
        model.meta["unread"] = copy.meta.get("unread", {})
        return model
    report.rewrites += editor.report.rewrites
    report.findings += editor.report.findings
    lower(editor.respell(), contrib=True)
    infer_shapes(copy)
    infer_operators(copy)
    return copy


def why_unread(model: ir.Model, node: ir.Node) -> str | None:
    reason: str | None = model.meta.get("unread", {}).get(node.name)
    return reason


def _read_ops(editor: Editor, keeps: Keeps) -> bool:
    """Tells whether any was read."""
    edit, count = editor.respell(), len(editor.report.rewrites)
    unread = editor.model.meta["unread"] = {}
    old_nodes = set(nodes_of(editor.model))
    for node in [node for node in nodes_of(editor.model, *READERS) if not keeps(node)]:
        try:
            replacements = READERS[op_of(node)](edit.at(node, hint=name_of(node)), node)
        except Unreadable as error:
            unread[node.name] = str(error)
            continue
        except (AssertionError, IndexError, TypeError, ValueError, ZeroDivisionError):
            unread[node.name] = "its inputs or attributes do not fit each other"
            continue
        if editor.bounded(RewriteName.READ_OPERATOR, node, node.op_type) is None:
            unread[node.name] = "`--exact` refuses the standard ops, which round differently"
            continue
        heir, name = _heir(next(iter(replacements.values())), old_nodes), node.name
        for old, new in replacements.items():
            new.type, new.shape = old.type or new.type, old.shape
            edit.supersede(old, new)
        old_nodes.update(map(producer_of, replacements.values()))
        heir.name = name
    edit.prune_all()
    return len(editor.report.rewrites) > count


def _heir(result: ir.Value, old: set[ir.Node]) -> ir.Node:
    """The new node that takes the old one's name: its first layer, or else its last op that computes.
    Those that lead to the result count as `old` from now on."""
    nodes = [producer_of(result)]
    for each in nodes:
        nodes += [before for before in each.predecessors() if before not in old and before not in nodes]
    old.update(nodes)
    layers = [each for each in nodes if is_layer(each.op_type)]
    return layers[-1] if layers else next(each for each in nodes if each.op_type != "QuantizeLinear")
