"""Make what stays in float fast, and keep ONNX Runtime from quantizing it."""

import math

import onnx_ir as ir

from requant.backends.onnxruntime.float_weights import FEW_WEIGHTS, dequantize_ahead
from requant.backends.onnxruntime.integer.codes import coded, fence, has_kernels, may_end_empty, quantizer_of
from requant.backends.onnxruntime.matmul_nbits import pack_small_weights
from requant.backends.onnxruntime.pooling import has_integer_pool
from requant.frontend.lift import RAW_OPS
from requant.graph.constants import is_constant, stored_of
from requant.graph.lifted import DEQUANTIZE, QUANTIZE, node_grid
from requant.graph.nodes import (
    LIFTED,
    attribute,
    count_along,
    dims,
    nodes_of,
    op_of,
    operand,
    produced_by,
    rank,
    readers,
)
from requant.kernels.layer import LAYER_OPS, Layer, layers_of
from requant.ops import before_moves, rule_of
from requant.ops.geometry import Window
from requant.ops.qoperators import QLINEAR_FORMS
from requant.passes.job import Job

_SEARCH_DEPTH = 6
_CONVS = ("Conv", "ConvTranspose")
_BLOCK = 16
"""The channels in a block of the runtime's own layout for float Convs."""


def prepare_float_ops(job: Job) -> None:
    editor = job.editor
    pack_small_weights(job)
    unblocked = {layer.node for layer in layers_of(job.model, *_CONVS) if _keeps_its_dq(job, layer)}
    for node in nodes_of(job.model, *LAYER_OPS, "Softmax", "AveragePool", "MaxPool"):
        source = None if job.layers.is_integer(node) or node in unblocked else _source(operand(node))
        if source is not None and _would_fuse(job, node, source):
            fence(edit := editor.exact("keep-in-float", node), node)
            if node.op_type == "MaxPool" and (quantize := quantizer_of(node.outputs[0])) is not None:
                fence(edit, quantize)  # or it moves in front of the pool
    _keep_statistics(job)
    dequantize_ahead(job, unblocked)
    for node in nodes_of(job.model, "Resize"):  # it would move channels last here, where its cubic kernel has none
        if attribute(node, "mode") == "cubic" and _source(x := operand(node)) is not None and (count := rank(x)):
            edit = editor.exact("keep-in-float", node)
            edit.set_input(node, 0, edit.at(node).Reshape(x, [0] * count, like=x))  # no Transpose crosses this
    # The runtime fuses these between per-axis grids too, into kernels that then refuse them.
    for node in nodes_of(job.model, *QLINEAR_FORMS):
        before = [node_grid(source) for source in map(_source, node.inputs) if source and source.domain == LIFTED]
        for quantize in (reader for reader in readers(node.outputs[0]) if op_of(reader) == QUANTIZE):
            grids = [*before, node_grid(quantize)]
            if before and any(grid.storage.bits == 8 and not has_kernels(grid) for grid in grids):
                fence(editor.exact("keep-in-float", node), quantize)
    _keep_clamps(job)


def _keep_clamps(job: Job) -> None:
    """The runtime moves a float8 QuantizeLinear up to a Relu or Clip, and then drops that as if the type clipped."""
    for node in nodes_of(job.model, "QuantizeLinear"):
        dtype, source = node.outputs[0].dtype, operand(node).producer()
        if dtype is not None and dtype.is_floating_point() and source is not None and rule_of(source).commutes:
            fence(job.editor.exact("keep-in-float", node), node)


def _keep_statistics(job: Job) -> None:
    """Fused, a scalar and an empty batch crash the runtime. A norm's statistics are so few that float costs nothing."""
    for node in nodes_of(job.model, "Add", "Mul"):
        result, quantize = node.outputs[0], quantizer_of(node.outputs[0])
        has_scalar = any(count_along(operand(node, at), slice(None)) == 1 for at in (0, 1))
        one_per_row = (dims(result) or [])[-1:] == [1] and may_end_empty(result)
        if quantize and has_scalar and one_per_row and all(map(_source, node.inputs)):
            fence(job.editor.exact("keep-in-float", node), quantize)


def _would_fuse(job: Job, node: ir.Node, source: ir.Node) -> bool:
    """Whether the runtime would turn a node that reads this DQ into something wrong or slow."""
    eight_bits = source.domain == LIFTED and node_grid(source).storage.bits == 8
    if node.op_type == "Softmax":
        width = (dims(operand(node)) or [None])[-1] if attribute(node, "axis", -1) == -1 else None
        slower = width is None or width > job.support.costs.widest_integer_softmax
        fuses = eight_bits and _goes_to_codes(node.outputs[0])
        return fuses and job.choices.wants("float-softmax", node, usually=slower)
    if node.op_type == "AveragePool":
        if not eight_bits or not _goes_to_codes(node.outputs[0]):
            return False
        return not has_integer_pool(node) or job.choices.wants("float-pool", node, usually=_pools_in_blocks(job, node))
    if node.op_type == "MaxPool":  # it moves onto codes unless they are rounded anew right after it
        after = quantizer_of(node.outputs[0])
        return eight_bits and job.support.picks_by_speed and (after is None or node_grid(after) == node_grid(source))
    if is_constant(node.inputs[1]):  # it would round the weights, whatever the input's type
        # On x86 it fails to load an int8 DQ that it has moved into the Gemm of a MatMul and its bias.
        signed = eight_bits and node_grid(source).storage.signed and node.op_type == "MatMul"
        return signed or _goes_to_codes(node.outputs[0])
    return eight_bits


def _pools_in_blocks(job: Job, node: ir.Node) -> bool:
    """The float kernel is then vectorized, as the integer one is only over a whole image."""
    _, channels, *image = dims(operand(node)) or [None] * 2
    blocked = len(image) == 2 and channels is not None and channels % _BLOCK == 0
    return blocked and Window.of(node).kernel != image and job.support.picks_by_speed


def _keeps_its_dq(job: Job, layer: Layer) -> bool:
    """With constant weights a float Conv runs in a layout of blocks. Behind a DQ, it must reorder its tensors for
    that, which pays only where it saves unfolding many taps. Weights that keep their DQ prevent that, and
    need no fence."""
    source, stored = coded(layer.input), layer.stored
    if source is None or stored is None or job.layers.is_integer(layer.node) or stored.tensor.size >= FEW_WEIGHTS:
        return False
    has_kernel = layer.op == "Conv" and source.grid.storage.bits != 16
    float_bias = layer.bias_value is not None and stored_of(layer.bias_value) is None
    if (has_kernel or float_bias) and _goes_to_codes(layer.output):
        return False
    if layer.op == "ConvTranspose":
        return True
    outputs, inputs, *kernel = stored.shape
    inputs *= layer.groups
    pays = outputs >= _BLOCK // 2 and inputs * (math.prod(kernel) - 1) > -(-outputs // _BLOCK) * _BLOCK
    return not job.choices.wants("blocked-conv", layer.node, usually=pays and len(kernel) == 2)


def _source(value: ir.Value | None) -> ir.Node | None:
    """The DQ that the optimizer might find here, once it has moved pairs about. Its scale may be no constant."""
    return None if value is None else produced_by(before_moves(value, depth=_SEARCH_DEPTH), DEQUANTIZE, *RAW_OPS)


def _goes_to_codes(value: ir.Value, depth: int = _SEARCH_DEPTH) -> bool:
    """Whether the optimizer might find a Q here, once it has fused biases and moved pairs about."""

    def passes(node: ir.Node) -> bool:
        folds = op_of(node) in ("Add", "Mul", "Div", "BatchNormalization") and any(map(is_constant, node.inputs))
        return folds or rule_of(node).commutes

    return any(
        op_of(node) in (QUANTIZE, "QuantizeLinear")
        or (depth > 0 and passes(node) and _goes_to_codes(node.outputs[0], depth - 1))
        for node in readers(value)
    )
