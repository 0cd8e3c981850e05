"""What a back end supplies. This one writes standard QDQ, and knows only its target's limits."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, runtime_checkable

import onnx_ir as ir

from requant.analysis.support import KernelSupport
from requant.backends.kernel_graph import KernelGraph
from requant.backends.tied_weights import store_equal_weights_once, store_tied_weights_once
from requant.decoders.roles import Roles
from requant.execution.executable import Executable
from requant.execution.session import Feed
from requant.graph.editor import Editor
from requant.graph.interface import Interface
from requant.graph.lower import lower
from requant.graph.save import save
from requant.grid import Grid
from requant.passes.job import Job
from requant.passes.legalize.opset import lower_opset, report_new_opset
from requant.passes.legalize.twins import unshare_outputs
from requant.passes.manager import Hook, Run, Step
from requant.record import StepTime, Verification
from requant.samples.samples import Samples
from requant.targets import Target
from requant.verification.runtime import Runtime

if TYPE_CHECKING:
    from requant.verification.baseline import Baseline


@dataclass(frozen=True)
class Backend:
    target: Target
    runtime: Runtime
    """Where results are verified. It never changes what is written."""

    format: ClassVar[str] = "qdq"
    """The format that its consumer reads."""
    writer: ClassVar[Emitter | None] = None
    """What writes that format for it, if the format's own will not do."""
    reads_qdq: ClassVar[bool] = True
    tunable: ClassVar[bool] = False
    computes_in_float32: ClassVar[bool] = False
    """Whether it is known to, even where the model has float16."""
    folds_constants: ClassVar[bool] = False
    """Whether it is known to compute the Transpose of a constant once, as it loads a model."""
    runs_what_it_loads: ClassVar[bool] = False
    """Whether it has no other runtime to fall back on, so that a verified result shows that it takes every op."""
    kernel_support: ClassVar[type[KernelSupport]] = KernelSupport
    hooks: ClassVar[Mapping[Hook, Step]] = {}
    substitutes: ClassVar[Mapping[Run, Step]] = {}

    def job(self, editor: Editor, samples: Samples | None = None) -> Job:
        roles = Roles(editor.model)
        caches, states = [(cache.past, cache.place) for cache in roles.caches], list(roles.states.items())
        return Job(editor, self.kernel_support(self.target), samples, cache_ports=caches, state_ports=states)

    def emit(self, job: Job, interface: Interface) -> Artifact:
        """For the `qdq` format."""
        lower(edit := job.editor.respell())
        if self.folds_constants or job.target.unlimited:
            store_equal_weights_once(edit)
            store_tied_weights_once(job.editor)
        interface.restore(edit)
        lower_opset(job)
        report_new_opset(job)
        unshare_outputs(job)
        return OnnxArtifact(job.model)

    def guard(self, job: Job, artifact: OnnxArtifact) -> Artifact:
        """What even a model that no pass has touched needs, to be right on the target."""
        report_new_opset(job)
        return artifact

    def read_kernels(self, model: ir.Model) -> KernelGraph | None:
        """The kernels that its runtime picks for a model, if it can be asked."""
        return None

    def merges(self, first: Grid, second: Grid) -> bool:
        """Whether its runtime rounds once, to a third grid, where two such pairs stand in a row."""
        return False

    def saturating_sibling(self) -> str | None:
        """A target that also serves the CPUs whose kernels saturate."""
        return None


class Artifact(Protocol):
    @property
    def model(self) -> Any:
        """The result in its format's own terms."""

    def verify(self, baseline: Baseline) -> Verification: ...

    def load(self, runtime: Runtime) -> Executable | None:
        """Load the result as it will run, or give None if nothing here loads it whole. `runtime` is the target's, for a
        format that has none of its own."""

    def save(self, path: Path) -> None:
        """Write the result atomically, with any files that go beside it."""


@runtime_checkable
class Profiled(Protocol):
    """An artifact whose own runtime can say where the time goes."""

    @property
    def runs_here(self) -> bool: ...

    def load(self, runtime: Runtime) -> Executable: ...

    def time_steps(self, feed: Feed, seconds: float) -> list[StepTime]: ...


@runtime_checkable
class Accompanied(Protocol):
    """An artifact that runs only with a library."""

    def library_beside(self, path: Path) -> Path: ...


Emitter = Callable[[Job, Interface], Artifact]


@dataclass(frozen=True)
class OnnxArtifact:
    model: ir.Model

    def verify(self, baseline: Baseline) -> Verification:
        from requant.verification.baseline import check_onnx

        return baseline.verify(partial(check_onnx, baseline, self.model))

    def load(self, runtime: Runtime) -> Executable:
        return Executable(self.model, runtime.name, runtime.load(self.model))

    def save(self, path: Path) -> None:
        save(self.model, path)
