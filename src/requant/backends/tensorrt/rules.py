"""What the parser refuses, by onnx-tensorrt's table of operators for TensorRT 10.15."""

from collections import defaultdict
from collections.abc import Iterator

import onnx_ir as ir

from requant.backends.tensorrt.blocks import takes_blocks
from requant.frontend.lift import RAW_OPS, read_grid
from requant.graph.constants import scalar_of, tensor_of
from requant.graph.nodes import LIFTED, attribute, dims, is_read, name_of, nodes_of, op_of, operand, produced_by
from requant.passes.dialects import is_foreign
from requant.passes.job import Job
from requant.record import Finding

_MISSING = frozenset(
    """AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Col2Im Compress
    ConcatFromSequence ConvInteger DFT Det DynamicQuantizeLinear ImageDecoder MatMulInteger MaxRoiPool MaxUnpool
    MelWeightMatrix Multinomial NegativeLogLikelihoodLoss Optional OptionalGetElement OptionalHasElement QLinearConv
    QLinearMatMul RegexFullMatch SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength
    SequenceMap SoftmaxCrossEntropyLoss SplitToSequence StringConcat StringNormalizer StringSplit TfIdfVectorizer
    Unique""".split()
)
_MOST_RANKED = 3840
_PLAIN_TYPES = ("FLOAT", "FLOAT16", "BFLOAT16", "DOUBLE", "INT32", "INT64", "BOOL")
_BREACHES = {
    "op": ("an op that its parser refuses", "replace the op in the model, or give TensorRT a plugin for it"),
    "type": (
        "a type where its parser takes none",
        "export the model with float, int8 or uint8 inputs and outputs",
    ),
    "blocks": ("blocks that it cannot take", "quantize only weights in blocks, as a matrix of symmetric int4"),
}


def refusal(node: ir.Node) -> str:
    op = op_of(node)
    if op in _MISSING or (node.domain not in ("", LIFTED) and not node.domain.startswith((LIFTED, "trt"))):
        return op
    if op in ("AveragePool", "MaxPool", "LpPool") and any(gap > 1 for gap in attribute(node, "dilations", ())):
        return f"{op} with dilation"
    if op in ("MaxPool", "LayerNormalization") and any(map(is_read, node.outputs[1:])):
        return f"{op} with more than one output"
    if op == "Resize":
        placing, policy = attribute(node, "coordinate_transformation_mode"), attribute(node, "keep_aspect_ratio_policy")
        odd = placing in ("half_pixel_symmetric", "tf_crop_and_resize") or policy not in (None, "stretch")
        return "Resize with this way of sampling" if odd or attribute(node, "antialias") else ""
    if op == "TopK" and ((scalar_of(node.inputs[1]) or 0) >= _MOST_RANKED or not attribute(node, "sorted", 1)):
        return f"TopK that is unsorted, or keeps {_MOST_RANKED} or more"
    if op == "LSTM" and (attribute(node, "input_forget") or attribute(node, "layout")):
        return "LSTM with `input_forget` or `layout`"
    return "ScatterND with a reduction" if op == "ScatterND" and attribute(node, "reduction", "none") != "none" else ""


def _is_known_ahead(value: ir.Value) -> bool:
    """The scales of NVFP4's blocks are themselves quantized."""
    maker = produced_by(value, "DequantizeLinear")
    return all(tensor_of(each) is not None for each in (maker.inputs if maker else [value]) if each)


def _breaches(node: ir.Node) -> Iterator[tuple[str, str]]:
    if op_of(node) in RAW_OPS:
        grid = read_grid(node)
        if not isinstance(grid, str) and grid.block_size and not takes_blocks(grid, dims(operand(node)) or ()):
            yield "blocks", str(grid)
        elif isinstance(grid, str) and not all(map(_is_known_ahead, filter(None, node.inputs[1:]))):
            yield "op", f"{node.op_type} with a scale or zero point that is computed at run time"
    elif what := refusal(node):
        if not is_foreign(node):  # those have a finding of their own
            yield "op", what
    else:
        for value in filter(None, (*node.inputs, *node.outputs)):
            is_port = value.is_graph_input() or value.is_graph_output()
            converts = op_of(node) in ("Cast", "CastLike") and is_port and value.dtype == ir.DataType.UINT8
            if value.dtype is not None and value.dtype.name not in _PLAIN_TYPES and not converts:
                yield "type", f"{node.op_type} on {value.dtype.name.lower()}"
                break


def report_breaches(job: Job) -> None:
    """Report the rules that the lowered graph breaks: one finding for each kind, with a note for each cause."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for node in nodes_of(job.model):
        for kind, detail in _breaches(node):
            found[kind].setdefault(detail, name_of(node))
    for kind, places in found.items():
        what, remedy = _BREACHES[kind]
        message = f"the result does not suit {job.target.name}: it has {what}"
        notes = tuple(f"at `{node}`: {detail}" for detail, node in places.items())
        job.editor.find(Finding("target-limit", "error", message, next(iter(places.values())), notes, remedy))
