"""Attention masks that are filled with the lowest float32."""

import numpy as np
import pytest
from graphs import floats, graph, grid, rewrites
from halves import float32_ops, halved, stacked, wide

LOWEST = np.finfo(np.float32).min
KEPT = np.array([[1, 1, 0, 0], [0, 1, 1, 1], [1, 0, 1, 0], [0, 0, 0, 0]])
INVERTED = "f = Cast<to=1>(keep)  i = Sub(one, f)"


def attention(text, fill=LOWEST, spread=1.0, **constants):
    head = "(float[4,4] x, int64[4,4] keep) => (float[4,4] y)"
    causal = np.triu(np.full((4, 4), fill, np.float32), 1)
    given = {"g": wide(5), "w": floats(4, 4, spread=spread), "one": 1.0, "zero": 0.0, "causal": causal, **constants}
    return graph(
        f"{head} {{ a = Pair(x, g)  l = MatMul(a, w)  {text}  y = Softmax(s) }}", fill=np.float32(fill), **given
    )


def inputs(kept=KEPT):
    return [{"x": floats(4, 4, seed=seed), "keep": kept} for seed in range(4)]


@pytest.mark.parametrize("fill", [LOWEST, -1e9])
@pytest.mark.parametrize(
    "text",
    [
        "s = Add(l, causal)",
        f"{INVERTED}  m = Mul(i, fill)  s = Add(l, m)",
        "b = Cast<to=9>(keep)  s = Where(b, l, fill)",
        "b = Cast<to=9>(keep)  m = Where(b, zero, fill)  t = Transpose(m)  u = Transpose(t)  s = Add(u, l)",
    ],
)
def test_a_mask_gets_a_fill_that_fits_even_for_a_row_that_is_all_masked(text, fill):
    result, report = halved(attention(text, fill), inputs(), samples=stacked(inputs()) if fill == LOWEST else None)
    assert rewrites(report)["shrink-mask"] == 1
    assert float32_ops(result) == ["Clip"]  # of the input, before it is cast


def test_two_masks_can_be_summed():
    kept = np.array([[1, 0, 1, 0]] * 4)
    result, _ = halved(attention(f"{INVERTED}  m = Mul(i, fill)  t = Add(m, causal)  s = Add(l, t)"), inputs(kept))
    assert float32_ops(result) == ["Clip"]


def test_a_mask_that_is_built_at_run_time():
    text = f"n = Shape(keep)  m = ConstantOfShape<value = float[1] {{{LOWEST}}}>(n)  t = Trilu(m, k)  s = Add(l, t)"
    model = attention(text, k=np.array(1))
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "rows"
    assert float32_ops(halved(model, inputs(), samples=stacked(inputs()))[0]) == ["Clip"]


@pytest.mark.parametrize("samples", [False, True])
def test_the_fill_outweighs_large_logits(samples):
    halved(attention("s = Add(l, causal)", spread=1e5), inputs(), samples=stacked(inputs()) if samples else None)


def test_a_fill_that_dequantizes_to_minus_infinity():
    """Zero times it is NaN, which the pair turns into its lowest code."""
    text = f"{INVERTED}  inf = Weight(code, gf)  m = Mul(i, inf)  p = Pair(m, gm)  s = Add(l, p)"
    constants = {"code": np.uint16(0), "gf": grid(5.2e33, 65535, np.uint16), "gm": grid(1, 0, np.uint16)}
    halved(attention(text, **constants), inputs())


def test_a_huge_constant_that_is_no_mask_keeps_its_value():
    text = "(float[4,4] x) => (float[4,4] y) { a = Pair(x, g)  m = Mul(a, k)  y = MatMul(m, w) }"
    _, report = halved(graph(text, g=wide(5), k=-1e9, w=floats(4, 4)))
    assert "shrink-mask" not in rewrites(report)


def test_a_mask_that_is_not_understood_makes_an_island():
    result, report = halved(attention("t = Add(l, causal)  s = Div(t, k)", k=3.0), inputs())
    assert "shrink-mask" not in rewrites(report)
    assert {"Add", "Div", "Softmax"} <= set(float32_ops(result))
    assert [finding.code for finding in report.findings] == ["float32-island"]


def test_a_mask_with_a_16_bit_pair_of_its_own():
    text = f"{INVERTED}  m = Mul(i, fill)  p = Pair(m, gm)  s = Add(l, p)"
    result, _ = halved(attention(text, -1e30, gm=grid(1e30 / 65535, 65535, np.uint16)), inputs())
    assert "Softmax" not in float32_ops(result)


def test_a_mask_that_the_caller_feeds():
    text = "(float[4,4] x, float[4,4] mask) => (float[4,4] y) { l = MatMul(x, w)  s = Add(l, mask)  y = Softmax(s) }"
    fed = [{"x": feed["x"], "mask": np.where(KEPT, 0, LOWEST).astype(np.float32)} for feed in inputs()]
    halved(graph(text, w=floats(4, 4)), fed, samples=stacked(fed))
