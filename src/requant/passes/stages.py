"""The order of the passes."""

from __future__ import annotations

from requant.analysis.blockers import blocker
from requant.analysis.holes import describe_hole, holes_of
from requant.backends.onnxruntime.matmul_nbits import round_inputs_at_run_time
from requant.backends.onnxruntime.narrow_convs import widen_narrow_convs
from requant.backends.onnxruntime.pooling import means_to_global_pools
from requant.backends.onnxruntime.transposed_convs import expand_transposed_convs
from requant.backends.onnxruntime.wide_inputs import splits_into_bytes
from requant.backends.onnxruntime.widen import widen_half_precision
from requant.backends.onnxruntime.zero_points import halve_wide_weights
from requant.frontend.lift import lift
from requant.frontend.normalize import normalize
from requant.ops.layers import layers_of
from requant.passes.complete import fill_gaps
from requant.passes.job import Job
from requant.passes.legalize.bias import quantize_biases
from requant.passes.legalize.saturation import prevent_saturation
from requant.passes.quantize.weights import recover_weight_grids
from requant.passes.retarget import admit, conform, encode
from requant.passes.simplify.boundaries import pair_boundaries
from requant.passes.simplify.constants import fold_constants
from requant.passes.simplify.derive import derive_output_grids
from requant.passes.simplify.fold import fold_into_layers
from requant.passes.simplify.leaky import split_leaky_relus
from requant.passes.simplify.pairs import simplify_pairs
from requant.passes.simplify.propagate import propagate
from requant.passes.simplify.scales import repair_scales
from requant.record import LayerStatus


def prepare(job: Job) -> None:
    """From any dialect to pairs and integer constants. Every rewrite is exact."""
    normalize(job.editor)
    lift(job.editor)


def simplify(job: Job) -> None:
    """Everything that follows from the model itself."""
    if job.target.kernels == "onnxruntime":
        widen_half_precision(job)
    repair_scales(job)
    pair_boundaries(job)
    fold_constants(job)
    recover_weight_grids(job)
    simplify_pairs(job)
    fold_into_layers(job)
    if job.target.kernels == "onnxruntime":
        means_to_global_pools(job)
    propagate(job)
    if job.target.kernels == "onnxruntime" and expand_transposed_convs(job):
        propagate(job)
    if derive_output_grids(job):
        simplify_pairs(job)
        propagate(job)


def complete(job: Job) -> None:
    """Every lossy rewrite belongs here, so that verification can tell loss from faults."""
    admit(job)
    fill_gaps(job)
    conform(job)
    round_inputs_at_run_time(job)


def fit(job: Job) -> None:
    """Encode the function for the target, and record what runs on integers there."""
    split_leaky_relus(job)
    encode(job)
    if job.target.kernels == "onnxruntime" and job.target.negative_weight_scales:
        halve_wide_weights(job)
    quantize_biases(job)
    if job.target.kernels == "onnxruntime" and job.target.complete == "layers":
        widen_narrow_convs(job)
    prevent_saturation(job)
    _take_stock(job)


def _take_stock(job: Job) -> None:
    report = job.editor.report
    for layer in layers_of(job.model):
        finding = None if splits_into_bytes(job, layer) else blocker(layer, job.target)
        layer.node.meta["integer"] = finding is None
        report.layers.append(
            LayerStatus(layer.name, layer.op, finding is None, "" if finding is None else finding.code)
        )
        if finding is not None:
            job.editor.find(finding)
    report.holes = [describe_hole(value) for value in holes_of(job.model)]
