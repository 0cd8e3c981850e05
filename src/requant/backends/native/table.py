"""A plan as C: its constants, and its table of steps."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from requant.backends.native.plan import Plan
from requant.backends.native.plan.memory import aligned
from requant.backends.native.plan.steps import Base, Operand, Stage, Step, Struct
from requant.backends.native.text import c_type, comment
from requant.grid import Array

_TYPES = {"bool": "RQ_BOOL"}
_WIDTH = 116
_LEAD = 16
"""Zeros before the embedded constants. clang refuses to embed a file that starts like a byte order mark."""


class Table:
    """With `embedded`, the constants are one file of bytes for `#embed`, which compiles far faster than numbers."""

    def __init__(self, plan: Plan, *, embedded: bool) -> None:
        self._embedded = embedded
        self._arrays: dict[tuple[str, bytes], str] = {}
        self._structs: dict[str, str] = {}
        self._chunks = [bytes(_LEAD)]
        self._lines: list[str] = []
        self.constant_bytes = 0
        steps = [self._step(step) for step in plan.steps]
        self.text = "\n".join(
            [*self._lines, "", "static const rq_step steps[] = {", *(steps or ["    {.images = 0},"]), "};"]
        )

    @property
    def constants(self) -> bytes:
        return b"".join(self._chunks)

    def _step(self, step: Step) -> str:
        first = {"kernel": _kernel(step.kernel), "settings": step.settings, "in": step.inputs, "out": step.output}
        sizes = {name: getattr(step, name) for name in "images rows channels band share scratch threaded".split()}
        stages = {"stage_count": len(step.stages), "stages": self._stages(step.stages)}
        lines = [text for fields in (first, sizes | stages) if (text := self._fields(fields))]
        return f"    /* {comment(step.op)} {comment(step.node)} */\n    {{" + ",\n     ".join(lines) + "},"

    def _stages(self, stages: list[Stage]) -> str:
        rows = [{"kernel": _kernel(s.kernel), "in": s.inputs, "out": s.output, **s.settings} for s in stages]
        text = "".join(f"    {{{self._fields(row)}}},\n" for row in rows)
        return self._define("rq_stage", "stages", f"[] = {{\n{text}}}") if stages else ""

    def _define(self, kind: str, stem: str, rest: str) -> str:
        if (key := kind + rest) not in self._structs:
            self._structs[key] = name = f"{stem}_{len(self._structs)}"
            self._lines.append(f"static const {kind} {name}{rest};")
        return self._structs[key]

    def _fields(self, fields: dict[str, Any]) -> str:
        """C sets what is left out to zero."""
        given = ((name, self._value(value)) for name, value in fields.items() if value is not None)
        return ", ".join(f".{name} = {text}" for name, text in given if text not in ("", "0", "{}"))

    def _value(self, value: Any) -> str:
        match value:
            case str():
                return value
            case np.ndarray():
                return self._array(value)
            case Struct(name, fields):
                return "&" + self._define(
                    name, name.removeprefix("rq_"), f" = {{{self._fields(fields) or '.length = 0'}}}"
                )
            case Operand():
                base = f"RQ_PORT + {value.port}" if value.base is Base.PORT else value.base.value
                kind = _TYPES.get(value.dtype.name, f"RQ_{value.dtype.kind.upper()}{8 * value.dtype.itemsize}")
                offset = value.offset + (value.buffer.offset if value.buffer else 0)
                constant = "NULL" if value.constant is None else value.constant
                return self._value([base, kind, value.step, value.pitch, offset, constant])
            case dict():
                return f"{{{self._fields(value)}}}"
            case list():
                return f"{{{', '.join(map(self._value, value))}}}"
            case float():
                return _float(np.float32(np.clip(value, -3e38, 3e38)))
        return str(int(value))

    def _array(self, array: Array) -> str:
        data = array.tobytes() or bytes(array.itemsize)
        if (key := (array.dtype.name, hashlib.sha256(data).digest())) not in self._arrays:
            size = aligned(len(data), 16 if self._embedded else 4)
            if self._embedded:
                self._arrays[key] = f"CONSTANT({_LEAD + self.constant_bytes})"
                self._chunks.append(data.ljust(size, b"\0"))
            else:
                self._arrays[key] = define_array(
                    self._lines, f"data_{len(self._arrays)}", np.frombuffer(data, array.dtype)
                )
            self.constant_bytes += size
        return self._arrays[key]


def _kernel(name: str) -> str:
    return name and f"RQ_KERNEL({name})"


def _float(value: np.floating[Any]) -> str:
    """The fewest digits that read back as the same number."""
    return np.format_float_scientific(value, trim="0") + "f" * (value.dtype == np.float32)


def define_array(lines: list[str], name: str, array: Array) -> str:
    """Append the definition of a constant array, and give the expression that points to it."""
    values, kind = array.ravel(), c_type(array.dtype)
    as_bits = values.dtype == np.float16 or (values.dtype.kind == "f" and not np.isfinite(values).all())
    if as_bits:  # C99 has no constant for half precision, nor without math.h for infinity
        bits = values.view(f"u{values.itemsize}")
        head, tail = (
            f"union {{ {c_type(bits.dtype)} bits[{len(bits)}]; {kind} values[{len(bits)}]; }} {name} = {{{{",
            "}};",
        )
    else:
        bits, head, tail = values, f"{kind} {name}[{len(values)}] = {{", "};"
    lines += [f"static const {head}", *_rows(bits), tail]
    return f"{name}.values" if as_bits else name


def _rows(values: Array) -> Iterator[str]:
    if values.dtype.kind == "f":
        texts = list(map(_float, values))
    else:
        suffix = "u" * (values.dtype.kind == "u" and values.itemsize >= 4)
        texts = ["INT64_MIN" if n == -(2**63) else f"{n:d}{suffix}" for n in values.tolist()]
    count = max(_WIDTH // (max(map(len, texts)) + 1), 1)
    return ("    " + ",".join(texts[start : start + count]) + "," for start in range(0, len(texts), count))
