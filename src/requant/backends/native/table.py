"""A plan as C: its constants, and its table of steps."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from requant.backends.native.formulas import Formulas
from requant.backends.native.plan import Plan
from requant.backends.native.plan.memory import aligned
from requant.backends.native.plan.steps import Base, Operand, Step, Struct
from requant.backends.native.text import c_type, comment
from requant.grid import Array
from requant.program.sizes import Formula, bounds, larger, typical

_TYPES = {"bool": "RQ_BOOL"}
_WIDTH = 116
_LEAD = 16
"""Zeros before the embedded constants. clang refuses to embed a file that starts like a byte order mark."""


class Constants:
    """With `embedded`, they are one file of bytes for `#embed`, which compiles far faster than numbers."""

    def __init__(self, *, embedded: bool) -> None:
        self._embedded = embedded
        self._arrays: dict[tuple[str, bytes], str] = {}
        self._chunks = [bytes(_LEAD)]
        self.lines: list[str] = []
        """The definitions of those that are not embedded."""
        self.size = 0

    @property
    def content(self) -> bytes:
        return b"".join(self._chunks)

    def pointer_to(self, array: Array) -> str:
        data = array.tobytes() or bytes(array.itemsize)
        if (key := (array.dtype.name, hashlib.sha256(data).digest())) not in self._arrays:
            size = aligned(len(data), 16 if self._embedded else 4)
            if self._embedded:
                self._arrays[key] = f"CONSTANT({_LEAD + self.size})"
                self._chunks.append(data.ljust(size, b"\0"))
            else:
                self._arrays[key] = define_array(
                    self.lines, f"data_{len(self._arrays)}", np.frombuffer(data, array.dtype)
                )
            self.size += size
        return self._arrays[key]


_Patches = list[tuple[str, Formula | str]]
"""Fields that each run sets anew: to a formula's value, or to point at a member of the run's own table."""


class Table:
    """One struct: the steps, and then their settings and stages. Where sizes are free it holds typical ones, and a run
    works on a copy with its own."""

    def __init__(self, plan: Plan, constants: Constants, name: str = "table") -> None:
        self.plan, self.name, self.constants = plan, name, constants
        self._members: dict[tuple[str, ...], str] = {}
        self._patches: _Patches = []
        declarations = self._declarations = ["size_t scratch;", f"rq_step steps[{max(len(plan.steps), 1)}];"]
        self._initializers: list[str] = []
        steps = [self._step(step, f"steps[{at}]") for at, step in enumerate(plan.steps)] or ["        {.images = 0},"]
        head = ["typedef struct {", *(f"    {line}" for line in declarations), f"}} {name}_t;", ""]
        start = [f"static const {name}_t {name} = {{", f"    .scratch = {typical(plan.scratch_at)},", "    .steps = {"]
        self.text = "\n".join([*head, *start, *steps, "    },", *self._initializers, "};"])

    def fitting(self) -> list[list[str]]:
        """The lines of the function `fit`: those that check the sizes, those that write the needs, and the others."""
        plan, program = self.plan, self.plan.program
        formulas = Formulas(program.symbols)
        dimensions = dict.fromkeys(size for x in program.tensors() for size in x.shape if isinstance(size, Formula))
        # Kernels count the bytes of a band in 32 bits.
        conditions = [*dimensions, *program.conditions, 2**31 - plan.scratch_bytes, 2**47 - plan.workspace_bytes]
        unproved = dict.fromkeys(formulas.of(size) for size in conditions if bounds(size)[0] < 0)
        own = f"RQ_CEIL(sizeof {self.name}, 64) * 64 + " * bool(program.symbols)
        ports = (size for x in (*program.inputs, *program.outputs) for size in x.shape)
        needs = [own + formulas.of(plan.workspace_bytes), *map(formulas.of, (plan.scratch_bytes, *ports))]
        checks, done = [*formulas.lines, *(f"if ({n} < 0) return RQ_BAD_SIZES;" for n in unproved)], len(formulas.lines)
        patches = [f"own->scratch = {own}{formulas.of(plan.scratch_at)};"]
        for path, value in self._patches:
            patches.append(f"own->{path} = {value if isinstance(value, str) else formulas.of(value)};")
        return [checks, [f"needs[{at}] = {n};" for at, n in enumerate(needs)], [*formulas.lines[done:], *patches]]

    def _step(self, step: Step, path: str) -> str:
        first = {"kernel": _kernel(step.kernel), "settings": step.settings, "in": step.inputs, "out": step.output}
        sizes = {name: getattr(step, name) for name in "images rows channels widest scratch threaded".split()}
        sizes |= {"band": larger(step.band, 1), "share": larger(step.share, 1), "stage_count": len(step.stages)}
        rows = [{"kernel": _kernel(s.kernel), "in": s.inputs, "out": s.output, **s.settings} for s in step.stages]
        parts = (first, sizes | {"stages": Struct("rq_stage", rows) if rows else None})
        lines = [text for fields in parts if (text := self._fields(fields, path, self._patches))]
        return f"        /* {comment(step.op)} {comment(step.node)} */\n        {{" + ",\n         ".join(lines) + "},"

    def _member(self, struct: Struct, path: str, patches: _Patches) -> str:
        """Equal structs are one member."""
        own: _Patches = []
        text, is_array = self._value(struct.fields, "", own), isinstance(struct.fields, list)
        if (key := (struct.name, text, str(own))) not in self._members:
            name = self._members[key] = f"{struct.name.removeprefix('rq_')}_{len(self._members)}"
            self._declarations.append(f"{struct.name} {name}{f'[{len(struct.fields)}]' * is_array};")
            self._initializers.append(f"    .{name} = {text if text != '{}' else '{0}'},")
            self._patches += [(name + inner, value) for inner, value in own]
        pointer = "&" * (not is_array) + "{}" + self._members[key]
        patches += [(path, pointer.format("own->"))] * bool(own)
        return pointer.format(f"{self.name}.")

    def _fields(self, fields: dict[str, Any], path: str, patches: _Patches) -> str:
        """C sets what is left out to zero."""
        given = ((n, self._value(value, f"{path}.{n}", patches)) for n, value in fields.items() if value is not None)
        return ", ".join(f".{name} = {text}" for name, text in given if text not in ("", "0", "{}"))

    def _value(self, value: Any, path: str, patches: _Patches) -> str:
        match value:
            case str():
                return value
            case Formula():
                patches.append((path, value))
                return str(max(typical(value), 1))
            case np.ndarray():
                return self.constants.pointer_to(value)
            case Struct():
                return self._member(value, path, patches)
            case Operand():
                base = f"RQ_PORT + {value.port}" if value.base is Base.PORT else value.base.value
                kind = _TYPES.get(value.dtype.name, f"RQ_{value.dtype.kind.upper()}{8 * value.dtype.itemsize}")
                pitch = self._value(value.pitch, f"{path}.pitch", patches)
                offset = self._value(
                    value.offset + (value.buffer.offset if value.buffer else 0), f"{path}.offset", patches
                )
                image = self._value(value.image, f"{path}.image", patches)
                constant = "NULL" if value.constant is None else self.constants.pointer_to(value.constant)
                return f"{{{base}, {kind}, {value.step}, {pitch}, {offset}, {constant}, {image}}}"
            case dict():
                return f"{{{self._fields(value, path, patches)}}}"
            case list():
                texts = (self._value(each, f"{path}[{at}]", patches) for at, each in enumerate(value))
                return f"{{{', '.join(text if text != '{}' else '{0}' for text in texts)}}}"
            case float():
                return _float(np.float32(np.clip(value, -3e38, 3e38)))
            case np.floating():
                return (
                    _float(value) if np.isfinite(value) else {"inf": "RQ_HUGE", "-inf": "-RQ_HUGE"}.get(str(value), "0")
                )
        return str(int(value))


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
