"""Grids on which a masked slot gets no attention, whatever the scores are and whatever the samples held."""

import numpy as np
import onnx_ir as ir

from requant.analysis.demands import demand_on
from requant.decoders.mask_ranges import FILL, attention_masks, masked_spans, open_part
from requant.decoders.masks import Mask
from requant.decoders.positions import Extent
from requant.graph.constants import is_constant, values_of
from requant.graph.lifted import Origin, grid_of
from requant.graph.nodes import name_of, op_of, operand
from requant.grid import Interval
from requant.passes.job import Job
from requant.passes.legalize.edges import round_edge
from requant.passes.quantize.fill import usual_storage
from requant.passes.quantize.proved import proved_grid, wanted_among

_UNIT = Interval(0.0, 1.0)


def grid_masks(job: Job) -> None:
    """Runs after calibration, since how low a fill must lie depends on the grids of the scores."""
    if not (masks := attention_masks(job.model)):
        return
    storage = usual_storage(job)
    spans = masked_spans(job.model, masks, storage.bits, _measured_open_parts(job, masks))
    # With no samples, a Softmax that stays in float would only lose by a grid.
    softmaxes = (node for mask in masks for node in mask.softmaxes if job.calibrates or spans[operand(node)].finite)
    spans.update({node.outputs[0]: _UNIT for node in softmaxes})
    grids = {value: proved_grid(job, value, Extent(span), storage) for value, span in spans.items()}
    wanted = wanted_among(job, [value for value, grid in grids.items() if grid is not None])
    for mask in (mask for mask in masks if mask.reader.outputs[0] in wanted):
        index, grid = mask.index, grids[mask.fill]
        if op_of(mask.reader) == "Mul":  # a hair above 0, times the fill, would mask an open slot
            index = 1 - index
            grid = proved_grid(job, operand(mask.reader, index), Extent(_UNIT), storage)
            grid = grid and grid.but(scale=1.0)
        elif is_constant(mask.fill) or grid_of(mask.fill) is None:
            continue
        if grid is not None and (edit := job.editor.lossy("mask-grid", mask.reader, grid, allow="calibrate")):
            round_edge(edit, mask.reader, index, grid, Origin("mask"))
    for value in wanted:
        if (grid := grids[value]) and (edit := job.editor.lossy("mask-grid", value, grid, allow="calibrate")):
            edit.pair_for_all(value, grid, Origin("mask"))


def _measured_open_parts(job: Job, masks: list[Mask]) -> dict[ir.Value, Interval]:
    """A mask that the caller fills may also hold a bias for the open slots."""
    spans = {mask.fill: Interval(0.0, 0.0) for mask in masks if mask.fill.is_graph_input() and job.samples is not None}
    for feed in (job.samples or ()) if spans else ():
        spans = {value: span.hull(open_part(feed[name_of(value)])) for value, span in spans.items()}
    return spans


def shorten_fills(job: Job) -> None:
    """A whole number times a fill saturates the grid after it, and does so with a far smaller fill too."""
    for mask in attention_masks(job.model):
        if (low := _saturating_fill(mask)) is not None:
            fill = np.asarray(values_of(mask.fill))
            edit = job.editor.exact("shrink-mask", mask.reader, f"the fill becomes {low:g}")
            edit.set_constant(mask.reader, mask.index, np.where(fill <= FILL, low, fill).astype(fill.dtype))


def _saturating_fill(mask: Mask) -> float | None:
    if op_of(mask.reader) != "Mul" or not is_constant(mask.fill):
        return None
    before, after = grid_of(mask.reader.inputs[1 - mask.index]), demand_on(mask.reader.outputs[0])
    if before is None or after is None or not before.per_tensor or before.step != 1:
        return None
    return -Interval(*after.grid.bounds).magnitude
