"""Make a decoder's attention fast, with no assumption about its mask or its positions.

GroupQueryAttention is not written. It reads the cache once for each query head, and so is slower than this form.
"""

import math

import onnx_ir as ir

from requant.backends.onnxruntime.projections import merge_projections
from requant.frontend.dialects.fused import normalized
from requant.frontend.dialects.rotary import positions_from
from requant.graph.builder import Builder
from requant.graph.constants import array_of, is_constant, scalar_of
from requant.graph.edit import Edit
from requant.graph.lifted import QUANTIZE, node_grid
from requant.graph.lower import Meaning
from requant.graph.nodes import (
    CONTRIB,
    dims,
    is_float,
    name_of,
    nodes_of,
    op_of,
    operand,
    produced_by,
    producer_of,
    rank,
    sole_reader,
)
from requant.ops.attention import (
    DecomposedRotary,
    SharedHeads,
    decomposed_rotary,
    fixed_size,
    same_sizes,
    shared_heads,
    symbolic_sizes,
    treats_all_alike,
)
from requant.ops.geometry import reduced_axes
from requant.ops.patterns import decomposed_norms
from requant.ops.qoperators import WEIGHT_AT
from requant.passes.job import Job


def speed_up_attention(job: Job) -> None:
    count = len(job.editor.report.rewrites)
    _group_queries(job)
    _fuse_rotaries(job)
    if len(job.editor.report.rewrites) > count:  # a step of a decoder is so short that each small op counts
        _fix_reshapes(job)
        merge_projections(job)
        _respell_norms(job)


def _group_queries(job: Job) -> None:
    """The query heads that share a key or value head become rows of one product, so the cache is never copied."""
    for node in nodes_of(job.model, "MatMul", "QLinearMatMul", f"{CONTRIB}.MatMulIntegerToFloat"):
        index = WEIGHT_AT.get(node.op_type, 1)
        found, heads = shared_heads(operand(node, index)), fixed_size(operand(node), 1)
        if found is None or rank(operand(node)) != 4 or not heads or heads != fixed_size(operand(node, index), 1):
            continue
        grids = (value for at, value in enumerate(node.inputs) if value is not None and at not in (0, index))
        if any(scalar_of(value) is None for value in grids) or not job.choices.wants("group-queries", node):
            continue
        if edit := job.editor.bounded("group-queries", node, f"{found.group} to a head"):
            _write_grouped(edit, node, index, found, heads)


def _write_grouped(edit: Edit, node: ir.Node, index: int, found: SharedHeads, heads: int) -> None:
    # The runtime takes a factor into the product only if no Reshape lies between them.
    scaling = sole_reader(node.outputs[0], "Mul", "Div") if len(node.outputs[0].uses()) == 1 else None
    scaling = scaling if treats_all_alike(scaling) else None
    result = (scaling or node).outputs[0]
    at, rows, cache = edit.at(scaling or node, hint=name_of(node)), operand(node), found.source
    linear = is_float(rows) and all(op_of(step) in ("Mul", "Div") for step in found.steps)
    for step in found.steps:
        if linear:  # there are fewer queries than keys
            rows = _again(at, step, rows)
        else:
            before, cache = cache, _again(at, step, cache)
            if op_of(step) == QUANTIZE and before is found.source and "meaning" in step.outputs[0].meta:
                approximate = step.outputs[0].meta["meaning"].approximate
                cache.meta["meaning"] = Meaning((name_of(cache), name_of(before)), node_grid(step), approximate)
    inputs = list(node.inputs)
    inputs[0] = at.Reshape(rows, [0, heads // found.group, -1, 0], shape=[None] * 4)
    inputs[index] = at.Transpose(cache, perm=[0, 1, 3, 2], shape=[None] * 4) if found.transposed else cache
    product = at[op_of(node)](*inputs, dtype=result.dtype, shape=[None] * 4)
    producer_of(product).name = node.name
    whole = at.Reshape(product if scaling is None else _again(at, scaling, product), [0, heads, -1, 0], like=result)
    whole.meta.update(result.meta)
    edit.supersede(result, whole)


def _again(at: Builder, step: ir.Node, value: ir.Value) -> ir.Value:
    """An elementwise node, on another tensor."""
    op, dtype = f"{step.domain}.{step.op_type}", step.outputs[0].dtype
    return at[op](
        value, *step.inputs[1:], like=value, dtype=dtype, **{"to": dtype} if op == ".Cast" else step.attributes
    )


def _fuse_rotaries(job: Job) -> None:
    known: dict[object, list[ir.Value]] = {}
    for node in nodes_of(job.model, "Add"):
        found, result = decomposed_rotary(node), node.outputs[0]
        if found is None or result.dtype != ir.DataType.FLOAT or not job.choices.wants("fuse-rotary", node):
            continue
        if edit := job.editor.bounded("fuse-rotary", node):
            batch, _, *others = symbolic_sizes(result)
            key = node.graph, _spelling(found.cos), _spelling(found.sin), batch, *others
            if key not in known:
                known[key] = _angles(edit.at(node, hint=name_of(found.cos)), found)
            edit.rebuild(node, edit.at(node)[f"{CONTRIB}.RotaryEmbedding"](found.source, *known[key], like=result))


def _spelling(table: ir.Value) -> object:
    """Each layer may give the same angles their axis of heads anew."""
    node = produced_by(table, "Unsqueeze")
    axes = None if node is None else array_of(node.inputs[1])
    return table if node is None or axes is None else (operand(node), *axes.ravel().tolist())


def _angles(at: Builder, found: DecomposedRotary) -> list[ir.Value]:
    """The kernel looks its angles up by position. It gets the model's own, as tables with a row for each token."""
    half, shape = (fixed_size(found.source, 3) or 0) // 2, at.Shape(found.source)
    batch, length = at.Gather(shape, 0), at.Gather(shape, 2)
    positions = positions_from(at, at.Unsqueeze(at.Mul(at.Range(0, batch, 1), length), [1]), found.source, 2)
    full = at.Add(at.Mul(shape, [1, 0, 1, 0]), [0, 1, 0, half])
    halves = (at.Expand(at.Slice(table, [0], [half], [-1]), full) for table in (found.cos, found.sin))
    return [positions, *(at.Flatten(table, axis=3) for table in halves)]


def _fix_reshapes(job: Job) -> None:
    """A shape that is computed at each run, from sizes that the input has in the same places, is a constant."""
    for node in nodes_of(job.model, "Reshape"):
        before, after = symbolic_sizes(operand(node)), symbolic_sizes(node.outputs[0])
        if is_constant(node.inputs[1]):
            continue
        sizes = [
            0 if same_sizes(before[axis : axis + 1], [size]) else size if isinstance(size, int) and size else None
            for axis, size in enumerate(after)
        ]
        if sizes and None not in sizes:
            edit = job.editor.exact("constant-shape", node)
            edit.rebuild(node, edit.at(node).Reshape(operand(node), sizes, like=node.outputs[0]))


def _respell_norms(job: Job) -> None:
    """The runtime fuses an RMS norm only if it has a Pow and a Div. Its own op for it is in no opset."""
    for norm in decomposed_norms(job.model):
        x, ops = norm.source, [op_of(node) for node, _ in norm.statistics] + [op_of(norm.final)]
        scaling, width = sole_reader(norm.final.outputs[0], "Mul"), fixed_size(x, -1)
        if not norm.whole or scaling is None or x.dtype != ir.DataType.FLOAT or (ops[0] == "Pow" and "Div" in ops):
            continue
        if not width or reduced_axes(norm.statistics[1][0]) != [len(symbolic_sizes(x)) - 1]:
            continue
        gain = operand(scaling, int(scaling.inputs[0] is norm.final.outputs[0]))
        if not math.isclose(norm.weight * width, 1) or not is_constant(gain) or dims(gain) != [width]:
            continue
        if edit := job.editor.bounded("respell-norm", norm.final):
            result = normalized(edit.at(scaling), x, gain, None, norm.epsilon, centred=False)
            result.shape = scaling.outputs[0].shape
            edit.rebuild(scaling, result)
