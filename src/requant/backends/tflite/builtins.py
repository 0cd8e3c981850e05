"""The schema's built-in operator for each kind of a program's."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from requant.program.ir import Dataflow, Step
from requant.program.ops import Kind


@dataclass(eq=False)
class FileOperator(Step):
    kind: str
    """A name from the schema's `BuiltinOperator`."""
    options: dict[str, Any] = field(default_factory=dict)
    """Fields of its options table, as the schema's object API spells them."""


File = Dataflow[FileOperator]
"""A program in the schema's own terms."""


class Builtin(NamedTuple):
    kind: Kind
    options: str = ""
    """The name of its options table, less `Options`."""
    versions: tuple[int, int, int] = (1, 0, 0)
    """The least operator version for floats, and for LiteRT's 8-bit and 16-bit kernels: 0 where it has none, or one
    that is far off, as those for 16-bit EXP, GELU, PRELU and RESIZE_BILINEAR are."""


_FLOAT_ONLY = """LOG SQRT RSQRT SIN COS FLOOR CEIL ROUND SIGN NEG EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL NOT_EQUAL
    FLOOR_MOD ATAN2"""

BUILTINS = {
    "CONV_2D": Builtin(Kind.CONV, "Conv2D", (1, 3, 4)),
    "DEPTHWISE_CONV_2D": Builtin(Kind.DEPTHWISE_CONV, "DepthwiseConv2D", (1, 3, 5)),
    "TRANSPOSE_CONV": Builtin(Kind.TRANSPOSED_CONV, "TransposeConv", (3, 3, 3)),
    "FULLY_CONNECTED": Builtin(Kind.DENSE, "FullyConnected", (5, 5, 7)),
    "BATCH_MATMUL": Builtin(Kind.MATMUL, "BatchMatMul", (1, 2, 3)),
    "AVERAGE_POOL_2D": Builtin(Kind.AVERAGE_POOL, "Pool2D", (1, 2, 3)),
    "MAX_POOL_2D": Builtin(Kind.MAX_POOL, "Pool2D", (1, 2, 3)),
    "ADD": Builtin(Kind.ADD, "Add", (1, 2, 4)),
    "SUB": Builtin(Kind.SUB, "Sub", (1, 2, 5)),
    "MUL": Builtin(Kind.MUL, "Mul", (1, 2, 4)),
    "DIV": Builtin(Kind.DIV, "Div"),
    "POW": Builtin(Kind.POW, "Pow"),
    "PRELU": Builtin(Kind.PRELU, "", (1, 1, 0)),
    "MAXIMUM": Builtin(Kind.MAXIMUM, "MaximumMinimum", (1, 2, 4)),
    "MINIMUM": Builtin(Kind.MINIMUM, "MaximumMinimum", (1, 2, 4)),
    "RELU": Builtin(Kind.RELU, "", (1, 2, 3)),
    "RELU6": Builtin(Kind.RELU6, "", (1, 2, 3)),
    "RELU_N1_TO_1": Builtin(Kind.CLAMP_TO_ONE, "", (1, 1, 0)),
    "LEAKY_RELU": Builtin(Kind.LEAKY_RELU, "LeakyRelu", (1, 2, 2)),
    "LOGISTIC": Builtin(Kind.SIGMOID, "", (1, 2, 3)),
    "TANH": Builtin(Kind.TANH, "", (1, 2, 3)),
    "SOFTMAX": Builtin(Kind.SOFTMAX, "Softmax", (1, 2, 3)),
    "LOG_SOFTMAX": Builtin(Kind.LOG_SOFTMAX, "LogSoftmax"),
    "HARD_SWISH": Builtin(Kind.HARD_SWISH, "HardSwish", (1, 1, 0)),
    "GELU": Builtin(Kind.GELU, "Gelu", (1, 2, 0)),
    "ABS": Builtin(Kind.ABS, "Abs", (1, 2, 3)),
    "EXP": Builtin(Kind.EXP, "Exp", (1, 2, 0)),
    "ELU": Builtin(Kind.ELU, "", (1, 1, 0)),
    **{name: Builtin(Kind[name]) for name in _FLOAT_ONLY.split()},
    **{f"LOGICAL_{name}": Builtin(Kind[name]) for name in ("NOT", "AND", "OR")},
    "MEAN": Builtin(Kind.MEAN, "Reducer", (1, 2, 3)),
    "SUM": Builtin(Kind.SUM, "Reducer", (1, 2, 2)),
    "REDUCE_PROD": Builtin(Kind.REDUCE_PROD, "Reducer"),
    "REDUCE_MAX": Builtin(Kind.REDUCE_MAX, "Reducer", (1, 2, 3)),
    "REDUCE_MIN": Builtin(Kind.REDUCE_MIN, "Reducer", (1, 2, 3)),
    "CUMSUM": Builtin(Kind.CUMSUM, "Cumsum"),
    "ARG_MAX": Builtin(Kind.ARG_MAX, "ArgMax", (1, 2, 0)),
    "ARG_MIN": Builtin(Kind.ARG_MIN, "ArgMin", (1, 2, 0)),
    "LOCAL_RESPONSE_NORMALIZATION": Builtin(Kind.LOCAL_RESPONSE_NORM, "LocalResponseNormalization"),
    "RMS_NORM": Builtin(Kind.RMS_NORM, "RmsNorm"),
    "INSTANCE_NORM": Builtin(Kind.INSTANCE_NORM, "InstanceNorm"),
    "RESHAPE": Builtin(Kind.RESHAPE, "", (1, 1, 1)),
    "SQUEEZE": Builtin(Kind.RESHAPE, "Squeeze", (1, 1, 1)),
    "TRANSPOSE": Builtin(Kind.TRANSPOSE, "Transpose", (1, 2, 5)),
    "CONCATENATION": Builtin(Kind.CONCAT, "Concatenation", (1, 2, 3)),
    "SPLIT": Builtin(Kind.SPLIT, "Split", (1, 2, 4)),
    "SLICE": Builtin(Kind.SLICE, "Slice", (1, 2, 4)),
    "STRIDED_SLICE": Builtin(Kind.SLICE, "StridedSlice", (1, 2, 2)),
    "GATHER": Builtin(Kind.GATHER, "Gather", (1, 2, 4)),
    "TOPK_V2": Builtin(Kind.TOP_K, "TopKV2", (1, 2, 3)),
    "PAD": Builtin(Kind.PAD, "Pad", (1, 2, 3)),
    "PADV2": Builtin(Kind.PAD, "PadV2", (1, 2, 3)),
    "MIRROR_PAD": Builtin(Kind.REFLECT_PAD, "MirrorPad", (1, 2, 3)),
    "BROADCAST_TO": Builtin(Kind.BROADCAST, "BroadcastTo", (2, 3, 3)),
    "TILE": Builtin(Kind.TILE, "Tile", (1, 3, 3)),
    "SELECT_V2": Builtin(Kind.SELECT, "SelectV2", (1, 1, 1)),
    "DEPTH_TO_SPACE": Builtin(Kind.DEPTH_TO_SPACE, "DepthToSpace", (1, 2, 0)),
    "SPACE_TO_DEPTH": Builtin(Kind.SPACE_TO_DEPTH, "SpaceToDepth", (1, 2, 0)),
    "RESIZE_NEAREST_NEIGHBOR": Builtin(Kind.RESIZE_NEAREST, "ResizeNearestNeighbor", (3, 3, 4)),
    "RESIZE_BILINEAR": Builtin(Kind.RESIZE_LINEAR, "ResizeBilinear", (3, 3, 0)),
    "QUANTIZE": Builtin(Kind.QUANTIZE, "Quantize", (1, 1, 2)),
    "DEQUANTIZE": Builtin(Kind.DEQUANTIZE, "Dequantize", (1, 2, 3)),
    "CAST": Builtin(Kind.CAST, "", (1, 1, 1)),
    "SHAPE": Builtin(Kind.SHAPE, "Shape", (1, 1, 1)),
    "FILL": Builtin(Kind.FILL, "Fill"),
    "RANGE": Builtin(Kind.RANGE, "Range"),
    "WHERE": Builtin(Kind.NON_ZERO, "Where"),
    "NON_MAX_SUPPRESSION_V4": Builtin(Kind.NON_MAX_SUPPRESSION, "NonMaxSuppressionV4"),
    **{f"UNSORTED_SEGMENT_{how}": Builtin(Kind[f"SEGMENT_{how}"]) for how in ("SUM", "PROD", "MAX", "MIN")},
}
NAMES = {builtin.kind: name for name, builtin in reversed(BUILTINS.items())}
"""Each kind's usual operator."""
