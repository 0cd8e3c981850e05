"""What is not understood is passed through, and what is declared survives."""

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
import pytest
from graphs import SHARED, codes, finding_codes, floats, graph, grid, largest_error, ops, optimized, runs_on_integers
from onnx import helper

import requant

CONSTANTS = {"g": grid(0.05, 0, np.int8), "gw": grid(0.004, 0, np.int8), "c": codes(4, 4, 1, 1), "b": floats(4)}
CONV = "a = Pair(x, g)   w = Weight(c, gw)   p = Conv(a, w, b)   q = Pair(p, g)"
ONE_STEP = 0.0501


def conv_then(rest="y = Identity(q)", outputs="float[n,4,3,3] y", **constants):
    return graph(f"(float[n,4,3,3] x) => ({outputs}) {{ {CONV}   {rest} }}", **CONSTANTS | constants)


def check(model, **options):
    result, report = optimized(model, **options)
    assert report.verification.status == "passed"
    assert list(result.graph.output) == list(model.graph.output)
    assert largest_error(model, result, optimized=True) <= ONE_STEP
    return result, report


def test_the_interface_and_metadata_survive():
    model = conv_then()
    model.doc_string, model.producer_name, model.model_version = "about", "maker", 7
    model.graph.output[0].doc_string = "scores"
    helper.set_model_props(model, {"labels": "cat,dog"})
    result, _ = check(model)
    assert list(result.graph.input) == list(model.graph.input)
    assert (result.doc_string, result.producer_name, result.model_version) == ("about", "maker", 7)
    assert list(result.metadata_props) == list(model.metadata_props)


@pytest.mark.parametrize("target", ["ort-cpu", "generic"])
def test_any_value_may_be_an_output(target):
    shape = "[n,4,3,3]"
    outputs = (
        f"float{shape} y, float{shape} q, int8{shape} q_q, float{shape} x, float[4] b, float[4,4,1,1] w, float{shape} p"
    )
    model = conv_then(outputs=outputs)
    result, report = optimized(model, target=target)
    assert [value.name for value in result.graph.output] == ["y", "q", "q_q", "x", "b", "w", "p"]
    assert report.verification.status == "passed" and largest_error(model, result, optimized=True) <= 1


@pytest.mark.parametrize("kind", ["proto", "ir"])
def test_the_callers_model_is_not_changed_and_bytes_repeat(kind, tmp_path):
    proto = conv_then()
    before = proto.SerializeToString()
    model = proto if kind == "proto" else ir.from_proto(proto)
    written = ir.to_proto(model).SerializeToString() if kind == "ir" else before
    for name in "ab":
        requant.optimize(model).save(tmp_path / name)
    assert (ir.to_proto(model) if kind == "ir" else proto).SerializeToString() == written
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_nodes_in_any_order_with_odd_names():
    model = conv_then()
    renamed = {"p": "层/выход\x1b[31m", "x": "bild 😀"}
    for node in model.graph.node:
        node.name = "свёртка" if node.op_type == "Conv" else ""
        for names in (node.input, node.output):
            names[:] = [renamed.get(name, name) for name in names]
    model.graph.input[0].name = renamed["x"]
    nodes = list(model.graph.node)[::-1]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    assert runs_on_integers(check(model)[0])


def test_initializers_that_are_also_inputs():
    model = conv_then("y = Mul(q, gain)", gain=np.float32(1))
    listed = [tensor for tensor in model.graph.initializer if tensor.name in ("c", "gain")]
    model.graph.input.extend(helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in listed)
    result, report = check(model)
    assert [value.name for value in result.graph.input] == ["x", "gain"]
    assert "frozen-inputs" in finding_codes(report) and runs_on_integers(result)


def test_sparse_initializers():
    model = conv_then()
    model.graph.initializer.remove(next(tensor for tensor in model.graph.initializer if tensor.name == "b"))
    values, indices = (onnx.numpy_helper.from_array(array, "b") for array in (np.float32([1.5]), np.int64([2])))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [4]))
    assert runs_on_integers(check(model)[0])


def test_scales_computed_at_run_time():
    model = conv_then(
        "m = Abs(x)   s = ReduceMax<keepdims=0>(m)   k = QuantizeLinear(q, s)   y = DequantizeLinear(k, s)"
    )
    result, report = optimized(model)
    assert "opaque-grid" in finding_codes(report) and runs_on_integers(result)
    assert report.verification.status == "passed"


def test_functions_are_compiled_too():
    model = graph("(float[n,4,3,3] x) => (float[n,4,3,3] y) { w = Weight(c, gw)   a = own.Round(x, g_s, g_z)"
        "   p = Conv(a, w, b)   y = own.Round(p, g_s, g_z) }", **CONSTANTS)  # fmt: skip
    model.opset_import.append(helper.make_opsetid("own", 1))
    model.functions.append(onnx.parser.parse_function("""<domain: "own", opset_import: ["": 21]>
        Round (x, s, z) => (y) { q = QuantizeLinear(x, s, z)   y = DequantizeLinear(q, s, z) }"""))  # fmt: skip
    assert runs_on_integers(check(model)[0])


def test_layers_inside_branches():
    model = conv_then("""total = ReduceSum<keepdims=0>(x)   positive = Greater(total, zero)
        y = If(positive) <
            then_branch = yes () => (float[n,4,3,3] t) { v = Weight(c, gw)   u = Conv(a, v, b)   t = Pair(u, g) },
            else_branch = no () => (float[n,4,3,3] t) { t = Identity(q) } >""", zero=0.0)  # fmt: skip
    _, report = check(model)
    assert [layer.integer for layer in report.layers] == [True, True]


def test_a_custom_op_is_kept_and_the_rest_is_verified():
    model = conv_then("y = vendor.Mystery<level=3>(q)")
    model.opset_import.append(helper.make_opsetid("vendor", 1))
    result, report = optimized(model)
    assert ops(result)["Mystery"] == 1 and report.layers[0].integer
    assert report.verification.passed and "Mystery" in report.verification.notes[0]


def test_a_float_model_comes_out_as_it_went_in():
    model = graph("(float[1,4,3,3] x) => (float[1,4,3,3] y) { p = Conv(x, w)   y = Relu(p) }", w=floats(4, 4, 1, 1))
    result, report = check(model)
    assert ops(result) == ops(model) and "float-weights" in finding_codes(report)


@pytest.mark.parametrize("factor", [2, 0.5, 1.5])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_keeps_its_meaning_from_opset_10(factor, mode):
    model = graph(
        f'(float[1,2,6,6] x) => (float[1,2,?,?] y) {{ a = Pair(x, g)   y = Resize<mode="{mode}">(a, k) }}',
        10, g=CONSTANTS["g"], k=np.float32([1, 1, factor, factor]),
    )  # fmt: skip
    assert largest_error(model, optimized(model)[0]) < 1e-6


def test_stale_shapes_are_not_trusted():
    model = conv_then("s = Shape(q)   f = Flatten(q)   y = Reshape(f, s)")
    model.graph.value_info.append(helper.make_tensor_value_info("q", onnx.TensorProto.FLOAT, [1, 4, 3, 3]))
    result, _ = optimized(model)
    del model.graph.value_info[:]
    assert largest_error(model, result) <= ONE_STEP


def test_input_shapes_fix_symbolic_dimensions():
    result, _ = optimized(conv_then(), input_shapes={"x": [2, 4, 3, 3]})
    assert [dim.dim_value for dim in result.graph.output[0].type.tensor_type.shape.dim] == [2, 4, 3, 3]


@pytest.mark.parametrize("path", sorted(SHARED.glob("models/odd/*.onnx")), ids=lambda path: path.stem)
@pytest.mark.parametrize("target", ["ort-cpu", "generic"])
def test_odd_files_from_other_projects(path, target):
    assert requant.optimize(path, target=target).report.verification.passed
