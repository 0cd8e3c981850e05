"""The record by which a back end's folder registers. It names its code by import path, so that a run imports only the
back ends that it uses."""

from __future__ import annotations

import importlib.util
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import onnx_ir as ir

    from requant.backends.backend import Backend, Emitter
    from requant.execution.executable import Executable
    from requant.targets import Target
    from requant.verification.runtime import Runtime

COMMON_OPTIONS = ("keep_float", "max_positions")
"""The options of every format that is fitted to a target."""


def deferred(path: str) -> Callable[..., Any]:
    """The function at `module:name`, imported when it is first called."""
    return lambda *arguments: pkgutil.resolve_name(path)(*arguments)


@dataclass(frozen=True)
class Format:
    name: str
    default_target: str
    writer: Emitter | None = None
    """With none, the back end writes it."""
    suffixes: tuple[str, ...] = (".onnx",)
    """With no `--format`, the first format that has the output's suffix is written."""
    options: tuple[str, ...] = COMMON_OPTIONS
    """The fields of `Options` that it reads, among those that only some formats do."""
    fits_target: bool = True
    """Whether grids are completed and fitted first. If not, the writer gets the graph as it was lifted."""
    checks_limits: bool = False
    """Whether it checks the target's limits on its own operators, and not on the ONNX graph."""
    falls_back: bool = True
    """Whether it can hold a region as the input model has it."""
    takes_input_model: bool = False
    """Whether the input model is itself a file of this format, and so the last fall-back."""
    timed: bool = False
    """Whether `optimize` times the result beside its input."""

    def emitter(self, backend: Backend) -> Emitter:
        own = type(backend).writer if backend.format == self.name else None
        return own or self.writer or backend.emit


@dataclass(frozen=True)
class Engine:
    """A program that runs models, under the name that `--runtime` and target files have for it."""

    name: str
    package: str
    extra: str
    """The extra that installs `package`."""
    verifier: Callable[[Target | None], Runtime] | None = None
    """If it reads ONNX, the `Runtime` that verifies in it: for a target, or for this machine."""
    load: Callable[[Any, ir.Model | None, int], Executable] | None = None
    """Loads a file as an application does, from its path, a model with the same ports, and a number of threads.
    An emulator has none, as its time says nothing of the chip's."""
    format: Format | None = None
    target: str = ""
    """What `race` compiles for it."""
    signatures: tuple[tuple[int, bytes], ...] = ()
    """The marks of its own files, each with its offset, if `eval`, `bench` and `verify` read those as they are."""
    ending: str = ""
    """How the stems of its own files end, where another engine's have the same marks."""
    usually_slow: bool = False
    settings: str = ""
    """What an application must set to get what was verified and timed."""

    @property
    def installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None

    def file_name(self, source: Path) -> str:
        """The name of what `race` compiles from `source`."""
        assert self.format is not None
        return f"{source.stem}.{self.name}{self.format.suffixes[0]}"


@dataclass(frozen=True)
class Record:
    backends: Mapping[str, str] = field(default_factory=dict)
    """The path of each `Backend` class, by the name that target files have for it."""
    formats: tuple[Format, ...] = ()
    engines: tuple[Engine, ...] = ()
    keyed_passes: Mapping[str, Callable[[Target], object]] = field(default_factory=dict)
    """The paths of passes that a target's keys switch on, whichever back end the target has."""
