"""Infer the type and shape of every value. Rewrites rely on shapes, so only what is proved is kept."""

import contextlib
import logging
import re
from collections.abc import Iterable

import onnx_ir as ir
from onnx_shape_inference import ShapeInferenceContext, infer_symbolic_shapes, registry

from requant.graph.constants import declared_constant, read
from requant.graph.evaluate import Evaluator
from requant.graph.limits import check_size
from requant.graph.nodes import (
    CONTRIB,
    attribute,
    bodies,
    dims,
    name_of,
    nodes_of,
    op_of,
    operand,
    optional_operand,
    static_shape,
)

CONTRIB_PAIR_OPS = (f"{CONTRIB}.QuantizeLinear", f"{CONTRIB}.DequantizeLinear")
DECLARED_SHAPE = "declared_shape"
"""In an output's `meta`. It may be stale, so it is a hint and no proof."""
_MISJUDGED = tuple(f"{CONTRIB}.QLinear{op}" for op in ("AveragePool", "GlobalAveragePool", "ReduceMean"))
"""The inference library gives these their input's shape."""
_GUARDED = "requant.guarded"
"""While a node has this domain, the library hands it to `_infer_node`."""
_GROWING = "_state_"
_SIZE_ARITHMETIC = frozenset(
    "Add And Cast Ceil Concat ConstantOfShape Div Equal Expand Floor Gather Greater GreaterOrEqual Less LessOrEqual "
    "Max Min Mul Neg Not Or Reshape Slice Squeeze Sub Unsqueeze Where".split()
)
_SIZE_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL, ir.DataType.FLOAT)
_CONV_WEIGHTS = {"Conv": 1, "ConvInteger": 1, "ConvTranspose": 1, "QLinearConv": 3}
_MOST_SIZES = 16
_LAYER_NORM_FROM = 17
_registered: set[str] = set()

logging.getLogger("onnx_shape_inference").addHandler(logging.NullHandler())
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())


def infer_shapes(model: ir.Model, disproved: Iterable[str] = ()) -> None:
    """Stored shapes are dropped first, as they go stale when inputs are made dynamic.

    The nodes that are named in `disproved` get no shape, now or later. `shape_doubts` says where inference gave up.
    """
    doubts = model.meta["shape_doubts"] = shape_doubts(model) | dict.fromkeys(disproved, "a run gave another shape")
    for value in model.graph.inputs:
        if value.shape is not None:
            value.shape = ir.Shape(map(_usable_size, value.shape))
    for value in model.graph.outputs:
        value.meta.setdefault(DECLARED_SHAPE, value.shape)
    registry.collect()
    nodes, domains = list(nodes_of(model)), {}
    for node in nodes:
        if (not node.domain and node.op_type not in ("Loop", "Scan")) or node.name in doubts:
            for value in node.outputs:
                value.shape = None
                value.const_value = value.const_value if node.op_type == "Constant" else None
        domain = "" if op_of(node) in CONTRIB_PAIR_OPS else node.domain
        # ONNX Runtime has a LayerNormalization in every opset, and its optimizer writes one.
        least = _LAYER_NORM_FROM if op_of(node) == "LayerNormalization" else 1
        infer = registry.get(domain, node.op_type, max(model.opset_imports.get(domain, 1), least))
        if infer is not None and node.op_type not in ("Loop", "Scan"):  # the library types their bodies by domain
            node.meta["inference"] = infer, node.domain, doubts
            domains[node], node.domain = node.domain, _GUARDED
            if node.op_type not in _registered:
                registry.register(_GUARDED, node.op_type)(_infer_node)
                _registered.add(node.op_type)
    try:
        infer_symbolic_shapes(model, warn_on_missing=False, adopt_declared_symbols=False)
    except Exception as error:  # in a loop or a function; all that follows is left without shapes
        doubts[getattr(error, "node_name", None) or model.graph.name or "graph"] = _cause(error)
    for node, domain in domains.items():
        node.domain = domain
        del node.meta["inference"]
    if [loop for loop in nodes if op_of(loop) == "Loop" and _loosen_state(loop)]:
        return infer_shapes(model)
    for value in (*model.graph.inputs, *(value for node in nodes for value in node.outputs)):
        check_size(name_of(value), (size or 1 for size in dims(value) or ()))


def _usable_size(size: int | ir.SymbolicDim) -> int | ir.SymbolicDim | None:
    """-1 and Paddle's `?` stand for any size, and not for the same one everywhere. The library reads other names as
    formulas, so one that is no formula becomes a plain word."""
    if isinstance(size, int):
        return None if size < 0 else size
    if not re.search(r"\w", name := size.value or ""):
        return None
    try:
        name.isidentifier() or size.free_symbols()
    except (SyntaxError, TypeError, ValueError):
        return ir.SymbolicDim(re.sub(r"\W", "_", f"_{name}"))
    return size


def _loosen_state(loop: ir.Node) -> bool:
    """A loop's state keeps its first size only if a trip gives that size back. Tells whether any was forgotten."""
    (body,), changed = bodies(loop), False
    for state, after, final in zip(body.inputs[2:], body.outputs[1:], loop.outputs, strict=False):
        sizes = list(state.shape or ())
        for axis, size in enumerate(sizes):
            kept = after.shape is not None and len(after.shape) == len(sizes) and after.shape[axis] == size
            if not kept and not str(size).startswith(_GROWING):
                sizes[axis] = ir.SymbolicDim(re.sub(r"\W", "_", f"{_GROWING}{state.name}_{axis}"))
                state.shape, final.shape, changed = ir.Shape(sizes), None, True
    return changed


def shape_doubts(model: ir.Model) -> dict[str, str]:
    """By node, why its result has no shape."""
    return dict(model.meta.get("shape_doubts", {}))


def _infer_node(context: ShapeInferenceContext, node: ir.Node) -> None:
    infer, node.domain, doubts = node.meta["inference"]
    try:
        if op_of(node) == "Constant" and isinstance(tensor := attribute(node, "value"), ir.serde.TensorProtoTensor):
            context.set_shape_and_dtype(node.outputs[0], tensor.shape, tensor.dtype)  # the library's way is slow
        else:
            infer(context, node)
    except Exception as error:  # it raises every built-in kind
        doubts.setdefault(name_of(node), _cause(error))
    if op_of(node) == f"{CONTRIB}.QGemm" and (zero_point := optional_operand(node, 8)) is not None:
        node.outputs[0].type = zero_point.type  # the library takes it for floats
    _compute_sizes(context, node)
    _rank_from_weights(context, node)
    for position, value in enumerate(node.outputs):
        if value.shape is None:
            continue
        guesses = None if node.name in doubts else _guessed_axes(node, position, value.shape)
        if guesses is None:
            value.shape = None
        elif guesses:
            sizes = enumerate(value.shape)
            value.shape = ir.Shape([context.new_symbolic_dim() if at in guesses else size for at, size in sizes])


def _rank_from_weights(context: ShapeInferenceContext, node: ir.Node) -> None:
    """A Conv has as many axes as its weights, even where those of its input are unknown."""
    place = _CONV_WEIGHTS.get(op_of(node))
    weight = None if place is None or node.outputs[0].shape is not None else optional_operand(node, place)
    if weight is not None and (sizes := dims(weight)) and len(sizes) > 2 and sizes[0] and sizes[1]:
        channels = sizes[1] * attribute(node, "group", 1) if node.op_type == "ConvTranspose" else sizes[0]
        batch, *image = (context.new_symbolic_dim() for _ in sizes[1:])
        node.outputs[0].shape = ir.Shape([batch, channels, *image])


def _compute_sizes(context: ShapeInferenceContext, node: ir.Node) -> None:
    """The library follows sizes through sums and slices, but not through tests, as in PyTorch's `expand`, or floats."""
    if op_of(node) not in _SIZE_ARITHMETIC or (result := node.outputs[0]).const_value is not None:
        return
    shape, inputs = static_shape(result), [value for value in node.inputs if value is not None]
    if shape is None or len(shape) > 1 or sum(shape) > _MOST_SIZES or result.dtype not in _SIZE_TYPES:
        return
    tensors = [None if value.is_graph_input() else declared_constant(value) for value in inputs]
    from_sizes = any(op_of(value.producer()) not in ("", "Constant") for value in inputs)
    if (from_sizes or result.dtype != ir.DataType.FLOAT) and all(t and t.size <= _MOST_SIZES for t in tensors):
        with contextlib.suppress(ArithmeticError, IndexError, TypeError, ValueError):  # a run will name the fault
            (array,) = Evaluator(node, context.opset)([read(tensor) for tensor in tensors if tensor is not None])
            result.const_value = ir.Tensor(array.astype(result.dtype.numpy()).reshape(shape))


def _cause(error: BaseException) -> str:
    return " ".join(str(error.__cause__ or error).split())[:200]


def _guessed_axes(node: ir.Node, position: int, shape: ir.Shape) -> list[int] | None:
    """Where the library assumes the common case, or ONNX Runtime departs from the standard. None for the rank."""
    op = op_of(node)
    if op in _MISJUDGED or (op == "If" and any(body.outputs[position].shape is None for body in bodies(node))):
        return None
    if op == "Squeeze" and not attribute(node, "axes"):
        axes, sizes = optional_operand(node, 1), dims(operand(node)) or [None]
        return [] if (axes is not None and axes.const_value is not None) or (not axes and None not in sizes) else None
    if op == "Slice":  # x[:16] is shorter than 16 where x is
        before = enumerate(dims(operand(node)) or ())
        return [axis for axis, size in before if size is None and isinstance(shape[axis], int)]
    if op in ("ConvTranspose", "AveragePool", "MaxPool", "LpPool") and "SAME" in attribute(node, "auto_pad", ""):
        kernel = attribute(node, "kernel_shape") or (dims(operand(node, 1)) or [])[2:]
        strides, gaps = (attribute(node, name, [1] * len(kernel)) for name in ("strides", "dilations"))
        windows = enumerate(zip(kernel, strides, gaps, strict=False), 2)
        if op == "ConvTranspose":
            return [axis for axis, (size, stride, gap) in windows if ((size or 1) - 1) * gap + 1 < stride]
        return [axis for axis, (size, _, gap) in windows if size != 1 and gap > 1]
    return []


def forget_inferred_symbols(model: ir.Model) -> None:
    """Runtimes share buffers between tensors whose symbols agree, so only the inputs' own symbols are written."""
    declared = {size for value in model.graph.inputs for size in value.shape or () if not isinstance(size, int)}
    for node in nodes_of(model):
        for value in node.outputs:
            if value.shape is not None and not value.shape.is_static():
                value.shape = ir.Shape([s if isinstance(s, int) or s in declared else None for s in value.shape])
