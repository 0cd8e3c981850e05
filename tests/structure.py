"""Questions about where a result has its grids."""

import graphs
import numpy as np
import onnx

FLOAT = onnx.TensorProto.FLOAT


def all_graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_graphs(attribute.g)


class Structure:
    def __init__(self, model):
        parts = list(all_graphs(onnx.shape_inference.infer_shapes(model).graph))
        self.nodes = [node for part in parts for node in part.node]
        self.outputs = {value.name for part in parts for value in part.output}
        self.producers = {name: node for node in self.nodes for name in node.output}
        self.constants = {t.name: onnx.numpy_helper.to_array(t) for part in parts for t in part.initializer}
        values = [value for part in parts for value in (*part.input, *part.value_info, *part.output)]
        self.floats = {value.name for value in values if value.type.tensor_type.elem_type == FLOAT}
        self.floats |= {name for name, array in self.constants.items() if array.dtype == np.float32}

    def of(self, op):
        return [node for node in self.nodes if node.op_type == op]

    def readers(self, name):
        return [node for node in self.nodes if name in node.input]

    def is_dequantized(self, name):
        return name in self.producers and self.producers[name].op_type == "DequantizeLinear"

    def is_quantized(self, name):
        return name not in self.outputs and all(node.op_type == "QuantizeLinear" for node in self.readers(name))

    def covers(self, op):
        """Whether there is such an op, and each reads and writes floats only through grids. Scalars may stay."""
        data = [name for node in self.of(op) for name in node.input[: 1 if op == "Resize" else None]]
        data = [name for name in data if name in self.floats and np.size(self.constants.get(name, [0, 0])) > 1]
        written = [name for node in self.of(op) for name in node.output if name in self.floats]
        return bool(written) and all(map(self.is_dequantized, data)) and all(map(self.is_quantized, written))

    def parameters(self, node):
        return self.constants[node.input[1]], self.constants[node.input[2]]

    def grid_before(self, op, index=0):
        """The scale and zero point on an input of the first such op."""
        name = self.of(op)[0].input[index]
        assert self.is_dequantized(name)
        return self.parameters(self.producers[name])

    def grid_after(self, op):
        name = self.of(op)[0].output[0]
        assert self.is_quantized(name)
        return self.parameters(self.readers(name)[0])

    def range_after(self, op):
        scale, zero = self.grid_after(op)
        codes = np.iinfo(zero.dtype)
        return float((codes.min - int(zero)) * scale), float((codes.max - int(zero)) * scale)


def exactly(model, inputs=None, target="generic", verify=True):
    """The structure of the `--exact` result, which must give the same numbers."""
    result, _ = graphs.optimized(model, target=target, exact=True, verify=verify)
    assert graphs.largest_error(model, result, inputs, spread=2) == 0
    return Structure(result)
