"""Native libraries in the child process, for verification, `eval`, `bench` and `race`."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from requant.backends.native.description import PortDescription
from requant.backends.native.library import Library
from requant.execution.child import Remote, call
from requant.execution.executable import Executable, StoredPort
from requant.execution.session import Feed
from requant.grid import Array, Grid, storage_of
from requant.support.errors import InputError

NAME = "native code"


def load(source: Path | bytes, like: ir.Model | None = None, threads: int = 0) -> Executable:
    arguments = source if isinstance(source, bytes) else Path(source).absolute(), threads or os.cpu_count() or 1
    session = Remote(NAME, _Session, lambda: contextlib.nullcontext(arguments))
    return Executable.of_ports("native", session, *call(NAME, _Session.ports, session))


class _Session(Library):
    def __call__(self, feed: Feed) -> list[Array]:
        return self.run(None, feed)

    def ports(self) -> tuple[list[StoredPort], list[StoredPort]]:
        return list(map(_stored, self.get_inputs())), list(map(_stored, self.get_outputs()))


def _stored(port: PortDescription) -> StoredPort:
    storage = storage_of(port.dtype)
    grid = Grid.of(storage, port.scale, port.zero_point or 0) if storage and port.scale else None
    return StoredPort(
        port.name, port.dtype, tuple(size if isinstance(size, int) else None for size in port.shape), grid
    )


def run(content: bytes, feeds: Sequence[Sequence[Array]], path: str | None = None) -> list[list[Array]]:
    """The outputs for each list of inputs. There are none if the CPU lacks the path."""
    return call(NAME, _run, content, feeds, path)


def _run(content: bytes, feeds: Sequence[Sequence[Array]], path: str | None) -> list[list[Array]]:
    try:
        library = Library(content, instructions=path)
    except InputError:
        if path is None:
            raise
        return []
    names = [port.name for port in library.get_inputs()]
    return [library.run(None, dict(zip(names, feed, strict=True))) for feed in feeds]


def time_steps(content: bytes, feed: Feed, seconds: float) -> list[float]:
    return call(NAME, _time_steps, content, feed, seconds, lasting=seconds)


def _time_steps(content: bytes, feed: Feed, seconds: float) -> list[float]:
    return Library(content).time_steps(feed, seconds)
