"""What is left in a graph that its target refuses. For a target that cannot be run, this is the only check."""

from collections import defaultdict
from collections.abc import Iterator

import onnx_ir as ir

from requant.graph.constants import is_constant, stored_of
from requant.graph.interface import fed_inputs
from requant.graph.lifted import PAIR, grid_after, grid_of, node_grid
from requant.graph.nodes import LIFTED, SIZE_OPS, dims, is_float, name_of, nodes_of, op_of, readers
from requant.kernels.layer import LAYER_OPS, Layer
from requant.ops import rule_of
from requant.passes.job import Job
from requant.passes.spent_remedies import EXCLUDED
from requant.record import Finding, Severity
from requant.remedy import Flag, Remedy, calibration
from requant.support.errors import InputError
from requant.targets import Target

_LIMITS = {
    "activation": (
        "a quantized activation that it cannot take",
        Remedy("replaces such quantization parameters", (Flag.REGRID,)),
    ),
    "weight": ("weights that it cannot take", Remedy("rounds them again", (Flag.REGRID,))),
    "same-grid": ("different scales around an op that needs one", Remedy("lets them share one", (Flag.MERGE_GRIDS,))),
    "fixed-grid": ("an output at another scale than its kernel writes", Remedy("leave out `--exact`")),
    "constant": ("an unquantized constant operand", Remedy("rounds it", (Flag.WEIGHTS,))),
    "missing-op": (
        "an op that it has no integer kernel for",
        Remedy("replace the op in the model, or leave it to the CPU"),
    ),
    "float": ("an op with a float input or output", calibration("measures the missing scales")),
}


def report_unmet_limits(job: Job) -> None:
    """One finding for each kind of limit, at the first node that breaks it."""
    found: dict[str, list[tuple[ir.Node, str]]] = defaultdict(list)
    target = job.target
    for node in nodes_of(job.model):
        for limit, detail in _breaches(node, target):
            found[limit].append((node, detail))
    for limit, [(node, detail), *others] in found.items():
        what, remedy = _LIMITS[limit]
        notes = (f"at `{name_of(node)}`: {detail}", *([f"and at {len(others)} more nodes"] if others else []))
        message = f"the result does not suit {target.name}: it has {what}"
        severity: Severity = "warning" if limit in ("float", "constant", "missing-op") else "error"
        if limit == "fixed-grid" and not job.editor.options.exact:
            job.editor.find(Finding("target-limit", severity, message, name_of(node), (*notes, EXCLUDED)))
        else:
            job.editor.find(Finding("target-limit", severity, message, name_of(node), notes).with_remedy(remedy))


def _breaches(node: ir.Node, target: Target) -> Iterator[tuple[str, str]]:
    op = op_of(node)
    if op == PAIR:
        grid = node_grid(node)
        if not target.takes_activation(grid) and grid.storage.name not in target.emulated_types:
            yield "activation", str(grid)
    if node.domain == LIFTED or op in SIZE_OPS or not node.outputs:
        return
    if op in LAYER_OPS and (stored := stored_of(node.inputs[1])) is not None and not stored.grid.block_size:
        granular = stored.grid.per_tensor or target.per_channel_weights
        if stored.grid.storage.name not in target.weight_types or not (
            granular and target.takes_zero_points(stored.grid)
        ):
            yield "weight", str(stored.grid)
    if op in target.missing_ops and is_float(node.outputs[0]):
        yield "missing-op", op
    rule = rule_of(node)
    inputs = [value for _, value in rule.data_inputs(node) if is_float(value)]
    outputs = [v for v in rule.data_outputs(node) if is_float(v) and (readers(v) or v.is_graph_output())]
    before, after = [grid_of(value) for value in inputs if not is_constant(value)], list(map(grid_after, outputs))
    if not before or not all(before) or not all(after):
        if target.integer_only and before and not _is_part_of_layer(node):
            yield "float", node.op_type
        return
    grids = [grid.full for grid in (*before, *after) if grid is not None]
    if op in target.same_grid_ops and len(set(grids)) > 1:
        yield "same-grid", node.op_type
    if outputs and target.fixed_grid(op, grids[-1]) not in (None, grids[-1]):
        yield "fixed-grid", f"{node.op_type} to {grids[-1]}"
    bare = any(is_float(value) and is_constant(value) and not grid_of(value) for value in node.inputs)
    if bare and op in target.constant_grid_ops and op not in LAYER_OPS:
        yield "constant", node.op_type


def _is_part_of_layer(node: ir.Node) -> bool:
    """Layers have findings of their own, and the Add of a MatMul's bias belongs to it."""
    products = [Layer(source) for source in node.predecessors() if op_of(source) == "MatMul"]
    return op_of(node) in LAYER_OPS or any(layer.output in node.outputs for layer in products)


def require_static_shapes(job: Job) -> None:
    shapes = {name_of(value): dims(value) for value in fed_inputs(job.model)} if job.target.static_shapes else {}
    loose = {name: shape for name, shape in shapes.items() if shape is None or any(n is None or n < 0 for n in shape)}
    if loose:
        names = ", ".join(f"`{name}`" for name in loose)
        flags = " ".join(f"--input-shape {name}={_template(shape)}" for name, shape in loose.items())
        message = f"the target `{job.target.name}` needs static shapes, and the shape of {names} is not fixed"
        if all(shape and all(n is not None and n >= 0 for n in shape[1:]) for shape in loose.values()):
            raise InputError(message, f"give `{flags.replace('=N', '=1')}`, or another size in place of the first 1")
        raise InputError(message, f"give `{flags}`, with a size for each N")


def _template(shape: list[int | None] | None) -> str:
    return "N,..." if shape is None else ",".join("N" if size is None or size < 0 else str(size) for size in shape)
