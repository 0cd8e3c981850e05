"""Arm's int8 kernels add two products in 16 bits, where -128 * -128 twice wraps around.

Depthwise Convs do so on every core, and the other layers on those without dot-product instructions, such as the
Cortex-A53 and A72. Kernels with uint8 weights are right everywhere.
"""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from requant.backends.backend import OnnxArtifact
from requant.execution import ort
from requant.frontend.dialects import standardize
from requant.frontend.opening import lift_model, open_model
from requant.graph.constants import stored_of
from requant.graph.edit import Edit
from requant.graph.lifted import PAIR, Origin, grid_of, node_grid, origin_of
from requant.graph.nodes import name_of, operand, produced_by, producer_of, readers, sole_reader
from requant.grid import INT8, UINT8, Grid
from requant.kernels.layer import Layer, layers_of
from requant.options import Options
from requant.passes.job import Job
from requant.record import RegionCheck, Report, Verification
from requant.support.errors import RunError

if TYPE_CHECKING:
    from requant.verification.baseline import Baseline


def can_wrap(layer: Layer) -> bool:
    """For an integer layer. Any two weights of a channel count as neighbours, and any input as possible."""
    weights, stored = grid_of(layer.weight), layer.stored
    if weights is None or weights.storage != INT8:
        return False
    if stored is None:
        return True
    lowest = stored.codes() == INT8.lowest
    counts = layer.by_channel(lowest).sum(1) if layer.weight_axis is not None else lowest.sum(-min(lowest.ndim, 2))
    return bool(counts.max(initial=0) > 1)


def prevent_wrapping(job: Job) -> None:
    for layer in layers_of(job.model) if job.target.wrapping_pairs else ():
        if job.layers.is_integer(layer.node) and can_wrap(layer):
            _unsign_layer(job, layer)


def _unsign_layer(job: Job, layer: Layer) -> None:
    """Run a layer on uint8, between two shifts of the codes."""
    edit = job.editor.exact("avoid-wrapping", layer.node)
    for index in (0, 1):
        value = operand(layer.node, index)
        if (stored := stored_of(value)) is not None:
            edit.set_constant(layer.node, index, stored.retyped(UINT8))
        elif (grid := grid_of(value)) is not None and grid.storage == INT8:
            _unsign_input(edit, layer, index, grid)
    if (pair := sole_reader(layer.output, PAIR)) is not None and node_grid(pair).storage == INT8:
        if readers(pair.outputs[0]):
            edit.set_input(pair, 0, edit.pair(layer.output, _unsigned(node_grid(pair).full), origin_of(pair)))
            producer_of(operand(pair)).meta["inner"] = True
        else:
            edit.set_grid(pair, _unsigned(node_grid(pair)))


def _unsign_input(edit: Edit, layer: Layer, index: int, grid: Grid) -> None:
    """A pair that only this layer reads, and that no integer op writes, can take the other type itself."""
    value = operand(layer.node, index)
    pair = produced_by(value, PAIR) if sole_reader(value) else None
    if pair is not None and not any(
        grid_of(each) for maker in pair.predecessors() for each in [*maker.inputs, operand(pair)]
    ):
        edit.set_grid(pair, _unsigned(grid))
    else:
        edit.set_input(layer.node, index, edit.pair(value, _unsigned(grid.full), Origin("target", layer.name)))


def _unsigned(grid: Grid) -> Grid:
    return grid.shifted(UINT8, -INT8.lowest)


@dataclass(frozen=True)
class ArmArtifact(OnnxArtifact):
    """On another CPU the kernels do not wrap, so their model is asked."""

    integer_layers: Container[str]

    def verify(self, baseline: Baseline) -> Verification:
        from requant.verification.baseline import add_checks

        if baseline.runtime.name != "onnxruntime" or baseline.reference.error is not None:
            return super().verify(baseline)
        record = super().verify(replace(baseline, runtime=replace(baseline.runtime, load=ort.load_signed)))
        try:
            ort.load_optimized(baseline.fit(self.model))
        except RunError as error:
            record.fail_to_run("the result does not load on this machine", error.message)
        model = standardize(open_model(self.model), lambda node: False, Options(), Report())
        layers = layers_of(lift_model(model, Options(), Report()).model)
        wrapping = (layer for layer in layers if layer.name in self.integer_layers and can_wrap(layer))
        detail = "on Arm, two of its int8 products can wrap around"
        checks = [RegionCheck(name_of(x.output), x.name, x.op, False, -math.inf, detail=detail) for x in wrapping]
        add_checks(record, checks)
        return record
