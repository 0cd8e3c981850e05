"""Run one node on constants."""

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from requant.graph.nodes import attribute
from requant.grid import Array


class Evaluator:
    """A function from a node's input arrays to its outputs. It outlives the node, so it can be called lazily."""

    def __init__(self, node: ir.Node, opset: int) -> None:
        self._op, self._opset = node.op_type, opset
        self._perm = attribute(node, "perm")
        self._proto = ir.serde.serialize_node(node)

    def __call__(self, inputs: Sequence[Array | None]) -> list[Array]:
        if self._op == "Transpose" and inputs[0] is not None:  # the commonest, and worth no import
            return [np.transpose(inputs[0], self._perm)]
        from onnx.reference import ReferenceEvaluator

        feeds = {name: array for name, array in zip(self._proto.input, inputs, strict=True) if array is not None}
        fed, made = [[onnx.ValueInfoProto(name=name) for name in names] for names in (feeds, self._proto.output)]
        graph = onnx.helper.make_graph([self._proto], "constant", fed, made)
        with np.errstate(all="ignore"):
            outputs = ReferenceEvaluator(graph, opsets={"": self._opset}).run(None, feeds)
        return [np.asarray(output) for output in outputs]
