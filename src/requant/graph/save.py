"""Write files so that a failure at any moment leaves either the old output or the new one."""

import contextlib
import glob
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import onnx_ir as ir

from requant.errors import InputError
from requant.graph.constants import read
from requant.graph.nodes import name_of

INLINE_LIMIT = 1_800_000_000
"""Protocol buffers hold at most 2 GB."""
_EXTERNAL_FROM = 1024
_PAGE = 4096
_CHUNK = 1 << 24
_DIGEST_LENGTH = 10


def check_destination(path: Path) -> None:
    """Replacing a folder or a device would destroy it."""
    if os.path.exists(path) and not os.path.isfile(path):  # noqa: PTH110, PTH113, as these never raise
        raise InputError(f"cannot write {path}: it is not a regular file", "give the name of a file")


@contextlib.contextmanager
def _scratch_beside(path: Path) -> Iterator[tuple[BinaryIO, Path]]:
    check_destination(path)
    scratch = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.tmp")
    try:
        with scratch.open("xb") as stream:
            yield stream, scratch
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}", "check the folder and its free space") from error
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


def _commit(stream: BinaryIO, scratch: Path, path: Path) -> None:
    stream.flush()
    os.fsync(stream.fileno())
    stream.close()
    if path.exists():
        shutil.copymode(path, scratch)
    scratch.replace(path)


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    with _scratch_beside(Path(path).absolute()) as (stream, scratch):
        stream.write(data)
        _commit(stream, scratch, Path(path))


def weight_bytes(model: ir.Model) -> int:
    return sum(tensor.nbytes for _, tensor in _initializers(model))


def serialize(model: ir.Model) -> bytes:
    """The model with all of its weights inline."""
    if any(isinstance(tensor, ir.ExternalTensor) for _, tensor in _initializers(model)):
        model = model.clone()
        for value, tensor in _initializers(model):
            value.const_value = inlined(tensor)
    return _serialize_as_is(model)


def _serialize_as_is(model: ir.Model) -> bytes:
    try:
        return bytes(ir.serde.serialize_model(model).SerializeToString(deterministic=True))
    except ir.serde.SerdeError as error:  # it wraps whatever computing a lazy tensor raised
        cause: BaseException = error
        while cause.__cause__ is not None and not isinstance(cause, InputError):
            cause = cause.__cause__
        raise cause from None


def inlined(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    return ir.LazyTensor(lambda: ir.Tensor(read(tensor)), tensor.dtype, tensor.shape, name=tensor.name)


def save(model: ir.Model, path: str | os.PathLike[str]) -> None:
    """Weights go to a file beside the model if they came from one, or if they do not fit inline."""
    file = Path(path).absolute()
    sources = model.meta.get("data_files", frozenset())
    pattern = f"{glob.escape(file.name)}.{'[0-9a-f]' * _DIGEST_LENGTH}.data"
    earlier, data = set(file.parent.glob(pattern)), None
    if sources or weight_bytes(model) > INLINE_LIMIT:
        model = model.clone()
        data = _move_weights_out(model, file)
    try:
        write_atomically(file, serialize(model) if data is None else _serialize_as_is(model))
    except InputError:
        if data is not None and data not in earlier:
            data.unlink()
        raise
    for stale in earlier:
        if stale != data and stale.resolve() not in sources:
            stale.unlink(missing_ok=True)


def _initializers(model: ir.Model) -> list[tuple[ir.Value, ir.TensorProtocol]]:
    values = (value for graph in model.graphs() for value in graph.initializers.values())
    return [(value, value.const_value) for value in values if value.const_value is not None]


def _chunks(tensor: ir.TensorProtocol) -> Iterator[bytes]:
    if not isinstance(tensor, ir.ExternalTensor):
        yield tensor.tobytes()
        return
    for start in range(0, tensor.nbytes, _CHUNK):
        place = ((tensor.offset or 0) + start, size := min(_CHUNK, tensor.nbytes - start), ir.DataType.UINT8)
        part = ir.ExternalTensor(
            tensor.location, *place, shape=ir.Shape([size]), name=tensor.name, base_dir=tensor.base_dir
        )
        yield read(part).tobytes()


def _move_weights_out(model: ir.Model, file: Path) -> Path | None:
    """Two files cannot be replaced at once, so the data file is named after its contents and the old one stays
    until the model that reads it is gone."""
    digest, placed = hashlib.sha256(), []
    with _scratch_beside(file) as (stream, scratch):
        for value, tensor in _initializers(model):
            if tensor.nbytes < _EXTERNAL_FROM or tensor.dtype == ir.DataType.STRING:
                value.const_value = inlined(tensor)
                continue
            stream.write(bytes(-stream.tell() % (_PAGE if tensor.nbytes >= 16 * _PAGE else 64)))
            placed.append((value, tensor, stream.tell()))
            digest.update(tensor.nbytes.to_bytes(8, "little"))
            for chunk in _chunks(tensor):
                digest.update(chunk)
                stream.write(chunk)
        if not placed:
            return None
        data = file.with_name(f"{file.name}.{digest.hexdigest()[:_DIGEST_LENGTH]}.data")
        _commit(stream, scratch, data)
    for value, tensor, offset in placed:
        place = (data.name, offset, tensor.nbytes, tensor.dtype)
        value.const_value = ir.ExternalTensor(*place, shape=ir.Shape(tensor.shape.numpy()), name=name_of(value))
    return data
