"""A factor and an offset for each channel, on codes: a depthwise convolution of one tap."""

import numpy as np
import onnx_ir as ir

from requant.graph.nodes import operand
from requant.grid import INT8, Grid
from requant.ops import Affine
from requant.ops.depthwise import scaling_layer
from requant.program.layout import View, channels_last
from requant.program.lower.translation import Translation
from requant.program.lower.weights import coded, own_weight_type
from requant.program.ops import Conv, Kind, Window
from requant.program.sizes import product

_KIND = Kind.DEPTHWISE_CONV


def scaled_codes(t: Translation, node: ir.Node, affine: Affine) -> View | None:
    """The affine map of the node's first input, on the grid that follows the node. Channels lie on axis 1."""
    grid, view = t.plan(_KIND, operand(node)), t.view(operand(node))
    source = view.tensor.grid
    if grid is None or source is None or (affine.axis is not None and not t.job.target.per_channel_weights):
        return None
    # Half a count is the error of the bias. Where a channel was flattened, a count is larger but the bias is whole.
    tamed, steps = _flattened(affine, source, grid) if grid.storage.bits == 8 else (affine, 1.0)
    layer, storage = scaling_layer(tamed, 4, source, grid, steps), own_weight_type(t, grid.storage)
    if layer is None or not t.job.editor.bounded("bias-to-int32", node):
        return None
    order = view.order if affine.axis is None else channels_last(view.rank)
    x = t.place(t.operand(operand(node), grid), order)
    channels = x.shape[-1] if x.shape and isinstance(x.shape[-1], int) else 1
    codes, scales, counts = (np.broadcast_to(part.ravel(), channels) for part in layer)
    weight = Grid.of(storage, scales, 0 if storage.signed else 128, 3)
    given = coded(t, source.step, grid, lambda: codes.astype(np.int16).reshape(1, 1, 1, -1), weight, counts, _KIND)
    rows = x.shape[:-1] if x.shape[-1:] == (channels,) else x.shape
    image = t.reshape(x, (*rows, channels) if len(rows) == 3 else (1, 1, product(rows), channels))
    y = t.add(Conv(_KIND, Window(pads=None)), [image, given.weight, given.bias], image.shape, grid)
    return View.of(t.reshape(y, x.shape), order)


def _flattened(affine: Affine, source: Grid, result: Grid) -> tuple[Affine, float]:
    """The same codes with no channel steeper than it need be, and the most steps that one count then is.

    Where one step of the input crosses the whole result, as after a variance of 0, a single code lands inside it.
    """
    (low, high), least = result.bounds, (result.qmax - result.qmin) / INT8.highest
    steep = np.abs(affine.factor) * source.step > high - low
    pivot = source.round(((low + high) / 2 - affine.offset) / np.where(steep, affine.factor, 1)).astype(np.float64)
    steps = np.rint((affine.factor * pivot + affine.offset).clip(low, high) / result.step)
    counts = np.floor(np.abs(steps) / least)
    unit = np.where(counts > 0, np.abs(steps) / counts.clip(1), least)
    factor = np.where(steep, np.sign(affine.factor) * unit * INT8.highest * result.step / source.step, affine.factor)
    offset = np.where(steep, steps * result.step - factor * pivot, affine.offset)
    return Affine(affine.source, factor, offset, affine.axis), 2 * least
