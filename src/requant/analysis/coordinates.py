"""The tensors that say where an op samples an image."""

import onnx_ir as ir

from requant.graph.constants import is_constant
from requant.graph.lifted import PAIR
from requant.graph.nodes import is_float, nodes_of, op_of, operand
from requant.kernels.layer import LAYER_OPS, Layer

_PLACES = {"DeformConv": 2, "GridSample": 1, "MaxRoiPool": 1, "RoiAlign": 1}
"""By op, the input that holds its coordinates."""


def coordinate_values(model: ir.Model) -> set[ir.Value]:
    """From the layers that predict them to the op that reads them. On 8 bits, a step of these is a pixel or more."""
    found: set[ir.Value] = set()
    pending = [operand(node, _PLACES[op_of(node)]) for node in nodes_of(model, *_PLACES)]
    while pending:
        value = pending.pop()
        if value in found or not is_float(value) or is_constant(value):
            continue
        found.add(value)
        node = value.producer()
        if node is not None and op_of(node) != PAIR and not (op_of(node) in LAYER_OPS and Layer(node).stored):
            # A sampled image may give the next coordinates, as in optical flow, but is none itself.
            pending += [] if op_of(node) in _PLACES else filter(None, node.inputs)
    return found
