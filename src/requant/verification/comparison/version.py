"""One of the two models under comparison."""

import numpy as np
import onnx_ir as ir

from requant.frontend.codes import DQ, expose_constants, grids_of
from requant.frontend.opening import lift_model
from requant.graph.nodes import fixed_values, name_of, op_of
from requant.grid import Grid
from requant.kernels.layer import LAYER_OPS, layers_of
from requant.ops.qoperators import WEIGHT_AT
from requant.options import Options
from requant.record import Report


class Version:
    """`model` is what runs. `lifted` is a copy that computes the same bits, and has its grids in the open."""

    def __init__(self, model: ir.Model) -> None:
        self.model, self.lifted = model, model.clone()
        self.editor = lift_model(self.lifted, Options(), Report())
        expose_constants(model)
        self.layers = [node for node in model.graph if op_of(node) in LAYER_OPS or node.op_type in WEIGHT_AT]
        self.views = {layer.name: layer for layer in layers_of(self.lifted)}
        fixed = fixed_values(model)
        values = [*model.graph.inputs, *(value for node in model.graph for value in node.outputs)]
        self.activations = {name_of(value): value for value in values if value not in fixed and value.name}
        found = ((value, grids_of(value)) for value in self.activations.values() if _may_be_codes(value))
        self.codes: dict[ir.Value, list[Grid]] = {value: grids for value, grids in found if grids}
        """Each activation of codes, with the grids that its producer and its readers give it."""
        self.steps = np.unique([grid.step for grids in self.codes.values() for grid in grids])

    def has_step(self, grid: Grid) -> bool:
        """Whether any activation lies on a grid as fine as this one."""
        at = np.searchsorted(self.steps, grid.step * (1 - 1e-6))
        return bool(at < self.steps.size and self.steps[at] <= grid.step * (1 + 1e-6))

    def reads_coded_constant(self, node: ir.Node) -> bool:
        makers = (value.producer() for value in node.inputs if value is not None and value.name not in self.activations)
        return any(maker and (maker.op_type == DQ or self.reads_coded_constant(maker)) for maker in makers)


def dequantized(codes: ir.Value) -> list[ir.Value]:
    return [node.outputs[0] for node in codes.consumers() if node.op_type == DQ and node.inputs[0] is codes]


def _may_be_codes(value: ir.Value) -> bool:
    return value.dtype is None or (value.dtype.is_integer() and value.dtype.bitwidth <= 16)
