"""How an image becomes a model's input: `--preprocess`."""

import os
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from requant.samples.repository import read_settings
from requant.support.errors import InputError, unknown_name

PreprocessSource = str | os.PathLike[str] | Callable[[Path], Any]
"""A function takes a file, and gives its feed, or None to skip it."""
_LONGEST_SIDE = 1 << 14
_UNCROPPED_FROM = 384
"""ConvNeXt's processor, which has `crop_pct`, stretches an image of this size or more."""
_PILLOW_FILTERS: tuple[Literal["nearest", "lanczos", "bilinear", "bicubic"], ...] = (
    "nearest",
    "lanczos",
    "bilinear",
    "bicubic",
)


class Preprocess(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Each value is (pixel / divisor - mean) / std, with pixels from 0 to 255."""

    divisor: Annotated[float, msgspec.Meta(gt=0)] = 255.0
    mean: float | tuple[float, ...] = 0.0
    std: float | tuple[float, ...] = 1.0
    channels: Literal["rgb", "bgr"] = "rgb"
    resize: Literal["stretch", "crop", "letterbox"] = "stretch"
    crop_fraction: Annotated[float, msgspec.Meta(ge=0.1, le=1)] = 1.0
    pad: Annotated[int, msgspec.Meta(ge=0, le=255)] = 114
    interpolation: Literal["bilinear", "bicubic", "nearest", "lanczos"] = "bilinear"
    size: int | tuple[int, int] | None = None  # msgspec crashes on a union of bounded integers and a tuple
    """Height and width, for a model that leaves them open."""
    layout: Literal["nchw", "nhwc"] | None = None

    def __post_init__(self) -> None:
        if 0 in (self.std if isinstance(self.std, tuple) else (self.std,)):
            raise ValueError("`std` cannot be zero")
        sides = self.size if isinstance(self.size, tuple) else (self.size,)
        if not all(side is None or 1 <= side <= _LONGEST_SIDE for side in sides):
            raise ValueError(f"`size` must be from 1 to {_LONGEST_SIDE}")


PRESETS = {
    "imagenet": Preprocess(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225), resize="crop", crop_fraction=0.875),
    "unit": Preprocess(),
    "raw": Preprocess(divisor=1.0),
}


class _ImageProcessor(msgspec.Struct):
    """What a preprocessor_config.json says of images."""

    do_resize: bool = True
    size: int | dict[str, int | None] | None = None
    resample: Literal[0, 1, 2, 3] = 2
    do_center_crop: bool | None = None
    crop_size: int | dict[str, int | None] | None = None
    crop_pct: float | None = None
    do_rescale: bool = True
    rescale_factor: Annotated[float, msgspec.Meta(gt=0)] = 1 / 255
    do_normalize: bool | None = None
    image_mean: float | tuple[float, ...] | None = None
    image_std: float | tuple[float, ...] | None = None
    do_flip_channel_order: bool = False


def _sides(size: int | dict[str, int | None] | None) -> tuple[int, int] | None:
    if isinstance(size, dict):
        height, width = (size.get(side) or size.get("shortest_edge") for side in ("height", "width"))
        return (height, width) if height and width else None
    return None if size is None else (size, size)


def _from_image_processor(path: Path) -> Preprocess:
    given = read_settings(path, _ImageProcessor)
    if given.size is None and given.crop_size is None and given.image_mean is None:
        raise InputError(f"{path} says nothing of images", "give `--preprocess imagenet`, or a .toml file")
    resized = _sides(given.size) if given.do_resize else None
    cropped = _sides(given.crop_size) if given.do_center_crop is not False else None
    fraction = 1.0
    if resized and cropped:
        fraction = min(*(inner / outer for inner, outer in zip(cropped, resized, strict=True)), 1.0)
    elif resized and given.crop_pct and min(resized) < _UNCROPPED_FROM:
        fraction = given.crop_pct
    by_short_side = isinstance(given.size, dict) and "shortest_edge" in given.size and not given.crop_pct
    normalized = given.do_normalize is not False
    try:
        return Preprocess(
            divisor=1 / given.rescale_factor if given.do_rescale else 1.0,
            mean=(normalized and given.image_mean) or 0.0,
            std=(normalized and given.image_std) or 1.0,
            channels="bgr" if given.do_flip_channel_order else "rgb",
            resize="crop" if cropped or by_short_side or fraction < 1 else "stretch",
            crop_fraction=fraction,
            interpolation=_PILLOW_FILTERS[given.resample],
            size=cropped or resized,
        )
    except ValueError as error:
        raise InputError(f"cannot use {path}: {error}", "give `--preprocess` a .toml file") from error


def read_preprocess(source: str | os.PathLike[str]) -> Preprocess:
    if (name := os.fspath(source)) in PRESETS:
        return PRESETS[name]
    if Path(name).suffix.lower() == ".json":
        return _from_image_processor(Path(name))
    if Path(name).suffix.lower() != ".toml":
        raise unknown_name("`--preprocess`", name, [*PRESETS, "FILE.toml", "FILE.json", "module:function"])
    try:
        return msgspec.convert(tomllib.loads(Path(name).read_text(encoding="utf-8-sig")), Preprocess)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}", "give the path of a .toml file") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 text", "save it as UTF-8") from error
    except (tomllib.TOMLDecodeError, msgspec.ValidationError) as error:
        keys = ", ".join(Preprocess.__struct_fields__)
        raise InputError(f"cannot use {name}: {error}", f"it is TOML, with the keys {keys}") from error
