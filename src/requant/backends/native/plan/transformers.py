"""The steps of attention, of products of free sizes or with 4-bit blocks, and of rounding at run time."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from requant.backends.native.plan.copies import strides_of
from requant.backends.native.plan.layers import PANEL, PackedWeights
from requant.backends.native.plan.memory import aligned
from requant.backends.native.plan.places import Places
from requant.backends.native.plan.steps import Base, Buffer, Operand, Step, Struct, Style
from requant.program.ir import FLOAT, Operator, Tensor
from requant.program.ops import Attention, Kind, RoundBlocks, ScoreStep, Sizes
from requant.program.sizes import Size, ceil_div, flag, larger, product, smaller
from requant.program.substitute import op_as

_RUN = 1 << 14
"""The floats of one part of a step."""
_TILE = 64
"""The most queries in a tile."""
_QUERIES_IN_BAND = 8 * _TILE
_ROWS_IN_BAND = 192


def _attend(operator: Operator, places: Places, style: Style) -> Iterator[Step]:
    op, result = op_as(operator, Attention), operator.outputs[0]
    tensors, masks = operator.inputs[:3], operator.inputs[3:]
    q, k, v = ([x.shape[order.index(axis)] for axis in range(4)] for x, order in zip(tensors, op.orders, strict=True))
    units = [x.grid.step if x.grid else 1.0 for x in tensors]
    scale, steps = _score_steps(op, units[0] * units[1])
    orders = [*op.orders, (0, 2, 1, 3), *[(0, 1, 2, 3)] * len(masks)]
    fields: dict[str, Any] = {"heads": k[1], "group": q[1] // k[1], "queries": q[2], "keys": k[2], "depth": q[3]}
    fields |= {"value_depth": v[3], "scale": scale, "zeros": [int(x.grid.zero_point) if x.grid else 0 for x in tensors]}
    fields["strides"] = [_heads(x, places, order) for x, order in zip([*tensors, result, *masks], orders, strict=True)]
    fields |= {"mask_count": len(masks), "masks": list(map(places.operand, masks))}
    fields |= {"step_count": len(steps), "steps": steps, "zero_if_all_masked": op.zero_if_all_masked}
    if (grid := op.rounding) is not None:
        fields |= {"weight_factor": 1 / grid.step, "most_weight": float(grid.qmax - grid.zero_point)}
        fields["value_scale"] = grid.step * units[2]
    inputs, rows = list(map(places.operand, tensors)), fields["group"] * q[2]
    step = Step(operator.node, operator.node_type, "attend", Struct("rq_attention", fields), inputs)
    step.output, step.masks, step.images, step.rows = (
        places.operand(result),
        fields["masks"],
        result.shape[0] * k[1],
        rows,
    )
    step.band = aligned(ceil_div(rows, larger(ceil_div(rows, _QUERIES_IN_BAND), 1)), _TILE)
    keys, depth = aligned(k[2], 16), aligned(q[3], 8)
    tile_bytes = 4 * _TILE * (depth + v[3] + keys) + 8 * depth
    step.scratch_bytes = tile_bytes + keys * (4 + 2 * depth + 2 * v[3]) if style.tuned else 4 * keys
    yield step


def _heads(x: Tensor, places: Places, order: tuple[int, ...]) -> dict[str, Size]:
    """An axis of size 1 repeats."""
    strides = [stride * flag(size - 1) for size, stride in zip(x.shape, strides_of(x, places.operand(x)), strict=True)]
    return {name: strides[order.index(axis)] for axis, name in enumerate(("batch", "head", "row", "key"))}


def _score_steps(op: Attention, scale: float) -> tuple[float, list[dict[str, Any]]]:
    """A factor joins the product or the rounding before it."""
    steps: list[dict[str, Any]] = []
    for step in op.steps:
        if step.rounding or step.mask is not None:
            steps.append(_score_step(step))
        elif not steps:
            scale *= step.factor
        elif steps[-1]["kind"] == "RQ_ROUND":
            steps[-1]["value"] *= step.factor
        else:
            steps.append({"kind": "RQ_SCALE", "factor": float(step.factor)})
    return float(scale), steps


def _score_step(step: ScoreStep) -> dict[str, Any]:
    if (grid := step.rounding) is not None:
        low, high = (float(code - grid.zero_point) for code in (grid.qmin, grid.qmax))
        return {"kind": "RQ_ROUND", "factor": 1 / grid.step, "value": float(grid.step), "low": low, "high": high}
    if step.fill is None:
        return {"kind": "RQ_ADD_MASK", "mask": step.mask}
    return {"kind": "RQ_FILL", "mask": step.mask, "kept": step.kept, "value": np.float32(step.fill)}


def _measure(operator: Operator, places: Places, style: Style) -> Iterator[Step]:
    """Threads find the ranges of runs, and a second step the range of those."""
    x, node = operator.inputs[0], (operator.node, operator.node_type)
    runs = ceil_div(x.count, _RUN)
    ranges = Operand(Base.WORKSPACE, FLOAT, 8, 4, buffer=Buffer(8 * runs))
    yield Step(
        *node, "ranges", Struct("rq_axis", {"length": _RUN, "count": x.count}), [places.operand(x)], ranges, rows=runs
    )
    settings = Struct("rq_axis", {"length": 2 * runs, "count": 2 * runs})
    yield Step(*node, "measure", settings, [ranges], places.operand(operator.outputs[0]))


def _round_blocks(operator: Operator, places: Places, style: Style) -> Iterator[Step]:
    size, x = op_as(operator, RoundBlocks).size, operator.inputs[0]
    step = Step(operator.node, operator.node_type, "round_blocks", Struct("rq_axis", {"length": size}))
    step.inputs, step.output = [places.operand(x)], places.operand(operator.outputs[0])
    step.rows, step.band = x.count // size, max(_RUN // size, 1)
    yield step


def _free_product(operator: Operator, places: Places, style: Style) -> Iterator[Step]:
    (left, right), result = operator.inputs, operator.outputs[0]
    length, inner = right.shape[-2:]
    matrices = replace(places.operand(right), pitch=4 * length * inner * (product(right.shape[:-2]) != 1))
    step = Step(
        operator.node, operator.node_type, "free_product", Struct("rq_axis", {"length": length, "inner": inner})
    )
    step.inputs, step.output = [places.operand(left), matrices], places.operand(result)
    step.images, step.rows, step.band = product(result.shape[:-2]), result.shape[-2], 16
    yield step


def _write_sizes(operator: Operator, places: Places, style: Style) -> Iterator[Step]:
    values = list(op_as(operator, Sizes).values)
    settings = Struct("rq_numbers", {"length": len(values), "values": values})
    yield Step(operator.node, operator.node_type, "write_numbers", settings, [], places.operand(operator.outputs[0]))


def block_product_step(
    operator: Operator, source: Operand, target: Operand, packed: PackedWeights, style: Style
) -> Step:
    codes, *others = (x.data for x in operator.inputs[1:])
    outputs, count, half = codes.shape
    fields = {"size": 2 * half, "count": count, "codes": codes, **dict(zip(("scales", "zeros"), others, strict=False))}
    step = Step(operator.node, operator.node_type, "block_product", Struct("rq_blocks", fields), [source], target)
    step.rows, step.channels = product(operator.outputs[0].shape[:-1]), outputs
    step.band, step.share = smaller(step.rows, _ROWS_IN_BAND), min(PANEL, outputs)
    if style.tuned and step.settings:
        step.settings = packed.reserve(step, step.settings, aligned(outputs, PANEL) * count * (half + 4 * len(others)))
    return step


OWN_STEPS: dict[Kind, Callable[[Operator, Places, Style], Iterator[Step]]] = {
    Kind.ATTENTION: _attend,
    Kind.FREE_PRODUCT: _free_product,
    Kind.MEASURE: _measure,
    Kind.ROUND_BLOCKS: _round_blocks,
    Kind.SIZES: _write_sizes,
}
