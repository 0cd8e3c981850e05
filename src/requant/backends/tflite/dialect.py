"""Where TFLite, Circle and their consumers differ."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from requant.backends.tflite.kernels import KERNELS, SEGMENTS
from requant.backends.tflite.model import Operator
from requant.execution.session import require
from requant.grid import Storage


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
    kernels: Mapping[str, Collection[str]] = field(default_factory=dict)
    """The types of codes that a kind takes, where they are not LiteRT's."""
    lacks: frozenset[str] = frozenset()
    """The kinds that its consumers do not know."""
    scale_for_each_channel: bool = False
    """Whether convolutions on signed codes must repeat a scale that all channels share."""
    flat_products: bool = False
    """Whether FULLY_CONNECTED must have two axes, on floats and on uint8."""
    sums_saturate: bool = True
    """Whether an 8-bit SUM does. If not, it wraps round."""
    fine_softmax: bool = True
    """Whether SOFTMAX can write int16 from int8."""
    leaky_softmax: bool = True
    """Whether the 16-bit SOFTMAX gives each score far under the best some weight, as its table ends at -10."""
    operators: Mapping[str, Collection[str]] | None = None
    """For a consumer with no floats and no int64: all the kinds that it has, each with the types of its data."""
    for_npu: bool = False
    """Whether it is worth more operators to keep a step on an Ethos-U."""
    casts_codes: bool = True
    """Whether every consumer's CAST reads the codes of a tensor with a grid. TICO's reads its real values."""
    reshapes_to_scalars: bool = True
    """Whether RESHAPE can have an empty shape. TICO takes a constant with no data for one that is never made."""
    missing_casts: frozenset[tuple[str, str]] = frozenset()
    """The changes of type that QUANTIZE does not make."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """The options that it names otherwise than TFLite does."""

    def has_kernel(self, kind: str, storage: Storage) -> bool:
        native = KERNELS[kind].versions[1 if storage.bits == 8 else 2]
        listed = storage.name in self.kernels[kind] if kind in self.kernels else bool(native)
        return storage.name in self.weight_types and listed and kind not in self.lacks

    @property
    def integer_only(self) -> bool:
        return self.operators is not None

    @property
    def has_four_bits(self) -> bool:
        return any("int4" in types for types in self.weight_types.values())

    def takes(self, operator: Operator) -> bool:
        if self.operators is None:
            return True
        positions = KERNELS[operator.kind].data or (0,)
        data = operator.inputs[positions[0]]
        return data is not None and data.dtype.name in self.operators.get(operator.kind, ())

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
_CODES = ("int8", "int16")
_MICRO_OPERATORS = {
    **dict.fromkeys(
        """AVERAGE_POOL_2D BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED LEAKY_RELU LOGISTIC MAX_POOL_2D MEAN
        PAD PADV2 ABS RELU RELU6 RESIZE_NEAREST_NEIGHBOR SOFTMAX SUB SUM TANH TRANSPOSE_CONV""".split(),
        _CODES,
    ),
    **dict.fromkeys(
        """ARG_MAX ARG_MIN DEPTH_TO_SPACE ELU GATHER HARD_SWISH MIRROR_PAD PRELU REDUCE_MAX REDUCE_MIN RESIZE_BILINEAR
        SPACE_TO_DEPTH""".split(),
        ("int8",),
    ),
    **dict.fromkeys("ADD MUL MAXIMUM MINIMUM SLICE SPLIT STRIDED_SLICE".split(), (*_CODES, "int32")),
    **dict.fromkeys("BROADCAST_TO CAST CONCATENATION".split(), (*_CODES, "int32", "bool")),
    **dict.fromkeys("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL".split(), ("int32",)),
    **dict.fromkeys("LOGICAL_AND LOGICAL_NOT LOGICAL_OR".split(), ("bool",)),
    "SELECT_V2": _CODES,
    "TRANSPOSE": _CODES,
    "RESHAPE": (*_CODES, "uint8", "int32", "bool"),
    "QUANTIZE": (*_CODES, "uint8", "float32"),
    "DEQUANTIZE": (*_CODES, "uint8"),
}
MICRO = replace(
    TFLITE,
    name="TFLite for TFLite Micro",
    narrow_accumulators=False,
    kernels={**dict.fromkeys(("EXP", "GELU", "RELU_N1_TO_1"), ()), "DEPTH_TO_SPACE": _CODES, "SPACE_TO_DEPTH": _CODES},
    operators=_MICRO_OPERATORS,
    missing_casts=frozenset({("uint8", "int16"), ("int16", "uint8"), ("uint8", "uint8")}),
)
ETHOS_U = replace(
    MICRO,
    name="TFLite for an Ethos-U",
    kernels={**MICRO.kernels, "EXP": ("int8",), "GELU": ("int8",)},
    operators={**_MICRO_OPERATORS, "EXP": ("int8",), "GELU": ("int8",)},
    for_npu=True,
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
    kernels={
        **dict.fromkeys(
            """DEPTH_TO_SPACE DIV GELU INSTANCE_NORM PRELU RESIZE_BILINEAR RMS_NORM RSQRT SPACE_TO_DEPTH SQRT
            TILE""".split(),
            ("int8", "uint8", "int16"),
        ),
        **dict.fromkeys(("ELU", "EXP"), ("uint8", "int16")),  # ONE's importer takes only what its quantizer writes
    },
    lacks=frozenset({"ATAN2", *SEGMENTS.values()}),
    scale_for_each_channel=True,
    flat_products=True,
    sums_saturate=False,
    fine_softmax=False,
    leaky_softmax=False,
    casts_codes=False,
    reshapes_to_scalars=False,
    missing_casts=frozenset({("uint8", "uint8")}),
    spellings={"adjX": "adjointLhs", "adjY": "adjointRhs"},
)
