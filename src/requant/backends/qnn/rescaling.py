"""How a kernel turns its accumulator into codes, and the bias that makes it step where ONNX does."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from requant.graph.constants import Stored
from requant.graph.lifted import grid_after
from requant.graph.nodes import attribute, sole_reader
from requant.grid import Array, Grid
from requant.kernels.layer import Layer, layers_of
from requant.passes.job import Job
from requant.passes.layer_edits import set_bias

_FLOAT_NOISE = 5e-7
"""What a few float32 roundings leave of a number that was meant to be whole."""
_MULTIPLIER_BITS = 11
_TYPICAL_CODES = 32
"""Most values lie within about this many codes of the zero point."""


@dataclass(frozen=True)
class Rescaling:
    """A layer between two 8-bit grids. The arrays have an entry for each channel."""

    layer: Layer
    grid: Grid
    units: Array
    """The real value of one count of the accumulator."""
    bias: Array
    """In counts, and not yet rounded."""
    period: Array
    """The counts in one step of the output."""


def rescalings(job: Job) -> Iterator[Rescaling]:
    for layer in layers_of(job.model, "Conv", "ConvTranspose", "Gemm") if job.target.bias == "int32" else ():
        units, bias, source = layer.product_scales, layer.bias(), layer.input_grid
        grid = _output_grid(layer)
        if units is None or bias is None or source is None or grid is None or not (grid.per_tensor and grid.stable):
            continue
        plain = bias.ndim == 1 and np.isfinite(bias).all() and np.isfinite(units).all() and (units > 0).all()
        if plain and source.storage.bits == grid.storage.bits == 8 and grid.scale.dtype == np.float32:
            yield Rescaling(layer, grid.full, units, snapped(bias / units), snapped(grid.step / units))


def _output_grid(layer: Layer) -> Grid | None:
    relu = sole_reader(layer.output, "Relu")
    return grid_after(layer.output if relu is None else relu.outputs[0])


def fit_multipliers(job: Job) -> None:
    """Move each weight scale of a 16-bit layer, by at most 1 in 2048, to where half precision holds its multiplier.

    Older NPUs multiply the output's zero point by that rounded factor too. On a grid centred on 32768, that shifts a
    whole channel by up to 16 steps, however small its values are."""
    for layer, stored, factors in _misfits(job):
        detail = f"weight scales by up to {np.abs(factors - 1).max():.3%}"
        if edit := job.editor.lossy("fit-multiplier", layer.node, detail, allow="regrid"):
            edit.set_constant(layer.node, 1, stored.times(factors, stored.grid.axis))


def settle_weights(job: Job) -> None:
    """End the run of lossy rewrites before scales move: within one, verification lets a weight be rounded once."""
    if any(_misfits(job)):
        job.editor.respell()


def _misfits(job: Job) -> Iterator[tuple[Layer, Stored, Array]]:
    """Each with the factors that its weight scales need."""
    for layer in layers_of(job.model) if job.target.rescaling == "hexagon" else ():
        stored, source = layer.stored, layer.input_grid
        grid = grid_after(layer.node.outputs[0]) or _output_grid(layer)
        if stored is None or source is None or grid is None or layer.weight_scales is None:
            continue
        if grid.per_tensor and grid.stable and stored.grid.stable and grid.storage.bits == 16:
            units = np.frexp(stored.grid.scale.astype(np.float64) * source.step / grid.step)[0] * 2**_MULTIPLIER_BITS
            factors = np.asarray(np.rint(units) / units)
            if np.abs(factors - 1).max() > _FLOAT_NOISE:
                yield layer, stored, factors


def aim_biases(job: Job) -> None:
    """Whole counts in the bias cancel what a kernel's rounding adds or drops on average. They cost no time."""
    for rescaling in rescalings(job) if job.target.ties == "up" or job.target.rescaling != "exact" else ():
        layer = rescaling.layer
        truncates = job.target.rescaling == "hexagon" and not _on_vector_unit(layer)
        # A count of a coarser accumulator is too large a part of a step.
        counts = np.where(rescaling.period >= 2, _best_bias(rescaling, truncates), rescaling.bias)
        moved = np.abs(counts - rescaling.bias)
        detail = f"by up to {(moved / rescaling.period).max():.2g} steps"
        if moved.max() > 0.49 and (edit := job.editor.bounded("aim-bias", layer.node, detail)):
            set_bias(edit, layer, counts * rescaling.units)


def _best_bias(rescaling: Rescaling, truncates: bool) -> Array:
    """Each code begins at some sum of products, and so asks for some bias. This is the weighted median of those."""
    grid, period = rescaling.grid, rescaling.period[:, None]
    codes, zero = np.arange(1, 256), int(grid.zero_point) - grid.storage.lowest
    edges = (codes - zero - 0.5) * period
    reached = _hexagon_edges(codes, zero, period) if truncates else np.ceil(edges)
    asked = reached - np.ceil(edges - rescaling.bias[:, None])
    order = np.argsort(asked, axis=1, kind="stable")
    votes = np.exp(-np.abs(codes - zero - 0.5) / _TYPICAL_CODES)[order].cumsum(1)
    middle = (votes >= votes[:, -1:] / 2).argmax(1)
    return np.asarray(np.take_along_axis(asked, order, 1)[np.arange(len(asked)), middle])


def _hexagon_edges(codes: Array, zero: int, period: Array) -> Array:
    """The accumulator at which each code begins. The matrix unit adds the zero point in counts, drops low bits until
    8 to 16 values are left to a step, multiplies by a half-precision factor, and rounds ties up."""
    dropped = 2.0 ** (np.ceil(np.log2(period)) - 4)
    factor = (dropped / period).astype(np.float16).astype(np.float64)
    return np.asarray(np.ceil(np.ceil((codes - 0.5) / factor) * dropped) - np.rint(zero * period))


def _on_vector_unit(layer: Layer) -> bool:
    """Whether the layer runs on the vector unit, whose kernels keep the whole accumulator."""
    return layer.depthwise and list(attribute(layer.node, "strides", ())) == [2, 2]


def snapped(numbers: Array) -> Array:
    """Near halves and wholes, made exact."""
    halves = np.rint(numbers * 2) / 2
    return np.where(np.abs(numbers - halves) <= _FLOAT_NOISE * np.abs(numbers), halves, numbers)
