"""Codes whose scale is computed at run time flip and spread like any others, so verification cuts at them."""

import numpy as np
from graphs import floats, graph, kernels, largest_error, optimized

import requant


def network(gain=1.0):
    text = """(float[1,4,16,16] x) => (float[1,4,16,16] y) {
        top = ReduceMax <keepdims = 0> (x)  s = Mul(top, share)
        xq = QuantizeLinear(x, s, z)  xd = DequantizeLinear(xq, s, z)
        [layer] c = Conv(xd, w)  cq = QuantizeLinear(c, s, z)  cd = DequantizeLinear(cq, s, z)
        a = Add(cd, xd)  aq = QuantizeLinear(a, s, z)  y = DequantizeLinear(aq, s, z) }"""
    return graph(text, share=0.02, z=np.uint8(128), w=floats(4, 4, 1, 1, spread=0.3) * np.float32(gain))


def test_optimize_compares_the_codes():
    check = requant.optimize(network()).report.verification
    assert check.passed and {"xq", "cq", "aq"} <= {region.tensor for region in check.regions}


def test_verify_tells_flipped_codes_from_a_fault():
    check = requant.verify(network(), network(1.004))
    assert check.passed and check.outputs_db["y"] < 50
    assert requant.verify(network(), network(1.1)).first_wrong.node == "layer"


def test_the_runtime_is_kept_from_rounding_float_weights_between_them():
    result, _ = optimized(network())
    assert kernels(result)["QLinearConv"] == 0 and largest_error(network(), result, optimized=True) == 0
