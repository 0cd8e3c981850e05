"""Ops on shapes, indices and masks, and the float ops that have no case of their own."""

import numpy as np
import onnx
import pytest
from flat_cases import convert, ints
from graphs import floats, graph, grid, run

from requant.backends.tflite.runtimes import litert

pytest.importorskip("ai_edge_litert")

CONSTANTS = {"zero": np.int64(0), "one": np.int64(1), "two": np.int64(2), "last": ints(-1), "half": 0.5}
CONSTANTS |= {"four": np.int64(4), "pair": ints(2), "inner": ints(1, 2), "crop": ints(-1, 0, 1, 0, 0, -1)}
CONSTANTS |= {"levels": np.float32([-1, 3]), "cube": 3.0}
ROWS = "s = Shape(a) n = Gather(s, zero)"


@pytest.mark.parametrize(
    "nodes",
    [
        "y = ArgMax<axis=1>(a)",
        "t = Transpose<perm=[2,0,1]>(a) y = ArgMin<axis=-1, keepdims=0>(t)",
        f"{ROWS} r = Range(zero, n, one) m = Mod(r, two) d = Div(r, two) y = Add(m, d)",
        "s = Shape(a) f = ConstantOfShape<value=float[1] {2.0}>(s) y = Mul(f, a)",
        "s = Shape(a) m = ReduceMax(a, last) y = Expand(m, s)",
        "y = Gather(a, last)",
        "p = Less(a, half) q = GreaterOrEqual(x, half) n = Not(q) b = And(p, n) o = Or(b, q) y = Xor(o, p)",
        "i = Cast<to=7>(a) e = Equal(i, one) w = Where(e, two, i) y = CastLike(w, a)",
        "m = ReduceMax<keepdims=0>(a) h = Mul(m, half) y = Clip(a, half, h)",
        "s = Sum(a, x, a) y = Mean(s, x)",
        "p = ReduceProd(a, last) l = ReduceL1(a, last) q = ReduceSumSquare(a, last) y = Concat<axis=1>(p, l, q)",
        "c = Ceil(x) r = Round(x) s = Sign(x) o = Cos(x) w = Swish(x) y = Concat<axis=0>(c, r, s, o, w)",
        "e = Exp(x) l = Log(e) r = Reciprocal(e) p = Pow(e, x) y = Concat<axis=2>(l, r, p)",
        "d = Dropout(a) y = RMSNormalization(d, gain)",
        "d, y = Dropout(a)",
        "y = ArgMax<axis=2, select_last_index=1>(coarse)",
        "v, y = TopK(coarse, pair)",
        "v, y = TopK<axis=1, largest=0>(coarse, pair)",
        "v, i = TopK<axis=1>(coarse, pair) y = GatherElements<axis=1>(x, i)",
        "v, i = TopK(a, pair) n = Sub(i, four) y = ScatterElements<axis=2>(x, n, v)",
        'v, i = TopK(a, pair) m = Div(i, two) y = ScatterElements<axis=2, reduction="add">(x, m, v)',
        "i = ArgMax<axis=2>(a) y = GatherND<batch_dims=2>(x, i)",
        "i = ArgMin<axis=1, keepdims=0>(a) n = Sub(i, one) y = OneHot<axis=1>(n, two, levels)",
        "i = ArgMax<axis=1, keepdims=0>(a) m = ReduceMax<keepdims=0>(i, last) "
        "n = Add(m, one) y = ReverseSequence<batch_axis=0, time_axis=1>(a, n)",
        "y = NonZero(coarse)",
        "m = ReduceMax<keepdims=0>(a, inner) k = Greater(m, half) y = Compress<axis=0>(a, k)",
        "y = Hardmax<axis=1>(coarse)",
        "y = Trilu(a)",
        "y = Size(a)",
        "p = Pad(a, crop) y = Relu(p)",
        'y = Einsum<equation="bij,bkj->bik">(a, x)',
        'y = Einsum<equation="bij,ckj->cibk">(a, x)',
        'y = Einsum<equation="...j,...j,...k">(a, x, x)',
        'p = Einsum<equation="bij,bkj->bik">(a, x) y = Einsum<equation="bii->b">(p)',
        'm = ReduceMax(a, last) y = Einsum<equation="bij,bij->jb">(m, x)',
        "l = ReduceLogSumExp<keepdims=0>(x, last) e = Exp(x) s = ReduceLogSum<keepdims=0>(e, last) y = Add(l, s)",
        "y = LpPool<kernel_shape=[2], p=3>(x)",
        "n, y = LayerNormalization(a, gain)",
        "t = Tanh(x) p = Asin(t) q = Acos(t) r = Atan(x) s = Tan(t) y = Concat<axis=0>(p, q, r, s)",
        "c = Cosh(x) p = Sinh(x) q = Asinh(x) e = Add(c, half) r = Acosh(e) y = Concat<axis=0>(c, p, q, r)",
        "s = Softsign(x) p = Atanh(s) q = Celu<alpha=2.0>(x) r = Shrink<bias=0.2>(x) t = ThresholdedRelu(x) "
        "y = Concat<axis=0>(p, q, r, t)",
        "l = Log(coarse) p = IsNaN(l) q = IsInf<detect_positive=0>(l) y = Concat<axis=0>(p, q)",
        "y = Mod<fmod=1>(x, half)",
        "i = Cast<to=7>(coarse) y = Pow(i, cube)",
    ],
)
def test_with_any_batch(nodes):
    text = f"(float[N,3,4] x) => (y) {{ a = Pair(x, g) coarse = Pair(x, h) {nodes} }}"
    model = graph(text, opset=24, g=grid(0.03, 0, np.int8), h=grid(1.0, 128), gain=floats(4), **CONSTANTS)
    model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    inputs = [{"x": floats(batch, 3, 4)} for batch in (5, 2)]
    gots = litert.run(convert(model)[0].model, [[feed["x"]] for feed in inputs])
    for (want,), (got,) in zip(run(model, inputs), gots, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize("count", ["40", "N"])
@pytest.mark.parametrize(("centered", "overlap"), [(0, 0.25), (1, 0.5), (0, 0.0)])
def test_non_max_suppression_with_ties_and_flat_boxes(centered, overlap, count):
    model = graph(
        f"""(float[2,{count},4] boxes, float[2,3,{count}] scores) => (int64[?,3] y) {{
            b = Pair(boxes, g) s = Pair(scores, g)
            y = NonMaxSuppression<center_point_box={centered}>(b, s, most, overlap, least) }}""",
        g=grid(0.5),
        most=ints(30),
        overlap=np.float32([overlap]),
        least=np.float32([0.5]),
    )
    inputs = [
        {"boxes": abs(floats(2, 40, 4, seed=n)) * 2, "scores": abs(floats(2, 3, 40, seed=n)) * n} for n in range(3)
    ]
    gots = litert.run(convert(model)[0].model, [list(feed.values()) for feed in inputs])
    for (want,), (got,) in zip(run(model, inputs), gots, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
    assert len(gots[0][0]) == 0 < len(gots[1][0])


@pytest.mark.parametrize("rows", ["8", "N"])
@pytest.mark.parametrize(("shape", "picks"), [("[4]", [-1, 0, -8, 7]), ("", -3)])
def test_gather_counts_a_negative_index_from_the_end(rows, shape, picks):
    text = f"""(float[{rows},16] x, int64{shape} at) => (float[{"4," * bool(shape)}16] y) {{
        a = Pair(x, g)   r = Gather(a, at)   y = Pair(r, g) }}"""
    model, feed = graph(text, g=grid(0.03, 0, np.int8)), {"x": floats(8, 16), "at": np.array(picks, np.int64)}
    (got,) = litert.run(convert(model)[0].model, [list(feed.values())])[0]
    np.testing.assert_allclose(got, run(model, [feed])[0][0], atol=1e-6)
