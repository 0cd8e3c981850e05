"""`--input-value`: make inputs constants, and keep of each If on them only the branch that is taken."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike
from onnx_ir.passes.common import LiftSubgraphInitializersToMainGraphPass

from requant.graph.constants import declared_constant, read
from requant.graph.edit import Edit
from requant.graph.evaluate import Evaluator
from requant.graph.interface import fed_inputs
from requant.graph.lower import tidy
from requant.graph.nodes import attribute, bodies, dims, fits, name_of, nodes_of
from requant.graph.opset import opset_of
from requant.grid import Array
from requant.ops import Trait, has_trait
from requant.support.errors import InputError, unknown_name


def fix_input_values(model: ir.Model, values: Mapping[str, ArrayLike]) -> None:
    """They are inputs no more, so that no caller can give another value and have it ignored."""
    inputs = {name_of(value): value for value in model.graph.inputs}
    for name, given in values.items():
        if name not in inputs:
            raise unknown_name("input", name, inputs)
        array, value = _fitted(inputs[name], given), inputs[name]
        model.graph.inputs.remove(value)
        value.const_value, value.shape = ir.Tensor(array, name=name), ir.Shape(array.shape)
        model.graph.initializers[name] = value
    if not fed_inputs(model):
        raise InputError("`--input-value` leaves the model no input", "give it only for settings")
    _take_branches(model)
    tidy(model)


def _fitted(value: ir.Value, given: ArrayLike) -> Array:
    """One number fills the input. A flat list takes its shape."""
    if not isinstance(value.type, ir.TensorType) or value.type.dtype == ir.DataType.STRING:
        raise InputError(f"the input `{value.name}` is no tensor of numbers", "`--input-value` fixes only those")
    dtype, shape = value.type.dtype.numpy(), dims(value)
    misfit = InputError(
        f"the input `{value.name}` is {dtype}{value.shape or []}, and cannot be {given!r}",
        "give one number of its type, or one for each element",
    )
    try:
        with np.errstate(all="ignore"):
            array = (stated := np.asarray(given)).astype(dtype)
        if shape is not None and not fits(value, array.shape):
            ones, free = [size or 1 for size in shape], [size or -1 for size in shape]
            stated, array = (np.full(ones, x.ravel()[0]) if x.size == 1 else x.reshape(free) for x in (stated, array))
    except (TypeError, ValueError, OverflowError):
        raise misfit from None
    if stated.dtype.kind not in "biuf" or not (array == stated if dtype.kind in "biu" else np.isfinite(array)).all():
        raise misfit
    return array


def _take_branches(model: ir.Model) -> None:
    if not any(nodes_of(model, "If")):
        return
    LiftSubgraphInitializersToMainGraphPass()(model)
    edit, known = Edit(model), dict[ir.Value, Array | None]()
    for node in list(nodes_of(model, "If")):
        tested = node.inputs[0]  # it has none inside a branch that was dropped
        if tested is not None and (condition := _computed(tested, opset_of(model), known)) is not None:
            results = edit.inline(node, attribute(node, "then_branch" if condition.item() else "else_branch"))
            for old, new in zip(tuple(node.outputs), results, strict=True):
                copy = edit.at(node).Identity(new, like=old)
                copy.type = old.type or new.type
                if old.uses() or old.is_graph_output():
                    edit.supersede(old, copy)
    edit.prune_all()


def _computed(value: ir.Value, opset: int, known: dict[ir.Value, Array | None]) -> Array | None:
    """Its values, if only constants lead to it."""
    if value in known or value.is_graph_input():
        return known.get(value)
    if (tensor := declared_constant(value)) is not None:
        return read(tensor)
    node, known[value] = value.producer(), None
    if node is None or node.domain or bodies(node) or has_trait(node, Trait.RANDOM):
        return None
    arrays = []
    for source in node.inputs:
        arrays.append(array := None if source is None else _computed(source, opset, known))
        if source is not None and array is None:
            return None
    known.update(zip(node.outputs, map(np.asarray, Evaluator(node, opset)(arrays)), strict=False))
    return known[value]
