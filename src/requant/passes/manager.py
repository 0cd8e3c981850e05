"""Run passes in order, hold each to its place, and take a checkpoint wherever lossy rewrites begin or end."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto

import onnx_ir as ir

from requant.graph.edit import Edit
from requant.graph.editor import Editor
from requant.passes.job import Job
from requant.passes.stages import Stage

Run = Callable[[Job], None]


class Hook(Enum):
    """A place in the order at which a back end runs passes of its own."""

    START = auto()
    FOLDED = auto()
    PROPAGATED = auto()
    UNMEASURED = auto()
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
    needs: Stage = Stage.NONE
    precedes: Stage = Stage.NONE
    gives: Stage = Stage.NONE

    @property
    def name(self) -> str:
        return _name_of(self.run)

    def check_place(self, reached: Stage) -> None:
        too_late = (self.precedes | self.gives | (Stage.COMPLETED if self.lossy else Stage.NONE)) & reached
        assert self.needs in reached, f"{self.name} needs {(self.needs & ~reached).name}"
        assert not too_late, f"{self.name} must come before {too_late.name}"


Step = Run | Pass | Hook | tuple["Step", ...]


def _name_of(step: Step) -> str:
    if isinstance(step, tuple):
        return ", ".join(map(_name_of, step))
    return step.name if isinstance(step, Pass | Hook) else getattr(step, "__name__", repr(step))


def editing(run: Callable[[Editor], object]) -> Run:
    """A pass that needs nothing of the job but its editor."""

    @functools.wraps(run)
    def on_job(job: Job) -> None:
        run(job.editor)

    return on_job


def respelling(run: Callable[[Edit], object]) -> Run:
    """A pass that changes only notation."""
    return editing(functools.wraps(run)(lambda editor: run(editor.respell())))


class PassManager:
    """`hooks` adds a back end's passes, and `substitutes` puts others, or none, in the place of shared ones."""

    def __init__(
        self, job: Job, hooks: Mapping[Hook, Step] | None = None, substitutes: Mapping[Run, Step] | None = None
    ) -> None:
        self.job, self._hooks, self._substitutes = job, hooks or {}, substitutes or {}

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
            step.check_place(self.job.progress.reached)
            count, editor.in_lossy_pass = len(editor.report.rewrites), step.lossy
            self._run(step.run)
            editor.in_lossy_pass = False
            if len(editor.report.rewrites) > count:
                self._run(step.then)
            self.job.progress.reached |= step.gives
