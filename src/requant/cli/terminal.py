"""All writing to the terminal. Colour and the spinner appear only on a terminal, and not under NO_COLOR.

Only they, and the help pages, import the library that draws them.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TextIO

from requant.report.layout import WIDTH, printable, shorten, wrap
from requant.support import progress

if TYPE_CHECKING:
    from rich.console import Console

_QUIET_SECONDS, _PAUSE_SECONDS = 10, 1
_STYLES = {
    r"`[^`]*`": "cyan",
    r"^error(\[[\w-]+\])?:|^verification failed": "bold red",
    r"^warning\[[\w-]+\]:": "bold yellow",
    r"^note(\[[\w-]+\])?:": "bold blue",
    r"^ *help:|^verification passed": "bold green",
    r"^ +note:": "bold",
}


def _is_fancy(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def console_on(stream: TextIO) -> Console:
    """For the help pages, which the command line library draws."""
    from rich.console import Console

    console = Console(file=stream, color_system="auto" if _is_fancy(stream) else None)
    console.width = min(console.width, WIDTH)
    return console


def say(lines: Iterable[str], stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    plain = (printable(line).encode(encoding, "backslashreplace").decode(encoding) for line in lines)
    if _is_fancy(stream):
        _say_in_colour(plain, stream)
    else:
        for line in plain:
            print(line, file=stream)
    stream.flush()


def _say_in_colour(lines: Iterable[str], stream: TextIO) -> None:
    from rich.console import Console
    from rich.text import Text

    console = Console(file=stream, soft_wrap=True)
    for text in map(Text, lines):
        for pattern, style in _STYLES.items():
            text.highlight_regex(pattern, style)
        console.print(text)


def say_exactly(text: str) -> None:
    """For programs to read."""
    print(text, flush=True)


def complain(*causes: str, remedy: str = "") -> None:
    lines = [line for cause in causes for line in wrap(cause, "error: ", whole=True)]
    lines += wrap(remedy, "  help: ", whole=True) if remedy else ()
    with contextlib.suppress(OSError):
        say(lines, sys.stderr)


@contextlib.contextmanager
def working() -> Iterator[None]:
    """Show each step on stderr: with a spinner, or as plain lines once the work has proved long."""
    if _is_fancy(sys.stderr):
        from rich.console import Console
        from rich.text import Text

        with (
            Console(stderr=True).status("starting", refresh_per_second=6) as status,
            progress.listening(lambda step: status.update(Text(shorten(step, 76)))),
        ):
            yield
        return
    start = last = time.monotonic()

    def log(step: str) -> None:
        nonlocal last
        now = time.monotonic()
        if now - start > _QUIET_SECONDS and now - last > _PAUSE_SECONDS:
            last = now
            say([f"[{now - start:4.0f} s] {shorten(step, 68)}"], sys.stderr)

    with progress.listening(log):
        yield
