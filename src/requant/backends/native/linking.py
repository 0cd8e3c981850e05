"""From a plan to a library, with the description that `requant.load` reads."""

from pathlib import Path

from requant.backends.native.description import Description, PortDescription
from requant.backends.native.plan import Plan
from requant.backends.native.platforms import Platform, host
from requant.backends.native.sources import described, render
from requant.backends.native.table import Constants, Table
from requant.backends.native.toolchain import link_library
from requant.program.ir import Tensor
from requant.program.lower.graph import Lowered
from requant.program.sizes import typical

STEM = "model"


def describe(plan: Plan, platform: Platform, whole: Lowered | None = None) -> Description:
    """The ports of a `whole` model keep their names. A region's are numbered, since two may share a name."""
    program = plan.program
    if whole is not None and program is whole.program:
        inputs, outputs = (
            [_port(port.view.tensor.name, is_input, port.view.tensor, port.holds_codes) for port in ports]
            for is_input, ports in ((True, whole.inputs), (False, whole.outputs))
        )
    else:
        inputs, outputs = (
            [_port(f"{is_input}{n}", is_input, x, False) for n, x in enumerate(side)]
            for is_input, side in ((True, program.inputs), (False, program.outputs))
        )
    sizes = typical(plan.workspace_bytes), typical(plan.scratch_bytes), len(plan.steps)
    return Description(
        platform.name, inputs, outputs, *sizes, program.description, program.metadata, [*program.symbols]
    )


def _port(name: str, is_input: bool, x: Tensor, holds_codes: bool) -> PortDescription:
    parameters = (x.grid.step, int(x.grid.zero_point)) if holds_codes and x.grid else ()
    shape = [size if isinstance(size, int) else str(size) for size in x.shape]
    return PortDescription(name, is_input, x.dtype.name, shape, *parameters)


def link(table: Table, description: Description, name: str) -> tuple[bytes, bytes | None]:
    """A library that knows itself by `name`, and on Windows its import library."""
    files = {"description.bin": described(description), "constants.bin": table.constants.content}
    files["model.c"] = render("library.c", description, Path(name).stem, tables=[table], constants=table.constants)
    return link_library(Platform.named(description.platform), files, name)


def link_region(plan: Plan) -> bytes:
    """For this machine, to be verified."""
    return link(Table(plan, Constants(embedded=True)), describe(plan, host()), STEM + host().suffix)[0]
