"""Verification must see what ONNX Runtime hides, and name the node at fault."""

import dataclasses

import numpy as np
import onnx_ir as ir
import pytest
from graphs import feeds, floats, graph, grid, run
from halves import tensors, weight, wide

import requant
from requant.backends.float16 import conversion, planner, strip, windows
from requant.backends.float16.analysis import Extents, overflow_findings
from requant.backends.float16.arithmetic import rounding_every_op
from requant.frontend.lift import lift
from requant.frontend.load import load
from requant.graph.editor import Editor
from requant.graph.shapes import infer_shapes
from requant.options import Options
from requant.record import Report
from requant.support.errors import VerificationError

RMS_NORM = "s = Pow(h, two)  v = ReduceMean(s, last)  e = Add(v, eps)  r = Sqrt(e)  y = Div(h, r)"
NUMBERS = {"two": 2.0, "last": np.array([-1]), "eps": 1e-6, "ones": np.ones(8, np.float32)}


def network(tail, scale=1000.0, reach=6e5):
    text = f"a = Pair(x, g)  w = Weight(c, gw)  m = MatMul(a, w)  b = Add(m, bias)  h = Pair(b, gh)  {tail}"
    constants = {"g": wide(5), "gh": wide(reach), "bias": floats(8, spread=reach / 20), **weight(scale), **NUMBERS}
    return graph(f"(float[4,8] x) => (float[4,8] y) {{ {text} }}", **constants)


def failure(model):
    with pytest.raises(VerificationError) as raised:
        requant.optimize(model, format="float16")
    return raised.value.report.verification.failure


def test_the_runner_overflows_where_float16_does():
    numbers = {"two": np.float16(2), "eps": np.float16(1e-4), "last": np.array([-1])}
    model = graph(f"(float16[4,8] h) => (float16[4,8] y) {{ {RMS_NORM} }}", **numbers)
    typed = load(model)
    infer_shapes(typed)
    (feed,) = feeds(model, 1)
    feed["h"][0] = 300
    ((got,),) = run(ir.to_proto(rounding_every_op(typed)), [feed])
    assert not got[0].any()
    np.testing.assert_allclose(got, tensors(model, feed)["y"], rtol=2e-3)


def test_both_figures_are_reported():
    record = requant.optimize(network(RMS_NORM), format="float16").report.verification
    assert record.outputs_db["y"] > 55
    assert "against the stripped float32 model" in record.notes[0]
    assert {"MatMul", "Add", "Clip", "Div"} <= {check.op for check in record.regions}


def test_an_overflow_that_ends_as_finite_zeros_is_named(monkeypatch):
    monkeypatch.setattr(windows.Windows, "of_norm", lambda self, norm: windows.Window(0, 0))
    assert failure(network(RMS_NORM, scale=1.0, reach=600)).startswith("Pow `Pow_s` overflows")


def test_an_underflow_is_named(monkeypatch):
    monkeypatch.setattr(windows.Windows, "of_norm", lambda self, norm: windows.Window(30, 30))
    assert "`Div_y` is wrong" in failure(network(RMS_NORM))


def test_an_epsilon_that_was_not_adjusted_is_named(monkeypatch):
    monkeypatch.setattr(conversion._Converter, "_adjust", lambda *arguments: None)
    assert "`LayerNormalization_y` is wrong" in failure(network("y = LayerNormalization<epsilon=4e9>(h, ones)"))


def test_a_bias_that_was_not_scaled_is_named(monkeypatch):
    linear = planner.Planner._linear

    def forgetful(self, node):
        step = linear(self, node)
        return dataclasses.replace(step, inputs={**step.inputs, 1: step.output - 1}) if node.op_type == "Add" else step

    monkeypatch.setattr(planner.Planner, "_linear", forgetful)
    assert "`Add_b` is wrong" in failure(network(RMS_NORM))


def test_a_lost_clamp_is_named(monkeypatch):
    monkeypatch.setattr(strip, "_needed", lambda *arguments: (None, None))
    assert "`h` is off by" in failure(network("y = Neg(h)", scale=0.1, reach=10))


def test_an_infinity_that_the_model_makes_itself_is_no_fault():
    model = graph("(float[4,8] x) => (float[4,8] y) { a = Pair(x, g)  r = Relu(a)  y = Log(r) }", g=wide(5))
    assert requant.optimize(model, format="float16").report.verification.status == "passed"


def warned(model):
    model = load(model)
    infer_shapes(model)
    lift(Editor(model, Options(), Report()))
    findings = list(overflow_findings(model))
    assert all(finding.code == "float16-overflow" for finding in findings)
    return [finding.node for finding in findings]


def test_overflow_is_foreseen_from_grids_powers_weights_and_masks():
    assert warned(network("y = Neg(h)")) == ["Add_b", "MatMul_m"]
    assert warned(network(RMS_NORM, scale=1.0, reach=600)) == ["Pow_s"]
    text = "(float[4,8] x) => (float[4,8] y) {{ a = Pair(x, g)  y = {}(a, k) }}"
    assert warned(graph(text.format("MatMul"), g=wide(5), k=floats(8, 8, spread=1e4))) == ["MatMul_y"]
    assert warned(graph(text.format("Add"), g=wide(5), k=np.finfo(np.float32).min)) == ["Add_y"]


def test_a_model_that_fits_gets_no_warning():
    assert warned(network(RMS_NORM, scale=0.01, reach=6)) == []
    assert warned(graph("(float[4] x) => (float[4] y) { y = Pair(x, g) }", g=grid(2, 128))) == []


def test_values_that_vanish_beside_a_huge_fill_are_named(monkeypatch):
    monkeypatch.setattr(Extents, "_inherited", lambda *arguments: np.inf)
    text = "a = Pair(x, g)  p = Pad(a, pads, fill)  r = Max(p, p)  y = MaxPool<kernel_shape=[3]>(r)"
    constants = {"g": wide(5), "pads": np.array([0, 0, 1, 0, 0, 1]), "fill": -3e38}
    assert "`Pad_p` is wrong" in failure(graph(f"(float[1,4,8] x) => (float[1,4,8] y) {{ {text} }}", **constants))


def test_a_tensor_that_keeps_its_name_keeps_its_meaning():
    model = network(RMS_NORM)
    result = requant.optimize(model, format="float16").model
    feed = feeds(model)[0]
    before, after = tensors(model, feed), tensors(result, feed)
    assert "m_scaled" in after
    for name in (name for name in before.keys() & after.keys() if before[name].dtype.kind == "f"):
        assert np.abs(before[name] - after[name]).max() <= 0.01 * np.abs(before[name]).max(), name
