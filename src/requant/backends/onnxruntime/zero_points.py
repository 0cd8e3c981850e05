"""Conv weights with zero points. The kernel takes only one, and is a fifth faster with none."""

import numpy as np
import onnx_ir as ir

from requant.graph.constants import Stored
from requant.graph.lifted import Origin, grid_after
from requant.graph.nodes import rank, sizes_of
from requant.grid import INT8
from requant.kernels.layer import layers_of
from requant.passes.job import Job
from requant.targets.target import middle_code


def center_weights(job: Job) -> None:
    """Only the channels that reach further than int8 does from the zero point are rounded again."""
    for layer in layers_of(job.model, "Conv") if not job.target.saturating_pairs else ():
        if (stored := layer.stored) is None or stored.grid.storage.bits != 8:
            continue
        if not stored.grid.stable or (stored.grid.zero_point == middle_code(stored.grid.storage)).all():
            continue
        if (cause := job.why_float(layer)) and cause.code != "weight-zero-points":
            continue
        rows = layer.by_channel(stored.centered())
        excess = np.maximum(rows.max(1) / INT8.highest, rows.min(1) / INT8.lowest).clip(1)
        if (excess > 1).any() and (
            edit := job.editor.lossy("regrid", layer.node, "weights, to no zero point", allow="regrid")
        ):
            grid = stored.grid.but(storage=INT8, scale=stored.grid.scale * excess, zero_point=0, axis=0)
            edit.set_constant(layer.node, 1, Stored.rounding(stored.as_floats(), grid))


def halve_wide_weights(job: Job) -> None:
    """Less their own zero points, weights need nine bits. They are the sum of two int8 halves, on the input twice."""
    for layer in layers_of(job.model, "Conv"):
        stored, grid = layer.stored, layer.input_grid
        if stored is None or grid is None or not np.ptp(stored.grid.zero_point) or layer.groups > 1:
            continue
        finding = job.why_float(layer)
        if finding is None or finding.code != "weight-zero-points" or grid_after(layer.output) is None:
            continue
        if not rank(layer.input) or (edit := job.editor.bounded("halve-weights", layer.node)) is None:
            continue
        centered = stored.centered()
        # Two halves reach -256 but only 254, so a channel that needs 255 gives its sign to its scale.
        signs = np.where(centered.reshape(len(centered), -1).max(1) > 2 * INT8.highest, -1, 1)
        centered = centered * stored.grid.spread(signs, stored.shape)
        halves = np.concatenate([centered // 2, centered - centered // 2], axis=1).astype(np.int8)
        weight_grid = stored.grid.but(storage=INT8, scale=stored.grid.scale * signs, zero_point=0)
        batch, _, *spatial = sizes_of(layer.input)
        twice = edit.at(layer.node).Concat(layer.input, layer.input, shape=[batch, halves.shape[1], *spatial], axis=1)
        edit.set_input(layer.node, 0, edit.pair(twice, grid.full, Origin("target", layer.name)))
        edit.set_constant(layer.node, 1, Stored(ir.Tensor(halves), weight_grid))
