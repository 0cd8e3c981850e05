"""What a library says of itself. It is read from the file's bytes, so a library for another system is never loaded."""

from __future__ import annotations

import json
import math
import mmap
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from requant.support.errors import InputError

FORMAT_VERSION = 1
MARK = b"\0requant native library\0"


@dataclass(frozen=True)
class PortDescription:
    """`name`, `shape` and `type` are as ONNX Runtime has them."""

    name: str
    is_input: bool
    dtype_name: str
    shape: list[int | str]
    """A free size has a name, or for an output a formula."""
    scale: float | None = None
    zero_point: int | None = None
    """Set where the port holds codes in the place of the model's floats."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.dtype_name)

    @property
    def is_fixed(self) -> bool:
        return all(isinstance(size, int) for size in self.shape)

    @property
    def count(self) -> int:
        return math.prod(map(int, self.shape))

    @property
    def type(self) -> str:
        return f"tensor({ {'float32': 'float', 'float64': 'double'}.get(self.dtype_name, self.dtype_name) })"


@dataclass(frozen=True)
class Description:
    platform: str
    inputs: list[PortDescription]
    outputs: list[PortDescription]
    workspace_bytes: int
    helper_bytes: int
    step_count: int
    description: str
    custom_metadata_map: dict[str, str]
    sizes: list[str] = field(default_factory=list)
    """The names of the free sizes. If there are any, the counts of bytes above are those for typical ones."""

    def as_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}


def read_description(content: bytes | mmap.mmap, name: str) -> Description:
    start = content.find(MARK)
    if start < 0:
        raise InputError(
            f"{name} is not a library that requant wrote", "write one with `requant optimize --format native`"
        )
    start += len(MARK)
    try:
        fields = json.loads(content[start : content.find(b"\0", start)])
        if (version := fields.pop("format_version")) > FORMAT_VERSION:
            raise InputError(
                f"{name} has format {version}, and this release reads up to {FORMAT_VERSION}", "upgrade requant"
            )
        ports = {side: [PortDescription(**port) for port in fields[side]] for side in ("inputs", "outputs")}
        return Description(**fields | ports)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{name} is damaged", "copy or compile it again") from error
