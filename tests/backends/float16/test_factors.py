"""A factor must leave the function as it was, wherever it starts and whatever it crosses."""

import numpy as np
import pytest
from graphs import codes, feeds, finding_codes, floats, graph, grid, ops, optimized, rewrites
from halves import constants_of, decibels, factors, float32_ops, halved, stacked, weight, wide

LARGE = "a = Pair(x, gx)  w = Weight(c, gw)  m = MatMul(a, w)  h = Pair(m, gm)"
ONES = np.ones(8, np.float32)


def after_large(text, result="float[4,8] y", opset=21, **constants):
    """`h` is near 3e5."""
    given = {"gx": wide(5), "gm": wide(6e5), "ones": ONES, **weight(1000), **constants}
    return graph(f"(float[4,8] x) => ({result}) {{ {LARGE} {text} }}", opset, **given)


def test_a_weight_scale_takes_the_factor_and_a_norm_ends_it():
    result, _ = halved(after_large("y = LayerNormalization(h, ones)"))
    assert ops(result) == {"Clip": 2, "Cast": 2, "DequantizeLinear": 1, "MatMul": 1, "LayerNormalization": 1}
    assert np.array_equal(constants_of(result, "DequantizeLinear", 0)[0], weight(1000)["c"])


def test_softmax_gets_its_logits_back():
    model = graph(
        "(float[1,2] x) => (float[1,2] y) { a = Pair(x, g)  m = MatMul(a, w)  h = Pair(m, gm)  y = Softmax(h) }",
        g=grid(1, 0, np.uint16),
        gm=grid(2, 0, np.uint16),
        w=2 * np.eye(2),
    )
    inputs = [{"x": np.float32([row])} for row in ([0, 2], [60000, 64000], [64000, 64000])]
    result, report = halved(model, inputs)
    assert rewrites(report)["subtract-largest-logit"] == 1
    assert "Softmax" not in float32_ops(result)


@pytest.mark.parametrize("epsilon", [1e-5, 4e9])
@pytest.mark.parametrize(
    "text",
    [
        "y = LayerNormalization<epsilon={}>(h, gain, offset)",
        "y = RMSNormalization<epsilon={}>(h, gain)",
        "t = Reshape(h, cube)  n = InstanceNormalization<epsilon={}>(t, gain2, offset2)  y = Reshape(n, flat)",
        "t = Reshape(h, cube)  n = GroupNormalization<epsilon={}, num_groups=1>(t, gain2, offset2)"
        "  y = Reshape(n, flat)",
    ],
)
def test_epsilon_of_a_fused_norm_shrinks_with_the_values(text, epsilon):
    shapes = {"cube": np.array([4, 2, 4]), "flat": np.array([4, 8])}
    parameters = {"gain": floats(8), "offset": floats(8, seed=1), "gain2": floats(2), "offset2": floats(2, seed=1)}
    result, _ = halved(after_large(text.format(epsilon), opset=23, **shapes, **parameters))
    assert float32_ops(result) == ["Clip"]
    assert "Mul" not in ops(result)


SPELLINGS = [
    "s = Pow(h, two)  v = ReduceMean(s, last)  e = Add(v, eps)  r = Sqrt(e)  y = Div(h, r)",
    "s = Mul(h, h)  v = ReduceMean(s, last)  e = Add(eps, v)  r = Sqrt(e)  i = Reciprocal(r)  y = Mul(i, h)",
    "s = Pow(h, two)  v = ReduceMean(s, last)  e = Add(v, eps)  r = Sqrt(e)  i = Div(one, r)  y = Mul(h, i)",
    "s = Pow(h, two)  v = ReduceMean(s, last)  e = Add(v, eps)  i = Pow(e, root)  y = Mul(h, i)",
    "s = Pow(h, two)  u = ReduceSum(s, last)  v = Div(u, two)  e = Add(v, eps)  r = Sqrt(e)  y = Div(h, r)",
    "u = ReduceMean(h, last)  d = Sub(h, u)  s = Pow(d, two)  v = ReduceMean(s, last)  e = Add(v, eps)"
    "  r = Sqrt(e)  y = Div(d, r)",
    "u = ReduceMean(h, last)  d = Sub(h, u)  s = Mul(d, d)  v = ReduceMean(s, last)  e = Add(v, eps)"
    "  r = Sqrt(e)  again = Sub(h, u)  y = Div(again, r)",
    # No known spelling: the mean of the squares less the square of the mean, and a pair on the root.
    "u = ReduceMean(h, last)  s = Mul(h, h)  q = ReduceMean(s, last)  uu = Mul(u, u)  v = Sub(q, uu)  p = Relu(v)"
    "  e = Add(p, eps)  r = Sqrt(e)  d = Sub(h, u)  y = Div(d, r)",
    "s = Pow(h, two)  v = ReduceMean(s, last)  e = Add(v, eps)  r = Sqrt(e)  p = Pair(r, gm)  q = Add(p, one)"
    "  y = Div(h, q)",
]
NUMBERS = {"two": 2.0, "one": 1.0, "root": -0.5, "last": np.array([-1])}


@pytest.mark.parametrize("epsilon", [1e-6, 4e9])
@pytest.mark.parametrize("text", SPELLINGS)
def test_a_spelled_out_norm_holds_for_large_small_and_zero_rows(text, epsilon):
    model = after_large(text, eps=epsilon, **NUMBERS)
    rows = np.float32([[1], [0.1], [0], [2]])
    halved(model, [{"x": feed["x"] * rows} for feed in feeds(model)], at_least=48)


def test_a_spelled_out_norm_needs_no_island_where_a_factor_fits_its_squares():
    result, report = halved(after_large(SPELLINGS[0], eps=1e-6, **NUMBERS))
    assert float32_ops(result) == ["Clip"]
    assert not report.findings


def test_squares_that_span_too_much_are_the_only_island():
    model = graph(f"(float[4,8] h) => (float[4,8] y) {{ {SPELLINGS[0]} }}", eps=1e-6, **NUMBERS)
    inputs = [{"h": feed["h"] * np.float32([[1e4], [1], [0.01], [0]])} for feed in feeds(model)]
    result, report = halved(model, inputs, samples=stacked(inputs))
    assert float32_ops(result) == ["Pow", "ReduceMean", "Add", "Sqrt"]
    (finding,) = report.findings
    assert finding.code == "float32-island"
    assert "squares of `h`" in finding.notes[0]


@pytest.mark.parametrize(
    "text",
    [
        "t = Relu(h)",
        "t = LeakyRelu<alpha=0.2>(h)",
        "t = PRelu(h, slope)",
        "t = Neg(h)",
        "t = Clip(h, low, high)",
        "t = Max(h, low)",
        "t = Add(h, bias)",
        "t = Sub(bias, h)",
        "p = Pad(h, pads, high)  t = Slice(p, start, end, last)",
        "t = Where(chosen, h, high)",
        "t = CumSum(h, axis)",
        "u, v = Split<axis=1, num_outputs=2>(h)  t = Concat<axis=1>(v, u)",
        "t = Gemm<alpha=0.5, beta=2.0, transB=1>(h, square, bias)",
        "t = BatchNormalization(h, ones, slope, bias, variance)",
    ],
)
def test_the_factor_reaches_limits_pad_values_and_addends(text):
    constants = {"low": -7e4, "high": 1e5, "bias": floats(8, spread=1e5), "slope": floats(8, spread=0.2)}
    constants |= {"pads": np.array([0, 2, 0, 0]), "start": np.array([0]), "end": np.array([8]), "last": np.array([1])}
    constants |= {"chosen": floats(8) > 0, "axis": np.array(1), "square": floats(8, 8), "variance": ONES * 1e10}
    result, _ = halved(after_large(f"{text}  y = LayerNormalization(t, ones)", **constants))
    assert float32_ops(result) == ["Clip"]


@pytest.mark.parametrize("op", ["Sigmoid", "Tanh", "Erf"])
def test_a_saturating_function_sees_true_values(op):
    model = graph(f"(float[4,8] x) => (float[4,8] y) {{ h = MatMul(x, w)  y = {op}(h) }}", w=floats(8, 8))
    inputs = [{"x": feed["x"] * np.float32([[1e5], [1], [1], [0.3]])} for feed in feeds(model)]
    result, _ = halved(model, inputs, samples=stacked(inputs))
    assert op not in float32_ops(result)


def test_an_op_that_no_factor_can_cross_is_an_island_of_one():
    result, report = halved(after_large("t = Gelu(h)  y = MatMul(t, square)", square=floats(8, 8)))
    assert [op for op in float32_ops(result) if op not in ("Clip", "Mul")] == ["Gelu"]
    assert [finding.notes[0].split(", and ")[1] for finding in report.findings] == ["no factor can cross a Gelu"]


def test_a_weight_compensates():
    result, _ = halved(after_large("y = MatMul(h, small)", small=floats(8, 8, spread=1e-4)))
    assert "Mul" not in ops(result)


@pytest.mark.parametrize("text", ["t = Mul(h, h)", "t = Pow(h, three)", "u = Transpose(h)  t = MatMul(u, h)"])
def test_exponents_of_a_product_add(text):
    result = "float[8,8] y" if "MatMul" in text else "float[4,8] y"
    halved(after_large(f"{text}  y = LayerNormalization(t, ones)", result, three=3.0))


def test_a_product_of_two_activations_pushes_its_factor_into_a_weight():
    text = "k = MatMul(a, other)  u = Transpose(k)  t = MatMul(u, h)  y = LayerNormalization(t, ones)"
    result, _ = halved(after_large(text, "float[8,8] y", other=floats(8, 8, spread=50), gm=wide(600), **weight(1)))
    assert "Mul" not in ops(result)


def test_a_conv_takes_the_factor_once_and_its_bias_follows():
    model = graph(
        """(float[1,2,5,5] x) => (float[1,3,3,3] y) {
            big = Mul(x, k)  a = Pair(big, gx)  w = Weight(c, gw)  b = Weight(cb, gb)
            m = Conv(a, w, b)  y = Pair(m, gm) }""",
        k=1e5,
        gx=wide(5e5),
        gm=wide(5e8),
        cb=codes(3, low=-(10**7), high=10**7, dtype=np.int32),
        gb=grid(15, 0, np.int32),
        **weight(4, 3, 2, 3, 3),
    )
    halved(model, samples=stacked(feeds(model)))


def test_a_shared_weight_and_a_shared_scale_are_cloned_for_each_use():
    text = """n = LayerNormalization(h, ones)  tiny = Mul(x, k)  b = Pair(tiny, gb)  z = MatMul(b, w)
              v = Weight(c2, gw)  z2 = MatMul(b, v)"""
    outputs = "float[4,8] n, float[4,8] z, float[4,8] z2"
    result, _ = halved(after_large(text, outputs, k=0.001, gb=wide(0.005), c2=codes(8, 8, seed=1)))
    assert len({float(scale) for scale in constants_of(result, "DequantizeLinear", 1)}) == 2
    assert sum(tensor.dims == [8, 8] for tensor in result.graph.initializer) == 2  # codes are not copied


def test_an_output_beyond_float16_is_multiplied_back_in_float32():
    result, _ = halved(after_large("", "float[4,8] h"))
    assert [node.op_type for node in result.graph.node[-2:]] == ["Cast", "Mul"]


def test_an_input_beyond_float16_is_divided_before_it_is_cast():
    model = graph("(float[4,8] x) => (float[4,8] y) { a = Pair(x, g)  y = MatMul(a, w) }", g=wide(5e6), w=floats(8, 8))
    halved(model, feeds(model, spread=1e6))


def test_a_grid_does_not_bound_what_comes_before_it():
    """The product passes 65504, and only the bias brings it back to the grid."""
    model = graph(
        "(float[4,1] x) => (float[4,1] y) { a = Pair(x, g)  m = MatMul(a, w)  s = Add(m, b)  y = Pair(s, gy) }",
        g=wide(8),
        w=np.float32([[2e4]]),
        b=-1e5,
        gy=wide(3e4),
    )
    halved(model, [{"x": np.float32([[4], [5.5], [6], [-8]])}])


@pytest.mark.parametrize(
    ("reach", "options", "expected"),
    [
        (6e4, {}, set()),
        (1.2e5, {}, {"by 2^-2"}),
        (1.2e5, {"float16_headroom": 1}, {"by 2^-1"}),
        (1.2e5, {"float16_headroom": 16}, {"by 2^-5"}),
        (6e4, {"float16_limit": 1000}, {"by 2^-7"}),
    ],
)
def test_the_factor_is_the_smallest_sufficient_power_of_two(reach, options, expected):
    text = "(float[4,8] x) => (float[4,8] y) { a = Pair(x, g)  m = Mul(a, k)  y = LayerNormalization(m, ones) }"
    _, report = halved(graph(text, g=wide(4), k=reach / 4, ones=ONES), **options)
    assert factors(report) == expected


def test_tiny_values_are_raised():
    text = f"(float[4,8] x) => (float[4,8] y) {{ {LARGE}  y = LayerNormalization<epsilon=1e-20>(h, ones) }}"
    result, report = halved(graph(text, gx=wide(5), gm=wide(6e-7), ones=ONES, **weight(1e-9)))
    assert constants_of(result, "DequantizeLinear", 1)[0] >= np.finfo(np.float16).smallest_normal
    assert not finding_codes(report)


def test_an_exponential_beyond_float16_stays_in_float32():
    text = "a = Pair(x, g)  e = Exp(a)  s = ReduceSum(e, last)  p = Div(e, s)  y = MatMul(p, w)"
    model = graph(f"(float[4,8] x) => (float[4,8] y) {{ {text} }}", g=wide(40), w=floats(8, 8), **NUMBERS)
    inputs = [{"x": feed["x"] + np.float32([[30], [0], [-30], [5]])} for feed in feeds(model)]
    assert "Exp" in float32_ops(halved(model, inputs, samples=stacked(inputs))[0])


@pytest.mark.parametrize(
    "text",
    [
        "n = ReduceL2(h, last)  y = Div(h, n)",
        "n = ReduceL2(h, last)  m2 = Max(n, eps)  y = Div(h, m2)",
        "s = ReduceSumSquare(h, last)  n = Sqrt(s)  y = Div(h, n)",
        "y = LpNormalization(h)",
        "y = LogSoftmax(h)",
        "y = Softplus(h)",
        'u = Einsum<equation="ij,jk->ik">(h, square)  y = LayerNormalization(u, ones)',
    ],
)
@pytest.mark.parametrize("size", [1e-3, 1])
def test_ops_with_large_values_inside(text, size):
    sizes = {"gm": wide(6e5 * size), **weight(1000 * size)}
    halved(after_large(text, eps=1e-12, square=floats(8, 8, spread=100), **sizes, **NUMBERS))


def test_a_huge_fill_does_not_push_its_neighbours_to_zero():
    text = "r = Reshape(h, rows)  p = Pad(r, pads, fill)  d = Mul(p, half)  y = MaxPool<kernel_shape=[3]>(d)"
    constants = {"rows": np.array([1, 4, 8]), "pads": np.array([0, 0, 1, 0, 0, 1]), "fill": -3e38, "half": 0.5}
    assert "MaxPool" in float32_ops(halved(after_large(text, "float[1,4,8] y", **constants))[0])


def test_a_comparison_takes_its_threshold_at_the_same_factor():
    text = "b = Greater(h, k)  t = Where(b, h, zero)  y = LayerNormalization(t, ones)"
    assert float32_ops(halved(after_large(text, k=1e5, zero=0.0))[0]) == ["Clip"]


def test_the_fill_of_a_max_pool_does_not_size_the_layers_after_it():
    text = "r = Reshape(h, rows)  p = Pad(r, pads, fill)  q = MaxPool<kernel_shape=[3]>(p)  y = MatMul(q, square)"
    constants = {"rows": np.array([1, 4, 8]), "pads": np.array([0, 0, 1, 0, 0, 1]), "fill": -3e38}
    model = after_large(text, "float[1,4,8] y", square=floats(8, 8), **constants)
    assert decibels(model, optimized(model, format="float16")[0], feeds(model)) >= 50
