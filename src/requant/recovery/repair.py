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
from requant.passes.search import ScoredOption, Step, fewest, steps_by_worth
from requant.passes.simplify.constants import fold_constants
from requant.record import Finding, Repair, Report
from requant.recovery.alternatives import Alternatives, Option, Plan, plan_after, roundings_of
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
class RepairContext:
    """A model and its lifted copy, beside what it would compute with activations unrounded."""

    model: ir.Model
    interface: Interface
    editor: Editor
    unrounded: Unrounded
    options_by_group: Alternatives
    noise: float = field(init=False)

    def __post_init__(self) -> None:
        self.noise = self.options_by_group.noise_as_it_is() if self.unrounded.groups else 0.0

    @staticmethod
    def of(model: ir.Model, backend: Backend, options: Options, samples: Samples) -> "RepairContext":
        progress.step("running the model with activations unrounded")
        standard = standard_form(model, backend.kernel_support(backend.target), options, report := Report())
        interface, editor = Interface(model), lift_model(copy_of(standard), options, report)
        fold_constants(backend.job(editor))
        unrounded, fixed = Unrounded(editor.model, samples.spread(4)), matching_nodes(editor)
        job = backend.job(Editor(unrounded.model, options, Report()))
        return RepairContext(model, interface, editor, unrounded, Alternatives(job, unrounded.groups, samples, fixed))

    def lowered(self, model: ir.Model) -> ir.Model:
        lower(edit := Edit(model), contrib=True)
        self.interface.restore(edit)
        return model


def repair_grids(context: RepairContext, judge: Callable[[ir.Model], Accepts] | None = None) -> Repaired:
    """`judge` makes of the reference a further test that the repaired model must pass."""
    if not context.noise > HEALTHY:
        return _left_alone(context.noise)
    options_by_group, noise = context.options_by_group.rank(_GROSS)
    steps = steps_by_worth(
        [first, *(_dearer(scored, first) for scored in others)] for first, *others in options_by_group
    )
    reference = context.lowered(copy_of(context.unrounded.model))
    accepts, seen = judge(reference) if judge else None, dict[frozenset[Option], float]()

    def harm(some: Sequence[Step[Option]]) -> float:
        plan = plan_after(options_by_group, some)
        if (key := frozenset(scored.option for scored in plan.values())) not in seen:
            progress.step(f"trying {count(len(some), 'change')}")
            seen[key] = noise(roundings_of(plan))
        return seen[key]

    def suffices(some: Sequence[Step[Option]], goal: float) -> bool:
        return harm(some) <= goal and (
            accepts is None or accepts(_applied(context, plan_after(options_by_group, some))[0])
        )

    gross = [step for step in steps if step.before.harm > _GROSS]
    if not gross and context.noise <= RUINED:
        return _left_alone(context.noise)
    # If a few grids are to blame, the model is as good as its quantizer makes them once those are mended.
    if gross and (harm(gross) <= HEALTHY or context.noise <= RUINED):
        chosen = fewest(gross, lambda some: suffices(some, max(_GOAL, 1.1 * harm(gross))))
    else:
        chosen = []
    ranked = [*gross, *(step for step in steps if step.before.harm <= _GROSS)]
    chosen = chosen or fewest(ranked, lambda some: suffices(some, _GOAL)) or ranked
    model, report, exact_only = _applied(context, plan := plan_after(options_by_group, chosen))
    changed = [
        (first, plan[first.option.group]) for first, *_ in options_by_group if plan[first.option.group] is not first
    ]
    report.repairs = [_record(*each) for each in sorted(changed, key=lambda each: -each[0].harm)]
    message = f"{len(changed)} of the {count(len(options_by_group), 'Q/DQ pair')} did harm, and are replaced or removed"
    note = f"against the same weights with activations unrounded, the outputs kept {decibels_of(context.noise):.1f} dB"
    after = f"now they keep {decibels_of(harm(chosen)):.1f} dB" if harm(chosen) else "now they are the same"
    report.findings.append(Finding("repaired", "note", message, notes=(f"{note}; {after}",)))
    return Repaired(report, model, reference, context.model, exact_only)


def _dearer(scored: ScoredOption[Option], first: ScoredOption[Option]) -> ScoredOption[Option]:
    return scored._replace(cost=max(scored.cost, first.cost) + _CHANGE)


def _left_alone(noise: float) -> Repaired:
    if math.isnan(noise):
        finding = Finding("not-repaired", "warning", "with activations unrounded, the model gives NaN on the samples")
    else:
        kept = (
            f"its Q/DQ pairs leave the outputs {decibels_of(noise):.1f} dB"
            if noise
            else "rounding activations costs it nothing"
        )
        finding = Finding("not-repaired", "note", f"the model needs no repair: on the samples, {kept}")
    return Repaired(Report(findings=[finding]))


def _applied(context: RepairContext, plan: Plan) -> tuple[ir.Model, Report, frozenset[str]]:
    """The model in plain ONNX, the record of the changes, and the names of what is left in float."""
    editor = Editor(copy_of(context.editor.model), context.editor.options, Report())
    editor.report.findings, editor.report.rewrites = (
        list(context.editor.report.findings),
        list(context.editor.report.rewrites),
    )
    values, exact_only, copies = values_by_name(editor.model), set[str](), list[ir.Value]()
    changes = [scored.option for scored in plan.values() if scored.option.kind != "as it is"]
    for option in changes:
        pairs = [producer_of(values[each.tensor]) for each in option.group.roundings]
        edit = editor.lossy("repair-grid", operand(pairs[0]), f"{option.group.roundings[0]} to {option}", allow="")
        assert edit is not None
        for pair in pairs:
            name = name_of(pair.outputs[0])
            values[name] = new = context.unrounded.unround(edit, pair)
            copies.append(new)
    edit = editor.respell()
    for option in changes:
        for each in option.roundings:
            each.place(edit, each.scale_rows(edit, values[each.tensor]) if each.by_row else values[each.tensor])
    for option in (option for option in changes if option.kind == "float"):
        for value in (values[each.tensor] for each in option.group.roundings):
            exact_only.update(map(name_of, [value, operand(producer_of(value))]))
            exact_only.update(name_of(node) for node in readers(value) if is_layer(node.op_type))
    for value in copies:
        if (copy := produced_by(value, "Identity")) is not None and copy.graph is not None:
            edit.replace(value, operand(copy))
    exact_only.update(name for name, value in _outputs(context, editor.model).items() if value.name in exact_only)
    return context.lowered(editor.model), editor.report, frozenset(exact_only)


def _outputs(context: RepairContext, model: ir.Model) -> Mapping[str, ir.Value]:
    """By the names that they will get back."""
    return dict(zip(context.interface.output_names, model.graph.outputs, strict=True))


def _record(before: ScoredOption[Option], after: ScoredOption[Option]) -> Repair:
    group = before.option.group
    return Repair(group.name, str(group.roundings[0]), str(after.option), decibels_of(before.harm))


def decibels_of(harm: float) -> float:
    return -10 * math.log10(harm) if harm else math.inf
