"""The two operators on arrays. Arguments have the names and the defaults that ONNX gives them."""

import operator
import warnings
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx_ir import DataType

from requant.graph.nodes import FLOATS
from requant.grid import Array
from requant.grid.linear import dequantize_linear, quantize_linear
from requant.qdq_ops.signature import Call, Operand, type_name
from requant.support.errors import InputError

TypeLike = DTypeLike | int
"""A NumPy type, its name, or ONNX's number for it."""


def quantize(
    x: ArrayLike,
    y_scale: ArrayLike,
    y_zero_point: ArrayLike | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: TypeLike | None = None,
    saturate: bool = True,
    precision: TypeLike | None = None,
) -> Array:
    """QuantizeLinear: `saturate(round(x / y_scale) + y_zero_point)`, with ties to even.

    Args:
        x: Real values. Python numbers and float64 are taken as float32.
        y_scale: A scalar, a vector along `axis`, or, with a `block_size`, an array of the rank of `x`.
        y_zero_point: Shaped like the scale and typed like the codes. A Python number fits any shape and type.
        axis: Where the scales differ. It counts from the back if negative.
        block_size: How many neighbours on `axis` share a scale.
        output_dtype: The type of the codes. The default is the zero point's, or else uint8.
        saturate: For float8, whether values beyond the range become its ends, and not infinity or NaN.
        precision: The type in which to divide. The default is the scale's. Before opset 23, runtimes use float32.

    Raises:
        InputError: The types, the shapes or the axis do not fit together.
    """
    place = "quantize"
    values, scale = _reals(place, "x", x), _reals(place, "the scale", y_scale)
    wanted, divide_in = _named_type(place, "output_dtype", output_dtype), _named_type(place, "precision", precision)
    call = _call(place, values, scale, axis, block_size, wanted)
    divide_in = divide_in or (call.scale.dtype if call.scale.dtype in FLOATS else None)
    call = replace(call, precision=divide_in)
    layout = _checked_layout(call, scale, y_zero_point, wanted or DataType.UINT8)
    if not values.size:
        return np.zeros(values.shape, layout[1].dtype)
    return quantize_linear(values, *layout, saturate=saturate, precision=divide_in.numpy() if divide_in else None)


def dequantize(
    x: ArrayLike,
    x_scale: ArrayLike,
    x_zero_point: ArrayLike | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: TypeLike | None = None,
) -> Array:
    """DequantizeLinear: `(x - x_zero_point) * x_scale`, computed in float32.

    Args:
        x: Codes. Python integers take the zero point's type, or else int32.
        x_scale: A scalar, a vector along `axis`, or, with a `block_size`, an array of the rank of `x`.
        x_zero_point: Shaped like the scale and typed like the codes. A Python number fits any shape and type.
        axis: Where the scales differ. It counts from the back if negative.
        block_size: How many neighbours on `axis` share a scale.
        output_dtype: The type of the result. The default is the scale's. A value beyond its range becomes
            infinite, with a `RuntimeWarning`.

    Raises:
        InputError: The types, the shapes or the axis do not fit together.
    """
    place = "dequantize"
    codes, scale = _array(place, "x", x), _reals(place, "the scale", x_scale)
    if not _has_type(x) and codes.dtype.kind == "i":
        typed = np.asarray(x_zero_point).dtype if _has_type(x_zero_point) else np.dtype(np.int32)
        codes = _fitted(place, "x", codes, _type_of(place, "the zero point", typed))
    call = _call(place, codes, scale, axis, block_size, _named_type(place, "output_dtype", output_dtype))
    layout = _checked_layout(call, scale, x_zero_point, _type_of(place, "x", codes.dtype))
    wide = dequantize_linear(codes, *layout) if codes.size else np.zeros(codes.shape, np.float32)
    with np.errstate(over="ignore"):
        result = wide.astype(call.output_dtype.numpy() if call.output_dtype else scale.dtype, copy=False)
    if result is not wide and (lost := np.isinf(result) & np.isfinite(wide)).any():
        message = f"{place}: {np.abs(wide[lost]).max():g} does not fit {result.dtype.name}, and becomes infinite"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return result


def _call(place: str, x: Array, scale: Array, axis: int, block_size: int, output_dtype: DataType | None) -> Call:
    try:
        axis, block_size = operator.index(axis), operator.index(block_size)
    except TypeError as error:
        raise InputError(
            f"{place}: axis is {axis!r} and block_size is {block_size!r}, but both are integers"
        ) from error
    operands = (Operand(_type_of(place, role, a.dtype), a.shape) for role, a in (("x", x), ("the scale", scale)))
    return Call(place, place == "quantize", next(operands), next(operands), None, axis, block_size, output_dtype)


def _checked_layout(
    call: Call, scale: Array, zero_point: ArrayLike | None, code_type: DataType
) -> tuple[Array, Array, int | None, int]:
    """Scale, zero point, axis and block size as a grid takes them."""
    call.check_types()
    zero = _array(call.place, "the zero point", 0 if zero_point is None else zero_point)
    if not _has_type(zero_point):
        zero = _fitted(call.place, "the zero point", zero if zero.ndim else np.full(scale.shape, zero), code_type)
    call = replace(call, zero_point=Operand(_type_of(call.place, "the zero point", zero.dtype), zero.shape))
    call.check_types()
    call.check_shapes()
    if call.scale.single:
        return scale.reshape(()), zero.reshape(()), None, 0
    return scale, zero, call.axis % len(call.x.shape or ()), call.block_size


def _has_type(data: object) -> bool:
    """Python numbers have none, and int64 is only what NumPy makes of them."""
    return hasattr(data, "dtype") and np.asarray(data).dtype != np.int64


def _array(place: str, role: str, data: ArrayLike) -> Array:
    try:
        return np.asarray(data)
    except (TypeError, ValueError) as error:
        raise InputError(f"{place}: {role} is not an array of numbers ({error})") from error


def _reals(place: str, role: str, data: ArrayLike) -> Array:
    array = _array(place, role, data)
    with np.errstate(over="ignore"):
        return array.astype(np.float32) if array.dtype in (np.float64, np.int64) else array


def _fitted(place: str, role: str, numbers: Array, dtype: DataType) -> Array:
    if numbers.dtype.kind not in "iuf":
        raise InputError(f"{place}: {role} is {numbers.dtype.name}, but must hold numbers")
    with np.errstate(all="ignore"):
        fitted = numbers.astype(dtype.numpy())
    if (wrong := fitted.astype(np.float64) != numbers).any():
        problem = f"{role} holds {numbers[wrong].flat[0]}, but the quantized type is {type_name(dtype)}"
        raise InputError(f"{place}: {problem}", "give the quantized type, as in `np.int8(-3)`")
    return fitted


def _type_of(place: str, role: str, dtype: DTypeLike) -> DataType:
    try:
        return DataType.from_numpy(np.dtype(dtype))
    except (TypeError, ValueError) as error:
        raise InputError(f"{place}: {role} has the type {dtype!r}, which ONNX does not know") from error


def _named_type(place: str, role: str, name: TypeLike | None) -> DataType | None:
    if not isinstance(name, int):
        return None if name is None else _type_of(place, role, name)
    if name not in set(DataType):
        raise InputError(f"{place}: {role} is {name}, which is no ONNX type")
    return DataType(name) or None
