"""Write files so that a failure at any moment leaves either the old output or the new one."""

import contextlib
import glob
import hashlib
import os
import secrets
import shutil
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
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
_SAVING = threading.Lock()


def check_destination(path: Path, in_use: Iterable[Path | None] = ()) -> None:
    """Replacing a folder, a device or a file that is in use would destroy it."""
    if any(other is not None and _same_file(other, path) for other in in_use):
        raise InputError(f"this would overwrite {path}, which the command also uses", "give it another name")
    if os.path.exists(path) and not os.path.isfile(path):  # noqa: PTH110, PTH113, as these never raise
        raise InputError(f"cannot write {path}: it is not a regular file", "give the name of a file")


def _same_file(first: Path, second: Path) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return first.samefile(second)
    return os.path.realpath(first) == os.path.realpath(second)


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
    with _one_writer_in(file.parent):
        _save(model, file)


@contextlib.contextmanager
def _one_writer_in(folder: Path) -> Iterator[None]:
    """Each save removes the data files of earlier ones, and would remove those of a save that runs beside it."""
    with contextlib.ExitStack() as stack:
        if sys.platform == "win32":
            stack.enter_context(_SAVING)
        else:
            import fcntl

            with contextlib.suppress(OSError):  # the write will name the cause, if there is one
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _save(model: ir.Model, file: Path) -> None:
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
    digest = hashlib.sha256()
    with _scratch_beside(file) as (stream, scratch):
        if not (placed := _write_weights(model, stream, _EXTERNAL_FROM, digest.update)):
            return None
        data = file.with_name(f"{file.name}.{digest.hexdigest()[:_DIGEST_LENGTH]}.data")
        _commit(stream, scratch, data)
    _point_at(data.name, placed)
    return data


def write_scratch(model: ir.Model, path: Path) -> None:
    """For a runtime to load at once. Through protocol buffers, each weight would be copied several times."""
    tensors = _initializers(model)
    try:
        with (data := path.with_suffix(".data")).open("wb") as stream:
            _point_at(data.name, _write_weights(model, stream, 4 * _PAGE, lambda chunk: None))
        path.write_bytes(_serialize_as_is(model))
    finally:
        for value, tensor in tensors:
            value.const_value = tensor


def _write_weights(model: ir.Model, stream: BinaryIO, least: int, see: Callable[[bytes], None]) -> dict[ir.Value, int]:
    """Gives the offset of each that has at least `least` bytes. The others are inlined."""
    placed = {}
    for value, tensor in _initializers(model):
        if tensor.nbytes < least or tensor.dtype == ir.DataType.STRING:
            value.const_value = inlined(tensor)
            continue
        stream.write(bytes(-stream.tell() % (_PAGE if tensor.nbytes >= 16 * _PAGE else 64)))
        placed[value] = stream.tell()
        see(tensor.nbytes.to_bytes(8, "little"))
        for chunk in _chunks(tensor):
            see(chunk)
            stream.write(chunk)
    return placed


def _point_at(file: str, offsets: Mapping[ir.Value, int]) -> None:
    for value, offset in offsets.items():
        tensor = value.const_value
        assert tensor is not None
        place = (file, offset, tensor.nbytes, tensor.dtype)
        value.const_value = ir.ExternalTensor(*place, shape=ir.Shape(tensor.shape.numpy()), name=name_of(value))
