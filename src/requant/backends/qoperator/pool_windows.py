"""Keep ONNX Runtime's integer AveragePool from the windows that it cannot do.

It refuses a `dilations` attribute, and where padding counts, it also counts what `ceil_mode` adds beyond the padding.
"""

from __future__ import annotations

import onnx_ir as ir

from requant.graph.editor import Editor
from requant.graph.nodes import attribute, dims, nodes_of, operand


def drop_idle_pool_attributes(editor: Editor) -> None:
    edit = editor.respell()
    for node in nodes_of(editor.model, "AveragePool"):
        if set(attribute(node, "dilations", ())) == {1}:
            edit.set_attributes(node, dilations=None)
        if attribute(node, "ceil_mode") and _is_explicit(node) and not any(attribute(node, "pads", ())):
            edit.set_attributes(node, count_include_pad=None)


def has_integer_pool(node: ir.Node) -> bool:
    counts_overhang = attribute(node, "ceil_mode") and attribute(node, "count_include_pad") and _may_overhang(node)
    return "dilations" not in node.attributes and not counts_overhang


def _is_explicit(node: ir.Node) -> bool:
    return attribute(node, "auto_pad", "NOTSET") in ("NOTSET", "VALID")


def _may_overhang(node: ir.Node) -> bool:
    kernel, sizes = attribute(node, "kernel_shape"), dims(operand(node))
    if sizes is None or not _is_explicit(node):
        return True
    count = len(kernel)
    strides, pads = attribute(node, "strides", [1] * count), attribute(node, "pads", [0] * 2 * count)
    axes = zip(sizes[2:], kernel, strides, pads[:count], pads[count:], strict=True)
    return any(step > 1 and (not n or (n + front + back - width) % step) for n, width, step, front, back in axes)
