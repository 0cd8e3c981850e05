"""The user's sample inputs, read from disk one sample at a time."""

import collections
import contextlib
import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from requant.errors import InputError
from requant.graph.interface import fed_inputs
from requant.graph.limits import MOST_ELEMENTS
from requant.graph.nodes import dims, name_of
from requant.grid import Array
from requant.runtimes.session import Feed

SampleSource = str | os.PathLike[str] | Mapping[str, ArrayLike]
_Column = tuple[tuple[int, ...], Callable[[int], Array]]
"""The shape of one input's array, and a function that reads its next so many elements."""

_DAMAGE = (
    ValueError,
    EOFError,
    RuntimeError,
    SyntaxError,
    TypeError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)
_FORMAT = "samples are an .npz with one array per input, or a folder of them; axis 0 counts samples"


class Samples(Iterable[Feed]):
    """Can be iterated many times. All are read once at the start, so that a bad one is refused before any work."""

    def __init__(self, source: SampleSource, model: ir.Model) -> None:
        self._inputs = {name_of(value): value for value in fed_inputs(model)}
        self._parts: Sequence[Path | Mapping[str, ArrayLike]]
        self._parts = [source] if isinstance(source, Mapping) else sample_files(source)
        self._count = 0
        for part in self._parts:
            with self._open(part) as columns:
                self._count += self._layout(columns)[0]
        if not self._count:
            raise InputError(f"{'the mapping' if isinstance(source, Mapping) else source} holds no samples", _FORMAT)
        collections.deque(self, maxlen=0)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Feed]:
        for part in self._parts:
            with self._open(part) as columns:
                count, shapes = self._layout(columns)
                for _ in range(count):
                    arrays = {name: columns[name][1](math.prod(shape)).reshape(shape) for name, shape in shapes.items()}
                    yield {name: _converted(array, self._inputs[name]) for name, array in arrays.items()}

    def spread(self, count: int) -> list[Feed]:
        """One sample from each of `count` stretches of the file: its first, unless that is blank."""
        chosen: dict[int, Feed] = {}
        for position, feed in enumerate(self):
            stretch = position * count // len(self)
            if stretch not in chosen or _is_blank(chosen[stretch]):
                chosen[stretch] = feed
        return list(chosen.values())

    @contextlib.contextmanager
    def _open(self, part: Path | Mapping[str, ArrayLike]) -> Iterator[dict[str, _Column]]:
        if not isinstance(part, Path):
            yield {name: _in_memory(np.asarray(array)) for name, array in part.items()}
            return
        try:
            with contextlib.ExitStack() as stack:
                if zipfile.is_zipfile(part):
                    archive = stack.enter_context(zipfile.ZipFile(part))
                    members = {name.removesuffix(".npy"): name for name in archive.namelist()}
                    yield {name: _streamed(stack.enter_context(archive.open(at))) for name, at in members.items()}
                else:
                    yield {"arr_0": _streamed(stack.enter_context(part.open("rb")))}
        except OSError as error:
            raise InputError(f"cannot read the samples {part}: {error.strerror or error}", _FORMAT) from error
        except _DAMAGE as error:
            raise InputError(f"{part} does not hold whole arrays of numbers: {error}", _FORMAT) from error

    def _layout(self, columns: dict[str, _Column]) -> tuple[int, dict[str, tuple[int, ...]]]:
        """How many samples there are, and the shape of each input in one."""
        if list(columns) == ["arr_0"] and len(self._inputs) == 1:
            columns[next(iter(self._inputs))] = columns.pop("arr_0")
        if missing := [name for name in self._inputs if name not in columns]:
            have = ", ".join(f"`{name}`" for name in columns) or "nothing"
            raise InputError(f"the samples have no array for the input `{missing[0]}`; they have {have}", _FORMAT)
        layouts = {name: _sample_layout(columns[name][0], value) for name, value in self._inputs.items()}
        if len({count for count, _ in layouts.values()}) > 1:
            counts = ", ".join(f"{count} of `{name}`" for name, (count, _) in layouts.items())
            raise InputError(f"the inputs have different numbers of samples: {counts}", _FORMAT)
        return max((count for count, _ in layouts.values()), default=1), {n: s for n, (_, s) in layouts.items()}


def sample_files(source: SampleSource | None) -> list[Path]:
    if source is None or isinstance(source, Mapping):
        return []
    if not Path(source).is_dir():
        return [Path(source)]
    files = sorted(Path(source).iterdir())
    return [file for file in files if file.suffix.lower() in (".npz", ".npy") and file.name[0] != "."]


def _is_blank(feed: Feed) -> bool:
    return all((array == array.flat[0]).all() for array in feed.values() if array.size)


def _in_memory(array: Array) -> _Column:
    flat, position = array.ravel(), 0

    def take(count: int) -> Array:
        nonlocal position
        position += count
        return flat[position - count : position]

    return array.shape, take


def _streamed(stream: IO[bytes]) -> _Column:
    npy = np.lib.format
    header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, column_major, dtype = header(stream)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which requant never loads")

    if min(shape, default=0) < 0 or math.prod(shape) > MOST_ELEMENTS:
        raise ValueError(f"it declares the shape {list(shape)}")

    def take(count: int) -> Array:
        return np.frombuffer(stream.read(count * dtype.itemsize), dtype, count)

    return _in_memory(take(math.prod(shape)).reshape(shape, order="F")) if column_major else (shape, take)


def _sample_layout(shape: tuple[int, ...], value: ir.Value) -> tuple[int, tuple[int, ...]]:
    declared = dims(value)
    count, sample = (shape[0], shape[1:]) if shape else (1, ())
    if declared and len(shape) == len(declared):
        batch = declared[0] or 1
        count, sample = (shape[0] // batch, (batch, *sample)) if shape[0] % batch == 0 else (1, shape)
    if declared is not None and (
        len(sample) != len(declared) or any(d not in (None, s) for d, s in zip(declared, sample, strict=True))
    ):
        message = f"the samples of `{value.name}` have the shape {list(shape)}, but the input is {value.shape}"
        raise InputError(message, "axis 0 counts samples, as an extra axis or as the batch axis")
    return count, sample


def _converted(array: Array, value: ir.Value) -> Array:
    dtype = array.dtype if value.dtype is None else value.dtype.numpy()
    if dtype.kind == "O":
        return array.astype(dtype)
    if array.dtype.kind not in "biuf":
        raise InputError(f"the samples of `{value.name}` are {array.dtype}, but the input is {dtype}", "save numbers")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    if not np.isfinite(array).all() or not np.isfinite(converted).all():
        raise InputError(f"the samples of `{value.name}` hold NaN or infinity as {dtype}", "remove those samples")
    if dtype.kind in "biu" and (converted != array).any():
        message = f"the samples of `{value.name}` are {array.dtype}, with values that the input's {dtype} cannot hold"
        raise InputError(message, f"save them as {dtype}")
    return converted
