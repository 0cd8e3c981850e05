"""What kind of model this is: its dialect, its types and its kernels."""

import os
from collections import Counter, defaultdict
from pathlib import Path

import onnx_ir as ir

from requant.backends.kernel_graph import Kernel, KernelGraph
from requant.frontend.load import ModelSource, display_name
from requant.frontend.opening import file_bytes
from requant.graph.constants import is_constant, tensor_of
from requant.graph.lifted import PAIR, QUANTIZE, grid_after, grid_of, node_grid
from requant.graph.nodes import nodes_of
from requant.graph.opset import opset_of
from requant.grid import Grid, storage_of
from requant.ops.layers import layers_of
from requant.ops.qoperators import is_layer, multiplies_codes
from requant.record import Arithmetic, KernelTime, Survey


def describe_model(source: ModelSource, model: ir.Model, lifted: ir.Model, *, unrounded: bool) -> Survey:
    ops = Counter(node.op_type for node in nodes_of(model))
    return Survey(
        display_name(source),
        dialect=_dialect(ops, lifted, unrounded),
        producer=f"{model.producer_name or ''} {model.producer_version or ''}".strip(),
        opset=opset_of(model),
        node_count=ops.total(),
        file_bytes=file_bytes(Path(source), model) if isinstance(source, str | os.PathLike) else None,
        activations=dict(Counter(_kind(node_grid(node)) for node in nodes_of(lifted, PAIR, QUANTIZE))),
        weights=dict(_weights(lifted)),
    )


def _dialect(ops: Counter[str], lifted: ir.Model, unrounded: bool) -> str:
    dynamic = any(op.startswith("DynamicQuantize") for op in ops)
    operators = any(map(multiplies_codes, ops)) or "MatMulNBits" in ops
    layers = list(layers_of(lifted))
    reading = [layer for layer in layers if grid_of(layer.input)]
    parts = []
    if reading:
        writing = sum(grid_after(layer.output) is not None for layer in reading)
        sides = "inputs and outputs" if writing == len(reading) else "inputs" + " and some outputs" * bool(writing)
        parts.append(f"QDQ on the {sides} of layers")
    elif any(layer.stored for layer in layers):
        parts.append("QDQ on weights only")
    elif ("QuantizeLinear" in ops or "DequantizeLinear" in ops) and not operators:
        parts.append("QDQ")
    parts += ["dynamic quantization"] if dynamic else ["integer operators"] if operators else []
    parts += ["weights stored as floats"] * unrounded
    parts += ["BatchNorm not folded"] * bool(parts and "BatchNormalization" in ops)
    return "; ".join(parts) or "float, not quantized"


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
        kinds[kernel.op + " of weights" * kernel.constant, kernel.arithmetic].append(kernel)
    rows = [
        KernelTime(op, arithmetic, len(same), sum(kernel.seconds for kernel in same) if timed else None)
        for (op, arithmetic), same in kinds.items()
    ]
    return sorted(rows, key=lambda row: (-(row.seconds or 0), -row.count))
