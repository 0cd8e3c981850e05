"""Users' names in C: as identifiers, and in comments that they cannot leave."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

C_TYPES = {"float16": "uint16_t", "float32": "float", "float64": "double", "bool": "uint8_t"}
_TAKEN = frozenset(
    """alignas alignof and and_eq asm assert auto bitand bitor bool break case catch cdecl char class co_await co_return
    co_yield compl complex concept const const_cast consteval constexpr constinit continue decltype default delete do
    double dynamic_cast else enum errno explicit export extern false far float for friend goto i386 if imaginary inline
    int interface linux long mips mutable namespace near new noexcept noreturn not not_eq nullptr offsetof operator or
    or_eq pascal private protected public register reinterpret_cast requires restrict return short signed sizeof sizes
    small static static_assert static_cast stderr stdin stdout struct sun switch team template this thread_local throw
    true try typedef typeid typename typeof typeof_unqual union unix unsigned using virtual void volatile while
    workspace xor xor_eq""".split()
)
"""Keywords of C and C++, common macros, and the other parameters."""


def c_type(dtype: np.dtype[Any]) -> str:
    return C_TYPES.get(dtype.name, f"{dtype.name}_t")


def identifier(name: str, otherwise: str) -> str:
    """`otherwise` goes before a name that does not begin with a letter."""
    text = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
    return text if text[:1].isalpha() else f"{otherwise}_{text}".rstrip("_")


def parameter_names(names: Iterable[str]) -> list[str]:
    chosen: list[str] = []
    for name in names:
        text = identifier(name, "port").lower()[:48]
        while text in _TAKEN or text in chosen or text.endswith(("_t", "_team")):
            text += f"_{len(chosen)}"
        chosen.append(text)
    return chosen


def comment(text: str) -> str:
    """With no star, backslash or question mark, nothing can open or close a comment, join lines or be a trigraph."""
    return re.sub(r"[^ -~]|[*\\?]", "_", text)[:100].rstrip("/")
