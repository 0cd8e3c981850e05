"""Qualcomm's Hexagon NPUs: their rounding, and the faults of their compiler."""

from collections.abc import Mapping
from typing import ClassVar

from requant.backends.backend import Backend
from requant.backends.qnn.faults import (
    avoid_faulty_extrema,
    respell_float_ops,
    tell_biases_apart,
    widen_vanishing_scales,
)
from requant.backends.qnn.forms import (
    report_refused_ops,
    rewrite_refused_ops,
    rewrite_transposed_convs,
    unroll_recurrent_layers,
)
from requant.backends.qnn.norms import fuse_norms, unround_statistics
from requant.backends.qnn.rescaling import aim_biases, fit_multipliers, settle_weights
from requant.backends.qnn.ties import round_ties_to_even
from requant.backends.qnn.weights import widen_narrow_weights
from requant.passes.legalize.operands import grid_operands
from requant.passes.legalize.padding import state_transposed_padding
from requant.passes.manager import Hook, Pass, Step
from requant.passes.simplify.constants import fold_constants
from requant.passes.simplify.propagate import propagate

KEYED: Step = (round_ties_to_even, aim_biases)


class Qnn(Backend):
    hooks: ClassVar[Mapping[Hook, Step]] = {
        Hook.START: (state_transposed_padding, unroll_recurrent_layers),
        Hook.FOLDED: (fuse_norms, Pass(rewrite_refused_ops, then=fold_constants), widen_narrow_weights),
        Hook.COMPLETED: (
            Pass(unround_statistics, lossy=True, then=(fuse_norms, Pass(grid_operands, lossy=True))),
            widen_narrow_weights,
            Pass(rewrite_transposed_convs, then=propagate),
            Pass(widen_vanishing_scales, lossy=True),
            widen_vanishing_scales,
            settle_weights,
            Pass(fit_multipliers, lossy=True),
        ),
        Hook.ENCODED: (avoid_faulty_extrema, respell_float_ops, tell_biases_apart, report_refused_ops),
    }
