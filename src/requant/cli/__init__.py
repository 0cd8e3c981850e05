"""The command line. Nothing here imports onnx until a command runs."""

import atexit
import contextlib
import errno
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from cyclopts import App, CycloptsError

from requant import InputError, RequantError, __version__
from requant.cli.bench import bench
from requant.cli.demo import demo
from requant.cli.eval import eval
from requant.cli.explain import explain
from requant.cli.inspect import inspect
from requant.cli.optimize import optimize
from requant.cli.race import race
from requant.cli.show import show
from requant.cli.terminal import complain, console_on, say_exactly
from requant.cli.verify import verify
from requant.support import janitor
from requant.support.errors import RunError

_INTERRUPTED, _PIPE_CLOSED, _TERMINATED = 130, 141, 143
"""What a shell reports for a process that these signals end."""
_MACHINE_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ENOMEM)

app = App(
    name="requant",
    help="A compiler for quantized ONNX models.",
    help_format="markdown",
    help_epilogue="`--traceback`, with any command, shows where an error arose.",
    version=__version__,
    suppress_keyboard_interrupt=False,
)


def completion(shell: Literal["bash", "zsh", "fish", "powershell"], /) -> None:
    """Print a script that completes commands and flags.

    Args:
        shell: The shell that will read it.
    """
    say_exactly(app.generate_completion(shell=shell))


COMMANDS: list[Callable[..., int | None]] = [
    inspect,
    optimize,
    verify,
    eval,
    bench,
    race,
    explain,
    show,
    demo,
    completion,
]
for position, command in enumerate(COMMANDS):
    app.command(command, sort_key=position)


@contextlib.contextmanager
def _tidy_when_terminated() -> Iterator[None]:
    """The janitor would clean up just after the command ends. This does it before, for a caller that checks at once."""

    def terminate(*_: object) -> None:
        janitor.clean_up()
        os._exit(_TERMINATED)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, terminate))
        yield


@_tidy_when_terminated()
def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 when done, 1 when no right result could be reached, and 2 on bad input or usage."""
    tokens = list(sys.argv[1:] if arguments is None else arguments)
    atexit.register(gc.freeze)  # or Python ends by taking every graph and module apart
    try:
        plain = [token for token in tokens if token != "--traceback"]
        prints_page = len(plain) < 2 or not {*app.help_flags, *app.version_flags}.isdisjoint(plain)
        console = console_on(sys.stdout) if prints_page else None
        return int(
            app(plain, console=console, exit_on_error=False, print_error=False, result_action="return_value") or 0
        )
    except KeyboardInterrupt:
        complain("interrupted")
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits
        return _PIPE_CLOSED
    except CycloptsError as error:
        complain(
            " ".join(str(error).split()), remedy=f"see `{' '.join(['requant', *(error.command_chain or ())])} --help`"
        )
        return 2
    except Exception as error:
        if "--traceback" in tokens:
            raise
        return _report(error)


def _report(error: Exception) -> int:
    if isinstance(error, RequantError):
        complain(*error.causes, remedy=error.remedy)
    elif isinstance(error, MemoryError):
        complain("out of memory", remedy="give fewer or smaller samples, or fix smaller sizes with `--input-shape`")
    elif isinstance(error, OSError):
        complain(str(error))
    else:
        remedy = "this is a bug in requant; `--traceback` shows where it arose"
        complain(f"internal error: {type(error).__name__}: {str(error)[:400]}", remedy=remedy)
    return 2 if _is_bad_input(error) else 1


def _is_bad_input(error: Exception) -> bool:
    """A `RunError` that gets this far is about a model that the user gave, since a result's own fails verification."""
    if any(isinstance(each, OSError) and each.errno in _MACHINE_FAULTS for each in (error, error.__cause__)):
        return False
    return isinstance(error, InputError | RunError | OSError)
