"""Fill holes from a scale table. A grid that the model states is never replaced."""

from __future__ import annotations

import difflib
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

import onnx_ir as ir

from requant.analysis.downstream_tolerance import downstream_tolerance
from requant.analysis.holes import holes_of, is_hole, leaders_of, wanted_holes
from requant.analysis.ranges import Ranges
from requant.graph.constants import Stored, is_constant, tensor_of
from requant.graph.names import values_by_name
from requant.graph.nodes import Origin, dims, is_float, name_of
from requant.grid import Grid, Interval, grid_for_range
from requant.ops.layers import layers_of
from requant.passes.job import Job
from requant.passes.layer_edits import set_weight
from requant.passes.quantize.fill import fill_holes, usual_storage
from requant.passes.simplify.fold import fold_into_layers
from requant.passes.simplify.pairs import simplify_pairs
from requant.passes.simplify.propagate import propagate
from requant.record import Finding
from requant.tables import Encoding, Entry, Unusable

_ORIGIN = Origin("table")
_MOST_NAMED = 10


class ScaleTable:
    """Applies a table in two steps, and keeps track of the entries that came to nothing."""

    def __init__(self, job: Job, entries: Mapping[str, Entry]) -> None:
        self._job, self._entries = job, entries
        self._unused: dict[str, str] = {}
        self._check_names()

    def apply_encodings(self) -> None:
        """Encodings are part of the model's function, as training saw it, so the target's wishes do not count."""
        job, values = self._job, values_by_name(self._job.model)
        encodings = {values[n]: e for n, e in self._entries.items() if isinstance(e, Encoding) and n in values}
        for layer in layers_of(job.model):
            weight, tensor = layer.weight, tensor_of(layer.weight)
            if tensor is None or weight not in encodings:
                continue
            grid = self._fitted(weight, encodings[weight], layer.weight_axis)
            if grid is not None and (edit := job.editor.lossy("scale-table", weight, str(grid), allow="")):
                set_weight(edit, layer, Stored.rounding(tensor, grid))
                self._unused.pop(name_of(weight), None)
        for value, encoding in encodings.items():
            grid = self._fitted(value, encoding, None) if is_hole(value) else None
            if grid is not None and (edit := job.editor.lossy("scale-table", value, str(grid), allow="")):
                edit.pair_for_all(value, grid, _ORIGIN)
        if encodings:
            simplify_pairs(job)
            fold_into_layers(job)
            propagate(job)

    def apply_ranges(self) -> None:
        """A range becomes a grid where the target gains from one, there or through data movement."""
        job, leaders = self._job, leaders_of(holes_of(self._job.model))
        wanted = {leaders[hole] for hole in wanted_holes(job.model, job.target, ports=job.editor.options.integer_io)}
        ranges, storage, grids = Ranges(job.model), usual_storage(job), {}
        for value, leader in leaders.items():
            span = self._entries.get(name_of(value))
            if not isinstance(span, Interval) or value.dtype is None:
                continue
            span = span.clamped(ranges[value]).clamped(downstream_tolerance(value, ranges).window)
            grid = grid_for_range(span, storage, symmetric=job.target.symmetric(storage), real=value.dtype.numpy())
            if leader not in wanted:
                self._unused[name_of(value)] = f"a grid there would put no layer on {job.target.name}'s integer kernels"
            elif not grid.stable:
                self._unused[name_of(value)] = f"its type cannot hold a grid of {grid}"
            else:
                grids[value] = grid
        fill_holes(job, grids, _ORIGIN, "scale-table", allow="")
        self._report_unused()

    def _fitted(self, value: ir.Value, encoding: Encoding, channel_axis: int | None) -> Grid | None:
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
            self._unused[name_of(value)] = "its encoding does not fit its shape or type"
            return None
        return grid

    def _check_names(self) -> None:
        """Names that earlier rewrites did away with are still the model's."""
        values, ever = values_by_name(self._job.model), self._job.editor.respell().names.value.taken
        for name, entry in self._entries.items():
            value = values.get(name)
            if isinstance(entry, Unusable) and name in ever:
                self._unused[name] = entry.reason
            elif value is not None and not is_float(value):
                self._unused[name] = "it is not a float tensor"
            elif value is not None and is_constant(value):
                self._unused[name] = "of constants, only a layer's float weights take an entry, and only an encoding"
            elif name in ever and (value is None or not is_hole(value)):
                self._unused[name] = "the model gives it a grid, or it needs none"
        if unknown := [name for name in self._entries if name not in ever]:
            floats = [name for name, value in values.items() if is_float(value)]
            notes = [_with_near_matches(name, floats) for name in unknown[:_MOST_NAMED]]
            notes += [f"and {len(unknown) - _MOST_NAMED} more"] * (len(unknown) > _MOST_NAMED)
            message = f"{len(unknown)} of the scale table's {len(self._entries)} names are not tensors of the model"
            remedy = "correct the names, or measure the table on this very export"
            self._job.editor.find(Finding("unknown-tensor", "warning", message, notes=tuple(notes), help=remedy))

    def _report_unused(self) -> None:
        by_reason: dict[str, list[str]] = defaultdict(list)
        for name, reason in self._unused.items():
            by_reason[reason].append(name)
        if by_reason:
            notes = tuple(f"{_listed(names)}: {reason}" for reason, names in by_reason.items())
            message = f"{len(self._unused)} of the scale table's {len(self._entries)} entries were not used"
            self._job.editor.find(Finding("unused-range", "note", message, notes=notes))


def _with_near_matches(name: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(name, list(known), n=3)
    return f"`{name}`: did you mean {' or '.join(f'`{one}`' for one in nearest)}?" if nearest else f"`{name}`"


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(f"`{name}`" for name in names[:3]) + more
