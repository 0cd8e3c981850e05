"""One model on its way through the passes, as often as it takes. `passes/order.py` lists them.

Verification is imported only where it runs.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import onnx_ir as ir

from requant import tuning
from requant.analysis.accumulator import may_wrap
from requant.backends.backend import Artifact, Backend, OnnxArtifact
from requant.backends.record import Format
from requant.backends.registry import pass_manager
from requant.decoders.roles import Roles
from requant.decoders.states import fix_states
from requant.frontend.dialects import standardize
from requant.frontend.inference import infer_operators
from requant.frontend.load import ModelSource, display_name, load
from requant.frontend.mend import mending_notes
from requant.frontend.opening import lift_model
from requant.graph.edit import Edit, copy_of
from requant.graph.editor import Editor
from requant.graph.interface import Interface, fix_input_shapes
from requant.graph.lifted import keep
from requant.graph.nodes import name_of, nodes_of, producer_of
from requant.graph.shapes import infer_shapes, shape_doubts
from requant.graph.unrunnable import after_unrunnable, mark_unrunnable
from requant.options import Options
from requant.passes.choices import Choices
from requant.passes.conservative import keep_nodes
from requant.passes.dialects import report_leftovers, standard_form
from requant.passes.job import DynamicShapeModel, Job
from requant.passes.order import COMPLETE, FIT, SIMPLIFY
from requant.passes.quantize.rounding import Rounding
from requant.passes.quantize.states import spared_ports
from requant.passes.spent_remedies import explain_spent_remedies
from requant.record import Fidelity, Finding, Report, Rewrite, RewriteName, Verification
from requant.report.units import count
from requant.samples.extremes import with_extremes
from requant.samples.fitted_samples import fitted_samples
from requant.samples.measuring import Measuring, for_measuring
from requant.samples.samples import Samples, SampleSource
from requant.support import progress
from requant.support.collector import collector_paused
from requant.support.errors import RunError

if TYPE_CHECKING:
    from requant.verification.baseline import Baseline


@dataclass(frozen=True)
class Exclusions:
    """What an attempt must leave alone, by name."""

    exact_only: frozenset[str] = frozenset()
    """Nodes and tensors that get no rewrite but exact ones."""
    unchanged: frozenset[str] = frozenset()
    """Nodes that stay as the input has them."""
    plan: tuple[Rounding, ...] | None = None
    """See `Job.plan`."""
    widened: frozenset[str] = frozenset()
    """See `Job.widened`."""


@dataclass(frozen=True)
class Attempt:
    artifact: Artifact
    report: Report
    baseline: Baseline | None = None
    """With none, it is not verified."""
    exclusions: Exclusions = Exclusions()

    @property
    def record(self) -> Verification:
        return self.report.verification


class Compilation:
    def __init__(
        self,
        source: ModelSource,
        backend: Backend,
        output: Format,
        options: Options,
        samples: SampleSource | None,
        shapes: Mapping[str, tuple[int, ...]],
        *,
        verify: bool,
        tune: bool,
    ) -> None:
        self.backend, self.output, self.options, self._verify, self._tune = backend, output, options, verify, tune
        self._emit, self._name, self._shapes = output.emitter(backend), display_name(source), shapes
        with collector_paused():
            progress.step("loading")
            self.original = load(source)
            self._untouched = copy_of(self.original) if verify or tune else None
            self._dynamic = self._with_dynamic_shapes(samples) if shapes and samples is not None else None
            fix_input_shapes(self.original, shapes)
            self._interface = Interface(self.original, keep_output_shapes=not shapes)
            infer_shapes(self.original)
            infer_operators(self.original)
            fix_states(self.original, Roles(self.original).states)
            self._read = Report()
            source_model = self._without_wrapping(self.original)
            calibrates = samples is not None and "calibrate" in options.allow
            support = backend.kernel_support(backend.target)
            self.original = standard_form(source_model, support, options, self._read, calibrates=calibrates)
            self._reading: Reading | None = None
            if self._dynamic is not None:
                self.samples: Samples | None = fitted_samples(self._dynamic.samples, self.original)
            else:
                self.samples = None if samples is None else Samples(samples, self.original)
            self._measuring = Measuring(self.samples, [])
            if calibrates and self.samples is not None:
                self._measuring = for_measuring(self.samples, self.original, options.max_positions)
                self._read.findings += self._measuring.findings
            self.reference: Reference | None = None
            if verify or tune:
                from requant.verification.reading import Reading
                from requant.verification.reference import Reference

                progress.step("running the input")
                self.reference = Reference.of(
                    self.original, self._measuring.samples, self._untouched, positions=options.max_positions
                )
                if self.original is not source_model:
                    self._reading = Reading(source_model, self.reference, self._read.rewrites)

    def _with_dynamic_shapes(self, samples: SampleSource) -> DynamicShapeModel | None:
        if not Roles(self.original).caches:
            return None
        infer_shapes(model := copy_of(self.original))
        infer_operators(model)
        support = self.backend.kernel_support(self.backend.target)
        model = standard_form(model, support, self.options, Report(), calibrates="calibrate" in self.options.allow)
        given = Samples(samples, model)
        if "calibrate" in self.options.allow:
            given = with_extremes(given, model, self.options.max_positions)
        return DynamicShapeModel(lift_model(model, self.options, Report()).model, given)

    def _without_wrapping(self, model: ir.Model) -> ir.Model:
        """A kernel whose sums wrap around is no reference. What its op means is."""
        if not any(map(may_wrap, nodes_of(model))):
            return model
        meant = standardize(model, lambda node: not may_wrap(node), self.options, self._read)
        if names := [rewrite.node for rewrite in self._read.rewrites if rewrite.name == RewriteName.READ_OPERATOR]:
            message = f"the input's sums may overflow in {count(len(names), 'layer')}, and are read as if they did not"
            note = f"the first is `{names[0]}`, whose bias nearly fills the accumulator"
            self._read.findings.append(Finding("accumulator-overflow", "note", message, names[0], (note,)))
            self._untouched = self._untouched and copy_of(meant)
        return meant

    def lifted(self) -> Editor:
        model = self.original if self.reference is None else copy_of(self.original)
        report = self._new_report(self._read)
        if self.reference and self.backend.runtime.has_reference_kernels and not self.options.exact:
            for node in self.reference.harness.make_loadable(Edit(model)):
                cause = "ONNX Runtime has no kernel for its type"
                report.rewrites.append(Rewrite("widen-type", Fidelity.BOUNDED, name_of(node), cause))
        editor = lift_model(model, self.options, report)
        for node in self._unrunnable(editor.model):
            mark_unrunnable(node)
            editor.has_unrunnable = not self.options.accepts_loss
        return editor

    def _unrunnable(self, model: ir.Model) -> list[ir.Node]:
        """The nodes whose results are stood in for when the model is run."""
        stand_ins = self.reference.harness.stand_ins if self.reference else ()
        names = {each.node.name for each in stand_ins}
        return [node for node in nodes_of(model) if node.name in names] if names else []

    def settle(self, exclusions: Exclusions) -> tuple[Job, Baseline | None]:
        """Run the passes that settle which function the result computes."""
        progress.step("rewriting")
        with collector_paused():
            dynamic = self._dynamic if exclusions.plan is None else None  # a budget keeps some samples to judge on
            samples = self._measuring.among(self.samples)
            job = replace(self.backend.job(self.lifted(), samples), plan=exclusions.plan, dynamic=dynamic)
            ports = spared_ports(job, exclusions.exact_only)
            job, checkpoints = replace(job, widened=exclusions.widened | ports), []
            job.editor.exact_only = (exclusions.exact_only - ports) | keep_nodes(job, exclusions.unchanged)
            for node in self._unrunnable(job.model):
                if not node.domain:  # no run could check a rewrite of it
                    keep(node)
            if self.output.fits_target:
                manager = pass_manager(job, self.backend, self.output)
                checkpoints = manager.run((SIMPLIFY, COMPLETE), checkpoints=self._verify)
        if self.reference is None:
            return job, None
        from requant.verification.baseline import Baseline

        lossy = [rewrite for rewrite in job.editor.report.rewrites if rewrite.fidelity == Fidelity.LOSSY]
        return job, Baseline(
            self.reference, self.backend.runtime, checkpoints, lossy, self.options.exact, self._reading
        )

    def attempt(self, exclusions: Exclusions = Exclusions()) -> Attempt:
        job, baseline = self.settle(exclusions)
        if self._tune and baseline is not None:
            choices, finding = tuning.tune(lambda each: self._finish(_trial(job, each)), baseline, verify=self._verify)
            job = replace(job, choices=choices)
            job.editor.find(finding)
        unmeasurable = after_unrunnable(job.model) if job.editor.has_unrunnable else set()
        names = {each.name for value in unmeasurable for each in (value, producer_of(value))}
        attempt = self._verified(Attempt(self._finish(job), job.editor.report, baseline, exclusions))
        return _unvouched(attempt, names)

    def as_it_came(self) -> Attempt:
        """The input model itself, as a result."""
        from requant.verification.baseline import Baseline

        assert self.reference is not None and self._untouched is not None
        fix_input_shapes(model := copy_of(self._untouched), self._shapes)
        reference = self.reference
        if self._reading is not None:
            reference = replace(reference, model=reference.harness.fit(self._reading.source))
        baseline = Baseline(reference, self.backend.runtime)
        report_leftovers(job := self.backend.job(Editor(model, self.options, report := self._new_report(Report()))))
        return self._verified(Attempt(self.backend.guard(job, _Untouched(model)), report, baseline))

    def _new_report(self, reading: Report) -> Report:
        report = Report(self._name, self.backend.target.name, self.output.name)
        report.rewrites, report.withheld = list(reading.rewrites), list(reading.withheld)
        report.findings = [*mending_notes(self.original), *reading.findings]
        for node, cause in shape_doubts(self.original).items():
            message = f"the shape after `{node}` is not known, so rewrites that need it are left out"
            report.findings.append(Finding("unknown-shape", "note", message, node, (cause,)))
        return report

    def _finish(self, job: Job) -> Artifact:
        with collector_paused():
            if self.output.fits_target:
                pass_manager(job, self.backend, self.output).run(FIT)
                if job.target.caveat:
                    job.editor.find(Finding("not-run-on-target", "note", job.target.caveat))
            artifact = self._emit(job, self._interface)
            job.layers.write(job.editor)
            explain_spent_remedies(job)
        return artifact

    def _verified(self, attempt: Attempt) -> Attempt:
        if not self._verify or attempt.baseline is None:
            return replace(attempt, baseline=None)
        progress.step("verifying")
        attempt.report.verification = attempt.artifact.verify(attempt.baseline)
        return attempt


class _Untouched(OnnxArtifact):
    """The input model as the result. It has no marks of where to cut, so it is compared as any two models are."""

    def verify(self, baseline: Baseline) -> Verification:
        from requant.verification.comparison.compare import compare
        from requant.verification.whole import run_whole

        try:
            infer_shapes(twin := copy_of(self.model), shape_doubts(baseline.original))
            infer_operators(twin)
            reference = baseline.reference
            if baseline.must_load and not reference.harness.input_loads:
                baseline.runtime.load(self.model)
            written = self.model if reference.harness.input_loads else twin
            run_whole(Verification("passed"), reference, baseline.fit(written), baseline.runtime, reference.cases)
            return compare(reference, twin, baseline.runtime)
        except RunError as error:
            (record := Verification("passed")).fail_to_run("the original does not run there either", error.message)
            return record


def _unvouched(attempt: Attempt, unmeasurable: Container[str | None]) -> Attempt:
    """A format may need a lossy rewrite after a node that cannot be run. Stand-ins say nothing of that loss."""
    lossy = (each for each in attempt.report.rewrites if each.fidelity == Fidelity.LOSSY and each.node in unmeasurable)
    if attempt.record.passed and (rewrite := next(lossy, None)):
        attempt.record.status = "skipped"
        cause = f"not verified, as the loss of {rewrite.name} cannot be measured after a node that cannot be run"
        attempt.record.notes.insert(0, cause)
    return attempt


def _trial(job: Job, choices: Choices) -> Job:
    """A job on a copy of the model as it stands, whose report is thrown away."""
    return replace(
        job,
        editor=Editor(copy_of(job.model), job.editor.options, Report()),
        choices=choices,
        progress=replace(job.progress),
        layers=deepcopy(job.layers),
    )
