"""Put a model and its external data in place, without taking the weights of any other model."""

import contextlib
import filecmp
import hashlib
import mmap
import os
import shutil
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import onnx

from requant.graph.atomic import commit, draft_of, entry_of, same_file, sole_writer, write_atomically
from requant.support.errors import InputError

_DIGEST_LENGTH = 10
_FIRST_BYTE = b"\x08"
"""Every ONNX file starts with the tag of `ir_version`."""

Serializer = Callable[[Sequence[Path]], bytes]
"""Gives the model's file, for the data files that it is to read."""


def usual_names(model: str, count: int) -> list[str]:
    """The names by which Optimum and Transformers.js fetch the data of a model's file."""
    return [f"{model}_data{f'_{number}' if number else ''}" for number in range(count)]


def install(
    file: Path, drafts: Sequence[Path], serialize: Serializer, in_use: Collection[Path], name: str | None = None
) -> None:
    """The `drafts` become the data files of the model at `file`. They get the usual names, or a single one this `name`.
    If another file holds one of those, they get names made from their contents."""
    usual = [file.with_name(name or each) for each in usual_names(file.name, len(drafts))]
    with sole_writer(file):
        taken = [data for data, draft in zip(usual, drafts, strict=True) if not _is_free_for(draft, data)]
        if not taken:
            _add(file, drafts, usual, serialize)
        elif all(_belongs_only_to(file, data, in_use) for data in taken):
            _replace(file, drafts, usual, serialize)
        else:
            _add(file, drafts, [_name_by_contents(file, draft) for draft in drafts], serialize)


def _add(file: Path, drafts: Sequence[Path], names: Sequence[Path], serialize: Serializer) -> list[Path]:
    """Add data files, and give those that are new. Each name is free, or holds the same bytes already."""
    content, added = serialize(names), []
    try:
        for draft, data in zip(drafts, names, strict=True):
            if not data.exists():
                commit(draft, data)
                added.append(data)
        write_atomically(file, content)
    except BaseException:
        for data in added:
            if not _reads(file, data):  # Ctrl-C may come just after the model is in place
                data.unlink()
        raise
    return added


def _replace(file: Path, drafts: Sequence[Path], usual: Sequence[Path], serialize: Serializer) -> None:
    """Two files cannot be replaced at once. So the new model reads a copy of its data while the old data is replaced,
    and `file` is a whole model at every moment."""
    with contextlib.ExitStack() as stack:
        copies = [Path(shutil.copyfile(draft, stack.enter_context(draft_of(file)))) for draft in drafts]
        interim = _add(file, copies, [_name_by_contents(file, draft) for draft in drafts], serialize)
    # Windows refuses to replace data that a program has mapped. The interim model is then the result.
    with contextlib.suppress(OSError, InputError):
        for draft, data in zip(drafts, usual, strict=True):
            commit(draft, data)
        write_atomically(file, serialize(usual))
        for data in interim:
            data.unlink()


def _name_by_contents(file: Path, draft: Path) -> Path:
    with draft.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()[:_DIGEST_LENGTH]
    if not _is_free_for(draft, data := file.with_name(f"{file.name}.{digest}.data")):
        raise InputError(f"cannot write the weights to {data}: another file has that name", "move that file away")
    return data


def _is_free_for(draft: Path, data: Path) -> bool:
    """A link will not do even if it holds the same bytes: onnx refuses to load data through one."""
    if not os.path.lexists(data):
        return True
    plain = data.is_file() and not data.is_symlink() and data.stat().st_nlink == 1
    return plain and filecmp.cmp(draft, data, shallow=False)


def _belongs_only_to(file: Path, data: Path, in_use: Collection[Path]) -> bool:
    """Whether `data` is part of the model that is being replaced, and not of the input, a copy or a renamed model."""
    if not data.is_file() or not _reads(file, data) or any(same_file(data, other) for other in in_use):
        return False
    others = [other for other in file.parent.iterdir() if other not in (file, data)]
    if any(other.is_symlink() and same_file(other, data) for other in others):
        return False
    # A link to the model will lead to the new one.
    return not any(_reads(other, data) for other in others if Path(os.path.realpath(other)) != entry_of(file))


def _reads(model: Path, data: Path) -> bool:
    """Whether `model` is an ONNX file, under any name, that refers to `data`. A search is far quicker than a load."""
    locations = (data.name, f"./{data.name}", f".\\{data.name}")
    marks = [onnx.StringStringEntryProto(key="location", value=each).SerializeToString() for each in locations]
    try:
        if not model.is_file():
            return False
        with model.open("rb") as stream:
            if stream.read(1) != _FIRST_BYTE:
                return False
            with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
                return any(content.find(mark, 0) >= 0 for mark in marks)
    except OSError:
        return model.suffix == ".onnx"  # a model that cannot be searched may need it
