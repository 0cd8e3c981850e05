"""Forms that exporters and quantizers write, and that the standard allows or nearly allows."""

import ml_dtypes
import numpy as np
import pytest
from graphs import codes, finding_codes, floats, graph, grid, largest_error, ops, optimized, rewrites, run

import requant
from requant.execution.metrics import sqnr_db

BRANCH = """{name} () => (float[1,n,16] out) {{
    factor = Constant<value = float {{{factor}}}>()   q, step, zero = DynamicQuantizeLinear(x)
    sums = MatMulInteger(q, w, zero)   real = Cast<to=1>(sums)   steps = Mul(step, s)
    product = Mul(real, steps)   out = Mul(product, factor) }}"""


@pytest.mark.parametrize("target", ["ort-cpu", "generic"])
def test_branches_may_share_names(target):
    then, other = (BRANCH.format(name=name, factor=factor) for name, factor in (("a", 0.5), ("b", 2.0)))
    text = f"(float[1,n,16] x, bool[1] f) => (float[1,n,16] y) {{ y = If(f)<then_branch={then}, else_branch={other}> }}"
    model = graph(text, w=codes(16, 16), s=0.01)
    inputs = [{"x": floats(1, 3, 16), "f": np.array([flag])} for flag in (True, False)]
    assert largest_error(model, optimized(model, target=target)[0], inputs, optimized=True) < 1e-4


@pytest.mark.parametrize("names", [("?", "?"), ("image height", "image width"), ("h (px", "p2o.Dynamic.1")])
def test_any_name_for_a_size_keeps_the_shapes(names):
    model = graph(
        """(float[1,8,h,v] x) => (float[1,8,1,1] y) { a = Pair(x, g)   w = Weight(k, u)
            c = Conv<strides=[2,2], pads=[1,1,1,1]>(a, w)   b = Pair(c, g)   y = GlobalAveragePool(b) }""",
        g=grid(0.03, 128), u=grid(0.003, 0, np.int8), k=codes(8, 8, 3, 3),
    )  # fmt: skip
    for dim, name in zip(model.graph.input[0].type.tensor_type.shape.dim[2:], names, strict=True):
        dim.dim_param = name
    result, report = optimized(model, samples={"x": floats(2, 8, 6, 20)})
    assert "unknown-shape" not in finding_codes(report) and result.graph.input[0] == model.graph.input[0]
    assert largest_error(model, result, [{"x": floats(1, 8, 14, 4)}], optimized=True) <= 0.03


@pytest.mark.parametrize(("opset", "op"), [(11, "Clip(q, low, high)"), (13, "Relu(q)"), (11, "Max(q, low)")])
def test_types_that_are_newer_than_the_opset_are_mended(opset, op):
    text = (
        f"(float[2,8] x) => (float[2,8] y) {{ q = QuantizeLinear(x, s, z)  c = {op}  y = DequantizeLinear(c, s, z) }}"
    )
    constants = {"s": 0.1, "z": np.int8(0), "low": np.int8(-7), "high": np.int8(7)}
    result, report = optimized(graph(text, opset, **constants))
    assert "mended-file" in finding_codes(report) and largest_error(graph(text, **constants), result) == 0


def dynamic_conv(before, bias):
    return graph(
        f"""(float[n,8,t] x) => (float[1,8,t] y) {{ {before}
            q, step, zero = DynamicQuantizeLinear(h)   sums = ConvInteger(q, w, zero)   steps = Mul(step, s)
            {bias}   y = Tanh(c) }}""",
        17, w=codes(8, 8, 1, low=0, dtype=np.uint8), s=0.003, b=floats(8), first=[0], column=[1, -1, 1],
    )  # fmt: skip


AFTER = "real = Cast<to=1>(sums)   scaled = Mul(real, steps)   r = Reshape(b, column)   c = Add(scaled, r)"
ROUNDED = """again = Mul(s, step)   d = Div(b, again)   f = Floor(d)   i = Cast<to=6>(f)   r = Reshape(i, column)
    total = Add(sums, r)   real = Cast<to=1>(total)   c = Mul(real, steps)"""


@pytest.mark.parametrize("bias", [AFTER, ROUNDED], ids=["float", "rounded at run time"])
@pytest.mark.parametrize("before", ["h = Identity(x)", "u = Squeeze(x)   h = Unsqueeze(u, first)"])
def test_a_dynamic_conv_becomes_static_with_its_bias(before, bias):
    model, inputs = dynamic_conv(before, bias), [{"x": floats(1, 8, 30 + n, seed=n)} for n in range(4)]
    result, _ = optimized(model, samples=inputs, allow=["calibrate"])
    assert not {"Add", "ConvInteger", "Floor"} & set(ops(result))
    assert sqnr_db(run(model, inputs)[0], run(result, inputs, optimized=True)[0]) > 30


def test_a_bias_on_another_step_is_not_taken_for_one():
    model = dynamic_conv("h = Identity(x)", ROUNDED.replace("Mul(s, step)", "Mul(step, step)"))
    assert "ConvInteger" in ops(optimized(model, samples=[{"x": floats(1, 8, 30)}], allow=["calibrate"])[0])


def blocked(weights, scales, inner="", opset=23, **constants):
    depth, columns = weights.shape
    model = graph(
        f"""(float[4,{depth}] x) => (float[4,{columns}] y) {{ {inner}
            w = DequantizeLinear<axis=0, block_size={depth // len(scales)}>(q, s)   y = MatMul(x, w) }}""",
        opset, q=weights, **constants,
    )  # fmt: skip
    model.ir_version = 13
    x = floats(4, depth)
    return model, {"x": x}, x @ (weights.astype(np.float32) * scales.repeat(depth // len(scales), 0))


@pytest.mark.parametrize("verify", [True, False])
def test_float4_weights_on_float8_scales_run_on_a_cpu(verify):
    weights = floats(128, 128, spread=2).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)
    steps = codes(8, 128, low=20, high=90).astype(ml_dtypes.float8_e4m3fn)
    model, feed, wanted = blocked(weights, steps.astype("f") / 1024, "s = DequantizeLinear(k, t)", k=steps, t=2**-10)
    result, report = optimized(model, verify=verify)
    assert rewrites(report)["read-narrow-floats"] == 1 and "opaque-grid" not in finding_codes(report)
    assert result.ByteSize() < 2.6 * model.ByteSize()
    assert sqnr_db([wanted], run(result, [feed], optimized=True)[0]) > 100


def test_scales_on_two_levels_are_one_grid():
    steps, channel = codes(2, 32, low=8, high=16, dtype=np.uint8), np.abs(floats(32)) / 100
    weights = codes(64, 32, low=-8, high=7).astype(ml_dtypes.int4)
    model, feed, wanted = blocked(weights, steps * channel, "s = DequantizeLinear<axis=1>(k, t)", k=steps, t=channel)
    result, _ = optimized(model)
    assert list(ops(result)) == ["MatMulNBits"] and sqnr_db([wanted], run(result, [feed], optimized=True)[0]) > 100


def test_weights_of_two_bits_stay_packed():
    weights, scales = codes(256, 64, low=-2, high=1).astype(ml_dtypes.int2), np.abs(floats(4, 64)) + 0.1
    model, feed, wanted = blocked(weights, scales, opset=25, s=scales)
    result, _ = optimized(model)
    assert list(ops(result)) == ["MatMulNBits"] and sqnr_db([wanted], run(result, [feed], optimized=True)[0]) > 100


def test_for_a_browser_packed_weights_become_int8():
    weights, scales = codes(64, 32, low=-8, high=7).astype(ml_dtypes.int4), np.abs(floats(2, 32)) / 50 + 0.05
    model, feed, wanted = blocked(weights, scales, opset=21, s=scales)
    model.ir_version = 10
    for source in (model, optimized(model)[0]):
        result, report = optimized(source, target="ort-web")
        assert list(ops(result)) == ["DynamicQuantizeMatMul"] and all(layer.integer for layer in report.layers)
        assert sqnr_db([wanted], run(result, [feed], optimized=True)[0]) > 35


def test_keep_float_takes_the_op_type_that_the_file_has():
    model = graph(
        """(float[1,64] x) => (float[1,64] y) { q = QuantizeLinear(x, g_s, g_z)
            r = QLinearMatMul(q, g_s, g_z, w, u_s, u_z, g_s, g_z)   y = DequantizeLinear(r, g_s, g_z) }""",
        g=grid(0.03, 128), u=grid(0.002, 0, np.int8), w=codes(64, 64),
    )  # fmt: skip
    result, report = optimized(model, keep_float=["QLinearMatMul"])
    assert [layer.integer for layer in report.layers] == [False] and largest_error(model, result) <= 0.031


def embedding(reader="n = LayerNormalization(rows, gain)"):
    return graph(
        f"(int64[1,t] ids) => (float[1,t,64] y) {{ rows = Gather(table, ids)   {reader}   y = MatMul(n, w) }}",
        table=floats(2000, 64) * np.geomspace(0.01, 1, 2000, dtype="f")[:, None],
        gain=np.ones(64), w=floats(64, 64) / 8,
    )  # fmt: skip


def test_allow_weights_rounds_an_embedding_row_by_row():
    result, _ = optimized(model := embedding(), allow=["weights"])
    assert result.ByteSize() < 0.33 * model.ByteSize()
    (wanted,), (got,) = (run(each, [{"ids": np.arange(0, 2000, 100)[None]}])[0] for each in (model, result))
    assert min(sqnr_db([a], [b]) for a, b in zip(wanted[0], got[0], strict=True)) > 33


def test_a_table_of_angles_is_no_embedding():
    result, _ = optimized(model := embedding("n = Sin(rows)"), allow=["weights"])
    assert result.ByteSize() > 0.9 * model.ByteSize()


def test_with_no_samples_a_scale_crosses_an_average_pool():
    model = graph(
        """(float[1,16,8,8] x) => (float[1,16,4,4] y) { a = Pair(x, g)
            p = AveragePool<kernel_shape=[2,2], strides=[2,2]>(a)   w = Weight(k, u)
            c = Conv(p, w)   y = Pair(c, g) }""",
        g=grid(0.03, 128), u=grid(0.005, 0, np.int8), k=codes(16, 16, 1, 1),
    )  # fmt: skip
    assert not requant.optimize(model).report.layers[0].integer
    result, report = optimized(model, allow=["merge-grids"])
    assert report.layers[0].integer and largest_error(model, result, optimized=True) <= 0.031


def test_with_no_samples_a_16_bit_concat_takes_a_scale_that_covers_its_inputs():
    model = graph(
        "(float[1,8] x) => (float[1,16] y) { a = Pair(x, g)   b = Pair(x, h)   y = Concat<axis=1>(a, b) }",
        g=grid(1e-4, 0, np.int16), h=grid(3.3e-5, 0, np.int16),
    )  # fmt: skip
    result, report = optimized(model, target="generic", allow=["merge-grids"])
    assert not report.holes and largest_error(model, result) <= 1e-4


def test_an_embedding_that_is_also_a_float_layer_s_weights_is_stored_once():
    model = graph(
        """(int64[1,t] ids) => (float[1,t,2000] y) { picked = Gather(table, ids)   rows = Weight(picked, g)
            turned = Transpose(table)   w = Weight(turned, g)   n = Tanh(rows)   y = MatMul(n, w) }""",
        table=codes(2000, 64, low=0, high=255, dtype=np.uint8), g=grid(0.01, 128),
    )  # fmt: skip
    result, _ = optimized(model)
    assert result.ByteSize() < 1.1 * model.ByteSize()
    assert largest_error(model, result, [{"ids": np.array([[3, 1999]])}], optimized=True) < 1e-3
