import ml_dtypes
import numpy as np
import onnx
import pytest
from dialects import decibels, standard
from graphs import codes, floats, graph, grid, ops, optimized, rewrites

INDICES = [{"x": np.array([[0, 5, -1], [2, 2, 3]])}]


def random_bytes(*shape, seed=0):
    return codes(*shape, low=0, high=255, dtype=np.uint8, seed=seed)


def packed_matmul(bits=4, zero_points=None, more="", level=0, depth=80, **constants):
    zero = {} if zero_points is None else {"z": zero_points}
    return graph(
        f"""(float[N,3,{depth}] x) => (float[N,3,6] y) {{
            y = com.microsoft.MatMulNBits<K={depth}, N=6, bits={bits}, block_size=32, accuracy_level={level}>(
                x, w, s, {"z" if zero else '""'} {more}) }}""",
        opset=17, w=random_bytes(6, 3, 4 * bits), s=floats(6, 3, spread=0.02), **zero, **constants,
    )  # fmt: skip


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("symmetric", [True, False])
def test_packed_weights_become_blocks_and_go_back(bits, symmetric):
    zero_points = None if symmetric else random_bytes(6, -(-3 * bits // 8), seed=1)
    model = packed_matmul(bits, zero_points, ', "", b', b=floats(6))
    result, _ = standard(model)
    assert decibels(model, result) > 100
    (dequantize,) = (node for node in result.graph.node if node.op_type == "DequantizeLinear")
    assert onnx.helper.get_node_attr_value(dequantize, "block_size") == 32
    (weights,) = (tensor for tensor in result.graph.initializer if tensor.name == dequantize.input[0])
    assert len(weights.raw_data) == 80 * 6 * max(bits, 4) // 8
    if bits < 8:
        again, _ = optimized(result)
        assert "MatMulNBits" in ops(again) and decibels(model, again, optimized=True) > 100


def test_zero_points_between_codes_and_scattered_groups_are_read():
    model = packed_matmul(zero_points=np.abs(floats(6, 3)) + 6)
    assert decibels(model, standard(model)[0]) > 100
    groups = np.random.default_rng(0).permutation(np.arange(96, dtype=np.int32) // 32)
    model = packed_matmul(more=", groups", depth=96, groups=groups)
    assert decibels(model, standard(model)[0]) > 100


def test_a_kernel_that_may_round_its_input_stands_for_the_plain_product():
    result, _ = standard(packed_matmul(level=4))
    assert decibels(packed_matmul(), result) > 100


def test_onnx_runtime_keeps_its_packed_op_and_may_let_it_round():
    result, report = optimized(model := packed_matmul())
    assert ops(result) == ops(model)
    assert [layer.integer for layer in report.layers] == [False]
    result, report = optimized(model, allow=["calibrate"])
    assert ops(result) == ops(model) and rewrites(report) == {"round-inputs": 1} and report.layers[0].integer
    assert decibels(model, result, optimized=True) > 35


@pytest.mark.parametrize(
    ("table", "zero_points", "bits"),
    [
        (codes(7, 48, low=-8, high=7, dtype=ml_dtypes.int4), None, 4),
        (codes(7, 48, low=0, high=15, dtype=ml_dtypes.uint4), None, 4),
        (codes(7, 48, low=0, high=15, dtype=ml_dtypes.uint4), codes(7, 3, low=0, high=15, dtype=ml_dtypes.uint4), 4),
        (random_bytes(7, 24), None, 4),
        (random_bytes(7, 24), random_bytes(7, 2), 4),
        (random_bytes(7, 48), random_bytes(7, 3), 8),
    ],
)
def test_a_packed_table_becomes_blocks_and_goes_back(table, zero_points, bits):
    zero = {} if zero_points is None else {"z": zero_points}
    model = graph(
        f"""(int64[2,3] x) => (float[2,3,48] y) {{
            y = com.microsoft.GatherBlockQuantized<block_size=16, bits={bits}>(t, x, s {", z" * len(zero)}) }}""",
        t=table, s=np.abs(floats(7, 3)), **zero,
    )  # fmt: skip
    result, _ = standard(model)
    assert decibels(model, result, INDICES) > 120
    again, _ = optimized(result)
    assert ("GatherBlockQuantized" in ops(again)) == (bits == 4) and decibels(model, again, INDICES, True) > 120


def test_a_table_that_is_tied_to_packed_weights_is_stored_once():
    model = graph(
        """(int64[2,3] x) => (float[2,3,64] y) { t = Reshape(w, flat)
            e = com.microsoft.GatherBlockQuantized<block_size=32, bits=4>(t, x, s)
            y = com.microsoft.MatMulNBits<K=64, N=64, bits=4, block_size=32>(e, w, s) }""",
        w=random_bytes(64, 2, 16), s=np.abs(floats(64, 2)), flat=[64, 32],
    )  # fmt: skip
    result, _ = optimized(model)
    assert len(result.graph.initializer) == 3 and decibels(model, result, INDICES) > 120
    assert decibels(model, standard(model)[0], INDICES) > 100


def test_a_weight_that_is_reshaped_out_of_its_blocks_can_be_rounded_again():
    model = graph(
        """(float[1,4,6,6] x) => (float[1,3,4,4] y) { a = Pair(x, g)
            flat = Weight<axis=1, block_size=8>(m, blocks)   k = Reshape(flat, shape)
            c = Conv(a, k)   y = Pair(c, g) }""",
        g=grid(0.03, 128), m=codes(3, 36), blocks=grid(np.abs(floats(3, 5)) / 500, 0, np.int8), shape=[3, 4, 3, 3],
    )  # fmt: skip
    result, report = optimized(model, allow=["weights", "regrid"])
    assert report.layers[0].integer and decibels(model, result, optimized=True) > 25
