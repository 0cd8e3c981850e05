"""Float tensors that have no grid."""

from collections.abc import Collection, Sequence

import onnx_ir as ir

from requant.analysis.coordinates import coordinate_values
from requant.analysis.dynamic import unrounded
from requant.analysis.integer_paths import on_integer_paths
from requant.analysis.support import KernelSupport, takes_weight
from requant.graph.constants import is_constant
from requant.graph.interface import fed_inputs
from requant.graph.lifted import PAIR, QUANTIZE, grid_of
from requant.graph.nodes import SIZE_OPS, bodies, is_float, name_of, nodes_of, op_of, readers, sole_reader
from requant.kernels.layer import LAYER_OPS, Layer, layers_of
from requant.kernels.table import Tables
from requant.ops import Kind, Trait, before_moves, has_trait, rule_of
from requant.ops.patterns import decomposed_activation, decomposed_norms
from requant.ops.qoperators import QLINEAR_FORMS
from requant.record import UnquantizedTensor
from requant.targets import Target


def is_unquantized(value: ir.Value) -> bool:
    if not is_float(value) or grid_of(value) is not None or is_constant(value):
        return False
    if value.is_graph_output():
        return True
    inner_product = op_of(producer := value.producer()) == "MatMul" and producer and Layer(producer).output is not value
    return not inner_product and any(op_of(node) not in (PAIR, QUANTIZE) for node in readers(value))


def unquantized_tensors(model: ir.Model) -> list[ir.Value]:
    """In running order. Floats that only compute sizes, and constants on their way to a reader, want no grid."""
    nodes = list(nodes_of(model))
    subgraphs = model.graph.subgraphs() if any(map(bodies, nodes)) else ()
    inputs = [*fed_inputs(model), *(value for graph in subgraphs for value in graph.inputs)]
    varying, data = set(inputs), set(inputs)
    for node in nodes:
        from_data = bodies(node) or has_trait(node, Trait.RANDOM) or not data.isdisjoint(node.inputs)
        if from_data and op_of(node) not in SIZE_OPS:
            data.update(node.outputs)
        if from_data or not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
    mixed = set(data)
    for node in reversed(nodes):
        if any(value in mixed and is_float(value) for value in node.outputs):
            mixed.update(value for _, value in rule_of(node).data_inputs(node))
    values = [*inputs, *(value for node in nodes for value in node.outputs)]
    return [value for value in values if value in varying and value in mixed and is_unquantized(value)]


def describe_unquantized(value: ir.Value) -> UnquantizedTensor:
    """Names the node that keeps a grid from arriving: the reader if the tensor is an input, else its producer."""
    node = value.producer()
    if node is None:
        reader = next((n for n in readers(value) if op_of(n) not in (PAIR, QUANTIZE)), None)
        return UnquantizedTensor(
            name_of(value), "" if reader is None else name_of(reader), "it is an input, and is read unrounded"
        )
    rule = rule_of(node)
    if bodies(node):
        reason = f"the bodies of {node.op_type} do not give it one scale and zero point"
    elif not rule.carries_grids:
        reason = f"{node.op_type} computes new values"
    elif any(is_unquantized(source) for _, source in rule.data_inputs(node)):
        reason = f"{node.op_type} reads an unquantized tensor"
    else:
        reason = f"no one scale that the target and the options permit holds all that {node.op_type} writes"
    return UnquantizedTensor(name_of(value), name_of(node), reason)


def tensors_to_quantize(
    model: ir.Model, support: KernelSupport, *, ports: bool = False, refused: Collection[ir.Value] = ()
) -> list[ir.Value]:
    """The tensors that the target gains from quantizing, in running order, if the `refused` ones stay in float.

    `ports` says that the model's inputs and outputs are to be codes.
    """
    target, fused = support.target, _inside_kernels(model, support)
    as_codes = {*fed_inputs(model), *model.graph.outputs} if ports else set()
    refused = {*refused, *(coordinate_values(model) - as_codes)}
    if target.complete == "all":
        # Squares need twice the bits of their input. On a grid a small variance is 0, and then it is divided by.
        fused |= {
            value for norm in decomposed_norms(model) for value in norm.inner_values if not value.is_graph_output()
        }
        return [value for value in unquantized_tensors(model) if value not in refused and value not in fused]
    if paths := target.complete not in ("layers", "none"):
        layers = [x for x in layers_of(model) if _can_be_integer(x, target) or not is_constant(x.weight)]
    else:
        layers = [x for x in layers_of(model, "Conv", "Gemm", "MatMul") if _can_be_integer(x, target)]
    epilogues = (support.epilogue(layer) for layer in layers if layer.op != "ConvTranspose")
    rounded = {each.layer: each.output for each in epilogues if each.needs_rounding}
    layers = [layer for layer in layers if layer.input not in refused and rounded.get(layer) not in refused]
    inputs, outputs = [layer.input for layer in layers], [rounded[layer] for layer in layers if layer in rounded]
    if paths:
        wanted = on_integer_paths(model, layers, ports=ports) | set(outputs)
    else:
        wanted = {*inputs, *outputs, *(_between(model, outputs, inputs) - _silu_gates(model))}
        wanted |= as_codes
    wanted = {value for value in wanted - fused if is_unquantized(value) and value not in refused}
    return [value for value in unquantized_tensors(model) if value in wanted] if wanted else []


def _inside_kernels(model: ir.Model, support: KernelSupport) -> set[ir.Value]:
    """The values inside the back end's epilogues, and inside its tables on a quantized input."""
    inner = {value for layer in layers_of(model) for value in support.epilogue(layer).inner_values}
    tables = Tables(nodes := list(nodes_of(model)) if support.target.integer_only else [])
    for end in (node.outputs[0] for node in nodes if node.outputs and node.outputs[0] in tables):
        table = tables.ending_in(end)
        if not tables.is_inner(end) and grid_of(table.source) is not None and support.prefers_table(table):
            inner.update(filter(tables.is_inner, (node.outputs[0] for node in table.nodes)))
    return inner


def leaders_of(unquantized: Sequence[ir.Value]) -> dict[ir.Value, ir.Value]:
    """For each tensor, in running order, the one whose grid would reach it exactly: itself, if no other's would."""
    known = set(unquantized)
    upstream: dict[ir.Value, ir.Value] = {}
    downstream: dict[ir.Value, ir.Value] = {}
    for value in unquantized:
        producer, reader = value.producer(), sole_reader(value)
        sources = _passed_on(producer)
        if len(sources) == 1 and sources[0] in known and sources[0] not in downstream:
            upstream[value] = upstream.get(sources[0], sources[0])
        elif reader and value in _passed_on(reader) and len(reader.outputs) == 1 and reader.outputs[0] in known:
            downstream[value] = reader.outputs[0]
    leaders: dict[ir.Value, ir.Value] = {}
    for value in reversed(unquantized):
        leaders[value] = leaders[downstream[value]] if value in downstream else upstream.get(value, value)
    return {value: leaders[value] for value in unquantized}


def _passed_on(node: ir.Node | None) -> list[ir.Value]:
    """The inputs that share a grid with the node's output. Abs needs a wider one before it than after."""
    if node is None or not (rule := rule_of(node)).commutes or op_of(node) == "Abs":
        return []
    return [value for _, value in rule.data_inputs(node)]


def _can_be_integer(layer: Layer, target: Target) -> bool:
    if unrounded(layer.input) is not None:  # what is still rounded at run time is meant to be
        return False
    grid = grid_of(layer.input) or grid_of(before_moves(layer.input, (Kind.MOVE,)))
    return layer.stored is not None and takes_weight(layer, target) and (grid is None or target.takes_activation(grid))


def _between(model: ir.Model, starts: list[ir.Value], ends: list[ir.Value]) -> set[ir.Value]:
    """What the glue on paths from `starts` to `ends` reads and writes. Heads that decode outputs are not glue."""
    glue = [node for node in nodes_of(model) if op_of(node) not in LAYER_OPS and _is_glue(node)]
    after, before = set(starts), set(ends)
    for node in glue:
        if not after.isdisjoint(node.inputs):
            after.update(node.outputs)
    between: set[ir.Value] = set()
    for node in reversed(glue):
        if not before.isdisjoint(node.outputs):
            sources = [value for _, value in rule_of(node).data_inputs(node)]
            before.update(sources)
            if not after.isdisjoint(sources):
                between.update([*sources, *node.outputs])
    return between


def _silu_gates(model: ir.Model) -> set[ir.Value]:
    """One float kernel for the whole activation is faster than two integer ones, and rounds once less."""
    activations = filter(None, map(decomposed_activation, nodes_of(model, "Mul")))
    return {found.gate.outputs[0] for found in activations if found.op == "Swish" and found.whole}


def _is_glue(node: ir.Node) -> bool:
    """Whether it can join integer layers without leaving integers. Softmax can, but on 8 bits it loses too much."""
    return op_of(node) == PAIR or rule_of(node).commutes or (op_of(node) in QLINEAR_FORMS and op_of(node) != "Softmax")
