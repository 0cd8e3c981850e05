"""The file, and how it is verified."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from requant.analysis.support import Cause
from requant.backends.tflite.dialect import TFLITE, Dialect
from requant.backends.tflite.encoding import decode
from requant.backends.tflite.legalize import legalize
from requant.backends.tflite.runtimes import litert
from requant.backends.tflite.serialize import read, serialize
from requant.backends.tflite.verifier import violations
from requant.execution.executable import Executable
from requant.graph.atomic import write_atomically
from requant.graph.interface import Interface
from requant.graph.lifted import release
from requant.graph.lower import lowered_copy
from requant.graph.nodes import name_of, op_of
from requant.passes.decompose import decompose
from requant.passes.job import Job
from requant.program.cuts import Run, check_operators
from requant.program.interpret import interpret
from requant.program.ir import Operator, Program
from requant.program.lower.graph import Lowered, has_no_translation, lower
from requant.program.ops import LAYERS, PLUMBING, Kind
from requant.program.outputs import judge_outputs, stored_inputs
from requant.record import Finding, Verification
from requant.remedy import Flag, Remedy
from requant.support.errors import RunError
from requant.verification.baseline import Baseline, add_checks, add_regions
from requant.verification.reference import Cases
from requant.verification.runtime import REFERENCE, Runtime

_READ_BACK = "read-back"


@dataclass(frozen=True)
class Runner:
    """A way to run a program, or any part of it."""

    name: str
    run: Run
    note: str = ""
    optional: bool = False
    """Whether it may refuse a right file, and so leaves one that it refuses to the next runner."""


INTERPRETER = Runner(
    _READ_BACK,
    lambda program, feeds: [interpret(program, feed) for feed in feeds],
    "the file was read back, and its operators were run in requant's own interpreter",
)
Runners = Callable[[Program, list[str]], list[Runner]]
"""The vendors' runtimes that can run a program, best first. It adds to the notes why others will not do."""


def kept_for(whole: Program, write: Callable[[Program], bytes]) -> Callable[[Program], bytes]:
    """Writes the whole program only once. A stream runs it again for each frame."""
    content = cache(lambda: write(whole))
    return lambda part: content() if part is whole else write(part)


class FlatArtifact:
    def __init__(self, job: Job, interface: Interface, dialect: Dialect, runners: Runners) -> None:
        dialect.require()
        self._job, self._dialect, self._runners = job, dialect, runners
        release(job.model)
        decompose(job, has_no_translation, forced=True)
        self._lowered = lower(job, None, dialect, output_names=interface.output_names, legalize=legalize)
        _report_floats(job, self._lowered)
        self.model = serialize(self._lowered.program, dialect)

    def load(self, runtime: Runtime) -> Executable | None:
        return litert.load(self.model) if self._dialect.identifier == TFLITE.identifier else None

    def save(self, path: Path) -> None:
        write_atomically(path, self.model)

    def verify(self, baseline: Baseline) -> Verification:
        """Two steps: the fitted graph against the input, and the file against the fitted graph."""
        lowered = self._read_back()
        if broken := list(violations(lowered.program, self._dialect, self._job.target)):
            record = Verification("passed", _READ_BACK, notes=[text for _, text in broken[1:10]])
            record.fail_at(f"the file breaks a rule of {self._dialect.name}. {broken[0][1]}", broken[0][0])
            return record
        return baseline.verify(partial(self._check, baseline, lowered), _READ_BACK)

    def _check(self, baseline: Baseline, lowered: Lowered, record: Verification, cases: Cases) -> None:
        fitted, cases = lowered_copy(self._job.model), cases.without_empty()
        feeds, record.variation_count = cases.feeds, len(cases.all) - cases.typical
        add_regions(record, baseline.intended, fitted, feeds, REFERENCE)
        inputs = [stored_inputs(lowered, feed) for feed in feeds]
        for runner in [*self._runners(lowered.program, record.notes), INTERPRETER]:
            try:
                rows = runner.run(lowered.program, inputs)
                add_checks(record, check_operators(lowered, fitted, feeds, runner.run, _table_error))
            except RunError as error:
                if not runner.optional:
                    raise
                record.notes.append(error.message)
                continue
            record.runtime = runner.name
            record.notes += [runner.note] if runner.note else []
            return judge_outputs(baseline, record, cases, lowered, runner.run, rows)

    def _read_back(self) -> Lowered:
        """The program that the bytes hold, with what is known of where each of its parts came from."""
        written, program = self._lowered, decode(read(self.model, self._dialect))
        twin = dict(zip(written.program.inputs, program.inputs, strict=True))
        for ours, theirs in zip(written.program.operators, program.operators, strict=True):
            theirs.node, theirs.node_type = ours.node, ours.node_type
            twin.update(zip(ours.outputs, theirs.outputs, strict=True))
        inputs, outputs = (
            [replace(port, view=port.view.holding(twin[port.view.tensor])) for port in ports]
            for ports in (written.inputs, written.outputs)
        )
        cuts = [replace(cut, view=cut.view.holding(twin[cut.view.tensor])) for cut in written.cuts]
        return Lowered(program, inputs, outputs, cuts)


def _table_error(operator: Operator, longest: int) -> float:
    """The 16-bit Tanh may be off by two steps. Softmax's table ends at -10, so each score under that counts for two."""
    result = operator.outputs[0]
    if result.grid is None or operator.kind != Kind.SOFTMAX:
        return 2 if result.grid is not None and operator.kind == Kind.TANH else 0
    return 2 * (result.shape[-1] if isinstance(result.shape[-1], int) else longest)


def _report_floats(job: Job, lowered: Lowered) -> None:
    floats = [op for op in lowered.program.operators if op.kind not in PLUMBING and op.outputs[0].is_float]
    products = {op.node for op in floats if op.kind in LAYERS or op.kind == Kind.MATMUL}
    cause = Cause(
        "no-kernel",
        "its output is not quantized, or no kernel takes its types",
        Remedy("measures scales", (Flag.SAMPLES,)),
    )
    job.layers.revise(job.layers.decided.keys() - products, cause)
    left, note = (
        {op.node for op in floats} - job.layers.decided.keys(),
        "a tensor beside it is not quantized, or the format has no integer kernel for it",
    )
    for node in (node for node in job.model.graph if node.name in left):
        job.editor.find(
            Finding("stays-float", "note", f"{op_of(node)} `{node.name}` stays in float", name_of(node), (note,))
        )
    for role, ports in (("input", lowered.inputs), ("output", lowered.outputs)):
        for tensor in (port.view.tensor for port in ports if port.holds_codes):
            job.editor.find(
                Finding("integer-port", "note", f"the {role} `{tensor.name}` holds quantized values: {tensor.grid}")
            )
