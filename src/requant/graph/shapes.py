"""Infer the type and shape of every value."""

import contextlib
import logging

import onnx_ir as ir
from onnx_shape_inference import infer_symbolic_shapes

from requant.graph.limits import check_size
from requant.graph.nodes import CONTRIB, bodies, dims, name_of, nodes_of, op_of

CONTRIB_PAIR_OPS = (f"{CONTRIB}.QuantizeLinear", f"{CONTRIB}.DequantizeLinear")
_MISJUDGED = tuple(f"{CONTRIB}.QLinear{op}" for op in ("AveragePool", "GlobalAveragePool", "ReduceMean"))
"""The inference library gives these their input's shape. No shape is better than a wrong one."""

logging.getLogger("onnx_shape_inference").addHandler(logging.NullHandler())
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())


def infer_shapes(model: ir.Model) -> None:
    """Stored shapes are dropped first: they go stale when inputs are made dynamic, and rewrites rely on shapes."""
    for value in model.graph.inputs:
        if value.shape is not None:
            value.shape = ir.Shape([None if isinstance(size, int) and size < 0 else size for size in value.shape])
    for node in nodes_of(model):
        if not node.domain and not bodies(node):
            for value in node.outputs:
                value.shape = None
    contrib = list(nodes_of(model, *CONTRIB_PAIR_OPS, *_MISJUDGED))
    for node in contrib:
        node.domain = "unknown" if op_of(node) in _MISJUDGED else ""
    # A node that inference rejects leaves the values after it without shapes, and rewrites then leave them alone.
    with contextlib.suppress(Exception):
        infer_symbolic_shapes(model, warn_on_missing=False, adopt_declared_symbols=False)
    for node in contrib:
        node.domain = CONTRIB
    for value in (*model.graph.inputs, *(value for node in nodes_of(model) for value in node.outputs)):
        check_size(name_of(value), (size or 1 for size in dims(value) or ()))


def forget_inferred_symbols(model: ir.Model) -> None:
    """Runtimes share buffers between tensors whose symbols agree, so only the inputs' own symbols are written."""
    declared = {size for value in model.graph.inputs for size in value.shape or () if not isinstance(size, int)}
    for node in nodes_of(model):
        for value in node.outputs:
            if value.shape is not None and not value.shape.is_static():
                value.shape = ir.Shape([s if isinstance(s, int) or s in declared else None for s in value.shape])
