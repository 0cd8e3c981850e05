"""`--repair`: find the stated grids that ruin a model, and replace or remove those."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from requant.backends.backend import Backend
from requant.frontend.opening import lift_model
from requant.graph.edit import Edit, copy_of
from requant.graph.editor import Editor
from requant.graph.interface import Interface
from requant.graph.lower import lower
from requant.graph.names import values_by_name
from requant.graph.nodes import name_of, operand, produced_by, producer_of, readers
from requant.ops.qoperators import is_layer
from requant.options import Options
from requant.passes.conservative import matching_nodes
from requant.passes.dialects import standard_form
from requant.passes.search import Rung, Step, fewest, steps_by_worth
from requant.passes.simplify.constants import fold_constants
from requant.record import Finding, Repair, Report
from requant.recovery.alternatives import Ladders, Plan, Way, plan_after, roundings_of
from requant.recovery.repaired import Repaired
from requant.recovery.unrounded import Unrounded
from requant.report.units import count
from requant.samples.samples import Samples
from requant.support import progress
from requant.verification.gate import USABLE_DB

RUINED = 10 ** (-USABLE_DB / 10)
HEALTHY = 0.025
"""Noise over signal: 16 dB."""
_GOAL = 0.01
"""Where many grids share the blame, what they may leave together."""
_GROSS = 0.02
"""One grid that does this much harm is at fault, whatever the others do."""
_CHANGE = 2e-5
"""What it costs to touch a stated grid at all, as a part of the run time."""

Accepts = Callable[[ir.Model], bool]


@dataclass
class Patient:
    """A model and its lifted copy, beside what it would compute with activations unrounded."""

    model: ir.Model
    interface: Interface
    editor: Editor
    unrounded: Unrounded
    ladders: Ladders
    damage: float = field(init=False)

    def __post_init__(self) -> None:
        self.damage = self.ladders.damage_as_it_is() if self.unrounded.sites else 0.0

    @staticmethod
    def of(model: ir.Model, backend: Backend, options: Options, samples: Samples) -> "Patient":
        progress.step("running the model with activations unrounded")
        standard = standard_form(model, backend.kernel_support(backend.target), options, report := Report())
        interface, editor = Interface(model), lift_model(copy_of(standard), options, report)
        fold_constants(backend.job(editor))
        unrounded, fixed = Unrounded(editor.model, samples.spread(4)), matching_nodes(editor.model, options.keep_float)
        job = backend.job(Editor(unrounded.model, options, Report()))
        return Patient(model, interface, editor, unrounded, Ladders(job, unrounded.sites, samples, fixed))

    def lowered(self, model: ir.Model) -> ir.Model:
        lower(edit := Edit(model), contrib=True)
        self.interface.restore(edit)
        return model


def repair_grids(patient: Patient, judge: Callable[[ir.Model], Accepts] | None = None) -> Repaired:
    """`judge` makes of the reference a further test that the repaired model must pass."""
    if not patient.damage > HEALTHY:
        return _left_alone(patient.damage)
    ladders, damage = patient.ladders.climb(_GROSS)
    steps = steps_by_worth([first, *(_dearer(rung, first) for rung in others)] for first, *others in ladders)
    reference = patient.lowered(copy_of(patient.unrounded.model))
    accepts, seen = judge(reference) if judge else None, dict[frozenset[Way], float]()

    def harm(some: Sequence[Step[Way]]) -> float:
        plan = plan_after(ladders, some)
        if (key := frozenset(rung.way for rung in plan.values())) not in seen:
            progress.step(f"trying {count(len(some), 'change')}")
            seen[key] = damage(roundings_of(plan))
        return seen[key]

    def suffices(some: Sequence[Step[Way]], goal: float) -> bool:
        return harm(some) <= goal and (accepts is None or accepts(_applied(patient, plan_after(ladders, some))[0]))

    gross = [step for step in steps if step.before.harm > _GROSS]
    if not gross and patient.damage <= RUINED:
        return _left_alone(patient.damage)
    # If a few grids are to blame, the model is as good as its quantizer makes them once those are mended.
    if gross and (harm(gross) <= HEALTHY or patient.damage <= RUINED):
        chosen = fewest(gross, lambda some: suffices(some, max(_GOAL, 1.1 * harm(gross))))
    else:
        chosen = []
    ranked = [*gross, *(step for step in steps if step.before.harm <= _GROSS)]
    chosen = chosen or fewest(ranked, lambda some: suffices(some, _GOAL)) or ranked
    model, report, spared = _applied(patient, plan := plan_after(ladders, chosen))
    changed = [(first, plan[first.way.site]) for first, *_ in ladders if plan[first.way.site] is not first]
    report.repairs = [_record(*each) for each in sorted(changed, key=lambda each: -each[0].harm)]
    message = f"{len(changed)} of the {count(len(ladders), 'Q/DQ pair')} did harm, and are replaced or removed"
    note = f"against the same weights with activations unrounded, the outputs kept {decibels_of(patient.damage):.1f} dB"
    after = f"now they keep {decibels_of(harm(chosen)):.1f} dB" if harm(chosen) else "now they are the same"
    report.findings.append(Finding("repaired", "note", message, notes=(f"{note}; {after}",)))
    return Repaired(report, model, reference, patient.model, spared)


def _dearer(rung: Rung[Way], first: Rung[Way]) -> Rung[Way]:
    return rung._replace(cost=max(rung.cost, first.cost) + _CHANGE)


def _left_alone(damage: float) -> Repaired:
    if math.isnan(damage):
        finding = Finding("not-repaired", "warning", "with activations unrounded, the model gives NaN on the samples")
    else:
        kept = (
            f"its Q/DQ pairs leave the outputs {decibels_of(damage):.1f} dB"
            if damage
            else "rounding activations costs it nothing"
        )
        finding = Finding("not-repaired", "note", f"the model needs no repair: on the samples, {kept}")
    return Repaired(Report(findings=[finding]))


def _applied(patient: Patient, plan: Plan) -> tuple[ir.Model, Report, frozenset[str]]:
    """The model in plain ONNX, the record of the changes, and the names of what is left in float."""
    editor = Editor(copy_of(patient.editor.model), patient.editor.options, Report())
    editor.report.findings, editor.report.rewrites = (
        list(patient.editor.report.findings),
        list(patient.editor.report.rewrites),
    )
    values, spared, copies = values_by_name(editor.model), set[str](), list[ir.Value]()
    changes = [rung.way for rung in plan.values() if rung.way.kind != "as it is"]
    for way in changes:
        pairs = [producer_of(values[each.tensor]) for each in way.site.roundings]
        edit = editor.lossy("repair-grid", operand(pairs[0]), f"{way.site.roundings[0]} to {way}", allow="")
        assert edit is not None
        for pair in pairs:
            name = name_of(pair.outputs[0])
            values[name] = new = patient.unrounded.unround(edit, pair)
            copies.append(new)
    edit = editor.respell()
    for way in changes:
        for each in way.roundings:
            each.place(edit, each.scale_rows(edit, values[each.tensor]) if each.by_row else values[each.tensor])
    for way in (way for way in changes if way.kind == "float"):
        for value in (values[each.tensor] for each in way.site.roundings):
            spared.update(map(name_of, [value, operand(producer_of(value))]))
            spared.update(name_of(node) for node in readers(value) if is_layer(node.op_type))
    for value in copies:
        if (copy := produced_by(value, "Identity")) is not None and copy.graph is not None:
            edit.replace(value, operand(copy))
    spared.update(name for name, value in _outputs(patient, editor.model).items() if value.name in spared)
    return patient.lowered(editor.model), editor.report, frozenset(spared)


def _outputs(patient: Patient, model: ir.Model) -> Mapping[str, ir.Value]:
    """By the names that they will get back."""
    return dict(zip(patient.interface.output_names, model.graph.outputs, strict=True))


def _record(before: Rung[Way], after: Rung[Way]) -> Repair:
    site = before.way.site
    return Repair(site.name, str(site.roundings[0]), str(after.way), decibels_of(before.harm))


def decibels_of(harm: float) -> float:
    return -10 * math.log10(harm) if harm else math.inf
