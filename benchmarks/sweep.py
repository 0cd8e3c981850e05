"""Time requant's result against its input, on small seeded models of every kind of layer, activation and dialect.

A case is named KIND/ACTIVATION/STYLE/SEED, and its name alone decides the model. Exits 1 if a result is slower.
On x86 without VNNI the weights have 7 bits, so that the input is right too.
"""

import argparse
import itertools
import math
import os
import re
import statistics
import sys
import time
import zlib
from functools import partial

os.environ.update(CI="true", ORT_DISABLE_TELEMETRY="1")

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import requant
from requant.ops.weight_choice import host_overflow

LIMIT = 1.03
STYLES = {  # the type of activations, and whether the outputs of layers have pairs
    "uint8": (np.uint8, True),
    "int8": (np.int8, True),
    "int8-inputs": (np.int8, False),
    "uint16": (np.uint16, True),
}


class Network:
    """A QDQ model in the making. Weights are scaled so that every tensor has a deviation near 1."""

    def __init__(self, style, rng, peak):
        self.rng, self.peak, self.nodes, self.constants = rng, peak, [], []
        self.storage, self.pairs_outputs = STYLES[style]

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def op(self, op, *inputs, **attributes):
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(helper.make_node(op, names, [name := f"v{len(self.nodes)}"], f"{op}_{name}", **attributes))
        return name

    def constant(self, array):
        array = np.float32(array) if isinstance(array, float) else np.asarray(array)
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def pair(self, value, low=-4.0, high=4.0):
        limits, stretch = np.iinfo(self.storage), self.rng.uniform(0.8, 1)
        scale = max(-low, high) / limits.max if limits.min else (high - low) / limits.max
        zero_point = self.storage(0 if limits.min else round(-low / scale))
        grid = self.constant(scale * stretch), self.constant(zero_point)
        self.step = scale * stretch
        return self.op("DequantizeLinear", self.op("QuantizeLinear", value, *grid), *grid)

    def layer(self, op, x, shape, axis, depth, groups=1, **attributes):
        """`x` must be the latest pair, whose scale the bias takes."""
        weights = self.rng.normal(size=shape) / math.sqrt(depth)
        peaks = np.abs(weights).max(tuple(other for other in range(len(shape)) if other != axis), keepdims=True)
        codes, scales = np.rint(weights / peaks * self.peak).astype(np.int8), np.float32(peaks.ravel() / self.peak)
        weight = self.op("DequantizeLinear", codes, scales, np.zeros(scales.size, np.int8), axis=axis)
        bias = self.rng.normal(0, 0.1, scales.size * groups).astype(np.float32)
        if op == "MatMul":
            return self.op("Add", self.op(op, x, weight), bias)
        if self.pairs_outputs:
            units = np.tile(scales, groups) * np.float32(self.step)
            bias = self.op("DequantizeLinear", np.rint(bias / units).astype(np.int32), units, axis=0)
        return self.op(op, x, weight, bias, **attributes)

    def pointwise(self, x, inputs, outputs, count):
        return self.layer("Conv", x, (outputs, inputs, *[1] * count), 0, inputs)

    def activated(self, x, activation):
        """Quantizers leave no pair between a layer and a clamp."""
        function, low, high = ACTIVATIONS[activation]
        if self.pairs_outputs and activation not in ("none", "Relu", "Clip"):
            x = self.pair(x)
        return self.pair(function(self, x), low, high)

    def model(self, shape, output):
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)
        y = helper.make_tensor_value_info(output, TensorProto.FLOAT, [None] * len(shape))
        graph = helper.make_graph(self.nodes, "sweep", [x], [y], self.constants)
        opset = 21 if self.storage == np.uint16 else 20  # at 21, ONNX Runtime cannot load some of the int8 models
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def _silu(net, x):
    gate = net.op("Sigmoid", x)
    return net.op("Mul", x, net.pair(gate, 0.0, 1.0) if net.pairs_outputs else gate)


ACTIVATIONS = {  # each with the range of its output
    "none": (lambda net, x: x, -4.0, 4.0),
    "Relu": (lambda net, x: net.op("Relu", x), 0.0, 4.0),
    "Clip": (lambda net, x: net.op("Clip", x, 0.0, 6.0), 0.0, 6.5),
    "LeakyRelu": (lambda net, x: net.op("LeakyRelu", x, alpha=0.1), -0.4, 4.0),
    "SiLU": (_silu, -0.3, 4.0),
    "HardSwish": (lambda net, x: net.op("HardSwish", x), -0.4, 4.0),
    "Gelu": (lambda net, x: net.op("Gelu", x), -0.2, 4.0),
    "Sigmoid": (lambda net, x: net.op("Sigmoid", x), 0.0, 1.0),
}

# A kind gives the shape of its input, the channels of its output, and a function that adds its nodes.


def _image(net, channels, count=2, work=1):
    """Enough pixels that a run takes far longer than the call, and few enough for some milliseconds."""
    pixels = min(net.pick(60_000, 200_000) / channels, 6e7 / work)
    return [1, channels, *[max(4, round(pixels ** (1 / count) / 2) * 2)] * count]


def _conv(net, widths=(16, 24, 32, 64, 128, 256), count=2, strides=(1,), kernels=(1, 3, 3), groups=(1,)):
    inputs, outputs, kernel, stride, group = (net.pick(*each) for each in (widths, widths, kernels, strides, groups))
    group, outputs = (inputs, inputs) if group == "all" else (group, outputs)
    shape = (outputs, inputs // group, *[kernel] * count)
    flags = {"group": group, "strides": [stride] * count, "pads": [kernel // 2] * 2 * count}
    add = partial(net.layer, "Conv", shape=shape, axis=0, depth=math.prod(shape[1:]), **flags)
    return _image(net, inputs, count, math.prod(shape)), outputs, add


def _transposed(net):
    inputs, outputs, count = net.pick(4, 16, 32, 64, 128), net.pick(1, 3, 8, 16, 32, 64), net.pick(1, 2, 2, 2, 3)
    kernel, stride, pad = net.pick((2, 2, 0), (2, 2, 0), (4, 2, 1), (3, 2, 1), (3, 1, 1))
    shape = (inputs, outputs, *[kernel] * count)
    flags = {"strides": [stride] * count, "pads": [pad] * 2 * count}
    add = partial(net.layer, "ConvTranspose", shape=shape, axis=1, depth=inputs * (kernel / stride) ** count, **flags)
    return _image(net, inputs, count, max(math.prod(shape), 200 * outputs * stride**count)), outputs, add


def _matrix(net, op, rows):
    widths = (256, 512, 1024, 2048) if rows == (1,) else (16, 64, 256, 768)
    inputs, outputs = net.pick(*widths), net.pick(*widths)
    flipped = {"transB": 1} if op == "Gemm" and net.pick(0, 1) else {}
    shape, axis = ((outputs, inputs), 0) if flipped else ((inputs, outputs), 1)
    add = partial(net.layer, op, shape=shape, axis=axis, depth=inputs, **flipped)
    return [*[1] * (op == "MatMul"), net.pick(*rows), inputs], None, add


def _plain(net, write):
    channels = net.pick(3, 8, 16, 24, 64, 256)
    return _image(net, channels), channels, partial(write, net)


def _pool(op, net, x):
    kernel, stride = net.pick((2, 2), (3, 2), (3, 1))
    return net.op(op, x, kernel_shape=[kernel] * 2, strides=[stride] * 2, pads=[(kernel - 1) // 2] * 4)


def _resize(mode, net, x):
    return net.op("Resize", x, "", np.float32([1, 1, 2, 2]), mode=mode)


def _join(net, op):
    channels = net.pick(8, 16, 24, 64, 128)

    def add(x):
        branch = net.pointwise(x, channels, channels, 2)
        branch = net.pair(branch) if net.pairs_outputs else branch
        return net.op(op, x, branch, **({"axis": 1} if op == "Concat" else {}))

    return _image(net, channels), channels * (2 if op == "Concat" else 1), add


def _softmax(net):
    width = net.pick(2, 4, 8, 21, 128, 1000)
    return [1, 60_000 // width, width], None, partial(net.op, "Softmax")


KINDS = {
    "conv": _conv,
    "thin": partial(_conv, widths=(1, 3, 4, 8, 12)),
    "depthwise": partial(_conv, widths=(8, 24, 32, 72, 96, 256), strides=(1, 2), kernels=(3, 5), groups=("all",)),
    "grouped": partial(_conv, widths=(32, 64, 128), groups=(2, 4, 8, 32)),
    "strided": partial(_conv, widths=(3, 16, 32, 64), strides=(2,), kernels=(1, 3, 7)),
    "conv1d": partial(_conv, widths=(1, 16, 40, 128), count=1, strides=(1, 2), kernels=(1, 3, 9)),
    "conv3d": partial(_conv, widths=(1, 8, 16, 32), count=3),
    "transposed": _transposed,
    "matmul-row": partial(_matrix, op="MatMul", rows=(1,)),
    "matmul": partial(_matrix, op="MatMul", rows=(32, 128, 512)),
    "gemm-row": partial(_matrix, op="Gemm", rows=(1,)),
    "gemm": partial(_matrix, op="Gemm", rows=(32, 128, 512)),
    "max-pool": partial(_plain, write=partial(_pool, "MaxPool")),
    "average-pool": partial(_plain, write=partial(_pool, "AveragePool")),
    "global-pool": partial(_plain, write=lambda net, x: net.op("GlobalAveragePool", x)),
    "nearest": partial(_plain, write=partial(_resize, "nearest")),
    "linear": partial(_plain, write=partial(_resize, "linear")),
    "concat": partial(_join, op="Concat"),
    "add": partial(_join, op="Add"),
    "softmax": _softmax,
}


def build(case, peak=127):
    """The model and a feed. Most images pass a 1x1 Conv on either side, which decides the layout that they are in."""
    kind, activation, style, _ = case.split("/")
    net = Network(style, np.random.default_rng(zlib.crc32(case.encode())), peak)
    shape, channels, add = KINDS[kind](net)
    x, embedded = net.pair("x"), channels and net.pick(True, True, False)
    if embedded:
        x = net.pair(net.pointwise(x, shape[1], shape[1], len(shape) - 2))
    y = net.activated(add(x), activation)
    if embedded:
        y = net.pair(net.pointwise(y, channels, min(channels, 16), len(shape) - 2))
    return net.model(shape, y), {"x": net.rng.normal(size=shape).astype(np.float32)}


def time_ratio(before, after, feed, seconds):
    """The median ratio of CPU times in turns on one thread, and the seconds that a run of `before` takes."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    sessions = [onnxruntime.InferenceSession(model.SerializeToString(), options) for model in (before, after)]
    times, end = ([], []), time.thread_time() + seconds
    while len(times[0]) < 9 or time.thread_time() < end:
        for session, record in zip(sessions, times, strict=True):
            start = time.thread_time()
            session.run(None, feed)
            record.append(time.thread_time() - start)
    return statistics.median(new / old for old, new in zip(*times, strict=True)), statistics.median(times[0])


def error(model, reference, feed):
    """Of a model under default options, against another with graph optimization off."""
    outputs = []
    for each, level in ((model, "ORT_ENABLE_ALL"), (reference, "ORT_DISABLE_ALL")):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
        options.log_severity_level = 4
        outputs.append(onnxruntime.InferenceSession(each.SerializeToString(), options).run(None, feed)[0])
    return np.linalg.norm(outputs[0] - outputs[1]) / np.linalg.norm(outputs[1])


def measure(case, forms, peak):
    model, feed = build(case, peak)
    result = requant.optimize(model, verify=False).model
    ratio, seconds = time_ratio(model, result, feed, 0.04)
    if ratio > LIMIT:  # where a session's buffers happen to lie is worth some percent, so load both anew
        ratio = statistics.median(time_ratio(model, result, feed, 0.06)[0] for _ in range(5))
    findings = requant.optimize(model, verify=False, tune=True).report.findings if forms else ()
    notes = [text for each in findings if each.code == "tuned" and each.notes for text in (each.message, *each.notes)]
    wrong = ratio > LIMIT and error(model, model, feed) > max(10 * error(result, model, feed), 1e-3)
    notes += ["the input is faster by being wrong"] * bool(wrong)
    return (
        ratio,
        wrong,
        f"{case:40} {ratio:5.2f} of {seconds * 1e6:6.0f} us  {list(feed['x'].shape)}  {'; '.join(notes)}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression that chooses cases by name")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="each gives every case other shapes")
    parser.add_argument("--forms", action="store_true", help="also time each other form of a region, as --tune does")
    parser.add_argument("--all", action="store_true", help="print every case, and not only the slower ones")
    parser.add_argument("--saturating", action="store_true", help="8-bit weights even where the input then saturates")
    arguments = parser.parse_args()
    names = ("/".join(map(str, parts)) for parts in itertools.product(KINDS, ACTIVATIONS, STYLES, arguments.seeds))
    ratios, unfair = [], []
    for case in filter(re.compile(arguments.pattern).search, names):
        ratio, wrong, line = measure(case, arguments.forms, 63 if host_overflow() and not arguments.saturating else 127)
        (unfair if wrong else ratios).append(ratio)
        if arguments.all or arguments.forms or ratio > LIMIT:
            print(line, flush=True)
    if not ratios:
        parser.error(f"no case matches `{arguments.pattern}`")
    slower, mean = sum(ratio > LIMIT for ratio in ratios), statistics.geometric_mean(ratios)
    print(f"{len(ratios)} cases, {slower} over {LIMIT}; geometric mean {mean:.2f}, worst {max(ratios):.2f}")
    if unfair:
        print(f"{len(unfair)} more, whose input computes something else, take up to {max(unfair):.2f} of its time")
    return int(slower > 0)


if __name__ == "__main__":
    sys.exit(main())
