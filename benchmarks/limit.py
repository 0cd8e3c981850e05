"""The time that a network's multiplications would take at the best int8 rate of this machine."""

import math

import numpy as np
import onnx.parser
from contenders import in_onnxruntime

from requant.frontend.opening import open_model
from requant.graph.nodes import static_shape
from requant.ops.layers import layers_of

_SIDE = 768
PRODUCT_SIZE = _SIDE**3


def multiplications(path, feed):
    total = 0
    for layer in layers_of(open_model(path, {name: array.shape for name, array in feed.items()})):
        depth = math.prod(static_shape(layer.weight)[1:]) if layer.op == "Conv" else static_shape(layer.input)[-1]
        total += depth * math.prod(static_shape(layer.node.outputs[0]))
    return total


def square_product(threads):
    """A session that ignores its feed, and multiplies two square matrices."""
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        square (uint8[{_SIDE},{_SIDE}] x) => (int32[{_SIDE},{_SIDE}] y) {{ y = MatMulInteger(x, w) }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(_SIDE, dtype=np.int8), "w"))
    session, feed = in_onnxruntime(model.SerializeToString(), threads), {"x": np.eye(_SIDE, dtype=np.uint8)}
    return lambda _: session(feed)
