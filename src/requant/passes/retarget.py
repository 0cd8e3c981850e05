"""Make a graph legal for its target. Each pass reads the target's fields, and does nothing where they set no limit."""

from __future__ import annotations

from requant.analysis.legality import unmet_limits
from requant.backends.openvino.emulation import cast_boundaries, protect_emulated_pairs
from requant.backends.openvino.pair_sums import separate_products
from requant.backends.qnn.extrema import avoid_faulty_extrema
from requant.backends.qnn.rescaling import aim_biases
from requant.backends.qnn.ties import round_ties_to_even
from requant.backends.qnn.twins import keep_pairs_apart, tell_biases_apart, unshare_codes
from requant.passes.job import Job
from requant.passes.legalize.activations import encode_activations
from requant.passes.legalize.clamps import spell_out_clamps
from requant.passes.legalize.kernel_grids import meet_kernel_grids
from requant.passes.legalize.missing_ops import replace_missing_ops
from requant.passes.legalize.operands import encode_operands, grid_operands
from requant.passes.legalize.placement import grid_skips, reach_layer_inputs, unround_sums
from requant.passes.legalize.regrid import regrid_activations
from requant.passes.legalize.shapes import require_static_shapes
from requant.passes.legalize.stage import Stage
from requant.passes.legalize.weight_codes import encode_weights
from requant.passes.legalize.weights import dequantize_biases, regrid_weights
from requant.passes.simplify.derive import derive_output_grids
from requant.passes.simplify.pairs import simplify_pairs
from requant.passes.simplify.propagate import propagate
from requant.record import Finding


def admit(job: Job) -> None:
    """Replace the grids that the target cannot take, before calibration measures with them in effect."""
    require_static_shapes(job)
    regrid_weights(job)
    unround_sums(job)
    if replace_missing_ops(job) | regrid_activations(job):
        simplify_pairs(job)
        propagate(job)
        if derive_output_grids(job):
            simplify_pairs(job)
            propagate(job)
    reach_layer_inputs(job)


def conform(job: Job) -> None:
    """The rewrites for a target that may be lossy."""
    admit(job)
    stage, before = Stage(job, lossy=True), len(job.editor.report.rewrites)
    meet_kernel_grids(stage)
    if len(job.editor.report.rewrites) > before:
        propagate(job)
        meet_kernel_grids(stage)
    grid_operands(stage)
    grid_skips(stage)


def encode(job: Job) -> None:
    """The rewrites for a target that are exact or bounded. Biases come after these."""
    stage = Stage(job, lossy=False)
    grid_skips(stage)
    encode_activations(job)
    simplify_pairs(job)
    encode_operands(job)
    meet_kernel_grids(stage)
    grid_operands(stage)
    spell_out_clamps(job)
    keep_pairs_apart(job)
    encode_weights(job)
    round_ties_to_even(job)
    avoid_faulty_extrema(job)
    aim_biases(job)
    unshare_codes(job)
    tell_biases_apart(job)
    dequantize_biases(job)
    separate_products(job)
    protect_emulated_pairs(job)
    cast_boundaries(job)
    if job.target.kernels == "qdq":
        for finding in unmet_limits(job.model, job.target):
            job.editor.find(finding)
    if job.target.caveat:
        job.editor.find(Finding("not-run-on-target", "note", job.target.caveat))
