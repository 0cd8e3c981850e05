"""Open the Ifs that an input decides, as a merged decoder's `use_cache_branch` does, so that their bodies are cut
into regions too. Whole, a body spreads one flipped code as a deep network does."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from requant.execution.session import Feed
from requant.graph.edit import Edit, copy_of
from requant.graph.nodes import attribute, name_of, op_of, operand


def by_branch(
    reference: ir.Model, result: ir.Model, feeds: Sequence[Feed]
) -> Iterator[tuple[ir.Model, ir.Model, Sequence[Feed]]]:
    """For each way that the feeds set the flags: both models with those branches in the Ifs' place, and the feeds."""
    flags = sorted(_flags(reference) & _flags(result))
    if not flags or not all(map(_has_unique_names, (reference, result))):
        yield reference, result, feeds
        return
    groups: dict[tuple[bool, ...], list[Feed]] = defaultdict(list)
    for feed in feeds:
        groups[tuple(bool(feed[flag].all()) for flag in flags)].append(feed)
    for ways, group in groups.items():
        chosen = dict(zip(flags, ways, strict=True))
        yield _opened(reference, chosen), _opened(result, chosen), group


def _flags(model: ir.Model) -> set[str]:
    conditions = (operand(node) for node in model.graph if op_of(node) == "If")
    return {name_of(value) for value in conditions if value.is_graph_input() and not value.is_initializer()}


def _has_unique_names(model: ir.Model) -> bool:
    """Bodies may reuse each other's names, which only the two of one If can do once they are opened."""
    owned = [_names(model.graph)]
    owned += [_names(_body(node, True)) | _names(_body(node, False)) for node in model.graph if op_of(node) == "If"]
    return sum(map(len, owned)) == len(set[str]().union(*owned))


def _names(graph: ir.Graph) -> set[str]:
    return {*graph.initializers, *(value.name for node in graph for value in node.outputs if value.name)}


def _body(node: ir.Node, way: bool) -> ir.Graph:
    body: ir.Graph = attribute(node, "then_branch" if way else "else_branch")
    return body


def _opened(model: ir.Model, ways: Mapping[str, bool]) -> ir.Model:
    edit = Edit(model := copy_of(model))
    for node in [node for node in model.graph if op_of(node) == "If" and operand(node).name in ways]:
        body = _body(node, ways[name_of(operand(node))])
        results = edit.inline(node, body)
        for name in list(body.initializers):
            model.graph.initializers[name] = body.initializers.pop(name)
        copies = [edit.at(node).Identity(new, like=old) for old, new in zip(node.outputs, results, strict=True)]
        for old, new in zip(tuple(node.outputs), copies, strict=True):
            new.type = old.type or new.type  # the builder makes only tensors
            if old.name:
                edit.supersede(old, new)
    return model
