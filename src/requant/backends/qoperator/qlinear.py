"""Write every layer whose operands are 8-bit codes as an integer op.

A layer with an output grid becomes QLinearConv, QLinearMatMul or QGemm. Any other still sums integers.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from requant.analysis.accumulator import accumulator_load
from requant.backends.qoperator.codes import Coded, coded, has_kernels, quantizer_of, write_kernel
from requant.backends.qoperator.fixed_point import IntegerOps, Scaling, has_arithmetic
from requant.graph.constants import computed
from requant.graph.editor import Edit, producer_of
from requant.graph.lower import parameters
from requant.graph.nodes import CONTRIB, attribute, dims, name_of, node_grid, rank
from requant.grid import INT8, INT32, UINT8, Array, Grid, Storage
from requant.ops.layers import Layer, layers_of
from requant.passes.job import Job
from requant.passes.layer_edits import set_weight


def write_layers(job: Job) -> set[str]:
    """Gives the names of the layers that now run on integers."""
    done = set()
    for layer in layers_of(job.model, "Conv", "Gemm", "MatMul"):
        if _multiplies_codes(layer) and (edit := job.editor.bounded("integer-kernel", layer.node)):
            done.add(layer.name)
            _retype_weight(edit, layer, job.target.saturating_pairs)
            _Writer(edit, layer, job.editor.options.standard_ops).write()
    for layer in layers_of(job.model):
        layer.node.meta["integer"] = False
    return done


def _multiplies_codes(layer: Layer) -> bool:
    left, right = coded(layer.input), coded(layer.weight)
    if left is None or right is None or not has_kernels(left.grid):
        return False
    if layer.stored is None:
        return has_kernels(right.grid) and right.grid.storage == left.grid.storage
    grid, load = right.grid, accumulator_load(layer, INT32.bits, with_bias=False)
    if grid.storage.bits > 8 or grid.scale.dtype != np.float32 or (load is not None and load.max() > 1):
        return False
    return grid.per_tensor or layer.weight_scales is not None


def _shares_zero(grid: Grid) -> bool:
    return np.unique(grid.zero_point).size == 1


def _retype_weight(edit: Edit, layer: Layer, saturates: bool) -> None:
    """int8 inputs need int8 weights. Only layers that were fitted as integer ones were checked for saturation."""
    stored, grid = layer.stored, layer.input_grid
    if stored is None or grid is None:
        return
    old = stored.grid.storage
    storage: Storage = old if old.bits == 8 and grid.storage == UINT8 else INT8
    if grid.storage == UINT8 and saturates and old.bits == 8 and not layer.node.meta.get("integer"):
        storage = UINT8
    if storage != old:
        shift = storage.lowest - old.lowest if old.bits == 8 else 0
        set_weight(edit, layer, stored.recoded(stored.grid.shifted(storage, shift).full))


class _Writer:
    def __init__(self, edit: Edit, layer: Layer, standard: bool) -> None:
        left, right = coded(layer.input), coded(layer.weight)
        assert left is not None and right is not None
        self._edit, self._layer, self._standard, self._left = edit, layer, standard, left
        self._right = right
        self._node, self._output = layer.node, layer.output
        self._alpha = attribute(layer.node, "alpha", 1.0)

    def write(self) -> None:
        quantize, layer = quantizer_of(self._output), self._layer
        fits = (
            quantize is not None
            and has_kernels(grid := node_grid(quantize))
            and grid.storage == self._left.grid.storage
        )
        if quantize is None or not fits or self._alpha <= 0:
            return self._write_sums()
        bias = self._bias_codes(node_grid(quantize))
        if bias is None and layer.bias_value is not None:
            return self._write_sums()
        as_conv = layer.op == "Conv" or (self._standard and bias is not None)
        if as_conv and not _shares_zero(self._right.grid):
            return self._write_sums()
        result = parameters(self._edit, node_grid(quantize), name_of(self._output))
        if layer.op == "Conv":
            inputs = [
                *self._left.operands(self._edit),
                *self._weight(self._right.codes),
                *result,
                *self._constant(bias),
            ]
            return write_kernel(self._edit, self._node, quantize, "QLinearConv", inputs, self._node.attributes)
        if bias is None:
            inputs = [*self._rows().operands(self._edit), *self._weight(self._columns()), *result]
            return write_kernel(self._edit, self._node, quantize, "QLinearMatMul", inputs)
        self._write_with_bias(quantize, bias, result)

    def _bias_codes(self, output: Grid) -> Array | None:
        """The bias in counts of the accumulator, if it fits there and rounding it costs at most half a step."""
        layer = self._layer
        bias, units, load = layer.bias(), layer.product_scales, accumulator_load(layer, INT32.bits)
        if layer.bias_value is None or bias is None or units is None or load is None or bias.ndim > 1 or load.max() > 1:
            return None
        counts = np.rint(bias / units)
        return counts.astype(np.int32) if np.abs(counts * units - bias).max() <= output.step / 2 else None

    def _write_with_bias(self, quantize: ir.Node, bias: Array, result: list[ir.Value]) -> None:
        """QGemm takes matrices alone. The one standard op with an integer bias is QLinearConv."""
        edit, rows, stored = self._edit, self._rows(), self._layer.stored
        assert stored is not None
        width = bias.size
        depth, sizes = stored.tensor.size // width, dims(self._output)
        is_matrix = self._layer.op == "Gemm" or rank(self._layer.input) == 2
        if self._standard:
            single = sizes is not None and set(sizes[:-1]) <= {1}
            image = self._add("Reshape", rows.codes, [1, depth, 1] if single else [1, -1, depth])
            image = image if single else self._add("Transpose", image, perm=[0, 2, 1])
            flipped = not attribute(self._node, "transB")
            filters = computed(
                lambda: stored.codes().T if flipped else stored.codes(), stored.grid.storage.dtype, (width, depth, 1)
            )
            weight = self._weight(edit.constant(filters, f"{name_of(self._right.codes)}_filters"))
            inputs = [image, *rows.operands(edit)[1:], *weight, *result, *self._constant(bias)]
            codes = self._add("QLinearConv", *inputs)
            producer_of(codes).name = edit.names.node(f"{self._layer.name}_conv")
            codes = codes if single else self._add("Transpose", codes, perm=[0, 2, 1])
        else:
            matrix = rows.codes if is_matrix else self._add("Reshape", rows.codes, [-1, depth])
            inputs = [matrix, *rows.operands(edit)[1:], *self._weight(self._columns()), *self._constant(bias), *result]
            if is_matrix:
                return write_kernel(edit, self._node, quantize, "QGemm", inputs, domain=CONTRIB)
            codes = self._add("QGemm", *inputs, domain=CONTRIB)
        if sizes is not None and sizes.count(None) <= 1:
            shape = self._integers([-1 if size is None else size for size in sizes])
        else:
            leading = self._add("Slice", self._add("Shape", rows.codes, dtype=ir.DataType.INT64), [0], [-1])
            shape = self._add("Concat", leading, [width], axis=0)
        write_kernel(edit, self._node, quantize, "Reshape", [codes, shape])

    def _write_sums(self) -> None:
        """For what the QLinear ops cannot say. The sums reach their grid in fixed point, or else become floats."""
        layer, bias = self._layer, self._layer.bias_value
        trailing = [1] * ((rank(layer.weight) or 2) - 2) if layer.op == "Conv" else []
        units = self._right.grid.scale.astype(np.float64) * self._left.grid.step * self._alpha
        units = units.reshape([-1, *trailing]) if units.ndim else units
        if self._scale_in_fixed_point(units, trailing):
            return
        if layer.op == "Conv" or self._standard:
            real = self._add("Cast", self._sums(), to=ir.DataType.FLOAT, dtype=ir.DataType.FLOAT)
            real = self._add("Mul", real, *self._constant(np.asarray(units, np.float32)))
        else:
            operands = zip(self._rows().operands(self._edit), self._weight(self._columns()), strict=True)
            inputs = [value for pair in operands for value in pair]
            if bias is not None and (row := layer.bias()) is not None and row.ndim == 1:
                inputs, bias = [*inputs, *self._constant(row.astype(np.float32))], None
            real = self._add("MatMulIntegerToFloat", *inputs, dtype=ir.DataType.FLOAT, domain=CONTRIB)
        if bias is not None:
            real = self._add("Add", real, self._float_bias(bias, trailing))
        real.shape = self._output.shape
        producer_of(real).meta["scales_sums"] = True
        self._edit.rebuild(self._node, real, self._output)

    def _scale_in_fixed_point(self, units: Array, trailing: list[int]) -> bool:
        quantize, bias = quantizer_of(self._output), self._layer.bias()
        load = accumulator_load(self._layer, INT32.bits, with_bias=False)
        if quantize is None or not has_arithmetic(node_grid(quantize)) or bias is None or load is None:
            return False
        offset = bias.reshape([*bias.shape, *trailing])
        scaling = Scaling.onto(node_grid(quantize), [units], [load.max() * INT32.highest], offset)
        if scaling is not None:
            ops = IntegerOps(self._edit, self._node, quantize, scaling.dtype)
            ops.finish_scaled([ops.widened(self._sums())], scaling)
        return scaling is not None

    def _sums(self) -> ir.Value:
        _, _, left_zero = self._left.operands(self._edit)
        if self._layer.op != "Conv":
            columns, _, zero = self._weight(self._columns())
            return self._add("MatMulInteger", self._rows().codes, columns, left_zero, zero, dtype=ir.DataType.INT32)

        def convolve(*weight: ir.Value) -> ir.Value:
            inputs = (self._left.codes, weight[0], left_zero, *weight[1:])
            flags: dict[str, Any] = dict(self._node.attributes)
            return self._add("ConvInteger", *inputs, dtype=ir.DataType.INT32, **flags)

        grid, stored = self._right.grid, self._layer.stored
        zeros = grid.zero_point.astype(grid.storage.dtype)
        if stored is None or _shares_zero(grid):
            return convolve(self._right.codes, *self._constant(np.asarray(zeros.flat[0])))
        # The kernel takes one zero point, so each channel's own is convolved as a second weight.
        filled = self._constant(np.broadcast_to(grid.spread(zeros, stored.shape), stored.shape))
        return self._add("Sub", convolve(self._right.codes), convolve(*filled))

    def _float_bias(self, bias: ir.Value, trailing: list[int]) -> ir.Value:
        if (known := self._layer.bias()) is not None:
            return self._constant(known.astype(np.float32).reshape([*known.shape, *trailing]))[0]
        if (beta := attribute(self._node, "beta", 1.0)) != 1:
            bias = self._add("Mul", bias, *self._constant(np.asarray(beta, np.float32)))
        return self._add("Reshape", bias, [-1, *trailing]) if trailing else bias

    def _rows(self) -> Coded:
        left = self._left
        return left._replace(codes=self._add("Transpose", left.codes)) if attribute(self._node, "transA") else left

    def _columns(self) -> ir.Value:
        codes, stored = self._right.codes, self._layer.stored
        if not attribute(self._node, "transB"):
            return codes
        if stored is None:
            return self._add("Transpose", codes)
        columns = computed(lambda: stored.codes().T, stored.grid.storage.dtype, stored.shape[::-1])
        return self._edit.constant(columns, f"{name_of(codes)}_columns")

    def _weight(self, codes: ir.Value) -> list[ir.Value]:
        """Codes, scale and zero point, with a Gemm's alpha in the scale."""
        grid = self._right.grid
        grid = grid.but(scale=grid.scale.astype(np.float64) * self._alpha)
        scale, zero = parameters(self._edit, grid, name_of(codes))
        return [codes, scale, zero]

    def _constant(self, array: Array | None) -> list[ir.Value]:
        return [] if array is None else [self._edit.constant(array, f"{self._layer.name}_constant")]

    def _integers(self, numbers: list[int]) -> ir.Value:
        return self._edit.constant(np.array(numbers, np.int64), f"{self._layer.name}_shape")

    def _add(
        self, op: str, *inputs: ir.Value | list[int], dtype: ir.DataType | None = None, domain: str = "", **flags: Any
    ) -> ir.Value:
        values = [value if isinstance(value, ir.Value) else self._integers(value) for value in inputs]
        place, hint = self._output.producer(), f"{self._layer.name}_{op.lower()}"
        value = self._edit.add(
            op, values, flags, before=place, dtype=dtype or values[0].dtype, hint=hint, domain=domain
        )
        producer_of(value).meta["part_of_layer"] = True
        return value
