"""Where MatMulNBits is slower than floats, run its products on the kernel for int8 weights."""

import numpy as np

from requant.graph.constants import Stored
from requant.graph.lower import parameters
from requant.graph.nodes import CONTRIB, name_of
from requant.grid import INT8
from requant.kernels.layer import layers_of
from requant.passes.job import Job
from requant.passes.quantize.weight_grids import channel_peaks, symmetric_grid
from requant.record import RewriteName


def unpack_products(job: Job) -> None:
    """The weights get one scale for each column, and the kernel measures and rounds its input."""
    for layer in () if job.target.packed_weights or job.editor.options.standard_ops else layers_of(job.model, "MatMul"):
        stored = layer.stored
        if stored is None or len(stored.shape) != 2 or stored.grid.scale.dtype != np.float32 or layer.input_grid:
            continue
        if not (stored.grid.block_size or stored.grid.storage.bits < 8):
            continue
        if edit := job.editor.lossy(RewriteName.ROUND_INPUTS, layer.node, "with its weights as int8", allow=""):
            grid = symmetric_grid(channel_peaks(stored.values(), 1), INT8, 1, stored.grid.scale.dtype)
            hint, result = name_of(layer.weight), layer.node.outputs[0]
            codes = edit.constant(Stored.rounding(stored.as_floats(), grid).tensor, f"{hint}_int8")
            job.layers.decide(layer, None)
            kernel = edit.at(layer.node)[f"{CONTRIB}.DynamicQuantizeMatMul"]
            edit.rebuild(layer.node, kernel(layer.input, codes, *parameters(edit, grid, hint), like=result))
