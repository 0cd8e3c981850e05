"""Turn a file into a ModelProto, or say what the file is instead."""

import os
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from requant.graph.limits import MOST_NESTING
from requant.support.errors import InputError

_LARGEST_FILE = 2**31
_CONVERT = "convert it to ONNX first"
_FROM_SOURCE = "give the ONNX model that it was made from; `eval`, `bench` and `verify` take the library itself"
_SIGNATURES = (
    (0, b"version https://git-lfs", "a Git LFS pointer", "run `git lfs pull` to fetch the file itself"),
    (4, b"TFL3", "a TFLite model", f"{_CONVERT}, with tf2onnx for instance"),
    (4, b"CIR0", "a Circle model", "give the ONNX model that it was made from"),
    (4, b"ORTM", "an ONNX Runtime .ort file", "give the ONNX model that it was made from"),
    (0, b"PK\x03\x04", "a zip archive, as PyTorch and NumPy write", "export the model with `torch.onnx.export`"),
    (0, b"\x80", "a pickle, which requant never loads", "export the model with `torch.onnx.export`"),
    *((0, mark, "a compiled library", _FROM_SOURCE) for mark in (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"MZ")),
    (0, b"GGUF", "a GGUF model", _CONVERT),
    (0, b"\x89HDF", "an HDF5 file, as Keras writes", _CONVERT),
    (0, b"\x1f\x8b", "a gzip archive", "unpack it"),
    (0, b"<!doctype html", "a web page", "download the raw file, and not the page that shows it"),
    (8, b'{"', "a safetensors file, which holds weights but no graph", "export the model to ONNX"),
)


def refuse_other_formats(path: Path) -> None:
    with path.open("rb") as stream:
        head = stream.read(64)
    for offset, signature, kind, remedy in _SIGNATURES:
        if head[offset:].lower().startswith(signature.lower()):
            raise InputError(f"{path} is {kind}", remedy)


def may_have_external_data(path: Path) -> bool:
    """Far quicker than a load. Every external tensor has this key."""
    return (
        not path.is_file()
        or path.stat().st_size >= _LARGEST_FILE
        or not os.access(path, os.R_OK)
        or b"location" in path.read_bytes()
    )


def parse(path: Path) -> onnx.ModelProto:
    try:
        if path.is_dir():
            inside = min(path.glob("*.onnx"), default=None)
            raise InputError(f"{path} is a folder", f"give the path of {inside or 'an .onnx file'}")
        if not (size := path.stat().st_size):
            raise InputError(f"{path} is empty", "export or copy it again")
        refuse_other_formats(path)
        if size >= _LARGEST_FILE:
            raise InputError(f"{path} is over 2 GB, which no ONNX file can be", "save it with external data")
        return onnx.load_model_from_string(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}", "give the path of an .onnx file") from error
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise InputError(f"{path} nests graphs over {MOST_NESTING} deep", "flatten its control flow") from error
        raise InputError(f"{path} is not an ONNX model, or is cut short", "export or copy it again") from error
