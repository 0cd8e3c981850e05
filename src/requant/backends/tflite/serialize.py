"""Write a program as a flatbuffer, and read one back."""

import hashlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from requant.backends.tflite.builtins import BUILTINS, File, FileOperator
from requant.backends.tflite.dialect import Dialect
from requant.backends.tflite.encoding import encode
from requant.backends.tflite.versions import version_of
from requant.grid import INT32, STORAGES, Array, Grid, storage_of
from requant.program.ir import Program, Tensor
from requant.program.ops import LAYERS
from requant.program.sizes import symbol
from requant.support.errors import InputError

ALIGNMENT = 16
"""Kernels read weights in place, with vector loads."""
SIGNATURE = "serving_default"
_LARGEST_FILE = 2**31 - 2**26
"""Offsets have 31 bits, and the tables need room too."""
_LAST_OLD_CODE = 127
_NIBBLES = {name: STORAGES[name].dtype for name in ("int4", "uint4")}


def serialize(program: Program, dialect: Dialect) -> bytes:
    import flatbuffers

    model = encode(program, dialect)
    buffers, tensors = _Buffers(dialect), model.tensors()
    index = {tensor: position for position, tensor in enumerate(tensors)}
    names = _unique_names([*model.inputs, *model.outputs, *tensors])
    codes = {code: position for position, code in enumerate(dict.fromkeys(map(_opcode, model.operators)))}
    axes = _channel_axes(model) if dialect.scale_for_each_channel else {}
    graph = _table(
        dialect,
        "SubGraph",
        name="main",
        tensors=[_tensor(dialect, x, names[x], buffers, axes.get(x)) for x in tensors],
        inputs=[index[tensor] for tensor in model.inputs],
        outputs=[index[tensor] for tensor in model.outputs],
        operators=[_operator(dialect, operator, codes[_opcode(operator)], index) for operator in model.operators],
    )
    inputs, outputs = (
        [_table(dialect, "TensorMap", name=tensor.name, tensorIndex=index[tensor]) for tensor in ports]
        for ports in (model.inputs, model.outputs)
    )
    root = _table(
        dialect,
        "Model",
        version=dialect.schema_version,
        description=model.description,
        operatorCodes=[_operator_code(dialect, *code) for code in codes],
        subgraphs=[graph],
        metadata=[
            _table(dialect, "Metadata", name=key, buffer=buffers.add(text.encode()))
            for key, text in model.metadata.items()
        ],
        signatureDefs=[_table(dialect, "SignatureDef", signatureKey=SIGNATURE, inputs=inputs, outputs=outputs)],
        buffers=buffers.tables,
    )
    if buffers.size > _LARGEST_FILE:
        message = f"the weights take {buffers.size / 2**30:.1f} GiB, and a {dialect.name} file holds less than 2"
        raise InputError(message, "split the model, or quantize the weights that are floats")
    builder = flatbuffers.Builder(min(buffers.size + 512 * len(tensors) + 4096, 2**31 - 1))
    builder.Finish(root.Pack(builder), file_identifier=dialect.identifier)
    return bytes(builder.Output())


def _channel_axes(model: File) -> dict[Tensor, int]:
    """The axis of output channels in the weights and biases of convolutions on signed codes."""
    axes: dict[Tensor, int] = {}
    for operator in model.operators:
        if "CONV" in operator.kind and operator.outputs[0].dtype.kind == "i":
            axes |= {operator.inputs[1]: LAYERS[BUILTINS[operator.kind].kind], operator.inputs[-1]: 0}
    return axes


class _AlignedBuffer:
    """Stands in for the schema's own `BufferT`, which does not align its data."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def Pack(self, builder: Any) -> int:
        builder.Prep(ALIGNMENT, len(self._data))
        vector = builder.CreateByteVector(self._data)
        builder.StartObject(1)
        builder.PrependUOffsetTRelativeSlot(0, vector, 0)
        return int(builder.EndObject())


@dataclass(frozen=True)
class _Quantization:
    """Stands in for `QuantizationParametersT`. Tensors share equal runs of zero points, which take 8 bytes each."""

    scale: Array
    zero_point: Array
    axis: int
    written: dict[bytes, int]

    def Pack(self, builder: Any) -> int:
        scale, key = builder.CreateNumpyVector(self.scale), self.zero_point.tobytes()
        if key not in self.written:
            self.written[key] = builder.CreateNumpyVector(self.zero_point)
        builder.StartObject(7)
        builder.PrependUOffsetTRelativeSlot(2, scale, 0)
        builder.PrependUOffsetTRelativeSlot(3, self.written[key], 0)
        builder.PrependInt32Slot(6, self.axis, 0)
        return int(builder.EndObject())


class _Buffers:
    """Equal constants share a buffer. Buffer 0 is the empty one."""

    def __init__(self, dialect: Dialect) -> None:
        self.tables = [_table(dialect, "Buffer")]
        self.size = 0
        self.zero_points: dict[bytes, int] = {}
        self._known: dict[bytes, int] = {}

    def add(self, data: bytes) -> int:
        if not data:
            return 0
        position = self._known.setdefault(hashlib.sha256(data).digest(), len(self.tables))
        if position == len(self.tables):
            self.tables.append(_AlignedBuffer(data))
            self.size += len(data)
        return position


def _table(dialect: Dialect, table: str, /, **fields: Any) -> Any:
    made = dialect.schema(f"{table}T")()
    for name, value in fields.items():
        assert hasattr(made, name), (table, name)
        setattr(made, name, value)
    return made


def _unique_names(tensors: list[Tensor]) -> dict[Tensor, str]:
    """A unique name for each tensor. Where names clash, the first tensor keeps its own."""
    names: dict[Tensor, str] = {}
    uses: dict[str, int] = {}
    for tensor in dict.fromkeys(tensors):
        name = tensor.name
        while name in uses:
            uses[tensor.name] += 1
            name = f"{tensor.name}_{uses[tensor.name]}"
        names[tensor], uses[name] = name, 1
    return names


def _bytes(data: Array) -> bytes:
    if data.dtype.name not in _NIBBLES:
        return data.tobytes()
    nibbles = np.append(data.astype(np.int8).ravel(), np.zeros(data.size % 2, np.int8)).view(np.uint8) & 15
    return bytes((nibbles[0::2] | nibbles[1::2] << 4).tobytes())


def _tensor(dialect: Dialect, tensor: Tensor, name: str, buffers: _Buffers, axis: int | None) -> Any:
    """With an `axis`, even one scale is written for each position along it."""
    buffer = buffers.add(_bytes(tensor.data)) if tensor.is_constant else 0
    signature = [size if isinstance(size, int) else -1 for size in tensor.shape]
    made = _table(dialect, "Tensor", name=name, type=dialect.type_code(tensor.dtype), buffer=buffer, hasRank=True)
    made.shape = [abs(size) for size in signature]
    made.shapeSignature = signature if -1 in signature else None
    if (grid := tensor.grid) is not None:
        scale, zero = grid.scale.astype(np.float32).ravel(), grid.zero_point.astype(np.int64).ravel()
        if axis is not None and grid.per_tensor:
            scale, zero = scale.repeat(made.shape[axis]), zero.repeat(made.shape[axis])
        made.quantization = _Quantization(scale, zero, grid.axis or axis or 0, buffers.zero_points)
    return made


def _opcode(operator: FileOperator) -> tuple[str, int]:
    return operator.kind, version_of(operator)


def _operator_code(dialect: Dialect, kind: str, version: int) -> Any:
    """Old readers know only the one-byte field."""
    code = getattr(dialect.schema("BuiltinOperator"), kind)
    old = min(code, _LAST_OLD_CODE)
    return _table(dialect, "OperatorCode", builtinCode=code, deprecatedBuiltinCode=old, version=version)


def _operator(dialect: Dialect, operator: FileOperator, code: int, index: dict[Tensor, int]) -> Any:
    inputs = [index[tensor] for tensor in operator.inputs]
    made = _table(dialect, "Operator", opcodeIndex=code, inputs=inputs, outputs=[index[t] for t in operator.outputs])
    if options := BUILTINS[operator.kind].options:
        made.builtinOptionsType = getattr(dialect.schema("BuiltinOptions"), f"{options}Options")
        fields = {dialect.spellings.get(name, name): value for name, value in operator.options.items()}
        made.builtinOptions = _table(dialect, f"{options}Options", **fields)
    return made


def read(content: bytes, dialect: Dialect) -> File:
    """The contents of a file that `serialize` wrote."""
    root = dialect.schema("ModelT").InitFromObj(dialect.schema("Model").GetRootAs(content, 0))
    kinds, types = (
        {code: name for name, code in vars(dialect.schema(enum)).items() if name[0].isupper()}
        for enum in ("BuiltinOperator", "TensorType")
    )
    graph = root.subgraphs[0]
    tensors = [_read_tensor(t, types[t.type].lower(), root.buffers[t.buffer].data) for t in graph.tensors]
    operators = [
        FileOperator(
            [tensors[at] for at in operator.inputs],
            [tensors[at] for at in operator.outputs],
            kinds[root.operatorCodes[operator.opcodeIndex].builtinCode],
            _read_options(operator.builtinOptions, dialect),
        )
        for operator in graph.operators
    ]
    metadata = {entry.name.decode(): _text(root.buffers[entry.buffer].data) for entry in root.metadata}
    inputs, outputs = ([tensors[at] for at in ports] for ports in (graph.inputs, graph.outputs))
    for tensor in set(tensors).difference(inputs, *(operator.outputs for operator in operators)):
        if 0 in tensor.shape:  # a constant with no elements has no buffer
            tensor.content = np.empty(tuple(map(int, tensor.shape)), tensor.dtype)
    return File(inputs, outputs, operators, root.description.decode(), metadata)


def _read_options(table: Any, dialect: Dialect) -> dict[str, Any]:
    common = {own: name for name, own in dialect.spellings.items()}
    return {} if table is None else {common.get(name, name): value for name, value in vars(table).items()}


def _text(data: Array | None) -> str:
    return "" if data is None else data.tobytes().decode()


def _read_tensor(table: Any, type_name: str, raw: Array | None) -> Tensor:
    dtype = _NIBBLES[type_name] if type_name in _NIBBLES else np.dtype(type_name)
    sizes = [int(size) for size in (table.shape if table.shapeSignature is None else table.shapeSignature)]
    tensor = Tensor(table.name.decode(), dtype, tuple(symbol("?") if size < 0 else size for size in sizes))
    if (given := table.quantization) is not None:
        tensor.grid = Grid.of(storage_of(dtype) or INT32, given.scale, given.zeroPoint, given.quantizedDimension)
    if raw is not None and type_name in _NIBBLES:
        nibbles = np.stack([raw << 4, raw & 240], -1).ravel()[: math.prod(sizes)]
        tensor.content = (nibbles.view(np.int8 if type_name == "int4" else np.uint8) >> 4).astype(dtype).reshape(sizes)
    elif raw is not None:
        tensor.content = raw.view(dtype).reshape(sizes)
    return tensor
