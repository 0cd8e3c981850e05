"""The operators of a program. `interpret.py` says what each computes.

An operator's op is a `Kind`, or one of the classes below if it has attributes. Unless it only moves codes, it means:
dequantize the inputs, compute on real values, and round to the output's grid.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, NamedTuple

from requant.grid import Grid
from requant.program.sizes import Shape


class Kind(Enum):
    # Layers read an input, a weight and a bias. Weights are OHWI, 1HWO if depthwise, and OI if dense.
    # CONV and DENSE may also read the result of a MEASURE, which is then their input's scale and zero point.
    CONV = auto()
    DEPTHWISE_CONV = auto()
    TRANSPOSED_CONV = auto()
    DENSE = auto()
    MATMUL = auto()
    FREE_PRODUCT = auto()
    """A MATMUL of floats, neither of them transposed, for a right operand whose sizes are formulas."""
    BLOCK_PRODUCT = auto()
    """Of the result of ROUND_BLOCKS and 4-bit weights: their packed codes, their scales, and any zero points."""
    ATTENTION = auto()
    AVERAGE_POOL = auto()
    MAX_POOL = auto()

    # Two operands, with broadcasting.
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    POW = auto()
    PRELU = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    FLOOR_MOD = auto()
    ATAN2 = auto()
    AND = auto()
    OR = auto()
    EQUAL = auto()
    NOT_EQUAL = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    GREATER = auto()
    GREATER_EQUAL = auto()

    # One operand.
    RELU = auto()
    RELU6 = auto()
    CLAMP_TO_ONE = auto()
    LEAKY_RELU = auto()
    SIGMOID = auto()
    TANH = auto()
    HARD_SWISH = auto()
    GELU = auto()
    ELU = auto()
    ABS = auto()
    NEG = auto()
    EXP = auto()
    LOG = auto()
    SQRT = auto()
    RSQRT = auto()
    SIN = auto()
    COS = auto()
    FLOOR = auto()
    CEIL = auto()
    ROUND = auto()
    SIGN = auto()
    NOT = auto()
    LOOK_UP = auto()
    """Each byte of the first input picks one of the 256 in the second."""

    # Along axes. Softmaxes, RMS_NORM and TOP_K take the last.
    SOFTMAX = auto()
    LOG_SOFTMAX = auto()
    MEAN = auto()
    SUM = auto()
    REDUCE_PROD = auto()
    REDUCE_MAX = auto()
    REDUCE_MIN = auto()
    CUMSUM = auto()
    ARG_MAX = auto()
    ARG_MIN = auto()
    TOP_K = auto()
    RMS_NORM = auto()
    STANDARDIZE = auto()
    INSTANCE_NORM = auto()
    LOCAL_RESPONSE_NORM = auto()

    # Data movement. RESHAPE, BROADCAST, TILE and the resizes read their sizes from a second input.
    RESHAPE = auto()
    TRANSPOSE = auto()
    CONCAT = auto()
    SPLIT = auto()
    SLICE = auto()
    GATHER = auto()
    PAD = auto()
    REFLECT_PAD = auto()
    BROADCAST = auto()
    TILE = auto()
    SELECT = auto()
    DEPTH_TO_SPACE = auto()
    SPACE_TO_DEPTH = auto()
    RESIZE_NEAREST = auto()
    RESIZE_LINEAR = auto()

    # Types, shapes and indices. CAST converts the stored numbers, and QUANTIZE also changes one grid to another.
    QUANTIZE = auto()
    DEQUANTIZE = auto()
    CAST = auto()
    MEASURE = auto()
    """The scale and the zero point of DynamicQuantizeLinear, as two floats."""
    QUANTIZE_MEASURED = auto()
    ROUND_BLOCKS = auto()
    SHAPE = auto()
    SIZES = auto()
    FILL = auto()
    RANGE = auto()
    NON_ZERO = auto()
    NON_MAX_SUPPRESSION = auto()
    SEGMENT_SUM = auto()
    SEGMENT_PROD = auto()
    SEGMENT_MAX = auto()
    SEGMENT_MIN = auto()

    UNSUPPORTED = auto()
    """Stands in for a node that cannot be lowered, until the error is raised."""


Pair = tuple[int, int]
Placing = Literal["asymmetric", "half_pixel", "align_corners"]


class Window(NamedTuple):
    """How a kernel slides over height and width."""

    strides: Pair = (1, 1)
    dilations: Pair = (1, 1)
    pads: tuple[Pair, Pair] | None = ((0, 0), (0, 0))
    """Before and after, on each axis. None where the sizes are symbolic, and the padding is what gives one output for
    each stride, with the odd element after."""
    channels_first: bool = False


@dataclass(frozen=True)
class Conv:
    kind: Kind
    window: Window
    multiplier: int = 1
    """For a depthwise one, the outputs for each input channel."""


@dataclass(frozen=True)
class TransposedConv:
    """A transposed convolution. Its fourth input is the shape of its output."""

    strides: Pair
    crops: tuple[Pair, Pair]
    """What is dropped before and after, on each axis. A negative count adds rows that hold only the bias."""
    channels_first: bool = False
    kind = Kind.TRANSPOSED_CONV


@dataclass(frozen=True)
class Pool:
    """An average leaves the padding out of its count."""

    kind: Kind
    window: Window
    size: Pair


@dataclass(frozen=True)
class MatMul:
    transposes: tuple[bool, bool]
    kind = Kind.MATMUL


@dataclass(frozen=True)
class LeakyRelu:
    slope: float
    kind = Kind.LEAKY_RELU


@dataclass(frozen=True)
class Gelu:
    approximate: bool = False
    kind = Kind.GELU


@dataclass(frozen=True)
class Reduce:
    kind: Kind
    axes: tuple[int, ...]
    keep: bool


@dataclass(frozen=True)
class OnAxis:
    """CONCAT, SPLIT into equal parts, GATHER, ARG_MAX or ARG_MIN."""

    kind: Kind
    axis: int


@dataclass(frozen=True)
class CumSum:
    axis: int
    exclusive: bool
    reverse: bool
    kind = Kind.CUMSUM


@dataclass(frozen=True)
class Norm:
    """RMS_NORM with a gain, or INSTANCE_NORM of an image whose channels are last, with a gain and a shift."""

    kind: Kind
    epsilon: float


@dataclass(frozen=True)
class Standardize:
    """A layer norm or an RMS norm of floats, without its gain."""

    epsilon: float
    centered: bool
    kind = Kind.STANDARDIZE


class ScoreStep(NamedTuple):
    """A factor, a rounding, the Add of a mask, or `fill` wherever a mask of booleans differs from `kept`."""

    factor: float = 1.0
    rounding: Grid | None = None
    mask: int | None = None
    fill: float | None = None
    kept: bool = True


MOST_SCORE_STEPS, MOST_MASKS = 6, 2


@dataclass(frozen=True)
class Attention:
    """It reads queries, keys, values and masks, whose axes are batch, heads, rows and features or keys. Several heads
    of queries may share one of keys and values. Its result has its rows before its heads."""

    orders: tuple[tuple[int, ...], ...]
    """In which the first three have those axes."""
    steps: tuple[ScoreStep, ...]
    rounding: Grid | None
    """Of the weights."""
    zero_if_all_masked: bool
    first_node: str = ""
    """The name of the ONNX node that multiplies queries and keys."""
    kind = Kind.ATTENTION


BLOCK_END_BYTES = 8


@dataclass(frozen=True)
class RoundBlocks:
    """Each block of a row becomes int8 codes on a scale of its own, then that scale, and then the sum of the codes."""

    size: int
    kind = Kind.ROUND_BLOCKS


@dataclass(frozen=True)
class Sizes:
    """What formulas come to, as a vector. Its input is not read."""

    values: Shape
    kind = Kind.SIZES


@dataclass(frozen=True)
class LocalResponseNorm:
    radius: int
    bias: float
    alpha: float
    beta: float
    kind = Kind.LOCAL_RESPONSE_NORM


@dataclass(frozen=True)
class Transpose:
    perm: tuple[int, ...]
    kind = Kind.TRANSPOSE


@dataclass(frozen=True)
class Slice:
    cuts: tuple[slice, ...]
    """One for each axis, as NumPy reads them."""
    kind = Kind.SLICE


@dataclass(frozen=True)
class Pad:
    """PAD fills with zero, or with its second input."""

    kind: Kind
    widths: tuple[Pair, ...]


@dataclass(frozen=True)
class Blocks:
    """DEPTH_TO_SPACE or SPACE_TO_DEPTH, of an image whose channels are last."""

    kind: Kind
    size: int


@dataclass(frozen=True)
class Resize:
    """A resize of an image whose channels are last."""

    kind: Kind
    placing: Placing


Op = (
    Kind
    | Conv
    | TransposedConv
    | Pool
    | MatMul
    | LeakyRelu
    | Gelu
    | Reduce
    | OnAxis
    | CumSum
    | Norm
    | Standardize
    | Attention
    | RoundBlocks
    | Sizes
    | LocalResponseNorm
    | Transpose
    | Slice
    | Pad
    | Blocks
    | Resize
)


def kind_of(op: Op) -> Kind:
    return op if isinstance(op, Kind) else op.kind


def sizes_in(op: Op) -> Shape:
    """Those among its attributes, which may be formulas."""
    if isinstance(op, Slice):
        return tuple(end for cut in op.cuts for end in (cut.start, cut.stop) if end is not None)
    return op.values if isinstance(op, Sizes) else ()


LAYERS = {Kind.CONV: 0, Kind.DEPTHWISE_CONV: 3, Kind.TRANSPOSED_CONV: 0, Kind.DENSE: 0}
"""Each with its weight's axis of output channels."""
CLAMPS = {Kind.RELU: (0.0, math.inf), Kind.RELU6: (0.0, 6.0), Kind.CLAMP_TO_ONE: (-1.0, 1.0)}
COMPARISONS = (Kind.EQUAL, Kind.NOT_EQUAL, Kind.LESS, Kind.LESS_EQUAL, Kind.GREATER, Kind.GREATER_EQUAL)
SEGMENTS = {
    Kind.ADD: Kind.SEGMENT_SUM,
    Kind.MUL: Kind.SEGMENT_PROD,
    Kind.MAXIMUM: Kind.SEGMENT_MAX,
    Kind.MINIMUM: Kind.SEGMENT_MIN,
}
"""For a kind on two operands, the one that applies it among all rows with the same index."""
ELEMENTWISE = frozenset(
    {
        *(kind for kind in Kind if Kind.ADD.value <= kind.value <= Kind.LOOK_UP.value),
        *(Kind.SELECT, Kind.QUANTIZE, Kind.DEQUANTIZE, Kind.CAST),
    }
)
PLUMBING = (Kind.QUANTIZE, Kind.DEQUANTIZE, Kind.CAST, Kind.RESHAPE, Kind.TRANSPOSE, Kind.SHAPE, Kind.SIZES)
"""The kinds that do no arithmetic of the model's own."""
_MOVES = {
    Kind.RESHAPE: "Reshape",
    Kind.TRANSPOSE: "Transpose",
    Kind.CONCAT: "Concat",
    Kind.SPLIT: "Split",
    Kind.SLICE: "Slice",
    Kind.GATHER: "Gather",
    Kind.PAD: "Pad",
    Kind.REFLECT_PAD: "Pad",
    Kind.BROADCAST: "Expand",
    Kind.TILE: "Tile",
    Kind.SELECT: "Where",
    Kind.RESIZE_NEAREST: "Resize",
    Kind.RESIZE_LINEAR: "Resize",
}
KEEP_GRID = frozenset(
    {
        *_MOVES,
        *(Kind.AVERAGE_POOL, Kind.MAX_POOL, Kind.MAXIMUM, Kind.MINIMUM, Kind.REDUCE_MAX, Kind.REDUCE_MIN),
        *(Kind.TOP_K, Kind.DEPTH_TO_SPACE, Kind.SPACE_TO_DEPTH),
    }
)
"""The kinds that cannot rescale: they pass codes on, or their average."""
ONNX_OPS = {
    **_MOVES,
    Kind.ADD: "Add",
    Kind.SUB: "Sub",
    Kind.MUL: "Mul",
    Kind.LEAKY_RELU: "LeakyRelu",
    Kind.SIGMOID: "Sigmoid",
    Kind.TANH: "Tanh",
    Kind.SOFTMAX: "Softmax",
    Kind.HARD_SWISH: "HardSwish",
    Kind.GELU: "Gelu",
    Kind.MEAN: "ReduceMean",
    Kind.SUM: "ReduceSum",
}
"""The name under which a target lists a kind's limits."""
