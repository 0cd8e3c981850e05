"""Lower any set of nodes of a lifted graph that is fitted to its target: a whole model, or one island of it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from requant.analysis.dynamic import MEASURES, PACKED_PRODUCT
from requant.graph.constants import is_constant, stored_of
from requant.graph.interface import fed_inputs
from requant.graph.lifted import PAIR, grid_after, node_grid
from requant.graph.nodes import is_read, name_of, op_of, operand, rank
from requant.grid import Grid
from requant.kernels.epilogue import Epilogue
from requant.kernels.match import match
from requant.kernels.table import Table, Tables
from requant.ops import Trait, has_trait
from requant.ops.geometry import Window
from requant.passes.decompose import IN_FLOAT, decompose
from requant.passes.decompose.formulas import cropped_average
from requant.passes.job import Job
from requant.program.capabilities import Capabilities
from requant.program.ir import Program, Tensor
from requant.program.layout import View
from requant.program.lower import ports
from requant.program.lower.families import TRANSLATORS
from requant.program.lower.families.patterns import translate_pattern
from requant.program.lower.families.pointwise import look_up, look_up_chain
from requant.program.lower.families.transformers import translate_fused
from requant.program.lower.refusals import Refusals
from requant.program.lower.translation import Translation
from requant.program.ops import CLAMPS, sizes_in
from requant.program.sizes import NeedsFixedSize, symbols_in
from requant.support.errors import InputError


@dataclass(frozen=True)
class Cut:
    """A tensor of the program that holds the result of a pair, or else floats that an op rounds at run time."""

    name: str
    view: View
    grid: Grid | None


@dataclass(frozen=True)
class Lowered:
    program: Program
    inputs: list[ports.Port]
    outputs: list[ports.Port]
    cuts: list[Cut]


def has_no_translation(node: ir.Node) -> bool:
    """Whether it must be written in simpler ONNX ops first."""
    if op_of(node) in ("Conv", "ConvTranspose", "AveragePool", "MaxPool") and rank(operand(node)) == 5:
        return True
    if op_of(node) == "MaxPool":
        return not Window.of(node).dense
    if op_of(node) == "AveragePool":
        return cropped_average(node) is not None
    extra_outputs = op_of(node) in ("Dropout", "LayerNormalization") and any(map(is_read, node.outputs[1:]))
    return extra_outputs or op_of(node) not in TRANSLATORS


def decompose_untranslated(job: Job) -> None:
    """The writer spells out the others, once no pass can give their steps a scale."""
    decompose(job, lambda node: op_of(node) not in IN_FLOAT and has_no_translation(node))


def lower(
    job: Job,
    nodes: Iterable[ir.Node] | None,
    capabilities: Capabilities,
    *,
    output_names: Sequence[str] = (),
    results: Sequence[ir.Value] | None = None,
    legalize: Callable[[Translation], None] = lambda t: None,
) -> Lowered:
    """With no `nodes`, the whole model, with its ports as the user has them. An island's ports are the values that
    cross its border, as codes where they lie on a grid; `results` can name its outputs. `legalize` lets the back end
    rewrite the operators."""
    t, graph = Translation(job, capabilities), job.model.graph
    if not t.storages:
        message = f"the target {job.target.name} has no type of activations that {capabilities.name} has"
        raise InputError(message, "leave out `--target`")
    t.inside = inside = set(graph if nodes is None else nodes)
    chosen, whole = [node for node in graph if node in inside], nodes is None
    if results is None:
        results = list(graph.outputs) if whole else _read_elsewhere(chosen)
    inputs = ports.open_inputs(t, fed_inputs(job.model)) if whole else ports.open_inner_inputs(t)
    refusals = _translate_all(t, chosen)
    refusals.raise_for(results)
    if whole:
        outputs = ports.open_outputs(t, output_names or list(map(name_of, results)))
    else:
        outputs = [ports.open_inner_output(t, value) for value in results]
    t.program.prune()
    inputs = ports.as_codes(t, inputs) if whole and job.has_integer_ports else inputs
    legalize(t)
    refusals.raise_for_missing_kernels()
    _fuse_clamps(t.program, capabilities)
    inputs = inputs if whole else _drop_idle_inputs(t.program, inputs)
    symbols = t.program.symbols.keys()
    t.program.conditions = [each for each in dict.fromkeys(t.program.conditions) if each.symbols <= symbols]
    t.program.description = job.model.doc_string or "Written by requant"
    t.program.metadata = dict(job.model.metadata_props)
    return Lowered(t.program, inputs, outputs, _cuts(t, chosen))


def _read_elsewhere(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    inside, made = set(nodes), (value for node in nodes for value in node.outputs if not is_constant(value))
    return [value for value in made if value.is_graph_output() or not inside.issuperset(value.consumers())]


def _drop_idle_inputs(program: Program, inputs: list[ports.Port]) -> list[ports.Port]:
    """An input that no operator reads may still be the one that gives a size."""
    read = program.readers()
    used = [x for x in program.tensors() if read[x] or x not in program.inputs]
    missing = symbols_in(size for x in used for size in x.shape)
    missing |= symbols_in(size for operator in program.operators for size in sizes_in(operator.op))
    missing -= symbols_in(size for x in program.inputs if read[x] for size in x.shape)
    givers = {program.inputs[at] for name, (at, _) in program.symbols.items() if name in missing}
    program.inputs = [x for x in program.inputs if read[x] or x in givers]
    return [port for port in inputs if port.view.tensor in program.inputs]


def _translate_all(t: Translation, nodes: Sequence[ir.Node]) -> Refusals:
    refusals, tables = Refusals(t), Tables(nodes)
    for node in nodes:
        if not node.outputs or node.outputs[0] in t.views or stored_of(node.outputs[0]) is not None:
            continue
        if refusals.hides(node) and (op_of(node) in TRANSLATORS or has_trait(node, Trait.ELEMENTWISE)):
            refusals.stand_in(node, None)
            continue
        try:
            _translate_node(t, node, tables)
        except InputError as error:
            refusals.stand_in(node, error)
        except NeedsFixedSize:
            refusals.stand_in(node, t.needs_sizes())
    return refusals


def _translate_node(t: Translation, node: ir.Node, tables: Tables) -> None:
    op, kernel = op_of(node), match(node, tables, t.job.support.epilogue)
    # A MatMul takes in the Add of its bias.
    results = [kernel.layer.output] if isinstance(kernel, Epilogue) else node.outputs
    grids = {grid and t.carrier(grid) for grid in (grid_after(value) for value in results if value.uses())}
    wanted = grids.pop() if len(grids) == 1 else None
    t.wanted = None if wanted is None else wanted.full
    t.node, t.node_type, t.hint = name_of(node), op, name_of(results[0])
    if t.capabilities.size_formulas and _translate_sizes(t, node):
        return
    if t.capabilities.fused_kernels and translate_fused(t, node):
        return
    if translate_pattern(t, node) or (isinstance(kernel, Table) and look_up_chain(t, kernel)):
        return
    if op in TRANSLATORS:
        TRANSLATORS[op](t, node)
    elif has_trait(node, Trait.RECURRENT):
        raise t.needs_sizes("it is unrolled, which takes a fixed number of steps")
    elif op == "If":
        remedy = "fix the setting that it tests with `--input-value NAME=VALUE`, or the sizes with `--input-shape`"
        raise t.unsupported("its condition is not a constant, and its branches cannot both run", remedy)
    elif op in IN_FLOAT:
        raise t.needs_sizes("it needs fixed sizes, and constant weights or windows of up to 4,096 samples")
    elif not (has_trait(node, Trait.ELEMENTWISE) and look_up(t, node)):
        raise t.unsupported("the writer has no translation of this op")


def _translate_sizes(t: Translation, node: ir.Node) -> bool:
    result = node.outputs[0]
    if (numbers := t.numbers(result)) is None or result.dtype is None:
        return False
    t.give(node, t.cast(t.reshape(t.size_vector(list(numbers.flat)), numbers.shape), result.dtype.numpy()), None)
    return True


def _fuse_clamps(program: Program, capabilities: Capabilities) -> None:
    """Let the operator before a clamp apply it."""
    producers, readers, kept = program.producers(), program.readers(), []
    for operator in program.operators:
        source, result = operator.inputs[0], operator.outputs[0]
        before = producers.get(source) if operator.kind in CLAMPS else None
        alone = len(readers[source]) == 1 and source not in program.outputs and source.grid == result.grid
        if before is not None and alone and before.kind in capabilities.clamping and before.clamp is None:
            before.clamp, before.outputs = operator.kind, [result]
        else:
            kept.append(operator)
    program.operators = kept


def _cuts(t: Translation, nodes: Sequence[ir.Node]) -> list[Cut]:
    made, cuts = t.program.producers(), dict[Tensor, Cut]()
    for node in nodes:
        view = t.views.get(node.outputs[0]) if op_of(node) == PAIR else None
        if view is not None and view.tensor in made and view.can_arrange and node_grid(node).stable:
            cuts.setdefault(view.tensor, Cut(name_of(node.outputs[0]), view, node_grid(node)))
        view = t.views.get(operand(node)) if op_of(node) in (MEASURES, PACKED_PRODUCT) else None
        if view is not None and view.tensor in made and view.can_arrange and view.tensor.is_float:
            cuts.setdefault(view.tensor, Cut(name_of(operand(node)), view, None))
    return list(cuts.values())
