"""Where each tensor lies. Reshapes and slices are views where they can be, and the parts of a Concat are written
straight into it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace

from requant.backends.native.plan.groups import PRODUCTS, Group, keeps_bytes
from requant.backends.native.plan.steps import Base, Buffer, Operand, Style
from requant.program.ir import Operator, Program, Tensor
from requant.program.lower.size_rules import slice_span
from requant.program.ops import Kind, OnAxis, Slice
from requant.program.sizes import Size, is_fixed, product
from requant.program.substitute import op_as
from requant.support.errors import InputError

COPIES = (Kind.TRANSPOSE, Kind.SLICE, Kind.BROADCAST, Kind.CONCAT)
_LARGEST = 2**30


def row_length(x: Tensor) -> Size:
    return (1, *x.shape)[-1]


def slice_starts(operator: Operator) -> list[tuple[Size, int]]:
    """For each axis of a Slice, its first element and its step."""
    axes = zip(operator.inputs[0].shape, op_as(operator, Slice).cuts, strict=True)
    return [(slice_span(size, cut)[0], cut.step or 1) for size, cut in axes]


@dataclass(eq=False)
class _Store:
    """The memory of a tensor and of its reshapes."""

    tensor: Tensor
    given: Operand | None
    """For a port or a constant."""
    dense: bool = False
    """Whether its rows must follow each other without gaps."""
    overread: bool = False
    whole: Tensor | None = None
    """The tensor that it is a part of."""
    offset: Size = 0
    in_rows: bool = False
    """Whether it is a part of each row of the whole. If not, it is one piece of it."""
    buffer: Buffer = field(default_factory=lambda: Buffer(0))


class Places:
    def __init__(self, program: Program, groups: list[Group], style: Style) -> None:
        self._ports = {x: number for number, x in enumerate([*program.inputs, *program.outputs])}
        self._stores: dict[Tensor, _Store] = {}
        self._views: set[tuple[Group, int]] = set()
        readers: dict[Tensor, set[Group]] = defaultdict(set)
        for group in groups:
            for x in group.inputs:
                readers[x].add(group)
            self._share_reshape(group)
        self._inner = {
            x for g in groups if g.takes_stages for x in g.results if readers[x] == {g} and x not in self._ports
        }
        for group in groups:
            self._note_needs(group, style)
        movable = [group for group in reversed(groups) if group.head and not group.copies]
        for group in movable:
            self._share_slice(group)
        for group in movable:
            self._share_parts(group)

    def is_inner(self, x: Tensor) -> bool:
        """Whether only its own step reads it, so that one block of it is enough."""
        return x in self._inner

    def is_view(self, group: Group, position: int = 0) -> bool:
        """Whether this input of a move already lies where the result needs it."""
        return (group, position) in self._views

    def operand(self, x: Tensor) -> Operand:
        store, size = self._store(x), x.dtype.itemsize
        pitch = row_length(x) * size
        if store.whole is None:
            place = store.given or Operand(Base.WORKSPACE, x.dtype, 0, 0, buffer=store.buffer)
            return replace(place, dtype=x.dtype, pitch=pitch, step=size)
        whole = self.operand(store.whole)
        return replace(
            whole, dtype=x.dtype, offset=whole.offset + store.offset, pitch=whole.pitch if store.in_rows else pitch
        )

    def _store(self, x: Tensor) -> _Store:
        if x not in self._stores:
            given = Operand(Base.PORT, x.dtype, 0, 0, port=self._ports[x]) if x in self._ports else None
            given = Operand(Base.CONSTANT, x.dtype, 0, 0, constant=x.data) if x.is_constant else given
            self._stores[x] = _Store(x, given, buffer=Buffer(x.count * x.dtype.itemsize))
            if given is None and is_fixed(x.shape) and self._stores[x].buffer.size > _LARGEST:
                raise InputError(
                    f"`{x.name}` takes more than 1 GiB, which native code cannot address", "give smaller sizes"
                )
        return self._stores[x]

    def _share_reshape(self, group: Group) -> None:
        if group.head and keeps_bytes(group.head) and not group.copies and group.head.outputs[0] not in self._ports:
            x, result = group.head.inputs[0], group.head.outputs[0]
            store = self._stores[result] = self._store(x)
            store.dense |= row_length(x) != row_length(result)
            self._views.add((group, 0))

    def _note_needs(self, group: Group, style: Style) -> None:
        if (head := group.head) is None or self.is_view(group):
            return
        if group.takes_stages:
            self._store(head.inputs[0]).overread |= style.tuned
            if head.kind in PRODUCTS and not head.inputs[1].is_constant:
                self._store(head.inputs[1]).dense = True
        elif head.kind not in COPIES:
            for x in (*head.inputs, *head.outputs):
                self._store(x).dense = True

    def _share_slice(self, group: Group) -> None:
        if group.first.kind != Kind.SLICE:
            return
        x, result = group.first.inputs[0], group.first.outputs[0]
        starts = slice_starts(group.first)
        axis, *others = [at for at, way in enumerate(starts) if way != (0, 1) or x.shape[at] != result.shape[at]] or [0]
        if not others and starts and starts[axis][1] == 1 and self._embed(result, x, axis, starts[axis][0]):
            self._store(x).overread |= self._store(result).overread
            self._views.add((group, 0))

    def _share_parts(self, group: Group) -> None:
        """A reshape that makes an output is a concatenation of one part."""
        head = group.first
        start: Size = 0
        if keeps_bytes(head) and not self.is_view(group) and self._embed(head.inputs[0], head.outputs[0], 0, 0):
            self._views.add((group, 0))
        for position, part in enumerate(head.inputs if head.kind == Kind.CONCAT else ()):
            axis = op_as(head, OnAxis).axis
            if part.count and self._embed(part, head.outputs[0], axis, start):
                self._views.add((group, position))
            start += part.shape[axis]

    def _embed(self, part: Tensor, whole: Tensor, axis: int, start: Size) -> bool:
        """Let `part` lie in `whole`, from `start` on this axis, if it can."""
        store, root = self._store(part), self._store(whole)
        while root.whole is not None:
            root = self._store(root.whole)
        if store.given or store.whole or store is root or (store.overread and root.given):
            return False
        one_piece = product(whole.shape[:axis]) == 1
        if one_piece and self.operand(whole).pitch == row_length(whole) * whole.dtype.itemsize:
            self._store(whole).dense = True
        elif axis == len(whole.shape) - 1 and not store.dense and is_fixed(whole.shape[-1:]):
            store.in_rows = True
        else:
            return False
        store.whole, store.offset = whole, start * product(whole.shape[axis + 1 :]) * whole.dtype.itemsize
        return True
