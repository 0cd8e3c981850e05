"""Ops on shapes, indices and masks, and the float ops that have no case of their own."""

import numpy as np
import onnx
import pytest
from flat_cases import convert, ints
from graphs import floats, graph, grid, run

from requant.runtimes import litert

pytest.importorskip("ai_edge_litert")

CONSTANTS = {"zero": np.int64(0), "one": np.int64(1), "two": np.int64(2), "last": ints(-1), "half": 0.5}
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
    ],
)
def test_with_any_batch(nodes):
    text = f"(float[N,3,4] x) => (y) {{ a = Pair(x, g) {nodes} }}"
    model = graph(text, opset=24, g=grid(0.03, 0, np.int8), gain=floats(4), **CONSTANTS)
    model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    inputs = [{"x": floats(batch, 3, 4)} for batch in (5, 2)]
    gots = litert.run(convert(model)[0].model, [[feed["x"]] for feed in inputs])
    for (want,), (got,) in zip(run(model, inputs), gots, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, strict=True)
