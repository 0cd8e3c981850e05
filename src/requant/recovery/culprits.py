"""Rank the lossy rewrites of a result by the harm that they do."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from requant.compilation import Attempt, Compilation, Exclusions
from requant.execution.metrics import sqnr_db
from requant.execution.ort import load_reference
from requant.execution.segments import can_cross
from requant.execution.session import run_all
from requant.execution.stepper import reference_session
from requant.graph.constants import is_constant
from requant.graph.lifted import PAIR
from requant.graph.names import values_by_name
from requant.graph.nodes import fixed_values, is_float, name_of, nodes_of, op_of, operand, producer_of, readers
from requant.ops import Kind, rule_of
from requant.ops.qoperators import is_layer
from requant.record import Loss, Rewrite, Verification
from requant.samples.extremes import Use
from requant.verification.baseline import Baseline
from requant.verification.gate import losses, rollout_losses
from requant.verification.regions import can_cut
from requant.verification.replay import Anchor, replay_onnx


class Culprit(NamedTuple):
    rewrite: Rewrite
    zone: frozenset[str]
    """The nodes and tensors to spare, so that the same grid is not offered next door."""
    decibels: float


def zones_of(culprits: Iterable[Culprit]) -> frozenset[str]:
    return frozenset(name for each in culprits for name in each.zone)


def foreseen_losses(compilation: Compilation, first: Attempt, exclusions: Exclusions) -> Iterator[Loss]:
    """The losses that an attempt with these exclusions would have in the reference. Nothing is written or verified."""
    _, baseline = compilation.settle(exclusions)
    assert baseline is not None and first.baseline is not None
    cases = baseline.reference.cases
    session, needed_db = reference_session(baseline.intended), first.baseline.needed_db
    outputs, lost = run_all(session, cases.feeds[: cases.typical]), lost_uses(first.record)
    yield from losses(baseline.reference, outputs, needed_db)
    yield from rollout_losses(baseline.reference, session, outputs, needed_db, lost)


def lost_uses(record: Verification) -> set[str]:
    """The uses beyond the samples that have a loss."""
    return {check.use for check in record.decoding if check.loss}.intersection(Use)


def most_harmful_first(baseline: Baseline, uses: Container[str] = ()) -> list[Culprit]:
    """By the noise in the nearest tensors that the original has too, when all before those is the original's. It is
    measured on these `uses`, or with none on the typical cases."""
    model, noise = baseline.checkpoints[-1], _local_decibels(baseline, uses)
    places = {name: [value] for name, value in values_by_name(model).items()}
    places |= {name_of(node): list(node.outputs) for node in nodes_of(model)}

    def culprit(rewrite: Rewrite) -> Culprit:
        zone = _moved_copies(places.get(rewrite.node, ()))
        near = [*zone, *(each for value in zone for node in readers(value) for each in node.outputs)]
        near += [node.outputs[0] for value in near for node in readers(value) if op_of(node) == PAIR]
        decibels = min((noise.get(name_of(value), math.inf) for value in near), default=math.inf)
        return Culprit(rewrite, _names(zone) | {rewrite.node}, decibels)

    rewrites = {rewrite.node: rewrite for rewrite in baseline.lossy}.values()
    return sorted(map(culprit, rewrites), key=lambda each: each.decibels)


def _local_decibels(baseline: Baseline, uses: Container[str]) -> Mapping[str, float]:
    original, intended, cases = baseline.original, baseline.intended, baseline.reference.cases
    known, fixed = values_by_name(original), fixed_values(intended)
    common = {
        value: Anchor(name_of(value))
        for node in intended.graph
        for value in node.outputs
        if value.name in known and is_float(value) and can_cross(value) and value not in fixed and can_cut(value)
    }
    feeds = [each.steps[-1].feed for each in cases.rollouts if each.use in uses] or cases.feeds[: cases.typical]
    replayed = replay_onnx(original, feeds, intended, load_reference, common, common)
    return {name_of(value): sqnr_db(wants, gots) for value, wants, gots, _ in replayed}


def after_joins(model: ir.Model, lost: Sequence[Loss]) -> frozenset[str]:
    """The tensors in which the lost parts lie beside others, up to the outputs, and the nodes that make them."""
    known = values_by_name(model)
    values = [known[loss.tensor] for loss in lost if loss.tensor in known]
    joined = [known[loss.tensor] for loss in lost if loss.tensor in known and loss.tensor != loss.part]
    for value in values:
        for node in (node for node in readers(value) if not is_layer(node.op_type)):
            values += [each for each in node.outputs if each not in values]
            if value in joined or op_of(node) in ("Concat", "ScatterND"):
                joined += [each for each in node.outputs if each not in joined]
    return frozenset(name for value in joined for name in (name_of(value), name_of(producer_of(value))))


def _moved_copies(start: Iterable[ir.Value]) -> list[ir.Value]:
    values = list(start)
    for value in values:
        near = [each for node in readers(value) if _moves(node) for each in node.outputs]
        if (maker := value.producer()) is not None and _moves(maker) and not is_constant(operand(maker)):
            near.append(operand(maker))
        values += [each for each in near if each not in values]
    return values


def _moves(node: ir.Node) -> bool:
    return op_of(node) == PAIR or rule_of(node).kind == Kind.MOVE


def _names(values: Sequence[ir.Value]) -> frozenset[str]:
    """The names of these tensors, and of the nodes that only pass values on to them."""
    makers = (node for value in values if (node := value.producer()) is not None and rule_of(node).commutes)
    return frozenset([*map(name_of, values), *map(name_of, makers)])
