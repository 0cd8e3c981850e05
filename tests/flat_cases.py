"""One small graph for each way that an op is written as TFLite or Circle, and helpers to convert and run them."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import onnx
from graphs import codes, feeds, floats, graph, grid, run

import requant
from requant.backends.tflite.dialect import CIRCLE, TFLITE
from requant.backends.tflite.serialize import read


class Case(NamedTuple):
    inputs: str
    """As in `a[1,4,8,8] b[4]`."""
    nodes: str
    """They compute `r`."""
    kinds: str
    """Operators that the int8 file must have."""
    constants: dict
    integer: bool


def case(inputs, nodes, kinds="", integer=True, **constants):
    return Case(inputs, nodes, kinds, constants, integer)


def ints(*values):
    return np.array(values, np.int64)


def layer(*shape, axis=0, channels=None):
    """Weights `c` on the per-channel grid `gw`, and a float bias."""
    scales = np.linspace(0.002, 0.004, shape[axis])
    return {"c": codes(*shape), "gw": grid(scales, 0, np.int8), "bias": floats(channels or shape[axis], spread=0.3)}


def conv(inputs, attributes, shape, kinds):
    return case(inputs, f"w = Weight<axis=0>(c, gw) r = Conv<{attributes}>(a, w, bias)", kinds, **layer(*shape))


def deconv(inputs, attributes, shape, kinds="TRANSPOSE_CONV", channels=None):
    nodes = f"w = Weight<axis=1>(c, gw) r = ConvTranspose<{attributes}>(a, w, bias)"
    return case(inputs, nodes, kinds, **layer(*shape, axis=1, channels=channels))


def resize(attributes, kinds, scales=(1, 1, 2, 2), inputs="a[1,4,6,5]", integer=True):
    return case(inputs, f'r = Resize<{attributes}>(a, "", s)', kinds, integer, s=np.array(scales, np.float32))


IMAGE, SEQUENCE, TOKENS = "a[1,4,8,8]", "a[1,4,16]", "a[2,5,8]"
TWO = "a[1,4,8,8] b[1,4,8,8]"
_MODE = "coordinate_transformation_mode"

CASES = {
    "conv": conv(IMAGE, "pads=[1,1,1,1]", (6, 4, 3, 3), "CONV_2D"),
    "conv-strided": conv(IMAGE, "pads=[1,1,1,1], strides=[2,2]", (6, 4, 3, 3), "PAD CONV_2D"),
    "conv-uneven": conv("a[2,4,9,7]", "pads=[0,2,1,0], strides=[2,1], dilations=[1,2]", (6, 4, 2, 3), "CONV_2D"),
    "conv-same-lower": conv(IMAGE, 'auto_pad="SAME_LOWER"', (6, 4, 2, 2), "PAD CONV_2D"),
    "conv-grouped": conv(IMAGE, "group=2", (6, 2, 3, 3), "CONV_2D"),
    "conv-depthwise": conv(IMAGE, "group=4, pads=[1,1,1,1]", (4, 1, 3, 3), "DEPTHWISE_CONV_2D"),
    "conv-multiplier": conv(IMAGE, "group=4, dilations=[2,2]", (8, 1, 3, 3), "DEPTHWISE_CONV_2D"),
    "conv-1d": conv(SEQUENCE, "pads=[4,0], dilations=[2]", (6, 4, 3), "CONV_2D"),
    "conv-1d-depthwise": conv(SEQUENCE, "group=4, strides=[2], pads=[2,2]", (4, 1, 5), "DEPTHWISE_CONV_2D"),
    "deconv": deconv(IMAGE, "strides=[2,2]", (4, 3, 2, 2)),
    "deconv-same": deconv(IMAGE, "strides=[2,2], pads=[1,1,1,1]", (4, 3, 4, 4)),
    "deconv-cropped": deconv(IMAGE, "strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]", (4, 3, 3, 3)),
    "deconv-extended": deconv(IMAGE, "strides=[3,2], output_padding=[2,1]", (4, 3, 3, 3)),
    "deconv-auto": deconv(IMAGE, 'strides=[2,2], auto_pad="SAME_LOWER"', (4, 3, 3, 3)),
    "deconv-grouped": deconv(IMAGE, "strides=[2,2], group=2, dilations=[2,1]", (4, 3, 3, 3), channels=6),
    "deconv-far": deconv(IMAGE, "strides=[4,4], pads=[2,2,2,2]", (4, 3, 8, 8)),
    "conv-far": conv("a[1,4,16,16]", "strides=[4,4], pads=[1,1,2,2]", (6, 4, 7, 7), "CONV_2D"),
    "nearest-threefold": resize(f'{_MODE}="asymmetric", nearest_mode="floor"', "RESIZE_NEAREST_NEIGHBOR", (1, 1, 3, 3)),
    "concat-many": case(IMAGE, f"r = Concat<axis=2>({', '.join('a' * 23)})", "CONCATENATION"),
    "deconv-1d": deconv(SEQUENCE, "strides=[4], pads=[2,2]", (4, 3, 8)),
    "gemm": case(
        "a[3,8]", "w = Weight<axis=0>(c, gw) r = Gemm<transB=1>(a, w, bias)", "FULLY_CONNECTED", **layer(5, 8)
    ),
    "gemm-scaled": case(
        "a[8,3]",
        "w = Weight<axis=1>(c, gw) r = Gemm<transA=1, alpha=0.5, beta=2.0>(a, w, bias)",
        "FULLY_CONNECTED",
        **layer(8, 5, axis=1),
    ),
    "matmul-bias": case(
        TOKENS, "w = Weight<axis=1>(c, gw) p = MatMul(a, w) r = Add(p, bias)", "FULLY_CONNECTED", **layer(8, 5, axis=1)
    ),
    "matmul-vector": case(
        "a[8]", "w = Weight<axis=1>(c, gw) r = MatMul(a, w)", "FULLY_CONNECTED", **layer(8, 5, axis=1)
    ),
    "matmul": case("a[2,3,5,8] b[2,3,8,4]", "r = MatMul(a, b)", "BATCH_MATMUL"),
    "matmul-adjoint": case("a[2,5,8] b[1,4,8]", "k = Transpose<perm=[0,2,1]>(b) r = MatMul(a, k)", "BATCH_MATMUL"),
    "matmul-by-vector": case("a[2,5,8] b[8]", "r = MatMul(a, b)", "BATCH_MATMUL"),
    "matmul-weight-first": case(
        TOKENS, "w = Weight(c, gw) r = MatMul(w, a)", "BATCH_MATMUL", c=codes(3, 5), gw=grid(0.01, 0, np.int8)
    ),
    "max-pool": case(IMAGE, "r = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(a)", "PADV2 MAX_POOL_2D"),
    "max-pool-ceil": case(IMAGE, "r = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(a)", "MAX_POOL_2D"),
    "max-pool-1d": case(SEQUENCE, "r = MaxPool<kernel_shape=[2], strides=[2]>(a)", "MAX_POOL_2D"),
    "average-pool": case(IMAGE, "r = AveragePool<kernel_shape=[2,2], strides=[2,2]>(a)", "DEPTHWISE_CONV_2D"),
    "average-pool-padded": case(IMAGE, "r = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(a)"),
    "average-pool-edges": case(
        IMAGE, "r = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]>(a)", integer=False
    ),
    "global-average": case(IMAGE, "r = GlobalAveragePool(a)", "MEAN"),
    "global-max": case(IMAGE, "r = GlobalMaxPool(a)", "REDUCE_MAX"),
    "mean": case(TOKENS, "r = ReduceMean(a, axes)", "MEAN", axes=ints(-1)),
    "sum": case(IMAGE, "r = ReduceSum<keepdims=0>(a, axes)", "SUM", axes=ints(1, 3)),
    "min": case(TOKENS, "r = ReduceMin<keepdims=0>(a, axes)", "REDUCE_MIN", axes=ints(1)),
    "l2": case(TOKENS, "r = ReduceL2(a, axes)", integer=False, axes=ints(2)),
    "cumsum": case(TOKENS, "r = CumSum<reverse=1>(a, axis)", "CUMSUM", integer=False, axis=np.int64(1)),
    "add": case(TWO, "r = Add(a, b)", "ADD"),
    "sub-broadcast": case("a[1,4,8,8] b[4,1,1]", "r = Sub(b, a)", "SUB"),
    "mul-broadcast": case("a[1,4,8,8] b[1,4,1,1]", "r = Mul(a, b)", "MUL"),
    "mul-constant": case(IMAGE, "r = Mul(a, k)", "MUL", k=floats(4, 1, 1)),
    "div-scalar": case(IMAGE, "r = Div(a, k)", "MUL", k=3.0),
    "div": case(TWO, "e = Abs(b) d = Add(e, k) r = Div(a, d)", "DIV", integer=False, k=1.0),
    "neg": case(IMAGE, "r = Neg(a)", "MUL"),
    "square": case(IMAGE, "r = Pow(a, k)", "MUL", k=2.0),
    "cube": case(IMAGE, "r = Pow(a, k)", "GATHER", k=3.0),
    "max": case(TWO, "r = Max(a, b)", "MAXIMUM"),
    "prelu": case(IMAGE, "r = PRelu(a, k)", "PRELU", k=floats(4, 1, 1, spread=0.3)),
    "where": case(TWO, "m = Greater(a, b) r = Where(m, a, b)", "SELECT_V2"),
    "relu": case(IMAGE, "r = Relu(a)"),
    "clip": case(IMAGE, "r = Clip(a, low, high)", low=-0.5, high=1.25),
    "leaky-relu": case(IMAGE, "r = LeakyRelu<alpha=0.1>(a)", "LEAKY_RELU"),
    "silu": case(IMAGE, "s = Sigmoid(a) r = Mul(a, s)", "LOGISTIC MUL"),
    "tanh": case(IMAGE, "r = Tanh(a)", "TANH"),
    "gelu": case(TOKENS, "r = Gelu(a)", "GELU"),
    "gelu-tanh": case(TOKENS, 'r = Gelu<approximate="tanh">(a)', "GELU"),
    "gelu-spelled-out": case(
        TOKENS,
        "d = Div(a, root) e = Erf(d) s = Add(e, one) p = Mul(a, s) r = Mul(p, half)",
        root=2**0.5,
        one=1.0,
        half=0.5,
    ),
    "hard-swish": case(IMAGE, "r = HardSwish(a)", "HARD_SWISH"),
    **{
        op.lower(): case(IMAGE, f"r = {op}(a)")
        for op in "Abs Elu Erf Exp Floor HardSigmoid Mish Selu Sin Softplus Softsign".split()
    },
    "swish": case(IMAGE, "r = Swish(a)"),
    "sqrt": case(IMAGE, "m = Abs(a) r = Sqrt(m)", "GATHER"),
    "softmax": case(TOKENS, "r = Softmax(a)", "SOFTMAX"),
    "softmax-inner": case(IMAGE, "r = Softmax<axis=1>(a)", "SOFTMAX"),
    "log-softmax": case(TOKENS, "r = LogSoftmax(a)", "LOG_SOFTMAX", integer=False),
    "layer-norm": case(TOKENS, "r = LayerNormalization(a, k, o)", integer=False, k=floats(8), o=floats(8, seed=1)),
    "instance-norm": case(IMAGE, "r = InstanceNormalization(a, k, o)", integer=False, k=floats(4), o=floats(4, seed=1)),
    "group-norm": case(
        IMAGE, "r = GroupNormalization<num_groups=2>(a, k, o)", integer=False, k=floats(4), o=floats(4, seed=1)
    ),
    "batch-norm": case(
        IMAGE,
        "r = BatchNormalization(a, k, o, o, v)",
        "DEPTHWISE_CONV_2D",
        k=floats(4),
        o=floats(4, seed=1),
        v=np.full(4, 2.0),
    ),
    "lp-norm": case(TOKENS, "r = LpNormalization(a)", integer=False),
    "lrn": case(IMAGE, "r = LRN<size=3, alpha=0.5>(a)", integer=False),
    "concat": case("a[1,4,8,8] b[1,2,8,8]", "r = Concat<axis=1>(a, b)", "CONCATENATION"),
    "split": case(IMAGE, "p, q = Split<axis=1, num_outputs=2>(a) r = Add(p, q)", "SPLIT"),
    "split-uneven": case(IMAGE, "p, q = Split<axis=1>(a, k) r = Concat<axis=1>(q, p)", "SLICE", k=ints(1, 3)),
    "slice": case(
        IMAGE,
        "r = Slice(a, i, j, k, n)",
        "STRIDED_SLICE",
        i=ints(1, -1),
        j=ints(2**62, -(2**62)),
        k=ints(1, -1),
        n=ints(2, -3),
    ),
    "pad": case(IMAGE, "r = Pad(a, k, v)", "PADV2", k=ints(0, 1, 2, -1, 0, 0, 1, 3), v=0.5),
    "pad-reflect": case(IMAGE, 'r = Pad<mode="reflect">(a, k)', "MIRROR_PAD", k=ints(0, 0, 2, 1, 0, 0, 1, 3)),
    "pad-edge": case(IMAGE, 'r = Pad<mode="edge">(a, k)', "GATHER", k=ints(0, 0, 2, 1, 0, 0, 1, 3)),
    "gather": case(IMAGE, "r = Gather<axis=1>(a, k)", "GATHER", k=ints(3, -4, 1, 1).reshape(2, 2)),
    "gather-scalar": case(TOKENS, "r = Gather<axis=1>(a, k)", "GATHER", k=np.int64(-1)),
    "expand": case("a[2,1,8]", "r = Expand(a, k)", "BROADCAST_TO", k=ints(3, 1, 5, 8)),
    "tile": case(TOKENS, "r = Tile(a, k)", "TILE", k=ints(1, 2, 3)),
    "shuffle": case(
        IMAGE,
        "s = Reshape(a, i) p = Transpose<perm=[0,2,1,3,4]>(s) r = Reshape(p, j)",
        i=ints(1, 2, 2, 8, 8),
        j=ints(1, 4, 8, 8),
    ),
    "depth-to-space": case("a[1,8,3,5]", "r = DepthToSpace<blocksize=2>(a)", "DEPTH_TO_SPACE"),
    "pixel-shuffle": case("a[1,8,3,5]", 'r = DepthToSpace<blocksize=2, mode="CRD">(a)', "DEPTH_TO_SPACE"),
    "space-to-depth": case(IMAGE, "r = SpaceToDepth<blocksize=2>(a)", "SPACE_TO_DEPTH"),
    "nearest": resize(f'{_MODE}="asymmetric", nearest_mode="floor"', "RESIZE_NEAREST_NEIGHBOR"),
    "nearest-uneven": resize('nearest_mode="ceil"', "GATHER", (1, 1, 1.5, 0.7)),
    "nearest-1d": resize('mode="nearest"', "RESIZE_NEAREST_NEIGHBOR", (1, 1, 3), SEQUENCE),
    "linear": resize('mode="linear"', "RESIZE_BILINEAR"),
    "linear-corners": resize(f'mode="linear", {_MODE}="align_corners"', "RESIZE_BILINEAR", inputs="a[1,2,60,50]"),
    "linear-aspect": case(
        "a[1,4,7,5]",
        'r = Resize<mode="linear", axes=[2,3], keep_aspect_ratio_policy="not_larger">(a, "", "", k)',
        integer=False,
        k=ints(10, 10),
    ),
    "max-pool-dilated": case(
        IMAGE, "r = MaxPool<kernel_shape=[3,2], dilations=[2,3], strides=[2,1], pads=[1,1,2,0]>(a)", "MAXIMUM"
    ),
    "dot": case("a[8] b[8]", "r = MatMul(a, b)", "BATCH_MATMUL"),
    "gather-elements": case(
        TOKENS, "r = GatherElements<axis=1>(a, k)", "GATHER", k=codes(2, 3, 6, low=-5, high=4, dtype=np.int64)
    ),
    "gather-nd": case(IMAGE, "r = GatherND<batch_dims=1>(a, k)", "GATHER", k=ints(3, -1, 0, 2).reshape(1, 2, 2)),
    "scatter-nd": case("a[4,3,5] b[2,5]", "r = ScatterND(a, k, b)", "GATHER", k=ints(3, 0, -3, 2).reshape(2, 2)),
    "scatter-elements": case(
        "a[2,5] b[2,2]", "r = ScatterElements<axis=1>(a, k, b)", "GATHER", k=ints(4, 0, 1, -2).reshape(2, 2)
    ),
    "top-k": case(TOKENS, "r, i = TopK<axis=1>(a, k)", "TOPK_V2", k=ints(3)),
    "bottom-k": case(TOKENS, "r, i = TopK<largest=0>(a, k)", "TOPK_V2", k=ints(3)),
    "reverse-sequence": case("a[5,2,8]", "r = ReverseSequence(a, k)", "GATHER", k=ints(5, 3)),
    "triangle": case(TOKENS, "r = Trilu<upper=0>(a, k)", "SELECT_V2", k=np.int64(1)),
    "einsum": case("a[2,5,3,8] b[2,4,3,8]", 'r = Einsum<equation="bqhd,bkhd->bhqk">(a, b)', "BATCH_MATMUL"),
    "einsum-weight": case(
        TOKENS, 'w = Weight<axis=0>(c, gw) r = Einsum<equation="oi,...i->...o">(w, a)', "FULLY_CONNECTED", **layer(6, 8)
    ),
    "linear-uneven": resize('mode="linear"', "GATHER", (1, 1, 1.7, 1.5), integer=False),
}

TYPES = {"int8": (0.03, -5, np.int8), "uint8": (0.03, 120, np.uint8), "int16": (0.00015, 0, np.int16)}


def build(name, storage=None):
    """The case's model, with pairs of this type on its inputs and its output."""
    found = CASES[name]
    ports = re.findall(r"(\w)(\[.*?\])", found.inputs)
    inputs = ", ".join(f"float{shape} x{port}" for port, shape in ports)

    def model(before, after, **grids):
        nodes = " ".join(f"{port} = " + before.format(f"x{port}", port) for port, _ in ports)
        made = graph(
            f"({inputs}) => (y) {{ {nodes} {found.nodes} y = {after} }}",
            24 if name == "swish" else 21,
            **found.constants,
            **grids,
        )
        return onnx.shape_inference.infer_shapes(made)

    plain = model("Identity({})", "Identity(r)")
    if storage is None:
        return plain
    scale, zero, dtype = TYPES[storage]
    reach = max(np.abs(outputs[0]).max() for outputs in run(plain, feeds(plain)))
    grids = {f"g{port}": grid(scale * (1 + 0.3 * at), zero, dtype) for at, (port, _) in enumerate(ports)}
    return model("Pair({}, g{})", "Pair(r, gy)", gy=grid(reach * scale / 3.5, zero, dtype), **grids)


def samples(model, count=4):
    given = feeds(model, count)
    return {name: np.stack([feed[name] for feed in given]) for name in given[0]}


def convert(model, format="tflite", **options):
    """The verified result, and the integer model that its bytes hold."""
    result = requant.optimize(model, format=format, **options)
    assert result.report.verification.status == "passed"
    return result, read(result.model, TFLITE if format == "tflite" else CIRCLE)


def kinds(flat):
    return Counter(operator.kind for operator in flat.operators)


def float_kinds(flat):
    return {op.kind for op in flat.operators if op.outputs[0].is_float and op.kind != "DEQUANTIZE"}
