"""The built-in operators that the writer uses, and what each asks of its tensors."""

from dataclasses import dataclass
from enum import IntEnum

from requant.grid import INT16, Grid


class Padding(IntEnum):
    SAME = 0
    VALID = 1


FUSED_ACTIVATIONS = {"RELU": 1, "RELU_N1_TO_1": 2, "RELU6": 3}
CLAMPS = {"RELU": (0.0, float("inf")), "RELU6": (0.0, 6.0), "RELU_N1_TO_1": (-1.0, 1.0)}
LARGEST_GAIN = 2.0**14
"""Kernels multiply by a ratio of scales with a shift in 32 bits. Beyond this it wraps round, or they abort."""
LARGEST_LAYER_GAIN = 256.0
"""XNNPACK refuses the whole model if one count of an accumulator is this many steps of the output."""
PLUMBING = ("QUANTIZE", "DEQUANTIZE", "CAST", "RESHAPE", "SQUEEZE", "TRANSPOSE", "SHAPE")
"""The kinds that do no arithmetic of the model's own."""
LAYERS = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "TRANSPOSE_CONV": 0, "FULLY_CONNECTED": 0}
"""The kinds with a weight and a bias, and the weight's axis of output channels."""
NORMS = ("RMS_NORM", "INSTANCE_NORM")
"""The kinds whose other inputs are constants with a scale for each channel, in the type of the activations."""
SEGMENTS = {
    "ADD": "UNSORTED_SEGMENT_SUM",
    "MUL": "UNSORTED_SEGMENT_PROD",
    "MAXIMUM": "UNSORTED_SEGMENT_MAX",
    "MINIMUM": "UNSORTED_SEGMENT_MIN",
}
"""For a kind on two operands, the one that applies it among all rows with the same index."""
FINE_SOFTMAX = Grid.of(INT16, 2.0**-16, INT16.lowest)
"""What the int8 kernel writes if its output is int16. No other 16-bit tensor has a zero point."""


@dataclass(frozen=True)
class Kernel:
    options: str = ""
    """The name of its options table, less `Options`."""
    versions: tuple[int, int, int] = (1, 0, 0)
    """The least operator version for floats, and for LiteRT's 8-bit and 16-bit kernels: 0 where it has none, or one
    that is far off, as those for 16-bit EXP, GELU, PRELU and RESIZE_BILINEAR are."""
    data: tuple[int, ...] | None = (0,)
    """The inputs that are activations. None means all."""
    keeps_grid: bool = False
    """Whether it cannot rescale, whatever the target says: it passes codes on, or their average."""
    op: str = ""
    """The ONNX op under which a target lists its limits."""
    fuses: bool = False
    steps_at_16_bits: int = 0
    """The error of a kernel that interpolates in a table."""


def _moves(options: str, versions: tuple[int, int, int], data: tuple[int, ...] | None = (0,), op: str = "") -> Kernel:
    return Kernel(options, versions, data, keeps_grid=True, op=op)


_BOTH = (0, 1)

KERNELS = {
    "CONV_2D": Kernel("Conv2D", (1, 3, 4), fuses=True),
    "DEPTHWISE_CONV_2D": Kernel("DepthwiseConv2D", (1, 3, 5), fuses=True),
    "TRANSPOSE_CONV": Kernel("TransposeConv", (3, 3, 3), (2,)),
    "FULLY_CONNECTED": Kernel("FullyConnected", (5, 5, 7), fuses=True),
    "BATCH_MATMUL": Kernel("BatchMatMul", (1, 2, 3), _BOTH),
    "AVERAGE_POOL_2D": Kernel("Pool2D", (1, 2, 3), keeps_grid=True, fuses=True),
    "MAX_POOL_2D": Kernel("Pool2D", (1, 2, 3), keeps_grid=True, fuses=True),
    "ADD": Kernel("Add", (1, 2, 4), _BOTH, op="Add", fuses=True),
    "SUB": Kernel("Sub", (1, 2, 5), _BOTH, op="Sub", fuses=True),
    "MUL": Kernel("Mul", (1, 2, 4), _BOTH, op="Mul", fuses=True),
    "DIV": Kernel("Div", data=_BOTH),
    "POW": Kernel("Pow", data=_BOTH),
    "PRELU": Kernel("", (1, 1, 0), _BOTH),
    "MAXIMUM": _moves("MaximumMinimum", (1, 2, 4), _BOTH),
    "MINIMUM": _moves("MaximumMinimum", (1, 2, 4), _BOTH),
    "RELU": Kernel("", (1, 2, 3)),
    "RELU6": Kernel("", (1, 2, 3)),
    "RELU_N1_TO_1": Kernel("", (1, 1, 0)),
    "LEAKY_RELU": Kernel("LeakyRelu", (1, 2, 2), op="LeakyRelu"),
    "LOGISTIC": Kernel("", (1, 2, 3), op="Sigmoid"),
    "TANH": Kernel("", (1, 2, 3), op="Tanh", steps_at_16_bits=2),
    "SOFTMAX": Kernel("Softmax", (1, 2, 3), op="Softmax"),
    "LOG_SOFTMAX": Kernel("LogSoftmax"),
    "HARD_SWISH": Kernel("HardSwish", (1, 1, 0), op="HardSwish"),
    "GELU": Kernel("Gelu", (1, 2, 0), op="Gelu"),
    "ABS": Kernel("Abs", (1, 2, 3)),
    "EXP": Kernel("Exp", (1, 2, 0)),
    "ELU": Kernel("", (1, 1, 0)),
    **{kind: Kernel() for kind in "LOG SQRT RSQRT SIN COS FLOOR CEIL ROUND SIGN NEG LOGICAL_NOT".split()},
    **{kind: Kernel(data=_BOTH) for kind in "EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL NOT_EQUAL".split()},
    **{kind: Kernel(data=_BOTH) for kind in "LOGICAL_AND LOGICAL_OR FLOOR_MOD ATAN2".split()},
    "MEAN": Kernel("Reducer", (1, 2, 3), op="ReduceMean"),
    "SUM": Kernel("Reducer", (1, 2, 2), op="ReduceSum"),
    "REDUCE_PROD": Kernel("Reducer"),
    "REDUCE_MAX": _moves("Reducer", (1, 2, 3)),
    "REDUCE_MIN": _moves("Reducer", (1, 2, 3)),
    "CUMSUM": Kernel("Cumsum"),
    "ARG_MAX": Kernel("ArgMax", (1, 2, 0), ()),
    "ARG_MIN": Kernel("ArgMin", (1, 2, 0), ()),
    "LOCAL_RESPONSE_NORMALIZATION": Kernel("LocalResponseNormalization"),
    "RMS_NORM": Kernel("RmsNorm"),
    "INSTANCE_NORM": Kernel("InstanceNorm"),
    "RESHAPE": _moves("", (1, 1, 1), op="Reshape"),
    "SQUEEZE": _moves("Squeeze", (1, 1, 1), op="Squeeze"),
    "TRANSPOSE": _moves("Transpose", (1, 2, 5), op="Transpose"),
    "CONCATENATION": _moves("Concatenation", (1, 2, 3), None, "Concat"),
    "SPLIT": _moves("Split", (1, 2, 4), (1,), "Split"),
    "SLICE": _moves("Slice", (1, 2, 4), op="Slice"),
    "STRIDED_SLICE": _moves("StridedSlice", (1, 2, 2), op="Slice"),
    "GATHER": _moves("Gather", (1, 2, 4), op="Gather"),
    "TOPK_V2": _moves("TopKV2", (1, 2, 3)),
    "PAD": _moves("Pad", (1, 2, 3), op="Pad"),
    "PADV2": _moves("PadV2", (1, 2, 3), (0, 2), "Pad"),
    "MIRROR_PAD": _moves("MirrorPad", (1, 2, 3), op="Pad"),
    "BROADCAST_TO": _moves("BroadcastTo", (2, 3, 3), op="Expand"),
    "TILE": _moves("Tile", (1, 3, 3), op="Tile"),
    "SELECT_V2": _moves("SelectV2", (1, 1, 1), (1, 2), "Where"),
    "DEPTH_TO_SPACE": _moves("DepthToSpace", (1, 2, 0)),
    "SPACE_TO_DEPTH": _moves("SpaceToDepth", (1, 2, 0)),
    "RESIZE_NEAREST_NEIGHBOR": _moves("ResizeNearestNeighbor", (3, 3, 4), op="Resize"),
    "RESIZE_BILINEAR": _moves("ResizeBilinear", (3, 3, 0), op="Resize"),
    "QUANTIZE": Kernel("Quantize", (1, 1, 2), ()),
    "DEQUANTIZE": Kernel("Dequantize", (1, 2, 3), ()),
    "CAST": Kernel("", (1, 1, 1), ()),
    "SHAPE": Kernel("Shape", (1, 1, 1), ()),
    "FILL": Kernel("Fill", data=()),
    "RANGE": Kernel("Range", data=()),
    "WHERE": Kernel("Where", data=()),
    "NON_MAX_SUPPRESSION_V4": Kernel("NonMaxSuppressionV4", data=()),
    **{kind: Kernel() for kind in SEGMENTS.values()},
}
