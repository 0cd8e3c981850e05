"""Which layers a target's integer kernels take, and why not the others."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir

from requant.analysis.accumulator import accumulator_load
from requant.analysis.dynamic import MEASURES, has_run_time_scale
from requant.costs import WITH_DOT_PRODUCTS, WITHOUT_DOT_PRODUCTS, CpuCosts
from requant.graph.constants import is_constant
from requant.graph.lifted import PAIR, grid_of
from requant.graph.nodes import attribute, dims, name_of, op_of, operand, readers
from requant.grid import Grid
from requant.kernels.epilogue import Epilogue, Fusion, epilogue_of
from requant.kernels.layer import Layer
from requant.kernels.table import Table
from requant.ops import Trait, before_moves, has_trait
from requant.ops.qoperators import multiplies_codes
from requant.options import Options
from requant.record import Finding
from requant.remedy import Flag, Remedy, calibration
from requant.targets import Target

AT_RUN_TIME = Remedy("lets it round its input at run time", (Flag.CALIBRATE,))
_CALIBRATE = calibration("measures the missing scale")
_REGRID = Remedy("replaces its quantization parameters with some that the target takes", (Flag.REGRID,))
_REQUANTIZE = Remedy("quantize the weights symmetrically, with one scale per output channel")
_ROUND_WEIGHTS = Remedy("rounds them", (Flag.WEIGHTS,))


class Cause(NamedTuple):
    """What keeps a node in float."""

    code: str
    note: str
    remedy: Remedy | None = None
    related: tuple[str, ...] = ()
    """The nodes and tensors that the note names."""

    def finding(self, op: str, name: str) -> Finding:
        message = f"{op} `{name}` stays in float"
        return Finding(self.code, "warning", message, name, (self.note,), related=self.related).with_remedy(self.remedy)


@dataclass(frozen=True)
class KernelSupport:
    """What follows from the target's limits alone. A back end that knows its kernels better overrides it."""

    target: Target

    @property
    def takes_any_grid(self) -> bool:
        """Whether a grid may be written that no known kernel takes."""
        return self.target.unlimited

    @property
    def refines_weights(self) -> bool:
        """Whether a weight's codes may still change once they are in the target's type."""
        return self.target.unlimited

    @property
    def splits_leaky_relus(self) -> bool:
        return self.target.integer_only

    @property
    def picks_by_speed(self) -> bool:
        """Whether an op goes on integers only where that is faster than float."""
        return self.target.complete == "layers"

    @property
    def costs(self) -> CpuCosts:
        return WITHOUT_DOT_PRODUCTS if self.target.saturating_pairs else WITH_DOT_PRODUCTS

    @property
    def takes_run_time_scales(self) -> bool:
        return replace(self.target, complete="all").unlimited

    def takes_measured_input(self, layer: Layer) -> bool:
        """Whether its own kernel runs this layer on an input that is rounded on its own range."""
        return False

    def keeps(self, node: ir.Node, options: Options, calibrates: bool) -> bool:
        """Whether a fused, packed or integer op is best left as it is, and not spelled in standard ops."""
        return self.takes_any_grid and op_of(node) in ("Attention", "RotaryEmbedding")

    def runs(self, node: ir.Node) -> bool:
        """Whether it can run such an op, if one is left."""
        return self.takes_any_grid and not node.domain and node.op_type != "SimplifiedLayerNormalization"

    def fusions(self, layer: Layer) -> Fusion:
        """What its kernel for this layer can do to the sums."""
        # An integer-only target asks for the grid of a product's output here, unless it wants all grids anyway.
        products = self.target.complete == "all" or not self.target.integer_only
        floats = (products and layer.op in ("Gemm", "MatMul")) or self.target.complete == "none"
        return Fusion.FLOAT_OUTPUT if floats else Fusion.NONE

    def epilogue(self, layer: Layer) -> Epilogue:
        return epilogue_of(layer, self.fusions(layer))

    def prefers_table(self, table: Table) -> bool:
        """Whether it runs this chain as one lookup table, even if the tensors inside could get grids."""
        return False

    def wants_fitting(self, layer: Layer) -> bool:
        """Whether to fit the layer's bias to its accumulator."""
        return True

    def keeps_float_bias(self, layer: Layer) -> bool:
        return self.target.bias == "float"

    def has_kernel_for(self, grid: Grid) -> bool:
        return grid.per_tensor and grid.stable and self.target.takes_activation(grid)

    def takes_zero_points(self, layer: Layer, grid: Grid) -> bool:
        return self.target.takes_zero_points(grid)

    def why_float(self, layer: Layer) -> Cause | None:
        """The first thing that keeps the layer in float."""
        grid, weight_grid = grid_of(layer.input), grid_of(layer.weight)
        if weight_grid is None and is_constant(layer.weight):
            return Cause("float-weights", "its weights are floats", _ROUND_WEIGHTS)
        unfit = weight_grid is not None and layer.stored is not None and not takes_weight(layer, self.target)
        if unfit and grid is None and weight_grid and (cause := self._weight_cause(layer, weight_grid)):
            return cause  # a grid for its input would not help
        if weight_grid is not None and has_run_time_scale(layer.input) and self.takes_measured_input(layer):
            return self._weight_cause(layer, weight_grid)
        if grid is None or weight_grid is None:
            value = layer.input if grid is None else layer.weight
            source = value.producer()
            if source is not None and any(op_of(node) == MEASURES for node in source.predecessors()):
                return Cause("no-input-grid", "its input is rounded on a scale that is found at run time", _CALIBRATE)
            origin = "is a graph input" if source is None else f"comes from {source.op_type} `{source.name}`"
            note = f"its input `{name_of(value)}` {origin}, and is not quantized"
            remedy = None if self.picks_by_speed and not is_constant(layer.weight) else _CALIBRATE
            note += "" if remedy else "; for this target, calibration leaves a product of two activations in float"
            return Cause("no-input-grid", note, remedy, (name_of(value), name_of(source or value)))
        return self.operand_cause(layer, grid, weight_grid) or self._sum_cause(layer) or self._output_cause(layer)

    def operator_cause(self, node: ir.Node) -> Cause | None:
        """Why a recurrent layer, or one that is a runtime's own op, computes in float."""
        if multiplies_codes(node.op_type, attribute(node, "accuracy_level", 0)):
            return None
        if node.op_type == "MatMulNBits":
            return Cause("no-input-grid", "its weights stay packed, but its input is float", AT_RUN_TIME)
        if not has_trait(node, Trait.RECURRENT):
            return Cause("no-kernel", f"{node.op_type} computes in float")
        if not all(grid_of(before_moves(operand(node, index))) for index in (1, 2)):
            return Cause("float-weights", "its weights are floats", _ROUND_WEIGHTS)
        return self.recurrence_cause(node)

    def recurrence_cause(self, node: ir.Node) -> Cause | None:
        """Why a recurrent layer whose weights are integers still computes in float."""
        if not self.takes_any_grid:
            return Cause("no-kernel", f"{self.target.name} has no integer {node.op_type}")
        return None if grid_of(node.inputs[0]) else Cause("no-input-grid", "its input is not quantized", _CALIBRATE)

    def operand_cause(self, layer: Layer, grid: Grid, weights: Grid) -> Cause | None:
        if not self.has_kernel_for(grid):
            return Cause("no-kernel", f"{self.target.name} has no integer kernel for its input ({grid})")
        return self._weight_cause(layer, weights)

    def _weight_cause(self, layer: Layer, weights: Grid) -> Cause | None:
        target, name = self.target, self.target.name
        if layer.stored is not None and not weights.per_tensor and layer.weight_scales is None:
            return Cause(
                "scales-on-reduced-axis", f"its weight scales ({weights}) do not factor out of the sum", _REQUANTIZE
            )
        if not takes_weight(layer, target) or (layer.stored and weights.storage.name not in target.weight_types):
            return Cause("no-kernel", f"{name} has no integer kernel for its weights ({weights})")
        if not weights.per_tensor and not target.per_channel_weights:
            return Cause("no-kernel", f"{name} takes one scale for a whole weight ({weights})", _REGRID)
        if layer.stored is not None and not self.takes_zero_points(layer, weights):
            return Cause("weight-zero-points", f"{name} cannot take its weights' zero points", _REQUANTIZE)
        return None

    def _sum_cause(self, layer: Layer) -> Cause | None:
        if 0 in (dims(layer.weight) or ()):
            return Cause("no-kernel", "its weights have no elements")
        if layer.bias_value is not None and (layer.bias() is None or layer.product_scales is None):
            return Cause("float-bias", "its bias is not a constant that can join the accumulator")
        load = accumulator_load(layer, self.target.accumulator_bits, with_bias=not self.keeps_float_bias(layer))
        if load is not None and load.max() > 1:
            note = f"bias and products may reach {load.max():.3g} times what the accumulator holds"
            return Cause("accumulator-overflow", note, Remedy("quantize its weights or its input with a larger scale"))
        return None

    def _output_cause(self, layer: Layer) -> Cause | None:
        epilogue = self.epilogue(layer)
        grid, output = epilogue.rounding, epilogue.output
        if not epilogue.needs_rounding or (grid and self.has_kernel_for(grid)):
            return None
        if grid is not None:
            return Cause("no-kernel", f"{self.target.name} has no integer kernel for its output ({grid})")
        others = [node for node in readers(output) if op_of(node) != PAIR]
        goes = f"goes to {others[0].op_type} `{others[0].name}`" if others else "is read at several scales"
        goes = "is a graph output" if output.is_graph_output() else goes
        note = f"its output {goes}, and no scale follows from the model"
        return Cause("no-output-grid", note, _CALIBRATE, tuple(map(name_of, others[:1])))


def takes_weight(layer: Layer, target: Target) -> bool:
    """Whether the weight is one that the target multiplies as integers, as it is or after exact recoding."""
    grid = grid_of(layer.weight)
    if grid is None or layer.stored is None:
        return grid is not None and grid.per_tensor and target.takes_activation(grid)
    factors_out = grid.per_tensor or layer.weight_scales is not None
    return factors_out and (grid.storage.bits <= 8 or grid.storage.name in target.weight_types)
