"""From a lifted graph that is fitted to its target, to an integer model."""

from dataclasses import dataclass

import onnx_ir as ir

from requant.backends.tflite import ports
from requant.backends.tflite.builder import FIX_SIZES
from requant.backends.tflite.dialect import Dialect
from requant.backends.tflite.kernels import FUSED_ACTIVATIONS, KERNELS
from requant.backends.tflite.layout import View
from requant.backends.tflite.model import Model, Tensor
from requant.backends.tflite.ops import TRANSLATORS
from requant.backends.tflite.ops.patterns import translate_pattern
from requant.backends.tflite.ops.pointwise import look_up
from requant.backends.tflite.refusals import Refusals
from requant.backends.tflite.substitutes import substitute_operators
from requant.backends.tflite.ties import round_ties_to_even
from requant.backends.tflite.translation import Translation
from requant.graph.constants import stored_of
from requant.graph.interface import Interface
from requant.graph.lifted import PAIR, grid_after, node_grid
from requant.graph.nodes import is_float, is_read, name_of, op_of
from requant.grid import Grid
from requant.kernels.layer import Layer
from requant.ops import Trait, has_trait
from requant.ops.geometry import Window
from requant.passes.job import Job
from requant.support.errors import InputError

_OPTION = "fusedActivationFunction"


@dataclass(frozen=True)
class Cut:
    """A tensor of the model that holds the result of a pair."""

    name: str
    view: View
    grid: Grid


@dataclass(frozen=True)
class Translated:
    model: Model
    inputs: list[ports.Port]
    outputs: list[ports.Port]
    cuts: list[Cut]


def has_no_translation(node: ir.Node) -> bool:
    """Whether it must be written in simpler ONNX ops first."""
    if op_of(node) == "MaxPool":
        return not Window.of(node).dense
    extra_outputs = op_of(node) in ("Dropout", "LayerNormalization") and any(map(is_read, node.outputs[1:]))
    return extra_outputs or op_of(node) not in TRANSLATORS


def translate(job: Job, interface: Interface, dialect: Dialect) -> Translated:
    t, graph = Translation(job, dialect), job.model.graph
    if not t.storages:
        message = f"the target {job.target.name} has no type of activations that {dialect.name} has"
        raise InputError(message, "leave out `--target`")
    inputs, refusals = ports.open_inputs(t), Refusals(t)
    for node in graph:
        if node.outputs and node.outputs[0] not in t.views and stored_of(node.outputs[0]) is None:
            try:
                hidden = refusals.hides(node) and (op_of(node) in TRANSLATORS or has_trait(node, Trait.ELEMENTWISE))
                refusals.stand_in(node, None) if hidden else _translate_node(t, node)
            except InputError as error:
                refusals.stand_in(node, error)
    refusals.raise_for(graph.outputs)
    outputs = ports.open_outputs(t, interface.output_names)
    t.model.prune()
    inputs = ports.as_codes(t, inputs) if t.job.has_integer_ports else inputs
    round_ties_to_even(t)
    if dialect.integer_only:
        substitute_operators(t)
        refusals.raise_for_missing_kernels()
    fuse_activations(t.model)
    t.model.description = job.model.doc_string or "Written by requant"
    t.model.metadata = dict(job.model.metadata_props)
    made = t.model.producers()
    cuts: dict[Tensor, Cut] = {}
    for node in graph:
        view = t.views.get(node.outputs[0]) if op_of(node) == PAIR else None
        if view is not None and view.tensor in made and view.can_arrange and node_grid(node).stable:
            cuts.setdefault(view.tensor, Cut(name_of(node.outputs[0]), view, node_grid(node)))
    return Translated(t.model, inputs, outputs, list(cuts.values()))


def _translate_node(t: Translation, node: ir.Node) -> None:
    op = op_of(node)
    # A MatMul takes in the Add of its bias.
    results = [Layer(node).output] if op == "MatMul" and is_float(node.inputs[1]) else node.outputs
    grids = {grid and t.carrier(grid) for grid in (grid_after(value) for value in results if value.uses())}
    wanted = grids.pop() if len(grids) == 1 else None
    t.wanted = None if wanted is None else wanted.full
    t.node, t.op, t.hint = name_of(node), op, name_of(results[0])
    if translate_pattern(t, node):
        return
    if op in TRANSLATORS:
        TRANSLATORS[op](t, node)
    elif has_trait(node, Trait.RECURRENT):
        raise t.unsupported("it is unrolled, which takes a fixed number of steps", FIX_SIZES)
    elif not (has_trait(node, Trait.ELEMENTWISE) and look_up(t, node)):
        raise t.unsupported("the writer has no translation of this op")


def fuse_activations(model: Model) -> None:
    """Let the operator before a clamp apply it."""
    producers, readers, kept = model.producers(), model.readers(), []
    for operator in model.operators:
        source, result = operator.sources[0], operator.outputs[0]
        before = producers.get(source) if operator.kind in FUSED_ACTIVATIONS else None
        alone = len(readers[source]) == 1 and source not in model.outputs and source.grid == result.grid
        if before is not None and alone and KERNELS[before.kind].fuses and _OPTION not in before.options:
            before.options[_OPTION] = FUSED_ACTIVATIONS[operator.kind]
            before.outputs = [result]
        else:
            kept.append(operator)
    model.operators = kept
