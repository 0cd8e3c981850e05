"""Everything in `--format integer` but the layers."""

import numpy as np
import onnx
import pytest
from graphs import codes, feeds, finding_codes, floats, graph, grid, largest_error, ops, optimized, rewrites, run

import requant

G, H = grid(0.031, 120), grid(0.023, 101)
BOTH = pytest.mark.parametrize("standard", [False, True])


def float_ops(model):
    """The ops that touch floats, other than constants."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    real = {v.name for v in [*graph.input, *graph.value_info, *graph.output] if v.type.tensor_type.elem_type in (1, 10)}
    real -= {tensor.name for tensor in graph.initializer}
    return [node.op_type for node in graph.node if real.intersection([*node.input, *node.output])]


def integer_only(model, standard=False, steps=1, step=H[0], inputs=None, **options):
    """The result, which has floats at its ends alone, and agrees with the runtime's optimizer on and off."""
    result, report = optimized(model, format="integer", standard_ops=standard, **options)
    assert float_ops(result) == ["QuantizeLinear"] * len(model.graph.input) + ["DequantizeLinear"]
    assert "stays-float" not in finding_codes(report)
    assert not standard or {node.domain for node in result.graph.node} == {""}
    for on in (False, True):
        assert largest_error(model, result, inputs, optimized=on, spread=1.5) <= steps * step * 1.001
    return result, report


def between(body, shape="[2, 4, 6, 6]", result=None, opset=21, **constants):
    text = f"(float{shape} x) => (float{result or shape} y) {{ a = Pair(x, g)  {body}  y = Pair(b, h) }}"
    return graph(text, opset, **{"g": G, "h": H, **constants})


EVERY_CODE = [{"x": ((np.arange(256) - 120) * G[0]).astype(np.float32)}]


@BOTH
@pytest.mark.parametrize(
    "body",
    [
        *(f"b = {op}(a)" for op in ("Sigmoid", "Tanh", "HardSwish", "Gelu", "LeakyRelu<alpha=0.2>", "Elu", "Identity")),
        "s = Sigmoid(a)  b = Mul(a, s)",
        "d = Div(a, c)  e = Erf(d)  f = Add(e, c)  m = Mul(a, f)  b = Mul(m, c)",
    ],
)
def test_activations_become_one_table(body, standard):
    result, _ = integer_only(between(body, "[256]", c=0.7), standard, steps=0, inputs=EVERY_CODE)
    assert len(result.graph.node) <= 4


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.uint16])
def test_tables_of_signed_and_wide_codes(dtype):
    fine = 1 if dtype == np.int8 else 200
    model = between("b = Tanh(a)", g=grid(0.03 / fine, 3, dtype), h=grid(0.008 / fine, 5, dtype))
    result, _ = integer_only(model, step=0.008 / fine, target="generic")
    assert ops(result)["Gather"] == 1


@BOTH
@pytest.mark.parametrize("op", ["Add", "Sub", "Mul", "Sum", "Max", "Min"])
def test_two_activations(op, standard):
    text = f"""(float[n, 4, 9] x, float[4, 1] v) => (float[n, 4, 9] y) {{
        a = Pair(x, g)  c = Pair(v, k)  b = {op}(a, c)  y = Pair(b, h) }}"""
    integer_only(graph(text, g=G, h=H, k=grid(0.017, -9, np.int8)), standard)


@BOTH
def test_concat_of_different_grids(standard):
    text = """(float[n, 4] x, float[n, 3] v) => (float[n, 7] y) {
        a = Pair(x, g)  c = Pair(v, k)  b = Concat<axis=1>(a, c)  y = Pair(b, h) }"""
    integer_only(graph(text, g=G, h=H, k=grid(0.017, -9, np.int8)), standard, steps=0)


@pytest.mark.parametrize("zero_point", [100, 101])
def test_fixed_point_ties_go_to_even(zero_point):
    text = """(float[500] x, float[500] v) => (float[500] y) {
        a = Pair(x, g)  c = Pair(v, g)  b = Add(a, c)  y = Pair(b, h) }"""
    _, report = integer_only(graph(text, g=grid(1 / 32, 128), h=grid(1 / 16, zero_point)), True, steps=0)
    assert rewrites(report)["fixed-point"] == 1


@BOTH
@pytest.mark.parametrize(
    "body",
    [
        "b = Add(a, c)",
        "b = Sub(c, a)",
        "b = Mul(c, a)",
        "b = Div(a, c)",
        "w = Weight(q, k)  b = Add(a, w)",
        "b = BatchNormalization(a, v, v, v, p)",
    ],
)
def test_constant_operands(body, standard):
    constants = {"c": floats(4, 1, 6), "v": floats(4), "p": np.ones(4), "q": codes(6), "k": grid(0.02, 0, np.int8)}
    integer_only(between(body, **constants), standard)


@BOTH
@pytest.mark.parametrize("opset", [13, 21])
@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("b = GlobalAveragePool(a)", "[2, 4, 1, 1]"),
        ("b = GlobalMaxPool(a)", "[2, 4, 1, 1]"),
        ("b = AveragePool<kernel_shape=[3, 3], strides=[3, 3]>(a)", "[2, 4, 2, 2]"),
        ("b = AveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1], count_include_pad=1>(a)", None),
        ("b = AveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(a)", None),
        ("b = AveragePool<kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1>(a)", "[2, 4, 3, 3]"),
        ('b = AveragePool<kernel_shape=[2, 3], auto_pad="SAME_LOWER">(a)', None),
        ('b = AveragePool<kernel_shape=[6, 6], auto_pad="VALID", pads=[0, 0, 0, 0]>(a)', "[2, 4, 1, 1]"),
        ("b = ReduceSum<keepdims=0>(a, axes)", "[2, 6, 6]"),
        ("b = MaxPool<kernel_shape=[2, 2]>(a)", "[2, 4, 5, 5]"),
        ("t = Transpose<perm=[0, 1, 3, 2]>(a)  b = Concat<axis=1>(a, t)", "[2, 8, 6, 6]"),
        ("s = Shape(a)  r = Relu(a)  b = Reshape(r, s)", None),
    ],
)
def test_pools_and_movement(body, shape, opset, standard):
    integer_only(between(body, result=shape, opset=opset, axes=np.array([1])), standard)


@pytest.mark.parametrize(("opset", "axis"), [(13, -1), (21, 1)])
def test_softmax(opset, axis):
    model = between(f"b = Softmax<axis={axis}>(a)", "[n, 7, 300]", opset=opset, h=grid(1 / 256, -128, np.int8))
    integer_only(model, True, step=1 / 256)


def test_what_stays_float_is_listed():
    model = between("[norm] n = LayerNormalization(a, w)  [bend] b = Tanh(n)", w=floats(6))
    _, report = optimized(model, format="integer")
    assert [f.node for f in report.findings if f.code == "stays-float"] == ["norm", "bend"]


def test_samples_put_no_grids_where_no_integer_op_would_use_them():
    body = "m = ReduceMean(a, last)  d = Sub(a, m)  s = Mul(d, d)  v = ReduceMean(s, last)  r = Sqrt(v)  b = Div(d, r)"
    _, report = optimized(between(body, last=np.array([-1])), format="integer", samples={"x": floats(3, 2, 4, 6, 6)})
    assert not rewrites(report)["calibrate"]


def test_a_contrib_op_with_no_spelling_is_refused_by_standard_ops():
    model = between("[fused] n = com.microsoft.BiasAdd(a, w, a)  b = Neg(n)", "[2, 4, 6]", w=floats(6))
    with pytest.raises(requant.InputError, match="BiasAdd `fused`"):
        requant.optimize(model, format="integer", standard_ops=True)


@pytest.mark.parametrize("body", ["t = Transpose(x)  a = Pair(t, g)  b = Tanh(a)", "a = Pair(x, h)  b = Identity(a)"])
def test_integer_inputs_and_outputs(body):
    text = f"(float[5, 5] x) => (float[5, 5] y, float[5, 5] twin, int64[2] size) {{ {body}"
    model = graph(f"{text}  y = Pair(b, h)  twin = Identity(y)  size = Shape(y) }}", g=grid(0.03, -4, np.int8), h=H)
    result, report = optimized(model, format="integer", integer_io=True)
    assert not float_ops(result) and report.verification.status == "passed"
    assert [v.name for v in [*result.graph.input, *result.graph.output]] == ["x", "y", "twin", "size"]
    facts = {entry.key: float(entry.value) for entry in result.metadata_props}
    (feed,) = feeds(model, 1)
    taken = requant.quantize(feed["x"], facts["x.scale"], int(facts["x.zero_point"]))
    given = run(result, [{"x": taken}])[0][0]
    assert np.array_equal(
        requant.dequantize(given, facts["y.scale"], int(facts["y.zero_point"])), run(model, [feed])[0][0]
    )


def test_integer_outputs_need_a_grid():
    model = graph("(float[9] x) => (float[9] y) { a = Pair(x, g)  y = LayerNormalization(a, w) }", g=G, w=floats(9))
    with pytest.raises(requant.InputError, match=r"output `y` cannot hold integers(.|\n)*--samples"):
        requant.optimize(model, format="integer", integer_io=True)
    result, _ = optimized(model, format="integer", integer_io=True, samples={"x": floats(8, 9)})
    assert result.graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.UINT8


def test_subgraphs():
    text = """(float[9] x, bool c) => (float[9] y) {
        a = Pair(x, g)
        y = If(c) <then_branch = l () => (float[9] t) { u = Tanh(a)  t = Pair(u, h) },
                   else_branch = r () => (float[9] e) { s = Softmax(a)  e = Pair(s, h) }> }"""
    model = graph(text, g=G, h=H)
    result, report = optimized(model, format="integer")
    inputs = [{"x": floats(9), "c": np.array(taken)} for taken in (True, False)]
    assert largest_error(model, result, inputs) <= H[0] and "stays-float" not in finding_codes(report)
