"""requant's own kernels: a shared library for a CPU, or C source for firmware."""

import sys

from requant.backends.record import COMMON_OPTIONS, Engine, Format, Record, deferred

SUFFIXES = {"linux": ".so", "macos": ".dylib", "windows": ".dll"}
_OWN_SUFFIX = {"darwin": ".dylib", "win32": ".dll"}.get(sys.platform, ".so")
_OPTIONS = ("integer_io", "channels_last_io", *COMMON_OPTIONS)
_NATIVE = Format(
    "native",
    "native",
    deferred(f"{__name__}.shared_library:SharedLibrary"),
    tuple(sorted(SUFFIXES.values(), key=lambda suffix: suffix != _OWN_SUFFIX)),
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
