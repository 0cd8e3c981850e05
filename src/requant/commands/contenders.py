"""Get one file ready to race in one runtime: compile it, verify it, load it, and run it once."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir

from requant.backends.record import Engine
from requant.backends.registry import ENGINES, find_runtime
from requant.commands.verify import verify
from requant.decoders.states import StateNames
from requant.execution.child import Crash
from requant.execution.session import Feed, Session, time_once
from requant.execution.watchdog import Hang, OutOfTime, time_limit
from requant.frontend.opening import Shapes, open_model
from requant.options import ACCEPT_LOSS
from requant.pipeline import optimize
from requant.record import Contender, Fidelity, Standing, Verification
from requant.report.units import duration
from requant.result import Result
from requant.samples.sources import Source
from requant.support import progress
from requant.support.errors import RequantError, RunError, VerificationError
from requant.verification.comparison.compare import compare
from requant.verification.gate import describe_loss, describe_use
from requant.verification.reference import Reference

FAR_BEHIND = 10
"""Times the time of the fastest right contender."""
_LONG_RUN = 0.25
"""Seconds. A contender that is far behind and takes longer than this is not worth verifying."""


@dataclass(eq=False)
class Entry:
    """A contender, with what it takes to time it and to write it."""

    record: Contender
    result: Result | None = None
    session: Session | None = None
    feeds: Sequence[Feed] = ()
    """As the session takes them."""
    lap: float = math.inf
    """The seconds of one run on each feed."""
    broke_down: bool = False
    """Whether it crashed its runtime or ran out of time."""

    def settle(self, status: Standing, cause: str = "") -> None:
        self.record = replace(self.record, status=status, cause=cause)

    def withdraw(self, status: Standing, cause: str) -> None:
        self.settle(status, cause)
        self.session = self.result = None
        if status in ("failed", "wrong"):  # the time was that of another file, or of one that does not always run
            self.record = replace(self.record, seconds=None, ratio=None, runs=0)


@dataclass
class Contenders:
    """All that enter one race."""

    source: Path
    reference: Reference
    feeds: Sequence[Feed]
    samples: Source | None
    shapes: Shapes
    allow: frozenset[str]
    threads: int
    scratch: Path
    states: StateNames | None = None
    entries: list[Entry] = field(default_factory=list)

    @property
    def best_lap(self) -> float:
        return min((entry.lap for entry in self.entries if entry.record.status == "right"), default=math.inf)

    def enter(self, runtime: Engine, name: str, seconds: float | None) -> None:
        """The untouched file and the compiled one, each of which may take so many `seconds` to get ready."""
        untouched = Entry(Contender(runtime.name, name, False, "unverified"))
        compiled = Entry(Contender(runtime.name, runtime.file_name(self.source), True, "unverified"))
        if not runtime.installed:
            compiled.settle("missing", f"the `{runtime.extra}` extra installs it")
        else:
            if runtime.verifier:
                self._attempt(self._ready_untouched, runtime, untouched, seconds)
                self.entries.append(untouched)
            if runtime.usually_slow and untouched.broke_down:
                compiled.settle(untouched.record.status, "not compiled, after what became of the untouched file")
            else:
                self._attempt(self._ready_compiled, runtime, compiled, seconds)
        self.entries.append(compiled)

    def enter_library(self, path: Path) -> None:
        """It has no graph to cut into regions, so it is judged end to end, as by `verify`."""

        def ready(runtime: Engine, entry: Entry) -> None:
            self._load(runtime, path, entry)
            _judge(entry, verify(self.source, path, self.samples, input_shapes=self.shapes, states=self.states))

        self.entries.append(entry := Entry(Contender("native", path.name, True, "unverified")))
        self._attempt(ready, ENGINES["native"], entry, None)

    def _attempt(
        self, ready: Callable[[Engine, Entry], None], runtime: Engine, entry: Entry, seconds: float | None
    ) -> None:
        """Whatever goes wrong with one contender, the others go on."""
        try:
            with time_limit(seconds), progress.within(f"{runtime.name}, {entry.record.kind}"):
                ready(runtime, entry)
        except OutOfTime:
            entry.broke_down = True
            cause = f"stopped after {duration(seconds or 0)} of compiling and verifying"
            entry.withdraw("unverified" if entry.record.seconds else "slow", cause)
        except VerificationError as error:
            ran = error.report.verification.outputs_db or error.report.verification.first_wrong
            entry.withdraw("wrong" if ran else "failed", error.report.verification.failure or error.message)
        except RequantError as error:
            entry.broke_down = isinstance(error, Crash | Hang)
            entry.withdraw("failed", ". ".join(filter(None, [error.message, error.remedy])))
        except Exception as error:
            entry.withdraw("failed", f"internal error: {type(error).__name__}: {str(error)[:400]}")

    def _ready_untouched(self, runtime: Engine, entry: Entry) -> None:
        session = self._load(runtime, self.source, entry)
        if self._retired(entry):
            return
        ours, where = open_model(self.source, self.shapes), find_runtime(runtime.name)

        def load(model: ir.Model, **settings: int) -> Session:
            """Whole, it is the very file that runs, and not requant's reading of it."""
            return session if model is ours else where.load(model, **settings)

        _judge(entry, compare(self.reference, ours, replace(where, load=load, threaded=False)))

    def _ready_compiled(self, runtime: Engine, entry: Entry) -> None:
        def compiled(*, verify: bool) -> Result:
            assert runtime.format is not None
            return optimize(
                self.source,
                runtime.target,
                runtime.format.name,
                allow=[*self.allow, ACCEPT_LOSS],  # `_judge` keeps a lossy result from winning
                samples=self.samples,
                verify=verify,
                input_shapes=self.shapes,
                states=self.states,
            )

        path = self.scratch / entry.record.file
        if runtime.usually_slow:
            compiled(verify=False).save(path)
            self._load(runtime, path, entry)
            if self._retired(entry):
                return
        result = compiled(verify=True)
        result.save(path)
        self._load(runtime, path, entry)
        lossy = [rewrite for rewrite in result.report.rewrites if rewrite.fidelity == Fidelity.LOSSY]
        entry.record = replace(entry.record, lossy_rewrites=len(lossy))
        taken = {rewrite.allow for rewrite in lossy}
        _judge(entry, result.report.verification, may_lose=not self.allow.isdisjoint({*taken, ACCEPT_LOSS}))
        if entry.record.status in ("right", "lossy"):
            entry.result = result
            # A format takes the lossy rewrites that it needs, but here nobody has asked for that format.
            if unasked := sorted(taken - {"", *self.allow}):
                entry.settle("lossy", f"it may win only with `{' '.join(f'--allow {name}' for name in unasked)}`")

    def _load(self, runtime: Engine, path: Path, entry: Entry) -> Session:
        progress.step("loading")
        assert runtime.load is not None
        loaded = runtime.load(path.absolute(), self.reference.model, self.threads)
        fitted = [feed if loaded.has_graph else loaded.fitted(feed) for feed in self.feeds]
        if any(feed is None for feed in fitted):
            raise RunError("the file does not take every shape that is timed", "`--input-shape` fixes one")
        entry.session, entry.feeds = loaded.session, [loaded.stored(feed) for feed in fitted if feed is not None]
        entry.lap = min(time_once(loaded.session, entry.feeds) for _ in range(2))  # the first run prepares kernels
        entry.record = replace(entry.record, seconds=entry.lap, runs=1)
        return loaded.session

    def _retired(self, entry: Entry) -> bool:
        if hopeless := entry.lap > max(FAR_BEHIND * self.best_lap, _LONG_RUN):
            entry.withdraw(
                "slow", f"not verified, as it takes {entry.lap / self.best_lap:.0f} times as long as another"
            )
        return hopeless


def _judge(entry: Entry, verification: Verification, *, may_lose: bool = False) -> None:
    """A loss short of ruin passes verification with a warning. Here it must have been allowed."""
    entry.record = replace(entry.record, sqnr_db=min(verification.outputs_db.values(), default=None))
    if verification.status == "failed":
        entry.settle("wrong", verification.failure)
    elif not verification.passed or verification.runtime != entry.record.runtime:
        entry.settle("unverified", "; ".join(verification.notes) or "it was not verified in this runtime")
    else:
        losses = [*map(describe_loss, verification.losses), *(describe_use(c) for c in verification.decoding if c.loss)]
        entry.settle("lossy" if losses and not may_lose else "right", "".join(losses[:1]))
