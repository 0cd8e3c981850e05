"""A folder of images as samples."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from requant.execution.session import require
from requant.graph.nodes import dims
from requant.grid import Array
from requant.samples.preprocess import Preprocess
from requant.support.errors import InputError

_SUFFIXES = frozenset(".jpg .jpeg .jpe .jfif .png .bmp .webp .gif .tif .tiff .ppm .pgm".split())
_CHANNELS = (1, 3, 4)
_MOST_PIXELS = 1 << 28
_OVERSHOOT = 0.1


def list_files(folder: Path) -> list[Path]:
    """All under a folder that are not hidden, in the order of their paths."""
    files, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        seen.add(Path(parent).resolve())
        shown = (name for name in folders if not name.startswith((".", "__MACOSX")))
        folders[:] = [name for name in shown if Path(parent, name).resolve() not in seen]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(files)


def list_images(folder: Path) -> tuple[list[Path], list[Path]]:
    """The images under a folder, and its other files."""
    files = list_files(folder)
    return [f for f in files if f.suffix.lower() in _SUFFIXES], [f for f in files if f.suffix.lower() not in _SUFFIXES]


@dataclass(frozen=True)
class ImageFolder:
    path: Path
    files: list[Path]
    strays: list[Path]
    preprocess: Preprocess


class ImageInput:
    """Makes of image files what one input of a model takes."""

    def __init__(self, value: ir.Value, preprocess: Preprocess) -> None:
        sizes, self._how = dims(value) or [None] * 4, preprocess
        if len(sizes) not in (3, 4):
            message = f"the input `{value.name}` is {value.shape}, which is no image"
            raise InputError(message, "give its samples as an .npz")
        sizes = [size if size and size > 0 else None for size in sizes]
        self._batched, self.batch = len(sizes) == 4, sizes[0] or 1 if len(sizes) == 4 else 1
        self._channels_last = _has_channels_last(value, sizes[-3:], preprocess)
        channels, height, width = (sizes[-1], *sizes[-3:-1]) if self._channels_last else sizes[-3:]
        self._channels = channels or 3
        given = (preprocess.size,) * 2 if not isinstance(preprocess.size, tuple) else preprocess.size
        if any(own and size and own != size for own, size in zip((height, width), given, strict=True)):
            message = f"`size` is {preprocess.size}, but the input `{value.name}` is {value.shape}"
            raise InputError(message, "leave `size` out, as the model states it")
        self._height, self._width = height or given[0], width or given[1]
        if self._channels not in _CHANNELS:
            message = f"the input `{value.name}` has {self._channels} channels, and images have 1, 3 or 4"
            raise InputError(message, "check `layout`, or give its samples as an .npz")
        for key, entries in (("mean", preprocess.mean), ("std", preprocess.std)):
            if np.size(entries) not in (1, self._channels):
                message = f"`{key}` has {np.size(entries)} values, but `{value.name}` has {self._channels} channels"
                raise InputError(message, "give `--preprocess unit`, or a .toml file with one value for each")

    def read(self, files: list[Path]) -> Array:
        """One batch. A short one is filled up with its last image."""
        how, images = self._how, [self._pixels(file) for file in files]
        if len({image.shape for image in images}) > 1:
            raise InputError(f"{files[0]} and the images of its batch differ in size", "give `size` in a .toml file")
        pixels = np.stack(images + images[-1:] * (self.batch - len(images)))
        if how.channels == "bgr" and self._channels > 1:
            pixels = pixels[..., [2, 1, 0, 3][: self._channels]]
        values = (pixels / how.divisor - np.array(how.mean)) / np.array(how.std)
        values = values if self._channels_last else values.transpose(0, 3, 1, 2)
        return np.ascontiguousarray(values if self._batched else values[0])

    def _pixels(self, file: Path) -> Array:
        pillow, operations = require("PIL.Image", "images"), require("PIL.ImageOps", "images")
        try:
            with _large_images(pillow), pillow.open(file) as opened:
                image = operations.exif_transpose(opened)
        except (OSError, SyntaxError, ValueError, pillow.DecompressionBombError) as error:
            raise InputError(f"cannot read the image {file}: {error}", "remove it, or copy it again") from error
        if image.mode.startswith("I"):  # 16 bits, which `convert` would clip
            image = pillow.fromarray(np.rint(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
        elif image.mode == "F":
            image = pillow.fromarray(_as_bytes(np.asarray(image), file))
        elif image.mode == "P":
            image = image.convert("RGBA")
        image = self._resized(image.convert({1: "L", 3: "RGB", 4: "RGBA"}[self._channels]), pillow, operations)
        return np.asarray(image).reshape(image.height, image.width, self._channels)

    def _resized(self, image: Any, pillow: Any, operations: Any) -> Any:
        how, size = self._how, (self._width or image.width, self._height or image.height)
        method = pillow.Resampling[how.interpolation.upper()]
        if image.size == size:  # it was cropped already
            return image
        if how.resize == "letterbox":
            return operations.pad(image, size, method, (how.pad,) * self._channels)
        if how.resize == "stretch":
            return image.resize(size, method)
        zoom = max(int(side / how.crop_fraction) / own for side, own in zip(size, image.size, strict=True))
        image = image.resize(tuple(int(own * zoom + 1e-6) for own in image.size), method)
        left, top = (round((own - side) / 2) for side, own in zip(size, image.size, strict=True))
        return image.crop((left, top, left + size[0], top + size[1]))


@contextlib.contextmanager
def _large_images(pillow: Any) -> Iterator[None]:
    """Pillow takes a photo of 200 megapixels for an attack."""
    limit, pillow.MAX_IMAGE_PIXELS = pillow.MAX_IMAGE_PIXELS, _MOST_PIXELS
    try:
        yield
    finally:
        pillow.MAX_IMAGE_PIXELS = limit


def _as_bytes(floats: Array, file: Path) -> Array:
    """Float pixels run from 0 to 1, or from 0 to 255. Resampling overshoots either a little."""
    for top in (1, 255):
        if -_OVERSHOOT * top <= floats.min() and floats.max() <= (1 + _OVERSHOOT) * top:
            return np.asarray(np.rint(floats * (255 / top)).clip(0, 255), np.uint8)
    message = f"the image {file} holds floats from {floats.min():g} to {floats.max():g}, and not from 0 to 1 or 255"
    raise InputError(message, "convert it yourself with `--preprocess module:function`")


def _has_channels_last(value: ir.Value, sizes: list[int | None], preprocess: Preprocess) -> bool:
    if preprocess.layout is not None:
        return preprocess.layout == "nhwc"
    if sizes[0] in _CHANNELS or sizes[-1] in _CHANNELS:
        return sizes[0] not in _CHANNELS
    message = f"cannot tell which axis of the input `{value.name}`, {value.shape}, holds the channels"
    raise InputError(message, 'fix its shape with `--input-shape`, or give `layout = "nchw"` in a .toml file')
