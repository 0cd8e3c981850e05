"""`--outputs`: make other tensors a model's outputs, and drop what they do not need."""

from collections.abc import Sequence

import onnx_ir as ir

from requant.frontend.opening import open_model
from requant.graph.edit import Edit
from requant.graph.lower import tidy
from requant.graph.names import values_by_name
from requant.graph.nodes import name_of
from requant.graph.shapes import forget_inferred_symbols
from requant.passes.conservative import unmatched
from requant.support.errors import InputError


def cut(model: ir.Model, names: Sequence[str]) -> None:
    """A node's name stands for its outputs. The inputs all stay, so that callers need not change."""
    places = {name_of(node): [value for value in node.outputs if value.name] for node in model.graph}
    places |= {name_of(value): [value] for node in model.graph for value in node.outputs if value.name}
    for name in (name for name in names if name not in places):
        if name in values_by_name(model):
            message = f"`{name}` is an input, a constant, or inside a body, and so cannot be an output"
            raise InputError(message, "name a tensor that a node of the main graph makes")
        raise unmatched("`--outputs`", name, "tensor or node", places)
    forget_inferred_symbols(inferred := open_model(model))
    known, outputs = values_by_name(inferred), list(dict.fromkeys(v for name in names for v in places[name]))
    for value in (value for value in outputs if not value.is_graph_output()):
        twin = known.get(name_of(value), value)
        if twin.type is None:
            raise InputError(f"the type of `{value.name}` is not known", "cut before the op that requant does not know")
        value.type, value.shape = twin.type, twin.shape
    model.graph.outputs[:], edit = outputs, Edit(model)
    for node in reversed(list(model.graph)):
        edit.prune(next(iter(node.outputs), None))
    tidy(model)
