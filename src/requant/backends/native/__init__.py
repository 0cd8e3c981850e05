"""requant's own kernels: a shared library for a CPU, or C source for firmware."""

from requant.backends.native.platforms import host_suffixes
from requant.backends.record import COMMON_OPTIONS, Engine, Format, Record, deferred

_OPTIONS = ("integer_io", "channels_last_io", *COMMON_OPTIONS)
_NATIVE = Format(
    "native",
    "native",
    deferred(f"{__name__}.shared_library:SharedLibrary"),
    host_suffixes(),
    _OPTIONS,
    checks_limits=True,
    timed=True,
)
_C = Format("c", "c", deferred(f"{__name__}.firmware:Firmware"), (".c",), _OPTIONS, checks_limits=True)
_MARKS = ((0, b"\x7fELF"), (0, b"\xcf\xfa\xed\xfe"), (0, b"MZ"))

RECORD = Record(
    {"native": f"{__name__}.backend:Native"},
    (_NATIVE, _C),
    (Engine("native", "ziglang", "native", None, deferred(f"{__name__}.runtime:load"), _NATIVE, "native", _MARKS),),
)
