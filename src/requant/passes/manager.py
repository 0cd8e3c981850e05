"""Run passes in order, and take a checkpoint wherever lossy rewrites begin or end."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto

import onnx_ir as ir

from requant.passes.job import Job

Run = Callable[[Job], None]


class Hook(Enum):
    """A place in the order at which a back end runs passes of its own."""

    START = auto()
    FOLDED = auto()
    PROPAGATED = auto()
    COMPLETED = auto()
    ENCODED = auto()
    BIASED = auto()
    DECIDED = auto()


@dataclass(frozen=True)
class Pass:
    run: Step
    lossy: bool = False
    """A lossy pass makes lossy rewrites and no others, since verification cannot look into it."""
    when: Callable[[Job], object] = lambda job: True
    then: Step = ()
    """What follows if it rewrote anything."""


Step = Run | Pass | Hook | tuple["Step", ...]


class PassManager:
    """`hooks` adds a back end's passes, and `substitutes` puts others, or none, in the place of shared ones."""

    def __init__(self, job: Job, hooks: Mapping[Hook, Step], substitutes: Mapping[Run, Step]) -> None:
        self.job, self._hooks, self._substitutes = job, hooks, substitutes

    def run(self, steps: Step, *, checkpoints: bool = False) -> list[ir.Model]:
        """With `checkpoints`, gives copies of the model before and after each run of lossy rewrites."""
        editor, taken = self.job.editor, list[ir.Model]()

        def before_edit(lossy: bool) -> None:
            assert lossy == editor.in_lossy_pass, "lossy rewrites, and only those, belong in a lossy pass"
            if checkpoints and lossy != len(taken) % 2:
                taken.append(editor.model.clone())

        idle, editor.before_edit = editor.before_edit, before_edit
        self._run(steps)
        before_edit(False)
        editor.before_edit = idle
        return taken

    def _run(self, step: Step) -> None:
        editor = self.job.editor
        if isinstance(step, tuple):
            for each in step:
                self._run(each)
        elif isinstance(step, Hook):
            self._run(self._hooks.get(step, ()))
        elif not isinstance(step, Pass):
            self._run(self._substitutes[step]) if step in self._substitutes else step(self.job)
        elif step.when(self.job):
            count, editor.in_lossy_pass = len(editor.report.rewrites), step.lossy
            self._run(step.run)
            editor.in_lossy_pass = False
            if len(editor.report.rewrites) > count:
                self._run(step.then)
