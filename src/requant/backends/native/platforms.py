"""The systems that a library is built for, and the paths that it holds for each."""

import platform
import sysconfig
from typing import NamedTuple

from requant.backends.native import SUFFIXES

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
        return self.system in SUFFIXES and self.cpu in PATHS

    @property
    def suffix(self) -> str:
        return SUFFIXES[self.system]


def host() -> Platform:
    """That of this Python, which on Windows may be emulated."""
    system = platform.system().lower().replace("darwin", "macos")
    cpu = sysconfig.get_platform().removeprefix("win-") if system == "windows" else platform.machine()
    return Platform(system, {"x86_64": "x86-64", "amd64": "x86-64", "aarch64": "arm64"}.get(cpu, cpu))


def system_of(suffix: str) -> str | None:
    return next((system for system, known in SUFFIXES.items() if known == suffix.lower()), None)
