"""Models that reach each algorithm of the native kernels, inputs at their worst, and ways to run a result."""

import ctypes
from typing import NamedTuple

import numpy as np
import onnx
from graphs import codes, floats, graph, grid

import requant
from requant.backends.native.library import Library
from requant.backends.native.platforms import PATHS, host


class Layer(NamedTuple):
    inputs: int
    outputs: int
    kernel: tuple = (3, 3)
    size: tuple = (9, 11)
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    bits: int = 8
    weight_zero: int = 0
    batch: int = 1


LAYERS = {
    "pointwise": Layer(96, 150, (1, 1)),
    "thin": Layer(19, 7, (1, 1), (5, 6)),
    "one pixel": Layer(1000, 10, (1, 1), (1, 1)),
    "strided pointwise": Layer(24, 48, (1, 1), stride=2, batch=2),
    "first": Layer(3, 16, size=(33, 32), stride=2),
    "first 7x7": Layer(3, 24, (7, 7), (32, 32), 2),
    "sliding": Layer(12, 16, size=(6, 27)),
    "winograd": Layer(128, 80, size=(28, 30)),
    "winograd, odd channels": Layer(65, 37, size=(13, 150)),
    "too large for winograd": Layer(512, 16, size=(8, 8)),
    "dilated": Layer(32, 32, dilation=2),
    "grouped": Layer(32, 72, groups=4),
    "multiplied": Layer(5, 15, groups=5),
    "sequence": Layer(1, 40, (1, 9), (1, 300), 2),
    "zero points": Layer(40, 40, weight_zero=-100),
    "depthwise": Layer(128, 128, size=(14, 14), groups=128),
    "depthwise, strided": Layer(320, 320, size=(15, 15), stride=2, groups=320),
    "depthwise, flat": Layer(24, 24, size=(9, 301), groups=24),
    "depthwise, flat and strided": Layer(48, 48, size=(12, 90), stride=2, groups=48),
    "depthwise 5x5": Layer(40, 40, (5, 5), (19, 15), groups=40, batch=2),
    "depthwise 5x5, strided": Layer(58, 58, (5, 5), (19, 15), 2, groups=58),
    "depthwise, dilated": Layer(64, 64, size=(7, 7), dilation=6, groups=64),
    "depthwise, zero points": Layer(64, 64, groups=64, weight_zero=90),
    "depthwise sequence": Layer(8, 8, (1, 31), (1, 700), groups=8),
    "16 bits": Layer(200, 70, bits=16),
    "16 bits, zero points": Layer(90, 9, bits=16, weight_zero=127),
    "16 bits, depthwise": Layer(40, 40, groups=40, bits=16),
    "beyond int32": Layer(70_000, 3, (1, 1), (1, 2)),
}


def weights_of(layer, extreme):
    shape = (layer.outputs, layer.inputs // layer.groups, *layer.kernel)
    rng = np.random.default_rng(0)
    drawn = rng.choice([-128, 127], shape) if extreme else rng.normal(0, 30, shape).clip(-128, 127)
    return drawn.astype(np.int8)


def layer_model(layer, weights, zero=7, tail="y = Identity(r)", output="float", **constants):
    """Every scale is 1, so that `r` holds the sums themselves."""
    pads = [layer.dilation * (taps // 2) for taps in layer.kernel] * 2
    window = f"pads={pads}, strides={[layer.stride] * 2}, dilations={[layer.dilation] * 2}, group={layer.groups}"
    model = graph(
        f"""(uint{layer.bits}{[layer.batch, layer.inputs, *layer.size]} x) => ({output}[?,?,?,?] y) {{
            a = Weight(x, gx)   w = Weight(c, gw)   r = Conv<{window}>(a, w)   {tail}
        }}""",
        c=weights,
        gx=grid(1, zero, f"uint{layer.bits}"),
        gw=grid(1, layer.weight_zero, np.int8),
        **constants,
    )
    return onnx.shape_inference.infer_shapes(model)


def free_layer_model(layer, weights):
    model = layer_model(layer, weights)
    del model.graph.value_info[:]
    for port in (*model.graph.input, *model.graph.output):
        for axis in (0, 2, 3):
            port.type.tensor_type.shape.dim[axis].dim_param = f"{port.name}{axis}"
    return model


def rounded_layer_model(layer, leaky):
    weights = weights_of(layer, extreme=False)
    step = np.abs(exact_sums(layer, weights, worst_inputs(layer, weights)[1])).mean() / 30
    activation = "l = LeakyRelu<alpha=0.1>(r)" if leaky else "l = Relu(r)"
    tail = f"{activation}   y = QuantizeLinear(l, gy_s, gy_z)"
    return layer_model(layer, weights, tail=tail, output="uint8", gy=grid(step, 100))


def worst_inputs(layer, weights):
    """The highest code everywhere, noise, and inputs that follow the signs of some channels' weights."""
    shape, highest = (layer.batch, layer.inputs, *layer.size), 2**layer.bits - 1
    masks = [np.ones(shape), np.random.default_rng(1).integers(0, 2, shape)]
    for channel, sign in ((0, 1), (1, -1), (layer.outputs - 1, 1)):
        signs = sign * (weights[channel].astype(int) - layer.weight_zero) > 0
        masks.append(np.tile(signs, (layer.batch, layer.groups, *layer.size))[..., : shape[2], : shape[3]])
    return [(mask * highest).astype(f"uint{layer.bits}") for mask in masks]


def exact_sums(layer, weights, x, zero=7):
    spans = [layer.dilation * (taps - 1) + 1 for taps in layer.kernel]
    padded = np.pad(x.astype(np.float64) - zero, [(0, 0), (0, 0), *((span // 2,) * 2 for span in spans)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, (2, 3))
    windows = windows[:, :, :: layer.stride, :: layer.stride, :: layer.dilation, :: layer.dilation]
    grouped = windows.reshape(layer.batch, layer.groups, -1, *windows.shape[2:])
    centered = (weights.astype(np.float64) - layer.weight_zero).reshape(layer.groups, -1, *weights.shape[1:])
    sums = np.einsum("bgcyxij,gncij->bgnyx", grouped, centered, optimize=True)  # whole numbers far under 2^53
    return sums.reshape(layer.batch, layer.outputs, *sums.shape[3:])


def block_model(width=24, side=20):
    """Split and Concat, a residual Add, a table, pools, a gate, attention and a softmax, with ports of floats."""
    half, pixels = width // 2, side * side // 4
    model = graph(
        f"""(float[1,3,{side},{side}] x) => (y, z) {{
            a = Pair(x, g)   w1 = Weight(c1, gw)   r1 = Conv<pads=[1,1,1,1]>(a, w1)   p1 = Pair(r1, g)
            s = Sigmoid(p1)   ps = Pair(s, unit)   m = Mul(p1, ps)   pm = Pair(m, g)
            left, right = Split<axis=1, num_outputs=2>(pm)
            w2 = Weight(c2, gw)   r2 = Conv<pads=[1,1,1,1]>(right, w2)   p2 = Pair(r2, g)
            t = Add(p2, right)   pt = Pair(t, wide)
            w3 = Weight(c3, gw)   r3 = Conv<pads=[1,1,1,1], group={half}>(left, w3)   u = Relu(r3)   p3 = Pair(u, wide)
            j = Concat<axis=1>(pt, p3)   pj = Pair(j, wide)
            v = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(pj)   pv = Pair(v, wide)
            e = GlobalAveragePool(pv)   pe = Pair(e, wide)   f = Mul(pv, pe)   y = Pair(f, wide)
            k = Reshape(y, rows)   q = Transpose<perm=[0,2,1]>(k)   n = MatMul(q, k)   z = Softmax(n)
        }}""",
        c1=codes(width, 3, 3, 3),
        c2=codes(half, half, 3, 3, seed=1),
        c3=codes(half, 1, 3, 3, seed=2),
        gw=grid(0.004, 0, np.int8),
        g=grid(0.03, 120),
        unit=grid(1 / 255),
        wide=grid(0.04, 100),
        rows=np.array([1, width, pixels]),
    )
    return onnx.shape_inference.infer_shapes(model), {"x": floats(1, 3, side, side)}


def compiled(model, format="native", verify=False, **options):
    return requant.optimize(model, format=format, verify=verify, **options)


def on_each_path(content, threads=1):
    """The library on each path that this CPU has."""
    libraries = {}
    for path in PATHS[host().cpu]:
        try:
            libraries[path] = Library(content, threads, path)
        except requant.InputError as error:
            assert "does not have" in error.message
    return libraries


def kernels_of(result):
    """Each step's kernel and stages."""
    steps = result.artifact.plan.steps
    return ["+".join(filter(None, [step.kernel, *(stage.kernel for stage in step.stages)])) for step in steps]


def call_c(library, function, workspace_bytes, *arrays):
    """Call a function of the header, on a workspace that is full of rubbish."""
    memory = np.full(workspace_bytes + 64, 0xA5, np.uint8)
    workspace = memory[-memory.ctypes.data % 64 :]
    return getattr(library, function)(*(ctypes.c_void_p(array.ctypes.data) for array in (workspace, *arrays)))
