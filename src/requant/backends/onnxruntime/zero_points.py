"""Run a Conv whose weight zero points differ by channel on integers, by reading its input twice.

The kernel takes one zero point. Less their own, the weights need nine bits, and so are the sum of two int8 halves.
"""

import numpy as np
import onnx_ir as ir

from requant.graph.constants import Stored
from requant.graph.lifted import Origin, grid_after
from requant.graph.nodes import rank, sizes_of
from requant.grid import INT8
from requant.ops.layers import layers_of
from requant.passes.job import Job


def halve_wide_weights(job: Job) -> None:
    for layer in layers_of(job.model, "Conv"):
        stored, grid = layer.stored, layer.input_grid
        if stored is None or grid is None or np.unique(stored.grid.zero_point).size == 1 or layer.groups > 1:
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
