"""Write every layer whose operands are 8-bit codes as an integer op.

A layer with an output grid becomes QLinearConv, QLinearMatMul or QGemm. Any other still sums integers.
"""

import numpy as np
import onnx_ir as ir

from requant.analysis.accumulator import accumulator_load
from requant.analysis.support import Cause
from requant.backends.onnxruntime.integer.codes import (
    Coded,
    between_codes,
    coded,
    has_kernels,
    put_kernel,
    qoperator,
    quantizer_of,
    source_of,
    write_kernel,
)
from requant.backends.onnxruntime.integer.fixed_point import FixedPoint, has_arithmetic
from requant.backends.onnxruntime.integer.matrix import columns_of, float_product, row_bias, rows_of
from requant.graph.builder import Input
from requant.graph.constants import computed
from requant.graph.edit import Edit
from requant.graph.lifted import node_grid
from requant.graph.nodes import attribute, dims, name_of, producer_of, rank
from requant.grid import INT8, INT32, UINT8, Array, Grid, Storage, quantize_bias
from requant.kernels.layer import Layer, layers_of
from requant.passes.job import Job


def write_layers(job: Job) -> None:
    done = set()
    for layer in layers_of(job.model, "Conv", "Gemm", "MatMul"):
        if _multiplies_codes(layer) and (edit := job.editor.bounded("integer-kernel", layer.node)):
            done.add(layer.name)
            _retype_weight(edit, layer)
            tail = _Writer(edit, layer, job.editor.options.standard_ops).write()
            job.layers.float_scaling.update({producer_of(value): value is tail[-1] for value in tail})
    job.layers.revise(
        done, Cause("no-kernel", "`--exact` refuses integer kernels, or ONNX has none for its quantization parameters")
    )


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


def _retype_weight(edit: Edit, layer: Layer) -> None:
    """int8 inputs need int8 weights."""
    stored, grid = layer.stored, layer.input_grid
    if stored is None or grid is None:
        return
    old = stored.grid.storage
    storage: Storage = old if old.bits == 8 and grid.storage == UINT8 else INT8
    if storage != old:
        edit.set_constant(layer.node, 1, stored.retyped(storage))


class _Writer:
    def __init__(self, edit: Edit, layer: Layer, standard: bool) -> None:
        self._edit, self._layer, self._standard, self._node = edit, layer, standard, layer.node
        self._left, self._right, self._output = source_of(layer.input), source_of(layer.weight), layer.output
        self._at = edit.at(layer.output.producer(), hint=layer.name)

    def write(self) -> list[ir.Value]:
        """Gives the floats that it makes, the layer's result last."""
        quantize, layer, at = between_codes(producer_of(self._output), self._layer.input), self._layer, self._at
        if quantize is None or attribute(self._node, "alpha", 1.0) <= 0:
            return self._write_sums()
        bias = self._bias_codes(node_grid(quantize))
        as_conv = layer.op == "Conv" or (self._standard and bias is not None)
        if (bias is None and layer.bias_value is not None) or (as_conv and not _shares_zero(self._right.grid)):
            return self._write_sums()
        if layer.op == "Conv":
            write_kernel(
                self._edit,
                self._node,
                quantize,
                "QLinearConv",
                [self._left, self._right],
                bias,
                **self._node.attributes,
            )
        elif bias is None:
            write_kernel(self._edit, self._node, quantize, "QLinearMatMul", [rows_of(at, layer), columns_of(at, layer)])
        else:
            put_kernel(self._edit, self._node, quantize, self._with_bias(node_grid(quantize), bias))
        return []

    def _bias_codes(self, output: Grid) -> Array | None:
        """The bias in counts of the accumulator, if it fits there and rounding it costs at most half a step."""
        layer = self._layer
        bias, units, load = layer.bias(), layer.product_scales, accumulator_load(layer, INT32.bits)
        if layer.bias_value is None or bias is None or units is None or load is None or bias.ndim > 1 or load.max() > 1:
            return None
        counts, errors = quantize_bias(bias, units)
        return counts.astype(np.int32) if errors.max() <= output.step / 2 else None

    def _with_bias(self, result: Grid, bias: Array) -> ir.Value:
        """QGemm takes matrices alone. The one standard op with an integer bias is QLinearConv."""
        at, layer, stored, width = self._at, self._layer, self._layer.stored, bias.size
        assert stored is not None
        rows, columns, depth, sizes = (
            rows_of(at, layer),
            columns_of(at, layer),
            stored.tensor.size // width,
            dims(self._output),
        )
        if self._standard:
            single = sizes is not None and set(sizes[:-1]) <= {1}
            image = at.Reshape(rows.codes, [1, depth, 1] if single else [1, -1, depth])
            image = image if single else at.Transpose(image, perm=[0, 2, 1])
            may_be_empty = sizes is None or None in sizes
            if may_be_empty:  # QLinearConv refuses an image with no pixels
                image = at.Pad(image, [0, 0, 1, 0, 0, 0])
            flipped = not attribute(self._node, "transB")
            filters = computed(
                lambda: stored.codes().T if flipped else stored.codes(), stored.grid.storage.dtype, (width, depth, 1)
            )
            weight = Coded(self._edit.constant(filters, f"{name_of(self._right.codes)}_filters"), columns.grid)
            codes = qoperator(at, "QLinearConv", [Coded(image, rows.grid), weight], result, bias)
            if may_be_empty:
                codes = at.Slice(codes, [1], [np.iinfo(np.int64).max], [2])
            codes = codes if single else at.Transpose(codes, perm=[0, 2, 1])
        elif layer.op == "Gemm" or rank(layer.input) == 2:
            return qoperator(at, "QGemm", [rows, columns], result, bias)
        else:
            codes = qoperator(
                at, "QGemm", [Coded(at.Reshape(rows.codes, [-1, depth]), rows.grid), columns], result, bias
            )
        if sizes is not None and sizes.count(None) <= 1:
            return at.Reshape(codes, [-1 if size is None else size for size in sizes])
        return at.Reshape(codes, at.Concat(at.Slice(at.Shape(rows.codes), [0], [-1]), [width], axis=0), allowzero=1)

    def _write_sums(self) -> list[ir.Value]:
        """For what the QLinear ops cannot say. The sums reach their grid in fixed point, or else become floats."""
        at, layer, bias = self._at, self._layer, self._layer.bias_value
        trailing = [1] * ((rank(layer.weight) or 2) - 2) if layer.op == "Conv" else []
        units = self._right.grid.scale.astype(np.float64) * self._left.grid.step * attribute(self._node, "alpha", 1.0)
        units = units.reshape([-1, *trailing]) if units.ndim else units
        if self._scale_in_fixed_point(units, trailing):
            return []
        if layer.op == "Conv" or self._standard:
            tail = [at.Cast(self._sums(), to=ir.DataType.FLOAT)]
            tail.append(at.Mul(tail[-1], np.asarray(units, np.float32)))
        else:
            tail = [float_product(at, rows_of(at, layer), columns_of(at, layer), row := row_bias(layer), self._output)]
            bias = bias if row is None else None
        if bias is not None:
            tail.append(at.Add(tail[-1], self._float_bias(bias, trailing)))
        tail[-1].shape = self._output.shape
        self._edit.rebuild(self._node, tail[-1], self._output)
        return tail

    def _scale_in_fixed_point(self, units: Array, trailing: list[int]) -> bool:
        quantize, bias = quantizer_of(self._output), self._layer.bias()
        load = accumulator_load(self._layer, INT32.bits, with_bias=False)
        if quantize is None or not has_arithmetic(node_grid(quantize)) or bias is None or load is None:
            return False
        offset = bias.reshape([*bias.shape, *trailing])
        scaling = FixedPoint.onto(node_grid(quantize), [units], [load.max() * INT32.highest], offset)
        if scaling is not None:
            scaling.write(self._edit, self._node, quantize, [self._sums()])
        return scaling is not None

    def _sums(self) -> ir.Value:
        at, layer, left, right = self._at, self._layer, self._left, self._right
        if layer.op != "Conv":
            operands = (rows_of(at, layer).codes, columns_of(at, layer).codes)
            return at.MatMulInteger(*operands, left.zero_point, right.zero_point, dtype=ir.DataType.INT32)

        def convolve(weight: Input, *zero_point: Input) -> ir.Value:
            return at.ConvInteger(
                left.codes, weight, left.zero_point, *zero_point, dtype=ir.DataType.INT32, **self._node.attributes
            )

        if layer.stored is None or _shares_zero(right.grid):
            return convolve(right.codes, right.zero_point.flat[0])
        # The kernel takes one zero point, so each channel's own is convolved as a second weight.
        shape = layer.stored.shape
        return at.Sub(
            convolve(right.codes), convolve(np.broadcast_to(right.grid.spread(right.zero_point, shape), shape))
        )

    def _float_bias(self, bias: ir.Value, trailing: list[int]) -> Input:
        if (known := self._layer.bias()) is not None:
            return known.astype(np.float32).reshape([*known.shape, *trailing])
        if (beta := attribute(self._node, "beta", 1.0)) != 1:
            bias = self._at.Mul(bias, beta)
        return self._at.Reshape(bias, [-1, *trailing]) if trailing else bias
