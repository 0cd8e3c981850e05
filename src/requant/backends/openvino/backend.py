"""OpenVINO: remedies for what it computes wrongly without a word."""

from collections.abc import Mapping
from typing import ClassVar

from requant.backends.backend import Backend
from requant.backends.openvino.columns import widen_single_columns
from requant.backends.openvino.emulation import protect_emulated_pairs
from requant.backends.openvino.faults import (
    keep_dequantization_in_place,
    keep_extremes_unfused,
    keep_factors_unfused,
    keep_products_apart,
    keep_rounding_before_sums,
    keep_unproved_products_in_float,
    keep_weights_right,
)
from requant.backends.openvino.pair_sums import separate_products
from requant.backends.openvino.products import products_to_convs, round_scaled_rows
from requant.backends.openvino.resize import gather_nearest_samples
from requant.graph.nodes import nodes_of
from requant.ops.geometry import Window
from requant.passes.job import Job
from requant.passes.legalize.padding import (
    counts_padding,
    drop_ceil_mode,
    state_transposed_padding,
    trim_overhanging_windows,
)
from requant.passes.manager import Hook, Pass, Step

KEYED: Step = (separate_products, protect_emulated_pairs)


def _avoid_ceil_mode(job: Job) -> None:
    """With `ceil_mode` it keeps a last window that begins in the padding, and counts what lies beyond the padding."""
    for node in nodes_of(job.model, "AveragePool", "MaxPool"):
        window = Window.of(node)
        backs = zip(window.pads[len(window.kernel) :], window.strides, window.reaches, strict=True)
        if counts_padding(node) or any(back + stride > reach for back, stride, reach in backs):
            drop_ceil_mode(job, node)


class OpenVino(Backend):
    folds_constants = runs_what_it_loads = True
    hooks: ClassVar[Mapping[Hook, Step]] = {
        Hook.START: (
            state_transposed_padding,
            trim_overhanging_windows,
            _avoid_ceil_mode,
            gather_nearest_samples,
            widen_single_columns,
        ),
        Hook.COMPLETED: (products_to_convs, Pass(round_scaled_rows, lossy=True)),
        Hook.ENCODED: (
            keep_weights_right,
            keep_dequantization_in_place,
            keep_extremes_unfused,
            keep_factors_unfused,
            keep_products_apart,
            keep_unproved_products_in_float,
        ),
        Hook.DECIDED: keep_rounding_before_sums,
    }
