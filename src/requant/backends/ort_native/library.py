"""The library of custom ops: one op for each region, in a domain that no other library has."""

import hashlib
import itertools
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from requant.backends.native.artifact import NO_KERNEL, float_layers
from requant.backends.native.platforms import Platform, host
from requant.backends.native.sources import fill
from requant.backends.native.table import Constants, Table
from requant.backends.native.toolchain import link_library
from requant.backends.ort_native import LIBRARY_ENDING
from requant.backends.ort_native.regions import Region
from requant.execution import ort
from requant.execution.executable import Executable
from requant.frontend.load import load as load_model
from requant.frontend.opening import open_model
from requant.graph.edit import Edit
from requant.graph.lifted import DEQUANTIZE, QUANTIZE
from requant.graph.nodes import NATIVE_KERNELS, name_of
from requant.passes.job import Job
from requant.program.ir import Program
from requant.program.lower.ports import Port
from requant.support.errors import InputError

MARK = "requant custom ops: "
"""This text precedes the domain's name in a library, and shows that requant wrote the file."""
GIVEN_BY_REGION = "given_by_region"
"""A key of `meta`. The value is the name that the tensor has in the graph that the regions came from."""
_UINT8 = int(ir.DataType.UINT8)


class _CustomOp(NamedTuple):
    name: str
    input_count: int
    ports: list[tuple[int, int]]
    """The type and the rank of each input and output, and last of the workspace."""
    size_places: list[int]
    """For each symbolic size, its index among the dimensions of all ports."""


class KernelLibrary:
    def __init__(self, regions: Sequence[Region], platform: Platform) -> None:
        self.regions, self.platform, self.constants = regions, platform, Constants(embedded=True)
        self._tables = [Table(each.plan, self.constants, f"region_{at}") for at, each in enumerate(regions)]
        self.ops = [_custom_op(at, region.plan.program) for at, region in enumerate(regions)]
        # With a domain of its own, no other model's library can be taken for it, and both can be registered at once.
        digest = hashlib.sha256(self._source(""))
        digest.update(self.constants.content)
        self.domain = NATIVE_KERNELS + digest.hexdigest()[:16]

    def _source(self, domain: str) -> bytes:
        most_ports = max((len(op.ports) for op in self.ops), default=1)
        most_dimensions = max((sum(rank for _, rank in op.ports) for op in self.ops), default=1)
        parts = {"tables": self._tables, "constants": self.constants, "ops": self.ops, "mark": MARK, "domain": domain}
        return fill("custom_ops.c", most_ports=most_ports, most_dimensions=most_dimensions, **parts)

    def linked(self, platform: Platform) -> bytes:
        files = {"model.c": self._source(self.domain), "constants.bin": self.constants.content}
        return link_library(platform, files, self.domain + platform.suffix)[0]

    @cached_property
    def here(self) -> bytes:
        """The library, built for this machine."""
        return self.linked(host())


def _custom_op(number: int, program: Program) -> _CustomOp:
    """ONNX Runtime quotes the op's name if it lacks the library, so the name says what to do."""
    ports = [(int(ir.DataType.from_numpy(x.dtype)), len(x.shape)) for x in (*program.inputs, *program.outputs)]
    starts = list(itertools.accumulate((rank for _, rank in ports), initial=0))
    places = [starts[port] + axis for port, axis in program.symbols.values()]
    name = f"Region{number}_needs_the_kernels_library_that_was_written_with_this_model"
    return _CustomOp(name, len(program.inputs), [*ports, (_UINT8, 1)], places)


def put_custom_ops(job: Job, library: KernelLibrary) -> None:
    """Put a node in the place of each region. Its ports hold codes wherever the graph has a grid."""
    graph, names = job.model.graph, {value: name_of(value) for each in library.regions for value in each.outputs}
    for region, op in reversed(list(zip(library.regions, library.ops, strict=True))):
        # Large weights are made from the nodes each time that they are read, and verification outlasts the nodes.
        for x in {x for operator in region.lowered.program.operators for x in operator.inputs if x.is_constant}:
            x.content = x.data
        layers = [name for name in map(name_of, region.nodes) if name in job.layers.decided]
        edit = job.editor.bounded("native-region", region.nodes[0], f"{len(region.nodes)} nodes, as one custom op")
        assert edit is not None
        inputs = [_stored(edit, *each) for each in zip(region.inputs, region.lowered.inputs, strict=True)]
        outputs = [
            ir.Value(
                name=edit.names.value(f"{name_of(value)}_native"),
                type=ir.TensorType(ir.DataType(kind)),
                shape=value.shape,
            )
            for value, (kind, _) in zip(region.outputs, op.ports[op.input_count :], strict=False)
        ]
        workspace = ir.Value(name=edit.names.value("workspace"), type=ir.TensorType(ir.DataType.UINT8))
        name = edit.names.node("native_region")
        graph.append(node := ir.node(op.name, inputs, domain=library.domain, outputs=[*outputs, workspace], name=name))
        node.meta[ort.LIBRARY] = lambda: library.here
        job.model.opset_imports[library.domain] = 1
        for old, new, port in zip(region.outputs, outputs, region.lowered.outputs, strict=True):
            grid = port.view.tensor.grid if port.holds_codes else None
            new.meta[GIVEN_BY_REGION] = names[old], grid
            edit.supersede(old, new if grid is None else edit.lifted(DEQUANTIZE, new, grid))
        in_float = float_layers(region.plan.program)
        for name in layers:
            kind, cause = job.layers.decided[name]
            job.layers.decided[name] = kind, (cause or NO_KERNEL) if name in in_float else None
    if library.regions:
        graph.sort()


def _stored(edit: Edit, value: ir.Value, port: Port) -> ir.Value:
    grid = port.view.tensor.grid
    return edit.lifted(QUANTIZE, value, grid) if port.holds_codes and grid is not None else value


def check_replaceable(path: Path) -> None:
    """The user named only the model, so a file of theirs under the library's name must not be lost."""
    if path.is_file() and MARK.encode() not in path.read_bytes():
        raise InputError(
            f"this would overwrite {path}, which requant did not write", "choose another name, or move that file"
        )


def load(source: Path, like: ir.Model | None = None, threads: int = 0) -> Executable:
    """Load STEM.onnx by its library's path. A library is code, so none is loaded that the user did not name."""
    path = Path(source).with_name(Path(source).stem.removesuffix(LIBRARY_ENDING) + ".onnx")
    if not Path(source).is_file():
        raise InputError(f"there is no file {source}", "check the path")
    model = open_model(load_model(path, with_kernels=True))
    return Executable(model, "onnxruntime", ort.load_file(path, threads, Path(source)))
