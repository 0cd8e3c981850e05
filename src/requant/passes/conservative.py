"""Keep regions as the input model has them: in float, out of the reach of every pass and of the runtime's fusions."""

import difflib
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

import onnx_ir as ir

from requant.analysis.support import Cause
from requant.frontend.lift import RAW_OPS
from requant.graph.constants import is_constant, stored_of
from requant.graph.editor import Editor
from requant.graph.lifted import BARRIER, DEQUANTIZE, PAIR, keep
from requant.graph.nodes import LIFTED, bodies, fixed_values, is_float, name_of, needs, nodes_of, op_of, operand
from requant.kernels.layer import layers_of
from requant.passes.job import Job
from requant.record import RewriteName
from requant.support.errors import InputError

_CAUSE = Cause("fell-back", "its region did not verify, and keeps its original form")
_ASKED = Cause("kept-float", "`--keep-float` asks for that")


def regions_around(model: ir.Model, names: Collection[str]) -> set[str]:
    """The nodes of a lifted model that share a region with these nodes or tensors. A region reaches from pairs to
    pairs, and has those that end it."""
    fixed, found = fixed_values(model), set[ir.Node]()
    named = [node for node in model.graph if node.name in names or any(v.name in names for v in node.outputs)]
    inner = [node for node in model.graph if any(n.name in names for body in bodies(node) for n in body.all_nodes())]
    pending = [*named, *inner]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            makers = (value.producer() for value in needs(node) if value not in fixed)
            pending += [maker for maker in makers if maker is not None and op_of(maker) not in (PAIR, DEQUANTIZE)]
    found.update(
        after for node in list(found) if node.domain != LIFTED for after in node.successors() if op_of(after) == PAIR
    )
    return {name_of(each) for node in found for each in [node, *(n for body in bodies(node) for n in body.all_nodes())]}


def matching_nodes(editor: Editor) -> set[str]:
    """Those of `--keep-float`: by name, by op type, or else by glob. A node of another dialect also has the op type
    that the user's file gives it. Pairs are grids, and no nodes to the user."""
    found, model = set[str](), editor.model
    written = {each.node: each.detail for each in editor.report.rewrites if each.name == RewriteName.READ_OPERATOR}
    for pattern in editor.options.keep_float:
        nodes = [node for node in nodes_of(model) if node.domain != LIFTED]
        chosen = [node for node in nodes if pattern in (node.name, node.op_type, written.get(name_of(node)))]
        chosen = chosen or [node for node in nodes if fnmatchcase(name_of(node), pattern)]
        if not chosen:
            known = [name for node in nodes for name in (name_of(node), node.op_type)]
            raise unmatched("`--keep-float`", pattern, "node or op type", [*known, *written.values()])
        found.update(map(name_of, chosen))
    return found


def unmatched(flag: str, name: str, what: str, known: Iterable[str]) -> InputError:
    """A model has too many names to list."""
    nearest = difflib.get_close_matches(name, set(known), n=1)
    remedy = f"did you mean `{nearest[0]}`?" if nearest else "`requant inspect MODEL --json` lists the nodes"
    return InputError(f"{flag} names `{name}`, and the model has no such {what}", remedy)


def keep_nodes(job: Job, fallen: Collection[str]) -> set[str]:
    """Keep those that fell back, and those of `--keep-float`. Gives the names of the nodes and tensors that no lossy
    rewrite may touch in turn."""
    asked = matching_nodes(job.editor)
    if not (names := {*fallen, *asked}):
        return set()
    edit, fixed = job.editor.respell(), fixed_values(job.model)
    nodes = [node for node in nodes_of(job.model) if node.name in names and node.outputs[0] not in fixed]
    for layer in layers_of(job.model):
        if layer.node.name in names:
            job.layers.decide(layer, _ASKED if layer.name in asked else _CAUSE)
    inside, exact_only = {node for node in nodes if node.domain != LIFTED}, set(names)
    for node in nodes:
        for index, value in enumerate(node.inputs):
            if value is None or not is_float(value):
                continue
            if (stored := stored_of(value)) is not None:
                edit.set_constant(node, index, stored.as_floats())
            elif not is_constant(value) and not _joins(value.producer(), node, inside):
                edit.set_input(node, index, edit.at(node)[BARRIER](value, like=value))
                exact_only.add(name_of(operand(node, index)))
    for node in inside:
        keep(node)
        exact_only.update(map(name_of, node.outputs))
    return exact_only


def _joins(maker: ir.Node | None, reader: ir.Node, inside: Collection[ir.Node]) -> bool:
    """Whether an edge needs no barrier. A Q or DQ that was not lifted, as of float8, is fused like any other."""
    return maker in inside and reader in inside and op_of(maker) not in RAW_OPS and op_of(reader) not in RAW_OPS
