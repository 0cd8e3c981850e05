import numpy as np
import onnx
import onnx_ir as ir
import pytest
from graphs import floats, graph, run

import requant
from requant.accuracy.fixed_noise import with_fixed_noise

DRAWS = {
    "n = RandomNormalLike<mean=3.0, scale=2.0, seed=1.0>(x)": (3, 2),
    "n = RandomUniform<low=1.0, high=4.0, shape=[2000,2]>()": (2.5, 0.87),
    "a = RandomNormalLike(x)   b = RandomNormalLike(x)   n = Sub(a, b)": (0, 1.41),
    "zero = Sub(x, x)   half = Sigmoid(zero)   n = Bernoulli(half)": (0.5, 0.5),
    "zero = Sub(x, x)   m = Multinomial<sample_size=2>(zero)   n = Cast<to=1>(m)": (0.5, 0.5),
}


@pytest.mark.parametrize("draw", DRAWS)
def test_random_ops_draw_the_same_noise_on_both_sides(draw, tmp_path):
    model, x = graph(f"(float[rows,2] x) => (float[rows,2] y) {{ {draw}   y = Add(x, n) }}"), floats(2000, 2)
    onnx.save(model, path := tmp_path / "model.onnx")
    assert requant.evaluate([path, model], [{"x": x}] * 2, metrics="sqnr").scores[-1].value == np.inf
    noise = run(ir.to_proto(with_fixed_noise(ir.from_proto(model))), [{"x": x}])[0][0] - x
    assert (noise.mean(), noise.std()) == pytest.approx(DRAWS[draw], abs=0.1)
