"""Write a file so that a failure at any moment leaves either the old one or the new one."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from filelock import FileLock

from requant.support import janitor
from requant.support.errors import InputError

_NAME_LENGTH = 50
"""How much of a file's name its hidden companions repeat. A name has at most 255 bytes."""


def check_destination(path: Path, in_use: Iterable[Path | None] = ()) -> None:
    """Replacing a folder, a device or a file that is in use would destroy it."""
    if any(other is not None and same_file(other, path) for other in in_use):
        raise InputError(f"this would overwrite {path}, which the command also uses", "give it another name")
    if os.path.exists(path) and not os.path.isfile(path):  # noqa: PTH110, PTH113, as these never raise
        raise InputError(f"cannot write {path}: it is not a regular file", "give the name of a file")
    if not os.path.isdir(path.parent):  # noqa: PTH112
        raise InputError(f"cannot write {path}: there is no folder {path.parent}", "make the folder first")
    if not os.access(path.parent, os.W_OK | os.X_OK):
        raise InputError(f"cannot write {path}: permission denied", "choose another folder")


def same_file(first: Path, second: Path) -> bool:
    """Links of both kinds are followed."""
    with contextlib.suppress(OSError, ValueError):
        return first.samefile(second)
    return os.path.realpath(first) == os.path.realpath(second)


def entry_of(path: Path) -> Path:
    """The name that writing `path` replaces. Links to folders are followed, but a link to a file is not."""
    return Path(os.path.realpath(path.parent), path.name)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Checks the destination, and turns an `OSError` into an error that names it."""
    check_destination(path)
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}", "check the folder and its free space") from error


def draft_of(path: Path) -> contextlib.AbstractContextManager[Path]:
    """A hidden name beside `path`. What is still under that name after the block is removed."""
    return janitor.temporary(path.absolute().with_name(f".{path.name[:_NAME_LENGTH]}.{secrets.token_hex(8)}.tmp"))


def commit(draft: Path, path: Path) -> None:
    with draft.open("ab") as stream:
        os.fsync(stream.fileno())
    if path.exists():
        shutil.copymode(path, draft)
    draft.replace(path)


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    write_together({Path(path): data})


def write_together(files: Mapping[Path, bytes]) -> None:
    """No file is replaced until all are on the disk."""
    with contextlib.ExitStack() as stack:
        drafts = {path: stack.enter_context(draft_of(path)) for path in files}
        for path, draft in drafts.items():
            with writing(path):
                draft.write_bytes(files[path])
        for path, draft in drafts.items():
            with writing(path):
                commit(draft, path)


@contextlib.contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Threads and processes that write `path` take turns."""
    lock = path.with_name(f".{path.name[:_NAME_LENGTH]}.requant.lock")
    # The file is removed while it is held. filelock notices that, and a waiter then locks a new one.
    with FileLock(lock), janitor.temporary(lock):
        yield
