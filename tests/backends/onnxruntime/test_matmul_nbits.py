import ml_dtypes
import numpy as np
import pytest
from graphs import codes, feeds, floats, graph, grid, ops, optimized, rewrites, run

from requant.execution.metrics import sqnr_db


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8])
@pytest.mark.parametrize(("attributes", "scales"), [("<axis=0, block_size=32>", (3, 5)), ("<axis=1>", (5,)), ("", ())])
@pytest.mark.parametrize("symmetric", [True, False])
def test_a_float_input_is_rounded_at_run_time_only_when_allowed(dtype, attributes, scales, symmetric):
    low, high = int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max)
    zero_points = (low + high + 1) // 2 + codes(*scales, low=-3, high=3).astype(int) * (not symmetric)
    model = graph(
        f"(float[2,3,80] x) => (float[2,3,5] y) {{ w = Weight{attributes}(m, g)   y = MatMul(x, w) }}",
        m=codes(80, 5, low=low, high=high, dtype=dtype),
        g=grid(np.abs(floats(*scales)) + 0.1, zero_points, dtype),
    )
    inputs = feeds(model, 1)
    (want,) = run(model, inputs)
    plain, report = optimized(model)
    assert "round-inputs" in {rewrite.name for rewrite in report.withheld}
    assert sqnr_db(want, run(plain, inputs, optimized=True)[0]) > 100
    rounded, report = optimized(model, allow=["calibrate"])
    assert set(ops(rounded)) == {"MatMulNBits"} and rewrites(report)["round-inputs"] == 1
    assert sqnr_db(want, run(rounded, inputs, optimized=True)[0]) > 40


def test_layers_that_round_at_run_time_are_verified_one_by_one():
    layers = "".join(f"p{n} = MatMul(x{n}, w)   x{n + 1} = Sin(p{n})   " for n in range(3))
    model = graph(
        f"(float[4,64] x0) => (float[4,64] x3) {{ w = Weight(m, g)   {layers} }}",
        m=codes(64, 64),
        g=grid(0.01, 0, np.int8),
    )
    rounded, _ = optimized(model, allow=["calibrate"])
    _, report = optimized(rounded)
    assert [check.tensor for check in report.verification.regions] == ["x1", "x2", "x3"]


@pytest.mark.parametrize(
    ("layer", "shape", "axis"),
    [("MatMul(x, w)", (96, 40), 1), ("Gemm(x, w, b)", (96, 40), 1), ("Gemm<transB=1,beta=0.5>(x, w, b)", (40, 96), 0)],
)
@pytest.mark.parametrize("source", ["Identity(u)", "Pair(u, a)"])
def test_weights_of_4_bits_with_a_scale_for_each_channel_stay_packed(layer, shape, axis, source):
    model = graph(
        f"(float[3,96] u) => (float[3,40] y) {{ x = {source}   w = Weight<axis={axis}>(m, g)   y = {layer} }}",
        m=codes(*shape, low=-8, high=7, dtype=ml_dtypes.int4),
        g=grid(floats(40) / 10, 0, ml_dtypes.int4),
        a=grid(2e-4, 0, np.int16),
        b=floats(40),
    )
    result, _ = optimized(model)
    (node,) = (node for node in result.graph.node if node.op_type == "MatMulNBits")
    assert not any(node.input[3:4])  # negative scales need no zero points
    assert result.ByteSize() < 96 * 40
    inputs = feeds(model, 1)
    assert sqnr_db(run(model, inputs)[0], run(result, inputs, optimized=True)[0]) > 100
