"""A small network, quantized as GPU toolchains do it, and what requant makes of it."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from requant.backends.registry import ENGINES
from requant.execution import ort
from requant.execution.metrics import sqnr_db
from requant.execution.session import time_interleaved
from requant.graph.builder import Input
from requant.graph.edit import Edit
from requant.grid import Array
from requant.ops.qoperators import is_layer, multiplies_codes
from requant.pipeline import optimize
from requant.record import Report

_SHAPE = (1, 3, 64, 64)
_WIDTH, _BLOCKS, _CLASSES = 64, 3, 10


@dataclass(frozen=True)
class Measurement:
    integer_layers: int
    layers: int
    decibels: float
    times: list[float]
    """Of runs that took turns with the others'."""


def run_demo() -> tuple[Report, dict[str, Measurement]]:
    """The report, and the model before and after. With the `native` extra, also as a library."""
    images = np.random.default_rng(1).normal(size=(9, *_SHAPE)).astype(np.float32)
    original, samples, feed = demo_network(images[1]), {"image": images[1:]}, {"image": images[0]}
    result, sessions, layers = optimize(original, samples=samples), {}, {}
    for label, model in (("before, in ONNX Runtime", original), ("after, in ONNX Runtime", result.model)):
        sessions[label] = ort.load_optimized(model, threads=1)
        layers[label] = [multiplies_codes(n.op_type) for n in ort.optimized_graph(model).node if is_layer(n.op_type)]
    if (engine := ENGINES["native"]).installed and engine.load:
        native, label = optimize(original, format="native", samples=samples), "after, as a native library"
        sessions[label] = engine.load(native.model, None, 1).session
        layers[label] = [layer.integer for layer in native.report.layers]
    want, times = (
        ort.load_reference(original)(feed),
        time_interleaved(list(sessions.values()), [feed] * len(sessions), 1),
    )
    return result.report, {
        label: Measurement(sum(layers[label]), len(layers[label]), sqnr_db(want, session(feed)), runs)
        for (label, session), runs in zip(sessions.items(), times, strict=True)
    }


def demo_network(image: Array) -> ir.Model:
    """Residual blocks with BatchNorm unfolded, float weights behind pairs, and grids calibrated on `image`."""
    source, rng = ir.val("image", ir.DataType.FLOAT, _SHAPE), np.random.default_rng(0)
    end = ir.node("Identity", [source], outputs=[ir.val("logits", ir.DataType.FLOAT)])
    model = ir.Model(ir.Graph([source], end.outputs, nodes=[end], opset_imports={"": 19}, name="demo"), ir_version=9)
    at = Edit(model).at(end, hint="demo")

    def vector(low: float, high: float, size: int = _WIDTH) -> Array:
        return rng.uniform(low, high, size).astype(np.float32)

    def pair(value: Input, peaks: Array) -> ir.Value:
        scale, zero = np.asarray(peaks / 127, np.float32), np.zeros(peaks.shape, np.int8)
        codes = at.QuantizeLinear(value, scale, zero, axis=0, dtype=ir.DataType.INT8)
        return at.DequantizeLinear(codes, scale, zero, axis=0, dtype=ir.DataType.FLOAT)

    def measured(value: ir.Value) -> ir.Value:
        end.replace_input_with(0, value)
        return pair(value, np.abs(ort.load_reference(model)({"image": image})).max())

    def weights(*shape: int) -> ir.Value:
        values = (rng.normal(size=shape) * np.sqrt(2 / np.prod(shape[1:]))).astype(np.float32)
        return pair(values, np.abs(values).reshape(shape[0], -1).max(1))

    def conv(x: ir.Value, channels: int = _WIDTH, stride: int = 1) -> ir.Value:
        y = at.Conv(x, weights(_WIDTH, channels, 3, 3), pads=[1] * 4, strides=[stride] * 2)
        return at.BatchNormalization(y, *(vector(*span) for span in ((0.5, 1.0), (-0.2, 0.2), (-0.2, 0.2), (0.8, 1.2))))

    x = measured(at.Relu(conv(measured(source), 3, stride=2)))
    for _ in range(_BLOCKS):
        x = measured(at.Relu(at.Add(conv(measured(at.Relu(conv(x)))), x)))
    features, head = measured(at.Flatten(at.GlobalAveragePool(x))), weights(_CLASSES, _WIDTH)
    logits = at.Gemm(features, head, vector(-0.1, 0.1, _CLASSES), transB=1, shape=[1, _CLASSES])
    at.edit.supersede(end.outputs[0], logits)
    return model
