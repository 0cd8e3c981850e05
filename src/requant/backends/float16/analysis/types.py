"""The nodes that must stay in float32 whatever the size of their values."""

import functools

import onnx
import onnx_ir as ir

from requant.backends.float16.analysis.ops import is_float32
from requant.graph.constants import is_constant
from requant.graph.lifted import DEQUANTIZE, PAIR, node_grid
from requant.graph.nodes import LIFTED, SIZE_OPS, bodies, connected, nodes_of, op_of, operand
from requant.graph.opset import opset_of
from requant.kernels.layer import LAYER_OPS
from requant.ops import Trait, has_trait, rule_of

_COUNTS = (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.UINT32, ir.DataType.UINT64)


def takes_float16(node: ir.Node, index: int, opset: int) -> bool:
    """Whether an input may be float16. A Resize's scales, for one, may not."""
    return node.domain == LIFTED or _slot(node.op_type, opset, index, output=False)[1]


def float32_nodes(model: ir.Model) -> dict[ir.Node, str]:
    """The nodes that must stay in float32, each with the reason."""
    opset = opset_of(model)
    found = {node: reason for node in nodes_of(model) if (reason := _unsupported(node, opset))}
    for node in _counting(model, opset):
        found.setdefault(node, "it computes with sizes, positions or sums of integers, which float16 would round")
    return found


def nodes_between_pairs(model: ir.Model) -> set[ir.Node]:
    """Arithmetic with no layer in it, that reads only 8-bit pairs and ends in such pairs. In float32 it needs no Cast,
    and gives the very codes of the input model. In float16 some would round the other way."""

    def is_narrow_pair(node: ir.Node | None) -> bool:
        return node is not None and op_of(node) == PAIR and node_grid(node).storage.bits <= 8

    def neighbours(node: ir.Node) -> list[ir.Node | None]:
        """None stands for an input or an output of the graph."""
        sources = [value.producer() for value in node.inputs if value and is_float32(value) and not is_constant(value)]
        readers = [reader for reader in node.successors() if op_of(reader) not in SIZE_OPS]
        return [*sources, *readers, *(None for value in node.outputs if value.is_graph_output())]

    nodes = [node for node in nodes_of(model) if node.outputs and is_float32(node.outputs[0]) and node.domain != LIFTED]
    found: set[ir.Node] = set()
    for group in map(set, connected(nodes, lambda node: [each for each in neighbours(node) if each is not None])):
        closed = all(each in group or is_narrow_pair(each) for node in group for each in neighbours(node))
        computes = not all(rule_of(node).commutes for node in group)
        if closed and computes and not any(op_of(node) in LAYER_OPS for node in group):
            found |= group
    return found


def _unsupported(node: ir.Node, opset: int) -> str:
    values = [value for value in (*node.inputs, *node.outputs) if value is not None and value.name]
    if all(isinstance(value.type, ir.TensorType) and not is_float32(value) for value in values):
        return ""
    if node.domain == LIFTED:
        grid = node_grid(node)
        if grid.storage.bits > 8:
            return f"float16 cannot tell its {grid.storage} values apart"
        return "" if grid.stable or op_of(node) == DEQUANTIZE else "its scale is not a positive number"
    if node.domain or not onnx.defs.has(node.op_type, opset):
        return "it is not a standard op"
    if bodies(node):
        return "its bodies take and give float32"
    if not all(isinstance(value.type, ir.TensorType) for value in values):
        return "not all of its inputs and outputs are known to be tensors of one type"
    if op_of(node) in ("QuantizeLinear", "DequantizeLinear"):
        return "its quantization parameters are not understood"
    if has_trait(node, Trait.POWERS):
        return "it takes powers inside, where no factor can reach them"
    given = {_slot(node.op_type, opset, at, output=False) for at, v in enumerate(node.inputs) if is_float32(v)}
    made = {_slot(node.op_type, opset, at, output=True) for at, v in enumerate(node.outputs) if is_float32(v)}
    follows_inputs = made <= given and all(fits for _, fits in made) and any(fits for _, fits in given)
    fixed_output = "dtype" in node.attributes
    return "" if (follows_inputs and not fixed_output) or op_of(node) == "Cast" else "the op has no float16 form"


@functools.cache
def _slot(op: str, opset: int, index: int, *, output: bool) -> tuple[str, bool]:
    """The type variable of an input or output, and whether it may be float16."""
    if not onnx.defs.has(op, opset):
        return "", False
    schema = onnx.defs.get_schema(op, opset)
    formals = schema.outputs if output else schema.inputs
    formal = formals[min(index, len(formals) - 1)]
    allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    return formal.type_str, "tensor(float16)" in allowed.get(formal.type_str, [formal.type_str])


def _counting(model: ir.Model, opset: int) -> list[ir.Node]:
    """Float arithmetic on wide integers that ends in a size, an angle or a decision; and the scaling of sums of
    integer products."""
    derived: dict[ir.Value, ir.Node] = {}
    pending: list[ir.Value | None] = []
    for node in nodes_of(model):
        op, reals = op_of(node), [v for v in node.inputs if v is not None and is_float32(v) and not is_constant(v)]
        starts = op == "Cast" and operand(node).dtype in _COUNTS
        weighs = op in LAYER_OPS and op != "MatMul"  # rotary angles are a MatMul of positions
        if starts or (reals and not weighs and all(value in derived for value in reals)):
            derived.update(dict.fromkeys(filter(is_float32, node.outputs), node))
        if has_trait(node, Trait.DISCONTINUOUS) or op in ("Sin", "Cos", "Log"):
            pending += node.inputs
        elif not node.domain:
            pending += [v for at, v in enumerate(node.inputs) if v in derived and not takes_float16(node, at, opset)]
    kept: dict[ir.Node, None] = {}
    for value in pending:
        if value in derived and value is not None and derived[value] not in kept:
            kept[derived[value]] = None
            pending += derived[value].inputs
    for cast in nodes_of(model, "Cast"):
        if is_float32(cast.outputs[0]) and op_of(operand(cast).producer()) in ("MatMulInteger", "ConvInteger"):
            products = [node for node in cast.outputs[0].consumers() if op_of(node) == "Mul"]
            makers = [value.producer() for node in products for value in node.inputs if value is not None]
            kept.update(dict.fromkeys([cast, *products, *(node for node in makers if node and op_of(node) == "Mul")]))
    return list(kept)
