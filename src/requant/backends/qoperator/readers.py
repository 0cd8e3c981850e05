"""Let ops that need no real values read the codes."""

from __future__ import annotations

import numpy as np

from requant.analysis.integer_paths import reduced_axes
from requant.backends.qoperator.codes import coded, has_kernels
from requant.graph.editor import Editor
from requant.graph.nodes import name_of, nodes_of, operand
from requant.graph.opset import opset_of


def read_codes(editor: Editor) -> None:
    """Codes have the shape of their values, and the same order."""
    for node in nodes_of(editor.model, "Shape", "Size", "ArgMax", "ArgMin"):
        source = coded(node.inputs[0])
        if source is not None and has_kernels(source.grid):
            editor.exact("read-codes", node).set_input(node, 0, source.codes)


def spell_global_max_pools(editor: Editor) -> None:
    """ReduceMax takes integers, as GlobalMaxPool does not."""
    edit = editor.respell()
    for node in nodes_of(editor.model, "GlobalMaxPool"):
        source, result = operand(node), node.outputs[0]
        if not (axes := reduced_axes(node)):
            continue
        if opset_of(editor.model) < 18:
            largest = edit.add("ReduceMax", [source], {"axes": axes}, before=node, like=result)
        else:
            listed = edit.constant(np.array(axes, np.int64), f"{name_of(result)}_axes")
            largest = edit.add("ReduceMax", [source, listed], before=node, like=result)
        edit.rebuild(node, largest)
