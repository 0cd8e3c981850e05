"""Tell the report what the integer model runs in float. The writer has the last word on that."""

from __future__ import annotations

from dataclasses import replace

from requant.backends.tflite.kernels import LAYERS
from requant.backends.tflite.translate import Translated
from requant.graph.editor import Editor
from requant.graph.nodes import name_of, op_of
from requant.record import Finding

_NOT_ARITHMETIC = ("QUANTIZE", "DEQUANTIZE", "CAST", "RESHAPE", "TRANSPOSE", "SHAPE")


def take_stock(editor: Editor, translated: Translated) -> None:
    report, operators = editor.report, translated.model.operators
    floats = [op for op in operators if op.kind not in _NOT_ARITHMETIC and op.outputs[0].is_float]
    products = {op.node for op in floats if op.kind in LAYERS or op.kind == "BATCH_MATMUL"}
    for position, layer in enumerate(report.layers):
        integer = layer.node not in products
        if integer and not layer.integer:
            report.findings[:] = [f for f in report.findings if (f.code, f.node) != (layer.cause, layer.node)]
        elif layer.integer and not integer:
            note = "its output has no grid, or no kernel takes its types"
            message = f"{layer.op} `{layer.node}` stays in float"
            editor.find(
                Finding("no-kernel", "warning", message, layer.node, (note,), "`--samples FILE` measures grids")
            )
        report.layers[position] = replace(layer, integer=integer, cause="" if integer else layer.cause or "no-kernel")
    layers, left = {layer.node for layer in report.layers}, {op.node for op in floats}
    # The target's limits were judged on the ONNX graph. These are judged by the verifier, and listed here.
    report.findings[:] = [finding for finding in report.findings if finding.code != "target-limit"]
    for node in editor.model.graph:
        if name_of(node) in left and name_of(node) not in layers:
            note = "a tensor beside it has no grid, or the format has no integer kernel for it"
            editor.find(
                Finding("stays-float", "note", f"{op_of(node)} `{node.name}` stays in float", name_of(node), (note,))
            )
    for role, ports in (("input", translated.inputs), ("output", translated.outputs)):
        for tensor in (port.view.tensor for port in ports if port.holds_codes):
            editor.find(Finding("integer-port", "note", f"the {role} `{tensor.name}` holds codes: {tensor.grid}"))
