"""The sizes that a model's inputs leave free."""

import itertools
import math
import re
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from functools import cached_property, partial

import onnx_ir as ir

from requant.execution.session import Feed
from requant.graph.interface import fed_inputs
from requant.graph.nodes import attribute, name_of, op_of, optional_operand, rank, readers
from requant.ops import Kind, Trait, has_trait, rule_of
from requant.verification.size_solver import Sizes, SizeSolver

Relation = Callable[[Sizes], Sizes]
"""Makes sizes agree with each other, in one of the ways that a model may need."""

SMALL_ENOUGH = 2**22
"""Elements in all inputs."""
MOST_SYMBOLS = 4
"""So many are each set to 0 and to 1, and tried as the sum of two others."""
_RANKS = (2, 3, 4, 1, 0, 5)
_MOST_RANK_CHOICES = 8
_SEARCH_LIMIT = 32
_ROOM = 4
"""A size that had to grow is made so many times its least, as a single window would test little."""


class FreeSizes:
    """One way to give each free axis a symbol. `ranks` is for inputs that declare no shape. Axes of one name share a
    symbol, and so do unnamed ones in one place, unless they are kept `apart`."""

    def __init__(self, model: ir.Model, ranks: Mapping[str, int] | None = None, *, apart: bool = False) -> None:
        self._model, self.axes = model, dict[str, list[Hashable]]()
        for value in fed_inputs(model):
            name = name_of(value)
            if value.shape is not None or name in (ranks or ()):
                shape = ir.Shape([None] * (ranks or {})[name]) if value.shape is None else value.shape
                self.axes[name] = [_symbol(shape, axis, name if apart else None) for axis in range(len(shape))]
        symbols = [
            (axis, each) for axes in self.axes.values() for axis, each in enumerate(axes) if type(each) is not int
        ]
        self.count = len(symbols)
        self.lengths = list(dict.fromkeys(symbol for axis, symbol in symbols if axis))
        self.batches = [each for each in dict.fromkeys(symbol for _, symbol in symbols) if each not in self.lengths]

    def sizes(self, batch: int, lengths: Sequence[int]) -> Sizes:
        return {**dict.fromkeys(self.batches, batch), **dict(zip(self.lengths, itertools.cycle(lengths)))}

    def shape(self, name: str, sizes: Sizes) -> list[int]:
        return [each if type(each) is int else sizes[each] for each in self.axes[name]]

    def elements(self, sizes: Sizes) -> int:
        return sum(math.prod(self.shape(name, sizes)) for name in self.axes)

    def shrunk(self, sizes: Sizes) -> Sizes:
        while self.elements(sizes) > SMALL_ENOUGH and max(sizes.values(), default=1) > 1:
            sizes = {symbol: max(1, size // 2) for symbol, size in sizes.items()}
        return sizes

    def sizes_in(self, feed: Feed) -> Sizes:
        pairs = (
            pair for name in self.axes if name in feed for pair in zip(self.axes[name], feed[name].shape, strict=True)
        )
        return {symbol: size for symbol, size in pairs if type(symbol) is not int}

    def relations(self) -> Iterator[Relation]:
        """Sizes are free; or one is the sum of two, as a mask covers the past and the new tokens; or all are one."""
        yield lambda sizes: sizes
        lengths = sorted(self.lengths, key=lambda symbol: not any(word in str(symbol) for word in ("+", "total")))
        for total in lengths[:MOST_SYMBOLS]:
            others = [each for each in lengths[:MOST_SYMBOLS] if each != total]
            for first, second in itertools.combinations(others, 2):
                yield partial(_summed, total, first, second)
        yield lambda sizes: {**sizes, **dict.fromkeys(lengths, min((sizes[each] for each in lengths), default=0))}

    def solved(self, wish: Sizes, pinned: Collection[Hashable] = ()) -> Sizes:
        """The nearest sizes that the model's ops accept, as far as shape inference tells."""
        return self._solver.nearest(wish, pinned) if self.count else wish

    def roomy(self, wish: Sizes, pinned: Collection[Hashable] = ()) -> Iterator[Sizes]:
        """The same with room to spare, and then without."""
        least = self.solved(wish, pinned)
        wide = self.solved({each: size * (_ROOM if size > wish[each] else 1) for each, size in least.items()}, pinned)
        yield from [wide] * (wide != least and self.elements(wide) <= SMALL_ENOUGH)
        yield least

    @cached_property
    def _solver(self) -> SizeSolver:
        return SizeSolver(self._model, self.axes)


def ways_to_size(model: ir.Model, given: Feed) -> list[FreeSizes]:
    """The likeliest first."""
    shapeless = [value for value in fed_inputs(model) if value.shape is None]
    options = [[given[name_of(v)].ndim] if v.name in given else _likely_ranks(v) for v in shapeless]
    alike = [tuple(each[min(turn, len(each) - 1)] for each in options) for turn in range(len(_RANKS))]
    mixed = itertools.islice(itertools.product(*options), _MOST_RANK_CHOICES)
    ranks = [dict(zip(map(name_of, shapeless), each, strict=True)) for each in dict.fromkeys([*alike, *mixed])]
    ways = [FreeSizes(model, each, apart=apart) for each in ranks for apart in (False, True)]
    return [way for at, way in enumerate(ways) if at % 2 == 0 or way.count > len(ways[at - 1].sizes(1, [1]))]


def _likely_ranks(value: ir.Value) -> Sequence[int]:
    """The rank that the first layer or Transpose behind an input takes, or else the common ones."""
    frontier = [value]
    for current in frontier:
        for node in readers(current):
            weight = optional_operand(node, 1) if node.inputs[0] is current else None
            if op_of(node) in ("Conv", "ConvTranspose", "Gemm") or has_trait(node, Trait.RECURRENT):
                if weight is not None and (count := rank(weight)):
                    return [count]
            elif op_of(node) == "Transpose" and attribute(node, "perm"):
                return [len(attribute(node, "perm"))]
            keeps_rank = "uantizeLinear" in node.op_type or has_trait(node, Trait.ELEMENTWISE)
            if (keeps_rank or rule_of(node).kind == Kind.SCALE) and len(frontier) < _SEARCH_LIMIT:
                frontier.append(node.outputs[0])
    return _RANKS


def _symbol(shape: ir.Shape, axis: int, owner: str | None) -> Hashable:
    size = shape[axis]
    if isinstance(size, int) and size >= 0:
        return size
    if owner is not None:
        return owner, axis
    named = not isinstance(size, int) and size.value and not re.fullmatch(r"_d\d+", size.value)
    return str(size) if named else ("axis", axis, axis and len(shape))


def _summed(total: Hashable, first: Hashable, second: Hashable, sizes: Sizes) -> Sizes:
    return {**sizes, total: sizes[first] + sizes[second]}
