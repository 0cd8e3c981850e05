"""`--keep-float` and `--outputs`."""

import numpy as np
import onnx
import pytest
from graphs import FLOAT_KERNELS, feeds, floats, kernels, largest_error, ops, optimized, run
from networks import network

import requant

SAMPLES = {"x": floats(8, 8, 12, 12)}


@pytest.mark.parametrize(
    ("patterns", "kept"),
    [("second", {"second"}), (["*ir*"], {"first", "third"}), (["Conv"], {"first", "second", "third"})],
)
def test_kept_layers_run_in_float_and_compute_the_same(patterns, kept):
    result, report = optimized(network(), keep_float=patterns, strict=True)
    assert {layer.node for layer in report.layers if layer.cause == "kept-float"} == kept
    assert sum(kernels(result)[op] for op in FLOAT_KERNELS) == len(kept)
    assert largest_error(network(), result, optimized=True) < 0.11
    assert all(finding.severity == "note" for finding in report.findings)


def test_a_kept_layer_of_a_float_model_is_not_rounded():
    model = network(quantized=False)
    result, report = optimized(model, allow="all", samples=SAMPLES, keep_float="third")
    assert {each.node for each in report.rewrites if each.name == "round-weights"} == {"first", "second"}
    weights = [next(t for t in each.graph.initializer if t.name == "w_third") for each in (model, result)]
    assert np.array_equal(*map(onnx.numpy_helper.to_array, weights))


@pytest.mark.parametrize("format", ["integer", "float16", "tflite"])
def test_other_formats_keep_it_too(format):
    if format == "tflite":
        pytest.importorskip("ai_edge_litert")
    result = requant.optimize(network(), format=format, keep_float="second")
    assert result.report.verification.passed
    assert [layer.node for layer in result.report.layers if layer.cause == "kept-float"] == ["second"]
    if format == "float16":
        types = [tensor.data_type for tensor in result.model.graph.initializer if len(tensor.dims) == 4]
        assert types.count(onnx.TensorProto.FLOAT) == 1


def test_a_cut_gives_the_named_tensors_and_drops_the_rest():
    model, probe = network(), network()
    model.graph.node.append(onnx.helper.make_node("Mystery", ["y"], ["z"], domain="com.microsoft"))
    model.graph.output[0].name = "z"
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in ("s", "b"))
    result, report = optimized(model, outputs=["add", "b"], exact=True)
    assert [value.name for value in result.graph.output] == ["s", "b"] and ops(result)["Conv"] == 2
    assert report.verification.passed and not any("third" in tensor.name for tensor in result.graph.initializer)
    for wants, gots in zip(run(probe, feeds(model)), run(result, feeds(model)), strict=True):
        assert np.array_equal(wants[1:], gots)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"keep_float": "secnd"}, "did you mean `second`"),
        ({"keep_float": "Conv", "format": "primitives"}, "does nothing"),
        ({"outputs": "thrid"}, "did you mean `third`"),
        ({"outputs": "x"}, "is an input"),
    ],
)
def test_a_name_that_fits_nothing_is_refused(options, cause):
    with pytest.raises(requant.InputError, match=cause):
        requant.optimize(network(), **options)
