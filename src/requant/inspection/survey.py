"""What kind of model this is: its dialect, its types and its kernels."""

import os
from collections import Counter, defaultdict
from pathlib import Path

import onnx_ir as ir

from requant.backends.kernel_graph import Kernel, KernelGraph
from requant.frontend.dialects import FUSED_OPS
from requant.frontend.load import ModelSource, display_name
from requant.frontend.opening import file_bytes
from requant.frontend.vendors import vendors_of
from requant.graph.constants import is_constant, tensor_of
from requant.graph.editor import Editor
from requant.graph.lifted import PAIR, QUANTIZE, grid_after, grid_of, node_grid
from requant.graph.nodes import nodes_of, op_of
from requant.graph.opset import opset_of
from requant.grid import Grid, storage_of
from requant.kernels.layer import LAYER_OPS, Layer, layers_of
from requant.ops.qoperators import is_layer, multiplies_codes
from requant.record import Arithmetic, KernelTime, RewriteName, Survey


def describe_model(source: ModelSource, model: ir.Model, lifting: Editor, *, unrounded: bool) -> Survey:
    ops, lifted = Counter(node.op_type for node in nodes_of(model)), lifting.model
    return Survey(
        display_name(source),
        dialect=_dialect(model, ops, lifting, unrounded),
        producer=f"{model.producer_name or ''} {model.producer_version or ''}".strip(),
        opset=opset_of(model),
        node_count=ops.total(),
        file_bytes=file_bytes(Path(source), model) if isinstance(source, str | os.PathLike) else None,
        activations=dict(Counter(_kind(node_grid(node)) for node in nodes_of(lifted, PAIR, QUANTIZE))),
        weights=dict(_weights(lifted)),
    )


def _dialect(model: ir.Model, ops: Counter[str], lifting: Editor, unrounded: bool) -> str:
    dynamic = any(op.startswith("DynamicQuantize") for op in ops)
    operators, vendors = any(map(multiplies_codes, ops)), vendors_of(model)
    spelled = any(rewrite.name == RewriteName.READ_ROUNDING for rewrite in lifting.report.rewrites)
    packed = any(op in ops for op in ("MatMulNBits", "GatherBlockQuantized", "MatMulBnb4", "QMoE"))
    parts = [f"{vendor} quantizers" for vendor in vendors] or ["rounding written as arithmetic"] * spelled
    if not vendors and ("QuantizeLinear" in ops or "DequantizeLinear" in ops):
        written = {node.name for node in nodes_of(model, *LAYER_OPS)}
        layers = [layer for layer in layers_of(lifting.model) if layer.name in written]
        parts += _placement(layers) or ["QDQ"] * (not operators and not dynamic)
    parts += ["dynamic quantization"] if dynamic else ["integer operators"] if operators else []
    parts += ["packed weights"] * packed + ["weights stored as floats"] * unrounded
    parts += ["BatchNorm not folded"] * bool(parts and "BatchNormalization" in ops)
    fused = any(op_of(node) in FUSED_OPS and op_of(node) != node.op_type for node in nodes_of(model))
    return "; ".join([*(parts or ["float, not quantized"]), *["ONNX Runtime's fused ops"] * fused])


def _placement(layers: list[Layer]) -> list[str]:
    if reading := [layer for layer in layers if grid_of(layer.input)]:
        writing = sum(grid_after(layer.output) is not None for layer in reading)
        sides = "inputs and outputs" if writing == len(reading) else "inputs" + (" and some outputs" if writing else "")
        return [f"QDQ on the {sides} of layers"]
    return ["QDQ on weights only"] * any(layer.stored for layer in layers)


def _kind(grid: Grid) -> str:
    layout = " in blocks" if grid.block_size else "" if grid.per_tensor else " per channel"
    return f"{grid.storage}{layout}"


def _weights(lifted: ir.Model) -> Counter[str]:
    kinds: Counter[str] = Counter()
    for layer in layers_of(lifted):
        if is_constant(layer.weight) and layer.weight.dtype is not None:
            kinds[_kind(layer.stored.grid) if layer.stored else layer.weight.dtype.numpy().name] += 1
    for node in nodes_of(lifted):
        if is_layer(node.op_type) and multiplies_codes(node.op_type, accuracy_level=4):
            tensors = (tensor for value in node.inputs if (tensor := tensor_of(value)) and len(tensor.shape) > 1)
            if (weight := next(tensors, None)) is not None and (storage := storage_of(weight.dtype.numpy())):
                kinds["packed" if node.op_type == "MatMulNBits" else storage.name] += 1
    return kinds


def kernel_times(kernels: KernelGraph, timed: bool) -> list[KernelTime]:
    kinds: dict[tuple[str, Arithmetic], list[Kernel]] = defaultdict(list)
    for kernel in kernels.all:
        kinds[kernel.op + (" of weights" if kernel.constant else ""), kernel.arithmetic].append(kernel)
    rows = [
        KernelTime(op, arithmetic, len(same), sum(kernel.seconds for kernel in same) if timed else None)
        for (op, arithmetic), same in kinds.items()
    ]
    return sorted(rows, key=lambda row: (-(row.seconds or 0), -row.count))
