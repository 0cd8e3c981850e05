"""Write small graphs as text, run them, and look at their structure."""

import re
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
import onnxruntime as ort

import requant

SHARED = Path(__file__).parents[2] / "shared"
"""Real networks, when they lie beside the checkout. Tests that use them skip otherwise."""
FLOAT_KERNELS = {"Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul", "FusedMatMul"}

_MACRO = re.compile(r"(\w+) *= *(Pair|Weight) *(<[^>]*>)? *\((\w+), *(\w+)\)")


def grid(scale, zero_point=0, dtype=np.uint8):
    """A scale and a zero point, for `graph`."""
    scale = np.asarray(scale) if isinstance(scale, np.float16) else np.asarray(scale, np.float32)
    return scale, np.broadcast_to(np.asarray(zero_point), scale.shape).astype(dtype)


def graph(text, opset=21, **constants):
    """A model from `(inputs) => (outputs) { nodes }` in ONNX's text syntax, with two shorthands:

    y = Pair(x, g)      QuantizeLinear then DequantizeLinear, on the `grid` passed as g
    w = Weight(c, g)    DequantizeLinear of the codes c

    Both take attributes, as in `Pair<axis=0>(x, g)`. Python floats become float32.
    """

    def expand(match):
        out, macro, attributes, source, name = match.groups("")
        dequantize = f"{out} = DequantizeLinear{attributes}({{}}, {name}_s, {name}_z)"
        if macro == "Weight":
            return dequantize.format(source)
        return f"{out}_q = QuantizeLinear{attributes}({source}, {name}_s, {name}_z)\n" + dequantize.format(f"{out}_q")

    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} test {_MACRO.sub(expand, text)}")
    for name, value in constants.items():
        parts = {f"{name}_s": value[0], f"{name}_z": value[1]} if isinstance(value, tuple) else {name: value}
        for key, part in parts.items():
            array = np.asarray(part)
            array = array.astype(np.float32) if array.dtype == np.float64 else array
            model.graph.initializer.append(ir.to_proto(ir.tensor(array, name=key)))
    return model


def codes(*shape, low=-60, high=60, dtype=np.int8, seed=0):
    return np.random.default_rng(seed).integers(low, high + 1, shape).astype(dtype)


def floats(*shape, spread=1.0, seed=0):
    return (np.random.default_rng(seed).normal(size=shape) * spread).astype(np.float32)


def feeds(model, count=4, spread=1.0, seed=0):
    """Normal floats for every input; symbolic dimensions take several sizes."""
    rng = np.random.default_rng(seed)
    constants = {tensor.name for tensor in model.graph.initializer}

    def array(kind, turn):
        shape = [dim.dim_value or 1 + turn % 3 for dim in kind.shape.dim]
        return np.asarray(rng.normal(size=shape) * spread).astype(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))

    inputs = [value for value in model.graph.input if value.name not in constants]
    return [{value.name: array(value.type.tensor_type, turn) for value in inputs} for turn in range(count)]


def _session(model, level, save_to=None):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level, options.graph_optimization_level = 1, 4, level
    if save_to:
        options.optimized_model_filepath = str(save_to)
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def run(model, inputs, optimized=False):
    """The outputs for each feed in ONNX Runtime: the reference, unless `optimized`."""
    levels = ort.GraphOptimizationLevel
    session = _session(model, levels.ORT_ENABLE_ALL if optimized else levels.ORT_DISABLE_ALL)
    return [session.run(None, feed) for feed in inputs]


def largest_error(before, after, inputs=None, optimized=False, spread=1.0):
    """How far `after` is from the reference of `before`."""
    inputs = inputs or feeds(before, spread=spread)
    worst = 0.0
    for wants, gots in zip(run(before, inputs), run(after, inputs, optimized), strict=True):
        for want, got in zip(wants, gots, strict=True):
            assert (want.shape, want.dtype) == (got.shape, got.dtype)
            errors = np.abs(want.astype(np.float64) - got.astype(np.float64))
            worst = max(worst, float(np.nan_to_num(errors, nan=np.inf).max(initial=0)))
    return worst


def ops(model):
    return Counter(node.op_type for node in model.graph.node)


def kernels(model):
    """The ops that ONNX Runtime runs once its optimizer is done."""
    with tempfile.TemporaryDirectory() as folder:
        _session(model, ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED, Path(folder, "fused.onnx"))
        return ops(onnx.load(Path(folder, "fused.onnx")))


def runs_on_integers(model):
    return FLOAT_KERNELS.isdisjoint(kernels(model))


def optimized(model, **options):
    """The checked result of `requant.optimize`, and its report."""
    result = requant.optimize(model, **options)
    onnx.checker.check_model(result.model, full_check=True)
    return result.model, result.report


def rewrites(report):
    return Counter(rewrite.name for rewrite in report.rewrites)


def finding_codes(report):
    return {finding.code for finding in report.findings}
