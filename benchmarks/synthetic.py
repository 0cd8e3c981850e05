"""Models of any size, for measuring the compiler itself."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class _Chain:
    """An int8 QDQ network in which every activation shares one scale and zero point."""

    def __init__(self):
        self.nodes = []
        self.constants = [
            numpy_helper.from_array(np.float32(0.05), "scale"),
            numpy_helper.from_array(np.float32(0.002), "weight_scale"),
            numpy_helper.from_array(np.int8(0), "zero"),
        ]

    def op(self, op, *inputs, **attributes):
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], f"n{len(self.nodes)}", **attributes))
        return name

    def constant(self, array):
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def pair(self, value, scale="scale"):
        return self.op("DequantizeLinear", self.op("QuantizeLinear", value, scale, "zero"), scale, "zero")

    def save(self, path, shape, output):
        ports = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)] for name in ("x", output)]
        graph = helper.make_graph(self.nodes, "synthetic", *ports, self.constants)
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path)


def deep_model(path: Path, node_count: int):
    """Residual blocks with tiny weights, so that only the number of nodes matters."""
    rng, chain = np.random.default_rng(0), _Chain()
    x = chain.pair("x")
    while len(chain.nodes) < node_count:
        codes = chain.constant(rng.integers(-127, 128, (4, 4, 1, 1), np.int8))
        weight = chain.op("DequantizeLinear", codes, "weight_scale", "zero")
        y = chain.op("Conv", x, weight, chain.constant(rng.normal(size=4).astype(np.float32)))
        y = chain.pair(chain.op("Transpose", chain.op("Relu", y), perm=[0, 1, 3, 2]))
        x = chain.pair(chain.op("Add", x, y))
    chain.save(path, [1, 4, 4, 4], x)


def heavy_model(path: Path, gigabytes: float, width: int, float_weights: bool, paired: bool = True):
    """MatMuls whose square weights lie in an external file: int8 codes, or floats behind a pair.

    Unless they are `paired`, the activations are left to calibration.
    """
    rng, chain = np.random.default_rng(0), _Chain()
    codes = rng.integers(-127, 128, (width, width), np.int8)
    weight = codes * np.float32(0.002) if float_weights else codes
    x, data = chain.pair("x"), path.with_suffix(".data")
    damping = None if paired else chain.constant(np.float32(4 / width**0.5))
    with data.open("wb") as stream:
        while stream.tell() < gigabytes * 1e9:
            kind = TensorProto.FLOAT if float_weights else TensorProto.INT8
            tensor = TensorProto(name=f"w{stream.tell()}", data_type=kind, dims=weight.shape)
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in {"location": data.name, "offset": stream.tell(), "length": weight.nbytes}.items():
                tensor.external_data.add(key=key, value=str(value))
            stream.write(weight.tobytes())
            chain.constants.append(tensor)
            if float_weights:
                real = chain.pair(tensor.name, "weight_scale")
            else:
                real = chain.op("DequantizeLinear", tensor.name, "weight_scale", "zero")
            x = chain.op("MatMul", x, real)
            x = chain.pair(x) if paired else chain.op("Softsign", chain.op("Mul", x, damping))
    chain.save(path, [1, width], x)
