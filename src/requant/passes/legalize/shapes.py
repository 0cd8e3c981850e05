"""Refuse symbolic input dimensions where the target compiles for one size."""

from __future__ import annotations

from requant.errors import InputError
from requant.graph.interface import fed_inputs
from requant.graph.nodes import dims, name_of
from requant.passes.job import Job


def require_static_shapes(job: Job) -> None:
    shapes = {name_of(value): dims(value) for value in fed_inputs(job.model)} if job.target.static_shapes else {}
    loose = {name: shape for name, shape in shapes.items() if shape is None or any(n is None or n < 0 for n in shape)}
    if loose:
        names = ", ".join(f"`{name}`" for name in loose)
        flags = " ".join(f"--input-shape {name}={_template(shape)}" for name, shape in loose.items())
        message = f"the target `{job.target.name}` needs static shapes, and the shape of {names} is not fixed"
        raise InputError(message, f"give `{flags}`, with a size for each N")


def _template(shape: list[int | None] | None) -> str:
    return "N,..." if shape is None else ",".join("N" if size is None or size < 0 else str(size) for size in shape)
