"""Keep the output of a strided Conv from being a single column.

With AVX-512, OpenVINO reads the wrong rows for such an output, if each group has one input channel and the rows have a
stride of 1. The Conv gets one more column, which is cut off again.
"""

from functools import partial

import onnx_ir as ir

from requant.graph.lifted import BARRIER
from requant.graph.nodes import attribute, dims, nodes_of, operand, static_shape
from requant.ops.geometry import Window
from requant.passes.decompose.expansion import Expansion, Results, expand
from requant.passes.job import Job


def widen_single_columns(job: Job) -> None:
    for node in filter(_is_at_risk, nodes_of(job.model, "Conv")):
        if edit := job.editor.bounded("spare-column", node):  # the reference may add its floats in another order
            expand(edit, node, partial(_widened, node))


def _is_at_risk(node: ir.Node) -> bool:
    weights, groups = static_shape(operand(node, 1)), attribute(node, "group", 1)
    if weights is None or len(weights) < 4 or weights[1] != 1 or weights[0] == groups > 1:  # depthwise is right
        return False
    *_, down, across = Window.of(node).strides
    return down == 1 < across and (dims(node.outputs[0]) or [None])[-1] in (None, 1)


def _widened(node: ir.Node, at: Expansion) -> Results:
    window, source, attributes = Window.of(node), operand(node), dict(node.attributes)
    if window.explicit:
        pads = [*window.pads[:-1], window.pads[-1] + window.strides[-1]]
        attributes.pop("auto_pad", None)
        attributes["pads"] = ir.AttrInt64s("pads", pads)
    else:  # a whole stride more leaves SAME padding as it is
        padded = at.Pad(source, [0] * (2 * len(window.kernel) + 3) + [window.strides[-1]])
        source = at.edit.at(node)[BARRIER](padded, like=padded)  # or OpenVINO folds the Pad in, and forgets SAME
    return [at.Slice(at.Conv(source, *node.inputs[1:], **attributes), [0], [-1], [-1])]
