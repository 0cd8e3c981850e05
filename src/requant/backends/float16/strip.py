"""Take out the 16-bit pairs. A pair rounds and clamps, and the clamp stays unless it is proved idle."""

import numpy as np
import onnx_ir as ir

from requant.backends.float16.analysis.bounds import Bounds
from requant.backends.float16.analysis.ops import STRIPPED
from requant.backends.float16.analysis.weights import Weights
from requant.graph.edit import Edit
from requant.graph.lifted import PAIR, node_grid
from requant.graph.nodes import dims, nodes_of, operand, produced_by, sole_reader
from requant.grid import Array, Grid, Interval
from requant.passes.job import Job


def strip_pairs(job: Job, weights: Weights) -> None:
    """Each pair becomes a clamp or an Identity under its own name, so that it can be checked against the pair."""
    bounds = Bounds(job.model, weights)
    pairs = [pair for pair in nodes_of(job.model, PAIR) if node_grid(pair).storage.bits > 8]
    for pair, span in [(pair, bounds.proved(operand(pair))) for pair in pairs]:
        grid, source = node_grid(pair), operand(pair)
        limits = _limits(grid, source)
        if limits is None:
            continue
        low, high = _needed(limits, span, grid.step)
        detail = "its clamp is idle" if low is None and high is None else "its clamp stays"
        edit = job.editor.lossy("strip-pair", pair, detail, allow="")
        assert edit is not None
        result = _clamp(edit, pair, low, high)
        result.meta[STRIPPED] = grid
        edit.rebuild(pair, result)


def _limits(grid: Grid, source: ir.Value) -> tuple[Array, Array] | None:
    """The lowest and the highest value of each channel, laid out to broadcast."""
    sizes = dims(source)
    if grid.axis is not None and (sizes is None or (grid.block_size and sizes[grid.axis] is None)):
        return None
    with np.errstate(over="ignore"):
        ends = [((code - grid.zero_point).astype(np.float32) * grid.scale) for code in (grid.qmin, grid.qmax)]
        low, high = (np.asarray(pick(*ends)).astype(grid.scale.dtype) for pick in (np.minimum, np.maximum))
    shape = [size or 1 for size in sizes or ()]
    return grid.spread(low, shape), grid.spread(high, shape)


def _needed(limits: tuple[Array, Array], span: Interval, step: float) -> tuple[Array | None, Array | None]:
    """A limit that is passed by less than a step is as good as idle, unless it is the zero of a Relu."""
    low, high = (limit.astype(np.float64) for limit in limits)
    idle_low = (span.low >= np.where(low == 0, 0, low - step)).all()
    idle_high = (span.high <= np.where(high == 0, 0, high + step)).all()
    return None if idle_low else limits[0], None if idle_high else limits[1]


def _clamp(edit: Edit, pair: ir.Node, low: Array | None, high: Array | None) -> ir.Value:
    source, result = operand(pair), pair.outputs[0]
    if low is None and high is None:
        return edit.at(pair).Identity(source, like=result)
    if not node_grid(pair).per_tensor:
        for op, limit in (("Max", low), ("Min", high)):
            if limit is not None:
                source = edit.at(pair)[op](source, limit, like=result)
        return source
    relu = produced_by(source, "Relu")
    if relu is not None and sole_reader(source) is pair and low is None and high is not None and high >= 0:
        source, low = operand(relu), np.zeros_like(high)
    return edit.at(pair).Clip(source, *([low] if high is None else [low, high]), like=result)
