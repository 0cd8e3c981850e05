"""`--format native`: a shared library and its header."""

from functools import cached_property
from pathlib import Path

from requant.backends.native import runtime as native_runtime
from requant.backends.native.artifact import GeneratedCode
from requant.backends.native.linking import STEM, link
from requant.backends.native.plan import Plan
from requant.backends.native.platforms import Platform, host, system_of
from requant.backends.native.saving import save_with_companions
from requant.backends.native.toolchain import zig_command
from requant.execution.executable import Executable
from requant.execution.session import Feed
from requant.graph.interface import Interface
from requant.graph.lifted import DEQUANTIZE, PAIR, QUANTIZE
from requant.passes.job import Job
from requant.record import Arithmetic, StepTime, Verification
from requant.support.errors import InputError
from requant.verification.runtime import Runtime

_CONVERSIONS = ("copy", "ranges", "measure", "divide_by_measured", "round_blocks")
_ONNX_OPS = {PAIR: "QuantizeLinear", QUANTIZE: "QuantizeLinear", DEQUANTIZE: "DequantizeLinear"}


class SharedLibrary(GeneratedCode):
    tuned = True

    def __init__(self, job: Job, interface: Interface) -> None:
        self._platform = Platform.named(job.target.platform)
        zig_command(self._platform)
        super().__init__(job, interface, self._compile_here)

    @cached_property
    def model(self) -> bytes:
        """The library, with names that start with `model`."""
        return self._link(self.plan, self._platform, STEM + self._platform.suffix)[0]

    @property
    def runs_here(self) -> bool:
        return self._platform == host()

    def load(self, runtime: Runtime) -> Executable:
        return native_runtime.load(self._twin, threads=1)

    def save(self, path: Path) -> None:
        if (system := system_of(path.suffix)) not in (None, self._platform.system):
            message = f"{path} is named as a library for {system}, but is built for {self._platform.name}"
            raise InputError(
                message, f"end the name in {self._platform.suffix}, or give `--target {system}-{self._platform.cpu}`"
            )
        library, imports = self._link(self.plan, self._platform, path.name)
        companions = {path.with_suffix(".h"): self._header(self._describe(self.plan, self._platform), path.stem)}
        save_with_companions(path, library, companions | ({path.with_suffix(".lib"): imports} if imports else {}))

    def time_steps(self, feed: Feed, seconds: float) -> list[StepTime]:
        found = []
        for step, time in zip(self.plan.steps, native_runtime.time_steps(self._twin, feed, seconds), strict=True):
            kernels = tuple(filter(None, [step.kernel, *(stage.kernel for stage in step.stages)]))
            arithmetic: Arithmetic = "float" if step.operands[0].dtype.kind == "f" else "integer"
            converts = all(name in _CONVERSIONS or "_to_u" in name or "dequantize" in name for name in kernels)
            op = _ONNX_OPS.get(step.op, step.op)
            found.append(StepTime(step.node, op, kernels, "convert" if converts else arithmetic, time))
        return found

    def _link(self, plan: Plan, platform: Platform, name: str) -> tuple[bytes, bytes | None]:
        return link(self._table_of(plan), self._describe(plan, platform), name)

    def _compile_here(self, plan: Plan) -> bytes:
        if plan is self.plan and self.runs_here:
            return self.model
        return self._link(plan, host(), STEM + host().suffix)[0]

    def _add_notes(self, record: Verification) -> None:
        if not self.runs_here:
            record.notes.append(
                f"the library for {self._platform.name} was built but not run. Its portable twin was verified: "
                f"the same table and kernels, built for {host().name}"
            )
