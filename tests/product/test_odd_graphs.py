"""Valid models that sit at the edge of what a rewrite or a runtime takes."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from graphs import codes, finding_codes, floats, graph, grid, kernels, largest_error, optimized, rewrites

import requant
from requant.backends.float16.arithmetic import rounding_every_op
from requant.graph.save import serialize

G, W = grid(0.03, 128), grid(0.01, 0, np.int8)


def resize(opset, body, **constants):
    model = graph(f"(float[1,1,7,7] x) => (float[1,1,h,w] y) {{ d = Pair(x, g)  {body} }}", opset, g=G, **constants)
    model.ir_version = 6
    return model


@pytest.mark.parametrize("scales", ["0.6, 0.6", "0.6, 1.5", "2, 2"])
@pytest.mark.parametrize("computed", [False, True])
def test_an_opset_10_resize_picks_the_same_pixels(scales, computed):
    body = f"k = Constant<value = float[4] {{1, 1, {scales}}}>()  s = Abs(k)  y = Resize(d, {'s' if computed else 'k'})"
    model = resize(10, body)
    assert largest_error(model, optimized(model, target="generic", verify=False)[0]) == 0


@pytest.mark.parametrize("rounding", ["floor", "ceil"])
def test_an_opset_11_resize_keeps_its_shifted_coordinates(rounding):
    body = (
        f'y = Resize<coordinate_transformation_mode = "tf_half_pixel_for_nn", nearest_mode = "{rounding}">(d, roi, k)'
    )
    model = resize(11, body, roi=np.zeros(0), k=[1, 1, 2.0, 1.5])
    assert largest_error(model, optimized(model)[0], optimized=True) == 0


def test_a_cubic_resize_between_integer_layers_loads():
    text = """(float[1,8,h,w] x) => (float[1,4,?,?] y, float[1,4,?,?] r, float[1,4,?,?] e) {
        d = Pair(x, g)  w = Weight(k, f)
        c = Conv(d, w)  e = Pair(c, g)  a = Resize<mode = "linear">(e, , up)  u = Pair(a, g)
        b = Resize<mode = "cubic">(u, , down)  r = Pair(b, g)  t = Transpose<perm = [0, 1, 3, 2]>(r)  v = Pair(t, g)
        m = MatMul(r, v)  y = Pair(m, g) }"""
    model = graph(
        text, 17, g=grid(0.03, 0, np.int8), f=W, k=codes(4, 8, 1, 1), up=[1, 1, 2.0, 2], down=[1, 1, 0.5, 0.5]
    )
    result, report = optimized(model)
    assert report.verification.passed and kernels(result)["QLinearConv"] == 1


def test_exact_leaves_the_opset_alone():
    text = """(float[1,8,16,16] x) => (float[1,8,16,16] p, float[1,8,16,16] y) {
        p = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x)  t = Tanh(x)  a = Abs(t)  y = Pair(a, g) }"""
    result, _ = optimized(model := graph(text, 13, g=grid(0.03)), target="generic", exact=True)
    assert result.opset_import[0].version == 13 and largest_error(model, result) == 0


def test_a_kernel_and_the_float_op_beside_it_have_different_names():
    text = """(float[1,8] x) => (float[1,8] y, float[1,1] m) { d = Pair(x, g)  a = LeakyRelu(d)
        y = Pair(a, f)  m = ReduceL2(a) }"""
    result, _ = optimized(model := graph(text, g=G, f=grid(0.01, 128)), format="integer")
    assert len({node.name for node in result.graph.node}) == len(result.graph.node)
    assert largest_error(model, result) <= 0.0101


def test_a_product_of_no_features_is_its_bias():
    text = """(float[2,0] x) => (float[2,3] y) { d = Pair(x, g)  w = Weight(k, f)  m = MatMul(d, w)
        s = Add(m, b)  y = Pair(s, g) }"""
    model = graph(text, g=G, f=W, k=codes(0, 3), b=[0.5, -0.7, 1.0])
    assert largest_error(model, optimized(model)[0], [{"x": floats(2, 0)}], optimized=True) == 0


def test_moved_16_bit_codes_get_no_8_bit_grid_and_others_get_a_warning():
    text = (
        "(float[1,4,16] x) => (float[1,16] y) {{ d = Pair(x, g)  {} w = Weight(k, f)  m = Gemm(r, w)  y = Pair(m, g) }}"
    )
    constants = {"g": grid(0.00015, 0, np.int16), "f": grid(0.001, 0, np.int8), "k": codes(64, 16)}
    options = {"format": "integer", "samples": {"x": floats(16, 4, 16)}}
    _, report = optimized(graph(text.format("r = Flatten(d)"), **constants), **options)
    assert not rewrites(report)["calibrate"] and report.verification.outputs_db["y"] > 65
    _, report = optimized(graph(text.format("s = Sin(d)  r = Flatten(s)"), **constants), **options)
    assert "grid-too-coarse" in finding_codes(report)


def test_float16_takes_the_size_of_a_term_from_the_grid_of_its_sum():
    text = """(float[2,4] x, float[2,4] small) => (float[2,4] y) { w = Weight(k, f)  m = MatMul(x, w)
        r = Pair(small, fine)
        s = Add(m, r)  t = Pair(s, wide)  y = LayerNormalization(t, gain) }"""
    grids = {"f": grid(0.1, 0, np.int8), "fine": grid(1e-7, 0, np.uint16), "wide": grid(10.0, 0, np.uint16)}
    model = graph(text, k=codes(4, 4, low=10, high=127), gain=np.ones(4), **grids)
    result, report = optimized(model, format="float16")
    feed = {"x": np.float32([[4000, 3000, 5000, 2000], [1000, 4500, 2500, 3500]]), "small": np.full((2, 4), 0.001, "f")}
    assert (
        largest_error(model, onnx.ModelProto.FromString(serialize(rounding_every_op(ir.from_proto(result)))), [feed])
        < 0.05
    )
    assert report.verification.variation_count == 1  # the input that fills the wide pair


def test_inspect_names_a_fusion_that_is_wrong_or_does_not_run():
    pool = "p = AveragePool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1, count_include_pad = 1>(d)"
    model = graph(f"(float[1,16,9,9] x) => (float[1,16,5,5] y) {{ d = Pair(x, g)  {pool}  y = Pair(p, g) }}", 17, g=G)
    assert [f.node for f in requant.inspect(model).findings if f.code == "runtime-differs"] == ["AveragePool_p"]
    text = """(float[1,8,4] x) => (float[1,4,4] y) { d = Pair(x, g)  w = Weight(k, f)  c = Conv(d, w)
        y = Pair<axis = 1>(c, each) }"""
    model = graph(text, 17, g=G, f=W, k=codes(4, 8, 1), each=grid([0.02, 0.03, 0.04, 0.05], 128))
    assert [f.severity for f in requant.inspect(model).findings if f.code == "runtime-differs"] == ["error"]


def test_a_size_that_the_runtimes_disagree_on_is_refused_without_advice_to_fix_the_inputs():
    pytest.importorskip("ai_edge_litert")
    pool = 'p = AveragePool<auto_pad = "SAME_UPPER", dilations = [2], kernel_shape = [3], strides = [2]>(d)'
    model = graph(f"(float[1,1,6] x) => (float[1,1,?] y) {{ d = Pair(x, g)  {pool}  y = Pair(p, g) }}", g=G)
    with pytest.raises(requant.InputError, match="the inputs have fixed sizes"):
        requant.optimize(model, format="tflite")
