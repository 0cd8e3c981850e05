"""The forms in which people have samples, brought to a few that can be read many times."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from requant.execution.scratch import writing_scratch
from requant.grid import Array
from requant.samples.images import ImageFolder, list_images
from requant.samples.preprocess import PreprocessSource, read_preprocess
from requant.support.errors import InputError

UNNAMED = "arr_0"
"""What NumPy calls an array that was saved with no name."""
_FORMS = "give a path, a mapping from input names to arrays, or an iterable of such mappings"


class DataReader(Protocol):
    """ONNX Runtime's CalibrationDataReader."""

    def get_next(self) -> Mapping[str, ArrayLike] | None: ...


SampleSource = str | os.PathLike[str] | Mapping[str, ArrayLike] | Iterable[Any] | DataReader | ImageFolder


class Spool(Iterable[dict[str, Array]]):
    """Feeds, kept in a temporary file: an iterator gives them once, and may reuse its arrays."""

    def __init__(self, feeds: Iterable[Any]) -> None:
        with writing_scratch():
            self._file, self._starts = tempfile.TemporaryFile(), list[int]()  # noqa: SIM115, as the spool keeps it
        weakref.finalize(self, self._file.close)
        for feed in feeds:
            self._starts.append(self._file.tell())
            named = feed if isinstance(feed, Mapping) else {UNNAMED: feed}
            arrays = {name: as_array(name, data) for name, data in named.items()}
            with writing_scratch():
                pickle.dump(arrays, self._file)
                self._file.flush()
        if not self._starts:
            raise InputError("the iterable holds no samples", "if it was read before, make a new one")

    def __iter__(self) -> Iterator[dict[str, Array]]:
        for start in self._starts:
            self._file.seek(start)
            yield pickle.load(self._file)


Source = Path | Mapping[str, ArrayLike] | Spool | ImageFolder


def open_source(source: SampleSource, preprocess: PreprocessSource | None = None) -> Source:
    if preprocess is not None:
        how = read_preprocess(preprocess)
        if not isinstance(source, str | os.PathLike) or not Path(source).is_dir():
            raise InputError("`--preprocess` is for a folder of images", "give one as `--samples`, or leave it out")
        images, strays = list_images(Path(source))
        if not images:
            raise InputError(f"{source} holds no images", "`--preprocess` is for JPEG, PNG and the like")
        return ImageFolder(Path(source), images, strays, how)
    if isinstance(source, str | os.PathLike):
        if not sample_files(source) and list_images(Path(source))[0]:
            remedy = "give `--preprocess imagenet`, `unit` (0 to 1), `raw` (0 to 255) or a .toml file"
            raise InputError(f"{source} holds images, and nothing says how the model takes them", remedy)
        return Path(source)
    if isinstance(source, Spool | ImageFolder):
        return source
    if isinstance(source, np.ndarray):
        return {UNNAMED: source}
    if isinstance(source, Mapping):
        return _ragged(source) or source
    if hasattr(source, "get_next"):
        getattr(source, "rewind", lambda: None)()  # a quantizer has often read it to its end
        return Spool(iter(source.get_next, None))
    if not isinstance(source, Iterable):
        raise InputError(f"a {type(source).__name__} holds no samples", _FORMS)
    return Spool(source)


def open_optional(source: SampleSource | None, preprocess: PreprocessSource | None) -> Source | None:
    if source is None and preprocess is not None:
        raise InputError("`--preprocess` does nothing without samples", "give a folder of images as `--samples`")
    return None if source is None else open_source(source, preprocess)


def sample_files(source: SampleSource | None) -> list[Path]:
    if isinstance(source, ImageFolder):
        return source.files
    if not isinstance(source, str | os.PathLike):
        return []
    if not Path(source).is_dir():
        return [Path(source)]
    files = sorted(Path(source).iterdir())
    return [file for file in files if file.suffix.lower() in (".npz", ".npy") and file.name[0] != "."]


def as_array(name: str, data: Any) -> Array:
    try:
        return np.asarray(data)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"the samples of `{name}` are no array: {error}", _FORMS) from error


def _ragged(columns: Mapping[str, Any]) -> Spool | None:
    """Lists of arrays that differ in shape, which no one array can hold."""
    lists = {name: rows for name, rows in columns.items() if isinstance(rows, list | tuple)}
    if all(len({as_array(name, row).shape for row in rows}) < 2 for name, rows in lists.items()):
        return None
    counts = {name: len(rows) if hasattr(rows, "__len__") else 1 for name, rows in columns.items()}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{count} of `{name}`" for name, count in counts.items())
        raise InputError(f"the inputs have different numbers of samples: {listed}", _FORMS)
    return Spool(dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
