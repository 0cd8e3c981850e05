"""The order of the passes, for every target. A pass does nothing where the target sets no limit for it to meet."""

from requant.analysis.unquantized import describe_unquantized, unquantized_tensors
from requant.frontend.dialects import READERS
from requant.graph.nodes import name_of, nodes_of
from requant.kernels.layer import layers_of
from requant.ops import Trait, ops_with
from requant.ops.qoperators import is_counted
from requant.passes.dialects import drop_dynamic_rounding, fit_leftovers, report_leftovers
from requant.passes.job import Job
from requant.passes.legalize.activations import encode_activations
from requant.passes.legalize.bias import quantize_biases
from requant.passes.legalize.clamps import spell_out_clamps
from requant.passes.legalize.float_pairs import spell_out_unfitted_pairs
from requant.passes.legalize.kernel_grids import meet_kernel_grids
from requant.passes.legalize.missing_ops import replace_missing_ops
from requant.passes.legalize.operands import encode_operands, grid_operands
from requant.passes.legalize.opset import spell_out_new_ops
from requant.passes.legalize.placement import grid_skips, reach_layer_inputs, unround_sums
from requant.passes.legalize.regrid import recenter_activations, regrid_activations
from requant.passes.legalize.saturation import prevent_saturation
from requant.passes.legalize.twins import keep_pairs_apart, unshare_codes
from requant.passes.legalize.unmet import report_unmet_limits, require_static_shapes
from requant.passes.legalize.weight_codes import encode_weights
from requant.passes.legalize.weights import dequantize_biases, regrid_weights
from requant.passes.legalize.zero_points import offset_activations, offset_constants
from requant.passes.manager import Hook, Pass, Run, Step
from requant.passes.quantize.borrowed import borrow_grids
from requant.passes.quantize.caches import share_cache_grids
from requant.passes.quantize.calibrate import propose_measured_grids
from requant.passes.quantize.fill import place_leading_grids, place_other_grids
from requant.passes.quantize.masks import grid_masks, shorten_fills
from requant.passes.quantize.planned import narrow_activations, place_planned_grids, scale_planned_rows
from requant.passes.quantize.proved import grid_positional_values
from requant.passes.quantize.scale_table import apply_encodings, propose_table_ranges, read_scale_table
from requant.passes.quantize.states import share_state_grids
from requant.passes.quantize.weights import recover_weight_grids, round_weights
from requant.passes.simplify.boundaries import pair_boundaries
from requant.passes.simplify.constants import fold_constants
from requant.passes.simplify.derive import derive_output_grids, derive_what_was_not_measured
from requant.passes.simplify.fold import fold_into_float_layers, fold_into_layers, matmuls_to_gemms
from requant.passes.simplify.idle import drop_empty_operands, drop_nan_guards, reshape_idle_gathers
from requant.passes.simplify.leaky import hoist_leaky_relus, split_leaky_relus
from requant.passes.simplify.narrow_floats import read_narrow_floats
from requant.passes.simplify.pairs import simplify_pairs
from requant.passes.simplify.propagate import propagate
from requant.passes.simplify.rotary import tabulate_rotations, wants_tables
from requant.passes.simplify.scales import repair_scales
from requant.passes.stages import Stage


def _lossy(run: Run, then: Step = ()) -> Pass:
    return Pass(run, lossy=True, then=then)


def _unmeasured(run: Run, then: Step = ()) -> Pass:
    """Derives scales that samples cannot measure. Needs `--allow calibrate`."""
    return Pass(run, lossy=True, when=lambda job: "calibrate" in job.editor.options.allow, then=then)


def _decide_layers(job: Job) -> None:
    for layer in layers_of(job.model):
        job.layers.decide(layer, job.why_float(layer))
    for node in nodes_of(job.model, *READERS, *ops_with(Trait.RECURRENT)):
        if is_counted(node.op_type):
            job.layers.decided.setdefault(name_of(node), (node.op_type, job.support.operator_cause(node)))
    job.editor.report.holes = [describe_unquantized(value) for value in unquantized_tensors(job.model)]


_SPREAD: Step = (simplify_pairs, propagate)
_DERIVE = Pass(derive_output_grids, then=_SPREAD)
_FOLD: Step = (fold_into_layers, matmuls_to_gemms, Hook.FOLDED)
_PLACE_PROPOSED: Step = (_lossy(place_leading_grids, then=_SPREAD), _lossy(place_other_grids, then=_SPREAD))
_SPLIT_LEAKY_RELUS = Pass(split_leaky_relus, then=propagate)
_ADMIT: Step = (
    require_static_shapes,
    _lossy(regrid_weights),
    _lossy(unround_sums),
    Pass((replace_missing_ops, recenter_activations, _lossy(regrid_activations)), then=(_SPREAD, _DERIVE)),
    reach_layer_inputs,
)

_SIMPLIFY: Step = (
    read_narrow_floats,
    Hook.START,
    spell_out_new_ops,
    repair_scales,
    pair_boundaries,
    fold_constants,
    recover_weight_grids,
    simplify_pairs,
    _FOLD,
    hoist_leaky_relus,
    propagate,
    Pass(Hook.PROPAGATED, then=propagate),
    _DERIVE,
)
SIMPLIFY = Pass(_SIMPLIFY, gives=Stage.SIMPLIFIED)
"""Everything that follows from the model itself."""

_COMPLETE: Step = (
    _lossy(drop_dynamic_rounding, then=_SPREAD),
    _lossy(narrow_activations, then=(_SPREAD, _DERIVE)),
    _ADMIT,  # early, so that calibration measures with the grids that the target will have
    Pass(
        (read_scale_table, _lossy(apply_encodings, then=(simplify_pairs, _FOLD, propagate))),
        when=lambda job: job.editor.options.scales,
    ),
    fold_into_float_layers,
    _lossy(round_weights, then=(_FOLD, propagate)),
    scale_planned_rows,
    _lossy(place_planned_grids, then=_SPREAD),
    Pass((propose_table_ranges, _PLACE_PROPOSED), when=lambda job: job.editor.options.scales),
    Pass((_unmeasured(grid_positional_values), Pass(tabulate_rotations, when=wants_tables)), then=_SPREAD),
    _unmeasured(share_cache_grids, then=_SPREAD),
    Hook.UNMEASURED,
    _unmeasured(share_state_grids, then=_SPREAD),
    propose_measured_grids,
    _PLACE_PROPOSED,
    _lossy(borrow_grids, then=_SPREAD),
    Pass(derive_what_was_not_measured, then=_SPREAD),
    _unmeasured(share_cache_grids, then=_SPREAD),
    _unmeasured(grid_masks, then=(shorten_fills, _SPREAD)),
    Pass(_SPLIT_LEAKY_RELUS, when=lambda job: job.target.integer_only),  # or it would ask for a grid in between
    _ADMIT,
    _lossy(meet_kernel_grids, then=(propagate, _lossy(meet_kernel_grids))),
    _lossy(grid_operands),
    _lossy(grid_skips),
    _lossy(offset_activations),
    Hook.COMPLETED,
    _lossy(share_state_grids, then=(_SPREAD, _lossy(meet_kernel_grids))),
)
COMPLETE = Pass(_COMPLETE, needs=Stage.SIMPLIFIED, gives=Stage.COMPLETED)
"""Every lossy pass. It settles the function that the result computes."""

_FIT: Step = (
    spell_out_unfitted_pairs,
    Pass(drop_empty_operands, then=simplify_pairs),
    Pass((drop_nan_guards, reshape_idle_gathers), when=lambda job: job.target.integer_only, then=simplify_pairs),
    _SPLIT_LEAKY_RELUS,
    grid_skips,
    encode_activations,
    simplify_pairs,
    encode_operands,
    meet_kernel_grids,
    grid_operands,
    spell_out_clamps,
    keep_pairs_apart,
    encode_weights,
    dequantize_biases,
    Hook.ENCODED,
    unshare_codes,
    fit_leftovers,
    report_leftovers,
    report_unmet_limits,
    quantize_biases,
    Hook.BIASED,
    prevent_saturation,
    Pass(_decide_layers, gives=Stage.LAYERS_DECIDED),
    offset_constants,
    Pass(Hook.DECIDED, needs=Stage.LAYERS_DECIDED),
)
FIT = Pass(_FIT, needs=Stage.COMPLETED)
"""Encode that function for the target. `--tune` runs this again for each choice."""
