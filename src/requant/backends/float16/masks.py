"""Give attention masks a fill that float16 can hold, and add to."""

import math

import numpy as np
import onnx_ir as ir

from requant.backends.float16.analysis.extents import Extents
from requant.backends.float16.analysis.ops import STRIPPED, is_float32
from requant.backends.float16.analysis.weights import Weights
from requant.backends.float16.peaks import measure
from requant.decoders.masks import MASKING, Mask, holds_fill, masks_of
from requant.graph.constants import as_tensor, computed, is_constant, read, shape_of, stored_of, values_of
from requant.graph.edit import Edit
from requant.graph.nodes import attribute, name_of, nodes_of, op_of, operand, rank
from requant.passes.job import Job

_SILENT = 32
"""A logit this far under another gets no weight."""


def tame_infinities(job: Job, weights: Weights) -> None:
    """A quantizer may round the lowest float32 to minus infinity. Times zero that is NaN, which only pairs hide."""
    for node in nodes_of(job.model, "Mul"):
        for index, value in enumerate(node.inputs):
            if value is not None and is_float32(value) and stored_of(value) and not weights.size(value).span.finite:
                edit = job.editor.lossy("shrink-mask", node, "an infinite constant becomes finite", allow="")
                assert edit is not None
                edit.set_input(node, index, edit.constant(np.nan_to_num(np.asarray(values_of(value))), "lowest"))


def shrink_masks(job: Job, weights: Weights) -> set[ir.Value]:
    """Returns the tensors that now hold other values."""

    def is_fill(value: ir.Value) -> bool:
        low = is_float32(value) and is_constant(value) and weights.size(value).span.low <= MASKING
        return low and holds_fill(value, MASKING)

    masks = list(masks_of(job.model, is_fill))
    changed = {value for mask in masks for value in mask.path}
    if not masks:
        return changed
    fill = _fill(job, masks, changed, weights)
    shrunk: dict[ir.Value, ir.Value] = {}
    floored: set[ir.Node] = set()
    for mask in masks:
        edit = job.editor.lossy("shrink-mask", mask.reader, f"the fill becomes {fill:g}", allow="")
        assert edit is not None
        for softmax in mask.softmaxes:
            if softmax not in floored and _may_hide_a_row(mask, softmax):
                floored.add(softmax)
                _level(edit, softmax, fill)
        if mask.fill not in shrunk:
            shrunk[mask.fill] = _refilled(edit, mask.fill, fill)
        edit.set_input(mask.reader, mask.index, shrunk[mask.fill])
        for value in mask.path:  # a grid that was made for the old fill no longer tells a size
            grid = value.meta.get(STRIPPED)
            if grid is not None and grid.bounds[0] <= MASKING:
                del value.meta[STRIPPED]
    return changed


def _fill(job: Job, masks: list[Mask], changed: set[ir.Value], weights: Weights) -> float:
    """A quarter of the range, so that two masks can be summed; lower only if the logits need it."""
    constants = {mask.fill for mask in masks}
    logits = list(dict.fromkeys(v for mask in masks for v in mask.logits if v not in changed and v not in constants))
    extents = Extents(job.model, measure(job.model, logits, job.samples), weights)
    largest = max((min(extents[value].top, extents[value].likely * 2) for value in logits), default=0.0)
    needed = 2.0 ** math.ceil(math.log2(4 * (largest + _SILENT)))
    return max(-max(needed, 2.0 ** round(math.log2(job.editor.options.float16_limit / 4))), MASKING)


def _refilled(edit: Edit, constant: ir.Value, fill: float) -> ir.Value:
    tensor = as_tensor(constant)
    assert tensor is not None
    shrunk = computed(lambda: np.maximum(read(tensor), np.float32(fill)), np.float32, shape_of(tensor))
    return edit.constant(shrunk, f"{name_of(constant)}_shrunk")


def _may_hide_a_row(mask: Mask, softmax: ir.Node) -> bool:
    """Whether the fill may be added to every logit of a row."""
    if not any(op_of(value.producer()) in ("Add", "Sum") for value in mask.path):
        return False
    last_axis = attribute(softmax, "axis", -1) in (-1, (rank(operand(softmax)) or 0) - 1)
    if operand(softmax) is not mask.reader.outputs[0] or not last_axis or not is_constant(mask.fill):
        return True
    return bool(np.atleast_1d(np.asarray(values_of(mask.fill)) <= MASKING).all(-1).any())


def _level(edit: Edit, softmax: ir.Node, fill: float) -> None:
    """The lowest float32 swallows the logits, so a row that is masked throughout gets equal weights. Keep that."""
    logits = operand(softmax)
    edit.set_input(softmax, 0, edit.at(softmax).Clip(logits, fill / 2, like=logits))
