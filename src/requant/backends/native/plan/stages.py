"""The stage for each elementwise operator."""

from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any

import numpy as np

from requant.backends.native.legalize.elementwise import image_axes
from requant.backends.native.plan.epilogues import as_clamp
from requant.backends.native.plan.places import row_length
from requant.backends.native.plan.steps import Operand, Stage
from requant.grid import Grid
from requant.program.ir import Operator, Tensor
from requant.program.ops import Kind, Standardize
from requant.program.sizes import product, typical

_KERNELS = {
    Kind.ADD: "add",
    Kind.SUB: "subtract",
    Kind.MUL: "multiply",
    Kind.DIV: "divide",
    Kind.POW: "power",
    Kind.FLOOR_MOD: "modulo",
    Kind.ATAN2: "arctangent",
    Kind.LESS_EQUAL: "less_or_equal",
    Kind.ABS: "absolute",
    Kind.SQRT: "square_root",
    Kind.EXP: "exponential",
    Kind.LOG: "natural_log",
    Kind.TANH: "hyperbolic_tangent",
    Kind.SIN: "sine",
    Kind.COS: "cosine",
    Kind.CEIL: "ceiling",
    Kind.DEQUANTIZE: "dequantize",
}
"""Where the name is not the kind's own."""
_FOR_ANY_TYPE = {Kind.AND: "both", Kind.OR: "either", Kind.NOT: "negate", Kind.SELECT: "select", Kind.CAST: "cast"}
_COMMUTING = (Kind.ADD, Kind.MUL, Kind.MAXIMUM, Kind.MINIMUM)


def type_suffix(x: Tensor) -> str:
    return "" if x.is_float else f"_{x.dtype.kind}{8 * x.dtype.itemsize}"


def stage_of(operator: Operator, operand: Callable[[Tensor], Operand], inexact: Container[Tensor]) -> Stage:
    result, inputs = operator.outputs[0], operator.inputs
    if operator.kind in _COMMUTING and typical(inputs[0].count) < typical(
        inputs[1].count
    ):  # only the second has a fast way to repeat
        operator = replace(operator, inputs=(inputs := inputs[::-1]))
    kernel, settings = _kernel(operator, inputs[0] in inexact)
    if operator.kind in (Kind.LOOK_UP, Kind.QUANTIZE_MEASURED):
        table = [replace(operand(inputs[1]), pitch=0, step=0)] if kernel != "clamp_u8" else []
        return Stage(kernel, [operand(inputs[0]), *table], operand(result), settings)
    return Stage(
        kernel, [_repeated(operand(x), x, result, image_axes(operator) or 0) for x in inputs], operand(result), settings
    )


def _repeated(operand: Operand, x: Tensor, result: Tensor, images: int) -> Operand:
    if x.count == result.count:
        return operand
    shape = (1,) * (len(result.shape) - len(x.shape)) + x.shape
    rows, all_rows = product(shape[images:-1]), product(result.shape[images:-1])
    pitch = 0 if rows == 1 else operand.pitch
    image = rows * operand.pitch * (product(shape[:images]) != 1) - all_rows * pitch if images else 0
    return replace(operand, pitch=pitch, step=0 if row_length(x) == 1 else operand.step, image=image)


def _kernel(operator: Operator, inexact: bool) -> tuple[str, dict[str, Any]]:
    kind, x, result = operator.kind, operator.inputs[0], operator.outputs[0]
    if kind == Kind.LOOK_UP:
        clamp = as_clamp(operator.inputs[1].data)
        return ("clamp_u8", dict(zip(("low", "high", "zero"), clamp, strict=True))) if clamp else ("look_up", {})
    if kind == Kind.QUANTIZE_MEASURED:
        return "divide_by_measured", {}
    if isinstance(operator.op, Standardize):
        return "layer_norm" if operator.op.centered else "rms_norm", {"factors": [float(operator.op.epsilon)]}
    if kind == Kind.CAST and result.dtype == np.float32 and x.dtype.kind in "iu" and x.dtype.itemsize <= 2:
        return f"dequantize{type_suffix(x)}", {"factors": [1.0]}
    if kind in _FOR_ANY_TYPE:
        return _FOR_ANY_TYPE[kind], {}
    if kind == Kind.QUANTIZE and result.grid is not None:
        step, bits = result.grid.step, result.grid.storage.bits
        multiplies = (inexact or np.frexp(step)[0] == 0.5) and 1e-30 < step < 1e30
        kernel, factor = (f"scale_to_u{bits}", 1 / step) if multiplies else (f"divide_to_u{bits}", step)
        return kernel, {"factors": [factor], **_rounding(result.grid)}
    kernel = _KERNELS.get(kind, kind.name.lower()) + type_suffix(x)
    grids = [each.grid for each in operator.inputs if each.grid is not None]
    if not grids or x.dtype == np.int64 or kind in (Kind.MAXIMUM, Kind.MINIMUM):
        return kernel, {}
    zeros, steps = [int(grid.zero_point) for grid in grids], [grid.step for grid in grids]
    if result.grid is None:
        return kernel, {"factors": steps, "zeros": zeros}
    factors = [steps[0] * steps[1]] if kind == Kind.MUL else [steps[0], -steps[1] if kind == Kind.SUB else steps[1]]
    settings = {"factors": [factor / result.grid.step for factor in factors], "zeros": zeros, **_rounding(result.grid)}
    return kernel.replace("subtract", "add"), settings


def _rounding(grid: Grid) -> dict[str, int]:
    return {"zero": int(grid.zero_point), "low": grid.qmin, "high": grid.qmax}
