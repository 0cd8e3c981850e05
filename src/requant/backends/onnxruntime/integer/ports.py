"""Make a model take and give integers in place of floats."""

import onnx_ir as ir

from requant.backends.onnxruntime.integer.codes import coded, replace_quantizer
from requant.graph.interface import fed_inputs
from requant.graph.lifted import QUANTIZE, node_grid
from requant.graph.nodes import is_float, name_of, op_of, readers
from requant.grid import Grid
from requant.passes.job import Job
from requant.record import Finding
from requant.support.errors import InputError

_NOT_CODES = "it is not quantized to 8 or 16 bits"


def open_ports(job: Job, output_names: list[str]) -> tuple[dict[str, Grid], dict[str, Grid]]:
    """Take away the Quantize after each input and the Dequantize before each output. Gives their grids by name."""
    editor, graph, inputs, outputs = job.editor, job.model.graph, {}, {}
    for position, name in enumerate(output_names):
        value = graph.outputs[position]
        if not is_float(value):
            continue
        source = coded(value)
        if source is None or not _fits_port(source.grid):
            raise job.unquantized_port("output", name, _NOT_CODES)
        edit, codes = editor.exact("integer-port", value), source.codes
        if codes.producer() is None or codes.is_graph_output():
            codes = edit.at(value.producer()).Identity(codes, like=codes)
        graph.outputs[position], outputs[name] = codes, source.grid
        edit.prune(value)
    for value in fed_inputs(editor.model):
        if is_float(value) and readers(value):
            inputs[name_of(value)] = _open_input(job, value)
    for role, grids in (("input", inputs), ("output", outputs)):
        for name, grid in grids.items():
            editor.find(Finding("integer-port", "note", f"the {role} `{name}` holds quantized values: {grid}"))
            editor.model.metadata_props[f"{name}.scale"] = repr(grid.step)
            editor.model.metadata_props[f"{name}.zero_point"] = str(int(grid.zero_point))
    return inputs, outputs


def _fits_port(grid: Grid) -> bool:
    return grid.per_tensor and grid.stable and grid.storage.bits in (8, 16)


def _open_input(job: Job, value: ir.Value) -> Grid:
    nodes = readers(value)
    grids = {node_grid(node).full if op_of(node) == QUANTIZE else None for node in nodes}
    if len(grids) > 1 and None not in grids:
        message = f"the input `{value.name}` cannot hold integers: it is quantized in {len(grids)} different ways"
        raise InputError(message, "leave out `--integer-io`")
    if None in grids or (grid := grids.pop()) is None or not _fits_port(grid):
        raise job.unquantized_port("input", name_of(value), _NOT_CODES)
    edit = job.editor.exact("integer-port", value)
    value.type = ir.TensorType(ir.DataType.from_numpy(grid.storage.dtype))
    for node in nodes:
        replace_quantizer(edit, node, value)
    value.meta.pop("meaning", None)
    return grid
