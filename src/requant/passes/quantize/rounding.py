"""The ways to round one tensor: on a grid, or on a grid after each row is scaled by its peak at run time."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from requant.graph.constants import computed, read, shape_of, tensor_of
from requant.graph.edit import Edit
from requant.graph.lifted import Origin
from requant.grid import Array, Grid
from requant.passes.row_scales import row_peaks, scale_products, scaled_rows


@dataclass(frozen=True)
class Rounding:
    tensor: str
    grid: Grid
    layers: tuple[str, ...] = ()
    """The layers that see it, as their input. With none, all readers do."""
    by_row: bool = False
    """Only for MatMuls, which can take the factor after the product."""

    def __call__(self, array: Array) -> Array:
        if not self.by_row:
            return self.grid.round(array)
        peaks = row_peaks(array)
        return np.asarray(self.grid.round(array / peaks) * peaks)

    def __str__(self) -> str:
        return f"{self.grid.storage} with run-time scales" if self.by_row else str(self.grid)

    def build(self, edit: Edit, value: ir.Value) -> ir.Value:
        """The rounded value, which nothing reads yet."""
        if (tensor := tensor_of(value)) is not None:
            rounded = computed(lambda: self(read(tensor)), tensor.dtype.numpy(), shape_of(tensor))
            return edit.constant(rounded, f"{self.tensor}_rounded")
        if not self.by_row:
            return edit.pair(value, self.grid, Origin("calibrated"))
        scaled, peaks = scaled_rows(edit, value)
        return edit.at().Mul(edit.pair(scaled, self.grid, Origin("calibrated")), peaks, like=value)

    def readers(self, value: ir.Value) -> list[ir.Node]:
        return [node for node in value.consumers() if node.name in self.layers and node.inputs[0] is value]

    def place(self, edit: Edit, value: ir.Value) -> None:
        """For `by_row`, the value is what `scale_rows` gave."""
        if not self.layers:
            edit.pair_for_all(value, self.grid, Origin("calibrated"))
            return
        rounded = edit.pair(value, self.grid, Origin("calibrated"))
        for node in self.readers(value):
            edit.set_input(node, 0, rounded)

    def scale_rows(self, edit: Edit, value: ir.Value) -> ir.Value:
        """Divide the layers' input by its rows' peaks, and multiply their products by them."""
        return scale_products(edit, value, self.readers(value))
