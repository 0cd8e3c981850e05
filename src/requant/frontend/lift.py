"""Turn QuantizeLinear and DequantizeLinear nodes into lifted nodes that carry their grids."""

from typing import Any

import numpy as np
import onnx_ir as ir

from requant.graph.constants import Stored, array_of, computed, read, shape_of, tensor_of, values_of
from requant.graph.editor import Editor
from requant.graph.lifted import DEQUANTIZE, FROM_MODEL, PAIR, QUANTIZE, node_grid
from requant.graph.nodes import (
    attribute,
    dims,
    name_of,
    nodes_of,
    op_of,
    operand,
    optional_operand,
    produced_by,
    producer_of,
)
from requant.graph.opset import DIVIDES_AS_SCALE_FROM, opset_of
from requant.graph.shapes import CONTRIB_PAIR_OPS
from requant.grid import Array, Grid, storage_of
from requant.qdq_ops.arrays import dequantize
from requant.record import Finding, RewriteName

RAW_OPS = ("QuantizeLinear", "DequantizeLinear", *CONTRIB_PAIR_OPS)


def lift(editor: Editor) -> None:
    """Afterwards every grid in use is a Pair or a Dequantize of a constant, except at integer inputs, outputs
    and ops. A node whose grid is not understood stays as it is."""
    for node in nodes_of(editor.model, "Clip", *RAW_OPS):
        if op_of(node) == "Clip":
            _narrow(editor, node)
            continue
        grid = read_grid(node, opset_of(editor.model))
        if isinstance(grid, str) and produced_by(node.inputs[1], "DynamicQuantizeLinear"):
            continue
        if isinstance(grid, str):
            message = f"{node.op_type} `{node.name}` is left as it is"
            editor.find(Finding("opaque-grid", "note", message, name_of(node), (grid,)))
        elif node.op_type == "QuantizeLinear":
            _lift_quantize(editor, node, grid)
        else:
            edit = editor.respell()
            edit.rebuild(node, edit.lifted(DEQUANTIZE, operand(node), grid, before=node))
    join_pairs(editor)


def read_grid(node: ir.Node, opset: int = 0) -> Grid | str:
    """The grid of a QuantizeLinear or DequantizeLinear, or why it has none that requant can reason about."""
    quantizes = node.op_type == "QuantizeLinear"
    data, zero_input = operand(node), optional_operand(node, 2)
    scale, zero = constant_scale(node), array_of(zero_input)
    if scale is None or (zero is None and zero_input is not None):
        return "its scale or zero point is computed at run time"
    declared = ir.DataType(attribute(node, "output_dtype", 0))
    if zero is not None:
        storage = storage_of(zero.dtype)
    else:
        code_type = (declared or ir.DataType.UINT8) if quantizes else data.dtype
        storage = None if code_type is None else storage_of(code_type.numpy())
    if storage is None:
        return "its quantized values are not integers"
    real_types = {data.dtype if quantizes else declared}
    if scale.dtype.name not in ("float32", "float16", "bfloat16") or any(
        t and t.numpy() != scale.dtype for t in real_types
    ):
        return "its values and its scale have different types"
    if quantizes and _precision(node, scale.dtype, opset) != ir.DataType.FLOAT:
        return "it does not divide in float32"
    if not quantizes and data.dtype is not None and data.dtype.numpy() != storage.dtype:
        return "its quantized values and its zero point have different types"
    zero = np.zeros((), np.int32) if zero is None else zero.astype(np.int32)
    if scale.size == 1 and zero.size == 1:
        return Grid.of(storage, scale.reshape(()), zero.reshape(()))
    axis, block_size, sizes = attribute(node, "axis", 1), attribute(node, "block_size", 0), dims(data)
    if sizes is None and (axis < 0 or block_size):
        return "the rank of its input is unknown"
    if sizes is not None and not -len(sizes) <= axis < len(sizes):
        return f"its axis {axis} is outside its input's {len(sizes)} dimensions"
    axis = axis % len(sizes) if sizes else axis
    expected = [None] if sizes is None else [sizes[axis]]
    if block_size and sizes is not None:
        expected = [-(-size // block_size) if at == axis and size else size for at, size in enumerate(sizes)]
    fits = scale.ndim == len(expected) and all(e in (None, n) for e, n in zip(expected, scale.shape, strict=True))
    if not fits or not scale.size or (zero.ndim and zero.shape != scale.shape):
        return f"its scale of shape {list(scale.shape)} does not fit its input and zero point"
    # 8-bit blocks that each span the whole axis are channels, which integer kernels take.
    varying = [at for at, size in enumerate(scale.shape) if size > 1]
    if block_size and storage.bits == 8 and len(varying) == 1 and (varying != [axis] or block_size == 1):
        return Grid.of(storage, scale.ravel(), zero.ravel() if zero.ndim else zero, varying[0])
    return Grid.of(storage, scale, zero, axis, block_size)


def constant_scale(node: ir.Node) -> Array | None:
    """Scales in blocks may be quantized themselves, on a second level."""
    scale = optional_operand(node, 1)
    if (inner := produced_by(scale, "DequantizeLinear")) is None:
        return values_of(scale)
    codes, steps, zero = array_of(inner.inputs[0]), array_of(inner.inputs[1]), optional_operand(inner, 2)
    if codes is None or steps is None or (zero is not None and tensor_of(zero) is None):
        return None
    layout = {
        name: attribute(inner, name) for name in ("axis", "block_size", "output_dtype") if name in inner.attributes
    }
    return dequantize(codes, steps, array_of(zero), **layout)


def _precision(quantize: ir.Node, scale: np.dtype[Any], opset: int) -> ir.DataType:
    if quantize.domain or opset < DIVIDES_AS_SCALE_FROM:
        return ir.DataType.FLOAT
    return ir.DataType(attribute(quantize, "precision", 0)) or ir.DataType.from_numpy(scale)


def _lift_quantize(editor: Editor, node: ir.Node, grid: Grid) -> None:
    if (tensor := tensor_of(operand(node))) is not None:
        edit = editor.exact(RewriteName.ROUND_CONSTANT, node)
        edit.supersede(node.outputs[0], edit.constant(Stored.rounding(tensor, grid).tensor, "codes"))
    else:
        edit = editor.respell()
        edit.rebuild(node, edit.lifted(QUANTIZE, operand(node), grid, before=node))


def _narrow(editor: Editor, clip: ir.Node) -> None:
    """A Clip of codes narrows the code range of the grid that made them."""
    source, limits = operand(clip), [optional_operand(clip, 1), optional_operand(clip, 2)]
    storage = None if source.dtype is None else storage_of(source.dtype.numpy())
    if storage is None or any(limit is not None and tensor_of(limit) is None for limit in limits):
        return
    defaults = (storage.lowest, storage.highest)
    low, high = (d if (a := array_of(v)) is None else int(a.item()) for v, d in zip(limits, defaults, strict=True))
    edit = editor.respell()
    if (tensor := tensor_of(source)) is not None:
        clipped = computed(lambda: np.clip(read(tensor), low, high), storage.dtype, shape_of(tensor))
        edit.supersede(clip.outputs[0], edit.constant(clipped, "codes"))
    elif (quantize := produced_by(source, QUANTIZE)) is not None:
        grid = node_grid(quantize)
        codes = tuple(min(max(code, low), high) for code in (grid.qmin, grid.qmax))
        edit.rebuild(clip, edit.lifted(QUANTIZE, operand(quantize), grid.but(codes=codes), before=clip))


def join_pairs(editor: Editor) -> None:
    """Make one Pair of each Quantize and the Dequantize nodes that undo it."""
    edit = editor.respell()
    pairs: dict[ir.Node, ir.Value] = {}
    for node in nodes_of(editor.model, DEQUANTIZE):
        quantize = produced_by(operand(node), QUANTIZE)
        if quantize is None or node_grid(quantize).full != node_grid(node):
            continue
        if quantize in pairs:
            edit.replace(node.outputs[0], pairs[quantize])
            continue
        source, codes = operand(quantize), quantize.outputs[0]
        # Right after its input, a pair is in scope for every reader of that input.
        local = None if source.graph is quantize.graph else quantize
        pairs[quantize] = output = edit.lifted(PAIR, source, node_grid(quantize), before=local)
        pair = producer_of(output)
        pair.meta["origin"] = FROM_MODEL
        edit.rebuild(node, output)
        if quantize.graph is None:
            pair.meta["quantize_names"] = (quantize.name, codes.name)
