"""Quantize tensors from a scale table. A grid that the model states is never replaced."""

import difflib
import math
from collections import defaultdict
from collections.abc import Iterable

import onnx_ir as ir

from requant.analysis.downstream_tolerance import downstream_tolerance
from requant.analysis.ranges import Ranges
from requant.analysis.unquantized import is_unquantized, leaders_of, tensors_to_quantize, unquantized_tensors
from requant.graph.constants import Stored, is_constant, tensor_of
from requant.graph.lifted import Origin
from requant.graph.names import values_by_name
from requant.graph.nodes import dims, is_float, name_of, op_of
from requant.grid import Grid, Interval, grid_for_range
from requant.kernels.layer import LAYER_OPS, Layer
from requant.passes.job import Job, ProposedGrid
from requant.passes.quantize.fill import usual_storage
from requant.record import Finding, RewriteName
from requant.tables import Encoding, Unusable, holds_signed_maxima, read_table

_MOST_NAMED = 10
_PADDLE_TWIN = ".quantized.dequantized"
"""Paddle lists each tensor again, as it is after rounding."""


def apply_encodings(job: Job) -> None:
    """Encodings are part of the model's function, as training saw it, so the target's wishes do not count."""
    values = values_by_name(job.model)
    encodings = {values[n]: e for n, e in job.scales.items() if isinstance(e, Encoding) and n in values}
    for value, encoding in encodings.items():
        if (tensor := tensor_of(value)) is not None and is_float(value):
            _round_constant(job, value, tensor, encoding)
    for value, encoding in encodings.items():
        grid = _fitted(job, value, encoding, None) if is_unquantized(value) else None
        if grid is not None and (edit := job.editor.lossy(RewriteName.SCALE_TABLE, value, grid, allow="")):
            edit.pair_for_all(value, grid, Origin("table"))


def _round_constant(job: Job, value: ir.Value, tensor: ir.TensorProtocol, encoding: Encoding) -> None:
    """Channels lie where a layer has them, and otherwise on the one axis that is as long."""
    fitting = [axis for axis, size in enumerate(dims(value) or ()) if size == encoding.grid.scale.size]
    for node, index in value.uses():
        weighs = op_of(node) in LAYER_OPS and index == 1
        grid = _fitted(job, value, encoding, Layer(node).weight_axis if weighs else next(iter(fitting), None))
        if grid is not None and (edit := job.editor.lossy(RewriteName.SCALE_TABLE, value, grid, allow="")):
            edit.set_constant(node, index, Stored.rounding(tensor, grid))
            job.unused_scales.pop(name_of(value), None)


def propose_table_ranges(job: Job) -> None:
    """A range becomes a grid where the target gains from one, there or through data movement."""
    leaders = leaders_of(unquantized_tensors(job.model))
    wanted = {
        leaders[tensor] for tensor in tensors_to_quantize(job.model, job.support, ports=job.editor.options.integer_io)
    }
    ranges, storage = Ranges(job.model), usual_storage(job)
    for value, leader in leaders.items():
        span = job.scales.get(name_of(value))
        if not isinstance(span, Interval) or value.dtype is None:
            continue
        span = span.clamped(ranges[value]).clamped(downstream_tolerance(value, ranges).window)
        grid = grid_for_range(span, storage, symmetric=job.target.symmetric(storage), real=value.dtype.numpy())
        if leader not in wanted:
            job.unused_scales[name_of(value)] = (
                f"a Q/DQ pair there would put no layer on {job.target.name}'s integer kernels"
            )
        elif not grid.stable:
            job.unused_scales[name_of(value)] = f"its type cannot be quantized as {grid}"
        else:
            job.proposed[value] = ProposedGrid(grid, "table")
    _report_unused(job)


def _fitted(job: Job, value: ir.Value, encoding: Encoding, channel_axis: int | None) -> Grid | None:
    """The encoding's grid in the tensor's type, if it suits the tensor's shape."""
    assert value.dtype is not None
    grid, sizes = encoding.grid, dims(value) or []
    axis = grid.axis if encoding.has_axis else channel_axis
    fits = grid.per_tensor
    if not fits and axis is not None and -len(sizes) <= axis < len(sizes):
        axis %= len(sizes)
        blocks = [*sizes[:axis], math.ceil((sizes[axis] or 0) / (grid.block_size or 1)), *sizes[axis + 1 :]]
        fits = list(grid.scale.shape) == (blocks if grid.block_size else [sizes[axis]])
    scale, codes = grid.scale.astype(value.dtype.numpy()), (grid.qmin, grid.qmax)
    grid = Grid.of(grid.storage, scale, grid.zero_point, axis, grid.block_size, codes) if fits else grid
    if not fits or not grid.stable:
        job.unused_scales[name_of(value)] = "its encoding does not fit its shape or type"
        return None
    return grid


def read_scale_table(job: Job) -> None:
    """Names that earlier rewrites did away with are still the model's."""
    assert job.editor.options.scales is not None
    job.scales.update(read_table(job.editor.options.scales))
    if holds_signed_maxima(job.editor.options.scales):
        message = "the scale table has no minima, so a tensor that reaches further below zero than above is clipped"
        remedy = "give the calibration.json that was written with it"
        job.editor.find(Finding("one-sided-table", "warning", message, help=remedy))
    values, ever = values_by_name(job.model), job.editor.used_names
    for name in [name for name in job.scales if name.endswith(_PADDLE_TWIN) and name not in ever]:
        job.scales.setdefault(name.removesuffix(_PADDLE_TWIN), job.scales.pop(name))
    for name, entry in job.scales.items():
        value = values.get(name)
        if isinstance(entry, Unusable) and name in ever:
            job.unused_scales[name] = entry.reason
        elif value is not None and not is_float(value):
            job.unused_scales[name] = "it is not a float tensor"
        elif value is not None and is_constant(value):
            job.unused_scales[name] = "a constant takes only an encoding, and only if it is stored as floats"
        elif name in ever and (value is None or not is_unquantized(value)):
            job.unused_scales[name] = "the model gives it a scale, or it needs none"
    if unknown := [name for name in job.scales if name not in ever]:
        floats = [name for name, value in values.items() if is_float(value)]
        notes = [_with_near_matches(name, floats) for name in unknown[:_MOST_NAMED]]
        notes += [f"and {len(unknown) - _MOST_NAMED} more"] * (len(unknown) > _MOST_NAMED)
        message = f"{len(unknown)} of the scale table's {len(job.scales)} names are not tensors of the model"
        remedy = "correct the names, or measure the table on this very export"
        job.editor.find(Finding("unknown-tensor", "warning", message, notes=tuple(notes), help=remedy))


def _report_unused(job: Job) -> None:
    by_reason: dict[str, list[str]] = defaultdict(list)
    for name, reason in job.unused_scales.items():
        by_reason[reason].append(name)
    if by_reason:
        notes = tuple(f"{_listed(names)}: {reason}" for reason, names in by_reason.items())
        message = f"{len(job.unused_scales)} of the scale table's {len(job.scales)} entries were not used"
        job.editor.find(Finding("unused-range", "note", message, notes=notes))


def _with_near_matches(name: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(name, list(known), n=3)
    return f"`{name}`: did you mean {' or '.join(f'`{one}`' for one in nearest)}?" if nearest else f"`{name}`"


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(f"`{name}`" for name in names[:3]) + more
