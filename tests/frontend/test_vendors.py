import ml_dtypes
import numpy as np
import onnx
import pytest
from dialects import decibels, standard
from graphs import floats, graph, ops, optimized, run, runs_on_integers
from qonnx.custom_op.registry import getCustomOp

import requant

QONNX, MCT, QUARK = "qonnx.custom_op.general", "mct_quantizers", "com.amd.quark"
X = np.concatenate([floats(2, 3, 4, 20, spread=2), np.resize(np.arange(-60, 60, dtype="f") / 8, (2, 3, 4, 5))], axis=3)
"""With many ties."""
BY_CHANNEL = np.reshape([0.25, 0.11, 0.03], (3, 1, 1))


def one_op(call, constant=False, **constants):
    text = f"(float[2,3,4,25] x) => (float[2,3,4,25] y) {{ y = {call} }}"
    if constant:
        text = text.replace(" y = ", " w = ").replace("(x", "(c").replace(" }", "   y = Add(x, w) }")
    return graph(text, **constants, **{"c": X} if constant else {})


def compiled(model, constant=False, exact=False):
    result, _ = standard(model, exact=exact)
    return run(result, [{"x": X * (not constant)}])[0][0], ops(result)


def as_qonnx_runs(model, version=1):
    context = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    node, context["x"] = model.graph.node[0], X
    getCustomOp(node, onnx_opset_version=version).execute_node(context, model.graph)
    return context[node.output[0]]


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize(("signed", "narrow"), [(1, 1), (1, 0), (0, 1), (0, 0)])
@pytest.mark.parametrize(
    ("bits", "scale", "zero"), [(8, 0.03, 0), (4, BY_CHANNEL, 0), (3, 0.25, 2), (12, 0.002, 0), (2, 0.5, 0)]
)
def test_quant_is_a_pair_of_any_width(bits, scale, zero, signed, narrow, constant):
    call = f'{QONNX}.Quant<signed={signed}, narrow={narrow}, rounding_mode="ROUND">(x, s, z, bits)'
    model = one_op(call, constant, s=scale, z=float(zero), bits=float(bits))
    got, found = compiled(model, constant)
    np.testing.assert_array_equal(got, as_qonnx_runs(model))
    assert "Round" not in found and "DequantizeLinear" in found


@pytest.mark.parametrize(
    ("call", "version"),
    [
        *((f'IntQuant<signed=1, narrow=0, rounding_mode="{mode}">(x, s, z, four)', 1)
          for mode in ("FLOOR", "CEIL", "UP", "DOWN", "HALF_UP", "half_down")),
        ("Quant<signed=1, narrow=1>(x, s, z, one)", 1),
        ("BipolarQuant(x, s)", 1),
        ('Trunc<rounding_mode="FLOOR">(x, s, z, six, four)', 1),
        ('Trunc<rounding_mode="ROUND", signed=1, narrow=0>(x, s, z, six, one, four)', 2),
        ('MultiThreshold<out_dtype="INT4", out_scale=0.5, out_bias=-1.0>(x, thresholds)', 1),
        ('MultiThreshold<out_dtype="INT4", out_scale=0.0, out_bias=2.0>(x, thresholds)', 1),
        ('MultiThreshold<out_dtype="INT4", out_bias=0.5, data_layout="NHWC">(x, shared)', 1),
        ('FloatQuant<rounding_mode="ROUND", saturation=1, has_inf=0, has_nan=0, has_subnormal=1>'
         '(x, s, four, one, six, top)', 1),
    ],
)  # fmt: skip
def test_its_kin_compute_what_the_qonnx_package_does(call, version):
    thresholds = np.sort(floats(3, 7), axis=1)
    model = one_op(
        f"{QONNX}.{call}",
        s=0.25,
        z=0.0,
        one=1.0,
        four=4.0,
        six=6.0,
        top=12.0,
        thresholds=thresholds,
        shared=thresholds[:1],
    )
    np.testing.assert_allclose(compiled(model, exact="Multi" in call)[0], as_qonnx_runs(model, version), atol=1e-6)


def test_a_qonnx_layer_with_a_wide_bias_ends_on_integers():
    def quant(x, scale, bits, signed=1):
        return f"onnx.brevitas.Quant<signed={signed}, narrow=0>({x}, {scale}, zero, {bits})"

    model = graph(
        f"""(float[1,4,8,8] x) => (float[1,3,6,6] y) {{ a = {quant("x", "s", "eight")}
            k = {quant("w", "ws", "four")}   bias = {quant("b", "bs", "wide")}
            c = Conv(a, k, bias)   r = Relu(c)   y = {quant("r", "s", "four", 0)} }}""",
        opset=9, w=floats(3, 4, 3, 3, spread=0.1), b=floats(3, spread=0.1), s=0.05, ws=BY_CHANNEL[..., None] / 5,
        bs=BY_CHANNEL.ravel() / 100, zero=0.0, four=4.0, eight=8.0, wide=32.0,
    )  # fmt: skip
    result, report = optimized(model)
    assert runs_on_integers(result) and report.verification.passed and "Round" not in ops(result)
    assert requant.inspect(model).before.dialect.startswith("QONNX quantizers") and requant.verify(model, result)
    assert decibels(standard(model)[0], result, optimized=True) > 30


def on_steps(step, low, high):
    return np.clip(np.rint(X / np.float32(step)), low, high) * np.float32(step)


@pytest.mark.parametrize(
    ("call", "want"),
    [
        ("ActivationPOTQuantizer<threshold=4.0, signed=1, num_bits=8>(x)", on_steps(1 / 32, -128, 127)),
        ("ActivationSymmetricQuantizer<threshold=3.0, signed=0, num_bits=4>(x)", on_steps(3 / 16, 0, 15)),
        ("ActivationUniformQuantizer<min_range=-1.1, max_range=2.65, num_bits=4>(x)", on_steps(0.25, -4, 11)),
        ("ActivationUniformQuantizer<min_range=1.0, max_range=3.75, num_bits=4>(x)", on_steps(0.25, 0, 15)),
        ("WeightsSymmetricQuantizer<num_bits=4, per_channel=1, channel_axis=1>(x, each)", on_steps(BY_CHANNEL, -8, 7)),
        ("WeightsUniformQuantizer<num_bits=4, per_channel=0, channel_axis=0>(x, low, high)", on_steps(0.25, -4, 11)),
        (
            "WeightsLUTPOTQuantizer<num_bits=2, per_channel=0, lut_values_bitwidth=8, eps=0.0>(x, table, two)",
            np.float32([-99, 0, 31, 100])[np.digitize(X * 64, [-49.5, 15.5, 65.5], right=True)] / 64,
        ),
    ],
)  # fmt: skip
def test_sony_mct_quantizers(call, want):
    constant, table = "Weights" in call, np.float32([-99, 0, 31, 100])
    model = one_op(
        f"{MCT}.{call}", constant, each=BY_CHANNEL.ravel() * 8, low=[-1.1], high=[2.65], table=table, two=[2.0]
    )
    got, found = compiled(model, constant)
    np.testing.assert_allclose(got, want, atol=1e-6)
    assert "Round" not in found and "DequantizeLinear" in found


@pytest.mark.parametrize(
    ("scale", "zero_point", "want"),
    [
        (2.0**-10, np.int16(0), on_steps(2.0**-10, -32768, 32767)),
        (2.0**-10, np.uint16(1000), on_steps(2.0**-10, -1000, 64535)),
        (2.0**-20, np.int32(0), on_steps(2.0**-20, -(2**31), 2**31)),
        (1.0, np.float16(0), X.astype(np.float16).astype("f")),
        (1.0, np.zeros((), ml_dtypes.bfloat16), X.astype(ml_dtypes.bfloat16).astype("f")),
    ],
)
def test_quark_extends_q_and_dq_to_more_types(scale, zero_point, want):
    model = graph(
        f"""(float[2,3,4,25] x) => (float[2,3,4,25] y) {{
            q = {QUARK}.ExtendedQuantizeLinear(x, s, z)   y = {QUARK}.ExtendedDequantizeLinear(q, s, z) }}""",
        opset=17, s=scale, z=zero_point,
    )  # fmt: skip
    np.testing.assert_array_equal(compiled(model)[0], want)


def test_a_quantizer_with_no_definition_is_an_error_that_names_it():
    model = one_op(f"{QUARK}.BFPQuantizeDequantize(x)")
    with pytest.raises(requant.VerificationError, match="BFPQuantizeDequantize"):
        requant.optimize(model)
    report = requant.optimize(model, verify=False).report
    assert any(each.severity == "error" and "BFPQuantizeDequantize" in each.message for each in report.findings)
    assert "Quark" in requant.inspect(model).before.dialect


def test_a_quantizer_that_lacks_an_input_is_refused_by_name():
    with pytest.raises(requant.InputError, match=r"the Quant `.*` lacks an input"):
        requant.optimize(one_op(f"{QONNX}.Quant(x, s)", s=0.1))


def test_narrow_is_off_by_default_and_constants_may_come_through_an_identity():
    text = f"(float[4] x) => (float[4] y) {{ b = Identity(bits)   y = {QONNX}.IntQuant<signed=0>(x, s, z, b) }}"
    result, _ = optimized(graph(text, s=1.0, z=0.0, bits=2.0))
    assert run(result, [{"x": np.float32([0, 1, 3, 4])}])[0][0].tolist() == [0, 1, 3, 3]


def test_a_narrow_quantizer_can_be_calibrated_across_a_flatten():
    model = graph(
        f"""(float[1,1,4,6] x) => (float[1,5] y) {{ d = {QONNX}.Quant<signed=1, narrow=1>(x, g_s, zero, bits)
            f = Flatten(d)   a = Weight(w, g)   h = MatMul(f, a)   r = Relu(h)
            b = Weight(v, g)   y = MatMul(r, b) }}""",
        13, g=(np.float32(0.03), np.int8(0)), zero=0.0, bits=8.0,
        w=floats(24, 16).astype("i1"), v=floats(16, 5).astype("i1"),
    )  # fmt: skip
    result, report = optimized(model, target="generic", samples={"x": floats(8, 1, 4, 6)}, allow=["calibrate"])
    assert report.verification.passed and len({node.name for node in result.graph.node}) == len(result.graph.node)


WINDOW = "kernel_shape=[2,2], strides=[1,1], dilations=[1,1], pads=[0,0,0,0]"
POOL = "kernel=2, stride=1, ibits=4, obits=4, signed=1"


@pytest.mark.parametrize(
    ("call", "shape"),
    [
        (f"qonnx.custom_op.channels_last.Conv<{WINDOW}, group=1>(x, w)", (1, 4, 4, 6)),
        (f"qonnx.custom_op.channels_last.MaxPool<{WINDOW}>(x)", (1, 4, 4, 3)),
        ("qonnx.custom_op.channels_last.BatchNormalization<epsilon=0.01, momentum=0.9>(x, a, b, c, v)", (1, 5, 5, 3)),
        (f"{QONNX}.MaxPoolNHWC<kernel_shape=[2,2], strides=[1,1], pads=[0,0,0,0]>(x)", (1, 4, 4, 3)),
        (f"{QONNX}.QuantAvgPool2d<{POOL}>(x)", (1, 5, 4, 2)),
        (f'{QONNX}.QuantAvgPool2d<{POOL}, data_layout="NHWC">(x)', (1, 4, 4, 3)),
        (f"{QONNX}.XnorPopcountMatMul(x, bits)", (1, 5, 5, 2)),
    ],
)
def test_its_layers_compute_what_the_qonnx_package_does(call, shape):
    constants = {"w": floats(6, 2, 2, 3), "v": np.float32([0.5, 1, 2]), "bits": np.float32([[0, 1], [1, 1], [0, 0]])}
    constants |= {name: floats(3, seed=seed) for seed, name in enumerate("abc")}
    model = graph(f"(float[1,5,5,3] x) => (float{list(shape)} y) {{ y = {call} }}", 13, **constants)
    x = np.rint(floats(1, 5, 5, 3, spread=3)).clip(*((0, 1) if "Xnor" in call else (-8, 7)))
    context = {**constants, "x": x, "y": np.zeros(shape, np.float32)}
    getCustomOp(model.graph.node[0]).execute_node(context, model.graph)
    np.testing.assert_allclose(run(optimized(model)[0], [{"x": x}])[0][0], context["y"], atol=1e-5)


def test_thresholds_tell_which_of_three_axes_has_the_channels():
    text = f'(float[1,3,5] x) => (float[1,3,5] y) {{ y = {QONNX}.MultiThreshold<out_dtype="UINT4">(x, t) }}'
    x, thresholds = floats(1, 3, 5), np.sort(floats(3, 7, seed=1))
    (got,) = run(optimized(graph(text, t=thresholds))[0], [{"x": x}])[0]
    assert np.array_equal(got, (x[..., None] >= thresholds[:, None]).sum(-1))


def test_quark_s_float16_saturates_and_ignores_its_scale():
    text = f"""(float[3] x) => (float[3] y) {{
        q = {QUARK}.ExtendedQuantizeLinear(x, s, z)   y = {QUARK}.ExtendedDequantizeLinear(q, s, z) }}"""
    result, _ = optimized(graph(text, s=2.0, z=np.float16(0)))
    assert run(result, [{"x": np.float32([-3e38, 1.5, 7e4])}])[0][0].tolist() == [-65504, 1.5, 65504]


@pytest.mark.parametrize(("codes", "dtype"), [("FP8", ml_dtypes.float8_e4m3fn), ("INT4", ml_dtypes.int4)])
def test_tensorrt_s_own_pairs_are_standard_ones(codes, dtype):
    text = f"""(float[2,8] x) => (float[2,8] y) {{
        q = trt.TRT_{codes}QuantizeLinear(x, s)   y = trt.TRT_{codes}DequantizeLinear(q, s) }}"""
    result, _ = optimized(graph(text, 17, s=0.5))
    x = floats(2, 8)
    wanted = requant.dequantize(requant.quantize(x, 0.5, output_dtype=dtype), 0.5)
    assert np.array_equal(run(result, [{"x": x}], optimized=True)[0][0], wanted)
