"""Make a HardSwish or Gelu that an exporter spelled out one node, before its parts are given grids."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from requant.graph.constants import is_constant
from requant.graph.editor import GridChange
from requant.graph.lifted import PAIR, grid_after, grid_of, node_grid
from requant.graph.nodes import CONTRIB, nodes_of, op_of, operand, readers
from requant.graph.opset import opset_of
from requant.kernels.table import Table
from requant.ops.patterns import DecomposedActivation, decomposed_activation
from requant.passes.job import Job

_HARD_SWISH_FROM, _GELU_FROM = 14, 20
_MOST_STEPS = 4
"""Grids inside that move the result further are part of the function, and not its rounding."""


def _decomposed(job: Job) -> Iterator[tuple[ir.Node, DecomposedActivation, list[ir.Node]]]:
    """The spelled-out activations, each with its last node and, in running order, the nodes before that which nothing
    else reads."""
    for last in nodes_of(job.model, "Mul", "Div"):
        found = decomposed_activation(last)
        if found is None or found.op in ("Swish", "TanhGelu") or last.graph is not job.model.graph:
            continue
        inner = list(dict.fromkeys(_leading_to(last, found.source)))[:-1]
        results = [node.outputs[0] for node in inner]
        if all(set(readers(value)) <= {*inner, last} and not value.is_graph_output() for value in results):
            yield last, found, inner


def _leading_to(node: ir.Node, source: ir.Value) -> Iterator[ir.Node]:
    for value in node.inputs:
        if value is not None and value is not source and not is_constant(value) and (maker := value.producer()):
            yield from () if value is _unrounded(source) else _leading_to(maker, source)
    yield node


def _unrounded(value: ir.Value) -> ir.Value:
    maker = value.producer()
    return _unrounded(operand(maker)) if maker is not None and op_of(maker) == PAIR else value


def unround_activations(job: Job) -> None:
    """Drop the pairs inside, as a quantizer puts one after every node."""
    for last, found, inner in _decomposed(job):
        before, after = grid_of(found.source), grid_after(last.outputs[0])
        pairs = [node for node in inner if op_of(node) == PAIR]
        if not pairs or before is None or after is None or not all(g.per_tensor and g.stable for g in (before, after)):
            continue
        if not all(node_grid(pair).per_tensor for pair in pairs) or any(_reads_more(n, found, inner) for n in inner):
            continue
        x = before.dequantize(np.arange(before.qmin, before.qmax + 1))
        table, opset = Table(found.source, [*inner, last]), opset_of(job.model)
        stated, smooth = table.estimate(x, opset), table.estimate(x, opset, rounding=False)
        if np.abs(after.round(stated) - after.round(smooth)).max() > _MOST_STEPS * after.step * 1.001:
            continue
        for pair in pairs:
            if edit := job.editor.lossy(
                "regrid", pair, GridChange(node_grid(pair), wording=f"{{}}, in a {found.op}"), allow="regrid"
            ):
                edit.replace(pair.outputs[0], operand(pair))


def _reads_more(node: ir.Node, found: DecomposedActivation, inner: list[ir.Node]) -> bool:
    """As a second pair on the unrounded source does."""
    return any(v and v is not found.source and not is_constant(v) and v.producer() not in inner for v in node.inputs)


def join_activations(job: Job) -> None:
    for last, found, _ in _decomposed(job):
        if found.whole and (edit := job.editor.bounded("replace-op", last, f"a spelled-out {found.op}")):
            op = f"{CONTRIB}.Gelu" if found.op == "Gelu" and opset_of(job.model) < _GELU_FROM else found.op
            if found.op == "HardSwish":  # opset 14 only adds to 13
                job.model.opset_imports[""] = max(opset_of(job.model), _HARD_SWISH_FROM)
            edit.rebuild(last, edit.at(last)[op](found.source, like=last.outputs[0]))
