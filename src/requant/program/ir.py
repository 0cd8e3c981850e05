"""Tensors, operators and the program that holds them."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from requant.grid import Array, Grid
from requant.program.ops import Kind, Op, kind_of
from requant.program.sizes import Formula, Shape, Size, product

FLOAT = np.dtype(np.float32)
INDEX = np.dtype(np.int32)


@dataclass(eq=False)
class Tensor:
    name: str
    dtype: np.dtype[Any]
    shape: Shape
    grid: Grid | None = None
    """What its codes stand for. A bias of any width has an int32 grid."""
    content: Array | Callable[[], Array] | None = None
    """For a constant. Large weights are computed each time that they are read, which bounds memory."""

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape, where it is known to be fixed."""
        return tuple(map(int, self.shape))

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    @property
    def count(self) -> Size:
        """Of its elements, fixed or not."""
        return product(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.content is not None

    @property
    def data(self) -> Array:
        assert self.content is not None
        return self.content() if callable(self.content) else self.content


@dataclass(eq=False)
class Step:
    """What an operator has in common with its form in a file."""

    inputs: list[Tensor]
    outputs: list[Tensor]


@dataclass(eq=False)
class Operator(Step):
    op: Op
    node: str = ""
    node_type: str = ""
    """The name and the op type of the ONNX node that it came from."""
    hint: str = ""
    """What the names of tensors that are made for it begin with."""
    clamp: Kind | None = None
    """One of `CLAMPS`, applied to its result."""

    @property
    def kind(self) -> Kind:
        return kind_of(self.op)


S = TypeVar("S", bound=Step)


@dataclass
class Dataflow(Generic[S]):
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[S]
    """In running order."""
    description: str = ""
    metadata: dict[str, str] = field(default_factory=dict)
    conditions: list[Formula] = field(default_factory=list)
    """It runs only at sizes at which none of these is negative."""

    @property
    def symbols(self) -> dict[str, tuple[int, int]]:
        """Each size that its inputs set, with the first input and axis that have it."""
        places = ((size, (at, axis)) for at, x in enumerate(self.inputs) for axis, size in enumerate(x.shape))
        found: dict[str, tuple[int, int]] = {}
        for size, place in places:
            if isinstance(size, Formula) and size.is_symbol:
                found.setdefault(str(size), place)
        return found

    def tensors(self) -> list[Tensor]:
        used = (tensor for operator in self.operators for tensor in (*operator.inputs, *operator.outputs))
        return list(dict.fromkeys([*self.inputs, *used, *self.outputs]))

    def producers(self) -> dict[Tensor, S]:
        return {tensor: operator for operator in self.operators for tensor in operator.outputs}

    def readers(self) -> defaultdict[Tensor, list[S]]:
        found: defaultdict[Tensor, list[S]] = defaultdict(list)
        for operator in self.operators:
            for tensor in operator.inputs:
                found[tensor].append(operator)
        return found

    def prune(self) -> None:
        """Drop the operators that no output depends on."""
        needed, kept = set(self.outputs), []
        for operator in reversed(self.operators):
            if not needed.isdisjoint(operator.outputs):
                needed.update(operator.inputs)
                kept.append(operator)
        self.operators = kept[::-1]


Program = Dataflow[Operator]
