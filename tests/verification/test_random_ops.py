"""Speech and image generators draw noise. Both sides of a comparison must draw the same."""

import numpy as np
import onnx
import pytest
from graphs import codes, graph, grid

import requant


def network(scale=0.01):
    text = """(float[1,4,8,8] x) => (float[1,4,8,8] y) {
        a = Pair(x, g)  w = Weight(k, gw)  [first] c = Conv(a, w)  r = Relu(c)  b = Pair(r, g)
        noise = RandomNormalLike(b)  s = Add(b, noise)  d = Pair(s, g)
        v = Weight(k, gv)  [second] e = Conv(d, v)  y = Pair(e, g) }"""
    return graph(text, g=grid(0.05, 128), k=codes(4, 4, 1, 1), gw=grid(0.01, 0, np.int8), gv=grid(scale, 0, np.int8))


@pytest.mark.parametrize("format", ["qdq", "integer", "primitives", "float16"])
def test_the_result_verifies_and_stays_unseeded(format):
    result = requant.optimize(network(), format=format)
    assert result.report.verification.passed
    assert "seed" not in onnx.printer.to_text(result.model)


def test_a_fault_after_the_noise_is_found():
    assert requant.verify(network(), network())
    assert requant.verify(network(), network(0.012)).first_wrong.node == "second"
