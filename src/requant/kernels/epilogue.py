"""What a layer's kernel does to its sums before it writes them: bias, residual, activation and rounding, in turn."""

import enum
from dataclasses import dataclass

import onnx_ir as ir

from requant.graph.constants import is_constant
from requant.graph.lifted import grid_after, grid_of
from requant.graph.nodes import sole_reader
from requant.grid import Grid
from requant.kernels.layer import Layer
from requant.kernels.sum import match_sum
from requant.kernels.table import table_after
from requant.ops import clamp_limits


class Fusion(enum.Flag):
    """What a back end's layer kernel can do besides adding a bias and rounding."""

    NONE = 0
    FLOAT_OUTPUT = enum.auto()
    """Leave out the rounding."""
    RESIDUAL = enum.auto()
    """Add another quantized tensor."""
    CLAMP = enum.auto()
    """Apply a Relu or a Clip."""
    CURVE = enum.auto()
    """Apply any chain of elementwise ops, or a PRelu."""


@dataclass(frozen=True)
class Epilogue:
    layer: Layer
    fusions: Fusion
    residual: ir.Node | None
    """The Add."""
    activation: tuple[ir.Node, ...]

    @property
    def nodes(self) -> tuple[ir.Node, ...]:
        """The nodes that the kernel covers besides the layer and its bias."""
        return (self.residual, *self.activation) if self.residual else self.activation

    @property
    def output(self) -> ir.Value:
        return self.nodes[-1].outputs[0] if self.nodes else self.layer.output

    @property
    def inner_values(self) -> list[ir.Value]:
        """The values that stay in the kernel's registers, and so need no grid."""
        return [self.layer.output, *(node.outputs[0] for node in self.nodes)][:-1]

    @property
    def rounding(self) -> Grid | None:
        return grid_after(self.output)

    @property
    def needs_rounding(self) -> bool:
        return Fusion.FLOAT_OUTPUT not in self.fusions


def epilogue_of(layer: Layer, fusions: Fusion) -> Epilogue:
    """As much of what follows the layer as a kernel with these `fusions` takes."""
    residual = _residual(layer.output) if Fusion.RESIDUAL in fusions else None
    total = layer.output if residual is None else residual.outputs[0]
    return Epilogue(layer, fusions, residual, _activation(total, fusions))


def _residual(sums: ir.Value) -> ir.Node | None:
    adder = sole_reader(sums, "Add")
    found = None if adder is None else match_sum(adder)
    others = [value for value, _ in found.terms if value is not sums] if found else []
    return adder if adder and len(others) == 1 and grid_of(others[0]) and adder.outputs[0].shape == sums.shape else None


def _activation(total: ir.Value, fusions: Fusion) -> tuple[ir.Node, ...]:
    if not fusions & (Fusion.CLAMP | Fusion.CURVE):
        return ()
    reader = sole_reader(total)
    if Fusion.CURVE in fusions:
        slopes = sole_reader(total, "PRelu")
        return tuple(table_after(total).nodes) or ((slopes,) if slopes and is_constant(slopes.inputs[1]) else ())
    return (reader,) if reader is not None and clamp_limits(reader) is not None else ()
