"""An integer model in memory, in the terms that TFLite and Circle have in common."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from requant.grid import Array, Grid

Size = int | str
"""A dimension: fixed, or the name of a symbol."""
Shape = tuple[Size, ...]
FLOAT = np.dtype(np.float32)
INDEX = np.dtype(np.int32)


@dataclass(eq=False)
class Tensor:
    name: str
    dtype: np.dtype[Any]
    shape: Shape
    grid: Grid | None = None
    """What its codes stand for. A bias of any width has an int32 grid."""
    data: Array | None = None

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"


@dataclass(eq=False)
class Operator:
    kind: str
    """A name from the schema's `BuiltinOperator`."""
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options: dict[str, Any] = field(default_factory=dict)
    """Fields of the kind's options table, as the schema's object API spells them."""
    node: str = ""
    op: str = ""
    """The name and the op type of the ONNX node that it came from."""

    @property
    def sources(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor is not None]


@dataclass
class Model:
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator]
    description: str = ""
    metadata: dict[str, str] = field(default_factory=dict)

    def tensors(self) -> list[Tensor]:
        used = (tensor for operator in self.operators for tensor in (*operator.sources, *operator.outputs))
        return list(dict.fromkeys([*self.inputs, *used, *self.outputs]))

    def producers(self) -> dict[Tensor, Operator]:
        return {tensor: operator for operator in self.operators for tensor in operator.outputs}

    def readers(self) -> defaultdict[Tensor, list[Operator]]:
        found: defaultdict[Tensor, list[Operator]] = defaultdict(list)
        for operator in self.operators:
            for tensor in operator.sources:
                found[tensor].append(operator)
        return found

    def prune(self) -> None:
        """Drop the operators that no output depends on."""
        needed, kept = set(self.outputs), []
        for operator in reversed(self.operators):
            if not needed.isdisjoint(operator.outputs):
                needed.update(operator.sources)
                kept.append(operator)
        self.operators = kept[::-1]
