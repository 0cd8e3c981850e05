"""Dynamic quantization as one more rounding that `--repair` can try, and take away."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass

import onnx_ir as ir

from requant.analysis.dynamic import MEASURES, is_dynamic, unrounded
from requant.graph.edit import Edit
from requant.graph.nodes import name_of, nodes_of, operand, produced_by, producer_of
from requant.grid import UINT8, Array, Grid, Interval, grid_for_range
from requant.kernels.layer import LAYER_OPS
from requant.passes.quantize.rounding import Rounding


@dataclass(frozen=True)
class DynamicRounding(Rounding):
    """Rounding to one grid that is measured over the whole tensor in each run. Its own `grid` gives only the type."""

    def on(self, array: Array) -> Rounding:
        """The fixed rounding that these values would get."""
        span = Interval(float(array.min(initial=0)), float(array.max(initial=0)))
        return Rounding(self.tensor, grid_for_range(span, UINT8, symmetric=False) if span.finite else self.grid)

    def __call__(self, array: Array) -> Array:
        return self.on(array)(array)

    def __str__(self) -> str:
        return "uint8 with one run-time scale"

    def build(self, edit: Edit, value: ir.Value) -> ir.Value:
        codes, step, zero = edit.at().outputs(MEASURES, [value], [value] * 3, ir.DataType.UINT8, {})
        step.type, step.shape, zero.shape = value.type, ir.Shape([]), ir.Shape([])
        return edit.at().DequantizeLinear(codes, step, zero, like=value)


def measured_input(node: ir.Node) -> str | None:
    """The name of the tensor that an integer layer has measured and rounded at run time, in any dialect."""
    if not is_dynamic(node) or "LSTM" in node.op_type:  # its state is rounded inside the kernel
        return None
    return name_of(operand(produced_by(operand(node), MEASURES) or node))


def unround_dynamic(edit: Edit, only: Container[str] | None = None) -> dict[str, list[DynamicRounding]]:
    """Give layers their input as it was before it was measured and rounded. By the name of each such input, the
    result has the roundings that are gone. Each is on a copy of the input, which only the layers of one graph read."""
    layers: dict[tuple[ir.Value, ir.Graph | None], list[ir.Node]] = defaultdict(list)
    for node in nodes_of(edit.model, *LAYER_OPS):
        if (source := unrounded(operand(node))) is not None and (only is None or source.name in only):
            layers[source, node.graph].append(node)
    roundings = defaultdict(list)
    for (source, _), nodes in layers.items():
        copy = edit.at(nodes[0]).Identity(source, like=source, name=f"{source.name}_unrounded")
        producer_of(copy).meta["was_pair"] = True
        for node in nodes:
            edit.set_input(node, 0, copy)
        rounding = DynamicRounding(name_of(copy), Grid.of(UINT8, 1.0), tuple(map(name_of, nodes)))
        roundings[name_of(source)].append(rounding)
    return roundings
