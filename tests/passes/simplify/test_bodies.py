"""Grids enter and leave the bodies of If, Loop and Scan."""

import numpy as np
import pytest
from graphs import floats, graph, grid, optimized, rewrites
from structure import exactly

GRIDS = {"g": grid(0.02, 128), "h": grid(0.3, 100), "rows": grid([0.01, 0.02, 0.03], [1, 128, 200])}
BRANCHES = [{"x": floats(2, 3, spread=2), "c": np.array(c)} for c in (True, False)]
TRIPS = [{"x": floats(2, 3, spread=2), "v": floats(2, 3, seed=1), "n": np.array(n)} for n in (0, 1, 3)]


def branching(before, then, otherwise, after):
    text = f"""(float[2,3] x, bool c) => (float[2,3] y) {{ {before}
        r = If(c) <then_branch = t () => (float[2,3] a) {{ {then} }},
                   else_branch = e () => (float[2,3] b) {{ {otherwise} }}>
        {after} }}"""
    return graph(text, **GRIDS)


def looping(before, step, after, **constants):
    text = f"""(float[2,3] x, float[2,3] v, int64 n) => (float[2,3] y) {{ {before}
        last = Loop(n, , first) <body = b (int64 i, bool go, float[2,3] state) => (bool again, float[2,3] next) {{
            again = Identity(go)
            {step} }}>
        {after} }}"""
    return graph(text, **GRIDS, **constants)


@pytest.mark.parametrize("pair", ["Pair(x, g)", "Pair<axis=1>(x, rows)"])
def test_a_grid_enters_both_branches_and_leaves_them(pair):
    result = exactly(branching(f"p = {pair}", "a = Relu(p)", "b = Trilu(p)", "y = Sin(r)"), BRANCHES)
    assert result.covers("Trilu")
    assert result.is_dequantized(result.of("Sin")[0].input[0])


def test_branches_on_two_grids_give_none():
    result = exactly(branching("", "a = Pair(x, g)", "b = Pair(x, h)", "y = Sin(r)"), BRANCHES)
    assert not result.is_dequantized(result.of("Sin")[0].input[0])


def test_a_grid_after_an_if_reaches_back_through_its_branches():
    result = exactly(branching("s = Sin(x)", "a = Trilu(s)", "b = Cos(x)", "y = Pair(r, g)"), BRANCHES)
    assert result.covers("Trilu")
    assert result.grid_after("Cos") == result.grid_after("Sin") == GRIDS["g"]


def test_a_state_that_only_moves_stays_on_its_first_grid():
    model = looping("first = Pair(x, g) p = Pair(v, g)", "t = Trilu(state) next = Max(t, p)", "y = Sin(last)")
    result = exactly(model, TRIPS)
    assert result.covers("Trilu") and result.covers("Max")
    assert result.grid_before("Sin") == GRIDS["g"]


def test_a_state_that_starts_at_zero_takes_the_grid_of_its_next_value():
    step = "t = Trilu(state) s = Add(t, x) next = Pair(s, g)"
    result = exactly(looping("", step, "y = Sin(last)", first=np.zeros((2, 3))), TRIPS)
    assert result.covers("Trilu")


@pytest.mark.parametrize(
    ("first", "step"),
    [
        ("first = Pair(x, g)", "t = Trilu(state) next = Add(t, v)"),
        ("first = Cos(x)", "t = Trilu(state) s = Add(t, v) next = Pair(s, g)"),
        ("first = Pair(x, h)", "t = Trilu(state) s = Add(t, v) next = Pair(s, g)"),
    ],
)
def test_a_state_has_no_grid_unless_every_trip_keeps_it(first, step):
    result = exactly(looping(first, step, "y = Sin(last)"), TRIPS)
    assert not result.is_dequantized(result.of("Trilu")[0].input[0])
    assert not result.is_dequantized(result.of("Sin")[0].input[0])


def test_a_grid_after_a_loop_reaches_back_through_a_state_that_only_moves():
    result = exactly(looping("first = Cos(x)", "s = Sin(v) next = Max(state, s)", "y = Pair(last, g)"), TRIPS)
    assert result.covers("Max")
    assert result.grid_after("Cos") == GRIDS["g"]


def test_a_grid_after_a_loop_does_not_round_a_running_sum():
    result = exactly(looping("first = Cos(x)", "next = Add(state, v)", "y = Pair(last, h)"), TRIPS)
    assert not result.is_quantized(result.of("Add")[0].output[0])


def test_a_state_that_is_also_stacked_keeps_its_unrounded_values():
    text = """(float[2,3] x, float[2,3] v, int64 n) => (float[2,3] y, float[?,2,3] all) {
        last, all = Loop(n, , x) <body = b (int64 i, bool go, float[2,3] s) => (bool g2, float[2,3] m, float[2,3] o) {
            g2 = Identity(go) m = Max(s, v) o = Identity(m) }>
        y = Pair(last, h) }"""
    assert not exactly(graph(text, **GRIDS), TRIPS[1:]).covers("Max")


SCAN = """(float[3,4] x) => (float[4,3] y) {{ {}
    r = Scan(p) <num_scan_inputs = 1, scan_input_axes = [1], body = b (float[3] row) => (float[3] out) {{
        out = Relu(row) }}>
    {} }}"""


def test_a_per_axis_grid_follows_its_axis_through_a_scan():
    result = exactly(graph(SCAN.format("p = Pair<axis=0>(x, rows)", "y = Sin(r)"), **GRIDS))
    assert np.array_equal(result.grid_before("Sin")[0], GRIDS["rows"][0])


def test_a_per_axis_grid_goes_back_through_a_scan():
    result = exactly(graph(SCAN.format("p = Sin(x)", "y = Pair<axis=1>(r, rows)"), **GRIDS))
    assert np.array_equal(result.grid_after("Sin")[0], GRIDS["rows"][0])


def test_scales_along_the_scanned_axis_stay_outside():
    model = graph(SCAN.format("p = Pair<axis=1>(x, four)", "y = Sin(r)"), four=grid([0.1, 0.2, 0.3, 0.4], 128))
    assert not exactly(model).covers("Relu")


def test_a_second_run_adds_nothing_to_a_loop():
    model = looping("first = Pair(x, g) p = Pair(v, g)", "t = Trilu(state) next = Max(t, p)", "y = Sin(last)")
    once, _ = optimized(model, target="generic", exact=True)
    _, report = optimized(once, target="generic", exact=True)
    assert not rewrites(report)
