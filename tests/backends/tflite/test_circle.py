"""Circle files without samples, judged by Samsung's own verifier and reference runtime."""

import ml_dtypes
import numpy as np
import pytest
import samsung
from flat_cases import CASES, build, convert, float_kinds, ints, kinds
from graphs import codes, feeds, finding_codes, floats, graph, grid, rewrites, run

from requant.backends.registry import load_backend
from requant.backends.tflite.dialect import CIRCLE
from requant.backends.tflite.serialize import serialize
from requant.backends.tflite.verifier import violations
from requant.grid import INT16, Grid
from requant.program.ir import INDEX, Operator, Program, Tensor
from requant.program.ops import Kind

pytest.importorskip("ai_edge_litert")
pytest.importorskip("circle_schema")

BEYOND_TICO = set("DEPTH_TO_SPACE LOCAL_RESPONSE_NORMALIZATION MIRROR_PAD SPACE_TO_DEPTH TILE TOPK_V2".split())


def s16(scale):
    return grid(scale, 0, np.int16)


def between(nodes, gy, shape="2,3,8", gx=None, opset=21, **constants):
    """Nodes that compute `r` from `a`, between two pairs."""
    text = f"(float[{shape}] x) => (y) {{ a = Pair(x, gx) {nodes} y = Pair(r, gy) }}"
    return graph(text, opset, gx=gx or s16(1e-4), gy=gy, **constants)


def in_tico(model, inputs=None, **options):
    """The report, the integer model, and the largest error of the file in TICO."""
    result, flat = convert(model, "circle", **options)
    inputs = inputs or feeds(model)
    pairs = zip(run(model, inputs), samsung.run(result.model, inputs), strict=True)
    return result.report, flat, max(np.abs(want[0] - got[0]).max() for want, got in pairs)


def steps(count, scale):
    return count * float(scale) * 1.01


@pytest.mark.parametrize("name", CASES)
def test_each_op_in_tico(name):
    model = build(name, "int16")
    result, flat = convert(model, "circle", target="circle-int16")
    assert samsung.errors(result.model) == []
    if BEYOND_TICO.isdisjoint(kinds(flat)) and (samsung.HAS_TORCH or samsung.CONVOLUTIONS.isdisjoint(kinds(flat))):
        inputs = feeds(model)
        want, got = (
            np.ravel([row[0] for row in rows]) for rows in (run(model, inputs), samsung.run(result.model, inputs))
        )
        assert np.linalg.norm(want - got) <= 1e-3 * np.linalg.norm(want)


def test_tico_refuses_a_tensor_that_is_never_made():
    x, stray, y = (Tensor(name, INDEX, (2,)) for name in ("x", "stray", "y"))
    assert samsung.errors(serialize(Program([x], [y], [Operator([x, stray], [y], Kind.ADD)]), CIRCLE))


@pytest.mark.parametrize(
    ("gx", "gy", "target"),
    [
        (s16(1e-4), s16(4e-5), "circle"),
        (grid(0.03, 100), grid(0.008, 128), "circle"),
        (grid(0.03, -7, np.int8), grid(0.008, 0, np.int8), "circle-int8"),
    ],
)
def test_a_table_is_indexed_by_codes_in_either_reading_of_cast(gx, gy, target):
    _, flat, error = in_tico(between("r = Sin(a)", gy, gx=gx), target=target)
    assert kinds(flat)["GATHER"] == 1 and not float_kinds(flat)
    assert error <= steps(1, gy[0])


def test_a_cast_of_scaled_codes_breaks_a_rule():
    x, y = Tensor("x", INT16.dtype, (2,), Grid.of(INT16, 0.5)), Tensor("y", INDEX, (2,))
    ((_, broken),) = violations(
        Program([x], [y], [Operator([x], [y], Kind.CAST)]), CIRCLE, load_backend("circle").target
    )
    assert "integers or real values" in broken


@pytest.mark.parametrize("square", ["Mul(a, a)", "Pow(a, two)"])
def test_a_square_gets_the_grid_of_its_range(square):
    _, flat, error = in_tico(between(f"s = {square} r = ReduceMean(s, k)", s16(2e-4), k=ints(-1), two=2.0))
    (product,) = [op for op in flat.operators if op.kind == "MUL"]
    assert product.outputs[0].grid.step == pytest.approx(1e-8 * 32767, rel=1e-3)
    assert not float_kinds(flat) and error <= steps(1, 2e-4)


@pytest.mark.parametrize("reduce", ["ReduceMean(s, k)", "ReduceSum<keepdims=0>(s, k)", "ReduceSumSquare(a, k)"])
@pytest.mark.parametrize("axes", [(-1,), (0, 2)])
@pytest.mark.parametrize("format", ["circle", "tflite"])
def test_small_squares_are_summed_before_they_are_rounded(reduce, axes, format):
    """The input's range is 30 times its usual size, as outliers make it."""
    model = between(f"s = Mul(a, a) r = {reduce}", s16(1e-3), gx=s16(3e-3), k=ints(*axes))
    _, flat = convert(model, format)
    assert kinds(flat)["BATCH_MATMUL"] == 1 and not float_kinds(flat)
    assert format == "tflite" or in_tico(model)[2] <= steps(1, 1e-3)


def test_a_square_under_a_root_is_not_rounded():
    model = between("s = Mul(a, a) t = Add(s, tiny) r = Sqrt(t)", s16(1e-4), tiny=1e-9)
    report, flat, error = in_tico(model)
    assert "range-grid" not in rewrites(report) and kinds(flat)["GATHER"] == 1 and not float_kinds(flat)
    assert error <= steps(1, 1e-4)


def test_a_cube_runs_on_integers():
    _, flat, error = in_tico(between("s = Mul(a, a) r = Mul(s, a)", s16(1.1e-3)))
    assert not float_kinds(flat) and error <= steps(1, 1.1e-3)


def half_turn():
    nodes = """front = Slice(a, zero, four, two) back = Slice(a, four, eight, two) minus = Neg(back)
        turned = Concat<axis=2>(minus, front) r = Mul(turned, sine)"""
    bounds = {"zero": ints(0), "two": ints(2), "four": ints(4), "eight": ints(8)}
    return between(nodes, s16(1e-4), sine=np.sin(floats(3, 8)), **bounds)


def test_a_half_turn_keeps_its_grid():
    _, flat, error = in_tico(half_turn(), feeds(half_turn(), spread=3))  # with codes of -32768
    (join,) = [op for op in flat.operators if op.kind == "CONCATENATION"]
    assert join.outputs[0].grid == Grid.of(INT16, 1e-4)
    assert not float_kinds(flat) and error <= steps(2, 1e-4)


def test_exact_refuses_a_grid_that_clips():
    report, flat, _ = in_tico(half_turn(), exact=True)
    assert "range-grid" not in rewrites(report) and "NEG" in float_kinds(flat)


def test_grids_follow_from_derived_ones():
    nodes = "b = Pair(x, gb) n = Neg(b) j = Concat<axis=0>(a, n) s = Mul(j, j) r = Mul(s, j)"
    _, flat, error = in_tico(between(nodes, s16(1e-2), gb=s16(2e-4)))
    assert not float_kinds(flat) and error <= steps(2, 1e-2)


@pytest.mark.parametrize("op", ["Floor", "Ceil", "Round", "Sign"])
@pytest.mark.parametrize("gx", [s16(1e-4), grid(0.03, 100), grid(1.0, 0)])
def test_whole_numbers_get_a_step_of_one(op, gx):
    model = between(f"w = {op}(a) r = Mul(w, a)", grid(gx[0] * 5, gx[1], gx[1].dtype), gx=gx)
    report, flat, error = in_tico(model)
    (table,) = [op for op in flat.operators if op.kind == "GATHER"]
    assert table.outputs[0].grid.step == 1 and not float_kinds(flat)
    assert [each.fidelity for each in report.rewrites if each.name == "range-grid"] == ["exact"]
    assert error <= steps(1, gx[0] * 5)


def test_whole_numbers_keep_their_range_on_a_coarse_grid():
    model = graph("(float[4] x) => (float[4] y) { a = Pair(x, g) y = Floor(a) }", g=grid(1.4, 0))
    _, flat, error = in_tico(model, [{"x": np.array([0, 3, 200, 357], np.float32)}])
    assert not float_kinds(flat) and error <= 1


@pytest.mark.parametrize("node", ["Div(a, c)", "Div(c, a)", "MatMul(c, a)", "Sub(c, a)"])
def test_constant_operands_get_grids(node):
    model = between(f"r = {node}", s16(4e-4), "1,4,4", c=np.linspace(0.5, 2, 16).reshape(1, 4, 4))
    inputs = [{"x": 0.5 + np.abs(floats(1, 4, 4, spread=0.5))}]
    _, flat, error = in_tico(model, inputs)
    assert not float_kinds(flat) and error <= steps(1, 4e-4)


def test_a_small_divisor_is_not_rounded_to_zero():
    _, flat, error = in_tico(between("r = Div(a, c)", s16(0.1), "2,2", c=np.array([[1e-3, 1], [100, -2]])))
    assert not float_kinds(flat) and error <= steps(1, 0.1)


@pytest.mark.parametrize("shape", ["2,3,8", "1,3,4,5", "1,3,2,3,4"])
@pytest.mark.parametrize(("gx", "gy"), [(s16(1e-4), s16(2e-4)), (grid(0.03, 120), grid(0.04, 128))])
def test_instance_norm_is_one_kernel(shape, gx, gy):
    constants = {"gain": np.array([0.7, -1.2, 0]), "shift": np.array([1e-3, 0, -0.3])}
    _, flat, error = in_tico(between("r = InstanceNormalization(a, gain, shift)", gy, shape, gx, **constants))
    assert kinds(flat)["INSTANCE_NORM"] == 1 and not float_kinds(flat)
    assert error <= steps(1, gy[0])


SPELLED = "s = Mul(a, a) m = ReduceMean(s, k) e = Add(m, tiny) q = Sqrt(e) n = Div(a, q) r = Mul(gain, n)"


@pytest.mark.parametrize("nodes", [SPELLED, "r = RMSNormalization(a, gain)"])
@pytest.mark.parametrize("shape", ["3,8", "2,3,8"])
def test_rms_norm_takes_in_its_gain(nodes, shape):
    model = between(nodes, s16(3e-4), shape, opset=23, gain=floats(8), k=ints(-1), tiny=1e-5)
    _, flat, error = in_tico(model)
    assert kinds(flat)["RMS_NORM"] == 1 and not float_kinds(flat)
    assert error <= steps(1, 3e-4)


def test_one_hot_writes_its_values_on_the_grid_after_it():
    text = "(int64[3] x) => (float[3,4] y) { h = OneHot(x, depth, values) y = Pair(h, g) }"
    model = graph(text, depth=np.int64(4), values=[-0.5, 2.0], g=s16(1e-4))
    result, flat = convert(model, "circle")
    assert not float_kinds(flat) and samsung.errors(result.model) == []
    inputs = [{"x": ints(0, -1, 7)}]
    np.testing.assert_allclose(samsung.run(result.model, inputs)[0][0], run(model, inputs)[0][0], atol=1e-6)


@pytest.mark.parametrize(
    "node", ["AveragePool<kernel_shape=[2,2]>(a)", "BatchNormalization(a, gain, shift, shift, gain)"]
)
def test_a_16_bit_model_gains_no_8_bit_weights(node):
    model = between(f"r = {node}", s16(7e-5), "1,2,4,4", gain=[0.5, 1.5], shift=[0.1, -0.2])
    _, flat = convert(model, "circle")
    assert kinds(flat)["DEPTHWISE_CONV_2D"] == 1
    assert not any(x.dtype.itemsize == 1 for x in flat.tensors())


def four_bits(shape, scales, signed=True):
    dtype, rng = (ml_dtypes.int4 if signed else ml_dtypes.uint4), np.random.default_rng(0)
    zeros = 0 if signed else rng.integers(0, 16, scales)
    values = codes(*shape, low=-8, high=7) if signed else codes(*shape, low=0, high=15)
    return {"c": values.astype(dtype), "gw": grid(rng.uniform(0.005, 0.03, scales), zeros, dtype)}


def weight_types(flat):
    return {x.dtype.name for x in flat.tensors() if x.is_constant and x.data.size >= 256}


def blocked(rows=64, signed=True):
    nodes = "w = Weight<axis=0, block_size=32>(c, gw) r = MatMul(a, w)"
    return between(nodes, s16(3e-4), f"1,4,{rows}", **four_bits((rows, 8), (-(-rows // 32), 8), signed))


@pytest.mark.parametrize(("rows", "signed"), [(64, True), (64, False), (72, True)])
@pytest.mark.parametrize("target", ["circle", "circle-int16"])
def test_4_bit_blocks_stay_as_they_are(rows, signed, target):
    report, flat, error = in_tico(blocked(rows, signed), target=target)
    assert weight_types(flat) == {"int4" if signed else "uint4"}
    assert "regrid" not in rewrites(report) and "weights-rounded-again" not in finding_codes(report)
    assert "scales-on-reduced-axis" in finding_codes(report)
    assert error <= steps(1, 3e-4)


def test_4_bit_blocks_are_widened_with_a_warning_where_layers_must_be_integer(tmp_path):
    target = tmp_path / "npu.toml"
    target.write_text('extends = "circle-int16"\nkeeps_4_bit_weights = false\n')
    report, flat, error = in_tico(blocked(), target=str(target))
    assert weight_types(flat) == {"int16"} and not float_kinds(flat)
    assert "weights-rounded-again" in finding_codes(report)
    assert error <= steps(1, 3e-4)


def test_tflite_warns_that_it_rounds_blocks_again():
    result, flat = convert(blocked())
    assert weight_types(flat) == {"int8"} and "weights-rounded-again" in finding_codes(result.report)


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("format", ["circle", "tflite"])
def test_4_bit_weights_of_a_float_layer_stay_narrow(signed, format):
    text = "(float[2,32] x) => (float[2,8] y) { w = Weight<axis=1>(c, gw) y = MatMul(x, w) }"
    model = graph(text, **four_bits((32, 8), (8,), signed))
    result, flat = convert(model, format)
    assert weight_types(flat) == {"int8" if format == "tflite" else "int4" if signed else "uint4"}
    assert result.report.verification.outputs_db["y"] > 100
    assert format == "tflite" or in_tico(model)[2] < 1e-5


def embedding(attributes, constants):
    nodes = f"w = Weight<{attributes}>(c, gw) e = Gather(w, i) a = Pair(x, g) r = Add(e, a) y = Pair(r, g)"
    model = graph(f"(int64[3] i, float[3,32] x) => (float[3,32] y) {{ {nodes} }}", g=s16(2e-4), **constants)
    return model, [{"i": ints(0, 15, 4), "x": floats(3, 32)}]


@pytest.mark.parametrize(
    ("attributes", "constants", "kept"),
    [
        ("axis=0", {"c": codes(16, 32), "gw": grid(np.linspace(0.01, 0.02, 16), 0, np.int8)}, "int8"),
        ("axis=0", four_bits((16, 32), (16,)), "int4"),
        ("axis=1, block_size=16", four_bits((16, 32), (16, 2), signed=False), "uint4"),
    ],
)
def test_an_embedding_stays_narrow_and_its_reader_runs_on_integers(attributes, constants, kept):
    _, flat, error = in_tico(*embedding(attributes, constants), target="circle-int16")
    assert weight_types(flat) == {kept} and "ADD" not in float_kinds(flat)
    assert error <= steps(1, 2e-4)


def test_a_file_of_blocks_is_hardly_larger_than_the_model():
    nodes = " ".join(
        f"w{n} = Weight<axis=0, block_size=32>(c{n}, gw{n}) a{n + 1} = MatMul(a{n}, w{n})" for n in range(8)
    )
    constants = {f"{name}{n}": value for n in range(8) for name, value in four_bits((128, 128), (4, 128)).items()}
    constants |= {f"c{n}": codes(128, 128, low=-8, high=7, dtype=ml_dtypes.int4, seed=n) for n in range(8)}
    model = graph(f"(float[2,128] a0) => (float[2,128] a8) {{ {nodes} }}", **constants)
    assert len(convert(model, "circle")[0].model) < 1.2 * model.ByteSize()


@pytest.mark.parametrize("scale", [1e-4, 3e-3])
def test_a_norm_with_pairs_on_its_statistics_runs_on_integers(scale):
    nodes = """s = Mul(a, a) m = ReduceMean(s, k) p = Pair(m, gm) e = Add(p, tiny) f = Pair(e, gm)
        q = Sqrt(f) h = Pair(q, gq) i = Reciprocal(h) j = Pair(i, gq) r = Mul(a, j)"""
    model = between(nodes, s16(2e-4), "3,64", s16(scale), k=ints(-1), tiny=1e-3, gm=s16(1e-4), gq=s16(1e-4))
    _, flat, error = in_tico(model)
    assert not float_kinds(flat) and error <= steps(3, 2e-4)
