"""The file, and how it is verified."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from requant.analysis.support import Cause
from requant.backends.tflite.dialect import Dialect
from requant.backends.tflite.kernels import LAYERS, PLUMBING
from requant.backends.tflite.model import Model
from requant.backends.tflite.regions import Run, check_operators
from requant.backends.tflite.serialize import read, serialize
from requant.backends.tflite.translate import Translated, translate
from requant.backends.tflite.verifier import violations
from requant.errors import RunError
from requant.graph.interface import Interface
from requant.graph.lower import lowered_copy
from requant.graph.nodes import name_of, op_of
from requant.graph.save import write_atomically
from requant.passes.job import Job
from requant.record import Finding, Verification
from requant.verification.baseline import Baseline, add_checks, add_outputs, add_regions, fail
from requant.verification.runtime import REFERENCE

_READ_BACK = "read-back"
_NOT_RUN = "the file was read back and checked against the format's rules, but not run; the `tflite` extra runs it"


@dataclass(frozen=True)
class Runner:
    name: str
    run: Run
    note: str = ""
    optional: bool = False
    """Whether it may refuse a right file, and so leaves one that it refuses to the next runner."""


Runners = Callable[[Model, list[str]], list[Runner]]
"""The ways to run a model, best first. It adds to the notes why others will not do."""


class FlatArtifact:
    def __init__(self, job: Job, interface: Interface, dialect: Dialect, runners: Runners) -> None:
        dialect.require()
        self._job, self._dialect, self._runners = job, dialect, runners
        self._translated = translate(job, interface, dialect)
        _report_floats(job, self._translated)
        self.model = serialize(self._translated.model, dialect)

    def save(self, path: Path) -> None:
        write_atomically(path, self.model)

    def verify(self, baseline: Baseline) -> Verification:
        """Two steps: the fitted graph against the input, and the file against the fitted graph."""
        translated = self._read_back()
        record, feeds, wants = baseline.start(_READ_BACK)
        broken = list(violations(translated.model, self._dialect, self._job.target))
        if broken:
            record.notes += broken[1:10]
            fail(record, f"the file breaks a rule of {self._dialect.name}. {broken[0]}")
        if broken or record.status == "skipped":
            return record
        fitted = lowered_copy(self._job.model)
        inputs = [[port.stored(feed[port.view.tensor.name]) for port in translated.inputs] for feed in feeds]
        ports = translated.outputs
        wants = [[port.view.arrange(want) for want in column] for port, column in zip(ports, wants, strict=True)]
        for runner in self._runners(translated.model, record.notes):
            try:
                rows = runner.run(translated.model, inputs)
                checks = check_operators(translated, fitted, feeds, runner.run)
            except RunError as error:
                if runner.optional:
                    record.notes.append(error.message)
                    continue
                fail(record, f"the result does not run, though the input does. {error.message}")
                rows, checks = [], []
            record.runtime = runner.name
            record.notes += [runner.note] if runner.note else []
            break
        else:
            record.notes.append(_NOT_RUN)
            rows, checks = [], []
        add_regions(record, baseline.intended, fitted, feeds, REFERENCE)
        add_checks(record, checks)
        if rows:
            add_outputs(
                record, baseline.original, wants, [[p.real(row[at]) for row in rows] for at, p in enumerate(ports)]
            )
        return record

    def _read_back(self) -> Translated:
        """The model that the bytes hold, with what is known of where each of its parts came from."""
        written, model = self._translated, read(self.model, self._dialect)
        for ours, theirs in zip(written.model.operators, model.operators, strict=True):
            theirs.node, theirs.op = ours.node, ours.op
        twin = dict(zip(written.model.tensors(), model.tensors(), strict=True))
        inputs, outputs = (
            [replace(port, view=port.view.holding(twin[port.view.tensor])) for port in ports]
            for ports in (written.inputs, written.outputs)
        )
        cuts = [replace(cut, view=cut.view.holding(twin[cut.view.tensor])) for cut in written.cuts]
        return Translated(model, inputs, outputs, cuts)


def _report_floats(job: Job, translated: Translated) -> None:
    floats = [op for op in translated.model.operators if op.kind not in PLUMBING and op.outputs[0].is_float]
    products = {op.node for op in floats if op.kind in LAYERS or op.kind == "BATCH_MATMUL"}
    cause = Cause(
        "no-kernel", "its output has no grid, or no kernel takes its types", "`--samples FILE` measures grids"
    )
    job.layers.revise(job.layers.decided.keys() - products, cause)
    left, note = (
        {op.node for op in floats} - job.layers.decided.keys(),
        "a tensor beside it has no grid, or the format has no integer kernel for it",
    )
    for node in (node for node in job.model.graph if node.name in left):
        job.editor.find(
            Finding("stays-float", "note", f"{op_of(node)} `{node.name}` stays in float", name_of(node), (note,))
        )
    for role, ports in (("input", translated.inputs), ("output", translated.outputs)):
        for tensor in (port.view.tensor for port in ports if port.holds_codes):
            job.editor.find(Finding("integer-port", "note", f"the {role} `{tensor.name}` holds codes: {tensor.grid}"))
