"""The systems that a library is built for, and the paths that it holds for each."""

import platform
import sysconfig
from typing import NamedTuple

_SUFFIXES = {"linux": ".so", "macos": ".dylib", "windows": ".dll"}
PATHS = {"x86-64": ("plain", "avx2", "avx-vnni", "avx512-vnni"), "arm64": ("plain", "neon", "neon-dot")}
"""In the order of c/library/dispatch.c. The last one that the CPU has is the fastest."""


class Platform(NamedTuple):
    system: str
    cpu: str

    @staticmethod
    def named(name: str) -> "Platform":
        return host() if name == "host" else Platform(*name.split("-", 1))

    @property
    def name(self) -> str:
        return f"{self.system}-{self.cpu}"

    @property
    def is_known(self) -> bool:
        return self.system in _SUFFIXES and self.cpu in PATHS

    @property
    def suffix(self) -> str:
        return _SUFFIXES[self.system]


def host() -> Platform:
    """That of this Python, which on Windows may be emulated."""
    system = platform.system().lower().replace("darwin", "macos")
    cpu = sysconfig.get_platform().removeprefix("win-") if system == "windows" else platform.machine()
    return Platform(system, {"x86_64": "x86-64", "amd64": "x86-64", "aarch64": "arm64"}.get(cpu, cpu))


def host_suffixes() -> tuple[str, ...]:
    """Those of all systems, with this one's first."""
    return tuple(sorted(_SUFFIXES.values(), key=lambda suffix: suffix != _SUFFIXES.get(host().system)))


def system_of(suffix: str) -> str | None:
    return next((system for system, known in _SUFFIXES.items() if known == suffix.lower()), None)
