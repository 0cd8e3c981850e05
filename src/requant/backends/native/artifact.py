"""What a library and C source share: the plan, what the report says of it, and how it is verified."""

import abc
from collections.abc import Callable
from functools import partial
from typing import ClassVar

from requant.analysis.support import Cause
from requant.backends.native.checks import CodeChecks
from requant.backends.native.description import Description
from requant.backends.native.legalize import lower_for_kernels
from requant.backends.native.linking import describe
from requant.backends.native.plan import Plan, make_plan
from requant.backends.native.plan.groups import PRODUCTS
from requant.backends.native.plan.steps import Style
from requant.backends.native.platforms import Platform
from requant.backends.native.sources import render
from requant.backends.native.table import Constants, Table
from requant.graph.interface import Interface
from requant.graph.lower import lowered_copy
from requant.passes.job import Job
from requant.program.footprint import port_layouts
from requant.program.ir import Program
from requant.program.ops import Attention, Kind
from requant.program.outputs import judge_outputs, stored_inputs
from requant.program.sizes import typical
from requant.record import Footprint, Verification
from requant.verification.baseline import Baseline, add_regions
from requant.verification.reference import Cases
from requant.verification.runtime import REFERENCE

NO_KERNEL = Cause("no-kernel", "native code has no integer kernel for its types")


def float_layers(program: Program) -> set[str]:
    """The names of the nodes whose products it computes in float."""
    names = {
        each.node
        for each in program.operators
        if each.kind in {*PRODUCTS, Kind.FREE_PRODUCT} and each.inputs[0].grid is None
    }
    for each in program.operators:
        if isinstance(each.op, Attention):
            names.update(name for name, at in ((each.op.first_node, 0), (each.node, 2)) if each.inputs[at].grid is None)
    return names


class GeneratedCode(abc.ABC):
    tuned: ClassVar[bool]

    def __init__(self, job: Job, interface: Interface, compile_here: Callable[[Plan], bytes] | None) -> None:
        self._job, self._lowered = job, lower_for_kernels(job, interface.output_names)
        self.plan = make_plan(program := self._lowered.program, Style(self.tuned))
        self._table = Table(self.plan, Constants(embedded=self.tuned))
        self._checks = CodeChecks(self._lowered, self.plan, self.tuned, compile_here)
        job.layers.revise(job.layers.decided.keys() - float_layers(program), NO_KERNEL)
        job.editor.report.footprint = Footprint(
            self._table.constants.size, typical(self.plan.workspace_bytes), list(port_layouts(program))
        )

    @property
    def _twin(self) -> bytes:
        """The whole model as a library for this machine."""
        return self._checks.library

    def _table_of(self, plan: Plan) -> Table:
        return self._table if plan is self.plan else Table(plan, Constants(embedded=self.tuned))

    @abc.abstractmethod
    def _add_notes(self, record: Verification) -> None:
        """Say what is particular to the format."""

    def verify(self, baseline: Baseline) -> Verification:
        return baseline.verify(partial(self._check, baseline), "native" if self.tuned else "c")

    def _check(self, baseline: Baseline, record: Verification, cases: Cases) -> None:
        lowered, fitted, cases = self._lowered, lowered_copy(self._job.model), cases.without_empty()
        record.variation_count = len(cases.all) - cases.typical
        add_regions(record, baseline.intended, fitted, cases.feeds, REFERENCE)
        rows = self._checks.check(record, fitted, cases.feeds, [stored_inputs(lowered, feed) for feed in cases.feeds])
        self._add_notes(record)
        judge_outputs(baseline, record, cases, lowered, self._checks.run, rows)

    def _describe(self, plan: Plan, platform: Platform) -> Description:
        return describe(plan, platform, self._lowered)

    def _header(self, description: Description, stem: str) -> bytes:
        return render("header.h", description, stem, is_library=self.tuned)
