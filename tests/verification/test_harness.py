"""Models that ONNX Runtime cannot run as they are: custom ops, missing kernels, endless Loops and odd ports."""

import contextlib

import ml_dtypes
import numpy as np
import onnx
import pytest
from graphs import codes, feeds, floats, graph, grid, largest_error, ops, rewrites, run

import requant
from requant.frontend.opening import open_model
from requant.support.errors import RunError
from requant.verification.reference import Reference
from requant.verification.variations import usual_feed

CONSTANTS = {"g": grid(0.03, 128), "gw": grid(0.004, 0, np.int8), "c": codes(8, 8), "bias": floats(8)}
FIRST = "a = Pair(x, g)  w = Weight(c, gw)  m = Gemm(a, w, bias)  p = Pair(m, g)"
SECOND = "q = Pair(v, g)  w2 = Weight(c2, gw)  n = Gemm(q, w2, bias)  y = Pair(n, g)"


def with_vendor(text, opset=21, **constants):
    model = graph(text, opset, **{**CONSTANTS, "c2": codes(8, 8, seed=1), **constants})
    model.opset_import.extend([onnx.helper.make_opsetid("vendor", 1), onnx.helper.make_opsetid("ai.onnx.ml", 3)])
    return model


def around(middle="v = vendor.Mystery<level=3>(p)", **constants):
    return with_vendor(f"(float[n,8] x) => (float[n,8] y) {{ {FIRST}  {middle}  {SECOND} }}", **constants)


def with_other_weights(model, name):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    tensor = next(each for each in copy.graph.initializer if each.name == name)
    tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor)[::-1], name))
    return copy


def assert_checked(model, weights=("c",), **options):
    """The result passes, and a fault in any of these weights would not."""
    result = requant.optimize(model, **options)
    assert result.report.verification.passed
    assert "fell-back" not in {finding.code for finding in result.report.findings}
    assert requant.verify(model, model).passed
    for name in weights:
        assert requant.verify(model, with_other_weights(model, name)).first_wrong is not None
    return result


def as_relu(model):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    for node in (node for node in copy.graph.node if node.domain == "vendor"):
        node.domain, node.op_type = "", "Relu"
        del node.attribute[:]
    return copy


@pytest.mark.parametrize(
    "options", [{}, {"target": "generic"}, {"target": "ort-arm64"}, {"format": "integer"}], ids=str
)
@pytest.mark.parametrize("samples", [None, {"x": floats(4, 8)}], ids=["generated", "samples"])
def test_both_sides_of_a_custom_op_are_verified(options, samples):
    result = assert_checked(model := around(), ("c", "c2"), samples=samples, **options)
    assert ops(result.model)["Mystery"] == 1 and all(layer.integer for layer in result.report.layers)
    assert "Mystery" in result.report.verification.notes[0]
    assert largest_error(as_relu(model), as_relu(result.model)) <= 0.061


@pytest.mark.parametrize("samples", [None, {"x": floats(4, 8)}], ids=["generated", "samples"])
def test_the_shape_of_a_stand_in_follows_from_its_readers(samples):
    assert_checked(around(c2=codes(24, 8)), ("c", "c2"), samples=samples)


def test_the_type_of_a_stand_in_follows_from_its_readers():
    middle = "k = vendor.Codes(p)  d = DequantizeLinear(k, g_s, g_z)  e, unused = vendor.Other(d, bias)  v = Add(e, p)"
    assert_checked(around(middle), ("c", "c2"))


def test_a_custom_op_may_come_first_or_last():
    text = f"(string[n] text) => (float[n,2] z) {{ x = vendor.Embed(text)  {FIRST}  z = vendor.Decode(p) }}"
    assert_checked(with_vendor(text))


def test_a_custom_op_may_lie_in_a_branch():
    middle = """s = ReduceSum<keepdims=0>(x)  up = Greater(s, zero)  v = If(up) <
        then_branch = yes () => (float[n,8] t) { r = Relu(p)  t = vendor.Mystery(r) },
        else_branch = no () => (float[n,8] u) { u = Neg(p) }>"""
    assert_checked(around(middle, zero=0.0), ("c", "c2"))


def test_a_custom_op_may_lie_in_a_function():
    model = around("v = local.Wrapped(p)")
    model.opset_import.append(onnx.helper.make_opsetid("local", 1))
    header = '<domain: "local", opset_import: ["": 21, "vendor": 1]>'
    model.functions.append(
        onnx.parser.parse_function(header + "Wrapped (i) => (o) { r = Relu(i)  o = vendor.Mystery(r) }")
    )
    assert_checked(model, ("c", "c2"))


@pytest.mark.parametrize("other", ["v = vendor.Mystery<level=4>(p)", "v = vendor.Mystery<level=3>(a)", "v = Relu(p)"])
def test_a_custom_op_must_stay_as_it_was(other):
    assert requant.verify(around(), around(other)).status == "failed"


def test_nothing_lossy_follows_a_custom_op():
    text = (
        "(float[n,8] x) => (float[n,8] y) { m = MatMul(x, w)  r = Relu(m)  v = vendor.Mystery(r)  y = MatMul(v, w2) }"
    )
    model = with_vendor(text, w=floats(8, 8), w2=floats(8, 8, seed=1))
    result = requant.optimize(model, target="generic", allow=["all"], samples={"x": floats(64, 8)})
    assert result.report.verification.passed and rewrites(result.report)["round-weights"] == 1
    assert [layer.integer for layer in result.report.layers] == [True, False]
    assert next(node for node in result.model.graph.node if "y" in node.output).input == ["v", "w2"]


@pytest.mark.parametrize(("dtype", "op"), [(16, "Sin"), (11, "Erf"), (5, "Abs"), (5, "Relu")])
def test_an_op_with_no_kernel_for_its_type_runs_in_a_wider_one(dtype, op):
    model = around(f"h = Cast<to={dtype}>(p)  s = {op}(h)  v = Cast<to=1>(s)")
    model.opset_import[0].version = 22
    assert_checked(model, ("c", "c2"))
    assert not Reference.of(open_model(model), None).harness.stand_ins
    result = requant.optimize(model)
    assert all(np.isfinite(y).all() for y in run(result.model, feeds(model))[0])


def test_a_standard_op_that_the_runtime_loads_in_no_type_is_refused():
    text = "(float[2,8] x, float s) => (float[2,8] y) { w = DequantizeLinear(f, s)  y = MatMul(x, w) }"
    model = with_vendor(text, 23, f=np.ones((8, 8), ml_dtypes.float4_e2m1fn))
    with pytest.raises(requant.VerificationError, match="runs neither the original nor the result"):
        requant.optimize(model)
    assert requant.optimize(model, target="generic").report.verification.passed


def test_an_ir_version_that_is_newer_than_the_runtime():
    (model := around("v = Relu(p)")).ir_version = onnx.IR_VERSION
    assert_checked(model)
    assert all(np.isfinite(y).all() for y in run(requant.optimize(model).model, feeds(model))[0])


def test_an_invalid_op_gets_no_stand_in():
    with pytest.raises(requant.InputError, match="not valid ONNX"):
        requant.optimize(around("v = Add(p, whole)", whole=[1]))


@pytest.mark.parametrize("count", ['""', "huge"])
@pytest.mark.parametrize("options", [{}, {"format": "float16"}], ids=str)
def test_a_loop_that_never_ends_is_bounded_only_for_the_check(count, options):
    text = f"""(float[1,8] x) => (float[1,8] y) {{ {FIRST}
        y = Loop({count}, go, p) <body = step (int64 i, bool on, float[1,8] s) => (bool again, float[1,8] t) {{
            t = Neg(s)  top = ReduceMax<keepdims=0>(t)  again = Less(top, far) }}> }}"""
    result = assert_checked(with_vendor(text, go=True, huge=2**63 - 1, far=1000.0), **options)
    assert any("iteration of Loop" in each for each in result.report.verification.unexercised)
    loop = next(node for node in result.model.graph.node if node.op_type == "Loop")
    assert loop.input[0] == count.strip('"')


@pytest.mark.parametrize(("last", "ends"), [(100, True), (-1, False)])
def test_a_generated_input_is_timed_only_if_its_loop_ends(last, ends):
    text = """(float[1,8] x) => (float[1,8] y) { y = Loop("", go, x) <
        body = step (int64 i, bool on, float[1,8] s) => (bool again, float[1,8] t) {
            t = Neg(s)  done = Equal(i, last)  again = Not(done) }> }"""
    model, fed = open_model(graph(text, go=True, last=last)), []
    with contextlib.suppress(RunError):
        usual_feed(fed.append, model, None)
    assert len(fed) == ends


def test_a_loss_that_a_format_needs_after_a_custom_op_is_not_called_verified():
    (model := around()).graph.value_info.append(onnx.helper.make_tensor_value_info("v", 1, ["n", 8]))
    try:
        report = requant.optimize(model, format="float16").report
    except requant.VerificationError as error:
        report = error.report
    assert report.verification.status == "skipped" and "cannot be measured" in report.verification.notes[0]


def test_a_loop_gets_the_trips_that_its_readers_need():
    text = f"""(float[1,8] x) => (float[300,8] y) {{ {FIRST}
        rows = Loop("", go) <body = step (int64 i, bool on) => (bool again, float[1,8] t) {{
            t = Neg(p)  again = Less(i, last) }}>  y = Reshape(rows, shape) }}"""
    assert_checked(with_vendor(text, go=True, last=299, shape=[300, 8]))


@pytest.mark.parametrize(
    ("port", "start"),
    [
        ("bfloat16[n,8] i", "x = Cast<to=1>(i)"),
        ("int4[n,8] i", "x = DequantizeLinear(i, step)"),
        ("float8e4m3fn[n,8] i", "x = DequantizeLinear(i, step)"),
        ("string[n,8] i", "x = Cast<to=1>(i)"),
        ("seq(float[n,8]) i", "x = SequenceAt(i, two)"),
        ("seq(uint8[n,4]) i", "j = ConcatFromSequence<axis=1>(i)  x = DequantizeLinear(j, g_s, g_z)"),
        ("optional(float[n,8]) i", "x = OptionalGetElement(i)"),
        ("optional(seq(float[n,8])) i", "s = OptionalGetElement(i)  x = ConcatFromSequence<axis=0>(s)"),
        ("map(int64, float) i", "x = ai.onnx.ml.DictVectorizer<int64_vocabulary=[0,1,2,3,4,5,6,7]>(i)"),
    ],
    ids=lambda text: text.split("[")[0][:16],
)
def test_inputs_that_are_no_arrays(port, start):
    model = with_vendor(f"({port}) => (float[?,8] p) {{ {start}  {FIRST} }}", step=0.25, two=2)
    assert assert_checked(model).model.graph.input == model.graph.input


@pytest.mark.parametrize(
    ("port", "end"),
    [
        ("bfloat16[n,8] o", "o = Cast<to=16>(p)"),
        ("int4[n,8] o", "o = QuantizeLinear<output_dtype=22>(p, step)"),
        ("float8e4m3fn[n,8] o", "o = QuantizeLinear<output_dtype=17>(p, step)"),
        ("string[n,8] o", "o = Cast<to=8>(p)"),
        ("seq(float[?,?]) o", "o = SequenceConstruct(a, p)"),
        ("optional(float[n,8]) o", "o = Optional(p)"),
        ("seq(map(int64, float)) o", "o = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1,2,3,4,5,6,7]>(p)"),
    ],
    ids=lambda text: text.split("[")[0][:16],
)
def test_outputs_that_are_no_arrays(port, end):
    model = with_vendor(f"(float[n,8] x) => ({port}) {{ {FIRST}  {end} }}", step=0.25)
    assert assert_checked(model).model.graph.output == model.graph.output
