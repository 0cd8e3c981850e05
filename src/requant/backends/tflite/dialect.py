"""Where TFLite, Circle and their consumers differ."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from requant.backends.tflite.builtins import BUILTINS, NAMES
from requant.execution.session import require
from requant.program.capabilities import Capabilities
from requant.program.ops import SEGMENTS, Kind
from requant.support.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Dialect(Capabilities):
    extra: str
    identifier: bytes
    schema_version: int
    schema: Callable[[str], Any]
    """A class of the generated schema, by name."""
    scale_for_each_channel: bool = False
    """Whether convolutions on signed codes must repeat a scale that all channels share."""
    reshapes_to_scalars: bool = True
    """Whether RESHAPE can have an empty shape. TICO takes a constant with no data for one that is never made."""
    lifts_ties: bool = False
    """Whether its layers round ties to even, but its other kernels round them up."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """The options that it names otherwise than TFLite does."""

    def require(self) -> None:
        require("flatbuffers", self.extra)
        self.schema("Model")

    def type_code(self, dtype: np.dtype[Any]) -> int:
        code: int | None = getattr(self.schema("TensorType"), dtype.name.upper(), None)
        if code is None:
            raise InputError(f"{self.name} has no tensors of type {dtype.name}")
        return code


def _tflite_class(name: str) -> Any:
    return getattr(require("ai_edge_litert.schema_py_generated", "tflite"), name)


def _circle_class(name: str) -> Any:
    return getattr(require(f"circle_schema.v0_10.circle.{name.removesuffix('T')}", "circle"), name)


def _on(names: str, *types: str) -> dict[Kind, Collection[str]]:
    """For each built-in operator in `names`, its kind and the types that it takes."""
    return {BUILTINS[name].kind: types for name in names.split()}


_LITERT_KERNELS = {
    builtin.kind: ("int8", "uint8") * bool(builtin.versions[1]) + ("int16",) * bool(builtin.versions[2])
    for builtin in BUILTINS.values()
}
TFLITE = Dialect(
    name="TFLite",
    extra="tflite",
    identifier=b"TFL3",
    schema_version=3,
    schema=_tflite_class,
    weight_types={"int8": ("int8",), "int16": ("int8",)},
    kernels=_LITERT_KERNELS,
    clamping=frozenset(_on("CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED AVERAGE_POOL_2D MAX_POOL_2D ADD SUB MUL")),
    any_padding=False,
    narrow_accumulators=True,
    fine_softmax=True,
    leaky_softmax=True,
    lifts_ties=True,
    missing_casts=frozenset({("int8", "int16"), ("uint8", "int16"), ("int16", "uint8")}),
    kind_names=NAMES,
    unsupported_help="cut before this node with `--outputs`, or replace it with an op of requant's docs/tflite.md",
    no_kernel_help="cut before this node with `--outputs`, replace it, or use `--target tflite`, which has more ops",
)
_CODES = ("int8", "int16")
_MICRO_OPERATORS = {
    **_on(
        """AVERAGE_POOL_2D BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED LEAKY_RELU LOGISTIC MAX_POOL_2D MEAN
        PAD ABS RELU RELU6 RESIZE_NEAREST_NEIGHBOR SELECT_V2 SOFTMAX SUB SUM TANH TRANSPOSE TRANSPOSE_CONV""",
        *_CODES,
    ),
    **_on(
        """ARG_MAX ARG_MIN DEPTH_TO_SPACE ELU GATHER HARD_SWISH MIRROR_PAD PRELU REDUCE_MAX REDUCE_MIN RESIZE_BILINEAR
        SPACE_TO_DEPTH""",
        "int8",
    ),
    **_on("ADD MUL MAXIMUM MINIMUM SLICE SPLIT", *_CODES, "int32"),
    **_on("BROADCAST_TO CAST CONCATENATION", *_CODES, "int32", "bool"),
    **_on("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL", "int32"),
    **_on("LOGICAL_AND LOGICAL_NOT LOGICAL_OR", "bool"),
    **_on("RESHAPE", *_CODES, "uint8", "int32", "bool"),
    **_on("QUANTIZE", *_CODES, "uint8", "float32"),
    **_on("DEQUANTIZE", *_CODES, "uint8"),
}
MICRO = replace(
    TFLITE,
    name="TFLite for TFLite Micro",
    narrow_accumulators=False,
    lifts_ties=False,
    kernels={**_LITERT_KERNELS, **_on("EXP GELU RELU_N1_TO_1"), **_on("DEPTH_TO_SPACE SPACE_TO_DEPTH", *_CODES)},
    operators=_MICRO_OPERATORS,
    missing_casts=frozenset({("uint8", "int16"), ("int16", "uint8"), ("uint8", "uint8")}),
)
ETHOS_U = replace(
    MICRO,
    name="TFLite for an Ethos-U",
    kernels={**MICRO.kernels, **_on("EXP GELU", "int8")},
    operators={**_MICRO_OPERATORS, **_on("EXP GELU", "int8")},
    for_npu=True,
)
CIRCLE = replace(
    TFLITE,
    name="Circle",
    extra="circle",
    identifier=b"CIR0",
    schema_version=0,
    schema=_circle_class,
    weight_types={
        "int8": ("int4", "int8"),
        "uint8": ("int4", "uint4", "uint8"),
        "int16": ("int4", "uint4", "int8", "int16"),
    },
    narrow_accumulators=False,
    grouped_convs=False,
    kernels={
        **_LITERT_KERNELS,
        **_on(
            "DEPTH_TO_SPACE DIV GELU INSTANCE_NORM PRELU RESIZE_BILINEAR RMS_NORM RSQRT SPACE_TO_DEPTH SQRT TILE",
            *_CODES,
            "uint8",
        ),
        **_on("ELU EXP", "uint8", "int16"),  # ONE's importer takes only what its quantizer writes
    },
    lacks=frozenset({Kind.ATAN2, *SEGMENTS.values()}),
    scale_for_each_channel=True,
    flat_products=True,
    weak_tables=("uint8",),  # onert runs uint8 files, but not their tables
    sums_saturate=False,
    fine_softmax=False,
    leaky_softmax=False,
    lifts_ties=False,
    casts_codes=False,
    reshapes_to_scalars=False,
    missing_casts=frozenset({("uint8", "uint8")}),
    spellings={"adjX": "adjointLhs", "adjY": "adjointRhs"},
)
