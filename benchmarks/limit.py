"""The time that a network's multiplications would take at the best int8 rate of this machine."""

import math

import numpy as np
import onnx.parser
from contenders import in_onnxruntime

from requant.frontend.opening import open_model
from requant.graph.nodes import static_shape
from requant.kernels.layer import layers_of

_IMAGE, _FILTERS = (1, 48, 48, 256), (256, 256, 3, 3)
PRODUCT_SIZE = math.prod(_IMAGE[:3] + _FILTERS)


def multiplications(path, feed):
    total = 0
    for layer in layers_of(open_model(path, {name: array.shape for name, array in feed.items()})):
        depth = math.prod(static_shape(layer.weight)[1:]) if layer.op == "Conv" else static_shape(layer.input)[-1]
        total += depth * math.prod(static_shape(layer.node.outputs[0]))
    return total


def best_product(threads):
    """A session that ignores its feed. It runs ONNX Runtime's fastest kernel, on a shape that suits it."""
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        best (uint8{list(_IMAGE)} x) => (uint8{list(_IMAGE)} y)
        <float s = {{0.01}}, uint8 z = {{0}}, int8 wz = {{0}}> {{
            y = com.microsoft.QLinearConv<channels_last=1, pads=[1,1,1,1]>(x, s, z, w, s, wz, s, z) }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(_FILTERS, np.int8), "w"))
    session, feed = in_onnxruntime(model.SerializeToString(), threads), {"x": np.ones(_IMAGE, np.uint8)}
    return lambda _: session(feed)
