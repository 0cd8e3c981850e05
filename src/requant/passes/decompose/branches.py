"""An If, for a consumer that has none."""

import onnx_ir as ir

from requant.graph.constants import array_of
from requant.graph.nodes import attribute, bodies, dims, operand
from requant.passes.decompose.expansion import Expansion, Recipe, Results


def without_branches(node: ir.Node) -> Recipe | None:
    """The branch that a constant picks. Else both run, and a Where picks, if their sizes show that both can."""
    condition = array_of(operand(node))
    branches: list[ir.Graph] = [attribute(node, "then_branch"), attribute(node, "else_branch")]

    def inline(at: Expansion, body: ir.Graph) -> list[ir.Value]:
        at.made.extend(body)
        return at.edit.inline(node, body)

    def select(at: Expansion) -> Results:
        sides, chosen = [inline(at, body) for body in branches], operand(node)
        chosen = at.Squeeze(chosen) if dims(chosen) else chosen
        return [at.Where(chosen, *pair, like=pair[0]) for pair in zip(*sides, strict=True)]

    if condition is not None:
        return lambda at: inline(at, branches[0 if condition else 1])
    alike = all(a.shape == b.shape for a, b in zip(*(body.outputs for body in branches), strict=True))
    return select if alike and all(map(_always_runs, branches)) else None


def _always_runs(body: ir.Graph) -> bool:
    """A branch may be there to guard against a size or an index that its ops do not take."""
    values = [*body.outputs, *(value for node in body for value in node.outputs if value.name)]
    fixed = all((shape := dims(value)) is not None and None not in shape[1:] for value in values)
    indexed = (node for node in body if node.op_type.startswith(("Gather", "Scatter")))
    nested = (inner for node in body for inner in bodies(node))
    return fixed and all(array_of(node.inputs[1]) is not None for node in indexed) and all(map(_always_runs, nested))
