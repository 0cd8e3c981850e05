"""An ONNX model with its library of custom ops, and how the two are verified."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnx_ir as ir

from requant.backends.backend import Artifact
from requant.backends.native.checks import CodeChecks
from requant.backends.native.linking import link_region
from requant.backends.native.platforms import host
from requant.backends.onnxruntime.overflow import ChoosingArtifact
from requant.backends.ort_native import LIBRARY_ENDING
from requant.backends.ort_native.library import GIVEN_BY_REGION, KernelLibrary, check_replaceable
from requant.backends.ort_native.regions import Region
from requant.execution.executable import Executable
from requant.execution.ort import load_reference
from requant.execution.session import Feed
from requant.execution.stepper import Stepper
from requant.graph.atomic import check_destination, commit, draft_of, writing
from requant.graph.names import values_by_name
from requant.graph.nodes import name_of
from requant.record import Verification
from requant.verification.baseline import Baseline, add_checks, add_regions, in_runtime_or_reference
from requant.verification.reference import Cases
from requant.verification.regions import anchors_of, check_regions
from requant.verification.replay import Anchor
from requant.verification.runtime import REFERENCE, Runtime
from requant.verification.whole import run_whole


@dataclass(frozen=True)
class WithKernels:
    onnx: Artifact
    library: KernelLibrary
    fitted: ir.Model | None
    """The graph before its regions became custom ops."""

    @property
    def model(self) -> ir.Model:
        model: ir.Model = self.onnx.model
        return model

    def load(self, runtime: Runtime) -> Executable | None:
        return self.onnx.load(runtime)

    def library_beside(self, path: Path) -> Path:
        return path.with_name(path.stem + LIBRARY_ENDING + self.library.platform.suffix)

    def save(self, path: Path) -> None:
        """The library is on the disk before the model is replaced, and takes its name right after."""
        beside, platform = self.library_beside(path), self.library.platform
        check_destination(beside, [path])
        check_replaceable(beside)
        content = self.library.here if platform == host() else self.library.linked(platform)
        with draft_of(beside) as draft:
            with writing(beside):
                draft.write_bytes(content)
            self.onnx.save(path)
            with writing(beside):
                commit(draft, beside)

    def verify(self, baseline: Baseline) -> Verification:
        if not self.library.regions:
            return self.onnx.verify(baseline)
        return baseline.verify(partial(self._check, baseline))

    def _check(self, baseline: Baseline, record: Verification, cases: Cases) -> None:
        assert self.fitted is not None and isinstance(self.onnx, ChoosingArtifact)
        fitted, result = baseline.fit(self.fitted), baseline.fit(self.onnx.marked.model)
        feeds = cases.without_empty().feeds
        add_regions(record, baseline.intended, fitted, feeds, REFERENCE)
        _check_regions(record, self.library.regions, fitted, feeds)
        if not record.passed:
            return
        cases, runs = run_whole(record, baseline.reference, result, baseline.runtime, cases)
        in_runtime_or_reference(record, baseline.runtime, partial(_check_the_rest, record, fitted, result, cases))
        for gots in runs:
            baseline.add_outputs(record, cases, gots)
        if self.library.platform != host():
            record.notes.append(
                f"the library for {self.library.platform.name} was built but not run. "
                f"The same tables and kernels were verified, built for {host().name}"
            )


def _check_regions(record: Verification, regions: Sequence[Region], fitted: ir.Model, feeds: list[Feed]) -> None:
    names = [[port.view.tensor.name for port in region.lowered.inputs] for region in regions]
    known, reference = values_by_name(fitted), Stepper(fitted, load_reference, feeds, itertools.chain(*names))
    for region, own in zip(regions, names, strict=True):
        columns = [
            map(port.stored, reference.take(name)) for port, name in zip(region.lowered.inputs, own, strict=True)
        ]
        outputs = [known[port.view.tensor.name] for port in region.lowered.outputs]
        checks = CodeChecks(region.lowered, region.plan, True, link_region)
        checks.check(record, fitted, feeds, list(zip(*columns, strict=True)), outputs)


def _check_the_rest(record: Verification, fitted: ir.Model, result: ir.Model, cases: Cases, runtime: Runtime) -> None:
    """Verify the ops that stay with ONNX Runtime. They read the reference's values in place of a custom op's."""
    known, values = values_by_name(fitted), [value for node in result.graph for value in node.outputs]
    given = {value: Anchor(*value.meta[GIVEN_BY_REGION]) for value in values if GIVEN_BY_REGION in value.meta}
    anchors = anchors_of(result, fitted)
    for node in {producer for value in given if (producer := value.producer())}:
        sources = (value for value in node.inputs if value is not None and value.producer() and name_of(value) in known)
        anchors = {value: Anchor(name_of(value)) for value in sources} | anchors
    others = {*anchors, *result.graph.outputs} - given.keys()
    add_checks(record, check_regions(fitted, result, anchors | given, cases.feeds, runtime, only=others))
