"""The passes behind each field of a target, through targets that set just that field."""

import numpy as np
import onnx
import pytest
from graphs import codes, feeds, finding_codes, floats, graph, grid, largest_error, ops, optimized, rewrites, run

import requant

ROW = "(float[1,64] x) => (float[1,64] y)"


@pytest.fixture
def target(tmp_path):
    def write(*lines):
        (tmp_path / "chip.toml").write_text("\n".join(lines))
        return str(tmp_path / "chip.toml")

    return write


def grids_around(model, op):
    """Type, scale and zero point of each input that has a grid, and of the output."""
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    node = next(node for node in model.graph.node if node.op_type == op)
    before = [n for name in node.input for n in model.graph.node if name in n.output and "Dequantize" in n.op_type]
    after = [n for n in model.graph.node if n.op_type == "QuantizeLinear" and n.input[0] in node.output]
    parts = [(constants[n.input[1]], constants[n.input[2]]) for n in (*before, *after)]
    return [(zero.dtype.name, scale.tolist(), zero.tolist()) for scale, zero in parts]


def fidelities(report, name):
    return {rewrite.fidelity for rewrite in report.rewrites if rewrite.name == name}


def conv(weights, weight_grid, tail="y = Pair(z, g)", **constants):
    text = f"(float[1,4,4,4] x) => (float[1,2,4,4] y) {{ a = Pair(x, g) w = Weight<axis=0>(c, gw) {tail} }}"
    text = text.replace(tail, f"z = Conv(a, w, b) {tail}")
    return graph(text, **{"g": grid(0.05, 0, np.int8), "b": floats(2), **constants}, c=weights, gw=weight_grid)


def test_a_finer_grid_after_a_reshape_does_not_replace_the_coarse_one(target):
    text = "(float[2] x) => (float[1,2] y) { a = Pair(x, g) r = Reshape(a, s) y = Pair(r, h) }"
    model = graph(text, g=grid(1.0), h=grid(0.1), s=np.array([1, 2]))
    result, _ = optimized(model, target=target('same_grid_ops = ["Reshape"]'), exact=True)
    assert len(set(grids_around(result, "Reshape"))) == 1
    assert run(result, [{"x": np.float32([0.4, 1.4])}])[0][0].tolist() == [[0, 1]]


def test_concat_requantizes_on_its_own_edges_and_spares_other_readers(target):
    text = """(float[8] x) => (float[24] y, float[8] other) {
        a = Pair(x, g) b = Pair(x, h) k = Weight(c, h) j = Concat<axis=0>(a, b, k) y = Pair(j, out) other = Sin(a) }"""
    model = graph(
        text, g=grid(0.01, 128), h=grid(0.1, 100), out=grid(0.07, 90), c=codes(8, low=80, high=120, dtype="u1")
    )
    result, _ = optimized(model, target=target('same_grid_ops = ["Concat"]'), exact=True)
    assert len(grids_around(result, "Concat")) == 4 and len(set(grids_around(result, "Concat"))) == 1
    assert largest_error(model, result) == 0


def test_merging_grids_is_opt_in_and_covers_the_union_of_their_ranges(target):
    text = "(float[2] x) => (float[4] y) { a = Pair(x, g) b = Pair(x, h) j = Concat<axis=0>(a, b) y = Exp(j) }"
    model, path = graph(text, g=grid(0.01, 255), h=grid(0.02, 0)), target('same_grid_ops = ["Concat"]')
    result, report = optimized(model, target=path)
    assert largest_error(model, result) == 0
    assert "merge-grids" in {rewrite.allow for rewrite in report.withheld}
    result, report = optimized(model, target=path, allow=["merge-grids"])
    assert fidelities(report, "same-grid") == {"lossy"} and len(set(grids_around(result, "Concat"))) == 1
    ends = np.log(run(result, [{"x": np.float32([-9, 9])}])[0][0])
    np.testing.assert_allclose(ends, [-2.55, 0, 0, 5.1], atol=0.02)


@pytest.mark.parametrize(("step", "fidelity"), [(0.2, "bounded"), (0.01, "lossy")])
def test_an_average_keeps_its_input_grid_at_the_cost_that_the_next_grid_sets(target, step, fidelity):
    text = "(float[1,4,4,4] x) => (float[1,4,1,1] y) { a = Pair(x, g) m = GlobalAveragePool(a) y = Pair(m, h) }"
    model = graph(text, g=grid(0.1, 128), h=grid(step, 128))
    result, report = optimized(model, target=target('same_grid_ops = ["GlobalAveragePool"]'), allow=["merge-grids"])
    assert fidelities(report, "same-grid") == {fidelity} and len(set(grids_around(result, "GlobalAveragePool"))) == 1
    assert largest_error(model, result) <= max(step, 0.05) * 1.2


def test_a_fixed_grid_is_followed_by_the_stated_one(target):
    text = "(float[64] x) => (float[1,64] y) { a = Pair(x, g) s = Sigmoid(a) p = Pair(s, h) y = Reshape(p, shape) }"
    model = graph(text, g=grid(1e-3, 0, np.int16), h=grid(1e-5, 0, np.int16), shape=np.array([1, 64]))
    result, report = optimized(model, target=target("fixed_grids.Sigmoid.int16 = [3.0517578125e-05, 0]"))
    assert grids_around(result, "Sigmoid")[-1] == ("int16", 2**-15, 0)
    assert fidelities(report, "fixed-grid") == {"lossy"}
    assert largest_error(model, result) < 3e-5


def test_a_fixed_grid_is_refused_under_exact_and_reported(target):
    model = graph(ROW + "{ a = Pair(x, g) s = Softmax(a) y = Pair(s, h) }", g=grid(0.05, 128), h=grid(1 / 255))
    path = target('activation_types = ["int8"]', "fixed_grids.Softmax.int8 = [0.00390625, -128]")
    with pytest.raises(requant.VerificationError, match="leave out `--exact`"):
        requant.optimize(model, target=path, exact=True)
    result, report = optimized(model, target=path, exact=True, verify=False)
    assert "target-limit" in finding_codes(report) and largest_error(model, result) == 0
    result, report = optimized(model, target=path)
    assert grids_around(result, "Softmax")[-1] == ("int8", 1 / 256, -128) and not report.findings


@pytest.mark.parametrize("widths", ["8 16 8", "8 8 16", "16 8 16"])
@pytest.mark.parametrize("symmetric", ["true", "false"])
def test_an_op_runs_on_16_bits_where_widths_meet(target, widths, symmetric):
    g, h, out = (grid(0.03, 3) if bits == "8" else grid(2e-4, 0, np.int16) for bits in widths.split())
    model = graph(ROW + "{ a = Pair(x, g) b = Pair(x, h) s = Add(a, b) y = Pair(s, out) }", g=g, h=h, out=out)
    types = 'activation_types = ["int8", "int16"]'
    result, report = optimized(
        model, target=target(types, "mixed_types = false", f"symmetric_16_bit_activations = {symmetric}")
    )
    assert {kind for kind, _, _ in grids_around(result, "Add")} == {"int16"}
    assert symmetric == "false" or not any(zero for _, _, zero in grids_around(result, "Add"))
    assert largest_error(model, result) <= (out[0] * 1.001 if widths.endswith("8") else 0)
    assert "target-limit" not in finding_codes(report)


def test_symmetry_for_16_bits_leaves_8_bit_grids_and_keeps_a_relu(target):
    model = graph(ROW + "{ a = Pair(x, g) s = Sin(a) y = Pair(s, h) }", g=grid(0.03, 90), h=grid(2e-5, 0, np.uint16))
    path = target('activation_types = ["uint8", "int16"]', "symmetric_16_bit_activations = true")
    result, _ = optimized(model, target=path, allow=["regrid"])
    assert grids_around(result, "Sin")[0] == ("uint8", pytest.approx(0.03), 90)
    assert largest_error(model, result) < 5e-5


def test_an_op_read_through_two_grids_writes_one(target):
    text = "(float[64] x) => (float[64] y, float[64] z) { a = Pair(x, g) s = Sin(a) y = Pair(s, g) z = Pair(s, h) }"
    model = graph(text, g=grid(0.03, 128), h=grid(0.02, 128))
    result, _ = optimized(model, target=target("integer_only = true"))
    assert len(grids_around(result, "Sin")) == 2
    assert largest_error(model, result) <= 0.0301


@pytest.mark.parametrize("constant", [1e-6, -3.7, [[1.0, -2.0] * 32]])
def test_simple_constants_get_a_grid_that_holds_them_exactly(target, constant):
    model = graph(ROW + "{ a = Pair(x, g) s = Add(a, k) y = Pair(s, h) }", g=grid(1e-7), h=grid(1e-7), k=constant)
    result, _ = optimized(model, target=target('constant_grid_ops = ["Add"]'), exact=True)
    assert len(grids_around(result, "Add")) == 3
    assert largest_error(model, result, spread=1e-5) == 0


def test_a_mask_is_clipped_to_what_the_sum_can_show(target):
    mask = np.where(np.arange(64) % 2, -np.inf, 0).astype(np.float32)
    model = graph(ROW + "{ a = Pair(x, g) s = Add(a, k) y = Pair(s, g) }", g=grid(0.05, 128), k=mask)
    result, _ = optimized(model, target=target('constant_grid_ops = ["Add"]'))
    assert len(grids_around(result, "Add")) == 3 and largest_error(model, result) == 0


def test_rounding_a_factor_by_more_than_a_step_is_opt_in(target):
    text = ROW + "{ a = Pair(x, g) s = Mul(a, k) y = Pair(s, h) }"
    model, path = (
        graph(text, g=grid(0.03, 128), h=grid(0.004, 128), k=floats(64)),
        target('constant_grid_ops = ["Mul"]'),
    )
    assert "target-limit" in finding_codes(optimized(model, target=path)[1])
    result, _ = optimized(model, target=path, allow=["weights"])
    assert len(grids_around(result, "Mul")) == 3 and largest_error(model, result) < 0.04


def test_a_mirrored_channel_loses_only_its_top_code(target):
    weights = np.int8([[-128, 5, 127, 9], [-128, 1, 2, 127]]).reshape(2, 4, 1, 1)
    tail = "n = BatchNormalization(z, gamma, zero, zero, one) y = Pair(n, g)"
    model = conv(weights, grid([0.01, 0.02], 0, np.int8), tail, gamma=[-1.0, 1.0], zero=[0.0, 0.0], one=[1.0, 1.0])
    result, report = optimized(model, target=target('weight_zero_points = "zero"'))
    stored = next(onnx.numpy_helper.to_array(t) for t in result.graph.initializer if tuple(t.dims) == weights.shape)
    assert stored.reshape(2, 4).tolist() == [[127, -5, -127, -9], [-128, 1, 2, 127]]
    assert grids_around(result, "Conv")[1][2] == [0, 0] and all(layer.integer for layer in report.layers)
    assert largest_error(model, result) <= 0.0501


@pytest.mark.parametrize("limit", ['weight_zero_points = "zero"', "per_channel_weights = false"])
def test_weights_are_rounded_again_where_the_target_needs_it(target, limit):
    model = conv(codes(2, 4, 1, 1, low=0, high=255, dtype=np.uint8), grid([0.004, 0.005], [20, 200]))
    _, report = optimized(model, target=target(limit), exact=True, verify=False)
    assert "target-limit" in finding_codes(report) and not report.layers[0].integer
    result, report = optimized(model, target=target(limit))
    _, scale, zero = grids_around(result, "Conv")[1]
    assert not np.any(zero) if "zero" in limit else np.ndim(scale) == 0
    assert report.layers[0].integer and largest_error(model, result) <= 0.0501


def test_a_narrow_range_becomes_a_clamp_of_real_values(target):
    text = ROW + "{ q = QuantizeLinear(x, g_s, g_z) c = Clip(q, low, high) y = DequantizeLinear(c, g_s, g_z) }"
    model = graph(text, g=grid(0.1, 0, np.int8), low=np.int8(-7), high=np.int8(7))
    result, _ = optimized(model, target=target("code_clips = false"), exact=True)
    assert [node.op_type for node in result.graph.node] == ["Clip", "QuantizeLinear", "DequantizeLinear"]
    assert largest_error(model, result) == 0


@pytest.mark.parametrize(
    "op",
    ["BatchNormalization(a, v, v, v, positive)", "Sum(a, a, a)", "Pow(a, two)", "HardSigmoid(a)", "Clip(a, , two)"],
)
def test_missing_ops_are_spelled_with_others(target, op):
    name, constants = op.split("(")[0], {"v": floats(4), "positive": floats(4) ** 2 + 1, "two": 2.0}
    text = f"(float[1,4,4,4] x) => (float[1,4,4,4] y) {{ a = Pair(x, g) s = {op} y = Pair(s, h) }}"
    model = graph(text, g=grid(0.02, 128), h=grid(0.06, 128), **constants)
    result, report = optimized(model, target=target(f'missing_ops = ["{name}"]'))
    assert name not in ops(result) and rewrites(report)["replace-op"] == 1
    assert largest_error(model, result) <= 0.0601


def test_a_missing_op_with_no_other_spelling_is_reported(target):
    model = graph(ROW + "{ a = Pair(x, g) s = Erf(a) y = Pair(s, g) }", g=grid(0.02, 128))
    _, report = optimized(model, target=target('missing_ops = ["Erf"]'))
    assert [finding.code for finding in report.findings] == ["target-limit"]


def test_symbolic_shapes_point_to_the_flag_that_fixes_them(target):
    model = graph("(float[N,3] x) => (float[N,3] y) { y = Pair(x, g) }", g=grid(0.02, 128))
    with pytest.raises(requant.RequantError, match="--input-shape x=1,3"):
        requant.optimize(model, target=target("static_shapes = true"))
    result, _ = optimized(model, target=target("static_shapes = true"), input_shapes={"x": (2, 3)})
    assert [dim.dim_value for dim in result.graph.output[0].type.tensor_type.shape.dim] == [2, 3]
    assert largest_error(model, result, feeds(result)) == 0
