"""Check compiled code: region by region against the graph, and bit by bit against other builds of itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from requant.backends.native import runtime
from requant.backends.native.plan import Plan, make_plan
from requant.backends.native.plan.steps import Style
from requant.backends.native.platforms import PATHS, host
from requant.execution.session import Feed
from requant.grid import Array
from requant.program.cuts import check_operators
from requant.program.footprint import products_in
from requant.program.interpret import interpret
from requant.program.ir import Program
from requant.program.lower.graph import Lowered
from requant.program.sizes import evaluate
from requant.record import Verification
from requant.verification.baseline import add_checks

Rows = Sequence[Sequence[Array]]
"""The inputs or the outputs of each run."""
_MOST_PLAIN_PRODUCTS = 5e9
"""Beyond this, the path without vectors would take many seconds."""


@dataclass
class CodeChecks:
    lowered: Lowered
    plan: Plan
    tuned: bool
    compile: Callable[[Plan], bytes] | None
    """Gives a library for this machine. With none, programs are interpreted."""

    @cached_property
    def library(self) -> bytes:
        assert self.compile is not None
        return self.compile(self.plan)

    def run(self, program: Program, feeds: Rows, *, fused: bool = True) -> list[list[Array]]:
        if self.compile is None:
            return [interpret(program, feed) for feed in feeds]
        if program is self.plan.program and fused:
            return runtime.run(self.library, feeds)
        return runtime.run(self.compile(make_plan(program, Style(self.tuned, fused))), feeds)

    def check(
        self, record: Verification, graph: ir.Model, feeds: list[Feed], inputs: Rows, outputs: Sequence[ir.Value] = ()
    ) -> list[list[Array]]:
        """Regions are cut at every pair, and so run unfused. The whole must give the bits of the unfused program.
        `inputs` hold the program's inputs for each feed, and `outputs` are an island's. Gives the program's outputs."""
        rows = self.run(program := self.lowered.program, inputs)
        add_checks(record, check_operators(self.lowered, graph, feeds, self.run, outputs=outputs))
        if program.operators[1:]:
            self._require_same_bits(
                record, rows, self.run(program, inputs, fused=False), "its operators, run one by one"
            )
        if self.tuned:
            self._check_paths(record, inputs[0], rows)
        return rows

    def _check_paths(self, record: Verification, feed: Sequence[Array], rows: Rows) -> None:
        program, ran = self.lowered.program, []
        sizes = {name: feed[port].shape[axis] for name, (port, axis) in program.symbols.items()}
        is_large = sum(evaluate(products_in(operator), sizes) for operator in program.operators) > _MOST_PLAIN_PRODUCTS
        for path in PATHS[host().cpu][is_large:]:
            if others := runtime.run(self.library, [feed], path):
                self._require_same_bits(record, rows, others, f"its {path} path")
                ran.append(path)
        if ran and (note := f"these paths ran, and gave the same bits: {', '.join(ran)}") not in record.notes:
            record.notes.append(note)

    def _require_same_bits(self, record: Verification, rows: Rows, others: Rows, what: str) -> None:
        for row, other in zip(rows, others, strict=False):
            for x, ours, theirs in zip(self.plan.program.outputs, row, other, strict=True):
                if not np.array_equal(ours, theirs, equal_nan=x.is_float):
                    record.fail_at(f"the output `{x.name}` of the compiled code differs from that of {what}", x.name)
