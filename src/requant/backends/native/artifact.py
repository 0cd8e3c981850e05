"""What a library and C source share: the plan, what the report says of it, and how it is verified."""

import abc
from collections.abc import Sequence
from functools import cached_property, partial
from typing import ClassVar

import numpy as np

from requant.analysis.support import Cause
from requant.backends.native import runtime
from requant.backends.native.description import Description, PortDescription
from requant.backends.native.legalize import lower_for_kernels
from requant.backends.native.plan import Plan, make_plan
from requant.backends.native.plan.groups import PRODUCTS
from requant.backends.native.plan.steps import Style
from requant.backends.native.platforms import Platform
from requant.backends.native.sources import render
from requant.backends.native.table import Constants, Table
from requant.graph.interface import Interface
from requant.graph.lower import lowered_copy
from requant.grid import Array, Grid
from requant.passes.job import Job
from requant.program.cuts import check_operators
from requant.program.footprint import port_layouts
from requant.program.ir import Program, Tensor
from requant.program.lower.ports import Port
from requant.program.outputs import judge_outputs, stored_inputs
from requant.program.sizes import typical
from requant.record import Footprint, Verification
from requant.verification.baseline import Baseline, add_checks, add_regions
from requant.verification.reference import Cases
from requant.verification.runtime import REFERENCE

Rows = Sequence[Sequence[Array]]
"""The inputs or the outputs of each run."""
_NO_KERNEL = Cause("no-kernel", "native code has no integer kernel for its types")


class GeneratedCode(abc.ABC):
    tuned: ClassVar[bool]

    def __init__(self, job: Job, interface: Interface) -> None:
        self._job, self._lowered = job, lower_for_kernels(job, interface.output_names)
        program = self._lowered.program
        self.plan = make_plan(program, Style(self.tuned))
        self._table = Table(self.plan, Constants(embedded=self.tuned))
        in_float = {op.node for op in program.operators if op.kind in PRODUCTS and op.inputs[0].grid is None}
        job.layers.revise(job.layers.decided.keys() - in_float, _NO_KERNEL)
        job.editor.report.footprint = Footprint(
            self._table.constants.size, typical(self.plan.workspace_bytes), list(port_layouts(self.plan.program))
        )

    @abc.abstractmethod
    def _compile_here(self, plan: Plan) -> bytes:
        """A library for this machine."""

    @cached_property
    def _twin(self) -> bytes:
        """The whole model as a library for this machine. Verification and timing run it several times."""
        return self._compile_here(self.plan)

    def _table_of(self, plan: Plan) -> Table:
        return self._table if plan is self.plan else Table(plan, Constants(embedded=self.tuned))

    def _run_plan(self, plan: Plan, feeds: Rows) -> list[list[Array]]:
        return runtime.run(self._twin if plan is self.plan else self._compile_here(plan), feeds)

    @abc.abstractmethod
    def _check_more(self, record: Verification, feeds: Rows, rows: Rows) -> None:
        """Add to the record what is particular to the format."""

    def verify(self, baseline: Baseline) -> Verification:
        return baseline.verify(partial(self._check, baseline), "native" if self.tuned else "c")

    def _check(self, baseline: Baseline, record: Verification, cases: Cases) -> None:
        """Regions are cut at every pair, and so run unfused. The result must give the bits of the unfused model."""
        lowered, fitted, cases = self._lowered, lowered_copy(self._job.model), cases.without_empty()
        record.variation_count = len(cases.all) - cases.typical
        add_regions(record, baseline.intended, fitted, cases.feeds, REFERENCE)
        feeds = [stored_inputs(lowered, feed) for feed in cases.feeds]
        rows = self._run(lowered.program, feeds)
        add_checks(record, check_operators(lowered, fitted, cases.feeds, self._run))
        unfused = make_plan(lowered.program, Style(self.tuned, fused=False))
        if unfused.steps[1:]:
            self._require_same_bits(record, rows, self._run_plan(unfused, feeds), "its operators, run one by one")
        self._check_more(record, feeds, rows)
        judge_outputs(baseline, record, cases, lowered, self._run, rows)

    def _run(self, program: Program, feeds: Rows) -> list[list[Array]]:
        return self._run_plan(
            self.plan if program is self.plan.program else make_plan(program, Style(self.tuned)), feeds
        )

    def _require_same_bits(self, record: Verification, rows: Rows, others: Rows, what: str) -> None:
        for row, other in zip(rows, others, strict=False):
            for x, ours, theirs in zip(self.plan.program.outputs, row, other, strict=True):
                if not np.array_equal(ours, theirs, equal_nan=x.is_float):
                    record.fail_at(f"the output `{x.name}` of the compiled code differs from that of {what}", x.name)

    def _describe(self, plan: Plan, platform: Platform) -> Description:
        """The ports of a region have numbers, since their tensors' names need not differ."""
        program = plan.program
        if plan.program is self.plan.program:
            inputs, outputs = (
                [_described(port, is_input) for port in ports]
                for is_input, ports in ((True, self._lowered.inputs), (False, self._lowered.outputs))
            )
        else:
            inputs, outputs = (
                [PortDescription(f"{is_input}{n}", is_input, x.dtype.name, _shape(x)) for n, x in enumerate(side)]
                for is_input, side in ((True, program.inputs), (False, program.outputs))
            )
        sizes = typical(plan.workspace_bytes), typical(plan.scratch_bytes), len(plan.steps)
        return Description(
            platform.name, inputs, outputs, *sizes, program.description, program.metadata, list(program.symbols)
        )

    def _header(self, description: Description, stem: str) -> bytes:
        return render("header.h", description, stem, is_library=self.tuned)


def _shape(x: Tensor) -> list[int | str]:
    return [size if isinstance(size, int) else str(size) for size in x.shape]


def _parameters(grid: Grid | None) -> tuple[float | None, int | None]:
    return (None, None) if grid is None else (grid.step, int(grid.zero_point))


def _described(port: Port, is_input: bool) -> PortDescription:
    x: Tensor = port.view.tensor
    return PortDescription(
        x.name, is_input, x.dtype.name, _shape(x), *_parameters(x.grid if port.holds_codes else None)
    )
