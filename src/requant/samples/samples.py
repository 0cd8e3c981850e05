"""The user's sample inputs, read from disk one sample at a time."""

import collections
import contextlib
import copy
import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from requant.decoders.states import is_declared, likely_output
from requant.execution.session import Feed
from requant.graph.interface import fed_inputs
from requant.graph.limits import MOST_ELEMENTS
from requant.graph.nodes import dims, fits, name_of, rank, readers, static_shape
from requant.grid import Array
from requant.ops import rule_of
from requant.record import Finding
from requant.samples.images import ImageFolder, ImageInput
from requant.samples.input_ranges import misfit_inputs
from requant.samples.sources import UNNAMED, FileFeeds, SampleSource, Spool, as_array, open_source, sample_files
from requant.samples.streams import States, Stream
from requant.samples.texts import TextFile
from requant.support.errors import InputError

__all__ = ["Extreme", "SampleSource", "Samples"]

_FEW = 8
_Column = tuple[tuple[int, ...], Callable[[int], Array]]
"""The shape of one input's array, and a function that reads its next so many elements."""
_UNREAD: _Column = ((), np.zeros)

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


class Extreme(NamedTuple):
    """An input unlike the samples, which the model may still meet."""

    use: str
    feed: Feed


class Samples(Iterable[Feed]):
    """Can be iterated many times. Unless they are `lazy`, all are read once at the start, so that a bad one is
    refused before any work.

    Those that leave out a model's state are a stream, whose feeds have the state that the model gave."""

    extremes: Sequence[Extreme] = ()
    """Measured scales must hold these too."""

    def __init__(self, source: SampleSource, model: ir.Model, *, lazy: bool = False) -> None:
        self._inputs = {name_of(value): value for value in fed_inputs(model)}
        self._graph, self._states = model.graph, States(model)
        self._frames = [name for name in self._inputs if name not in self._states.places]
        self._starts: set[int] = set()
        self._stream: Stream | None = None
        source, left_out = open_source(source), False
        self.source = source = Spool(source.feeds(model)) if isinstance(source, TextFile) else source
        self._parts: Iterable[Path | Mapping[str, ArrayLike]] = ()
        if isinstance(source, ImageFolder):
            if len(self._frames) != 1:
                message = f"images fill one input, and the model has {len(self._frames)}"
                raise InputError(message, "give an .npz with one array per input")
            self._image = ImageInput(self._inputs[self._frames[0]], source.preprocess)
            count, left_out = math.ceil(len(source.files) / self._image.batch), bool(self._states)
        else:
            in_memory = [source] if isinstance(source, Mapping) else None
            self._parts, count = source if isinstance(source, Spool) else in_memory or sample_files(source), 0
            for part in self._parts:
                with self._open(part) as columns:
                    own, shapes, once = self._layout(columns)
                self._starts.update([count] * (own > 1))  # a file of many frames is a recording
                count, left_out = count + own, left_out or bool(once) or len(shapes) < len(self._inputs)
        if not count:
            raise InputError(f"{source if isinstance(source, Path) else 'the mapping'} holds no samples", _FORMAT)
        self.positions: Sequence[int] = range(count)
        """Where in the source each sample is."""
        self._count = count
        if left_out or (any(map(is_declared, self._inputs.values())) and self._has_blank_state()):
            self._stream = self._stream_of(model)
        if not lazy:
            collections.deque(self, maxlen=0)

    def __len__(self) -> int:
        return len(self.positions)

    def __iter__(self) -> Iterator[Feed]:
        return self._given(self.positions) if self._stream is None else self._stream.frames(self.positions)

    def with_states_fed_back(self, model: ir.Model) -> "Samples":
        """With the states that this version of the model gives, unless the samples hold real ones."""
        if self._stream is None and not self._has_blank_state():
            return self
        streamed = copy.copy(self)
        streamed._stream = self._stream_of(model)
        return streamed

    def only(self, positions: Iterable[int]) -> "Samples":
        """The samples at these positions in the source."""
        subset = copy.copy(self)
        subset.positions = sorted(positions)
        return subset

    def at_most(self, count: int) -> "Samples":
        """From across all of them."""
        return self.only({self.positions[min(-(-step * len(self) // count), len(self) - 1)] for step in range(count)})

    def spread(self, count: int) -> list[Feed]:
        """One sample from each of `count` stretches of the file: its first, unless that is blank."""
        if not any(map(_is_blank, firsts := list(self.at_most(count)))):
            return firsts
        chosen: dict[int, Feed] = {}
        for position, feed in enumerate(self):
            stretch = position * count // len(self)
            if stretch not in chosen or _is_blank(chosen[stretch]):
                chosen[stretch] = feed
        return list(chosen.values())

    def of_each_shape(self, most: int) -> list[Feed]:
        """The first sample of each shape, in their order. Of too many shapes, some from the smallest to the largest."""
        fixed = all(static_shape(value) is not None for value in self._inputs.values())
        if fixed or self._stream or isinstance(self.source, ImageFolder):
            return [next(iter(self))]
        firsts: dict[tuple[tuple[int, ...], ...], int] = {}
        for position, arrays in zip(self.positions, self._arrays(self.positions), strict=True):
            firsts.setdefault(tuple(array.shape for array in arrays.values()), position)
        by_size = sorted(firsts, key=lambda shapes: sum(map(math.prod, shapes)))
        places = np.linspace(0, len(by_size) - 1, min(most, len(by_size))).round().astype(int)
        return list(self.only(firsts[by_size[place]] for place in places))

    def files_of(self, position: int) -> list[Path]:
        """The images of a sample. The last sample may have fewer than its batch has rows."""
        if not isinstance(self.source, ImageFolder):
            return []
        return self.source.files[position * self._image.batch : (position + 1) * self._image.batch]

    def findings(self, labels: object = None) -> Iterator[Finding]:
        """What is odd about them. The file of `labels` may lie among the images."""
        images = self.source if isinstance(self.source, ImageFolder) else None
        own = Path(labels).resolve() if isinstance(labels, str | os.PathLike) else None
        if images and (strays := [file for file in images.strays if file.resolve() != own]):
            names = ", ".join(f"`{file.relative_to(images.path)}`" for file in strays[:3])
            message = f"skipped {len(strays)} of the files among the samples, which are no images"
            yield Finding("skipped-files", "note", message, notes=(names + (" and more" if len(strays) > 3 else ""),))
        yield from misfit_inputs(self._inputs.values(), self.at_most(_FEW), images=images is not None)

    def _given(self, positions: Sequence[int]) -> Iterator[Feed]:
        for arrays in self._images(positions) if isinstance(self.source, ImageFolder) else self._arrays(positions):
            yield {name: _converted(array, self._inputs[name]) for name, array in arrays.items()}

    def _stream_of(self, model: ir.Model) -> Stream:
        return Stream(model, self._states, lambda: self._given(range(self._count)), self._starts)

    def _has_blank_state(self) -> bool:
        """Whether a state is the same in all samples, as the zeros are that a stream starts with."""
        feeds = self._given(range(self._count))
        first, names = next(feeds) if self._states else {}, list(self._states.places)
        for feed in feeds if names else ():
            if not (names := [name for name in names if np.array_equal(feed[name], first[name])]):
                break
        return bool(names)

    def _images(self, positions: Sequence[int]) -> Iterator[dict[str, Array]]:
        value = self._inputs[name := self._frames[0]]
        for position in positions:
            array = self._image.read(self.files_of(position))
            if (
                value.dtype is not None
                and value.dtype.is_integer()
                and (array != array.astype(value.dtype.numpy())).any()
            ):
                message = f"the input `{name}` is {value.dtype.numpy()}, which cannot hold the preprocessed images"
                raise InputError(message, "`--preprocess raw` gives pixels from 0 to 255")
            yield {name: array}

    def _arrays(self, positions: Sequence[int]) -> Iterator[dict[str, Array]]:
        wanted, position = set(positions), 0
        for part in self._parts:
            with self._open(part) as columns:
                count, shapes, once = self._layout(columns)
                for _ in range(count):
                    arrays = {name: columns[name][1](math.prod(shape)).reshape(shape) for name, shape in shapes.items()}
                    shapes = {name: shape for name, shape in shapes.items() if name not in once}
                    if position in wanted:
                        yield arrays
                    if (position := position + 1) > positions[-1]:
                        return

    @contextlib.contextmanager
    def _open(self, part: Path | Mapping[str, ArrayLike]) -> Iterator[dict[str, _Column]]:
        """Arrays that are no inputs, such as the names of files, are passed over unread."""
        wanted = {UNNAMED, *self._inputs}
        if not isinstance(part, Path):
            yield {
                name: _in_memory(as_array(name, array)) if name in wanted else _UNREAD for name, array in part.items()
            }
            return
        try:
            with contextlib.ExitStack() as stack:
                if zipfile.is_zipfile(part):
                    archive = stack.enter_context(zipfile.ZipFile(part))
                    members = {name.removesuffix(".npy"): name for name in archive.namelist()}
                    yield {
                        name: _streamed(stack.enter_context(archive.open(at))) if name in wanted else _UNREAD
                        for name, at in members.items()
                    }
                else:
                    yield {UNNAMED: _streamed(stack.enter_context(part.open("rb")))}
        except OSError as error:
            raise InputError(f"cannot read the samples {part}: {error.strerror or error}", _FORMAT) from error
        except _DAMAGE as error:
            raise InputError(f"{part} does not hold whole arrays of numbers: {error}", _FORMAT) from error

    def _layout(self, columns: dict[str, _Column]) -> tuple[int, dict[str, tuple[int, ...]], list[str]]:
        """How many samples there are, the shape of each input in one, and the states that only the first one has."""
        if list(columns) == [UNNAMED] and len(self._frames) == 1:
            columns[self._frames[0]] = columns.pop(UNNAMED)
        if missing := [name for name in self._frames if name not in columns]:
            have = ", ".join(f"`{name}`" for name in columns) or "nothing"
            output = likely_output(self._graph, self._inputs[missing[0]]) if self._frames[len(missing) :] else None
            advice = f"; if it is fed back, give `--state {missing[0]}={output.name}`" if output else ""
            message = f"the samples have no array for the input `{missing[0]}`; they have {have}"
            raise InputError(message, _FORMAT + advice)
        inputs = {name: value for name, value in self._inputs.items() if name in columns}
        shapes = {name: columns[name][0] for name in inputs}
        if isinstance(self.source, FileFeeds):  # a file is one sample, so its batch axis may be left out
            shapes = {n: (1,) * (len(shape) + 1 == rank(self._inputs[n])) + shape for n, shape in shapes.items()}
        if isinstance(self.source, Spool) and all(v.shape is None or fits(v, shapes[n]) for n, v in inputs.items()):
            return 1, shapes, []  # a feed is one run, whatever its batch
        layouts = {name: _sample_layout(columns[name][0], value) for name, value in inputs.items()}
        most = max((count for count, _ in layouts.values()), default=1)
        once = [name for name in self._states.places if name in layouts and layouts[name][0] == 1 < most]
        if any(count != most for name, (count, _) in layouts.items() if name not in once):
            counts = ", ".join(f"{count} of `{name}`" for name, (count, _) in layouts.items())
            raise InputError(f"the inputs have different numbers of samples: {counts}", _FORMAT)
        return most, {name: shape for name, (_, shape) in layouts.items()}, once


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


def _may_be_mask(value: ir.Value) -> bool:
    """Minus infinity hides a score that it is added to. In any other input it would only make NaN."""
    return bool(value.uses()) and all(
        node.op_type in ("Add", "Equal", "Max")
        or "Attention" in node.op_type
        or ((rule_of(node).commutes or node.op_type == "Cast") and all(map(_may_be_mask, node.outputs)))
        for node in readers(value)
    )


def _converted(array: Array, value: ir.Value) -> Array:
    dtype = array.dtype if value.dtype is None else value.dtype.numpy()
    if dtype.kind == "O":
        return array.astype(dtype)
    if array.dtype.kind not in "biuf":
        raise InputError(f"the samples of `{value.name}` are {array.dtype}, but the input is {dtype}", "save numbers")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    odd = ~(np.isfinite(array) & np.isfinite(converted))
    if odd.any() and not (np.isneginf(converted[odd].astype(np.float32)).all() and _may_be_mask(value)):
        raise InputError(f"the samples of `{value.name}` hold NaN or infinity as {dtype}", "remove those samples")
    if dtype.kind in "biu" and (converted != array).any():
        message = f"the samples of `{value.name}` are {array.dtype}, with values that the input's {dtype} cannot hold"
        raise InputError(message, f"save them as {dtype}")
    return converted
