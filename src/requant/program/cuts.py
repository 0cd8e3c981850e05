"""Cut a program at the tensors that hold a pair's result, and compare it with the graph that it came from."""

from collections.abc import Callable, Collection, Container, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from requant.execution.session import Feed
from requant.frontend.lift import RAW_OPS
from requant.graph.names import values_by_name
from requant.graph.nodes import name_of, produced_by
from requant.grid import Array
from requant.program.ir import Operator, Program, Tensor
from requant.program.lower.graph import Lowered
from requant.program.lower.ports import Port
from requant.program.ops import LAYERS, PLUMBING, Attention, Kind
from requant.record import RegionCheck
from requant.verification.kinds import after_decisions, measure_of
from requant.verification.replay import Anchor, Column, Measure, Part, judge, replay
from requant.verification.runtime import Tolerance

Run = Callable[[Program, Sequence[Sequence[Array]]], list[list[Array]]]
"""From a program and its inputs for each sample, to its outputs for each sample."""
TableError = Callable[[Operator, int], float]
"""The steps by which a 16-bit kernel that interpolates in a table may be off, given the longest axis."""

_MOST_ELEMENTS = 8 << 20
"""In the results and weights of the regions that run together."""
_WIDE_STEPS = 3.0
"""A 16-bit step is near the error of float32 sums, and of a multiplier that is held in 16 bits."""


@dataclass(frozen=True, kw_only=True)
class _Stored(Anchor):
    """Ties a tensor of the file to one of the reference, whose layout and type may differ."""

    port: Port

    def fed(self, array: Array) -> Array:
        return self.port.stored(array)


def check_operators(
    lowered: Lowered,
    reference: ir.Model,
    feeds: list[Feed],
    run: Run,
    table_error: TableError = lambda operator, longest: 0,
    outputs: Sequence[ir.Value] = (),
) -> list[RegionCheck]:
    """`outputs` are those of an island, in the reference."""
    program, known = lowered.program, values_by_name(reference)
    cuts = {
        c.view.tensor: _Stored(c.name, c.grid, port=Port(c.view, c.grid is not None))
        for c in lowered.cuts
        if c.name in known
    }
    checked = dict(cuts)
    producers = program.producers()
    for port, value in zip(lowered.outputs, outputs or reference.graph.outputs, strict=True):
        # Where an output's codes could not be cut at, its region still ends in rounding, and is judged in steps.
        last = producers[port.view.tensor]
        codes = last.inputs[0] if last.kind == Kind.DEQUANTIZE and last.inputs[0] not in cuts else port.view.tensor
        on_grid = codes is port.view.tensor or produced_by(value, *RAW_OPS) is not None
        checked.setdefault(port.view.tensor, _Stored(name_of(value), codes.grid if on_grid else None, port=port))
    cuts = {port.view.tensor: _Stored(port.view.tensor.name, port=port) for port in lowered.inputs} | cuts
    decided = after_decisions(reference, {known[anchor.reference] for anchor in checked.values()})
    regions = {x: _region(x, producers, cuts) for x in producers if x in checked}
    parts = [_part(program, {x: regions[x] for x in batch}, cuts, run, len(feeds)) for batch in _batches(regions)]
    return [
        _judge(checked[x], regions[x], wants, gots, known[checked[x].reference], decided, table_error)
        for x, wants, gots, _ in replay(reference, feeds, parts, cuts, checked)
    ]


def _region(end: Tensor, producers: dict[Tensor, Operator], fed: Collection[Tensor]) -> list[Operator]:
    """The operators that lead to a tensor from the cuts before it, nearest first."""
    found = [producers[end]]
    seen = set(found)
    for operator in found:
        for source in operator.inputs:
            if source not in fed and (before := producers.get(source)) is not None and before not in seen:
                seen.add(before)
                found.append(before)
    return found


def _batches(regions: dict[Tensor, list[Operator]]) -> Iterator[list[Tensor]]:
    batch: list[Tensor] = []
    load = 0
    for end, operators in regions.items():
        batch.append(end)
        tensors = [end, *(x for operator in operators for x in operator.inputs if x.is_constant)]
        load += sum(int(np.prod([n if isinstance(n, int) else 32 for n in x.shape])) for x in tensors)
        if load > _MOST_ELEMENTS:
            yield batch
            batch, load = [], 0
    if batch:
        yield batch


def _part(
    program: Program, regions: dict[Tensor, list[Operator]], fed: Collection[Tensor], run: Run, count: int
) -> Part[Tensor]:
    """One program that runs these regions side by side, for `count` feeds."""
    inside = {operator for operators in regions.values() for operator in operators}
    operators = [operator for operator in program.operators if operator in inside]
    givers = [program.inputs[at] for at, _ in program.symbols.values()]  # the inputs that have the free sizes
    inputs = {x: replace(x) for x in (*givers, *(x for operator in operators for x in operator.inputs)) if x in fed}
    copies = [replace(operator, inputs=[inputs.get(x, x) for x in operator.inputs]) for operator in operators]

    def compute(columns: list[Column]) -> list[Column]:
        feeds = [[column[turn] for column in columns] for turn in range(count)]
        return [
            list(column)
            for column in zip(*run(Program(list(inputs.values()), list(regions), copies), feeds), strict=True)
        ]

    return Part(list(inputs), list(regions), compute)


def _judge(
    anchor: _Stored,
    region: list[Operator],
    wants: Column,
    gots: Column,
    value: ir.Value,
    decided: Container[ir.Value],
    table_error: TableError,
) -> RegionCheck:
    culprit = min(region, key=lambda operator: (operator.kind not in LAYERS, operator.kind in PLUMBING))
    wants, gots = ([anchor.port.real(array) for array in side] for side in (map(anchor.fed, wants), gots))
    grid, tolerance = anchor.grid, Tolerance()
    if grid is not None and wants[0].dtype.kind == "f":
        wants, gots = ([np.rint(array / np.float64(grid.scale.max())) for array in side] for side in (wants, gots))
    if grid is not None and grid.storage.bits == 16:
        longest = max((size for want in wants for size in want.shape), default=1)
        steps = _WIDE_STEPS + sum(table_error(op, longest) for op in region)
        tolerance = Tolerance(steps, mean=steps / 2)
    measure = measure_of(value, wants[0].dtype, decided=value in decided) if grid is None else Measure.STEPS
    place = anchor.reference, culprit.node, culprit.node_type
    check = judge(place, wants, gots, tolerance, measure)
    if check.passed or not any(map(_rounds_inside, region)):
        return check
    # A score that lies on a tie may round the other way, and that moves a whole row of the result.
    rest = [
        np.where(np.abs(got - want) > np.quantile(np.abs(got - want), 1 - tolerance.turned), want, got)
        if want.size and want.shape == got.shape
        else got
        for want, got in zip(wants, gots, strict=True)
    ]
    return judge(place, wants, rest, tolerance, measure)


def _rounds_inside(operator: Operator) -> bool:
    op = operator.op
    return isinstance(op, Attention) and any([op.rounding, *(step.rounding for step in op.steps)])
