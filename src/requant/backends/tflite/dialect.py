"""Where TFLite and Circle differ."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from requant.backends.tflite.kernels import KERNELS
from requant.grid import Storage
from requant.runtimes.session import require


@dataclass(frozen=True)
class Dialect:
    name: str
    extra: str
    identifier: bytes
    schema_version: int
    schema: Callable[[str], Any]
    """A class of the generated schema, by name."""
    weight_types: Mapping[str, tuple[str, ...]]
    """For each type of activations that has kernels, the types of weights that go with it, narrowest first."""
    narrow_accumulators: bool
    """Whether a 16-bit layer may have an int32 bias, and with it an int32 accumulator."""
    grouped_convs: bool
    more_kernels: frozenset[str] = frozenset()
    """The kinds that take every type of activations, whatever LiteRT has."""
    missing_casts: frozenset[tuple[str, str]] = frozenset()
    """The changes of type that QUANTIZE does not make."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """The options that it names otherwise than TFLite does."""

    def has_kernel(self, kind: str, storage: Storage) -> bool:
        native = KERNELS[kind].versions[1 if storage.bits == 8 else 2]
        return storage.name in self.weight_types and (bool(native) or kind in self.more_kernels)

    def require(self) -> None:
        require("flatbuffers", self.extra)
        self.schema("Model")


def _tflite_class(name: str) -> Any:
    return getattr(require("ai_edge_litert.schema_py_generated", "tflite"), name)


def _circle_class(name: str) -> Any:
    return getattr(require(f"circle_schema.v0_10.circle.{name.removesuffix('T')}", "circle"), name)


TFLITE = Dialect(
    "TFLite",
    "tflite",
    b"TFL3",
    3,
    _tflite_class,
    {"int8": ("int8",), "int16": ("int8",)},
    narrow_accumulators=True,
    grouped_convs=True,
    missing_casts=frozenset({("int8", "int16"), ("uint8", "int16"), ("int16", "uint8")}),
)
CIRCLE = Dialect(
    "Circle",
    "circle",
    b"CIR0",
    0,
    _circle_class,
    {"int8": ("int4", "int8"), "uint8": ("int4", "uint4", "uint8"), "int16": ("int4", "uint4", "int8", "int16")},
    narrow_accumulators=False,
    grouped_convs=False,
    more_kernels=frozenset(
        "DEPTH_TO_SPACE DIV ELU EXP GELU PRELU RESIZE_BILINEAR RMS_NORM RSQRT SPACE_TO_DEPTH SQRT TILE".split()
    ),
    missing_casts=frozenset({("uint8", "uint8")}),
    spellings={"adjX": "adjointLhs", "adjY": "adjointRhs"},
)
