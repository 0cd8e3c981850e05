"""Faults that are put into a right model must be found, and named."""

import sys

import numpy as np
import pytest
from flat_cases import build, convert, layer, samples
from graphs import graph, grid

import requant
from requant.backends.registry import load_backend
from requant.backends.tflite import artifact
from requant.backends.tflite.dialect import CIRCLE, TFLITE
from requant.backends.tflite.encoding import decode
from requant.backends.tflite.runtimes import onert
from requant.backends.tflite.serialize import ALIGNMENT
from requant.backends.tflite.verifier import violations
from requant.program.ops import Kind

pytest.importorskip("ai_edge_litert")
pytest.importorskip("circle_schema")


def network(g=(0.03, 0, np.int8), **changes):
    return graph(
        """(float[1,4,6,6] x) => (float[1,8,6,6] y) {
            a = Pair(x, g) w = Weight<axis=0>(c, gw)
            [first] p = Conv<pads=[1,1,1,1]>(a, w, bias) b = Pair(p, g)
            [second] q = Conv<pads=[1,1,1,1]>(b, w, bias) d = Pair(q, g)
            [join] j = Concat<axis=1>(b, d) [gate] y = Sigmoid(j) }""",
        g=grid(*g),
        **layer(4, 4, 3, 3) | changes,
    )


def last(model, kind):
    return [operator for operator in model.operators if operator.kind == kind][-1]


def regrid(tensor, **changes):
    tensor.grid = tensor.grid.but(**changes)


def retype(tensor, dtype):
    tensor.dtype = np.dtype(dtype)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda m: regrid(last(m, Kind.CONCAT).outputs[0], scale=0.5), "must share one scale"),
        (lambda m: regrid(last(m, Kind.SIGMOID).outputs[0], scale=1 / 255), "its kernel writes"),
        (lambda m: regrid(last(m, Kind.CONV).inputs[2], scale=1e-3), "scale of its bias"),
        (lambda m: regrid(last(m, Kind.CONV).inputs[1], zero_point=3), "zero points must be 0"),
        (lambda m: regrid(last(m, Kind.CONV).inputs[1], axis=3), "scales on axis 3"),
        (lambda m: regrid(last(m, Kind.CONV).inputs[1], axis=1), "4 scales on axis 1"),
        (lambda m: regrid(last(m, Kind.CONV).outputs[0], scale=[1, 2, 3, 4], axis=3), "scale for each channel"),
        (lambda m: regrid(last(m, Kind.CONV).outputs[0], scale=0.0), "not a positive number"),
        (lambda m: regrid(last(m, Kind.CONV).outputs[0], zero_point=128), "zero point outside"),
        (lambda m: retype(last(m, Kind.CONV).outputs[0], np.int16), "mixes int8 and int16"),
        (lambda m: retype(last(m, Kind.CONV).inputs[1], np.uint8), "uint8 weights do not go"),
        (lambda m: retype(last(m, Kind.CONV).inputs[2], np.int64), "int64 bias does not go"),
        (lambda m: setattr(last(m, Kind.SIGMOID), "op", Kind.SIN), "no int8 kernel"),
        (lambda m: m.operators.reverse(), "read before it is made"),
    ],
)
def test_the_verifier_finds(spoil, message):
    program = decode(convert(network())[1])
    assert not list(violations(program, TFLITE, load_backend("tflite").target))
    spoil(program)
    assert any(message in problem for _, problem in violations(program, TFLITE, load_backend("tflite").target))


@pytest.mark.parametrize(("scale", "factor", "passes"), [(1e-7, 0.5, False), (10.0, 1 + 2e-7, True)])
def test_the_tolerance_of_a_bias_scale_is_relative(scale, factor, passes):
    _, flat = convert(network(gw=grid([scale] * 4, 0, np.int8), bias=np.zeros(4)), "circle", target="circle-int8")
    program = decode(flat)
    bias = last(program, Kind.CONV).inputs[2]
    regrid(bias, scale=bias.grid.scale.astype(np.float64) * factor)
    assert (not list(violations(program, CIRCLE, load_backend("circle-int8").target))) == passes


def spoiled(monkeypatch, spoil):
    def lower(*arguments, original=artifact.lower, **options):
        lowered = original(*arguments, **options)
        spoil(lowered.program)
        return lowered

    monkeypatch.setattr(artifact, "lower", lower)


def swap_rows_and_columns(model):
    weight = last(model, Kind.CONV).inputs[1]
    weight.content = weight.data.transpose(0, 2, 1, 3)


@pytest.mark.parametrize(
    ("format", "g", "runtime"),
    [
        ("tflite", (0.03, 0, np.int8), "litert"),
        ("circle", (0.03, 128), "onert"),
        ("circle", (2e-4, 0, np.int16), "read-back"),
    ],
)
def test_a_wrong_weight_fails_and_names_its_node(monkeypatch, format, g, runtime):
    if runtime == "onert":
        pytest.importorskip("onert")
    spoiled(monkeypatch, swap_rows_and_columns)
    with pytest.raises(requant.VerificationError, match="Conv `second` is wrong") as caught:
        requant.optimize(network(g), format=format)
    record = caught.value.report.verification
    assert record.runtime == runtime
    assert [check.node for check in record.regions if not check.passed] == ["second"]


def test_a_broken_rule_fails_and_names_its_node(monkeypatch):
    spoiled(monkeypatch, lambda model: regrid(last(model, Kind.SIGMOID).outputs[0], scale=0.004))
    with pytest.raises(requant.VerificationError, match="LOGISTIC `gate`: its kernel writes"):
        requant.optimize(network(), format="tflite")


def test_a_file_that_onert_refuses_is_read_back():
    pytest.importorskip("onert")
    record = convert(build("deconv", "uint8"), "circle")[0].report.verification
    assert record.runtime == "read-back"
    assert record.notes[0].startswith("onert cannot run")
    assert record.outputs_db["y"] > 35


def test_without_onert_the_interpreter_runs_the_file(monkeypatch):
    monkeypatch.setattr(onert, "is_installed", lambda: False)
    record = convert(network(), "circle")[0].report.verification
    assert record.runtime == "read-back"
    assert "onert is not installed" in record.notes[0]
    assert "own interpreter" in record.notes[1]


@pytest.mark.parametrize(
    ("format", "module"), [("tflite", "ai_edge_litert.schema_py_generated"), ("circle", "flatbuffers")]
)
def test_a_missing_extra_gives_the_install_command(monkeypatch, format, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(requant.InputError, match=r"install .*flatbuffers"):
        requant.optimize(network(), format=format)


@pytest.mark.parametrize("dialect", [TFLITE, CIRCLE], ids=lambda dialect: dialect.name)
def test_files_are_repeatable_and_their_buffers_aligned(dialect, tmp_path):
    model = network()
    result = requant.optimize(model, format=dialect.extra, samples=samples(model), verify=False)
    result.save(tmp_path / "out")
    content = (tmp_path / "out").read_bytes()
    assert content == requant.optimize(model, format=dialect.extra, samples=samples(model), verify=False).model
    root, start = dialect.schema("Model").GetRootAs(content, 0), np.frombuffer(content, np.uint8).ctypes.data
    places = [root.Buffers(at).DataAsNumpy().ctypes.data - start for at in range(1, root.BuffersLength())]
    assert root.Buffers(0).DataLength() == 0
    assert places and all(place % ALIGNMENT == 0 for place in places)


def test_an_output_whose_codes_cannot_be_cut_at_is_judged_in_steps():
    text = "(float[1,8,H,W] x) => (float[1,8,?] y) { a = Pair(x, g) r = Reshape(a, k) y = Pair(r, h) }"
    model = graph(text, g=grid(0.03, 68), h=grid(0.02, -61, np.int8), k=np.int64([0, 0, -1]))
    last_check = convert(model)[0].report.verification.regions[-1]
    assert last_check.limit == 1 and last_check.steps <= 1
