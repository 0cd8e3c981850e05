"""The steps of each group: its kernel, its stages, and the blocks that they run on."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from requant.backends.native.plan.copies import copy_steps
from requant.backends.native.plan.facts import Facts
from requant.backends.native.plan.groups import Group, keeps_bytes
from requant.backends.native.plan.layers import PANEL, PackedWeights, layer_step, slides_of, window_fields
from requant.backends.native.plan.memory import assign_offsets
from requant.backends.native.plan.places import COPIES, Places, row_length
from requant.backends.native.plan.stages import stage_of, type_suffix
from requant.backends.native.plan.steps import Base, Buffer, Operand, Step, Struct, Style
from requant.backends.native.plan.transformers import OWN_STEPS, block_product_step
from requant.ops.sampling import sample_places
from requant.program.builder import around
from requant.program.footprint import products_in
from requant.program.ir import FLOAT, INDEX, Operator, Tensor
from requant.program.ops import SEGMENTS, CumSum, Kind, OnAxis, Pool, Reduce, Resize
from requant.program.sizes import Formula, flag, larger, smaller

_BLOCK_VALUES, _FIRMWARE_BLOCK_VALUES = 2048, 128
_FLOAT_BLOCK_VALUES = 12 << 10
"""Of a matrix product's floats, so that its stages find them in the cache."""
_WHOLE_ROWS = 48
_PART_VALUES = 1 << 14
_WORTH_THREADS = 40_000
"""The least work that a step shares among threads, a few microseconds. A value counts for 1, a product for 1/40."""
_ALONG_AXIS = {
    Kind.SUM: "sum",
    Kind.REDUCE_PROD: "product",
    Kind.REDUCE_MAX: "largest",
    Kind.REDUCE_MIN: "least",
    Kind.SEGMENT_SUM: "segment_sum",
    Kind.SEGMENT_PROD: "segment_product",
    Kind.SEGMENT_MAX: "segment_largest",
    Kind.SEGMENT_MIN: "segment_least",
    Kind.CUMSUM: "running_sum",
    Kind.ARG_MAX: "best_index",
    Kind.ARG_MIN: "best_index",
    Kind.TOP_K: "best_indices",
}


def steps_of(group: Group, places: Places, facts: Facts, packed: PackedWeights, style: Style) -> list[Step]:
    operator = group.first
    if group.takes_stages:
        steps = [_blocked_step(group, places, facts, packed, style, folds=True)]
        # Whether pixels can be folded may depend on a free size. Then one of two steps has no images.
        if isinstance(unfit := steps[0].unfit, Formula):
            steps.append(_blocked_step(group, places, facts, packed, style, folds=False))
            steps[0].images, steps[1].images = steps[0].images * (1 - flag(unfit)), steps[1].images * flag(unfit)
    elif operator.kind in OWN_STEPS:
        steps = list(OWN_STEPS[operator.kind](operator, places, style))
    elif operator.kind in COPIES or keeps_bytes(operator):
        steps = list(copy_steps(group, places))
    else:
        steps = list((_along_axis if operator.kind in _ALONG_AXIS else _picks)(operator, places))
    work = larger(operator.inputs[0].count, operator.outputs[0].count) * (1 + len(group.stages))
    work += products_in(operator) // 40 if operator.kind != Kind.DEPTHWISE_CONV else 0
    for step in steps:
        step.threaded = style.tuned * flag(work + 1 - _WORTH_THREADS * (1 if group.takes_stages else len(steps)))
    return steps


def _blocked_step(
    group: Group, places: Places, facts: Facts, packed: PackedWeights, style: Style, *, folds: bool
) -> Step:
    first, result = group.first, group.results[0]
    blocks = {x: Buffer(x.dtype.itemsize) for x in group.results if places.is_inner(x)}

    def operand(x: Tensor) -> Operand:
        if x not in blocks:
            return places.operand(x)
        return Operand(Base.BLOCK, x.dtype, row_length(x) * x.dtype.itemsize, x.dtype.itemsize, buffer=blocks[x])

    if group.epilogue:
        read = first.inputs[: 1 + (first.kind == Kind.MATMUL)]
        step = layer_step(
            first, group.epilogue, [*map(operand, read), operand(result)], facts, packed, style, folds=folds
        )
        step.inputs += map(operand, first.inputs[3:])
    elif first.kind == Kind.BLOCK_PRODUCT:
        step = block_product_step(first, operand(first.inputs[0]), operand(result), packed, style)
    elif isinstance(first.op, Pool):
        step = _pool(first, first.op, operand(first.inputs[0]), operand(result))
    else:
        images, rows, _ = around(result.shape, group.image_axes, len(result.shape) - 2)
        step = Step(first.node, first.node_type, images=images, rows=rows, channels=row_length(result))
    step.stages = [stage_of(stage, operand, facts.inexact) for stage in group.stages]
    if group.head is None and not group.needs_whole_rows and not group.image_axes:
        _flatten(step)
    if not (style.tuned and (group.epilogue or first.kind == Kind.BLOCK_PRODUCT)):
        most = _PART_VALUES if not blocks else _BLOCK_VALUES if style.tuned else _FIRMWARE_BLOCK_VALUES
        step.band, step.share = smaller(larger(most // larger(step.channels, 1), 1), step.rows), step.channels
    elif group.needs_whole_rows:
        step.band, step.share = smaller(step.band, _WHOLE_ROWS), step.channels
    elif result.is_float and step.stages and first.kind in (Kind.DENSE, Kind.BLOCK_PRODUCT):
        step.share = smaller(step.channels, PANEL)
        step.widest = larger(_FLOAT_BLOCK_VALUES // (PANEL * larger(step.band, 1)), 1)
    for buffer in blocks.values():
        buffer.size *= step.band * (smaller(step.channels, step.widest * step.share) if step.widest else step.channels)
    moments: list[list[Operand | None]] = [[step.output]]
    moments += [[*stage.inputs, stage.output] for stage in step.stages]
    step.scratch = assign_offsets(
        [[x.buffer for x in each if x and x.buffer and x.base is Base.BLOCK] for each in moments]
    )
    return step


def _flatten(step: Step) -> None:
    """If no operand has gaps or repeats along one axis only, each value is a row, and blocks can have any size."""
    if all(x.pitch == x.step * step.channels for x in step.operands):
        step.rows, step.channels = step.rows * step.channels, 1
        step.stages = [
            replace(
                s, inputs=[replace(x, pitch=x.step) for x in s.inputs], output=replace(s.output, pitch=s.output.step)
            )
            for s in step.stages
        ]


def _pool(operator: Operator, op: Pool, source: Operand, target: Operand) -> Step:
    x, (images, rows, columns, channels) = operator.inputs[0], operator.outputs[0].shape
    fields: dict[str, Any] = {"window": window_fields(*slides_of(operator, op))}
    if x.grid is not None:
        fields |= {"zero": int(x.grid.zero_point), "scale": x.grid.step}
    kernel, settings = op.kind.name.lower() + type_suffix(x), Struct("rq_pool", fields)
    return Step(operator.node, operator.node_type, kernel, settings, [source], target, images, rows * columns, channels)


def _along_axis(operator: Operator, places: Places) -> Iterator[Step]:
    op, x, result, segments = operator.op, operator.inputs[0], operator.outputs[-1], operator.kind in SEGMENTS.values()
    axes = op.axes if isinstance(op, Reduce) else (op.axis,) if isinstance(op, OnAxis | CumSum) else (len(x.shape) - 1,)
    rows, length, inner = around(x.shape, 0, 0) if segments else around(x.shape, axes[0], axes[-1])
    fields: dict[str, Any] = {"length": length, "inner": inner, "reverse": operator.kind == Kind.ARG_MIN}
    if isinstance(op, CumSum):
        fields |= {"exclusive": op.exclusive, "reverse": op.reverse}
    if segments or operator.kind == Kind.TOP_K:
        fields["count"] = result.shape[0 if segments else -1]
    inputs = list(map(places.operand, operator.inputs[: 1 + segments]))
    band, kernel = larger(_PART_VALUES // larger(length * inner, 1), 1), _ALONG_AXIS[operator.kind] + type_suffix(x)
    step = Step(operator.node, operator.node_type, kernel, Struct("rq_axis", fields), inputs, places.operand(result))
    yield replace(step, rows=rows, band=band)
    if operator.kind == Kind.TOP_K:
        settings, count = Struct("rq_picks", {"length": length, "bytes": x.dtype.itemsize}), result.shape[-1]
        step = replace(step, kernel="gather", settings=settings, inputs=[*inputs, places.operand(result)])
        yield replace(step, output=places.operand(operator.outputs[0]), images=rows, rows=count, band=count)


def _picks(operator: Operator, places: Places) -> Iterator[Step]:
    """A gather, or a linear resize along one axis."""
    op, x, result = operator.op, operator.inputs[0], operator.outputs[0]
    assert isinstance(op, OnAxis | Resize), f"{operator.kind} has no kernel"
    axis = op.axis if isinstance(op, OnAxis) else 1 if x.shape[1] != result.shape[1] else 2
    images, length, inner = around(x.shape, axis, axis)
    fields: dict[str, Any] = {"length": length, "bytes": inner * x.dtype.itemsize}
    if isinstance(op, Resize):
        samples = sample_places(op.placing, int(length), int(result.shape[axis])).clip(0, int(length) - 1)
        indices = Operand(Base.CONSTANT, INDEX, 0, 0, constant=np.floor(samples).astype(INDEX))
        fields["shares"] = (samples % 1).astype(FLOAT)
    else:
        indices = replace(places.operand(operator.inputs[1]), pitch=0)
    kernel, rows = ("blend", result.shape[axis]) if isinstance(op, Resize) else ("gather", operator.inputs[1].count)
    step = Step(operator.node, operator.node_type, kernel, Struct("rq_picks", fields), [places.operand(x), indices])
    yield replace(
        step, output=places.operand(result), images=images, rows=rows, band=larger(_PART_VALUES // larger(inner, 1), 1)
    )
