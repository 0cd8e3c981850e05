"""The files of C that requant writes, from the templates beside this module."""

import functools
import json
import re
from collections.abc import Mapping
from importlib import resources
from typing import Any

import jinja2

from requant.backends.native.description import MARK, Description
from requant.backends.native.text import c_type, comment, identifier, parameter_names
from requant.report.json import release

BANNER = "Written by requant"
_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"comment": comment, "c_type": c_type}
    return environment


def render(template: str, description: Description, stem: str, **values: Any) -> bytes:
    """Every template knows the prefix of the public names, and the ports with the names of their parameters."""
    ports = [*description.inputs, *description.outputs]
    return fill(
        template,
        prefix=identifier(stem, "model"),
        description=description,
        ports=list(zip(parameter_names(port.name for port in ports), ports, strict=True)),
        sizes=parameter_names(description.sizes),
        **values,
    )


def fill(template: str, **values: Any) -> bytes:
    text = _environment().get_template(f"{template}.jinja").render(banner=f"{BANNER} {release()}", **values)
    return text.encode("ascii")


def described(description: Description) -> bytes:
    """What `read_description` finds in a library."""
    return MARK + json.dumps(description.as_json()).encode() + b"\0"


@functools.cache
def kernel_files() -> Mapping[str, str]:
    """All of c/, by path."""
    folders = sorted((resources.files(__package__) / "c").iterdir(), key=lambda folder: folder.name)
    files = {f"{folder.name}/{file.name}": file for folder in folders if folder.is_dir() for file in folder.iterdir()}
    return {name: files[name].read_text(encoding="ascii") for name in sorted(files) if name.endswith((".c", ".h"))}


def plain_kernels(names: set[str]) -> str:
    """The files of c/plain that define these kernels, as one text with their headers in it."""
    plain = {name.removeprefix("plain/"): text for name, text in kernel_files().items() if name.startswith("plain/")}
    seen: set[str] = set()

    def include(name: str) -> str:
        if name in seen or name not in plain:
            return ""
        seen.add(name)
        return _INCLUDE.sub(lambda found: include(found[1]), plain[name]) + "\n"

    stems = "|".join(name.removeprefix("segment_").removesuffix("_i64") for name in names)
    defining = re.compile(rf"(^RQ_\w+\(|\brq_)({stems})(_i64)?[,(#]", re.MULTILINE)
    return "".join(
        include(name) for name in plain if name == "run.c" or (name.endswith(".c") and defining.search(plain[name]))
    )
