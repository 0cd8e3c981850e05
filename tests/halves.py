"""Build models with 16-bit pairs, and judge float16 results with onnx.reference, which hides no overflow."""

import numpy as np
import onnx
from graphs import codes, feeds, grid, optimized, run
from onnx.reference import ReferenceEvaluator

from requant.execution.metrics import sqnr_db

LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def wide(reach):
    """A uint16 grid from -reach to reach."""
    return grid(reach / 32768, 32768, np.uint16)


def weight(scale, *shape, seed=0):
    """The codes `c` and the grid `gw` of a weight."""
    return {"c": codes(*(shape or (8, 8)), seed=seed), "gw": grid(scale, 0, np.int8)}


def stacked(inputs):
    """Feeds as samples."""
    return {name: np.stack([feed[name] for feed in inputs]) for name in inputs[0]}


def tensors(model, feed):
    with np.errstate(all="ignore"):
        values = ReferenceEvaluator(model).run(None, feed, intermediate=True)
    return {name: np.asarray(array) for name, array in values.items() if name}


def decibels(before, after, inputs):
    """The worst output of `after` in true float16, against the reference. Every tensor must be finite."""
    results = [tensors(after, feed) for feed in inputs]
    made = [name for node in after.graph.node for name in node.output if name]
    for values in results:
        assert not [name for name in made if values[name].dtype == np.float16 and not np.isfinite(values[name]).all()]
    wants = zip(*run(before, inputs), strict=True)
    gots = ([values[output.name] for values in results] for output in after.graph.output)
    return min(sqnr_db(want, got) for want, got in zip(wants, gots, strict=True))


def halved(model, inputs=None, at_least=50, **options):
    """The result of `--format float16` and its report, once it has proved right with its layers in float16."""
    result, report = optimized(model, format="float16", **options)
    assert report.verification.status == "passed"
    assert decibels(model, result, inputs or feeds(model)) >= at_least
    assert not set(LAYERS) & set(float32_ops(result))
    for old, new in zip(
        (*model.graph.input, *model.graph.output), (*result.graph.input, *result.graph.output), strict=True
    ):
        assert (old.name, old.type) == (new.name, new.type)
    return result, report


def float32_ops(model):
    """The ops, other than Casts, that write float32."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    return [n.op_type for n in graph.node if n.op_type != "Cast" and types.get(n.output[0]) == onnx.TensorProto.FLOAT]


def constants_of(model, op, index):
    """The constant that each such op reads at `index`."""
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    return [
        arrays[node.input[index]] for node in model.graph.node if node.op_type == op and node.input[index] in arrays
    ]


def factors(report):
    return {rewrite.detail for rewrite in report.rewrites if rewrite.name == "rescale"}
