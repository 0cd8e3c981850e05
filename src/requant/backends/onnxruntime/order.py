"""The passes that shape a fitted graph for ONNX Runtime's kernels, so that its optimizer finds nothing to spoil."""

from requant.backends.onnxruntime.activations import fuse_activations
from requant.backends.onnxruntime.attention import speed_up_attention
from requant.backends.onnxruntime.attention_tiles import tile_attention
from requant.backends.onnxruntime.broadcasts import lengthen_broadcasts
from requant.backends.onnxruntime.channel_factors import fold_channel_factors
from requant.backends.onnxruntime.dynamic_weights import sign_dynamic_weights
from requant.backends.onnxruntime.float_ops import add_masks_as_biases, shape_float_ops
from requant.backends.onnxruntime.floats import prepare_float_ops
from requant.backends.onnxruntime.integer.embeddings import gather_before_dequantizing
from requant.backends.onnxruntime.integer.movement import move_codes
from requant.backends.onnxruntime.integer.pointwise import (
    collapse_scale_ops,
    drop_idle_ops,
    match_constant_types,
    requantize_by_table,
)
from requant.backends.onnxruntime.layout import sink_clips
from requant.backends.onnxruntime.linear_maps import gate_on_integers, map_codes_linearly
from requant.backends.onnxruntime.matmul_nbits import pack_small_tables, pack_small_weights
from requant.backends.onnxruntime.matrix import write_matrix_kernels
from requant.backends.onnxruntime.overflow import guard_weights
from requant.backends.onnxruntime.pooling import (
    drop_idle_pool_attributes,
    slow_max_pools,
    use_depthwise_kernels,
)
from requant.backends.onnxruntime.resize import upsample_by_copying
from requant.backends.onnxruntime.versions import serve_oldest
from requant.backends.tied_weights import store_equal_weights_once, store_tied_weights_once
from requant.graph.lower import lower, split_pairs
from requant.passes.job import Job
from requant.passes.manager import Pass, Step, editing, respelling
from requant.passes.stages import Stage

_SPLIT, _MOVED, _WRITTEN, _LOWERED = Stage.PAIRS_SPLIT, Stage.CODES_MOVED, Stage.MATRICES_WRITTEN, Stage.LOWERED


def _move_codes(job: Job) -> None:
    move_codes(job.editor, leaving=slow_max_pools(job))


def _lower(job: Job) -> None:
    lower(job.editor.respell(), contrib=True)


def _serve_oldest(job: Job) -> None:
    serve_oldest(job.editor.respell(), job)


def _guard_weights(job: Job) -> None:
    guard_weights(job.editor.respell(), job)


EMIT: Step = (
    Pass((editing(drop_idle_ops), fuse_activations), needs=Stage.LAYERS_DECIDED, precedes=_SPLIT),
    Pass(respelling(split_pairs), gives=_SPLIT),
    editing(drop_idle_pool_attributes),
    # Packed weights are shared by the tables and the merged products that later passes write.
    Pass((pack_small_weights, pack_small_tables), needs=_SPLIT, precedes=_MOVED),
    Pass((editing(gather_before_dequantizing), editing(collapse_scale_ops)), needs=_SPLIT, precedes=_MOVED),
    Pass(_move_codes, needs=_SPLIT, gives=_MOVED),
    Pass(write_matrix_kernels, needs=_MOVED | Stage.LAYERS_DECIDED, gives=_WRITTEN),
    Pass(
        (
            editing(match_constant_types),
            use_depthwise_kernels,
            map_codes_linearly,
            gate_on_integers,
            upsample_by_copying,
            editing(requantize_by_table),
            lengthen_broadcasts,
        ),
        needs=_MOVED,
        precedes=_LOWERED,
    ),
    Pass(
        (shape_float_ops, fold_channel_factors, speed_up_attention, add_masks_as_biases, tile_attention),
        needs=_WRITTEN,
        precedes=_LOWERED,
    ),
    Pass(sign_dynamic_weights, precedes=_LOWERED),
    Pass(prepare_float_ops, needs=_WRITTEN, precedes=_LOWERED),
    Pass(_lower, gives=_LOWERED),
    Pass((respelling(sink_clips), _serve_oldest), needs=_LOWERED),
    Pass((respelling(store_equal_weights_once), editing(store_tied_weights_once), _guard_weights), needs=_LOWERED),
)
