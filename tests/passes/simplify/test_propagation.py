"""Grids that follow from the stated ones."""

import numpy as np
import pytest
from graphs import (
    codes,
    feeds,
    finding_codes,
    floats,
    graph,
    grid,
    largest_error,
    ops,
    optimized,
    rewrites,
    runs_on_integers,
)
from structure import Structure, exactly

G = grid(0.02, 100)
ROWS = grid([0.01, 0.04], [3, 200])


def after(body, shape="2,3", **constants):
    """x is rounded to `g` as p; the body makes r from it, which a float op reads."""
    return graph(f"(float[2,3] x) => (float[{shape}] y) {{ p = Pair(x, g) {body} y = Sin(r) }}", **{"g": G} | constants)


def before(body, **constants):
    """The body makes r from s, which has no grid; r is rounded to `g`."""
    return graph(f"(float[2,3] x) => (float[2,3] y) {{ s = Sin(x) {body} y = Pair(r, g) }}", **{"g": G} | constants)


def bounded(model, limit):
    result, _ = optimized(model, target="generic")
    assert largest_error(model, result, feeds(model, 16, spread=3)) <= limit
    return Structure(result)


def test_two_stated_grids_both_stay():
    text = "(float[2,3] x) => (float[3,2] y) { p = Pair(x, coarse) t = Transpose(p) y = Pair(t, fine) }"
    result = exactly(graph(text, coarse=grid(1.0, 128), fine=grid(0.1, 128)))
    assert result.grid_before("Transpose")[0] == 1
    assert result.grid_after("Transpose")[0] == np.float32(0.1)


def test_a_shared_input_is_rounded_on_one_edge_alone():
    text = """(float[2,3] x) => (float[4,3] y, float[2,3] z) {
        s = Sin(x) c = Concat<axis=0>(s, k) y = Pair(c, g) z = Cos(s) }"""
    result = exactly(graph(text, g=G, k=floats(2, 3, spread=4)))
    assert result.covers("Concat")
    assert result.of("Cos")[0].input[0] == "s"


def test_a_concat_of_two_grids_is_not_rounded_to_either():
    body = "q = Pair(x, coarse) r = Concat<axis=0>(p, q)"
    result = bounded(after(body, "4,3", coarse=grid(1.0, 128)), 0)
    assert not result.covers("Concat")


def test_symbolic_dimensions_are_no_obstacle():
    text = """(float[N,2,3] x) => (float[N,6] y) { p = Pair<axis=1>(x, rows) r = Reshape(p, shape) y = Sin(r) }"""
    result = exactly(graph(text, rows=ROWS, shape=[0, 6]))
    assert np.array_equal(result.grid_after("Reshape")[0], np.repeat(ROWS[0], 3))


@pytest.mark.parametrize(
    ("op", "shape", "picks", "axis"), [("Transpose(p)", "3,2", [0, 1], 1), ("Gather(p, at)", "3,3", [1, 0, 1], 0)]
)
def test_scales_follow_their_axis(op, shape, picks, axis):
    text = f"(float[2,3] x) => (float[{shape}] y) {{ p = Pair<axis=0>(x, rows) r = {op} y = Sin(r) }}"
    result = exactly(graph(text, rows=ROWS, at=[1, 0, 1]))
    quantize = result.readers("r")[0]
    assert [a.i for a in quantize.attribute if a.name == "axis"] == [axis]
    assert all(np.array_equal(got, want[picks]) for got, want in zip(result.parameters(quantize), ROWS, strict=True))


@pytest.mark.parametrize(
    ("op", "shape", "scales"),
    [
        ("Transpose(p)", "8,2", lambda s: s.T),
        ("Unsqueeze(p, zero)", "1,2,8", lambda s: s[None]),
        ("Gather(p, at)", "3,8", lambda s: s[[1, 0, 1]]),
        ("Slice(p, zero, four, one)", "2,4", lambda s: s[:, :1]),
        ("Slice(p, four, eight, one)", "2,4", lambda s: s[:, 1:]),
        ("Concat<axis=1>(p, p)", "2,16", lambda s: np.tile(s, 2)),
        ("Concat<axis=0>(p, p)", "4,8", lambda s: np.tile(s, (2, 1))),
        ("Tile(p, twice)", "2,16", lambda s: np.tile(s, 2)),
        ("Reshape(p, flat)", "16", lambda s: s.ravel()),
        ("Reshape(p, cube)", "2,2,4", lambda s: s[..., None]),
    ],
)
def test_blocks_travel(op, shape, scales):
    text = f"(float[2,8] x) => (float[{shape}] y) {{ p = Pair<axis=1, block_size=4>(x, b) r = {op} y = Sin(r) }}"
    blocks = grid([[0.01, 0.02], [0.03, 0.04]], 128)
    indices = {"zero": [0], "one": [1], "four": [4], "eight": [8], "at": [1, 0, 1], "twice": [1, 2]}
    result = exactly(graph(text, b=blocks, flat=[16], cube=[2, 2, 4], **indices))
    got, want = result.parameters(result.readers("r")[0])[0], scales(blocks[0])
    assert np.array_equal(got.ravel(), want.ravel())


@pytest.mark.parametrize("op", ["ReduceMean(s)", "ReduceSum(s)", "Softmax(s)"])
def test_no_grid_goes_back_through_averaging(op):
    text = f"(float[2,3] x) => (float[?,?] y) {{ s = Exp(x) r = {op} y = Pair(r, g) }}"
    assert ops(optimized(graph(text, g=G), target="generic")[0])["QuantizeLinear"] == 1


def test_a_square_is_not_rounded_to_nothing():
    assert not bounded(after("r = Mul(p, p)"), 0).covers("Mul")


def test_negation_mirrors_the_zero_point():
    model = after("r = Neg(p)", g=grid(1e-4, -20, np.int16))
    assert exactly(model, feeds(model, spread=9)).grid_after("Neg")[1] == 19


@pytest.mark.parametrize(
    ("op", "factor", "scale", "zero_point"),
    [("Mul", 4.0, 0.08, 100), ("Div", 4.0, 0.005, 100), ("Mul", -3.0, 0.06, 155), ("Mul", 1e-7, 2e-9, 100)],
)
def test_a_factor_stretches_the_step(op, factor, scale, zero_point):
    result = bounded(after(f"r = {op}(p, a)", a=factor), 2e-6)
    assert result.grid_after(op) == (pytest.approx(scale), zero_point)


def test_a_grid_goes_back_through_a_chain_of_factors():
    result = exactly(before("h = Mul(s, a) r = Div(h, b)", a=8.0, b=-2.0))
    assert result.grid_after("Sin") == (pytest.approx(0.005), 155)


def test_an_offset_of_whole_steps_moves_the_zero_point():
    assert bounded(after("r = Add(p, b)", b=0.5), 1e-6).grid_after("Add") == (G[0], 75)


def test_a_large_offset_moves_the_range():
    text = "(float[2,3] x) => (float[2,3] y) { p = Pair(x, g) y = Add(p, b) }"
    low, high = bounded(graph(text, g=G, b=2.507), 0.0111).range_after("Add")
    assert low <= 0.507 and high >= 5.606


def test_a_vector_factor_gives_scales_along_its_axis():
    result = bounded(after("r = Mul(p, a)", a=[2.0, -0.5, 0.0]), 1e-6)
    scale, zero = result.grid_after("Mul")
    assert list(scale[:2]) == pytest.approx([0.04, 0.01]) and scale[2] > 0
    assert list(zero[:2]) == [100, 155]


@pytest.mark.parametrize("factor", [0.0, 1e-38, 3e38])
@pytest.mark.parametrize("make", [lambda a: after("r = Mul(p, a)", a=a), lambda a: before("r = Mul(s, a)", a=a)])
def test_no_factor_makes_a_scale_zero_or_infinite(make, factor):
    result = Structure(optimized(make(factor), target="generic", verify=False)[0])
    scales = [result.parameters(node)[0] for node in result.of("QuantizeLinear")]
    assert scales and all(0 < scale < np.inf for scale in scales)


def test_exact_takes_only_powers_of_two():
    assert not exactly(after("r = Mul(p, a)", a=0.3)).covers("Mul")


def test_a_factor_between_two_grids_leaves_no_float_op():
    text = "(float[2,3] x) => (float[2,3] y) { p = Pair(x, g) r = Mul(p, a) y = Pair(r, h) }"
    model = graph(text, g=G, a=3.0, h=grid(0.06, 100))
    result, _ = optimized(model, target="ort-cpu")
    assert "Mul" not in ops(result)
    assert largest_error(model, result, optimized=True) <= 1e-6


def test_an_epsilon_survives():
    text = "(float[2,3] x) => (float[2,3] y) { p = Pair(x, g) a = Abs(p) r = Add(a, e) y = Log(r) }"
    bounded(graph(text, g=grid(1.0, 128), e=1e-6), 1e-6)


def test_a_constant_is_rounded_to_even():
    text = "(float[1] x) => (float[3] y) { c = Concat<axis=0>(x, k) y = Pair(c, one) }"
    result = exactly(graph(text, k=[2.5, 3.5], one=grid(1.0, 0)))
    assert list(result.constants[result.producers[result.of("Concat")[0].input[1]].input[0]]) == [2, 4]


def test_the_report_names_each_hole_and_what_blocked_it():
    text = """(float[2,3] x) => (float[3,2] y) {
        p = Pair(x, g) [wave] s = Sin(p) [turn] t = Transpose(s) [again] y = Cos(t) }"""
    _, report = optimized(graph(text, g=G), target="generic")
    assert [(each.tensor, each.blocked_by) for each in report.holes] == [
        ("s", "wave"),
        ("t", "turn"),
        ("y", "again"),
    ]


def test_floats_that_only_compute_sizes_are_no_holes():
    text = """(float[1,1,H,2] x) => (float[1,1,?,?] y) {
        p = Pair(x, g) n = Shape(p) f = Cast<to=1>(n) m = Mul(f, factors) sizes = Cast<to=7>(m)
        y = Resize(p, , , sizes) }"""
    _, report = optimized(graph(text, g=G, factors=[1.0, 1, 2, 2]), target="generic")
    assert not report.holes


LEAKY = """(float[1,4,5,5] x) => (float[1,3,5,5] y) {{
    p = Pair(x, g) w = Weight(k, h) c = Conv(p, w, b) r = {} y = Pair(r, out) }}"""


@pytest.mark.parametrize("activation", ["LeakyRelu<alpha=0.125>(c)", "PRelu(c, slopes)"])
def test_a_leaky_relu_needs_no_grid_before_it(activation):
    grids = {"g": grid(2**-4, 128), "h": grid(2**-6, 0, np.int8), "out": grid(2**-5, 128)}
    slopes = np.reshape([0.125, -0.25, 0.0], (3, 1, 1))
    model = graph(LEAKY.format(activation), k=codes(3, 4, 1, 1), b=[0.5, -1.0, 0.25], slopes=slopes, **grids)
    result, report = optimized(model, target="ort-cpu")
    assert rewrites(report)["split-leaky-relu"] == 1 and not finding_codes(report) & {"no-output-grid"}
    assert runs_on_integers(result)
    assert largest_error(model, result, optimized=True, spread=3) == 0
