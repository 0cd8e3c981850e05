"""Repeat the limits of a Min or Max along each row. With channels last, the kernel starts anew at every pixel."""

import numpy as np

from requant.graph.constants import array_of
from requant.graph.nodes import dims, is_float, nodes_of
from requant.passes.job import Job

_LONG_ROW = 256
"""From this many channels on, the cost of starting hardly shows."""


def lengthen_broadcasts(job: Job) -> None:
    for node in nodes_of(job.model, "Min", "Max"):
        sizes = dims(node.outputs[0]) or []
        if is_float(node.outputs[0]) or len(node.inputs) != 2 or len(sizes) != 4 or (sizes[3] or 0) < 2:
            continue
        for index, limits in enumerate(map(array_of, node.inputs)):
            by_channel = limits is not None and limits.shape[-3:] == (limits.size, 1, 1) and 1 < limits.size < _LONG_ROW
            if limits is not None and by_channel and job.choices.wants("repeat-limits", node):
                job.editor.exact("repeat-limits", node).set_constant(node, index, np.repeat(limits, sizes[3] or 1, -1))
