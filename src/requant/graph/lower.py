"""Turn a lifted graph back into plain ONNX: first split the pairs, then spell out each half."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from requant.graph.builder import Builder
from requant.graph.edit import Edit
from requant.graph.lifted import BARRIER, DEQUANTIZE, PAIR, QUANTIZE, node_grid, origin_of, release
from requant.graph.nodes import CONTRIB, LIFTED, name_of, nodes_of, operand, produced_by, producer_of, rank
from requant.graph.opset import DIVIDES_AS_SCALE_FROM, opset_of, upgrade
from requant.graph.shapes import CONTRIB_PAIR_OPS, forget_inferred_symbols
from requant.grid import Grid

_ALLOW_ZERO_OPSET = 14
_RMS_NORM_OPSET = 23


@dataclass(frozen=True)
class Meaning:
    """What a tensor of codes stands for: a float tensor, known by any of `names`, rounded to `grid`.

    It is kept in `value.meta["meaning"]`, and tells verification where to cut.
    """

    names: tuple[str, ...]
    grid: Grid
    approximate: bool = False


def split_pairs(edit: Edit) -> None:
    """Make each Pair a Quantize and a Dequantize, so that ops can be moved onto the codes between them."""
    for pair in nodes_of(edit.model, PAIR):
        source, result, grid = operand(pair), pair.outputs[0], node_grid(pair)
        undone = produced_by(source, DEQUANTIZE)
        if undone is not None and node_grid(undone) == grid and grid.stable:
            edit.replace(result, source)
            continue
        codes = edit.lifted(QUANTIZE, source, grid, before=pair, hint=f"{name_of(result)}_codes")
        if "quantize_names" in pair.meta:
            producer_of(codes).name, codes.name = pair.meta["quantize_names"]
        if "inner" not in pair.meta:  # another copy may have clamped before it, so it is no place to compare
            codes.meta["meaning"] = _meaning(pair)
        producer_of(codes).meta["origin"] = origin_of(pair)
        edit.rebuild(pair, edit.lifted(DEQUANTIZE, codes, grid.full, before=pair))
    for node in nodes_of(edit.model, QUANTIZE):
        undone = produced_by(operand(node), DEQUANTIZE)
        if undone is not None and node_grid(undone) == node_grid(node) and node_grid(node).stable:
            edit.replace(node.outputs[0], operand(undone))


def _meaning(pair: ir.Node) -> Meaning:
    grid = node_grid(pair)
    if "limits" in pair.meta and grid.stable:
        grid = grid.but(codes=tuple(grid.quantize(list(pair.meta["limits"])).astype(int).tolist()))
    return Meaning((name_of(pair.outputs[0]), name_of(operand(pair))), grid, origin_of(pair).approximate)


def parameters(edit: Edit, grid: Grid, hint: str) -> list[ir.Value]:
    """A grid's scale and zero point, as initializers."""
    zero_point = grid.zero_point.astype(grid.storage.dtype)
    return [edit.constant(grid.scale, f"{hint}_scale"), edit.constant(zero_point, f"{hint}_zero_point")]


def clamp_codes(edit: Edit, codes: ir.Value, grid: Grid, before: ir.Node) -> ir.Value:
    """Codes that saturate at their storage's limits, clipped to the grid's narrower range."""
    if not grid.narrowed:
        return codes
    return edit.at(before).Clip(codes, grid.qmin, grid.qmax, like=codes)


def lower(edit: Edit, *, contrib: bool = False) -> None:
    """Write standard Q and DQ nodes. A grid too new for the model's opset raises the opset, unless `contrib`
    permits ONNX Runtime's own nodes."""
    model = edit.model
    release(model)
    for node in nodes_of(model, BARRIER):
        edit.rebuild(node, edit.at(node).Max(operand(node), operand(node), like=node.outputs[0]))
    split_pairs(edit)
    needed = _opset_for_new_ops(model)
    contrib = contrib and needed <= opset_of(model)
    # Grids divide in float32, as every node did before a newer opset made it say so.
    wide = {name_of(node) for node in nodes_of(model, QUANTIZE)}
    for node in nodes_of(model, QUANTIZE, DEQUANTIZE):
        needed = max(needed, version := opset_for(node_grid(node)))
        contrib = contrib and not node_grid(node).block_size  # its own nodes have no blocks
        _spell_out(edit, node, CONTRIB if version > opset_of(model) else "")
    tidy(model)
    if needed > opset_of(model) and not contrib:
        upgrade(model, needed)
        for node in nodes_of(model, *CONTRIB_PAIR_OPS):
            node.domain = ""
        tidy(model)
    for node in nodes_of(model, "QuantizeLinear") if opset_of(model) >= DIVIDES_AS_SCALE_FROM else ():
        if not node.domain and name_of(node) in wide and operand(node, 1).dtype != ir.DataType.FLOAT:
            edit.set_attributes(node, precision=ir.DataType.FLOAT)


def _opset_for_new_ops(model: ir.Model) -> int:
    """Passes may write these forms at any opset, and ONNX Runtime's own domain has nothing like them."""
    if any(nodes_of(model, "RMSNormalization")):
        return _RMS_NORM_OPSET
    return _ALLOW_ZERO_OPSET if any("allowzero" in node.attributes for node in nodes_of(model, "Reshape")) else 0


def lowered_copy(model: ir.Model) -> ir.Model:
    """A lifted model as it stands, in a form that ONNX Runtime runs. Its outputs may have other names."""
    edit = Edit(model.clone())
    for pair in nodes_of(edit.model, PAIR):
        grid = node_grid(pair)
        if grid.narrowed and grid.stable and grid.storage.bits != 8:  # its Clip of real values would let NaN by
            # Its name must not be one that a later pass gives to another pair on the same tensor.
            full = edit.lifted(PAIR, operand(pair), grid.full, hint=f"{name_of(pair.outputs[0])}_unclamped")
            edit.set_input(pair, 0, full)
            producer_of(full).meta.update(inner=True, origin=origin_of(pair))
    lower(edit, contrib=True)
    return edit.model


def tidy(model: ir.Model) -> None:
    """Drop unused initializers and opset imports."""
    nodes = list(nodes_of(model))
    used = {value for node in nodes for value in node.inputs}
    for graph in model.graphs():
        for name, value in list(graph.initializers.items()):
            if value not in used and not value.is_graph_input() and not value.is_graph_output():
                del graph.initializers[name]
    domains = {"", *(node.domain for node in nodes)}
    for domain in list(model.opset_imports):
        if domain not in domains and (domain == LIFTED or not model.functions):
            del model.opset_imports[domain]
    forget_inferred_symbols(model)


def opset_for(grid: Grid) -> int:
    if grid.storage.bits == 2:
        return 25
    if grid.storage.bits in (4, 16) or grid.block_size:
        return 21
    return 13 if grid.scale.dtype == np.float32 else 19


def _clamp_values(at: Builder, source: ir.Value, grid: Grid) -> ir.Value:
    if grid.per_tensor:
        return at.Clip(source, *grid.dequantize([grid.qmin, grid.qmax]))
    shape = grid.spread(grid.scale, [1] * (rank(source) or 0)).shape
    ends = [grid.but(axis=0).dequantize(np.full(shape, code)) for code in (grid.qmin, grid.qmax)]
    return at.Min(at.Max(source, np.minimum(*ends)), np.maximum(*ends))


def _spell_out(edit: Edit, node: ir.Node, domain: str) -> None:
    grid, source, result = node_grid(node), operand(node), node.outputs[0]
    attributes = {} if grid.axis is None else {"axis": grid.axis}
    if grid.block_size:
        attributes["block_size"] = grid.block_size
    quantizes = node.op_type == QUANTIZE
    # Runtimes clip 8-bit integers, and few other sizes.
    spreads = grid.per_tensor or (not grid.block_size and source.shape is not None)
    clips_codes = quantizes and (grid.storage.bits == 8 or not spreads)
    if quantizes and grid.narrowed and not clips_codes:
        source = _clamp_values(edit.at(node, like=source), source, grid)
    inputs = [source, *parameters(edit, grid, name_of(result))]
    if not (quantizes and grid.narrowed):  # the common case is done in place
        node.domain, node.op_type = domain, f"{node.op_type}Linear"
        if domain:
            edit.model.opset_imports.setdefault(domain, 1)
        edit.set_attributes(node, grid=None, **attributes)
        node.resize_inputs(3)
        for index in (1, 2):
            node.replace_input_with(index, inputs[index])
        return
    codes = edit.at(node)[f"{domain}.QuantizeLinear"](*inputs, like=result, **attributes)
    clipped = clamp_codes(edit, codes, grid, node) if clips_codes else codes
    clipped.meta.update(result.meta)
    producer_of(codes).name = node.name
    edit.supersede(result, clipped)
