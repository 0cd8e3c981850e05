"""The forms in which people have samples, brought to a few that can be read many times."""

import os
import pickle
import re
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from requant.execution.scratch import writing_scratch
from requant.grid import Array
from requant.samples.images import ImageFolder, list_files, list_images
from requant.samples.preprocess import PreprocessSource, read_preprocess
from requant.samples.repository import IMAGE_SETTINGS, TOKENIZER, beside
from requant.samples.texts import TextFile
from requant.support.errors import InputError
from requant.support.importing import imported

UNNAMED = "arr_0"
"""What NumPy calls an array that was saved with no name."""
_FUNCTION = re.compile(r"[\w.]+:\w+")
_FORMS = "give a path, a mapping from input names to arrays, or an iterable of such mappings"


class DataReader(Protocol):
    """ONNX Runtime's CalibrationDataReader."""

    def get_next(self) -> Mapping[str, ArrayLike] | None: ...


SampleSource = str | os.PathLike[str] | Mapping[str, ArrayLike] | Iterable[Any] | DataReader | ImageFolder | TextFile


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


class FileFeeds(Spool):
    """What a function of the user's made of each file in a folder."""

    def __init__(self, path: Path, function: Callable[[Path], Any]) -> None:
        self.path, self.files = path, list[Path]()
        super().__init__(self._converted(function))

    def _converted(self, function: Callable[[Path], Any]) -> Iterator[Any]:
        remedy = "it takes a path, and gives an array, a mapping from input names to arrays, or None to skip the file"
        for file in list_files(self.path):
            try:
                feed = function(file)
            except Exception as error:  # whatever the user's function raises
                raise InputError(f"`--preprocess` failed on {file}: {type(error).__name__}: {error}", remedy) from error
            if feed is not None:
                self.files.append(file)
                yield feed
        if not self.files:
            raise InputError(f"`--preprocess` made no sample of the files in {self.path}", remedy)


Source = Path | Mapping[str, ArrayLike] | Spool | ImageFolder | TextFile


def open_source(source: SampleSource, preprocess: PreprocessSource | None = None, model: object = None) -> Source:
    """If `model` is a path, its repository may say how texts and images become inputs."""
    if isinstance(source, str | os.PathLike):
        return _open_path(Path(source), preprocess, model)
    if preprocess is not None:
        raise InputError("`--preprocess` is for a folder of images", "give one as `--samples`, or leave it out")
    if isinstance(source, Spool | ImageFolder | TextFile):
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


def _open_path(path: Path, preprocess: PreprocessSource | None, model: object) -> Source:
    if path.suffix.lower() == ".txt" and not path.is_dir():
        tokenizer = Path(preprocess) if isinstance(preprocess, str | os.PathLike) else beside(model, TOKENIZER)
        if tokenizer is None:
            remedy = f"put {TOKENIZER} beside the model, or give it as `--preprocess`"
            raise InputError(f"{path} holds text, and there is no tokenizer for it", remedy)
        return TextFile(path, tokenizer)
    if preprocess is None and (sample_files(path) or not list_images(path)[0]):
        return path
    if (preprocess := preprocess or beside(model, IMAGE_SETTINGS)) is None:
        remedy = "give `--preprocess imagenet`, `unit` (0 to 1), `raw` (0 to 255) or a .toml file"
        raise InputError(f"{path} holds images, and nothing says how the model takes them", remedy)
    if isinstance(preprocess, str) and _FUNCTION.fullmatch(preprocess):
        preprocess = imported(preprocess, "function")
    how = preprocess if callable(preprocess) else read_preprocess(preprocess)
    if not path.is_dir():
        raise InputError("`--preprocess` is for a folder of images", "give one as `--samples`, or leave it out")
    if callable(how):
        return FileFeeds(path, how)
    images, strays = list_images(path)
    if not images:
        raise InputError(
            f"{path} holds no images",
            "for other files than JPEG, PNG and the like, give `--preprocess module:function`",
        )
    return ImageFolder(path, images, strays, how)


def open_optional(source: SampleSource | None, preprocess: PreprocessSource | None, model: object) -> Source | None:
    if source is None and preprocess is not None:
        raise InputError("`--preprocess` does nothing without samples", "give a folder of images as `--samples`")
    return None if source is None else open_source(source, preprocess, model)


def sample_files(source: SampleSource | None) -> list[Path]:
    if isinstance(source, ImageFolder | FileFeeds):
        return source.files
    if isinstance(source, TextFile):
        return [source.path, source.tokenizer]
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
