"""Serialize an ONNX model, with its weights inline or in data files."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from requant.graph.atomic import draft_of, write_atomically, writing
from requant.graph.constants import read
from requant.graph.data_files import install
from requant.graph.maps import restore_maps
from requant.graph.nodes import name_of
from requant.support.errors import InputError

INLINE_LIMIT = 1_800_000_000
"""Protocol buffers hold at most 2 GB."""
_EXTERNAL_FROM = 1024
_PAGE = 4096
_CHUNK = 1 << 24

Weights = dict[ir.Value, ir.TensorProtocol]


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
        restore_maps((proto := ir.serde.serialize_model(model)).graph)
        return bytes(proto.SerializeToString(deterministic=True))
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
    """Weights go to data files beside the model if they came from some, or if they do not fit inline. A failure at
    any moment leaves the old model or the new one."""
    file, sources = Path(path).absolute(), model.meta.get("data_files", frozenset())
    if not sources and weight_bytes(model) <= INLINE_LIMIT:
        write_atomically(file, serialize(model))
        return
    count, name, model = model.meta.get("data_parts", 1), model.meta.get("data_name"), model.clone()
    parts = _split(_inline_small(model, _EXTERNAL_FROM), count)
    with writing(file), contextlib.ExitStack() as stack:
        drafts = [stack.enter_context(draft_of(file)) for _ in parts]
        offsets = [_write_weights(part, draft) for part, draft in zip(parts, drafts, strict=True)]

        def reading(files: Sequence[Path]) -> bytes:
            for data, placed in zip(files, offsets, strict=True):
                _point_at(data.name, placed)
            return _serialize_as_is(model)

        install(file, drafts, reading, sources, name)


def _split(weights: Weights, count: int) -> list[Weights]:
    """Parts of about equal size. Transformers.js fetches as many as the model's configuration says."""
    sizes, homes = [0] * min(count, len(weights)), {}
    for value in sorted(weights, key=lambda value: -weights[value].nbytes):
        homes[value] = sizes.index(min(sizes))
        sizes[homes[value]] += weights[value].nbytes
    return [{value: weights[value] for value in weights if homes[value] == part} for part in range(len(sizes))]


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


def write_scratch(model: ir.Model, path: Path) -> None:
    """For a runtime to load at once. Through protocol buffers, each weight would be copied several times."""
    tensors, data = _initializers(model), path.with_suffix(".data")
    try:
        _point_at(data.name, _write_weights(_inline_small(model, 4 * _PAGE), data))
        path.write_bytes(_serialize_as_is(model))
    finally:
        for value, tensor in tensors:
            value.const_value = tensor


def _inline_small(model: ir.Model, least: int) -> Weights:
    """Gives the weights that have at least `least` bytes."""
    large = {}
    for value, tensor in _initializers(model):
        if tensor.nbytes < least or tensor.dtype == ir.DataType.STRING:
            value.const_value = inlined(tensor)
        else:
            large[value] = tensor
    return large


def _write_weights(weights: Weights, path: Path) -> dict[ir.Value, int]:
    """Gives the offset of each."""
    offsets = {}
    with path.open("xb") as stream:
        for value, tensor in weights.items():
            stream.write(bytes(-stream.tell() % (_PAGE if tensor.nbytes >= 16 * _PAGE else 64)))
            offsets[value] = stream.tell()
            stream.writelines(_chunks(tensor))
    return offsets


def _point_at(file: str, offsets: Mapping[ir.Value, int]) -> None:
    for value, offset in offsets.items():
        tensor = value.const_value
        assert tensor is not None
        place = (file, offset, tensor.nbytes, tensor.dtype)
        value.const_value = ir.ExternalTensor(*place, shape=ir.Shape(tensor.shape.numpy()), name=name_of(value))
