"""Which layers run on integers, and for the others the cause and the remedy."""

from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from requant.analysis.ranges import Ranges
from requant.analysis.support import Cause
from requant.backends.backend import Backend
from requant.backends.kernel_graph import Kernel, KernelGraph
from requant.graph.nodes import name_of, nodes_of
from requant.inspection import hazards
from requant.kernels.layer import Layer, layers_of
from requant.ops.qoperators import is_counted, is_layer
from requant.ops.unsigned import Overflow
from requant.ops.weight_choice import chosen_for
from requant.passes.job import Job
from requant.record import Finding, LayerStatus, NodeStatus, Report


def add_layers(report: Report, model: ir.Model, job: Job, backend: Backend, kernels: KernelGraph | None) -> None:
    ranges = Ranges(job.model)
    views = {layer.name: layer for layer in layers_of(job.model)}
    alive = {name_of(node): node for node in nodes_of(job.model)}
    for node in (node for node in nodes_of(model) if is_counted(node.op_type)):
        name = name_of(node)
        layer, kernel = views.get(name), None if kernels is None else kernels.of(name)
        if kernel is None and (kernels is not None or name not in alive):
            continue  # it is dead, or a constant
        cause = _cause(alive.get(name, node), layer, job, kernels, kernel)
        status = LayerStatus(
            name, node.op_type, cause is None, cause.code if cause else "", kernel.op if kernel else ""
        )
        report.layers.append(status)
        if cause is not None:
            report.findings.append(cause.finding(node.op_type, name))
        if layer is not None and kernels is not None and kernel is not None:
            report.findings += kernels.faults(layer, kernel)
        if layer is not None and (cause is None or cause.code == "accumulator-overflow"):
            report.findings += hazards.overflows(layer, kernel, job.support)
            if Overflow.SATURATION not in chosen_for(node):
                report.findings += hazards.saturation(layer, ranges, backend)


def _cause(
    node: ir.Node, layer: Layer | None, job: Job, kernels: KernelGraph | None, kernel: Kernel | None
) -> Cause | None:
    if kernel is not None and kernel.arithmetic == "integer":
        return None
    if layer is None:
        return job.support.operator_cause(node)
    predicted = job.why_float(layer)
    return predicted if kernels is None or kernel is None else kernels.layer_cause(layer, kernel, predicted)


def adopt_layers(report: Report, written: Report) -> set[str]:
    """For a consumer that cannot read the model as it stands. Gives the other nodes that the writer left in float."""
    report.layers = written.layers
    causes = {(layer.cause, layer.node) for layer in written.layers}
    report.findings += [f for f in written.findings if (f.code, f.node) in causes or f.code == "stays-float"]
    return {finding.node for finding in written.findings if finding.code == "stays-float"}


def float_ops(nodes: list[NodeStatus], lifted: ir.Model, kernels: KernelGraph) -> Iterator[Finding]:
    """Ops other than layers that have grids on both sides, and still run in float."""
    twins = {name_of(node): node for node in nodes_of(lifted)}
    for status in nodes:
        kernel = kernels.of(status.name) if status.arithmetic == "float" and status.name in twins else None
        if kernel is None or kernel.op != status.op or is_layer(status.op):
            continue
        if kernel.dequantizer(0) is not None and kernel.quantizer is not None:
            message = f"{status.op} `{status.name}` runs in float, between a DQ and a Q"
            yield Finding(
                "float-op", "note", message, status.name, (kernels.op_cause(twins[status.name], kernel).note,)
            )


def add_forecast(report: Report, future: Report) -> None:
    """Make each float layer's remedy what a dry run of `optimize` found."""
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
            noted = replace(finding, notes=finding.notes + notes)
            report.findings[position] = noted.with_remedy(obstacle.remedy, "requant optimize")
