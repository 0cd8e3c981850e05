"""Check a float16 model in true float16 arithmetic.

The pairs' own noise hides small errors, so there are two links. The model without its 16-bit pairs, still in
float32, is checked against the reference; and the result against that stripped model, node by node.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from requant.backends.float16.analysis.extents import Extent
from requant.backends.float16.analysis.ops import STRIPPED, is_float32
from requant.backends.float16.arithmetic import rounding_every_op
from requant.backends.float16.driving import driven_to_stated_ranges
from requant.execution.metrics import sqnr_db
from requant.execution.ort import load_reference
from requant.execution.segments import can_cross
from requant.execution.session import Feed, run_all
from requant.execution.stepper import Stepper, reference_session
from requant.graph.constants import array_of, is_constant
from requant.graph.lifted import PAIR, node_grid
from requant.graph.lower import lowered_copy
from requant.graph.names import values_by_name
from requant.graph.nodes import SIZE_OPS, is_float, name_of, needs, nodes_of, op_of, producer_of
from requant.grid import Array, Grid
from requant.ops import Trait, ops_with
from requant.ops.qoperators import QUANTIZERS
from requant.record import RegionCheck, Verification
from requant.verification.baseline import Baseline, add_checks
from requant.verification.reference import Cases
from requant.verification.replay import Anchor, Column, Measure, judge, replay_onnx
from requant.verification.runtime import Tolerance

_TOLERANCE = Tolerance(steps=1.5, float_db=40.0)
"""A flipped code, and the rounding of the scale or the step by which an idle clamp may be passed. One rounding to
float16 gives over 66 dB, and a wrong power of two at most 6."""
_FEW_ELEMENTS, _FEW_ELEMENTS_DB = 16, 20.0
"""A handful of sums may all cancel by chance."""
_ORDINARY = 2.0**-10
_POOR_DB, _LOST_DB = 30.0, 10.0


@dataclass(frozen=True)
class Counterpart:
    """The result's tensor `name` holds a tensor of the stripped model over 2^`exponent`."""

    name: str
    exponent: int
    extent: Extent


@dataclass(frozen=True)
class Conversion:
    stripped: ir.Model
    """Lifted, in float32, and without its 16-bit pairs."""
    counterparts: Mapping[str, Counterpart]


@dataclass(frozen=True)
class _Rescaled(Anchor):
    exponent: int = 0

    def fed(self, array: Array) -> Array:
        return array if self.real is None else np.asarray(np.ldexp(array.astype(self.real), self.exponent))


def check_float16(
    baseline: Baseline,
    conversion: Conversion,
    result: ir.Model,
    record: Verification,
    cases: Cases,
) -> None:
    cases = cases.without_empty()
    if not baseline.reference.sampled:
        cases = replace(cases, all=[*cases.all, *driven_to_stated_ranges(baseline.original, cases.feeds[0])])
    feeds, record.variation_count = cases.feeds, len(cases.all) - cases.typical
    stripped, result = baseline.fit(lowered_copy(conversion.stripped)), baseline.fit(result)
    device = rounding_every_op(result)
    grids = _grids(conversion.stripped)
    load_reference(result)  # only loading shows whether the types of operands agree
    outputs, overflows = _run(result, device, feeds)
    harmless = {part.name for part in conversion.counterparts.values() if part.extent.saturates}
    harmless = {name for name, makes_nan in overflows.items() if name in harmless and not makes_nan}
    checks = _check_nodes(device, stripped, conversion.counterparts, grids, harmless, feeds)
    _judge(record, result, conversion, checks, [name for name in overflows if name not in harmless])
    _check_stripping(record, baseline.original, stripped, grids, feeds)
    typical = [column[: cases.typical] for column in outputs]
    _add_drift(record, result, run_all(load_reference(stripped), feeds[: cases.typical]), typical)
    baseline.add_outputs(record, cases.rolled_out_by(reference_session(device)) if cases.rollouts else cases, outputs)


def _grids(stripped: ir.Model) -> dict[str, Grid]:
    """The grids of the pairs that were stripped, and of those that stay."""
    grids = {name: value.meta[STRIPPED] for name, value in values_by_name(stripped).items() if STRIPPED in value.meta}
    return grids | {name_of(pair.outputs[0]): node_grid(pair) for pair in nodes_of(stripped, PAIR)}


def _run(result: ir.Model, device: ir.Model, feeds: list[Feed]) -> tuple[list[list[Array]], dict[str, bool]]:
    """The outputs; and the tensors at which infinities begin, each with whether it holds NaN too."""
    fixed: set[ir.Value] = set()
    watched: list[tuple[ir.Node, ir.Value]] = []
    for node in result.graph:
        if node.inputs and all(value in fixed or value.is_initializer() for value in needs(node)):
            fixed.update(node.outputs)
        else:
            watched += [(node, value) for value in node.outputs if is_float(value) and value.name and can_cross(value)]
    names = [name_of(value) for value in (*(value for _, value in watched), *result.graph.outputs)]
    stepper = Stepper(device, load_reference, feeds, names)
    spoiled: set[ir.Value] = set()
    origins = {}
    for node, value in watched:
        arrays = stepper.take(name_of(value))
        if not all(np.isfinite(array).all() for array in arrays):
            spoiled.add(value)
            inherits = any(source in spoiled or _is_infinite_constant(source) for source in needs(node))
            if not inherits and value.dtype == ir.DataType.FLOAT16:
                origins[name_of(value)] = any(np.isnan(array).any() for array in arrays)
    return [stepper.take(name_of(value)) for value in result.graph.outputs], origins


def _is_infinite_constant(value: ir.Value) -> bool:
    return is_float(value) and is_constant(value) and not np.isfinite(np.asarray(array_of(value))).all()


def _check_nodes(
    device: ir.Model,
    stripped: ir.Model,
    counterparts: Mapping[str, Counterpart],
    grids: Mapping[str, Grid],
    skipped: set[str],
    feeds: list[Feed],
) -> list[RegionCheck]:
    ours, theirs = _made_in(device), _made_in(stripped)
    cuts = {
        name: (part.name, part.exponent)
        for name, part in counterparts.items()
        if name in theirs and part.name in ours and part.name not in skipped
    }
    # One rounding can turn a comparison, and that is no fault of the nodes after it.
    decisions = {name for name, value in theirs.items() if name in ours and _decides(value)}
    cuts |= {name: (name, 0) for name in sorted(decisions)}
    checks = []
    for tensor in _replay(device, stripped, cuts, feeds):
        name = name_of(tensor.value)
        if name in grids and grids[name].storage.bits <= 8:
            checks.append(_in_steps(tensor, grids[name]))
        elif name not in decisions:
            checks.append(_in_decibels(tensor, counterparts[name].extent))
        elif op_of(tensor.value.producer()) == "QuantizeLinear":
            checks.append(_in_steps(tensor, None))
    return checks


class _Replayed(NamedTuple):
    value: ir.Value
    wants: Column
    gots: Column
    """The leader's tensor, at its true size."""
    operands: list[Array]

    @property
    def place(self) -> tuple[str, str, str]:
        return name_of(self.value), name_of(node := producer_of(self.value)), node.op_type


def _replay(
    leader: ir.Model, follower: ir.Model, cuts: Mapping[str, tuple[str, int]], feeds: list[Feed]
) -> Iterator[_Replayed]:
    """`cuts` maps tensors of the follower to those of the leader, each with the exponent that it carries."""
    values = values_by_name(follower)
    anchors = {
        values[name]: _Rescaled(
            source, real=np.dtype(np.float32) if is_float32(values[name]) else None, exponent=exponent
        )
        for name, (source, exponent) in cuts.items()
    }
    for value, led, computed, read in replay_onnx(leader, feeds, follower, load_reference, anchors, anchors):
        operands = [array for source in needs(producer_of(value)) for array in read.get(source, ())]
        yield _Replayed(value, computed, [anchors[value].fed(array) for array in led], operands)


def _in_steps(tensor: _Replayed, grid: Grid | None) -> RegionCheck:
    sides = tensor.wants, tensor.gots
    if grid is not None and [a.shape for a in tensor.wants] == [a.shape for a in tensor.gots]:
        wants, gots = (
            [a / np.abs(grid.spread(grid.scale.astype(np.float64), a.shape)) for a in side] for side in sides
        )
        sides = wants, gots
    return judge(tensor.place, *sides, _TOLERANCE, Measure.STEPS)


def _in_decibels(tensor: _Replayed, extent: Extent) -> RegionCheck:
    # These inputs may leave the tensor far smaller than it was made for, or make a difference cancel.
    slack = extent.resolution if extent.source in ("grid", "weights", "samples") else 0.0
    if op_of(tensor.value.producer()) in ("Add", "Sub", "Sum"):
        slack = max([slack, *(float(np.abs(array).max(initial=0)) * 2.0**-10 for array in tensor.operands)])
    count = sum(array.size for array in tensor.gots)
    floor = _FEW_ELEMENTS_DB if count <= _FEW_ELEMENTS else _TOLERANCE.float_db
    check = judge(tensor.place, tensor.wants, tensor.gots, Tolerance(float_db=floor, slack=slack), Measure.FLOATS)
    # A factor may send a good part of the tensor to zero. A few huge elements would hide that in decibels.
    pairs = zip(tensor.wants, tensor.gots, strict=True) if check.passed else ()
    lost = sum(np.count_nonzero((got == 0) & (np.abs(want) >= _ORDINARY)) for want, got in pairs)
    return check if lost <= max(_FEW_ELEMENTS, count) / 4 else replace(check, passed=False)


def _made_in(model: ir.Model) -> dict[str, ir.Value]:
    return {name_of(value): value for node in model.graph for value in node.outputs if value.name}


def _decides(value: ir.Value) -> bool:
    node = value.producer()
    if node is None or value.type is None or is_float(value) or not can_cross(value):
        return False
    undone = not value.is_graph_output() and all(n.op_type in ("Clip", "DequantizeLinear") for n in value.consumers())
    return any(map(is_float, node.inputs)) and not undone and node.op_type not in SIZE_OPS


def _judge(
    record: Verification, result: ir.Model, conversion: Conversion, checks: list[RegionCheck], overflows: list[str]
) -> None:
    # An infinity that the stripped model makes too, as the Log of zero, is no overflow.
    agreed = {
        conversion.counterparts[c.tensor].name for c in checks if c.passed and c.tensor in conversion.counterparts
    }
    if (name := next((name for name in overflows if name not in agreed), None)) is not None:
        node = _made_in(result)[name].producer()
        assert node is not None
        remedy = "" if record.inputs == "samples" else "; `--samples` gives it a range"
        text = f"{node.op_type} `{node.name}` overflows: `{name}` is not finite in float16{remedy}"
        record.fail_at(text, name_of(node), name)
    add_checks(record, checks)


def _check_stripping(
    record: Verification, original: ir.Model, stripped: ir.Model, grids: Mapping[str, Grid], feeds: list[Feed]
) -> None:
    """Fed the reference's values, each clamp must come within rounding of the pair that it replaced."""
    if all(grid.storage.bits <= 8 for grid in grids.values()):
        return
    if not grids.keys() <= _made_in(original).keys() & _made_in(stripped).keys():
        record.notes.append("the clamps were not checked one by one, as some lie inside functions or control flow")
        return
    tensors = _replay(original, stripped, {name: (name, 0) for name in grids}, feeds)
    add_checks(record, [_in_steps(tensor, grids[name_of(tensor.value)]) for tensor in tensors])


def _add_drift(record: Verification, result: ir.Model, wants: list[list[Array]], gots: list[list[Array]]) -> None:
    """Rounding may turn a code or a decision, and all that follows it. Elsewhere a lost output is a failure."""
    ops = {op_of(node) for node in nodes_of(result)}
    turns = not (ops - {"Cast"}).isdisjoint([*ops_with(Trait.DISCONTINUOUS | Trait.DECISION), *QUANTIZERS])
    # Generated inputs span each grid, and can make logits so large that one rounding picks another winner.
    turns = turns or ("Softmax" in ops and record.inputs != "samples")
    for value, want, got in zip(result.graph.outputs, wants, gots, strict=True):
        decibels = sqnr_db(want, got)
        note = f"`{value.name}` is at {decibels:.1f} dB against the stripped float32 model"
        if decibels < _LOST_DB and is_float(value) and not turns and any(map(np.any, want)):
            record.fail_at(f"{note}: float16 is too coarse for it", name_of(value))
        elif decibels < _POOR_DB and record.status == "passed":
            cause = (
                "8-bit values that round the other way spread"
                if "QuantizeLinear" in ops
                else "the model magnifies rounding"
            )
            note += f", though each node is right: {cause}"
        record.notes.append(note)
