"""Cut an ONNX result at its tensors of codes, and compare each region with the reference in steps of its grid."""

import contextlib
import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from requant.errors import RunError
from requant.frontend.lift import RAW_OPS, read_grid
from requant.graph.constants import LAZY_FROM, array_of, read, tensor_of
from requant.graph.edit import Edit
from requant.graph.lower import Meaning
from requant.graph.names import values_by_name
from requant.graph.nodes import bodies, name_of, needs, op_of, optional_operand, produced_by
from requant.grid import Grid
from requant.ops.layers import LAYER_OPS
from requant.ops.qoperators import is_layer
from requant.record import RegionCheck
from requant.runtimes.metrics import differences
from requant.runtimes.segments import can_cross
from requant.runtimes.session import Feed
from requant.verification.replay import Anchor, Column, judge, replay_onnx
from requant.verification.runtime import Runtime, Tolerance

_RARE = 0.05


def anchors_of(result: ir.Model, reference: ir.Model) -> dict[ir.Value, Anchor]:
    """The tensors of codes, in a model that requant lowered, whose float meaning the reference still has."""
    values = [*reference.graph.inputs, *(value for node in reference.graph for value in node.outputs)]
    known = {name_of(value) for value in values if can_cross(value)}
    anchors = {}
    for node in result.graph:
        for value in node.outputs:
            meaning: Meaning | None = value.meta.get("meaning")
            name = None if meaning is None else next((name for name in meaning.names if name in known), None)
            if meaning is not None and name is not None and meaning.grid.stable and can_cut(value):
                anchors[value] = Anchor(name, meaning.grid, meaning.approximate)
            elif name_of(value) in known and (
                has_run_time_grid(value) or any(map(_rounds_at_run_time, value.consumers()))
            ):
                anchors[value] = Anchor(name_of(value))
    return anchors


def has_run_time_grid(codes: ir.Value) -> bool:
    """Such codes have no grid to be compared on, but the reference has the very same tensor."""
    node = codes.producer()
    if node is None or node.op_type != "QuantizeLinear" or codes.dtype not in (ir.DataType.INT8, ir.DataType.UINT8):
        return False
    return any(value is not None and array_of(value) is None for value in node.inputs[1:]) and can_cut(codes)


def _rounds_at_run_time(node: ir.Node) -> bool:
    """Flipped codes spread from these as from any pair, but there are no codes to cut at."""
    return node.op_type in ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "MatMulNBits")


def can_cut(codes: ir.Value) -> bool:
    """A cut between two pairs of one type in a row would hide a runtime's merging of them."""
    nodes = codes.consumers()
    after = (later for node in nodes if "Dequantize" in node.op_type for later in node.successors())
    requantized = any(node.op_type == "QuantizeLinear" and node.outputs[0].dtype == codes.dtype for node in after)
    return can_cross(codes) and not requantized and all(node.graph is codes.graph for node in nodes)


def _cut_between_pairs(
    result: ir.Model, anchors: Mapping[ir.Value, Anchor], runtime: Runtime
) -> tuple[ir.Model, dict[ir.Value, Anchor]]:
    """A copy in which each pair that must not be cut in half is doubled, and its cuts, which lie between the two.

    Fed bare codes, some runtimes would run the region in float and hide their faults.
    """
    result = result.clone()
    edit, values, moved = Edit(result), values_by_name(result), {}
    for codes, anchor in ((values[name_of(value)], anchor) for value, anchor in anchors.items()):
        quantize, after = codes.producer(), codes.consumers()
        whole = quantize is not None and quantize.op_type == "QuantizeLinear" and not codes.is_graph_output()
        whole = whole and bool(after) and all(node.op_type == "DequantizeLinear" for node in after)
        whole = whole and runtime.fuses_pair(codes)
        if not whole or quantize is None or anchor.grid is None or read_grid(quantize) != anchor.grid:
            moved[codes] = anchor
            continue
        grid, real_type = quantize.inputs[1:], anchor.grid.scale.dtype
        layout = {name: attr for name, attr in quantize.attributes.items() if name in ("axis", "block_size")}
        dtype = ir.DataType.from_numpy(real_type)
        real = edit.at()[f"{quantize.domain}.DequantizeLinear"](codes, *grid, like=codes, dtype=dtype, **layout)
        again = edit.at()[f"{quantize.domain}.QuantizeLinear"](real, *grid, like=codes, **quantize.attributes)
        edit.interpose(codes, again, real)
        real.meta["meaning"] = codes.meta.pop("meaning", None)
        moved[real] = replace(anchor, real=real_type)
    return result, moved


def check_regions(
    reference: ir.Model,
    result: ir.Model,
    anchors: Mapping[ir.Value, Anchor],
    feeds: Sequence[Feed],
    runtime: Runtime,
    *,
    whole_pairs: bool = False,
    only: Container[ir.Value] | None = None,
) -> list[RegionCheck]:
    """One check for each anchor and each output, or `only` for some, in running order."""
    if whole_pairs:
        # A runtime may not load a part that is a 16-bit pair and nothing else. Then the cuts stay at the codes.
        with contextlib.suppress(RunError):
            return check_regions(reference, *_cut_between_pairs(result, anchors, runtime), feeds, runtime)
    checked = dict(anchors)
    for ours, theirs in zip(result.graph.outputs, reference.graph.outputs, strict=True):
        if can_cross(ours):
            checked.setdefault(ours, Anchor(name_of(theirs)))
    checked = {value: anchor for value, anchor in checked.items() if only is None or value in only}
    rounded = _approximate_sources(result, anchors)
    return [
        _judge(value, checked[value], wants, gots, rounded[value], anchors, runtime.tolerance)
        for value, wants, gots, _ in replay_onnx(reference, feeds, result, runtime.load, anchors, checked)
    ]


def changed_regions(reference: ir.Model, result: ir.Model, cuts: Container[ir.Value]) -> set[ir.Value]:
    """The tensors of the result whose regions are not, node for node, those of the reference."""

    def spelling(node: ir.Node) -> object:
        tensors = [(value, tensor_of(value)) for value in node.inputs]
        inputs = [
            value and value.name
            if t is None
            else (t.dtype, t.shape, read(t).tobytes())
            if t.size < LAZY_FROM
            else id(t)
            for value, t in tensors
        ]
        return (
            op_of(node),
            inputs,
            list(map(name_of, node.outputs)),
            {name: attr.value for name, attr in node.attributes.items()},
        )

    twins, changed = values_by_name(reference), set[ir.Value]()
    for node in result.graph:
        twin = twins[name].producer() if node.outputs and (name := name_of(node.outputs[0])) in twins else None
        inherits = any(value in changed and value not in cuts for value in node.inputs)
        if twin is None or inherits or bodies(node) or spelling(node) != spelling(twin):
            changed.update(node.outputs)
    outputs = zip(result.graph.outputs, reference.graph.outputs, strict=True)
    return changed | {ours for ours, theirs in outputs if ours.name != theirs.name}


def _approximate_sources(result: ir.Model, anchors: Mapping[ir.Value, Anchor]) -> dict[ir.Value, frozenset[Grid]]:
    """For each tensor, the grids in its region that round differently from the reference."""
    sources: dict[ir.Value, frozenset[Grid]] = {}

    def passed_on(value: ir.Value) -> frozenset[Grid]:
        meaning: Meaning | None = value.meta.get("meaning")
        own = frozenset([meaning.grid] if meaning is not None and meaning.approximate else [])
        return own if value in anchors else own | sources.get(value, frozenset())

    for node in result.graph:
        inner = [value for body in bodies(node) for each in body.all_nodes() for value in each.outputs]
        found = frozenset[Grid]().union(*map(passed_on, [*needs(node), *inner]))
        sources.update(dict.fromkeys(node.outputs, found))
    return sources


def _judge(
    value: ir.Value,
    anchor: Anchor,
    wants: Column,
    gots: Column,
    rounded: frozenset[Grid],
    anchors: Mapping[ir.Value, Anchor],
    tolerance: Tolerance,
) -> RegionCheck:
    node, grid = _culprit(value, anchors), anchor.grid
    place, tolerance = (
        (anchor.reference, name_of(node), node.op_type),
        replace(tolerance, steps=tolerance.steps + len(rounded)),
    )
    if grid is None or any(want.shape != got.shape for want, got in zip(wants, gots, strict=True)):
        return judge(
            place, wants, gots, replace(tolerance, slack=_float_slack(value, rounded, anchors)), in_steps=False
        )
    wants = [grid.centered(anchor.expected(want)) for want in wants]
    gots = [grid.centered(got if anchor.real is None else grid.quantize(got)) for got in gots]
    check = judge(place, wants, gots, tolerance, in_steps=True)
    if check.passed or check.limit is None or (coarser := _step_before(value, anchors)) <= grid.step:
        return check
    # One flipped code of the uncut pair is many steps of this grid. Pairs that were merged move most values.
    moved = np.mean([np.mean(differences(want, got) > check.limit) for want, got in zip(wants, gots, strict=True)])
    wider = replace(tolerance, steps=float(np.ceil(check.limit * coarser / grid.step)) + 1)
    return judge(place, wants, gots, wider, in_steps=True) if rounded or moved < _RARE else check


def _step_before(value: ir.Value, anchors: Mapping[ir.Value, Anchor]) -> float:
    """The coarsest step among the pairs inside a tensor's region that no layer separates from it."""
    steps = [0.0]
    for node in region_of(value, anchors):
        if is_layer(node.op_type):
            break
        if node.op_type == "QuantizeLinear" and not isinstance(grid := read_grid(node), str):
            steps.append(grid.step)
    return max(steps)


def _float_slack(value: ir.Value, rounded: frozenset[Grid], anchors: Mapping[ir.Value, Anchor]) -> float:
    """What bounded rewrites may move a float output by: a step of each new grid, or of a rounded bias."""
    steps = [float(grid.scale.max()) for grid in rounded]
    return sum(steps) + max(map(_bias_unit, region_of(value, anchors)), default=0.0)


def _bias_unit(node: ir.Node) -> float:
    """One count of a layer's accumulator, if it has a bias that may be rounded to those."""
    biased = optional_operand(node, 2) is not None or any(op_of(after) == "Add" for after in node.successors())
    makers = [produced_by(value, *RAW_OPS) for value in node.inputs[:2]] if op_of(node) in LAYER_OPS and biased else []
    grids = [grid for maker in makers if maker is not None and not isinstance(grid := read_grid(maker), str)]
    return math.prod(float(np.abs(grid.scale).max()) for grid in grids) if len(grids) == 2 else 0.0


def region_of(value: ir.Value, anchors: Mapping[ir.Value, Anchor], limit: int = 64) -> list[ir.Node]:
    """The nodes that lead to a value from the cuts before it, nearest first."""
    nodes = [node] if (node := value.producer()) is not None else []
    for node in nodes:
        before = (source.producer() for source in needs(node) if source not in anchors)
        nodes += [other for other in dict.fromkeys(before) if other is not None and other not in nodes]
        if len(nodes) > limit:
            break
    return nodes


def _culprit(value: ir.Value, anchors: Mapping[ir.Value, Anchor]) -> ir.Node:
    """The node to name for a region: its nearest layer, else its nearest op that computes."""
    nodes = region_of(value, anchors)
    computing = [node for node in nodes if "uantizeLinear" not in node.op_type and op_of(node) != "Clip"]
    return next((n for n in computing if is_layer(n.op_type)), (computing or nodes)[0])
