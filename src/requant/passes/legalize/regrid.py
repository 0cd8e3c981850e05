"""Replace the activation grids that a target cannot take."""

import onnx_ir as ir

from requant.execution.observe import observe
from requant.graph.editor import GridChange
from requant.graph.lifted import PAIR, Origin, node_grid, origin_of
from requant.graph.nodes import name_of, nodes_of, operand
from requant.grid import STORAGES, Grid, Interval, grid_for_range
from requant.passes.job import Job
from requant.targets import Target
from requant.targets.target import middle_code


def recenter_activations(job: Job) -> None:
    for pair in _misfits(job):
        if (new := _recentered(old := node_grid(pair), job.target)) is not None:
            job.editor.exact("activation-type", pair, f"{old.storage} to {new.storage}").set_grid(pair, new)


def regrid_activations(job: Job) -> None:
    pairs = _misfits(job)
    idle = _idle_clamps(job, pairs) if "regrid" in job.editor.options.allow else set()
    for pair in pairs:
        new = _refitted(old := node_grid(pair), job.target, keep_clamp=pair not in idle)
        allow = "" if origin_of(pair).how in ("calibrated", "table") else "regrid"
        if new.stable and (edit := job.editor.lossy("regrid", pair, GridChange(old, new), allow=allow)):
            edit.set_grid(pair, new)
            if origin_of(pair).how == "stated":
                pair.meta["origin"] = Origin("target")
        elif name_of(pair) in job.editor.exact_only:
            job.unfitted.add(name_of(pair))


def _misfits(job: Job) -> list[ir.Node]:
    grids = {
        pair: node_grid(pair) for pair in nodes_of(job.model, PAIR) if not job.target.takes_activation(node_grid(pair))
    }
    return [pair for pair, grid in grids.items() if grid.stable and grid.storage.name not in job.target.emulated_types]


def _recentered(grid: Grid, target: Target) -> Grid | None:
    """The same points around a zero point in the middle, if the codes in use fit there."""
    storage = target.activation_storage(grid.storage)
    if storage is None or not grid.per_tensor:
        return None
    moved = grid.shifted(storage, middle_code(storage) - int(grid.zero_point))
    return moved if storage.lowest <= moved.qmin and moved.qmax <= storage.highest else None


def _refitted(grid: Grid, target: Target, *, keep_clamp: bool) -> Grid:
    """A grid over the same range. A symmetric one reaches further, but the old ends may have been a Relu."""
    choices = [STORAGES[name] for name in target.activation_types]
    storage = target.activation_storage(grid.storage) or max(choices, key=lambda one: one.bits)
    span = Interval(*grid.bounds)
    fitted = grid_for_range(span, storage, symmetric=target.symmetric(storage), real=grid.scale.dtype)
    low, high = (int(code) for code in fitted.quantize(span))
    near = (storage.highest - storage.lowest) // 100
    low = low if keep_clamp and low > storage.lowest + near else storage.lowest
    high = high if keep_clamp and high < storage.highest - near else storage.highest
    return fitted.but(codes=(low, high))


def _idle_clamps(job: Job, pairs: list[ir.Node]) -> set[ir.Node]:
    """The pairs that no sample passes the ends of by more than a fiftieth of the range, unless an end is zero."""
    idle = {pair for pair in pairs if pair.graph is job.model.graph and all(node_grid(pair).bounds)}
    if job.samples is None or not idle:
        return set()
    for tensors in observe(job.model, [operand(pair) for pair in pairs if pair in idle], job.samples):
        for pair in list(idle):
            (low, high), array = node_grid(pair).bounds, tensors[name_of(operand(pair))]
            if max(low - array.min(initial=0), array.max(initial=0) - high) > (high - low) / 50:
                idle.remove(pair)
    return idle
