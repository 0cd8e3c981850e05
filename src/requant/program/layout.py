"""How an ONNX tensor lies in a tensor of a program.

Memory is a sequence of *runs*, outermost first, and each ONNX axis is made of some of them. Transpose and Reshape only
regroup the runs. Data moves when an operator needs another order, and so channels stay last from one Conv to the next.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from requant.grid import Array
from requant.program.ir import Tensor
from requant.program.sizes import Formula, Shape, Size

Order = tuple[int, ...]
"""The ONNX axes in the order that a tensor has them."""


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def ordered(shape: Sequence[Size], order: Sequence[int]) -> Shape:
    return tuple(shape[axis] for axis in order)


@dataclass(frozen=True)
class View:
    tensor: Tensor
    shape: Shape
    """As ONNX has it."""
    runs: Shape
    axes: tuple[tuple[int, ...], ...]
    """For each ONNX axis, the positions of its runs, outermost first. Runs of 1 may belong to none."""

    @staticmethod
    def of(tensor: Tensor, order: Sequence[int | None] | None = None) -> View:
        """`order` names the ONNX axis of each of the tensor's, or None for an extra one of size 1."""
        order = range(len(tensor.shape)) if order is None else order
        places = [at for _, at in sorted((axis, at) for at, axis in enumerate(order) if axis is not None)]
        return View(tensor, ordered(tensor.shape, places), tensor.shape, tuple((at,) for at in places))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def order(self) -> Order:
        """The order of axes that is nearest to the one in memory."""
        keys, last = [], -1
        for axis, runs in enumerate(self.axes):
            last = min(runs, default=last)
            keys.append((last, axis))
        return tuple(axis for _, axis in sorted(keys))

    def holding(self, tensor: Tensor) -> View:
        """The same layout, for the result of an operator that works on each element."""
        return replace(self, tensor=tensor)

    def lies_like(self, other: View) -> bool:
        return (self.tensor.shape, self.runs, self.axes) == (other.tensor.shape, other.runs, other.axes)

    def sequence(self, order: Sequence[int]) -> list[int]:
        """The runs longer than 1, when the axes are taken in this order."""
        return [run for axis in order for run in self.axes[axis] if self.runs[run] != 1]

    def transposed(self, perm: Sequence[int]) -> View:
        return replace(self, shape=ordered(self.shape, perm), axes=tuple(self.axes[axis] for axis in perm))

    def widened(self, rank: int) -> View:
        """With leading axes of 1, as broadcasting adds them."""
        more = rank - self.rank
        return replace(self, shape=(1,) * more + self.shape, axes=((),) * more + self.axes)

    def unscrambled(self, axis: int) -> tuple[View, Array | None]:
        """A view that walks one axis in the order of memory, and the ONNX position of each step if they differ."""
        runs = self.axes[axis]
        sizes = [size for size in ordered(self.runs, runs) if isinstance(size, int)]
        if list(runs) == sorted(runs) or len(sizes) < len(runs):
            return self, None
        positions = np.arange(math.prod(sizes)).reshape(sizes).transpose(np.argsort(runs)).ravel()
        return replace(self, axes=(*self.axes[:axis], tuple(sorted(runs)), *self.axes[axis + 1 :])), positions

    def reshaped(self, shape: Shape) -> View | None:
        """None where the new axes do not begin and end with runs or their factors."""
        if shape == self.shape:
            return self
        # A piece is a run, or a factor of one. Sorting pieces by their keys gives the order of memory.
        left = [_Piece((run,), self.runs[run]) for run in self.sequence(range(self.rank))]
        groups: dict[int, list[_Piece]] = {}
        for end, axes in ((-1, range(len(shape) - 1, -1, -1)), (0, range(len(shape)))):
            for axis in axes:
                if axis in groups or (taken := _take(left, shape[axis], end)) is None:
                    break
                groups[axis] = taken
        rest = [axis for axis in range(len(shape)) if axis not in groups]
        if len(rest) == 1 and isinstance(shape[rest[0]], Formula):
            groups[rest[0]] = left
        elif rest or left:
            return None
        pieces = sorted((piece for group in groups.values() for piece in group), key=lambda piece: piece.key)
        axes_runs = tuple(tuple(map(pieces.index, groups[axis])) for axis in range(len(shape)))
        return View(self.tensor, shape, tuple(piece.size for piece in pieces), axes_runs)

    @property
    def can_arrange(self) -> bool:
        """Whether the size of each symbolic run can be read off the ONNX shape."""
        in_order = [[size for size in side if isinstance(size, Formula)] for side in (self.runs, self.tensor.shape)]
        alone = all(sum(isinstance(self.runs[run], Formula) for run in runs) <= 1 for runs in self.axes)
        return alone and in_order[0] == in_order[1]

    def arrange(self, array: Array) -> Array:
        """An ONNX array, laid out as the tensor is."""
        sizes: dict[int, int] = {}
        for runs, total in zip(self.axes, array.shape, strict=True):
            fixed = math.prod(size for size in ordered(self.runs, runs) if isinstance(size, int))
            sizes |= {run: size if isinstance(size := self.runs[run], int) else total // fixed for run in runs}
        in_memory = array.reshape(list(sizes.values())).transpose(np.argsort(list(sizes)))
        symbols = iter(sizes[run] for run in sorted(sizes) if isinstance(self.runs[run], Formula))
        shape = [size if isinstance(size, int) else next(symbols) for size in self.tensor.shape]
        return np.array(in_memory, order="C").reshape(shape)


@dataclass(frozen=True)
class _Piece:
    key: tuple[int, ...]
    size: Size


def _take(left: list[_Piece], size: Size, end: int) -> list[_Piece] | None:
    """Remove pieces that make up `size` from one end, splitting the last if need be. On failure, remove none."""
    if isinstance(size, Formula):
        return [left.pop(end)] if left and left[end].size == size else None
    pool, taken, rest = list(left), [], size
    while rest != 1:
        piece = pool.pop(end) if pool and rest else None
        if (
            piece is None
            or isinstance(piece.size, Formula)
            or not piece.size
            or (rest % piece.size and piece.size % rest)
        ):
            return None
        if piece.size > rest:
            pool.insert(len(pool) if end else 0, _Piece((*piece.key, 0 if end else 1), piece.size // rest))
            piece, rest = _Piece((*piece.key, 1 if end else 0), rest), 1
        else:
            rest //= int(piece.size)
        taken.append(piece)
    left[:] = pool
    return taken[::-1] if end else taken
