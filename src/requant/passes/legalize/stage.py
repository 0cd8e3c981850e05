"""One limit may cost nothing at one node and accuracy at the next, so each pass runs in two stages."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from requant.graph.editor import Edit
from requant.graph.nodes import Origin, name_of
from requant.passes.job import Job


@dataclass(frozen=True)
class Stage:
    """The lossy stage makes only lossy rewrites, and leaves the rest to the stage that verification checks."""

    job: Job
    lossy: bool

    def begin(
        self, name: str, node: ir.Node, detail: str = "", *, error: float = 0.0, slack: float = 0.0, allow: str = ""
    ) -> Edit | None:
        """Begin a rewrite that moves a tensor by up to `error`, where `slack` is a step of the next grid."""
        if not error <= slack:
            return self.job.editor.lossy(name, node, detail, allow=allow) if self.lossy else None
        return None if self.lossy else self.job.editor.exact_if(error == 0, name, node, detail)

    def origin(self, node: ir.Node, error: float = 0.0) -> Origin:
        return Origin("target", name_of(node), approximate=error > 0 and not self.lossy)
