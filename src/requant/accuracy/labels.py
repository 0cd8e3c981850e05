"""The class of each sample: from a CSV file, an .npy, or the images' subfolders."""

import csv
import io
import math
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from requant.accuracy import LabelSource
from requant.grid import Array
from requant.samples.images import ImageFolder
from requant.samples.sources import FileFeeds, Source, as_array, sample_files
from requant.support.errors import InputError

_FORMS = "labels are a CSV of `file,label`, an .npy in the order of the samples, or one subfolder per class"
_HEADINGS = "label labels labelid classid classindex class target category y".split()
"""The likeliest first."""
_SPLIT = re.compile(
    r"(train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval|calib(ration)?|fold|split|images)[\W_]?(set)?\d*", re.I
)
"""The name of a dataset's split, such as `train`. It is no class: the classes are the folders inside it."""
_NUMBER = re.compile(r"[+-]?\d+([.,]\d*)?([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


@dataclass(frozen=True)
class Labels:
    values: Array
    """Axis 0 counts the rows of all samples."""
    names: int = 0
    """How many class names were numbered in sorted order, if the labels were names."""


def read_labels(given: LabelSource | None, source: Source) -> Labels | None:
    if given is None:
        return _from_subfolders(source) if isinstance(source, ImageFolder | FileFeeds) else None
    if not isinstance(given, str | os.PathLike):
        return _from_array(as_array("labels", given), "the labels")
    path = Path(given)
    try:
        if path.suffix.lower() == ".npy":
            with path.open("rb") as file:
                return _from_array(np.lib.format.read_array(file, allow_pickle=False), str(path))
        return _from_table(path, path.read_text(encoding="utf-8-sig"), source)
    except OSError as error:
        raise InputError(f"cannot read the labels {path}: {error.strerror or error}", _FORMS) from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text", "save it as CSV in UTF-8") from error
    except (ValueError, EOFError, csv.Error) as error:
        raise InputError(f"cannot read the labels {path}: {error}", _FORMS) from error


def _from_array(array: Array, name: str) -> Labels:
    if not array.ndim or not array.size:
        raise InputError(f"{name} must have one entry for each sample", _FORMS)
    if array.dtype.kind in "USO":
        return _numbered([str(each) for each in array.astype(str).ravel()], name)
    return Labels(array)


def _from_subfolders(folder: ImageFolder | FileFeeds) -> Labels | None:
    places = [file.relative_to(folder.path).parts for file in folder.files]
    while all(len(parts) > 1 and _SPLIT.fullmatch(parts[0]) for parts in places):
        places = [parts[1:] for parts in places]
    if min(map(len, places)) < 2:
        return None
    return _numbered([parts[0] for parts in places], str(folder.path))


def _numbered(texts: Sequence[str], name: str) -> Labels:
    if 2 * sum(bool(_NUMBER.fullmatch(text)) for text in texts) <= len(texts):
        names, values = np.unique(texts, return_inverse=True)
        return Labels(values, len(names))
    # Beside numbers with no decimals, 1.000 may be a thousand.
    grouped, numbers = any(text.isdecimal() for text in texts), []
    for text in texts:
        plain = _NUMBER.fullmatch(text) and not (grouped and _THOUSANDS.fullmatch(text))
        numbers.append(float(text.replace(",", ".")) if plain else math.nan)
        if not (numbers[-1].is_integer() and abs(numbers[-1]) < 2**53):
            raise InputError(f"in {name}, the label `{text}` is no whole number", "write each class as plain digits")
    return Labels(np.array(numbers, np.int64))


def _from_table(path: Path, text: str, source: Source) -> Labels:
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text", "save it as CSV in UTF-8")
    files = sample_files(source)
    root = (
        source.path if isinstance(source, ImageFolder | FileFeeds) else source if isinstance(source, Path) else Path()
    )
    finder = _Finder([file.relative_to(root).as_posix() if file != root else file.name for file in files])
    # Rows that name no sample are titles, headers or other images. The separator is the one that finds most.
    tables = ([[cell.strip() for cell in row] for row in _rows(text, mark)] for mark in ",;\t| ")
    rows = max(tables, key=lambda table: sum(len(row) > 1 and finder.column_in(row) is not None for row in table))
    found = [(line, row, at) for line, row in enumerate(rows, 1) if (at := finder.column_in(row)) is not None]
    if not found:
        raise InputError(f"no row of {path} names a file of the samples", _FORMS)
    column = _label_column(path, rows[: found[0][0] - 1], [(row, at) for _, row, at in found])
    # One table may label train/1.png and val/1.png. If some rows name the samples' own folder, only those count.
    own = _plain(Path(os.path.abspath(root)).name)  # noqa: PTH100, as `resolve` would follow links
    if any(finder.folder_in(row[at]) == own for _, row, at in found):
        found = [(line, row, at) for line, row, at in found if finder.folder_in(row[at]) in ("", own)]
    labels: dict[int, str] = {}
    for line, row, at in found:
        if column >= len(row) or not (label := row[column]):
            raise InputError(f"line {line} of {path} gives `{row[at]}` no label", _FORMS)
        if labels.setdefault(finder.position(row[at]), label) != label:
            raise InputError(f"line {line} of {path} gives `{row[at]}` a second label", "keep one of them")
    if missing := [file for position, file in enumerate(files) if position not in labels]:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise InputError(f"{path} has no label for {missing[0]}{more}", "add a row for each, or move them away")
    return _numbered([labels[position] for position in range(len(files))], str(path))


def _rows(text: str, delimiter: str) -> list[list[str]]:
    return list(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True))


def _label_column(path: Path, above: list[list[str]], rows: list[tuple[list[str], int]]) -> int:
    filled = {at for row, file in rows for at, cell in enumerate(row) if cell and at != file}
    for header in reversed(above):
        words = [re.sub(r"[^a-z]", "", cell.lower()) for cell in header]
        named = [words.index(word) for word in _HEADINGS if word in words and words.index(word) in filled]
        if named and len(words) > 1:
            return named[0]
    if len(filled) != 1:
        raise InputError(f"cannot tell which column of {path} holds the labels", "head it `label`")
    return filled.pop()


class _Finder:
    """Finds a sample by its path, with more or fewer folders before it, and with or without its suffix."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._known: dict[str, set[int]] = defaultdict(set)
        for position, path in enumerate(map(_plain, paths)):
            for spelling in (path, str(PurePosixPath(path).with_suffix(""))):
                for key in _tails(spelling):
                    self._known[key].add(position)

    def position(self, cell: str) -> int:
        """-1 unless the cell names exactly one."""
        matches = next((self._known[key] for key in _tails(_plain(cell)) if key in self._known), set())
        return next(iter(matches)) if len(matches) == 1 else -1

    def folder_in(self, cell: str) -> str:
        """The folder that a cell names just before a sample's own path."""
        parts = (plain := _plain(cell)).split("/")
        start = next(start for start, key in enumerate(_tails(plain)) if key in self._known)
        return parts[start - 1] if start and parts[start - 1] != "." else ""

    def column_in(self, row: Sequence[str]) -> int | None:
        """A cell with a suffix goes first, since a label or a row's number may look like a name without one."""
        named = [at for at, cell in enumerate(row) if cell and self.position(cell) >= 0]
        if any(re.search(r"\.[a-z]{3,4}$", cell.lower()) for cell in row):
            named = [at for at in named if "." in row[at]]
        elif named[:1] != [next((at for at, cell in enumerate(row) if cell), 0)]:
            named = [at for at in named if not row[at].isdecimal()]
        return named[0] if named else None


def _plain(path: str) -> str:
    return unicodedata.normalize("NFC", path).replace("\\", "/").lower()


def _tails(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
