"""The files that a Hugging Face repository keeps beside its models."""

import os
from pathlib import Path
from typing import TypeVar

import msgspec

from requant.support.errors import InputError

T = TypeVar("T")
TOKENIZER, IMAGE_SETTINGS = "tokenizer.json", "preprocessor_config.json"


def beside(model: object, name: str) -> Path | None:
    """In the model's folder, or in the one above, since repositories keep their models in `onnx/`."""
    folders = Path(model).absolute().parents[:2] if isinstance(model, str | os.PathLike) else ()
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def read_settings(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=kind, strict=False)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}", "check the path") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text", "save it as UTF-8") from error
    except msgspec.DecodeError as error:
        raise InputError(f"cannot use {path}: {error}", "copy it from the model's repository again") from error
