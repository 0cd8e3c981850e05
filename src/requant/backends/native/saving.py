"""Write generated code with the files that go beside it, and spoil none that are there."""

import re
from collections.abc import Mapping
from pathlib import Path

from requant.backends.native import SUFFIXES
from requant.backends.native.description import MARK
from requant.backends.native.sources import BANNER
from requant.graph.atomic import check_destination, write_together
from requant.support.errors import InputError

_WRITTEN_HERE = (BANNER.encode(), b"requant_run_v1")
"""One of these is in every file that goes beside a result."""
_SIZE = re.compile(rb"#define (\w+_BYTES) (\d+)")


def save_with_companions(path: Path, content: bytes, companions: Mapping[Path, bytes]) -> None:
    """The user named only `path`, so a file of theirs under a companion's name must not be lost."""
    for companion in companions:
        check_destination(companion, [path])
        if companion.is_file() and not any(mark in companion.read_bytes() for mark in _WRITTEN_HERE):
            message = f"this would overwrite {companion}, which requant did not write"
            raise InputError(message, f"give {path.name} another name, or move that file")
    header = path.with_suffix(".h")
    write_together({**companions, header: _shared_header(path, header, companions[header]), path: content})


def _shared_header(path: Path, header: Path, new: bytes) -> bytes:
    """m.so and m.c have one m.h. With the smaller workspace of the two, a program would corrupt its memory."""
    siblings = (path.with_suffix(suffix) for suffix in (".c", *SUFFIXES.values()) if suffix != path.suffix)
    other = next(filter(_is_result, siblings), None)
    if other is None or not header.is_file() or _serves(new, old := header.read_bytes()):
        return new
    if _serves(old, new):
        return old
    message = f"{other} needs {header} as it is, and {path.name} needs another"
    raise InputError(message, f"give {path.name} another name, or remove {other.name}")


def _is_result(file: Path) -> bool:
    return file.is_file() and (BANNER.encode() if file.suffix == ".c" else MARK) in file.read_bytes()


def _serves(header: bytes, needed: bytes) -> bool:
    """Whether it declares all that the other does, with at least as much memory."""
    sizes, lines = dict(_SIZE.findall(header)), set(header.splitlines())
    enough = all(int(sizes.get(name, -1)) >= int(size) for name, size in _SIZE.findall(needed))
    return enough and all(line in lines or _SIZE.match(line) for line in needed.splitlines()[1:])
