"""A model that may need a repair: what it would compute with activations unrounded, and what a plan makes of it."""

from collections.abc import Container, Sequence
from functools import cached_property
from typing import NamedTuple

import onnx_ir as ir

from requant.backends.backend import Backend
from requant.frontend.dialects import standardize
from requant.frontend.opening import lift_model
from requant.graph.edit import Edit, copy_of
from requant.graph.editor import Editor
from requant.graph.interface import Interface
from requant.graph.lower import lower
from requant.graph.names import values_by_name
from requant.graph.nodes import name_of, nodes_of, operand, produced_by, producer_of, readers
from requant.ops.qoperators import is_layer
from requant.options import Options
from requant.passes.conservative import matching_nodes
from requant.passes.simplify.constants import fold_constants
from requant.record import Report
from requant.recovery.alternatives import JUDGED, Alternatives, Option, Plan, TensorGroup
from requant.recovery.dynamic import DynamicRounding, measured_input, unround_dynamic
from requant.recovery.objects import ObjectNoise
from requant.recovery.unrounded import Unrounded
from requant.samples.samples import Samples
from requant.support import progress
from requant.targets import Target
from requant.verification.gate import USABLE_DB


class Levels(NamedTuple):
    """Noise over signal."""

    healthy: float
    ruined: float
    goal: float
    """Where many grids share the blame, what they may leave together."""


OUTPUT_LEVELS = Levels(healthy=0.025, ruined=10 ** (-USABLE_DB / 10), goal=0.01)
OBJECT_LEVELS = Levels(healthy=0.16, ruined=0.25, goal=0.1)
"""A YOLO on 8 bits that keeps nine in ten of its detections has a noise of 0.03 to 0.11."""
_OTHERS_WEIGHT = OBJECT_LEVELS.healthy / OUTPUT_LEVELS.healthy


class Changed(NamedTuple):
    model: ir.Model
    """In plain ONNX."""
    report: Report
    exact_only: frozenset[str]
    """The names of what is left in float."""


class RepairContext:
    def __init__(
        self, model: ir.Model, backend: Backend, options: Options, samples: Samples, interface: Interface
    ) -> None:
        progress.step("running the model with activations unrounded")
        self.model, self._backend, self._options, self.samples = model, backend, options, samples
        self._interface, self._editors = interface, dict[frozenset[str], Editor]()
        self._editor = self._lifted(frozenset(filter(None, map(measured_input, nodes_of(model)))))
        self.lifted, self.unrounded = self._editor.model, Unrounded(self._editor.model, samples.spread(4))
        self._output_noise = self._noise_as_it_is()
        if self._output_noise > OUTPUT_LEVELS.healthy and self.unrounded.find_other_clamps():
            self._output_noise = self._noise_as_it_is()

    @cached_property
    def reference(self) -> ir.Model:
        """The unrounded model, in plain ONNX."""
        return self.lowered(copy_of(self.unrounded.model))

    @cached_property
    def objects(self) -> ObjectNoise | None:
        """For a detector whose outputs are not healthy as they are."""
        is_noisy = self._output_noise > OUTPUT_LEVELS.healthy
        return ObjectNoise.of(self.reference, self.samples.spread(2 * JUDGED), _OTHERS_WEIGHT) if is_noisy else None

    @cached_property
    def noise(self) -> float:
        """The noise of the model before any repair."""
        return self.objects(self.model) if self.objects else self._output_noise

    @property
    def levels(self) -> Levels:
        return OBJECT_LEVELS if self.objects else OUTPUT_LEVELS

    @property
    def target(self) -> Target:
        return self._backend.target

    def alternatives(self, groups: Sequence[TensorGroup]) -> Alternatives:
        job = self._backend.job(Editor(self.unrounded.model, self._options, Report()))
        return Alternatives(job, groups, self.samples, matching_nodes(self._editor))

    def changed(self, plan: Plan) -> Changed:
        changes = [scored.option for scored in plan.values() if scored.option.kind != "as it is"]
        measured = frozenset(option.group.name for option in changes if _is_measured(option))
        source = self._lifted(measured)
        report = Report(findings=list(source.report.findings), rewrites=list(source.report.rewrites))
        edit = (editor := Editor(copy_of(source.model), self._options, report)).respell()
        unround_dynamic(edit, measured)
        values, copies = values_by_name(editor.model), list[ir.Value]()
        for option in changes:
            makers = [producer_of(values[each.tensor]) for each in option.group.roundings]
            editor.lossy("repair-grid", operand(makers[0]), f"{option.group.roundings[0]} to {option}", allow="")
            for node, each in zip(makers, option.group.roundings, strict=True):
                if not _is_measured(option):
                    values[each.tensor] = self.unrounded.unround(edit, node)
                copies.append(values[each.tensor])
        for each in (each for option in changes for each in option.roundings):
            each.place(edit, each.scale_rows(edit, values[each.tensor]) if each.by_row else values[each.tensor])
        exact_only = set[str]()
        for option in (option for option in changes if option.kind == "float"):
            for value in (values[each.tensor] for each in option.group.roundings):
                exact_only.update(map(name_of, [value, operand(producer_of(value))]))
                exact_only.update(name_of(node) for node in readers(value) if is_layer(node.op_type))
        for value in copies:
            if (copy := produced_by(value, "Identity")) is not None and copy.graph is not None:
                edit.replace(value, operand(copy))
        outputs = zip(self._interface.output_names, editor.model.graph.outputs, strict=True)
        exact_only.update([name for name, value in outputs if value.name in exact_only])
        return Changed(self.lowered(editor.model), report, frozenset(exact_only))

    def _lifted(self, measured: frozenset[str]) -> Editor:
        """The lifted model. Dynamic layers that the target keeps stay whole, unless `measured` names their input."""
        if measured not in self._editors:
            standard = standardize(self.model, lambda x: self._keeps(x, measured), self._options, report := Report())
            self._editors[measured] = lift_model(copy_of(standard), self._options, report)
            fold_constants(self._backend.job(self._editors[measured]))
        return self._editors[measured]

    def _keeps(self, node: ir.Node, measured: Container[str | None]) -> bool:
        support = self._backend.kernel_support(self._backend.target)
        return support.keeps(node, self._options, False) and measured_input(node) not in measured

    def _noise_as_it_is(self) -> float:
        return self.alternatives(groups).noise_as_it_is() if (groups := self.unrounded.groups) else 0.0

    def lowered(self, model: ir.Model) -> ir.Model:
        lower(edit := Edit(model), contrib=True)
        self._interface.restore(edit)
        return model


def _is_measured(option: Option) -> bool:
    return isinstance(option.group.roundings[0], DynamicRounding)
