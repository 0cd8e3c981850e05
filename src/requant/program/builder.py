"""Append operators to a program. Operators on constants are done at once, and none is made twice for one tensor."""

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from requant.grid import Array, Grid
from requant.program.capabilities import LARGEST_GAIN, Capabilities
from requant.program.ir import FLOAT, INDEX, Operator, Program, Tensor
from requant.program.layout import View, ordered
from requant.program.ops import (
    CLAMPS,
    COMPARISONS,
    LAYERS,
    Kind,
    OnAxis,
    Op,
    Pad,
    Reduce,
    Sizes,
    Slice,
    Transpose,
    kind_of,
)
from requant.program.sizes import Formula, Shape, Size, broadcast_size, is_fixed, may_repeat, product
from requant.support.errors import InputError

MOST_AXES = 6
"""LiteRT's kernels abort the process beyond this."""
FIX_SIZES = "fix the sizes with `--input-shape NAME=1,3,224,224`"
_VAST = 1e5
_LAZY_FROM = 1 << 20
_UNBOUNDED = (Kind.EXP, Kind.LOG, Kind.POW, Kind.RSQRT, Kind.REDUCE_PROD)
_BOUNDED = (Kind.SOFTMAX, Kind.SIGMOID, Kind.TANH, Kind.SIN, Kind.COS, Kind.SIGN)
_FOLDED: dict[Kind, np.ufunc] = {Kind.ADD: np.add, Kind.MUL: np.multiply, Kind.FLOOR_MOD: np.mod}


class Refusal(InputError):
    """One node cannot be lowered."""

    reason = node = ""


class Builder:
    def __init__(self, capabilities: Capabilities) -> None:
        self.capabilities = capabilities
        self.program = Program([], [], [])
        self.node = self.node_type = self.hint = ""
        """The ONNX node that is being translated, its op type, and the name for new tensors."""
        self._made: dict[object, Tensor] = {}
        self._reshaped: dict[Tensor, Tensor] = {}
        self._vast: set[Tensor] = set()
        self._first_with: dict[Size, tuple[Tensor, int]] = {}
        """For a symbol that no input has, a tensor and an axis to read it off."""

    def unsupported(self, reason: str, remedy: str = "") -> Refusal:
        message = f"{self.node_type} `{self.node}` cannot be written as {self.capabilities.name}: {reason}"
        refusal = Refusal(message, remedy or self.capabilities.unsupported_help)
        refusal.reason, refusal.node = reason, self.node
        return refusal

    def needs_sizes(self, reason: str = "it needs sizes that are symbolic") -> Refusal:
        return self.unsupported(reason, FIX_SIZES)

    def fixed(self, sizes: Sequence[Size]) -> list[int]:
        if not is_fixed(sizes):
            raise self.needs_sizes()
        return [int(size) for size in sizes]

    def require(self, size: Size) -> None:
        """Make it a condition of each run that this is not negative."""
        if isinstance(size, Formula):
            self.program.conditions.append(size)
        elif size < 0:
            raise self.unsupported("the sizes of its operands do not fit each other")

    def require_equal(self, a: Size, b: Size) -> None:
        self.require(a - b)
        self.require(b - a)

    def require_broadcast(self, size: Size, full: Size) -> None:
        self.require_equal((size - 1) * (size - full), 0)

    def add(
        self, op: Op, inputs: Sequence[Tensor], shape: Sequence[Size], holds: Grid | np.dtype[Any] | None = None
    ) -> Tensor:
        """An operator with one output, which `holds` codes on a grid or a plain type; by default, what the first
        input does."""
        return self.add_many(op, inputs, [shape], (inputs[0].grid or inputs[0].dtype) if holds is None else holds)[0]

    def add_many(
        self, op: Op, inputs: Sequence[Tensor], shapes: Sequence[Sequence[Size]], holds: Grid | np.dtype[Any]
    ) -> list[Tensor]:
        if op != Kind.RESHAPE and max(map(len, shapes)) > MOST_AXES:
            raise self.unsupported(f"it has more than {MOST_AXES} axes")
        if kind_of(op) in self.capabilities.lacks:
            raise self.unsupported(f"it has no {self.capabilities.name_of(kind_of(op))}")
        dtype, grid = (holds.storage.dtype, holds) if isinstance(holds, Grid) else (holds, None)
        outputs = [Tensor(self.hint, dtype, tuple(shape), grid) for shape in shapes]
        operator = Operator(list(inputs), outputs, op, self.node, self.node_type, self.hint)
        self.program.operators.append(operator)
        for axis, size in enumerate(outputs[0].shape):
            self._first_with.setdefault(size, (outputs[0], axis))
        if dtype == FLOAT and self._may_be_vast(operator):
            self._vast.update(outputs)
        return outputs

    def _may_be_vast(self, operator: Operator) -> bool:
        """Whether its result may be a mask's -3e38, or infinite."""
        if operator.kind in LAYERS or operator.kind in _BOUNDED:
            return False
        constants = (x.data for x in operator.inputs if x.is_constant and x.is_float)
        return (
            operator.kind in _UNBOUNDED
            or (operator.kind == Kind.DIV and not operator.inputs[1].is_constant)
            or not self._vast.isdisjoint(operator.inputs)
            or any(np.abs(data).max(initial=0) >= _VAST for data in constants)
        )

    def constant(self, data: ArrayLike, grid: Grid | None = None, role: str = "constant") -> Tensor:
        array = np.asarray(data, order="C")
        return Tensor(f"{self.hint}/{role}", array.dtype, array.shape, grid, array)

    def weight(self, make: Callable[[], Array], grid: Grid | None = None) -> Tensor:
        """A large one is not kept, but made again when it is read."""
        weight = self.constant(make(), grid, "weight")
        return replace(weight, content=make) if weight.data.size >= _LAZY_FROM else weight

    def indices(self, values: ArrayLike) -> Tensor:
        return self.constant(np.asarray(values, INDEX))

    def like(self, values: ArrayLike, tensor: Tensor) -> Tensor:
        """Real values as a constant of the tensor's type and grid."""
        grid = tensor.grid
        return self.constant(np.asarray(values, tensor.dtype) if grid is None else grid.quantize(values), grid)

    def unary(self, op: Op, x: Tensor, grid: Grid | None = None) -> Tensor:
        return self.add(op, [x], x.shape, grid)

    def binary(self, kind: Kind, x: Tensor | ArrayLike, y: Tensor | ArrayLike, grid: Grid | None = None) -> Tensor:
        """With broadcasting. One operand may be plain numbers."""
        model = x if isinstance(x, Tensor) else y
        assert isinstance(model, Tensor)
        pair = [side if isinstance(side, Tensor) else self.like(side, model) for side in (x, y)]
        if kind in _FOLDED and all(side.is_constant and side.dtype == INDEX for side in pair):
            return self.indices(_FOLDED[kind](*(side.data for side in pair)))
        holds = np.dtype(bool) if kind in COMPARISONS else grid
        shape = broadcast(*(side.shape for side in pair))
        return self.add(kind, [self.conformed(side, shape) for side in pair], shape, holds)

    def conformed(self, x: Tensor, shape: Shape) -> Tensor:
        """An operand whose every size is 1 or that of the shape, whatever its formulas come to at run time."""
        full = shape[len(shape) - len(x.shape) :]
        wanted = tuple(1 if size == 1 else other for size, other in zip(x.shape, full, strict=True))
        if not self.capabilities.size_formulas or wanted == x.shape:
            return x
        pairs = list(zip(x.shape, wanted, strict=True))
        repeats = any(may_repeat(*pair) for pair in pairs)
        for pair in pairs:
            self.require_broadcast(*pair) if repeats else self.require_equal(*pair)
        return self.add(Kind.BROADCAST, [x, self.sizes(wanted, x)], wanted) if repeats else self.reshape(x, wanted)

    def reduce(self, kind: Kind, x: Tensor, axes: Sequence[int], grid: Grid | None = None, keep: bool = True) -> Tensor:
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keep or axis not in axes]
        return self.add(Reduce(kind, tuple(sorted(axes)), keep), [x], shape, grid)

    def gather(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        return self.add(
            OnAxis(Kind.GATHER, axis), [x, indices], (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        )

    def concat(self, parts: Sequence[Tensor], axis: int, shape: Sequence[Size] | None = None) -> Tensor:
        first = parts[0]
        shape = shape or (*first.shape[:axis], sum(x.shape[axis] for x in parts), *first.shape[axis + 1 :])
        return first if len(parts) == 1 else self.add(OnAxis(Kind.CONCAT, axis), parts, shape)

    def select(self, mask: Tensor, x: Tensor, y: Tensor) -> Tensor:
        shape = broadcast(mask.shape, x.shape, y.shape)
        return self.add(Kind.SELECT, [self.conformed(each, shape) for each in (mask, x, y)], shape, x.grid or x.dtype)

    def positions(self, x: Tensor, axis: int) -> Tensor:
        """0, 1, 2 and on, as many as lie along an axis."""
        if isinstance(size := x.shape[axis], int):
            return self.indices(np.arange(size))
        return self.add(Kind.RANGE, [self.indices(0), self.size(x, axis), self.indices(1)], [size])

    def size(self, x: Tensor, axis: int) -> Tensor:
        return self.reshape(self.sizes([x.shape[axis]], x), ())

    def slice(self, x: Tensor, slices: Sequence[slice], shape: Sequence[Size] | None = None) -> Tensor:
        """As NumPy slices. The result's `shape` is needed only where a symbolic axis is cut."""
        cuts = [*slices, *[slice(None)] * (len(x.shape) - len(slices))]
        if shape is None:
            shape = [n if cut == slice(None) else len(range(int(n))[cut]) for n, cut in zip(x.shape, cuts, strict=True)]
        if x.is_constant and is_fixed([*shape, *(cut.start or 0 for cut in cuts)]):
            return self.constant(
                x.data[tuple(cut if n else slice(0) for cut, n in zip(cuts, shape, strict=True))], x.grid
            )
        if len(shape) >= MOST_AXES:
            raise self.unsupported(f"it slices {len(shape)} axes")
        return self.add(Slice(tuple(cuts)), [x], shape)

    def pad(self, x: Tensor, widths: Sequence[tuple[int, int]], fill: float = 0.0) -> Tensor:
        if not np.any(widths):
            return x
        shape = [size + sum(width) for size, width in zip(x.shape, widths, strict=True)]
        value, zero = self.like([fill], x), self.like([0], x)
        inputs = [x] if np.array_equal(value.data, zero.data) else [x, value]
        return self.add(Pad(Kind.PAD, tuple(widths)), inputs, shape)

    def cast(self, x: Tensor, dtype: np.dtype[Any]) -> Tensor:
        """Convert the stored numbers to another type. A grid is dropped."""
        dtype = self.plain_type(dtype)
        if x.dtype == dtype and x.grid is None:
            return x
        if x.is_constant:
            return self.constant(x.data.astype(dtype))
        return self._once(("cast", x, dtype), lambda: self.add(Kind.CAST, [x], x.shape, dtype))

    def on_grid(self, x: Tensor, grid: Grid | None) -> Tensor:
        """The same real values as codes on a grid, or with None as floats."""
        if x.grid == grid:
            return x
        if x.is_constant:
            real = x.data if x.grid is None else x.grid.dequantize(x.data)
            return self.constant(real if grid is None else grid.quantize(real), grid)
        if grid is None:
            return self._once((x, grid), lambda: self.add(Kind.DEQUANTIZE, [x], x.shape, FLOAT))
        return self._once((x, grid), lambda: self._quantized(x, grid))

    def dequantized(self, codes: Tensor) -> Tensor:
        """A constant that stays codes in the file. The steps of a recurrent layer share it."""
        key = hashlib.sha256(codes.data.tobytes()).digest(), codes.shape, codes.grid
        return self._once(key, lambda: self.add(Kind.DEQUANTIZE, [codes], codes.shape, FLOAT))

    def _quantized(self, x: Tensor, grid: Grid) -> Tensor:
        if x in self._vast or (x.grid is not None and x.grid.step >= grid.step * LARGEST_GAIN):
            # QUANTIZE converts to int32 before it saturates, and so gives a vast value the wrong sign.
            return self.unary(Kind.QUANTIZE, self.clamp(self.on_grid(x, None), *grid.bounds), grid)
        if (x.dtype.name, grid.storage.name) not in self.capabilities.missing_casts:
            return self.unary(Kind.QUANTIZE, x, grid)
        if x.dtype == grid.storage.dtype:  # adding zero rescales too, and stays on integers
            return self.binary(Kind.ADD, x, np.zeros([1] * len(x.shape)), grid)
        return self.unary(Kind.QUANTIZE, self.on_grid(x, None), grid)

    def clamp(self, x: Tensor, low: float, high: float) -> Tensor:
        """To real limits. Kinds that an earlier operator can take in are preferred."""

        def effect(limits: tuple[float, float]) -> tuple[float, ...]:
            return limits if x.grid is None else tuple(x.grid.quantize(limits).tolist())

        wanted, done = effect((low, high)), effect((-math.inf, math.inf))
        usable = [
            k for k in CLAMPS if (x.is_float if x.grid is None else self.capabilities.has_kernel(k, x.grid.storage))
        ]
        kind = next((kind for kind in usable if effect(CLAMPS[kind]) == wanted), None)
        kind = kind or (Kind.RELU if usable and effect(CLAMPS[Kind.RELU])[0] == wanted[0] != done[0] else None)
        if kind is not None and wanted != done:
            x, done = self.unary(kind, x), effect(CLAMPS[kind])
        for side, (bound, limit) in enumerate(((Kind.MAXIMUM, low), (Kind.MINIMUM, high))):
            if wanted[side] != done[side]:
                x = self.binary(bound, x, [limit] if x.shape else limit)
        return x

    def sizes(self, shape: Sequence[Size], source: Tensor, *, infer_one: bool = False) -> Tensor:
        """A shape as an operand. Symbols are read at run time, off `source` if it has them; one may be left as -1."""
        if self.capabilities.size_formulas:
            return self.cast(self.size_vector(shape), INDEX)
        symbols = [axis for axis, size in enumerate(shape) if isinstance(size, Formula)]
        known = {size: (x, axis) for x in (*self.program.inputs, source) for axis, size in enumerate(x.shape)}
        known = {size: self._first_with[size] for size in shape if size in self._first_with} | known
        if infer_one and symbols:
            inferred = next((axis for axis in symbols if shape[axis] not in known), symbols[0])
            return self.sizes([-1 if axis == inferred else size for axis, size in enumerate(shape)], source)
        if not symbols:
            return self.indices(self.fixed(shape))
        if any(shape[axis] not in known for axis in symbols):
            raise self.needs_sizes()
        parts = []
        for size in shape:
            if isinstance(size, Formula):
                x, axis = known[size]
                parts.append(self.slice(self.shape(x), [slice(axis, axis + 1)]))
            else:
                parts.append(self.indices([size]))
        return self.concat(parts, 0)

    def size_vector(self, sizes: Sequence[Size]) -> Tensor:
        """As int64, for a back end that computes formulas."""
        if is_fixed(sizes):
            return self.constant(np.array(sizes, np.int64))
        return self.add(Sizes(tuple(sizes)), [self.indices(0)], [len(sizes)], np.dtype(np.int64))

    def stretched(self, x: Tensor, factors: Sequence[int], offsets: Sequence[int]) -> Tensor:
        """The shape of `x` times and plus numbers, computed at run time."""
        return self.binary(Kind.ADD, self.binary(Kind.MUL, self.shape(x), factors), offsets)

    def shape(self, x: Tensor) -> Tensor:
        if self.capabilities.size_formulas:
            return self.sizes(x.shape, x)
        return self._once(("shape", x), lambda: self.add(Kind.SHAPE, [x], [len(x.shape)], INDEX))

    def reshape(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        if x.shape == tuple(shape):
            return x
        if x.is_constant:
            return self.constant(x.data.reshape(self.fixed(shape)), x.grid)
        x = self._reshaped.get(x, x)
        made = x if x.shape == tuple(shape) else self._once(("reshape", x, *shape), lambda: self.copy(x, shape))
        self._reshaped[made] = x
        return made

    def around(self, x: Tensor, axis: int, last: int | None = None) -> Tensor:
        """With three axes: all before this one, itself or all from it to `last`, and all after."""
        shape = x.shape if self.capabilities.size_formulas else self.fixed(x.shape)
        return self.reshape(x, around(shape, axis, axis if last is None else last))

    def copy(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        return self.add(Kind.RESHAPE, [x, self.sizes(shape, x, infer_one=True)], shape)

    def transpose(self, x: Tensor, perm: Sequence[int]) -> Tensor:
        if x.is_constant:
            return self.constant(x.data.transpose(perm), x.grid)
        shape = ordered(x.shape, perm)
        return self._once(("transpose", x, *perm), lambda: self.add(Transpose(tuple(perm)), [x], shape))

    def place(self, view: View, order: Sequence[int] | None = None, shape: Sequence[Size] | None = None) -> Tensor:
        """A tensor that has the view's axes in this order (by default, ONNX's), and perhaps another shape."""
        order = range(view.rank) if order is None else order
        x, sequence = view.tensor, view.sequence(order)
        if sequence != sorted(sequence):
            whole = [run for axis in order for run in view.axes[axis]]
            if view.runs == x.shape and len(whole) == len(x.shape) < MOST_AXES:
                x = self.transpose(x, whole)
            else:
                sizes, perm = _merged(view.runs, sequence)
                x = self.transpose(self.reshape(x, sizes), perm)
        return self.reshape(x, ordered(view.shape, order) if shape is None else shape)

    def shared_result(self, op: Op, x: Tensor, shape: Sequence[Size], dtype: np.dtype[Any]) -> Tensor:
        """An operator that is made once for all who need it."""
        return self._once((op, x), lambda: self.add(op, [x], shape, dtype))

    def forget(self) -> None:
        """Make no more use of the operators so far, as new ones will not come after them."""
        self._made.clear()
        self._reshaped.clear()

    def plain_type(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """Indices have 32 bits on a microcontroller."""
        return INDEX if dtype == np.int64 and self.capabilities.integer_only else dtype

    def _once(self, key: object, make: Callable[[], Tensor]) -> Tensor:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]


def _merged(runs: Shape, sequence: list[int]) -> tuple[list[Size], list[int]]:
    """The shape and permutation of the smallest Transpose: fixed runs that stay neighbours are one."""
    memory, groups = sorted(sequence), [[sequence[0]]]
    for before, run in itertools.pairwise(sequence):
        fixed = isinstance(runs[run], int) and isinstance(runs[before], int)
        if fixed and memory.index(run) == memory.index(before) + 1:
            groups[-1].append(run)
        else:
            groups.append([run])
    stored = sorted(groups)
    sizes = [runs[group[0]] if len(group) == 1 else math.prod(int(runs[run]) for run in group) for group in stored]
    return sizes, [stored.index(group) for group in groups]


def around(shape: Sequence[Size], first: int, last: int) -> Shape:
    """How many elements lie along the axes before `first`, along those from it to `last`, and along the rest."""
    return product(shape[:first]), product(shape[first : last + 1]), product(shape[last + 1 :])


def broadcast(*shapes: Shape) -> Shape:
    columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(functools.reduce(broadcast_size, sizes) for sizes in columns)[::-1]
