"""Cut an ONNX result at its tensors of codes, and compare each region with the reference in steps of its grid."""

import contextlib
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from requant.execution.segments import can_cross
from requant.execution.session import Feed
from requant.frontend.lift import RAW_OPS, read_grid
from requant.graph.constants import LAZY_FROM, array_of, read, tensor_of
from requant.graph.edit import Edit
from requant.graph.lower import Meaning
from requant.graph.names import values_by_name
from requant.graph.nodes import bodies, is_float, name_of, op_of
from requant.ops import before_moves
from requant.record import RegionCheck
from requant.support.errors import RunError
from requant.verification.kinds import jumps
from requant.verification.limits import RegionJudge
from requant.verification.replay import Anchor, replay_onnx
from requant.verification.runtime import Runtime
from requant.verification.ties import is_ranking, with_ties_in_order


def anchors_of(result: ir.Model, reference: ir.Model) -> dict[ir.Value, Anchor]:
    """The tensors of codes, in a model that requant lowered, whose float meaning the reference still has."""
    values = [*reference.graph.inputs, *(value for node in reference.graph for value in node.outputs)]
    known = {name_of(value) for value in values if can_cross(value)}
    anchors = {}
    for node in result.graph:
        for value in node.outputs:
            meaning: Meaning | None = value.meta.get("meaning")
            name = None if meaning is None else next((name for name in meaning.names if name in known), None)
            if meaning is not None and name is not None and meaning.grid.stable and can_cut(value):
                anchors[value] = Anchor(name, meaning.grid, meaning.approximate, rounded=name == meaning.names[0])
            elif name_of(value) in known and (
                has_run_time_grid(value)
                or any(map(_rounds_at_run_time, value.consumers()))
                or is_decided_on(value)
                or (is_ranking(value) and can_cut(value))
            ):
                anchors[value] = Anchor(name_of(value))
    return anchors


def is_decided_on(value: ir.Value) -> bool:
    """Whether it holds computed floats that an op which jumps reads. Cut there, the op has nothing to magnify."""
    if not is_float(value) or not any(map(jumps, value.consumers())) or not can_cut(value):
        return False
    node = before_moves(value).producer()
    decomposed_rounding = any(op_of(reader) == "Round" for reader in value.consumers())
    return node is not None and op_of(node) not in RAW_OPS and not decomposed_rounding


def has_run_time_grid(codes: ir.Value) -> bool:
    """Whether codes are rounded on a scale that is found at run time. They have no grid to be compared on, but the
    reference has the very same tensor."""
    node = codes.producer()
    if node is None or node.op_type != "QuantizeLinear" or codes.dtype not in (ir.DataType.INT8, ir.DataType.UINT8):
        return False
    return any(value is not None and array_of(value) is None for value in node.inputs[1:]) and can_cut(codes)


def _rounds_at_run_time(node: ir.Node) -> bool:
    """Flipped codes spread from these as from any pair, but there are no codes to cut at."""
    return node.op_type in ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "MatMulNBits")


def can_cut(codes: ir.Value) -> bool:
    """A cut between two pairs of one type in a row would hide a runtime's merging of them."""
    nodes = codes.consumers()
    after = (later for node in nodes if "Dequantize" in node.op_type for later in node.successors())
    requantized = any(node.op_type == "QuantizeLinear" and node.outputs[0].dtype == codes.dtype for node in after)
    return can_cross(codes) and not requantized and all(node.graph is codes.graph for node in nodes)


def _cut_between_pairs(
    result: ir.Model, anchors: Mapping[ir.Value, Anchor], runtime: Runtime
) -> tuple[ir.Model, dict[ir.Value, Anchor]]:
    """A copy in which each pair that must not be cut in half is doubled, and its cuts, which lie between the two.

    Fed bare codes, some runtimes would run the region in float and hide their faults.
    """
    result = result.clone()
    edit, values, moved = Edit(result), values_by_name(result), {}
    for codes, anchor in ((values[name_of(value)], anchor) for value, anchor in anchors.items()):
        quantize, after = codes.producer(), codes.consumers()
        whole = quantize is not None and quantize.op_type == "QuantizeLinear" and not codes.is_graph_output()
        whole = whole and bool(after) and all(node.op_type == "DequantizeLinear" for node in after)
        whole = whole and runtime.fuses_pair(codes)
        if not whole or quantize is None or anchor.grid is None or read_grid(quantize) != anchor.grid:
            moved[codes] = anchor
            continue
        grid, real_type = quantize.inputs[1:], anchor.grid.scale.dtype
        layout = {name: attr for name, attr in quantize.attributes.items() if name in ("axis", "block_size")}
        dtype = ir.DataType.from_numpy(real_type)
        real = edit.at()[f"{quantize.domain}.DequantizeLinear"](codes, *grid, like=codes, dtype=dtype, **layout)
        again = edit.at()[f"{quantize.domain}.QuantizeLinear"](real, *grid, like=codes, **quantize.attributes)
        edit.interpose(codes, again, real)
        real.meta["meaning"] = codes.meta.pop("meaning", None)
        moved[real] = replace(anchor, real=real_type)
    return result, moved


def check_regions(
    reference: ir.Model,
    result: ir.Model,
    anchors: Mapping[ir.Value, Anchor],
    feeds: Sequence[Feed],
    runtime: Runtime,
    *,
    whole_pairs: bool = False,
    only: Container[ir.Value] | None = None,
) -> list[RegionCheck]:
    """One check for each anchor and each output, or `only` for some, in running order."""
    if whole_pairs:
        # A runtime may not load a part that is a 16-bit pair and nothing else. Then the cuts stay at the codes.
        with contextlib.suppress(RunError):
            return check_regions(reference, *_cut_between_pairs(result, anchors, runtime), feeds, runtime)
    checked = dict(anchors)
    for ours, theirs in zip(result.graph.outputs, reference.graph.outputs, strict=True):
        if can_cross(ours):
            checked.setdefault(ours, Anchor(name_of(theirs)))
    checked = {value: anchor for value, anchor in checked.items() if only is None or value in only}
    inspector = RegionJudge(reference, result, anchors, runtime.tolerance)
    return [
        inspector.judge(value, checked[value], wants, with_ties_in_order(value, wants, gots, inputs))
        for value, wants, gots, inputs in replay_onnx(reference, feeds, result, runtime.load, anchors, checked)
    ]


def changed_regions(reference: ir.Model, result: ir.Model, cuts: Container[ir.Value]) -> set[ir.Value]:
    """The tensors of the result whose regions are not, node for node, those of the reference."""

    def spelling(node: ir.Node) -> object:
        tensors = [(value, tensor_of(value)) for value in node.inputs]
        inputs = [
            value and value.name
            if t is None
            else (t.dtype, t.shape, read(t).tobytes())
            if t.size < LAZY_FROM
            else id(t)
            for value, t in tensors
        ]
        return (
            op_of(node),
            inputs,
            list(map(name_of, node.outputs)),
            {name: attr.value for name, attr in node.attributes.items()},
        )

    twins, changed = values_by_name(reference), set[ir.Value]()
    for node in result.graph:
        twin = twins[name].producer() if node.outputs and (name := name_of(node.outputs[0])) in twins else None
        inherits = any(value in changed and value not in cuts for value in node.inputs)
        if twin is None or inherits or bodies(node) or spelling(node) != spelling(twin):
            changed.update(node.outputs)
    outputs = zip(result.graph.outputs, reference.graph.outputs, strict=True)
    return changed | {ours for ours, theirs in outputs if ours.name != theirs.name}
