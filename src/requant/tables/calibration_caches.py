"""TensorRT's calibration cache, and the FlatBuffers table that ONNX Runtime writes for TensorRT."""

import re
import struct

from requant.support.errors import InputError
from requant.tables.entry import Entries, number, shown, symmetric_range

_HEADER = re.compile(r"^\s*TRT-\w+-\w+\s*$")
_LINE = re.compile(r"(.+?)\s*:\s*([0-9a-fA-F]{8}|0)")
_TOP_CODE = 127


def is_tensorrt(text: str) -> bool:
    return any(map(_HEADER.match, text.splitlines()))


def read_tensorrt(text: str) -> Entries:
    """After the header, each line is `name: scale`, with the bits of a float32 in hexadecimal."""
    lines = text.splitlines()
    start = next(at for at, line in enumerate(lines, 1) if _HEADER.match(line))
    entries: Entries = []
    for at, line in enumerate(map(str.strip, lines[start:]), start + 1):
        if not line or line.startswith("#"):
            continue
        if (match := _LINE.fullmatch(line)) is None:
            remedy = "a line of a TensorRT cache is a name, a colon and eight hexadecimal digits"
            raise InputError(f"line {at} is {shown(line)}", remedy)
        (scale,) = struct.unpack(">f", bytes.fromhex(match[2].zfill(8)))
        entries.append((match[1], symmetric_range(scale * _TOP_CODE, f"line {at}")))
    return entries


def read_flatbuffer(data: bytes) -> Entries:
    from onnxruntime.quantization.CalTableFlatBuffers.TrtTable import TrtTable  # slow to import

    try:
        table = TrtTable.GetRootAs(data, 0)
        items = map(table.Dict, range(min(table.DictLength(), len(data))))
        pairs = [(item.Key().decode(), item.Value().decode()) for item in items]
    except (struct.error, TypeError, ValueError, AttributeError, IndexError) as error:
        raise InputError("this is neither text nor a whole calibration.flatbuffers") from error
    return [(name, symmetric_range(number(value, f"`{name}`"), f"`{name}`")) for name, value in pairs]
