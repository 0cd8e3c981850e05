import numpy as np
import pytest
from graphs import codes, graph, largest_error, optimized, rewrites

TEXT = """(float[8,32] x) => (float[8,16] y) {
    q, step, zero = DynamicQuantizeLinear(x)   sums = MatMulInteger(q, k, zero, z)
    real = Cast<to=1>(sums)   unit = Mul(step, s)   y = Mul(real, unit) }"""


@pytest.mark.cpu_kernels
@pytest.mark.parametrize(("target", "signed"), [("ort-cpu", 1), ("ort-x86", 0)])
def test_a_dynamic_product_gets_int8_weights_where_they_are_safe(target, signed):
    model = graph(TEXT, k=codes(32, 16, low=0, high=255, dtype=np.uint8), z=np.uint8(131), s=0.01)
    result, report = optimized(model, target=target)
    assert rewrites(report)["weight-type"] == rewrites(report)["choose-weights-on-load"] == signed
    assert largest_error(model, result, optimized=True) < 1e-5
