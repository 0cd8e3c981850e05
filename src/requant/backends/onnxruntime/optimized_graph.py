"""Read from ONNX Runtime's optimized graph which kernel runs each node.

The optimizer renames what it fuses, but builds the new names from the old. So the runtime is given a copy in which
each node and its outputs carry a serial number, and those are looked for in what comes back.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator

import onnx
import onnx_ir as ir

from requant.backends.kernel_graph import Kernel
from requant.execution import ort
from requant.graph.nodes import name_of, nodes_of
from requant.ops.qoperators import CONVERSIONS, is_counted, is_layer, multiplies_codes
from requant.record import Arithmetic
from requant.support.errors import RunError

_SERIAL = re.compile(r"@(\d+)@")
_SEARCH_LIMIT = 24
_WRITE_FLOATS = """DequantizeLinear DynamicQuantizeLSTM DynamicQuantizeMatMul EmbedLayerNormalization
    GatherBlockQuantized MatMulIntegerToFloat MatMulNBits QAttention QEmbedLayerNormalization""".split()
"""Kernels that may read or multiply integers, and write floats. The runtime states no types for its own ops."""


class OptimizedGraph:
    """The optimized graph of a model, with the way from each of the model's nodes to its kernel."""

    def __init__(self, model: ir.Model) -> None:
        self.marked = model.clone()
        self._nodes = list(nodes_of(self.marked))
        self._serials = {name_of(node): serial for serial, node in enumerate(self._nodes)}
        for serial, node in enumerate(self._nodes):
            node.name = f"@{serial}@"
            for position, value in enumerate(node.outputs):
                value.name = value.name and f"@{serial}@{position}"
        self.all: list[Kernel] = []
        self.by_output: dict[str, Kernel] = {}
        self._types: dict[str, int] = {}
        self._constants: set[str] = set()
        with self.own_names():
            self._read(ort.optimized_graph(self.marked))
        self._by_serial: dict[int, list[Kernel]] = defaultdict(list)
        for kernel in self.all:
            for number in dict.fromkeys(_SERIAL.findall(" ".join([kernel.name, *kernel.outputs]))):
                self._by_serial[int(number)].append(kernel)

    @contextlib.contextmanager
    def own_names(self) -> Iterator[None]:
        """Errors of the runtime name nodes as the user's model does."""
        try:
            yield
        except RunError as error:
            names = list(self._serials)
            raise RunError(_SERIAL.sub(lambda match: names[int(match[1])], error.message)) from error

    def of(self, name: str) -> Kernel | None:
        """The kernel that does a node's work. None if the optimizer removed the node."""
        node = self._nodes[self._serials[name]]
        layer = is_layer(node.op_type)
        for current in _followers(node):
            kernels = self._by_serial.get(int(name_of(current).strip("@")), [])
            kernels = [k for k in kernels if (k.op in CONVERSIONS) == (node.op_type in CONVERSIONS)]
            # A fused MatMul and Add is a Gemm between two Reshapes, which take the old names too.
            heavy = [kernel for kernel in kernels if is_layer(kernel.op) or "Attention" in kernel.op]
            if heavy or (kernels and not layer):
                return (heavy or kernels)[0]
        return None

    def _read(self, graph: onnx.GraphProto) -> None:
        declared = [*graph.input, *graph.value_info, *graph.output]
        self._types |= {value.name: value.type.tensor_type.elem_type for value in declared}
        self._types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        self._constants |= {tensor.name for tensor in graph.initializer}
        for node in graph.node:
            for attribute in node.attribute:
                if attribute.type == onnx.AttributeProto.GRAPH:
                    self._read(attribute.g)
            sources = [self.by_output.get(name) for name in node.input]
            kernel = Kernel(node.name, node.op_type, self._arithmetic(node), list(node.output), sources)
            kernel.codes = self._types.get(node.input[2], 0) if len(node.input) > 2 else 0
            kernel.constant = node.op_type == "DequantizeLinear" and node.input[0] in self._constants
            for source in dict.fromkeys(filter(None, sources)):
                source.readers.append(kernel)
            self.all.append(kernel)
            self.by_output |= dict.fromkeys(filter(None, node.output), kernel)

    def _arithmetic(self, node: onnx.NodeProto) -> Arithmetic:
        op = node.op_type
        if op in (*CONVERSIONS, "Cast"):
            return "convert"
        if multiplies_codes(op, next((a.i for a in node.attribute if a.name == "accuracy_level"), 0)):
            return "integer"
        data = node.input[op == "Where"] if node.input else ""
        if kind := self._types.get(data):
            return "float" if ir.DataType(kind).is_floating_point() else "integer"
        source = self.by_output.get(data)
        if source is None or source.op in _WRITE_FLOATS or is_counted(op):
            return "float"
        return "float" if source.arithmetic == "float" else "integer"


def _followers(node: ir.Node) -> Iterator[ir.Node]:
    """A node and those after it up to the next Q: a fusion is named after the first or the last that it takes."""
    nodes = [node]
    for current in nodes:
        yield current
        if len(nodes) < _SEARCH_LIMIT and node.op_type not in CONVERSIONS:
            after = (n for n in current.successors() if n.op_type not in CONVERSIONS and n not in nodes)
            nodes += [n for n in after if is_layer(node.op_type) or not is_layer(n.op_type)]
