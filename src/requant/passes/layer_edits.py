"""Give a layer a new weight or bias."""

from __future__ import annotations

from requant.graph.constants import Stored
from requant.graph.editor import Edit
from requant.graph.nodes import name_of
from requant.grid import Array
from requant.ops.layers import Layer


def set_weight(edit: Edit, layer: Layer, weight: Stored) -> None:
    edit.set_input(layer.node, 1, edit.stored(weight, layer.node, name_of(layer.weight)))


def set_bias(edit: Edit, layer: Layer, bias: Stored | Array) -> None:
    """`bias` is all that is added: a Gemm's beta goes. A MatMul that had none gets an Add, with a new output."""
    slot, hint = layer.bias_slot, f"{layer.name}_bias"
    assert layer.weight.dtype is not None
    if isinstance(bias, Stored):
        value = edit.stored(bias, layer.node, hint)
    else:
        value = edit.constant(bias.astype(layer.weight.dtype.numpy()), hint)
    if slot is not None or layer.op != "MatMul":
        edit.set_input(*(slot or (layer.node, 2)), value)
        edit.set_attributes(layer.node, beta=None)
        return
    product = layer.node.outputs[0]
    uses = product.uses()
    total = edit.add("Add", [product, value], like=product)
    for node, index in uses:
        node.replace_input_with(index, total)
