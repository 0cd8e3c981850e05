"""State the padding of a window, for consumers that work it out otherwise than ONNX Runtime, or count it wrongly."""

import onnx_ir as ir

from requant.graph.nodes import attribute, dims, name_of, nodes_of, op_of, operand, static_shape
from requant.ops.geometry import Window
from requant.passes.decompose.expansion import Expansion
from requant.passes.job import Job


def state_transposed_padding(job: Job) -> None:
    """What SAME crops from a ConvTranspose does not depend on the size of its input."""
    for node in nodes_of(job.model, "ConvTranspose"):
        if static_shape(operand(node, 1)) is None or (window := Window.of(node)).explicit:
            continue
        spans = zip(window.reaches, window.output_padding, window.strides, strict=True)
        totals = [reach + extra - stride for reach, extra, stride in spans]
        if window.output_shape is None:
            totals = [max(total, 0) for total in totals]
        elif (shape := dims(operand(node))) and None not in shape[2:]:
            sizes = zip(totals, shape[2:], window.strides, window.output_shape, strict=True)
            totals = [total + (size or 0) * stride - wanted for total, size, stride, wanted in sizes]
        else:
            continue
        if min(totals) >= 0:
            fronts, backs = zip(*map(window.split, totals), strict=True)
            edit = job.editor.exact("explicit-padding", node)
            edit.set_attributes(node, auto_pad=None, output_shape=None, pads=[*fronts, *backs])


def counts_padding(node: ir.Node) -> bool:
    window = Window.of(node)
    return window.counts_padding and (window.same is not None or any(window.pads))


def drop_ceil_mode(job: Job, node: ir.Node) -> None:
    """Give a pool the same windows at every size with more padding behind, which an average does not count."""
    count = len((window := Window.of(node)).kernel)
    if not window.ceil_mode or attribute(node, "auto_pad", "NOTSET") != "NOTSET" or not window.dense:
        return
    edit, fronts, backs = job.editor.exact("explicit-padding", node), window.pads[:count], window.pads[count:]
    ends = [
        min(back + stride, size) - 1 for back, stride, size in zip(backs, window.strides, window.kernel, strict=True)
    ]
    if op_of(node) == "AveragePool" and counts_padding(node):
        edit.set_input(node, 0, Expansion(edit, node, name_of(node)).Pad(operand(node), [0, 0, *fronts, 0, 0, *backs]))
        fronts, ends = [0] * count, [end - back for end, back in zip(ends, backs, strict=True)]
    edit.set_attributes(node, ceil_mode=None, count_include_pad=None, pads=[*fronts, *ends])


def trim_overhanging_windows(job: Job) -> None:
    """ONNX Runtime gives one output for a pool's window that is longer than its padded input. Other runtimes refuse
    such a window, so drop the taps that lie past the end."""
    for node in nodes_of(job.model, "AveragePool", "MaxPool"):
        window, shape = Window.of(node), dims(operand(node))
        if shape is None or not window.explicit:
            continue
        kernel, strides, pads = list(window.kernel), list(window.strides), list(window.pads)
        for axis, size in enumerate(shape[2:]):
            front, back = window.padding(axis, 0)
            if not size or not 0 < window.reaches[axis] - (front + size + back) < strides[axis]:
                continue
            back = back if window.counts_padding else 0
            taps = (front + size + back - 1) // window.dilations[axis] + 1
            if taps > max(front, back):  # ONNX Runtime wants less padding than taps
                kernel[axis], strides[axis], pads[axis + len(kernel)] = taps, front + size + back, back
        if kernel != window.kernel:
            edit = job.editor.exact("explicit-padding", node, "its window is longer than its input")
            edit.set_attributes(node, auto_pad=None, kernel_shape=kernel, strides=strides, pads=pads)
