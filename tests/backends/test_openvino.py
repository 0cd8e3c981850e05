"""What OpenVINO computes wrongly as it stands is right after `--target openvino`."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from graphs import codes, floats, graph, grid, largest_error, ops, optimized, rewrites, run

from requant.backends.registry import find_runtime
from requant.execution.metrics import sqnr_db

pytest.importorskip("openvino")

IMAGE, STEP = "N,4,H,W", 0.021
CONSTANTS = {
    "g": grid(0.03, 100),
    "coarse": grid(0.7, 100),
    "h": grid(STEP, 90),
    "low": -1.0,
    "high": 1.0,
    "row": np.int64([0, 0, 1, 0, 0, 0, 1, 0]),
    "space": np.int64([2, 3]),
    "last": np.int64([2]),
    "slopes": floats(4, 1, 1),
    "taps": codes(4, 3, 3, 3, low=-128, high=127),
    "matrix": codes(8, 5),
    "matrices": codes(4, 8, 5),
    "plain": grid(0.004, 0, np.int8),
    "shifted": grid(0.004, 9, np.int8),
    "columns": grid(np.linspace(0.002, 0.004, 5), 0, np.int8),
    "sums": grid(0.2, 128),
}
POOL = "kernel_shape=[3,3], pads=[1,1,1,1]"
CASES = {
    "padded-pool": (IMAGE, f"r = AveragePool<{POOL}, count_include_pad=1>(a)"),
    "ceil-average": (IMAGE, f"r = AveragePool<{POOL}, count_include_pad=1, strides=[2,2], ceil_mode=1>(a)"),
    "ceil-max": (IMAGE, f"r = MaxPool<{POOL}, strides=[3,3], ceil_mode=1>(a)"),
    "pad": (IMAGE, "r = Pad(a, row)"),
    "clip": (IMAGE, "b = Pair(x, coarse) c = Clip(b, low, high) r = Concat<axis=1>(a, c)"),
    "mean": ("N,2,H", "r = ReduceMean(a, last)"),
    "same-deconv": (IMAGE, 'w = Weight(taps, plain) r = ConvTranspose<strides=[2,2], auto_pad="SAME_UPPER">(a, w)'),
    "shifted-deconv": (IMAGE, "w = Weight(taps, shifted) r = ConvTranspose(a, w)"),
    "batch-of-weights": ("N,4,H,8", "w = Weight<axis=2>(matrices, columns) r = MatMul(a, w)"),
    "slopes": ("N,4,H,8", "w = Weight(matrix, plain) p = MatMul(a, w) r = PRelu(p, slopes)"),
    "factors": ("N,4,H,8", "w = Weight(matrix, plain) p = MatMul(a, w) r = Mul(p, slopes)"),
}


def model_of(shape, nodes, result="h"):
    text = f"(float[{shape}] x) => (y) {{ a = Pair(x, g) {nodes} y = Pair(r, {result}) }}"
    return onnx.shape_inference.infer_shapes(graph(text, opset=22, **CONSTANTS))


def error_in_openvino(model, result, shape):
    sizes = [{"N": 1, "H": 8, "W": 8}, {"N": 2, "H": 7, "W": 5}, {"N": 3, "H": 5, "W": 6}]
    inputs = [{"x": floats(*(each.get(size) or int(size) for size in shape.split(",")))} for each in sizes]
    session, worst = find_runtime("openvino").load(ir.from_proto(result), 1), 0.0
    for feed, (want,) in zip(inputs, run(model, inputs), strict=True):
        (got,) = session(feed)
        assert got.shape == want.shape
        worst = max(worst, np.abs(got - want).max())
    assert largest_error(model, result, inputs) <= STEP * 1.01
    return worst


@pytest.mark.parametrize("name", CASES)
def test_faults_are_avoided(name):
    model = model_of(*CASES[name])
    result, report = optimized(model, target="openvino")
    assert report.verification.passed and not [each for each in report.findings if each.code == "runtime-differs"]
    assert {"barrier", "explicit-padding", "dequantize-ahead"} & rewrites(report).keys()
    assert error_in_openvino(model, result, CASES[name][0]) <= STEP * 1.01


def test_a_sum_leaves_a_shared_zero_point_alone():
    result, report = optimized(model_of(IMAGE, "r = ReduceSum<keepdims=0>(a, space)", "sums"), target="openvino")
    assert report.verification.passed and rewrites(report)["barrier"] == 1
    assert [node.op_type for node in result.graph.node][2:4] == ["Max", "ReduceSum"]


def test_codes_that_start_at_zero_need_no_barrier():
    text = f"""(float[1,4,8,8] x) => (float[1,4,8,8] y) {{
        a = Pair(x, g) r = AveragePool<{POOL}, count_include_pad=1>(a) y = Pair(r, g) }}"""
    _, report = optimized(graph(text, g=grid(0.03)), target="openvino")
    assert report.verification.passed and not rewrites(report)["barrier"]


def test_a_16_bit_output_verifies():
    text = (
        "(float[N,4,6] x) => (float[N,4,6] y) { a = Pair(x, g) n = BatchNormalization(a, k, k, k, v) y = Pair(n, g) }"
    )
    _, report = optimized(graph(text, g=grid(1e-4, 0, np.int16), k=floats(4), v=np.ones(4)), target="openvino")
    assert report.verification.passed and not report.verification.notes


def test_a_chain_of_products_is_right_on_one_thread():
    layers = "".join(
        f"a{n} = Pair(x{n}, g)   w{n} = Weight(m, plain)   p{n} = MatMul(a{n}, w{n})   r{n} = Pair(p{n}, h)"
        f"   b{n} = Weight(bias, plain)   x{n + 1} = Add(r{n}, b{n})   "
        for n in range(4)
    )
    text = f"(float[1,16] x0) => (float[1,16] y) {{ {layers} z = Pair(x4, g)   y = Softmax(z) }}"
    model = graph(text, m=codes(16, 16), bias=codes(16), **CONSTANTS)
    result, report = optimized(model, target="openvino")
    assert report.verification.passed and rewrites(report)["barrier"] == 3
    feed = {"x0": floats(1, 16)}
    got = find_runtime("openvino").load(ir.from_proto(result), threads=1)(feed)
    np.testing.assert_allclose(got[0], run(model, [feed])[0][0], atol=0.01)


UNGUARDED = {
    "computed bias": "w = Weight(heavy, plain)   m = ReduceMean(a)   y = Gemm(a, w, m)",
    "signed activation": "t = Transpose(x)   b = Pair(t, signed)   y = MatMul(a, b)",
}


@pytest.mark.parametrize("nodes", UNGUARDED.values(), ids=UNGUARDED)
def test_a_product_that_nothing_guards_stays_in_float(nodes):
    constants = {"heavy": codes(32, 4, low=100, high=127), "signed": grid(0.02, 0, np.int8), "u": grid(0.01)}
    model = graph(f"(float[4,32] x) => (float[4,4] y) {{ a = Pair(x, u) {nodes} }}", **constants, **CONSTANTS)
    result, report = optimized(model, target="openvino", verify=False)
    assert rewrites(report)["barrier"] == 1 and not any(layer.integer for layer in report.layers)
    feed = {"x": np.full((4, 32), 9, np.float32)}
    (got,) = find_runtime("openvino").load(ir.from_proto(result), 1)(feed)
    np.testing.assert_allclose(got, run(model, [feed])[0][0], rtol=1e-5)


@pytest.mark.parametrize(
    "pool",
    [
        "MaxPool<kernel_shape=[2,3], dilations=[1,2], strides=[1,2]>",
        "AveragePool<kernel_shape=[2,6], strides=[1,3], pads=[0,1,0,0]>",
        "AveragePool<kernel_shape=[2,6], strides=[1,3], pads=[0,0,0,1], count_include_pad=1>",
    ],
)
def test_a_pool_takes_an_input_that_is_shorter_than_its_window(pool):
    text = f"(float[1,4,5,4] x) => (float[?,?,?,?] y) {{ a = Pair(x, g) r = {pool}(a) y = Pair(r, h) }}"
    model = graph(text, **CONSTANTS)
    result, report = optimized(model, target="openvino")
    assert rewrites(report)["explicit-padding"] == 1
    assert error_in_openvino(model, result, "1,4,5,4") <= STEP * 1.01


@pytest.mark.parametrize("reduction", ["ReduceMin(x, last)", "ReduceMax(x, last)", "GlobalMaxPool(x)"])
def test_an_extreme_of_floats_is_not_compared_in_integers(reduction):
    text = f"(float[N,4,H,W] x) => (float[?,?,?,?] y) {{ m = {reduction} a = Pair(m, g) r = Sin(a) y = Pair(r, h) }}"
    result, report = optimized(model := graph(text, **CONSTANTS), target="openvino")
    assert rewrites(report)["barrier"] == 1
    assert error_in_openvino(model, result, IMAGE) <= STEP * 1.01


@pytest.mark.parametrize(
    ("placing", "rounding", "arguments", "width"),
    [
        ("align_corners", "floor", "thrice", "W"),
        ("align_corners", "ceil", "thrice", "W"),
        ("align_corners", "round_prefer_floor", '"", eight', "W"),
        ("align_corners", "floor", "thrice", 8),
        ("asymmetric", "round_prefer_ceil", '"", eight', 26),
        ("half_pixel", "round_prefer_floor", '"", thirteen', 22),
        ("pytorch_half_pixel", "round_prefer_floor", '"", thirteen', 22),
    ],
)
def test_a_nearest_resize_picks_the_same_pixels(placing, rounding, arguments, width):
    resize = f'Resize<coordinate_transformation_mode="{placing}", nearest_mode="{rounding}">(x, "", {arguments})'
    constants = {"thrice": np.float32([1, 1, 1, 3]), "eight": [1, 2, 1, 8], "thirteen": [1, 2, 1, 13]}
    model = graph(f"(float[1,2,4,{width}] x) => (float[?,?,?,?] y) {{ y = {resize} }}", **constants)
    result, _ = optimized(model, target="openvino")
    assert "Resize" not in ops(result)
    session = find_runtime("openvino").load(ir.from_proto(result), 1)
    inputs = [{"x": floats(1, 2, 4, size)} for size in (range(1, 43) if width == "W" else [width])]
    for feed, (want,) in zip(inputs, run(model, inputs), strict=True):
        np.testing.assert_array_equal(session(feed)[0], want)


@pytest.mark.parametrize("op", ["Erf", "Tanh"])
def test_a_function_that_saturates_on_a_tie_verifies(op):
    model = graph(
        f"""(float[1,2,8,8] x) => (float[1,4,8,3] y) {{ a = Pair(x, g) w = Weight(c, gw) z = Conv(a, w, far)
            f = {op}(z) b = Pair(f, h) v = Weight(d, gw) p = MatMul(b, v) y = Pair(p, g) }}""",
        g=grid(0.1, 128),
        h=grid(2 / 255, 128),
        gw=grid(0.01, 0, np.int8),
        c=codes(4, 2, 1, 1, low=-60, high=60),
        d=codes(8, 3, low=-60, high=60),
        far=np.full(4, -20, np.float32),
    )
    result, report = optimized(model, target="openvino")
    assert report.verification.passed and not [each for each in report.findings if each.code == "runtime-differs"]
    assert ops(result)[op] == 1


@pytest.mark.parametrize("between", ["Identity(r)", "Relu(r)"])
def test_a_conv_is_rounded_before_its_residual_add(between):
    model = graph(
        f"""(float[1,16,12,12] x) => (float[1,16,12,12] y) {{ w = Weight(c, plain)  first = Pair(x, u)
            p = Conv(first, w)  a = Pair(p, u)  q = Conv(a, w)  b = Pair(q, u)
            r = Conv(b, w)  f = {between}  branch = Pair(f, sums)  s = Add(a, branch)  y = Pair(s, u) }}""",
        c=codes(16, 16, 1, 1),
        u=grid(0.022),
        **CONSTANTS,
    )
    result, report = optimized(model, target="openvino")
    assert rewrites(report)["keep-rounding"] == 1 and all(layer.integer for layer in report.layers)
    feed = {"x": floats(1, 16, 12, 12)}
    (got,) = find_runtime("openvino").load(ir.from_proto(result), 1)(feed)
    assert np.mean(np.abs(got - run(model, [feed])[0][0]) > 0.011) < 0.01


def test_an_op_that_it_runs_is_not_called_unsupported():
    model = graph("(uint8[2,8] x) => (int32[2,5] y) { y = MatMulInteger(x, matrix) }", **CONSTANTS)
    result, report = optimized(model, target="openvino")
    assert "MatMulInteger" in ops(result) and "unsupported-op" not in {each.code for each in report.findings}


@pytest.mark.parametrize(("kind", "scale"), [("PER_TENSOR", [0.03]), ("PER_CHANNEL", np.linspace(0.01, 0.04, 32))])
def test_attention_on_an_int8_cache_is_spelled_out(kind, scale):
    model = graph(
        f"""(float[1,2,64] q, float[1,2,32] k, float[1,2,32] v, int8[1,2,3,16] keys, int8[1,2,3,16] values)
            => (float[1,2,64] y, int8[1,2,5,16] all_keys, int8[1,2,5,16] all_values) {{
            y, all_keys, all_values = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2,
                kv_cache_bit_width=8, k_quant_type="{kind}", v_quant_type="{kind}">(
                q, k, v, keys, values, last, total, "", "", "", "", "", s, s) }}""",
        last=np.int32([4]),
        total=np.int32(5),
        s=np.float32(scale),
    )
    result, report = optimized(model, target="openvino")
    assert "GroupQueryAttention" not in ops(result) and not [
        x for x in report.findings if x.severity != "note" and x.code != "no-input-grid"
    ]
    assert largest_error(model, result) < 1e-5


@pytest.mark.parametrize(
    ("conv", "width"),
    [
        ("Conv<strides=[1,3], pads=[1,1,1,1]>(a, w)", "W"),
        ("Conv<strides=[1,3], pads=[1,1,1,1]>(a, w)", 3),
        ('Conv<strides=[1,2], auto_pad="SAME_LOWER">(a, w)', "W"),
        ('Conv<strides=[1,3], auto_pad="SAME_UPPER">(a, w)', "W"),
    ],
)
@pytest.mark.parametrize("groups", [1, 2])
def test_a_conv_of_single_channels_may_write_one_column(conv, width, groups):
    conv = conv.replace("<", f"<group={groups}, ")
    text = f"""(float[1,{groups},12,{width}] x) => (float[?,?,?,?] y) {{
        a = Pair(x, g) w = Weight(c, plain) r = {conv} y = Pair(r, h) }}"""
    model = graph(text, c=codes(4, 1, 3, 3), **CONSTANTS)
    result, report = optimized(model, target="openvino")
    assert rewrites(report)["spare-column"] == 1
    session = find_runtime("openvino").load(ir.from_proto(result), 1)
    inputs = [{"x": floats(1, groups, 12, size)} for size in (range(1, 8) if width == "W" else [width])]
    for feed, (want,) in zip(inputs, run(model, inputs), strict=True):
        np.testing.assert_allclose(session(feed)[0], want, atol=STEP * 1.01)


def perceptron(product, rows="T", reach=60):
    """Two layers with a SiLU between them. `product` spells one from its input, its weight and its result."""
    text = f"""(float[N,{rows},128] x) => (float[N,{rows},128] y) {{ {product.format(x="x", w="up", y="p")}
        b = Add(p, bias) s = Sigmoid(b) m = Mul(b, s) {product.format(x="m", w="down", y="r")} y = Add(r, x) }}"""
    weights = {"up": codes(128, 512, low=-reach, high=reach), "down": codes(512, 128, low=-reach, high=reach)}
    scales = {f"{name}_g": grid(np.linspace(1e-3, 2e-3, w.shape[1]), 0, np.int8) for name, w in weights.items()}
    return graph(text, bias=floats(512), **weights, **scales, **CONSTANTS)


STATIC = "{y}a = Pair({x}, g) {y}w = Weight<axis=1>({w}, {w}_g) {y} = MatMul({y}a, {y}w)"
DYNAMIC = """{y}q, {y}s, {y}z = DynamicQuantizeLinear({x}) {y}u = Mul({y}s, {w}_g_s)
    {y}i = MatMulInteger({y}q, {w}, {y}z, {w}_g_z) {y}f = Cast<to=1>({y}i) {y} = Mul({y}f, {y}u)"""


@pytest.mark.parametrize(("product", "transposes", "floor"), [(STATIC, 4, 50), (DYNAMIC, 2, 35)])
def test_products_of_a_sequence_run_as_convs(product, transposes, floor):
    result, report = optimized(model := perceptron(product), target="openvino")
    assert rewrites(report)["product-to-conv"] == 2 and all(layer.integer for layer in report.layers)
    assert ops(result)["Transpose"] == transposes and "MatMul" not in ops(result)
    session = find_runtime("openvino").load(ir.from_proto(result), 1)
    inputs = [{"x": floats(2, 20, 128)}, {"x": floats(1, 1, 128)}, {"x": np.zeros((1, 3, 128), np.float32)}]
    for feed, want in zip(inputs, run(model, inputs), strict=True):
        assert sqnr_db(want, session(feed)) > floor


@pytest.mark.parametrize(
    "model",
    [perceptron(STATIC, rows=1), perceptron(STATIC, reach=127), perceptron(DYNAMIC, reach=127)],
    ids=["row", "heavy", "heavy dynamic"],
)
def test_products_that_would_gain_nothing_stay(model):
    assert ops(optimized(model, target="openvino", verify=False)[0])["MatMul"] == 2
