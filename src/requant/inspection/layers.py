"""Which layers run on integers, and for the others the cause and the remedy."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from requant.analysis.blockers import blocker
from requant.analysis.ranges import Ranges
from requant.backends.onnxruntime.causes import Cause, layer_cause, op_cause
from requant.backends.onnxruntime.optimized_graph import Kernel, Kernels, is_layer, multiplies_codes
from requant.graph.nodes import attribute, name_of, nodes_of
from requant.inspection import hazards
from requant.ops.layers import Layer, layers_of
from requant.passes import stages
from requant.passes.job import Job
from requant.record import Finding, LayerStatus, NodeStatus, Report
from requant.targets import Target


def add_layers(report: Report, model: ir.Model, job: Job, kernels: Kernels | None, ranges: Ranges) -> None:
    views = {layer.name: layer for layer in layers_of(job.model)}
    alive = set(map(name_of, nodes_of(job.model)))
    for node in (node for node in nodes_of(model) if is_layer(node.op_type)):
        name = name_of(node)
        layer, kernel = views.get(name), None if kernels is None else kernels.of(name)
        if kernel is None and (kernels is not None or name not in alive):
            continue  # it is dead, or a constant
        cause = _cause(node, layer, kernel, job.target)
        status = LayerStatus(
            name, node.op_type, cause is None, cause.code if cause else "", kernel.op if kernel else ""
        )
        report.layers.append(status)
        if cause is not None:
            message = f"{node.op_type} `{name}` stays in float"
            report.findings.append(Finding(cause.code, "warning", message, name, (cause.note,), cause.help))
        if layer is not None and kernel is not None:
            report.findings += hazards.fusion_faults(layer, kernel)
        if layer is not None and (cause is None or cause.code == "accumulator-overflow"):
            report.findings += hazards.overflows(layer, kernel, job.target)
            report.findings += hazards.saturation(layer, ranges, job.target)


def _cause(node: ir.Node, layer: Layer | None, kernel: Kernel | None, target: Target) -> Cause | None:
    if kernel is not None and kernel.arithmetic == "integer":
        return None
    if layer is None:
        if kernel is None and multiplies_codes(node.op_type, attribute(node, "accuracy_level", 0)):
            return None
        if node.op_type == "MatMulNBits":
            return Cause("no-input-grid", "its weights stay packed, but its input is float")
        return Cause("no-kernel", f"{node.op_type} computes in float")
    if kernel is not None:
        return layer_cause(layer, kernel, target)
    found = blocker(layer, target)
    return None if found is None else Cause(found.code, " ".join(found.notes), found.help)


def float_ops(nodes: list[NodeStatus], lifted: ir.Model, kernels: Kernels) -> Iterator[Finding]:
    """Ops other than layers that have grids on both sides, and still run in float."""
    twins = {name_of(node): node for node in nodes_of(lifted)}
    for status in nodes:
        kernel = kernels.of(status.name) if status.arithmetic == "float" and status.name in twins else None
        if kernel is None or kernel.op != status.op or is_layer(status.op):
            continue
        if kernel.dequantizer(0) is not None and kernel.quantizer is not None:
            message = f"{status.op} `{status.name}` runs in float, between a DQ and a Q"
            yield Finding("float-op", "note", message, status.name, (op_cause(twins[status.name], kernel).note,))


def add_forecast(report: Report, job: Job) -> None:
    """Run the passes of `optimize`, and make each float layer's remedy what they find."""
    stages.simplify(job)
    stages.complete(job)
    stages.fit(job)
    future = job.editor.report
    later = {layer.node: layer for layer in future.layers}
    obstacles = {(finding.code, finding.node): finding for finding in future.findings}
    report.attainable_layers = sum(later.get(layer.node, layer).integer for layer in report.layers)
    report.withheld = future.withheld
    causes = {(layer.cause, layer.node) for layer in report.layers if not layer.integer}
    for position, finding in enumerate(report.findings):
        outcome = later.get(finding.node) if (finding.code, finding.node) in causes else None
        if outcome is not None and outcome.integer:
            report.findings[position] = replace(finding, help="`requant optimize` puts it on integers")
        elif outcome is not None and (obstacle := obstacles.get((outcome.cause, finding.node))) is not None:
            notes = tuple(f"besides, {note}" for note in obstacle.notes if obstacle.code != finding.code)
            remedy = obstacle.help.replace("`--", "`requant optimize --", 1)
            report.findings[position] = replace(finding, notes=finding.notes + notes, help=remedy)
