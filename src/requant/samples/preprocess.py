"""How an image becomes a model's input: `--preprocess`."""

import os
import tomllib
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from requant.support.errors import InputError, unknown_name

PreprocessSource = str | os.PathLike[str]
_LONGEST_SIDE = 1 << 14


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


def read_preprocess(source: PreprocessSource) -> Preprocess:
    if (name := os.fspath(source)) in PRESETS:
        return PRESETS[name]
    if Path(name).suffix.lower() != ".toml":
        raise unknown_name("`--preprocess`", name, [*PRESETS, "FILE.toml"])
    try:
        return msgspec.convert(tomllib.loads(Path(name).read_text(encoding="utf-8-sig")), Preprocess)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}", "give the path of a .toml file") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 text", "save it as UTF-8") from error
    except (tomllib.TOMLDecodeError, msgspec.ValidationError) as error:
        keys = ", ".join(Preprocess.__struct_fields__)
        raise InputError(f"cannot use {name}: {error}", f"it is TOML, with the keys {keys}") from error
