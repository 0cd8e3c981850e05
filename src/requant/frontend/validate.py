"""Refuse a malformed model while it is still a protocol buffer, which is quick and takes little memory."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping

import onnx
import onnx_ir as ir

from requant.frontend.mend import first_valid_opset
from requant.graph.limits import MOST_ELEMENTS, check_nesting, check_node_count, check_size
from requant.graph.opset import NEWEST_KNOWN_OPSET
from requant.support.errors import InputError
from requant.support.installed import import_onnxruntime

AGAIN = "export the model again"
_OLDEST_OPSET = 7
_TYPES = frozenset(onnx.TensorProto.DataType.values()) - {onnx.TensorProto.UNDEFINED}
_RUN_EARLY = ("LayerNormalization", "MeanVarianceNormalization", "ThresholdedRelu")
"""ONNX Runtime takes these in opsets that lack them."""
_MOST_SPARSE_ELEMENTS = 2**28
"""Sparse tensors are made dense, so a few bytes could ask for any amount of memory."""


def validate(proto: onnx.ModelProto) -> dict[tuple[str, ...], int]:
    """Gives the nodes that only a later opset has, by the names of their outputs, each with that opset."""
    opsets = {("" if entry.domain == "ai.onnx" else entry.domain): entry.version for entry in proto.opset_import}
    for domain in opsets:
        _check_text(domain)
    if not opsets:
        raise InputError("the model names no opset, or is cut short", AGAIN)
    check_versions(proto.ir_version, opsets)
    check_node_count(_Census(proto.functions).nodes_in(proto.graph.node, 0))
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = max(proto.ir_version, 3), opsets
    misfits = {}
    for graph in graphs_of(proto.graph):
        for name in [value.name for value in (*graph.input, *graph.output)]:
            _check_text(name)
        for tensor in graph.initializer:
            _check_tensor(tensor)
        for sparse in graph.sparse_initializer:
            check_size(sparse.values.name, sparse.dims, _MOST_SPARSE_ELEMENTS)
        for node in graph.node:
            if later := _check_node(node, context):
                misfits[tuple(node.output)] = later
    return misfits


def check_versions(ir_version: int, opsets: Mapping[str, int]) -> None:
    opset = opsets.get("", NEWEST_KNOWN_OPSET)
    if ir_version > onnx.IR_VERSION:
        message = f"the model's IR version {ir_version} is newer than {onnx.IR_VERSION}, the last that onnx knows"
        raise InputError(message, "upgrade onnx and onnxruntime, or export it with an older exporter")
    if opset < _OLDEST_OPSET:
        raise InputError(f"the model's opset {opset} is older than any that runtimes still run", AGAIN)
    if opset > NEWEST_KNOWN_OPSET and not _runtime_knows(opset):
        message = f"the model's opset {opset} is too new for the installed ONNX Runtime"
        raise InputError(message, f"export it at opset {NEWEST_KNOWN_OPSET} or older, or upgrade onnxruntime and onnx")


@functools.cache
def _runtime_knows(opset: int) -> bool:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        probe = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": {opset}]>
            probe (float[1] x, float s) => (float[1] y) {{ q = QuantizeLinear(x, s) y = DequantizeLinear(q, s) }}""")
        onnxruntime.InferenceSession(probe.SerializeToString(), options, providers=["CPUExecutionProvider"])
    except Exception:  # its exceptions share no base of their own
        return False
    return opset <= onnx.defs.onnx_opset_version()


def graphs_of(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for body in _bodies(node):
            yield from graphs_of(body)


def _bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    if not node.attribute:
        return []
    return [body for attr in node.attribute for body in ([attr.g] if attr.HasField("g") else attr.graphs)]


class _Census:
    """Counts nodes as they will be once functions are inlined, without inlining them."""

    def __init__(self, functions: Iterable[onnx.FunctionProto]) -> None:
        self._functions = {(each.domain, each.name, each.overload): each for each in functions}
        self._sizes: dict[tuple[str, str, str], int] = {}

    def nodes_in(self, nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        check_nesting(depth)
        total = 0
        for node in nodes:
            key = (node.domain, node.op_type, node.overload)
            if key in self._functions and key not in self._sizes:
                self._sizes[key] = self.nodes_in(self._functions[key].node, depth + 1)
            total += max(self._sizes.get(key, 1), 1) + sum(self.nodes_in(g.node, depth + 1) for g in _bodies(node))
            check_node_count(total)
        return total


def _check_text(name: str | bytes) -> None:
    if isinstance(name, bytes):
        raise InputError(f"the name {name!r} is not UTF-8 text", "the file may be damaged: copy or export it again")


def _check_tensor(tensor: onnx.TensorProto) -> None:
    _check_text(tensor.name)
    check_size(tensor.name, shape := tuple(tensor.dims), MOST_ELEMENTS)
    if tensor.data_type not in _TYPES or min(shape, default=0) < 0:
        raise InputError(f"the tensor `{tensor.name}` has an unknown type or a negative size", AGAIN)
    if tensor.data_location == onnx.TensorProto.EXTERNAL or tensor.data_type == onnx.TensorProto.STRING:
        return
    needed = math.ceil(math.prod(shape) * ir.DataType(tensor.data_type).itemsize)
    try:
        if tensor.HasField("raw_data"):
            whole = len(tensor.raw_data) == needed
        else:
            whole = ir.serde.TensorProtoTensor(tensor).numpy() is not None
    except (AssertionError, TypeError, ValueError):
        whole = False
    if not whole:
        raise InputError(f"the data of `{tensor.name}` does not fill its shape {list(tensor.dims)}", AGAIN)


def _check_node(node: onnx.NodeProto, context: onnx.checker.C.CheckerContext) -> int | None:
    """Gives the later opset that the node needs, if any. Ops that no opset knows are left to the runtime."""
    for name in (node.name, node.op_type, node.domain, *node.input, *node.output):
        _check_text(name)
    tensors = [attr.t for attr in node.attribute if attr.HasField("t")]
    for tensor in tensors:
        _check_tensor(tensor)
    if node.domain or tensors or _bodies(node):
        return None
    opset = context.opset_imports.get("", 0)
    if not onnx.defs.has(node.op_type, opset):
        return None if node.op_type in _RUN_EARLY else first_valid_opset(node, opset)
    try:
        onnx.checker.check_node(node, context)
    except (onnx.checker.ValidationError, UnicodeError) as error:
        if (later := first_valid_opset(node, opset)) is None:
            cause = str(error).strip().splitlines()[0]
            raise InputError(f"the {node.op_type} `{node.name}` is malformed: {cause}", AGAIN) from error
        return later
    return None


def refuse_if_inconsistent(proto: onnx.ModelProto) -> None:
    """The slow check, of types and shapes. It explains a failure, and is not worth running before one."""
    for graph in graphs_of(proto.graph):
        del graph.value_info[:]
    try:
        onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        cause = " ".join(str(error).strip().splitlines()[0].split())
        raise InputError(f"the model is not valid ONNX: {cause[:400]}", AGAIN) from error
