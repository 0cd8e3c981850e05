"""Give a layer a new bias."""

from requant.graph.constants import Stored
from requant.graph.edit import Edit
from requant.grid import Array
from requant.kernels.layer import Layer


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
    edit.interpose(product, edit.at().Add(product, value, like=product))
