"""The table that the kernels read, as c/plain/step.h declares it."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from requant.grid import Array
from requant.program.sizes import Size


class Style(NamedTuple):
    tuned: bool
    """Whether it is for a library. If not, it is for firmware, which has little memory and packs no weights."""
    fused: bool = True
    """If not, each operator writes a tensor of its own. That gives the same bits, and so checks the fused plan."""


class Base(Enum):
    CONSTANT = "RQ_CONSTANT"
    WORKSPACE = "RQ_WORKSPACE"
    BLOCK = "RQ_BLOCK"
    PORT = "RQ_PORT"


@dataclass(eq=False)
class Buffer:
    size: Size
    offset: Size = 0
    """It is set once all lifetimes are known."""


@dataclass(frozen=True)
class Operand:
    base: Base
    dtype: np.dtype[Any]
    pitch: Size
    step: int
    offset: Size = 0
    buffer: Buffer | None = None
    constant: Array | None = None
    port: int = 0
    image: Size = 0


@dataclass(frozen=True)
class Struct:
    """A C struct. A field may be a number, a list, a dict of fields, or an array, which becomes a pointer to it."""

    name: str
    fields: Any
    """By name, or for an array of structs a list of those."""


@dataclass(frozen=True)
class Stage:
    kernel: str
    inputs: list[Operand]
    output: Operand
    settings: dict[str, Any]


@dataclass
class Step:
    node: str
    op: str
    """The name and the op type of the ONNX node that it starts with."""
    kernel: str = ""
    settings: Struct | None = None
    inputs: list[Operand] = field(default_factory=list)
    output: Operand | None = None
    images: Size = 1
    rows: Size = 1
    channels: Size = 1
    band: Size = 1
    share: Size = 1
    widest: Size = 0
    scratch: Size = 0
    """Where the kernel's scratch memory starts, after the blocks."""
    scratch_bytes: Size = 0
    threaded: Size = 0
    stages: list[Stage] = field(default_factory=list)
    unfit: Size = 0
    """It is right only at sizes at which this is 0."""
    masks: list[Operand] = field(default_factory=list)
    """Further inputs, which lie in its settings."""

    @property
    def operands(self) -> list[Operand]:
        staged = (x for stage in self.stages for x in (*stage.inputs, stage.output))
        return [*self.inputs, *self.masks, *filter(None, [self.output]), *staged]
