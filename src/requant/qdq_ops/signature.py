"""Which types and shapes the two operators take, and what they give. Arrays and nodes share these rules."""

from collections.abc import Collection
from dataclasses import dataclass

from onnx_ir import DataType

from requant.graph.nodes import FLOATS
from requant.support.errors import InputError

Size = int | str | None
"""A dimension: fixed, symbolic or unknown."""

INTEGER_CODES = frozenset(DataType[name] for name in "INT2 UINT2 INT4 UINT4 INT8 UINT8 INT16 UINT16 INT32".split())
FLOAT_CODES = frozenset(
    kind for kind in DataType if kind.name.startswith(("FLOAT8", "FLOAT6", "FLOAT4")) and kind != DataType.FLOAT8E8M0
)
_CODES = INTEGER_CODES | FLOAT_CODES
_SCALES = FLOATS | {DataType.FLOAT8E8M0}


@dataclass(frozen=True)
class Operand:
    """As much as is known of a tensor."""

    dtype: DataType | None
    shape: tuple[Size, ...] | None

    @property
    def single(self) -> bool:
        """Whether it is known to be one entry for the whole tensor."""
        return self.shape in ((), (1,))


@dataclass(frozen=True)
class Call:
    """One use of an operator. `place` names it in errors. Whatever is unknown or symbolic passes every check."""

    place: str
    quantizes: bool
    x: Operand
    scale: Operand
    zero_point: Operand | None = None
    axis: int = 1
    block_size: int = 0
    output_dtype: DataType | None = None
    precision: DataType | None = None

    def output_type(self) -> DataType | None:
        zero = self.zero_point
        if not self.quantizes:
            return self.output_dtype or self.scale.dtype
        return self.output_dtype or (DataType.UINT8 if zero is None else zero.dtype)

    def check_types(self) -> None:
        zero = None if self.zero_point is None else self.zero_point.dtype
        if self.quantizes:
            self._require_among("x", self.x.dtype, FLOATS | {DataType.INT32})
            self._require_among("the scale", self.scale.dtype, _SCALES | {DataType.INT32})
            self._require_among("output_dtype" if self.output_dtype else "the zero point", self.output_type(), _CODES)
            self._require_among("precision", self.precision, FLOATS | {DataType.DOUBLE})
            role, codes = "output_dtype", self.output_dtype
        else:
            self._require_among("x", self.x.dtype, _CODES)
            self._require_among("the scale", self.scale.dtype, _SCALES)
            self._require_among("the output", self.output_type(), FLOATS)
            role, codes = "x", self.x.dtype
        if zero is not None and codes is not None and zero != codes:
            problem = f"the zero point is {type_name(zero)}, but {role} is {type_name(codes)}"
            raise self._error(problem, "a zero point has the type of the quantized values")

    def check_shapes(self) -> None:
        scale, zero, data = self.scale, self.zero_point, self.x.shape
        if self.block_size < 0:
            raise self._error(f"block_size is {self.block_size}, but must be 0 or more", "0 means no blocks")
        if zero is not None and not _agree(_as_vector(scale.shape), _as_vector(zero.shape)):
            problem = f"the scale has shape {_text(scale.shape)}, but the zero point has shape {_text(zero.shape)}"
            raise self._error(problem, "give one zero point for each scale")
        if scale.shape is None or (not self.block_size and _agree(_as_vector(scale.shape), (1,))):
            return
        if not self.block_size and len(scale.shape) > 1:
            problem = f"the scale has shape {_text(scale.shape)}, but without blocks it must be a scalar or a vector"
            raise self._error(f"{problem} (x has shape {_text(data)})", "flatten it, or set block_size")
        if data is None:
            return
        if not -len(data) <= self.axis < len(data):
            problem = f"axis is {self.axis}, but x has {len(data)} dimensions (shape {_text(data)})"
            raise self._error(problem, f"use an axis from {-len(data)} to {len(data) - 1}" if data else "use one scale")
        if self.block_size:
            self._check_blocks(data, scale.shape)
        elif not _agree(scale.shape, (data[self.axis],)):
            problem = f"the scale has {scale.shape[0]} entries, but axis {self.axis} of x has {data[self.axis]}"
            fitting = [axis for axis, size in enumerate(data) if size == scale.shape[0]]
            remedy = f"did you mean axis {fitting[0]}?" if fitting else "give one scale for each position on the axis"
            raise self._error(f"{problem} (shape {_text(data)})", remedy)

    def _check_blocks(self, data: tuple[Size, ...], scale: tuple[Size, ...]) -> None:
        wanted, length = list(data), data[self.axis]
        wanted[self.axis] = -(-length // self.block_size) if isinstance(length, int) else None
        if not _agree(scale, tuple(wanted)):
            blocks = f"x of shape {_text(data)} in blocks of {self.block_size} on axis {self.axis}"
            problem = f"the scale has shape {_text(scale)}, but {blocks} needs {_text(tuple(wanted))}"
            raise self._error(problem, "give one scale for each block, a short last one included")

    def _require_among(self, role: str, dtype: DataType | None, choices: Collection[DataType]) -> None:
        if dtype is not None and dtype not in choices:
            names = ", ".join(sorted(map(type_name, choices)))
            raise self._error(f"{role} is {type_name(dtype)}, but must be one of {names}")

    def _error(self, problem: str, remedy: str = "") -> InputError:
        return InputError(f"{self.place}: {problem}", remedy)


def type_name(dtype: DataType) -> str:
    return dtype.name.lower() if dtype in (DataType.STRING, DataType.UNDEFINED) else dtype.numpy().name


def _as_vector(shape: tuple[Size, ...] | None) -> tuple[Size, ...] | None:
    return (1,) if shape == () else shape


def _agree(a: tuple[Size, ...] | None, b: tuple[Size, ...] | None) -> bool:
    if a is None or b is None:
        return True
    fixed = ((m, n) for m, n in zip(a, b, strict=False) if isinstance(m, int) and isinstance(n, int))
    return len(a) == len(b) and all(m == n for m, n in fixed)


def _text(shape: tuple[Size, ...] | None) -> str:
    return "unknown" if shape is None else f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
