"""The program computes what ONNX does, for a back end with none of TFLite's limits and for any set of nodes."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from flat_cases import CASES, build, convert, layer, samples
from graphs import feeds, graph, grid, run

import requant
from requant.backends.tflite import artifact, writer
from requant.backends.tflite.dialect import TFLITE
from requant.program.interpret import interpret
from requant.program.lower.graph import lower
from requant.program.ops import LAYERS, Kind

pytest.importorskip("ai_edge_litert")

FREE = replace(TFLITE, any_padding=True)
WINDOWS = [name for name in CASES if any(word in name for word in ("conv", "pool", "batch-norm"))]


@pytest.fixture
def fitted(monkeypatch):
    """From a model to the job that a writer gets for it."""
    jobs = []
    monkeypatch.setattr(artifact, "lower", lambda job, *rest, **named: jobs.append(job) or lower(job, *rest, **named))

    def fit(model):
        requant.optimize(model, format="tflite", verify=False)
        return jobs[-1]

    return fit


def results(lowered, feed):
    stored = interpret(lowered.program, [port.stored(feed[port.view.tensor.name]) for port in lowered.inputs])
    return [port.real(array) for port, array in zip(lowered.outputs, stored, strict=True)]


def error(model, lowered):
    inputs = feeds(model)
    pairs = zip(run(model, inputs), inputs, strict=True)
    return max(np.abs(want - results(lowered, feed)[0]).max() / np.abs(want).max() for (want,), feed in pairs)


def kinds(lowered):
    return [operator.kind for operator in lowered.program.operators]


@pytest.mark.parametrize(("storage", "floor"), [(None, 100), ("int8", 28)])
@pytest.mark.parametrize("name", CASES)
def test_the_interpreter_agrees_with_onnx_on_each_operator(monkeypatch, name, storage, floor):
    monkeypatch.setattr(writer, "_runners", lambda program, notes: [])
    model = build(name, storage)
    record = convert(model, samples=samples(model) if storage else None)[0].report.verification
    assert record.runtime == "read-back" and record.outputs_db["y"] > floor


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize(("storage", "limit"), [(None, 1e-5), ("int8", 0.03)])
@pytest.mark.parametrize("name", WINDOWS)
def test_windows_take_any_padding_and_either_layout(fitted, name, storage, limit, channels_first):
    model = build(name, storage)
    assert error(model, lower(fitted(model), None, replace(FREE, channels_first=channels_first))) <= limit


def test_a_back_end_that_takes_onnx_layout_and_padding_gets_one_operator(fitted):
    lowered = lower(fitted(build("conv-strided", "int8")), None, replace(FREE, channels_first=True))
    assert kinds(lowered) == [Kind.QUANTIZE, Kind.CONV, Kind.DEQUANTIZE]
    assert lowered.program.operators[1].op.window.pads == ((1, 0), (1, 0))  # no window reaches the last row


def test_a_layer_with_no_pair_after_it_writes_floats_where_kernels_can(fitted):
    text = "(float[3,8] x) => (float[3,5] y) { a = Pair(x, g) w = Weight<axis=1>(c, gw) y = Gemm(a, w, bias) }"
    model = graph(text, g=grid(0.03, -5, np.int8), **layer(8, 5, axis=1))
    lowered = lower(fitted(model), None, replace(FREE, float_sums=True))
    (dense,) = [operator for operator in lowered.program.operators if operator.kind in LAYERS]
    assert (dense.inputs[0].dtype, dense.outputs[0].dtype) == (np.int8, np.float32)
    assert error(model, lowered) < 1e-3


def two_layers(width=8):
    return graph(
        f"""(float[3,{width}] x) => (float[3,{width}] y) {{ a = Pair(x, g) w = Weight<axis=1>(c, gw)
            [first] p = MatMul(a, w) b = Pair(p, g) [second] q = MatMul(b, w) y = Pair(q, g) }}""",
        g=grid(0.03, -5, np.int8),
        **layer(width, width, axis=1),
    )


def test_an_island_reads_and_writes_codes(fitted):
    model = two_layers()
    job = fitted(model)
    second = next(node for node in job.model.graph if node.name == "second")
    lowered = lower(job, [second, *second.successors()], FREE)
    assert Kind.QUANTIZE not in kinds(lowered) and kinds(lowered).count(Kind.DENSE) == 1
    assert [tensor.dtype for tensor in lowered.program.inputs + lowered.program.outputs] == [np.int8, np.int8]
    model.graph.output.append(onnx.ValueInfoProto(name="b"))
    for want, middle in run(model, feeds(model)):
        (got,) = results(lowered, {lowered.program.inputs[0].name: middle})
        np.testing.assert_allclose(got, want, atol=0.0301)


def test_a_large_weight_is_made_when_it_is_read(fitted):
    model = two_layers(1024)
    lowered = lower(fitted(model), None, FREE)
    weights = [operator.inputs[1] for operator in lowered.program.operators if operator.kind in LAYERS]
    assert len(weights) == 2 and all(callable(weight.content) for weight in weights)
    assert error(model, lowered) < 0.05


@pytest.mark.parametrize("format", ["tflite", "integer"])
def test_a_spelled_out_mish_is_one_table_in_each_format(format):
    text = """(float[2,64] x) => (float[2,64] y) {
        a = Pair(x, g) s = Softplus(a) t = Tanh(s) m = Mul(a, t) y = Pair(m, h) }"""
    model = graph(text, g=grid(0.03, 0, np.int8), h=grid(0.02, -100, np.int8))
    result = requant.optimize(model, format=format)
    assert result.report.verification.outputs_db["y"] > 100
    if format == "tflite":
        names = [operator.kind for operator in convert(model)[1].operators]
        assert names.count("GATHER") == 1 and not {"MUL", "TANH"}.intersection(names)
    else:
        assert not {"Softplus", "Tanh", "Mul", "QLinearMul"}.intersection(n.op_type for n in result.model.graph.node)
