"""Compare two models region by region.

One flipped code spreads through a deep network, so an end-to-end tolerance cannot tell a fault from rounding.
Here the result is cut at its tensors of codes. Each region gets the reference's own inputs, and its output is
compared with the reference's in steps of the grid.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from requant import progress
from requant.errors import RunError
from requant.frontend.lift import read_grid
from requant.graph.constants import array_of
from requant.graph.editor import Edit
from requant.graph.lower import Meaning
from requant.graph.names import values_by_name
from requant.graph.nodes import bodies, name_of, op_of, readers
from requant.grid import Array, Grid
from requant.record import RegionCheck
from requant.runtimes.metrics import differences, sqnr_db
from requant.runtimes.segments import can_cross, needs, plan
from requant.runtimes.session import REFERENCE, Feed, Loader, Noise, loader_for, noise_of
from requant.runtimes.stepper import Stepper

FLOAT_FLOOR_DB = 50.0
"""A region that ends in floats may differ by reordered sums and a rounded bias, and by nothing else."""
_HALF_FLOOR_DB = 40.0
_FLOAT_NOISE = 1e-4
"""Of a tensor's largest value. It matters only on 16-bit grids, whose steps are near float32's own error."""
_RARE = 0.05
_NO_NOISE = Noise()
_HEAVY = ("Conv", "Gemm", "MatMul")


@dataclass(frozen=True)
class Anchor:
    """Ties a tensor of the result to one of the reference. With a grid, it holds that tensor's codes."""

    reference: str
    grid: Grid | None = None
    approximate: bool = False
    real: np.dtype[Any] | None = None
    """The tensor's type, if it holds real values: they are then compared on the grid, and not as its codes."""

    def expected(self, array: Array) -> Array:
        return array if self.grid is None else self.grid.quantize(array)

    def fed(self, array: Array) -> Array:
        """What the tensor's readers get, where the reference has `array`."""
        if self.real is None:
            return self.expected(array)
        with np.errstate(over="ignore"):
            return (array if self.grid is None else self.grid.round(array)).astype(self.real, copy=False)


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
    result: ir.Model, anchors: Mapping[ir.Value, Anchor], runtime: str
) -> tuple[ir.Model, dict[ir.Value, Anchor]]:
    """A copy in which each pair that must not be cut in half is doubled, and its cuts, which lie between the two.

    ONNX Runtime fuses int8 only after turning a Q and its one DQ into uint8, and OpenVINO takes a Q and a DQ for
    one op. Fed bare codes, they would run the region in float and hide their faults.
    """
    result = result.clone()
    edit, values, moved = Edit(result), values_by_name(result), {}
    for codes, anchor in ((values[name_of(value)], anchor) for value, anchor in anchors.items()):
        quantize, after = codes.producer(), codes.consumers()
        whole = quantize is not None and quantize.op_type == "QuantizeLinear" and not codes.is_graph_output()
        whole = whole and bool(after) and all(node.op_type == "DequantizeLinear" for node in after)
        if whole and runtime == "onnxruntime" and not _requantizes(codes):
            whole = codes.dtype == ir.DataType.INT8 and len(after) == 1 and len(readers(after[0].outputs[0])) < 2
        if not whole or quantize is None or anchor.grid is None or read_grid(quantize) != anchor.grid:
            moved[codes] = anchor
            continue
        uses, grid, real_type = codes.uses(), quantize.inputs[1:], anchor.grid.scale.dtype
        layout = {name: attr for name, attr in quantize.attributes.items() if name in ("axis", "block_size")}
        dtype = ir.DataType.from_numpy(real_type)
        real = edit.add("DequantizeLinear", [codes, *grid], layout, like=codes, dtype=dtype, domain=quantize.domain)
        again = edit.add("QuantizeLinear", [real, *grid], quantize.attributes, like=codes, domain=quantize.domain)
        for node, index in uses:
            node.replace_input_with(index, again)
        real.meta["meaning"] = codes.meta.pop("meaning", None)
        moved[real] = replace(anchor, real=real_type)
    return result, moved


def _requantizes(codes: ir.Value) -> bool:
    """Whether the codes come straight from a DQ and a Q, which ONNX Runtime merges only if another DQ follows."""
    node = codes.producer()
    return node is not None and any(earlier.op_type == "DequantizeLinear" for earlier in node.predecessors())


def check_in(
    runtime: str,
    reference: ir.Model,
    result: ir.Model,
    anchors: Mapping[ir.Value, Anchor],
    feeds: Sequence[Feed],
    *,
    whole_pairs: bool,
) -> list[RegionCheck]:
    load, noise = loader_for(runtime), noise_of(runtime)
    if whole_pairs:
        # OpenVINO cannot load a part that is a 16-bit pair and nothing else. Then the cuts stay at the codes.
        with contextlib.suppress(RunError):
            return check_regions(reference, *_cut_between_pairs(result, anchors, runtime), feeds, load, noise)
    return check_regions(reference, result, anchors, feeds, load, noise)


def check_regions(
    reference: ir.Model,
    result: ir.Model,
    anchors: Mapping[ir.Value, Anchor],
    feeds: Sequence[Feed],
    load: Loader,
    noise: Noise = _NO_NOISE,
) -> list[RegionCheck]:
    """One check for each anchor and each output, in running order. `load` is the result's runtime."""
    checked = dict(anchors)
    for ours, theirs in zip(result.graph.outputs, reference.graph.outputs, strict=True):
        if can_cross(ours):
            checked.setdefault(ours, Anchor(name_of(theirs)))
    segments = plan(result, checked, anchors)
    requests = [anchors[v].reference for segment in segments for v in segment.inputs if v in anchors]
    requests += [checked[v].reference for segment in segments for v in segment.outputs if v in checked]
    truth = Stepper(reference, loader_for(REFERENCE), feeds, requests)
    held = {name: [feed[name] for feed in feeds] for name in feeds[0]}
    readers_left = Counter(name_of(v) for segment in segments for v in segment.inputs if v not in anchors)
    rounded_inputs, checks = _approximate_sources(result, anchors), []
    for position, segment in enumerate(segments):
        progress.step(f"comparing part {position + 1} of {len(segments)}")
        inputs = {}
        for value in segment.inputs:
            name = name_of(value)
            if value in anchors:
                inputs[name] = [anchors[value].fed(array) for array in truth.take(anchors[value].reference)]
            else:
                readers_left[name] -= 1
                inputs[name] = held[name] if readers_left[name] else held.pop(name)
        computed = segment.run(result, load, inputs, len(feeds))
        held.update({name: arrays for name, arrays in computed.items() if readers_left[name]})
        for value in (value for value in segment.outputs if value in checked):
            wants = truth.take(checked[value].reference)
            checks.append(
                _judge(value, checked[value], wants, computed[name_of(value)], rounded_inputs[value], anchors, noise)
            )
    return checks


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
    wants: list[Array],
    gots: list[Array],
    rounded: frozenset[Grid],
    anchors: Mapping[ir.Value, Anchor],
    noise: Noise,
) -> RegionCheck:
    node = _culprit(value, anchors)
    place = (anchor.reference, name_of(node), node.op_type)
    if any(want.shape != got.shape for want, got in zip(wants, gots, strict=True)):
        return RegionCheck(*place, False, -np.inf)
    grid = anchor.grid
    if grid is None and wants[0].dtype.kind not in "iu":
        decibels = sqnr_db(wants, gots)
        passed = decibels + noise.float_db >= (
            _HALF_FLOOR_DB if np.float16 in (wants[0].dtype, gots[0].dtype) else FLOAT_FLOOR_DB
        )
        if not passed and wants[0].dtype.kind == "f":
            passed = _largest_error(wants, gots) <= _float_slack(value, rounded, anchors)
        return RegionCheck(*place, passed, decibels)
    codes = [anchor.expected(want) for want in wants]
    limit = 1.0 + noise.steps + len(rounded)
    if grid is not None:
        gots = gots if anchor.real is None else [grid.quantize(got) for got in gots]
        codes, gots = ([grid.centered(array) for array in arrays] for arrays in (codes, gots))
        peak = max(np.abs(array).max(initial=0) for array in codes)
        limit = max(limit, float(np.floor(max(_FLOAT_NOISE, noise.share) * peak)))
    steps = _largest_error(codes, gots)
    if steps > limit and grid is not None and (coarser := _step_before(value, anchors)) > grid.step:
        # One flipped code of the uncut pair is many steps of this grid. Pairs that were merged move most values.
        moved = np.mean([np.mean(differences(want, got) > limit) for want, got in zip(codes, gots, strict=True)])
        limit = float(np.ceil(limit * coarser / grid.step)) + 1 if rounded or moved < _RARE else limit
    return RegionCheck(*place, steps <= limit, sqnr_db(codes, gots), steps, limit)


def _step_before(value: ir.Value, anchors: Mapping[ir.Value, Anchor]) -> float:
    """The coarsest step among the pairs inside a tensor's region that no layer separates from it."""
    steps = [0.0]
    for node in region_of(value, anchors):
        if any(op in node.op_type for op in _HEAVY):
            break
        if node.op_type == "QuantizeLinear" and not isinstance(grid := read_grid(node), str):
            steps.append(grid.step)
    return max(steps)


def _largest_error(wants: list[Array], gots: list[Array]) -> float:
    return max(float(differences(want, got).max(initial=0)) for want, got in zip(wants, gots, strict=True))


def _float_slack(value: ir.Value, rounded: frozenset[Grid], anchors: Mapping[ir.Value, Anchor]) -> float:
    """What bounded rewrites may move a float output by: a step of each new grid, or of a rounded bias."""
    steps = [float(grid.scale.max()) for grid in rounded]
    return sum(steps) + max((node.meta.get("bias_unit", 0.0) for node in region_of(value, anchors)), default=0.0)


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
    return next((n for n in computing if any(op in n.op_type for op in _HEAVY)), (computing or nodes)[0])
