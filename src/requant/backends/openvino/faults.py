"""Steer around what OpenVINO's low-precision passes get wrong without a word.

They move a DequantizeLinear down past each op that they take for linear or order-keeping. A barrier ends that.
"""

import math
from collections.abc import Callable

import onnx_ir as ir

from requant.analysis.downstream_tolerance import finest_step_after
from requant.graph.constants import is_constant, scalar_of, stored_of
from requant.graph.lifted import BARRIER, PAIR, grid_of, node_grid
from requant.graph.nodes import (
    attribute,
    dims,
    is_float,
    nodes_of,
    op_of,
    operand,
    optional_operand,
    produced_by,
    rank,
    readers,
    static_shape,
)
from requant.grid import Grid, Interval
from requant.kernels.layer import Layer, layers_of
from requant.ops import Kind, Trait, affine_of, before_moves, clamp_limits, has_trait, rule_of
from requant.passes.job import Job
from requant.passes.legalize.padding import counts_padding
from requant.targets.target import middle_code

_DEPTH = 8


def _codes_behind(value: ir.Value, depth: int = _DEPTH) -> list[Grid | None]:
    """The 8-bit grids that may be moved down to a value. None stands for one that arithmetic has changed on the way."""
    if (grid := grid_of(value)) is not None:
        return [grid] if grid.storage.bits <= 8 and not is_constant(value) else []
    node = value.producer()
    if node is None or not depth:
        return []
    rule = rule_of(node)
    if (
        not rule.carries_grids
        and rule.kind != Kind.SUM
        and affine_of(node) is None
        and op_of(node) not in ("Mul", "PRelu")
    ):
        return []
    found = [grid for _, source in rule.data_inputs(node) for grid in _codes_behind(source, depth - 1)]
    return found if rule.commutes else [None] * bool(found)


def _is_shifted(grid: Grid | None) -> bool:
    return grid is None or bool(grid.zero_point.any())


def _bar(job: Job, node: ir.Node, why: str, index: int = 0) -> None:
    edit, source = job.editor.exact("barrier", node, why), operand(node, index)
    edit.set_input(node, index, edit.at(node)[BARRIER](source, like=source))


def keep_dequantization_in_place(job: Job) -> None:
    for node in nodes_of(job.model, *_FAULTS):
        index = int(op_of(node) in ("Max", "Min") and len(node.inputs) > 1 and is_constant(node.inputs[0]))
        if op_of(node) == "Pad" and attribute(node, "mode", "constant") != "constant" and optional_operand(node, 2):
            job.editor.exact("explicit-padding", node, "its value is unused").set_input(node, 2, None)
        grids = _codes_behind(operand(node, index)) if is_float(node.outputs[0]) else []
        if fault := next(filter(None, (_FAULTS[op_of(node)](node, grid) for grid in grids)), ""):
            _bar(job, node, fault, index)


def _pool(node: ir.Node, grid: Grid | None) -> str:
    if counts_padding(node) and _is_shifted(grid):
        return "its padding would be the integer 0"
    if None in (dims(operand(node)) or [None] * 3)[2:]:
        return "its integer kernel is wrong at some sizes"
    scaled = any(affine_of(reader) is not None for reader in readers(node.outputs[0]))
    return "its averages would be rounded to integers" if scaled else ""


def _mean(node: ir.Node, grid: Grid | None) -> str:
    free = rank(operand(node)) == 3 and static_shape(operand(node)) is None
    return "its integer kernel is wrong at some sizes" if free else ""


def _pad(node: ir.Node, grid: Grid | None) -> str:
    fills = attribute(node, "mode", "constant") == "constant"
    wrong = fills and (_is_shifted(grid) or rule_of(node).literal_values(node) not in ([], [0]))
    return "its fill would be the integer 0" if wrong else ""


def _clamp(node: ir.Node, grid: Grid | None) -> str:
    """A Max and a Min in a row become a Clip."""
    numbers = [number for value in node.inputs if (number := scalar_of(value)) is not None]
    # Even a limit on the grid may be cut to the code before it, which a finer grid would show.
    if grid is not None and grid.per_tensor and finest_step_after(node.outputs[0]) >= grid.step / 2:
        limits, (low, high) = clamp_limits(node) or Interval(math.nan, math.nan), grid.bounds
        binding = [n for n in numbers if not ((n == limits.low <= low) or (n == limits.high >= high))]
        numbers = [number for number in binding if not math.isclose(grid.full.round(number), number, rel_tol=1e-6)]
    return "its limits would be rounded to integers" if numbers else ""


def _pair(node: ir.Node, grid: Grid | None) -> str:
    own, earlier = node_grid(node), produced_by(before_moves(operand(node), (Kind.MOVE,)), PAIR)
    if earlier is None or grid is None or own.storage.bits > 8 or own.full == grid.full:
        return ""
    if earlier is operand(node).producer() and produced_by(operand(earlier), "Concat"):
        return "two pairs after a Concat can crash the compiler"
    return "the pair before it would be dropped" if own.step < grid.step else ""


_FAULTS: dict[str, Callable[[ir.Node, Grid | None], str]] = {
    **dict.fromkeys(("Clip", "Max", "Min"), _clamp),
    "AveragePool": _pool,
    "Pad": _pad,
    "ReduceMean": _mean,
    "ReduceSum": lambda node, grid: "its zero point would be summed wrongly" if _is_shifted(grid) else "",
    PAIR: _pair,
}


def keep_weights_right(job: Job) -> None:
    """OpenVINO drops the zero point of a ConvTranspose's weights, and misplaces the scales of a batch of matrices. Such
    weights become floats."""
    for layer in layers_of(job.model, "ConvTranspose", "MatMul"):
        if (stored := layer.stored) is None:
            continue
        if layer.op == "MatMul" and len(stored.shape) > 2 and not stored.grid.per_tensor:
            _as_floats(job, layer, "a scale for each column of a batch of matrices")
        elif layer.op == "ConvTranspose" and stored.grid.zero_point.any():
            _as_floats(job, layer, "weights that have a zero point")


def _as_floats(job: Job, layer: Layer, what: str) -> None:
    stored = stored_of(layer.weight)
    assert stored is not None
    job.editor.exact("dequantize-ahead", layer.node, "weights").set_constant(layer.node, 1, stored.as_floats())
    job.layers.pin(layer, "no-kernel", f"{job.target.name} computes a {layer.op} wrongly with {what}")


def keep_unproved_products_in_float(job: Job) -> None:
    """OpenVINO also runs products on integers that requant counts as float layers, or whose second operand is an
    activation. Nothing guards those against saturation, so a barrier keeps them in float."""
    for layer in layers_of(job.model) if job.target.saturating_pairs else ():
        if (stored := stored_of(before_moves(layer.weight))) is not None:
            symmetric = (stored.grid.zero_point == middle_code(stored.grid.storage)).all()
            unguarded = layer.stored is None or job.why_float(layer) is not None
            if symmetric and unguarded and not layer.depthwise and _codes_behind(layer.input):
                _bar(job, layer.node, "its sums might saturate")
        elif any(map(_may_be_signed, _codes_behind(layer.weight))) and (
            _codes_behind(layer.input) or stored_of(layer.input)
        ):
            _bar(job, layer.node, "its sums might saturate", 1)
            job.layers.pin(layer, "no-kernel", "a product with a symmetric activation can saturate without VNNI")


def _may_be_signed(grid: Grid | None) -> bool:
    """Whether OpenVINO may hold the tensor in int8 with no zero point, as the second operand of a kernel must be."""
    return grid is None or abs(sum(grid.bounds)) <= 2 * grid.step


def keep_factors_unfused(job: Job) -> None:
    """A matrix product takes in the ops after it, and looks for their constants on its last axis, wherever they lie."""
    for layer in layers_of(job.model, "MatMul"):
        count, values = rank(layer.output) or 0, [layer.output]
        for value in values if count > 2 else ():
            for node in readers(value):
                constants = [dims(each) or [] for each in node.inputs if each is not None and is_constant(each)]
                one_source = len(constants) == len(node.inputs) - 1
                across = any(set(sizes[:-1]) - {1} and sizes[-1] == 1 for sizes in constants)
                if op_of(node) == "BatchNormalization" or (
                    across and one_source and has_trait(node, Trait.ELEMENTWISE)
                ):
                    _bar(job, node, "a product would take it in", node.inputs.index(value))
                elif op_of(node) == PAIR or (one_source and has_trait(node, Trait.ELEMENTWISE)):
                    values.append(node.outputs[0])


def keep_extremes_unfused(job: Job) -> None:
    """A maximum or minimum of floats takes in the pair after it, and then compares in the pair's integer type."""
    for node in nodes_of(job.model, "ReduceMax", "ReduceMin", "GlobalMaxPool"):
        grid = grid_of(operand(node))
        for reader in readers(node.outputs[0]) if grid is None or grid.storage.bits > 8 else ():
            if _leads_to_pair(reader):
                _bar(job, reader, "a reduction would take it in", reader.inputs.index(node.outputs[0]))


def _leads_to_pair(node: ir.Node, depth: int = _DEPTH) -> bool:
    if op_of(node) == PAIR:
        return node_grid(node).storage.bits <= 8
    passes = depth > 0 and has_trait(node, Trait.ELEMENTWISE)
    return passes and any(_leads_to_pair(reader, depth - 1) for reader in readers(node.outputs[0]))


def keep_products_apart(job: Job) -> None:
    """On one thread it fuses a row of products of matrices into one kernel, which is wrong or does not load."""
    after_product: set[ir.Value] = set()
    for node in nodes_of(job.model):
        sources = [value for value in node.inputs if value is not None and not is_constant(value)]
        if len(sources) != 1 or len(static_shape(sources[0]) or ()) != 2:
            continue
        if op_of(node) in ("MatMul", "Gemm"):
            if sources[0] in after_product and (pair := produced_by(sources[0], PAIR)) is not None:
                _bar(job, pair, "a row of products would be fused")
            after_product.add(node.outputs[0])
        elif sources[0] in after_product and (op_of(node) == PAIR or has_trait(node, Trait.ELEMENTWISE)):
            after_product.add(node.outputs[0])


def keep_rounding_before_sums(job: Job) -> None:
    """A Conv that takes in a pair, an Add and another pair skips the first pair's rounding, if that is the first op
    that it takes in. A LeakyRelu of slope 1 goes in front: it changes no value, and all stay in one kernel."""
    for node in nodes_of(job.model, "Add", "Sub", "Sum"):
        sources = [value for value in node.inputs if value is not None and not is_constant(value)]
        for source in sources if len(sources) > 1 and _leads_to_pair(node) else ():
            pair = _fused_before(source, PAIR)
            if pair is not None and node_grid(pair).storage.bits <= 8 and _fused_before(operand(pair), "Conv"):
                edit, sums = job.editor.exact("keep-rounding", pair, f"before `{node.name}`"), operand(pair)
                edit.set_input(pair, 0, edit.at(pair).LeakyRelu(sums, alpha=1.0, like=sums))


def _fused_before(value: ir.Value, op: str) -> ir.Node | None:
    """The node of this op that alone leads here, past those that OpenVINO folds into a Conv or a pair."""
    node = value.producer()
    if node is None or len(readers(value)) != 1:
        return None
    if op_of(node) == op:
        return node
    if (affine := affine_of(node)) is not None:
        return _fused_before(operand(node, affine.source), op)
    return _fused_before(operand(node), op) if op_of(node) in ("Relu", "Clip") else None
