"""A model's head: what follows its last layers, and decodes, joins, ranks and gathers their results."""

from collections.abc import Container, Sequence

import onnx_ir as ir

from requant.analysis.ruin import ruinous_grids
from requant.decoders.roles import WIDE_INTEGERS, Roles
from requant.execution.observe import observe
from requant.execution.session import Feed
from requant.graph.edit import Edit, copy_of
from requant.graph.lifted import PAIR, node_grid
from requant.graph.names import values_by_name
from requant.graph.nodes import attribute, is_float, is_read, name_of, needs, op_of, operand
from requant.ops import Trait, has_trait, rule_of
from requant.ops.qoperators import is_layer
from requant.passes.quantize.trial import watched_values
from requant.verification.kinds import after_decisions


def head_of(model: ir.Model) -> set[str]:
    """The tensors from which no layer is reached."""
    body: set[ir.Value] = set()
    for node in reversed(model.graph):
        if is_layer(node.op_type) or not body.isdisjoint(node.outputs):
            body.update(needs(node))
    return {name_of(value) for node in model.graph for value in node.outputs if value not in body}


def ruinous_in_head(model: ir.Model) -> set[str]:
    """The outputs of the head's pairs that the graph shows to be ruinous, even if no sample does: those that flatten
    scores beside boxes, and those that round the numbers of classes."""
    head, decided, numbers, found = head_of(model), after_decisions(model), set[ir.Value](), set[str]()
    flattening = {grid for grid, finding in ruinous_grids(model).items() if finding.code == "flattened-branch"}
    for node in (node for node in model.graph if node.outputs and node.outputs[0].name in head):
        if op_of(node) == "Cast" and operand(node) in decided and operand(node).dtype in WIDE_INTEGERS:
            numbers.update(node.outputs)
        elif op_of(node) == PAIR:
            numbers.update(node.outputs if operand(node) in numbers else ())
            if node_grid(node) in flattening or (operand(node) in numbers and node_grid(node).step != 1):
                found.add(name_of(node.outputs[0]))
        elif rule_of(node).commutes and any(value in numbers for _, value in rule_of(node).data_inputs(node)):
            numbers.update(filter(is_float, node.outputs))
    return found


def with_fixed_decisions(
    model: ir.Model, rounded: Container[str], feeds: Sequence[Feed]
) -> tuple[ir.Model, Sequence[Feed]]:
    """Any noise can reorder a ranking, so what follows it cannot be compared. This copy is fed the indices that the
    model itself picks, and also gives the scores that were ranked. If none of the `rounded` tensors follows a
    decision, it is the model itself."""
    decided = after_decisions(model)
    decisions = [node for node in model.graph if has_trait(node, Trait.DECISION)]
    if not decisions or not any(value.name in rounded for value in decided) or Roles(model).states:
        return model, feeds
    picked = [node.outputs[-1] for node in decisions]
    longer = [{**feed, **picks} for feed, picks in zip(feeds, observe(model, picked, feeds), strict=True)]
    edit, values = Edit(copy := copy_of(model)), values_by_name(copy)
    scores = [value for node in decisions for value in needs(node) if is_float(value) and value.producer()]
    edit.expose(values[name_of(x)] for x in dict.fromkeys([*watched_values(model), *scores, *model.graph.outputs]))
    for value in (values[name_of(each)] for each in picked):
        if (node := value.producer()) is None or node.graph is None:
            continue
        copy.graph.inputs.append(given := ir.Value(name=edit.names.value("picked"), type=value.type, shape=value.shape))
        if op_of(node) == "TopK" and is_read(best := node.outputs[0]):
            axis = attribute(node, "axis", -1)
            edit.supersede(best, edit.at(node).GatherElements(operand(node), given, axis=axis, like=best))
        edit.supersede(value, given)
    return copy, longer
