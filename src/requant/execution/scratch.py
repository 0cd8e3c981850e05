"""Folders for the files that runtimes read and write."""

import contextlib
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

from requant.support import janitor
from requant.support.errors import RequantError

_PROBE_BYTES = 1 << 16


class NoScratchSpace(RequantError):
    """The temporary folder cannot be written. It is no `RunError`, which would be taken for the model's fault."""


@contextlib.contextmanager
def writing_scratch() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"cannot write to the temporary folder {tempfile.tempdir or ''}".strip()
        raise NoScratchSpace(
            f"{message}: {error.strerror or error}", "free some space there, or set TMPDIR to another folder"
        ) from error


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A new folder, which does not outlive the process. A block that fails when it is full raises `NoScratchSpace`."""
    janitor.retry_removals()
    with contextlib.ExitStack() as stack:
        with writing_scratch():
            folder = Path(tempfile.gettempdir(), f"requant-{secrets.token_hex(8)}")
            stack.enter_context(janitor.temporary(folder)).mkdir(0o700)
        try:
            yield folder
        except Exception:
            _check_room(folder)
            raise


def _check_room(folder: Path) -> None:
    """A runtime that cannot write says so in its own words, or just leaves a file short. So try to extend each file."""
    with writing_scratch():
        for file in [*filter(Path.is_file, folder.iterdir()), folder / "probe"]:
            with contextlib.suppress(PermissionError), file.open("ab") as stream:  # Windows guards open files
                stream.write(bytes(_PROBE_BYTES))
