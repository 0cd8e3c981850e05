"""Forms that would be slower or larger than the input's are not written. benchmarks/sweep.py has the times."""

import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import codes, floats, graph, grid, kernels, largest_error, ops, optimized, rewrites, runs_on_integers

STEP = 0.0517
GRIDS = {
    "gx": grid(0.0313, 120),
    "gy": grid(STEP, 131),
    "gs": grid(STEP, 0, np.int8),
    "wide": grid(1e-3, 30000, np.uint16),
    "gw": grid(0.004, 0, np.int8),
}


def image(shape, body, **constants):
    return graph(f"(float[{shape}] x) => (float[?,?,?,?] y) {{ {body} }}", **GRIDS | constants)


def compiled(model, error=STEP * 1.001):
    result, report = optimized(model, target="ort-x86-vnni")
    assert largest_error(model, result, optimized=True) <= error
    return result, rewrites(report)


def final_kernels(model, folder):
    """With the layouts that the runtime chooses."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "final.onnx"), 4
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load(folder / "final.onnx").graph.node


def upsampler(outputs, end):
    body = f"a = Pair(x, gx)   w = Weight(c, gw)   t = ConvTranspose<strides=[2,2]>(a, w)   {end}"
    return image("1,16,12,12", body, c=codes(16, outputs, 2, 2))


def test_a_relu_on_symmetric_codes_does_not_part_the_transposes_of_a_conv_transpose(tmp_path):
    result, done = compiled(upsampler(16, "r = Relu(t)   y = Pair(r, gs)"))
    assert "expand-conv" in done and runs_on_integers(result)
    orders = [list(node.attribute[0].ints) for node in final_kernels(result, tmp_path) if node.op_type == "Transpose"]
    assert orders == [[0, 2, 3, 1], [0, 1, 3, 2, 4], [0, 3, 1, 2]]


@pytest.mark.parametrize(("outputs", "end"), [(16, "r = Tanh(t)   y = Pair(r, gy)"), (1, "y = Pair(t, gy)")])
def test_a_conv_transpose_that_would_gain_nothing_stays(outputs, end):
    result, done = compiled(upsampler(outputs, end))
    assert "expand-conv" not in done and ops(result)["ConvTranspose"] == 1 and "Sum" not in ops(result)


@pytest.mark.parametrize("after", ["gx", "gy"])
@pytest.mark.parametrize(("conv", "channels", "on_codes"), [(True, 16, True), (True, 3, False), (False, 16, False)])
def test_a_max_pool_runs_on_codes_only_with_its_channels_last(conv, channels, on_codes, after, tmp_path):
    start = "i = Pair(x, gy)   w = Weight(c, gw)   p = Conv(i, w)   a = Pair(p, gx)" if conv else "a = Pair(x, gx)"
    body = f"{start}   m = MaxPool<kernel_shape=[2,2]>(a)   y = Pair(m, {after})"
    result, _ = compiled(image(f"1,{channels},6,6", body, c=codes(channels, channels, 1, 1)))
    names = [node.op_type for node in final_kernels(result, tmp_path)]
    assert ("NhwcMaxPool" in names) == on_codes
    if not on_codes:
        before = names[: names.index("MaxPool")]
        assert [op for op in before if "uantizeLinear" in op][-1] == "DequantizeLinear"


def test_an_uneven_average_of_whole_blocks_stays_in_float():
    body = "a = Pair(x, gx)   p = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(a)   y = Pair(p, gy)"
    assert "AveragePool" in kernels(compiled(image("1,16,6,6", body))[0])


@pytest.mark.parametrize(("groups", "depth", "merged"), [(32, 4, True), (8, 2, True), (2, 64, False)])
def test_small_groups_share_a_product(groups, depth, merged):
    body = f"a = Pair(x, gx)   w = Weight<axis=0>(c, gw)   p = Conv<group={groups}>(a, w, b)   y = Pair(p, gy)"
    channels = groups * depth
    scales = grid(np.linspace(0.001, 0.002, channels), 0, np.int8)
    result, done = compiled(
        image(f"1,{channels},h,7", body, c=codes(channels, depth, 1, 3), b=floats(channels), gw=scales)
    )
    (conv,) = (node for node in result.graph.node if node.op_type == "Conv")
    assert ("merge-groups" in done) == merged == (onnx.helper.get_node_attr_value(conv, "group") < groups)
    assert runs_on_integers(result)


@pytest.mark.parametrize("zero_point", [0, 3])
def test_the_weights_of_a_float_layer_stay_small_in_the_file_and_are_folded_when_it_loads(zero_point):
    body = "a = Pair(x, wide)   w = Weight<axis=0>(c, gw)   p = Conv(a, w)   y = Pair(p, wide)"
    scales = grid(np.linspace(0.001, 0.002, 64), zero_point, np.int8)
    model = image("1,64,4,4", body, c=codes(64, 64, 3, 3), gw=scales)
    result, _ = compiled(model, 1.01e-3)
    assert largest_error(model, result) == 0
    assert result.ByteSize() < 1.1 * model.ByteSize()
    assert kernels(result)["DequantizeLinear"] == 2 and {"Cast", "Mul"}.isdisjoint(kernels(result))


def test_a_pointwise_float_conv_between_pairs_is_not_reordered(tmp_path):
    body = "a = Pair(x, wide)   w = Weight(c, gw)   p = Conv(a, w)   y = Pair(p, wide)"
    result, _ = compiled(image("1,8,6,6", body, c=codes(8, 8, 1, 1)), 1.01e-3)
    assert {"Sum", "ReorderOutput"}.isdisjoint(node.op_type for node in final_kernels(result, tmp_path))


def test_limits_for_each_channel_are_repeated_along_a_row():
    body = "a = Pair(x, gx)   m = Min(a, limits)   y = Pair(m, gx)"
    limits = (np.arange(8).reshape(8, 1, 1) * np.float32(0.0313)).astype(np.float32)
    result, done = compiled(image("1,8,3,5", body, limits=limits), 0)
    assert "repeat-limits" in done and [8, 1, 5] in [list(tensor.dims) for tensor in result.graph.initializer]


@pytest.mark.parametrize(("channels", "on_integers"), [(1, False), (32, True)])
def test_a_volume_of_few_channels_is_convolved_in_float(channels, on_integers):
    text = f"""(float[1,{channels},13,13,13] x) => (float[?,?,?,?,?] y) {{
        a = Pair(x, gx)   w = Weight(c, gw)   p = Conv(a, w)   y = Pair(p, gy) }}"""
    result, _ = compiled(graph(text, c=codes(8, channels, 3, 3, 3), **GRIDS))
    assert runs_on_integers(result) == on_integers
