"""Write the integer matrix products of a sequence as 1x1 Convs.

Without VNNI, OpenVINO's integer MatMul is slower than its float one, and its integer Conv takes half the time. The
Conv wants its channels first, so a Transpose goes on each side, and those between two Convs cancel.
"""

import functools

import numpy as np
import onnx_ir as ir

from requant.analysis.saturation import PairSums
from requant.graph.constants import Stored, computed, scalar_of
from requant.graph.edit import Edit
from requant.graph.lifted import PAIR, Origin, node_grid, origin_of
from requant.graph.nodes import dims, name_of, op_of, operand, produced_by, producer_of, rank, sole_reader
from requant.grid import INT8, UINT8, Grid
from requant.kernels.layer import Layer, layers_of
from requant.ops import Trait, has_trait
from requant.passes.job import Job
from requant.passes.row_scales import scaled_rows

_SWAP = [0, 2, 1]
_FEWEST_ROWS = 16
_FEWEST_CHANNELS = 128
"""With fewer, the Transposes cost what the Conv saves."""
_WIDE = 512
"""A narrower product that is on integers already loses more with VNNI than it gains without."""
_DEPTH = 12
_UNIT = Grid.of(UINT8, 1 / 127, 128)
"""For a row over its peak."""

Transposed = dict[ir.Value, ir.Value]
"""For a value with its channels last, the same with its channels first."""


def products_to_convs(job: Job) -> None:
    if not job.target.saturating_pairs or job.cache_ports:  # a decoder's step has one row
        return
    known: Transposed = {}
    scaled_rows_of = functools.cache(functools.partial(scaled_rows, axis=1))  # layers that share an input share these
    for layer in layers_of(job.model, "MatMul"):
        if not _suits_conv(layer) or not ((dynamic := _stays_dynamic(job, layer)) or _is_wide_integer(layer)):
            continue
        if (edit := job.editor.bounded("product-to-conv", layer.node)) is None:
            continue
        source, peaks = _channels_first(edit, layer.input, known), None
        if dynamic:
            source, peaks = scaled_rows_of(edit, source)
            job.scaled[name_of(source)] = source
        _convert(edit, layer, source, peaks, known)


def round_scaled_rows(job: Job) -> None:
    """This takes the place of the model's own run-time rounding, which has one scale for all rows."""
    for value in job.scaled.values() if job.plan is None else ():
        if edit := job.editor.lossy("round-rows", value, _UNIT, allow=""):
            edit.pair_for_all(value, _UNIT, Origin("target"))


def _suits_conv(layer: Layer) -> bool:
    """A layer that needs a guard against saturation is slower than float in either form."""
    stored, shape = layer.stored, dims(layer.input) or []
    if stored is None or len(shape) != 3 or rank(layer.output) != 3 or layer.weight_scales is None:
        return False
    large = min(stored.shape) >= _FEWEST_CHANNELS and (shape[1] is None or shape[1] >= _FEWEST_ROWS)
    plain = stored.grid.storage == INT8 and not stored.grid.zero_point.any() and layer.input.dtype == ir.DataType.FLOAT
    if not large or not plain or (layer.bias_value is not None and layer.bias() is None):
        return False
    return not PairSums(layer, UINT8.highest).at_risk


def _is_wide_integer(layer: Layer) -> bool:
    grid = layer.input_grid
    wide = max(size or 0 for size in dims(layer.weight) or [0]) >= _WIDE
    return wide and grid is not None and grid.storage.bits == 8 and produced_by(layer.input, PAIR) is not None


def _stays_dynamic(job: Job, layer: Layer) -> bool:
    """Whether to round its input at run time, as the model did."""
    return layer.name in job.once_dynamic and not job.calibrates and job.plan is None and layer.input_grid is None


def _convert(edit: Edit, layer: Layer, source: ir.Value, peaks: ir.Value | None, known: Transposed) -> None:
    stored, result, name = layer.stored, layer.output, layer.name
    assert stored is not None
    at, shape = edit.at(layer.node), (*stored.shape[::-1], 1)
    codes = computed(lambda: stored.codes().T.reshape(shape), stored.grid.storage.dtype, shape)
    weight = edit.stored(Stored(codes, stored.grid.but(axis=0)), layer.node, name_of(layer.weight))
    bias = None if layer.bias_value is None else np.asarray(layer.bias(), stored.grid.scale.dtype)
    sums = _shaped(at.Conv(source, weight, bias if peaks is None else None), result)
    conv = producer_of(sums)
    if peaks is not None:
        sums = at.Mul(sums, peaks, like=sums)
        sums = sums if bias is None else at.Add(sums, bias[:, None], like=sums)
    back = at.Transpose(sums, perm=_SWAP, like=result)
    edit.supersede(result, back)
    conv.name, known[back] = name, sums


def _channels_first(edit: Edit, value: ir.Value, known: Transposed) -> ir.Value:
    """Elementwise ops since the last Conv are done again in its layout, and their old nodes are left unread."""
    if value in known:
        return known[value]
    node = value.producer()
    if node is not None and op_of(node) == PAIR and (grid := node_grid(node)).per_tensor:
        if sole_reader(value) and _follows_conv(operand(node), known):
            # Verification needs the rounded tensor as it was. OpenVINO cancels the two Transposes around it.
            rounded = edit.pair(_channels_first(edit, operand(node), known), grid, origin_of(node))
            old, value = value, edit.at(node).Transpose(rounded, perm=_SWAP, like=value)
            edit.supersede(old, value)
        known[value] = edit.pair(_shaped(edit.at().Transpose(value, perm=_SWAP), value), grid.full, Origin("target"))
    elif node is not None and _follows_conv(value, known):
        inputs = [_channels_first(edit, x, known) if x and scalar_of(x) is None else x for x in node.inputs]
        known[value] = _shaped(edit.at(node)[node.op_type](*inputs, dtype=value.dtype, **node.attributes), value)
    else:
        known[value] = _shaped(edit.at().Transpose(value, perm=_SWAP), value)
    return known[value]


def _follows_conv(value: ir.Value, known: Transposed, depth: int = _DEPTH) -> bool:
    node = value.producer()
    if node is None or not depth or rank(value) != 3:
        return False
    if op_of(node) == "Transpose":
        return value in known
    if node.domain or not has_trait(node, Trait.ELEMENTWISE):
        return False
    return all(_follows_conv(x, known, depth - 1) for x in node.inputs if x and scalar_of(x) is None)


def _shaped(new: ir.Value, like: ir.Value) -> ir.Value:
    new.shape = None if like.shape is None else ir.Shape([like.shape[axis] for axis in _SWAP])
    return new
