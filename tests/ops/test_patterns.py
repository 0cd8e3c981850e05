import numpy as np
import onnx_ir as ir
import pytest
from graphs import floats, graph, grid, run

from requant.frontend.load import load
from requant.frontend.opening import lift_model
from requant.graph.shapes import infer_shapes
from requant.ops.geometry import Window
from requant.ops.patterns import decomposed_activation, decomposed_norms
from requant.options import Options
from requant.record import Report

NUMBERS = {"half": 0.5, "one": 1.0, "two": 2.0, "root": 2**0.5, "three": 3.0, "six": 6.0, "zero": 0.0, "eps": 1e-5}


def lifted(body):
    model = load(graph(f"(float[2,8] x) => (float[2,8] y) {{ {body} }}", g=grid(0.03, 128), last=[1], **NUMBERS))
    infer_shapes(model)
    return lift_model(model, Options(), Report()).model


@pytest.mark.parametrize(
    ("body", "op", "whole"),
    [
        ("s = Sigmoid(x)  y = Mul(s, x)", "Swish", True),
        ("s = Sigmoid(x)  p = Pair(s, g)  y = Mul(x, p)", "Swish", False),
        ("d = Div(x, root)  e = Erf(d)  a = Add(e, one)  m = Mul(x, a)  y = Mul(m, half)", "Gelu", True),
        ("d = Div(x, root)  e = Erf(d)  a = Add(one, e)  m = Mul(x, half)  y = Mul(a, m)", "Gelu", True),
        ("a = Add(x, three)  c = Clip(a, zero, six)  m = Mul(x, c)  y = Div(m, six)", "HardSwish", True),
        ("d = Div(x, root)  e = Erf(d)  a = Add(e, one)  m = Mul(x, a)  y = Mul(m, three)", None, None),
        ("n = Neg(x)  s = Sigmoid(n)  y = Mul(s, x)", None, None),
    ],
)
def test_spelled_activations(body, op, whole):
    found = decomposed_activation(lifted(body).graph.outputs[0].producer())
    assert (found and found.op, found and found.whole) == (op, whole)


@pytest.mark.parametrize("square", ["Pow(x, two)", "Mul(x, x)"])
@pytest.mark.parametrize("between", ["Identity(m)", "Pair(m, g)"])
def test_a_norm_is_found_through_pairs(square, between):
    body = f"s = {square}  m = ReduceMean(s, last)  p = {between}  a = Add(p, eps)  r = Sqrt(a)  y = Div(x, r)"
    [norm] = decomposed_norms(lifted(body.replace("p = Identity(m)  a = Add(p,", "a = Add(m,")))
    assert (norm.source.name, norm.final.op_type, norm.whole) == ("x", "Div", "Pair" not in between)
    assert norm.epsilon == pytest.approx(1e-5)


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize(("size", "kernel", "stride"), [(7, 3, 2), (8, 3, 2), (8, 2, 1), (9, 4, 3)])
def test_a_windows_padding_is_the_runtimes(mode, size, kernel, stride):
    def conv(padding):
        text = f"(float[1,1,{size}] x) => (float[1,1,n] y) {{ y = Conv<strides = [{stride}], {padding}>(x, w) }}"
        return graph(text, w=floats(1, 1, kernel))

    implied, feed = conv(f'auto_pad = "{mode}"'), [{"x": floats(1, 1, size)}]
    pads = Window.of(ir.from_proto(implied).graph[0]).padding(0, size)
    np.testing.assert_array_equal(run(implied, feed), run(conv(f"pads = {list(pads)}"), feed))
