"""`--format c`: one file of portable C, its header, and a self-test."""

from functools import cached_property
from pathlib import Path

import numpy as np

from requant.backends.native import runtime as native_runtime
from requant.backends.native.artifact import GeneratedCode
from requant.backends.native.linking import STEM
from requant.backends.native.plan import Plan
from requant.backends.native.platforms import host
from requant.backends.native.saving import save_with_companions
from requant.backends.native.sources import described, plain_kernels, render
from requant.backends.native.table import define_array
from requant.backends.native.toolchain import has_host_compiler, link_portable
from requant.execution.executable import Executable
from requant.graph.interface import Interface
from requant.grid import Array
from requant.passes.job import Job
from requant.program.ir import Tensor
from requant.program.outputs import stored_inputs
from requant.record import Verification
from requant.verification.runtime import Runtime

_COMPILED_ERROR, _INTERPRETED_ERROR = 1e-6, 1e-2
"""The share of an output's energy by which the self-test may miss. The interpreter rounds a few sums the other way."""


class Firmware(GeneratedCode):
    tuned = False

    def __init__(self, job: Job, interface: Interface) -> None:
        super().__init__(job, interface, self._compile_here if has_host_compiler() else None)

    @cached_property
    def model(self) -> str:
        """The source, with names that start with `model`."""
        return self._source(self.plan, STEM).decode()

    def load(self, runtime: Runtime) -> Executable | None:
        return native_runtime.load(self._twin, threads=1) if has_host_compiler() else None

    def save(self, path: Path) -> None:
        header = self._header(self._describe(self.plan, host()), path.stem)
        companions = {path.with_suffix(".h"): header, path.with_name(f"{path.stem}_test.c"): self._self_test(path.stem)}
        save_with_companions(path, self._source(self.plan, path.stem), companions)

    def _source(self, plan: Plan, stem: str) -> bytes:
        table = self._table_of(plan)
        names = {each.kernel for step in plan.steps for each in (step, *step.stages) if each.kernel}  # type: ignore[attr-defined]
        return render(
            "firmware.c",
            self._describe(plan, host()),
            stem,
            plan=plan,
            table=table,
            constants=table.constants,
            kernels=plain_kernels(names),
        )

    def _compile_here(self, plan: Plan) -> bytes:
        description = self._describe(plan, host())
        twin = render("twin.c", description, STEM, described=described(description))
        return link_portable({"model.c": self._source(plan, STEM), "twin.c": twin})

    def _add_notes(self, record: Verification) -> None:
        if has_host_compiler():
            record.notes.append("the C was compiled and run on this machine; its self-test checks it on the device")
        else:
            record.runtime = "interpreter"
            record.notes.append("there is no C compiler here, so its operators were run in requant's own interpreter")

    def _self_test(self, stem: str) -> bytes:
        program, samples = self.plan.program, self._job.samples
        inputs = stored_inputs(self._lowered, samples.spread(1)[0]) if samples else list(map(_pattern, program.inputs))
        (outputs,) = self._checks.run(program, [inputs])
        lines: list[str] = []
        given, expected = (
            [define_array(lines, f"{role}{n}", x) if x.size else "NULL" for n, x in enumerate(side, 1)]
            for role, side in (("input", inputs), ("expected", outputs))
        )
        share = _COMPILED_ERROR if has_host_compiler() else _INTERPRETED_ERROR
        limits = [min(share * _energy(x), 1e38) for x in outputs]
        values = {
            "arrays": lines,
            "inputs": given,
            "expected": expected,
            "counts": [x.size for x in outputs],
            "limits": limits,
        }
        return render("self_test.c", self._describe(self.plan, host()), stem, **values)


def _pattern(x: Tensor) -> Array:
    """With no samples: a fixed scatter of values. Wide integers may be indices, which 0 always suits."""
    steps = (np.arange(x.size, dtype=np.int64) * 2654435761 >> 8) % 256
    values = (steps - 128) / 128 if x.is_float else steps * (x.dtype.itemsize <= 2)
    return values.astype(x.dtype).reshape(x.sizes)


def _energy(array: Array) -> float:
    """A half-precision output is compared as its bits, so it must match them."""
    values = array.astype(np.float64)
    return 0.0 if array.dtype == np.float16 else float(np.square(values[np.isfinite(values)]).sum())
