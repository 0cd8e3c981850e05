"""Let ONNX Runtime choose between int8 and uint8 weights as it loads a model.

int8 weights are the faster ones, but overflow the kernels of some CPUs. So the file multiplies two small constants
that overflow just there, and an If on the product holds the layer's weights in both types. ONNX Runtime folds the
product with the CPU's own kernel, inlines the branch, folds its casts, and then fuses as usual.

In memory a layer only carries a mark, so that no pass or check has to look into these Ifs.
"""

import functools

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir

from requant.graph.constants import array_of
from requant.graph.edit import Edit, copy_of
from requant.graph.lower import tidy
from requant.graph.nodes import attribute, name_of, nodes_of, operand, produced_by, producer_of
from requant.ops.unsigned import Overflow, SignedWeights, signed_weights_of, unsign_weights
from requant.support.installed import import_onnxruntime

_MARK = "chooses_weights"
_DEPTH = 32
_WEIGHTS = np.full((_DEPTH, 1), -128, np.int8)
_PROBES = {
    overflow: np.repeat(np.array(rows, np.uint8)[:, None], _DEPTH, axis=1)
    # Arm's kernels read a uint8 of 0 as -128. Two rows keep x86 off its kernel for a single row.
    for overflow, rows in ((Overflow.SATURATION, [255, 255]), (Overflow.WRAPPING, [0, 0]), (Overflow.ANY, [255, 0]))
}
"""The activations whose product with `_WEIGHTS` shows each kind of overflow."""


def _exact_sum(activations: np.ndarray) -> np.int32:
    return np.int32((activations.astype(np.int32) @ _WEIGHTS).sum())


@functools.cache
def host_overflow() -> Overflow:
    """What this machine's kernels do. They are asked, as CPU flags do not say which kernel the runtime uses."""
    onnxruntime = import_onnxruntime()
    model = onnx.parser.parse_model("""<ir_version: 7, opset_import: ["": 13]>
        probe (uint8[m, k] x, int8[k, 1] w) => (int32[m, 1] y) { y = MatMulInteger(x, w) }""")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    found = Overflow.NONE
    for overflow in Overflow.ANY:
        if session.run(None, {"x": _PROBES[overflow], "w": _WEIGHTS})[0].sum() != _exact_sum(_PROBES[overflow]):
            found |= overflow
    return found


def mark_choice(layer: ir.Node, overflow: Overflow) -> None:
    """The layer will take uint8 weights on CPUs that have this kind of overflow."""
    layer.meta[_MARK] = overflow


def chosen_for(layer: ir.Node) -> Overflow:
    overflow: Overflow = layer.meta.get(_MARK, Overflow.NONE)
    return overflow


def with_choices(model: ir.Model) -> ir.Model:
    """The model as it is written to a file, with an If for each marked layer."""
    if not any(map(chosen_for, nodes_of(model))):
        return model
    edit = Edit(copy_of(model))
    edit.model.ir_version = max(model.ir_version, 4)  # before that, every initializer had to be an input
    condition = functools.cache(functools.partial(_write_probe, edit))
    for layer in nodes_of(edit.model):
        if (overflow := layer.meta.pop(_MARK, None)) and (weights := signed_weights_of(layer)):
            _write_choice(edit, _own_holder(edit, weights), condition(overflow))
    tidy(edit.model)
    return edit.model


def _write_probe(edit: Edit, overflow: Overflow) -> ir.Value:
    """A condition that is true on the CPUs that are free of this overflow."""
    at, activations = edit.at(edit.model.graph[0], hint="cpu_probe"), _PROBES[overflow]
    sums = at.MatMulInteger(activations, _WEIGHTS, dtype=ir.DataType.INT32, shape=[len(activations), 1])
    total = at.ReduceSum(sums, keepdims=0, shape=[])
    return at.Equal(total, _exact_sum(activations), name="int8_is_exact", dtype=ir.DataType.BOOL, shape=[])


def _own_holder(edit: Edit, weights: SignedWeights) -> ir.Node:
    """ONNX Runtime fuses only a DequantizeLinear with one reader. It copies shared ones, but not those in an If."""
    layer, holder = weights.layer, weights.holder
    result = holder.outputs[0]
    if holder is layer or operand(layer, 1) is not result or (len(result.uses()) == 1 and holder.graph is layer.graph):
        return holder
    own = _twin(edit, holder, layer)
    edit.set_input(layer, 1, own.outputs[0])
    return own


def _twin(edit: Edit, node: ir.Node, before: ir.Node) -> ir.Node:
    op, like = f"{node.domain}.{node.op_type}", node.outputs
    twin = producer_of(edit.at(before).outputs(op, node.inputs, like, None, node.attributes)[0])
    for new, old in zip(twin.outputs, node.outputs, strict=True):
        new.type, new.name = old.type, old.name and new.name
    return twin


def _write_choice(edit: Edit, signed: ir.Node, condition: ir.Value) -> None:
    unsigned = _twin(edit, signed, signed)
    unsign_weights(edit, unsigned)
    old = [value for value in signed.outputs if value.name]
    new = edit.at(signed, hint=name_of(signed)).outputs("If", [condition], old, None, {})
    for inner, outer in zip(old, new, strict=True):
        outer.type, outer.name, inner.name = inner.type, inner.name, edit.names.value(f"{name_of(inner)}_int8")
        inner.replace_all_uses_with(outer, replace_graph_outputs=True)
    branches = {"then_branch": _branch(signed, "int8"), "else_branch": _branch(unsigned, "uint8")}
    edit.set_attributes(producer_of(new[0]), **branches)


def _branch(last: ir.Node, name: str) -> ir.Graph:
    """Move a node into a graph of its own, with the nodes that compute something for it alone."""
    graph, nodes = last.graph, [last]
    assert graph is not None
    for node in nodes:
        for source in node.predecessors():
            private = all(reader in nodes for reader in source.successors())
            if private and source.graph is graph and not any(value.is_graph_output() for value in source.outputs):
                nodes += [source] * (source not in nodes)
    graph.remove(nodes)
    return ir.Graph([], [value for value in last.outputs if value.name], nodes=reversed(nodes), name=name)


def read_choices(model: ir.Model) -> None:
    """Undo `with_choices`, in place."""
    choices = [(node, overflow) for node in nodes_of(model, "If") if (overflow := _probed(operand(node)))]
    if not choices:
        return
    edit = Edit(model)
    for node, overflow in choices:
        results = edit.inline(node, attribute(node, "then_branch"))
        for outer, inner in zip(tuple(node.outputs), results, strict=True):
            edit.supersede(outer, inner)
        producer_of(results[0]).meta["probed"] = overflow
    for layer in nodes_of(model):
        if (weights := signed_weights_of(layer)) and "probed" in weights.holder.meta:
            mark_choice(layer, weights.holder.meta["probed"])
    tidy(model)


def _probed(condition: ir.Value) -> Overflow:
    """The overflow that a condition tests for, if `_write_probe` wrote it."""
    equal = produced_by(condition, "Equal")
    total = equal and produced_by(equal.inputs[0], "ReduceSum")
    product = total and produced_by(total.inputs[0], "MatMulInteger")
    if equal and total and product and len(total.inputs) == 1 and not attribute(total, "axes"):
        given = [array_of(value) for value in (*product.inputs, equal.inputs[1])]
        for overflow, activations in _PROBES.items():
            wanted = [activations, _WEIGHTS, _exact_sum(activations)]
            if len(given) == len(wanted) and all(map(np.array_equal, given, wanted)):  # type: ignore[arg-type]
                return overflow
    return Overflow.NONE
