"""Which layers and tensors of a result answer to which of the original: by name, or else by structure."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from requant.frontend.codes import DQ, Q, kernel_weight, read_grid_at, written_grid
from requant.frontend.lift import RAW_OPS
from requant.graph.constants import values_of
from requant.graph.nodes import dims, is_float, name_of, needs, operand, produced_by, sole_reader
from requant.grid import Array, Grid
from requant.ops import before_moves
from requant.ops.scaling import SCALE_OPS
from requant.verification.comparison.version import Version, dequantized
from requant.verification.regions import is_decided_on

_SUFFIX = re.compile(r"(_quantized|_codes|_kernel|_QuantizeLinear_Output)+$")
_READ_FLOATS = ("DynamicQuantize", "MatMulNBits", "FusedConv", "FusedGemm", "FusedMatMul")
_FOLDABLE = (*SCALE_OPS, "Relu", "Clip", "Identity")
"""With constants for their other inputs, a quantizer may take these into the layer before them."""


@dataclass(frozen=True)
class Clue:
    """Says that a tensor of the result stands for the original's tensor `name`, rounded to `grid` if it has one."""

    name: str
    grid: Grid | None = None
    after_rounding: bool = True
    """Whether the name is that of the rounded tensor, and not of what is rounded."""


@dataclass(frozen=True)
class Matching:
    clues: dict[ir.Value, list[Clue]]
    layers: dict[str, str]
    """From the result's names to the original's."""
    by_name: bool


def match(original: Version, result: Version) -> Matching:
    """Names are trusted only if most of them agree, since exporters reuse numbers as names."""
    heavy = [*result.layers, *(node for node in result.model.graph if node.op_type.startswith(_READ_FLOATS))]
    # A cut after a DQ would part a layer from what a runtime fuses it with.
    floats = [v for v in map(operand, heavy) if is_float(v) and not produced_by(before_moves(v, depth=-1), *RAW_OPS)]
    floats += [value for value in result.activations.values() if is_decided_on(value)]
    clues = {value: _named(value, grids) for value, grids in result.codes.items()}
    clues |= {value: [Clue(name_of(value))] for value in floats}
    clues = {value: found for value, found in clues.items() if value.producer() is not None}
    known = {base_name(name): value for name, value in original.activations.items()} | original.activations
    named = {
        value: kept
        for value, found in clues.items()
        if (kept := [clue for clue in found if clue.name in known and _same_shape(value, known[clue.name])])
    }
    theirs = {name_of(node).removesuffix("_quant"): name_of(node) for node in original.layers}
    ours = {name_of(node): name_of(node).removesuffix("_quant") for node in result.layers}
    layers = {name: theirs[base] for name, base in ours.items() if base in theirs}
    # Rewrites add reshuffles and tiles, whose names say nothing either way.
    telling = [value for value in clues if value in named or not produced_by(value, "Reshape", "Transpose", "Split")]
    if (
        not clues
        or 2 * len(named) > min(len(telling), len(original.codes) or math.inf)
        or (layers and len(layers) == len(ours) and 4 * len(named) > len(clues))
    ):
        return Matching(named, layers or _names(_pair_layers(original, result)), by_name=True)
    pairs = _pair_layers(original, result)
    return Matching(_placed(pairs, original, result, set(floats)), _names(pairs), by_name=False)


def base_name(name: str) -> str:
    """The float tensor's name, from one that a quantizer gave its codes."""
    return _SUFFIX.sub("", name)


def _names(pairs: dict[ir.Node, ir.Node]) -> dict[str, str]:
    return {name_of(ours): name_of(theirs) for ours, theirs in pairs.items()}


def _named(codes: ir.Value, grids: list[Grid]) -> list[Clue]:
    written, clues = written_grid(codes), []
    for real in dequantized(codes):
        reader = real.producer()
        if reader is not None and (grid := read_grid_at(reader, 0)) is not None and grid.stable:
            clues.append(Clue(name_of(real), written if written is not None and written.full == grid else grid))
    clues += [Clue(name_of(codes), grid) for grid in grids]
    node = codes.producer()
    while node is not None and node.op_type == "Clip":
        node = operand(node).producer()
    if node is not None and node.op_type == Q and written is not None and written.stable:
        clues.append(Clue(name_of(operand(node)), written, after_rounding=False))
    return clues + [Clue(base_name(name_of(codes)), grid) for grid in grids if _SUFFIX.search(name_of(codes))]


def _same_shape(first: ir.Value, second: ir.Value) -> bool:
    ours, theirs = dims(first), dims(second)
    if ours is None or theirs is None:
        return True
    return len(ours) == len(theirs) and all(None in (a, b) or a == b for a, b in zip(ours, theirs, strict=True))


def _pair_layers(original: Version, result: Version) -> dict[ir.Node, ir.Node]:
    """Layers pair up if as many layers lie before each and their weights are as many. Among several, the signs
    of the weights decide."""
    theirs, pairs = _by_place(original), {}
    for place, ours in _by_place(result).items():
        left = list(theirs.get(place, ()))
        signs = {node: _signs(original, node) for node in left} if len(left) > 1 else {}
        for node in ours[: len(left)]:
            mine = _signs(result, node) if signs else None
            pairs[node] = left[int(np.argmax([_likeness(mine, signs.get(other)) for other in left]))]
            left.remove(pairs[node])
    return pairs


def _by_place(version: Version) -> dict[tuple[int, int], list[ir.Node]]:
    layers, places = set(version.layers), defaultdict(list)
    depths: dict[ir.Value, int] = {}
    for node in version.model.graph:
        depth = max((depths.get(value, 0) for value in needs(node)), default=0)
        depths.update(dict.fromkeys(node.outputs, 0 if node.op_type == "Shape" else depth + (node in layers)))
        if node in layers:
            weight = node.inputs[3 if node.op_type.startswith("Q") else 1]
            constant = weight is not None and weight.name not in version.activations
            places[depth, math.prod(size or 0 for size in dims(weight) or [0]) if weight and constant else 0].append(
                node
            )
    return places


def _signs(version: Version, node: ir.Node) -> Array | None:
    """One row for each of the first output channels."""
    view, found = version.views.get(name_of(node)), kernel_weight(node)
    weights, axis = (values_of(view.weight), view.weight_axis) if view else (None, None)
    weights, axis = (found[0].centered(), found[1]) if found else (weights, axis)
    if weights is None or axis is None:
        return None
    rows = np.moveaxis(weights, axis, 0)[:16]
    return np.asarray(np.sign(rows.reshape(len(rows), -1).astype(np.float32)))


def _likeness(first: Array | None, second: Array | None) -> float:
    """A folded BatchNorm may flip whole rows."""
    if first is None or second is None or first.shape != second.shape:
        return 0.0
    return float(np.abs((first * second).sum(1)).sum())


def _placed(
    pairs: dict[ir.Node, ir.Node], original: Version, result: Version, floats: set[ir.Value]
) -> dict[ir.Value, list[Clue]]:
    """Paired layers read the same tensor, and write the same one once all that folds into them is done."""
    clues: dict[ir.Value, list[Clue]] = defaultdict(list)
    ends = [(_input(ours), _input(theirs)) for ours, theirs in pairs.items()]
    ends += [(_output(ours, result), _output(theirs, original)) for ours, theirs in pairs.items()]
    for ours, theirs in ends:
        if ours.producer() is not None and _same_shape(ours, theirs):
            if ours in result.codes:
                clues[ours] += [Clue(name_of(theirs), grid) for grid in result.codes[ours]]
            elif ours in floats and ours.dtype != ir.DataType.FLOAT16:  # float16 tensors may have been rescaled
                clues[ours].append(Clue(name_of(theirs)))
    return dict(clues)


def _input(layer: ir.Node) -> ir.Value:
    node = operand(layer).producer()
    return operand(node if node is not None and node.op_type == DQ else layer)


def _output(layer: ir.Node, version: Version) -> ir.Value:
    """The last tensor, of codes if there is one, before the next op that does not fold."""
    value = last = layer.outputs[0]
    while (node := sole_reader(value)) is not None:
        varying = [source for source in node.inputs if source is not None and source.name in version.activations]
        if node.op_type not in (Q, DQ, *_FOLDABLE, "QLinearAdd", "QLinearMul") or len(varying) > 1:
            break
        value = node.outputs[0]
        last = last if node.op_type in (DQ, "Identity") else value
    return last
