"""Random graphs of the ops that grids travel through."""

import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

FLOAT = onnx.TensorProto.FLOAT
LAYOUTS = ("tensor", "axis", "blocks")


class Builder:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.constants, self.inputs, self.shapes = [], [], [], {}

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def input(self, shape=None):
        name = f"x{len(self.inputs)}"
        self.shapes[name] = list(shape or (self.pick([1, 2]), 4, self.pick([2, 4, 6]), self.pick([2, 4])))
        self.inputs.append(helper.make_tensor_value_info(name, FLOAT, self.shapes[name]))
        return name

    def constant(self, data):
        array = np.asarray(data)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def add(self, op, *inputs, outputs=1, **attributes):
        """The node's last output. Inputs that are not names become constants."""
        names = [one if isinstance(one, str) else self.constant(one) for one in inputs]
        made = [f"t{len(self.nodes)}_{at}" for at in range(outputs)]
        self.nodes.append(helper.make_node(op, names, made, name=f"n{len(self.nodes)}", **attributes))
        for value in onnx.shape_inference.infer_shapes(self.model([]), strict_mode=True).graph.value_info:
            self.shapes[value.name] = [size.dim_value for size in value.type.tensor_type.shape.dim]
        return made[-1]

    def axis(self, x):
        return int(self.rng.integers(len(self.shapes[x])))

    def grid(self, shape, layout):
        """The parameters and attributes of a Q or DQ."""
        dtype = self.pick([np.uint8, np.int8, np.uint8, np.int16])
        axis, attributes, entries = int(self.rng.integers(len(shape))), {}, ()
        if layout == "axis":
            attributes, entries = {"axis": axis}, (shape[axis],)
        elif layout == "blocks":
            attributes = {"axis": axis, "block_size": 2}
            entries = (*shape[:axis], math.ceil(shape[axis] / 2), *shape[axis + 1 :])
        # Few choices, so that grids often coincide.
        scale = self.rng.choice([0.013, 0.03125, 0.05], entries) / (100 if dtype == np.int16 else 1)
        zero = self.rng.choice([0, 128, 77], entries) - (0 if dtype == np.uint8 else 128)
        return [self.constant(scale), self.constant(np.asarray(zero).astype(dtype))], attributes

    def pair(self, x, layout="tensor", like=None):
        parameters, attributes = like or self.grid(self.shapes[x], layout)
        codes = self.add("QuantizeLinear", x, *parameters, **attributes)
        return self.add("DequantizeLinear", codes, *parameters, **attributes)

    def model(self, outputs, shuffled=False):
        values = [helper.make_tensor_value_info(name, FLOAT, self.shapes[name]) for name in outputs]
        nodes = self._in_another_order() if shuffled else self.nodes
        graph = helper.make_graph(nodes, "random", self.inputs, values, self.constants)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])

    def _in_another_order(self):
        waiting, order = list(self.nodes), []
        while waiting:
            unmade = {name for node in waiting for name in node.output}
            order.append(self.pick([node for node in waiting if unmade.isdisjoint(node.input)]))
            waiting.remove(order[-1])
        return order


def _reshape(b, x, y):
    size, shape = math.prod(b.shapes[x]), []
    for _ in range(b.pick([0, 1, 2, 3])):
        shape.append(b.pick([factor for factor in range(1, size + 1) if size % factor == 0]))
        size //= shape[-1]
    return b.add("Reshape", x, [*shape, size])


def _slice(b, x, y):
    axis = b.axis(x)
    last = b.shapes[x][axis] - 1
    start, end, step = b.pick([(min(1, last), 99, 1), (0, 99, 2), (-1, -99, -1), (0, max(last, 1), 1), (-99, 99, 1)])
    return b.add("Slice", x, [start], [end], [axis - b.pick([0, 4])], [step])


def _gather(b, x, y):
    size = b.shapes[x][axis := b.axis(x)]
    return b.add("Gather", x, b.rng.integers(-size, size, b.pick([(), (3,), (1, 2), (2, 2)])), axis=axis)


def _pad(b, x, y):
    mode = b.pick(["constant", "constant", "edge", "wrap"])
    return b.add("Pad", x, b.rng.choice([0, 0, 1], 8), *([0.0] if mode == "constant" else []), mode=mode)


def _reduce(op):
    return lambda b, x, y: b.add(op, x, [b.axis(x)], keepdims=b.pick([0, 1]))


def _scatter_elements(b, x, y):
    order = b.rng.random(b.shapes[x]).argsort(axis := b.axis(x))
    return b.add("ScatterElements", x, order, y, axis=axis)


def _split(b, x, y):
    return b.add("Split", x, outputs=2, num_outputs=2, axis=b.pick([1, 2, -1]))


COMMUTING = {
    "Abs": lambda b, x, y: b.add("Abs", x),
    "Clip": lambda b, x, y: b.add("Clip", x, *b.pick([(0.0, 60.0), (-60.0, 0.0)])),
    "Compress": lambda b, x, y: b.add("Compress", x, [True, False, True, True], axis=1),
    "Concat": lambda b, x, y: b.add("Concat", x, y, axis=b.axis(x) - b.pick([0, 4])),
    "DepthToSpace": lambda b, x, y: b.add("DepthToSpace", x, blocksize=2, mode=b.pick(["DCR", "CRD"])),
    "Dropout": lambda b, x, y: b.add("Dropout", x),
    "Expand": lambda b, x, y: b.add("Expand", x, b.pick([[2, 1, 1, 1], [2, 1, 1, 1, 1]])),
    "Flatten": lambda b, x, y: b.add("Flatten", x, axis=b.axis(x)),
    "Gather": _gather,
    "GatherElements": lambda b, x, y: b.add(
        "GatherElements", x, b.rng.integers(0, 2, b.shapes[x]), axis=b.pick([1, 3])
    ),
    "GatherND": lambda b, x, y: b.add("GatherND", x, b.pick([[[0], [0]], [[0, 3], [0, 1], [0, 0]]])),
    "GlobalMaxPool": lambda b, x, y: b.add("GlobalMaxPool", x),
    "Identity": lambda b, x, y: b.add("Identity", x),
    "Max": lambda b, x, y: b.add("Max", x, y),
    "MaxPool": lambda b, x, y: b.add("MaxPool", x, kernel_shape=[2, 2], pads=b.pick([[0] * 4, [1, 1, 0, 0]])),
    "Min": lambda b, x, y: b.add("Min", x, y),
    "Pad": _pad,
    "ReduceMax": _reduce("ReduceMax"),
    "ReduceMin": _reduce("ReduceMin"),
    "Relu": lambda b, x, y: b.add("Relu", x),
    "Reshape": _reshape,
    "Resize": lambda b, x, y: b.add("Resize", x, "", b.pick([[1.0, 1, 2, 2], [1.0, 1, 1.2, 1], [1.0, 2, 2, 1]])),
    "ReverseSequence": lambda b, x, y: b.add("ReverseSequence", x, [b.shapes[x][0]] * 4),
    "ScatterElements": _scatter_elements,
    "ScatterND": lambda b, x, y: b.add("ScatterND", x, np.arange(b.shapes[x][0])[::-1, None], y),
    "Slice": _slice,
    "SpaceToDepth": lambda b, x, y: b.add("SpaceToDepth", x, blocksize=2),
    "Split": _split,
    "Squeeze": lambda b, x, y: b.add("Squeeze", b.add("Unsqueeze", x, [axis := b.axis(x)]), [axis]),
    "Tile": lambda b, x, y: b.add("Tile", x, b.rng.choice([1, 1, 2], 4)),
    "Transpose": lambda b, x, y: b.add("Transpose", x, perm=b.rng.permutation(4).tolist()),
    "Trilu": lambda b, x, y: b.add("Trilu", x, upper=b.pick([0, 1])),
    "Unsqueeze": lambda b, x, y: b.add("Unsqueeze", x, [b.axis(x) - b.pick([0, 5])]),
    "Where": lambda b, x, y: b.add("Where", b.rng.random(b.shapes[x][2:]) < 0.5, x, y),
}
"""For each op, a random use of it on one or two tensors of one shape: [1 or 2, 4, even, even]."""


def _scale(b, x, y):
    factor = b.pick([2.0, -0.5, 0.3, 0.0, 1e-7, np.array([1, -2, 0.25, 4.0]).reshape(4, 1, 1)])
    return b.add(b.pick(["Mul", "Mul", "Div" if np.all(factor) else "Mul", "Add", "Sub"]), x, factor)


def _conv(b, x, y):
    codes = b.rng.integers(-60, 60, (4, 4, 1, 1)).astype(np.int8)
    weight = b.add("DequantizeLinear", codes, 0.01, np.int8(0))
    return b.add("Conv", x, weight, *[b.rng.normal(size=4)][: b.pick([0, 1])])


_OTHERS = [
    _scale,
    _scale,
    _scale,
    _conv,
    _conv,
    lambda b, x, y: b.add("Neg", x),
    lambda b, x, y: b.add("Add", x, y),
    lambda b, x, y: b.add("LeakyRelu", x, alpha=0.1),
    lambda b, x, y: b.add("Clip", x, -0.37, 0.81),
    lambda b, x, y: b.add("Pad", x, [0, 0, 1, 0, 0, 0, 1, 0], 0.37),
    lambda b, x, y: b.add("Concat", x, b.rng.normal(size=b.shapes[x]), axis=2),
    lambda b, x, y: b.add("AveragePool", x, kernel_shape=[1, 2], pads=[0, 1, 0, 0]),
]


def random_graph(seed):
    """A builder that holds a graph with fan-out and pairs here and there, and the graph's outputs."""
    b = Builder(seed)
    ops = [use for op, use in COMMUTING.items() if op != "Compress"] + _OTHERS * 2
    usual = b.grid([1], "tensor")
    tensors = [b.input()]
    tensors.append(b.input(b.shapes[tensors[0]]))
    for _ in range(b.pick([6, 10, 14])):
        x = b.pick(tensors[-3:])
        if b.rng.random() < 0.35:
            layout = b.pick(["usual", "usual", "tensor", "axis", "blocks"])
            x = b.pair(x, like=usual) if layout == "usual" else b.pair(x, layout)
        else:
            x = _in_standard_shape(b, x)
            x = b.pick(ops)(b, x, b.pick([y for y in [*tensors, x] if b.shapes[y] == b.shapes[x]]))
        tensors.append(x)
    read = {name for node in b.nodes for name in node.input}
    return b, [name for name in tensors[2:] if name not in read or b.rng.random() < 0.1]


def _in_standard_shape(b, x):
    shape = b.shapes[x]
    if len(shape) == 4 and shape[0] <= 2 and shape[1] == 4 and shape[2] % 2 == shape[3] % 2 == 0:
        return x
    size = math.prod(shape)
    if size % 16:
        x, size = b.add("Tile", b.add("Reshape", x, [-1]), [16 // math.gcd(size, 16)]), math.lcm(size, 16)
    return b.add("Reshape", x, [1, 4, size // 8, 2])
