"""Whole models: plain float32, control flow, shape arithmetic, options and random graphs."""

import numpy as np
import onnx
import pytest
from graphs import SHARED, feeds, finding_codes, floats, graph, grid, optimized, run
from halves import decibels, factors, float32_ops, halved, stacked, tensors, weight, wide

import requant
from requant.support.errors import InputError

ONES = np.ones(8, np.float32)
PLAIN = """(float[4,8] x) => (float[4,8] y) {
    h = MatMul(x, w)  r = Relu(h)  m = MatMul(r, w)  s = Add(m, h)  y = LayerNormalization(s, ones) }"""


def test_a_float32_model_is_rescaled_from_samples():
    model = graph(PLAIN, w=floats(8, 8, spread=3), ones=ONES)
    inputs = feeds(model, spread=1e4)
    _, report = halved(model, inputs, samples=stacked(inputs))
    assert factors(report)
    assert not report.findings


def test_a_float32_model_that_fits_is_not_rescaled():
    model = graph(PLAIN, w=floats(8, 8), ones=ONES)
    assert not factors(halved(model, samples=stacked(feeds(model)))[1])


def test_without_samples_an_unbounded_model_stays_in_float32_with_a_warning():
    result, report = optimized(model := graph(PLAIN, w=floats(8, 8), ones=ONES), format="float16")
    assert "float16-unbounded" in finding_codes(report) and float32_ops(result).count("MatMul") == 2
    assert decibels(model, result, feeds(model, spread=1e6)) > 60


UNBOUNDED = {
    "power of an input": ("p = Mul(x, x)  f = Add(p, one)  u = Log(f)", 3000),
    "layer on an input": ("h = MatMul(x, w)  u = LayerNormalization(h, ones)", 1e5),
    "quotient of a pair": ("a = Pair(x, narrow)  m = Abs(a)  d = Add(m, tiny)  q = Div(one, d)  u = Log(q)", 0.1),
    "exponential of a pair": ("a = Pair(x, g)  e = Exp(a)  f = Add(e, one)  u = Log(f)", 12),
    "wide integers": ("n = Cast<to=7>(x)  c = Cast<to=1>(n)  u = LayerNormalization(c, ones)", 1e6),
}


@pytest.mark.parametrize(("nodes", "spread"), UNBOUNDED.values(), ids=UNBOUNDED)
def test_only_what_nothing_bounds_stays_in_float32(nodes, spread):
    text = f"(float[4,8] x) => (float[4,8] y) {{ {nodes}  b = Pair(u, g)  y = MatMul(b, w) }}"
    model = graph(text, g=wide(30), narrow=grid(0.1, 128), w=floats(8, 8), ones=ONES, one=1.0, tiny=1e-7)
    result, _ = optimized(model, format="float16")
    assert decibels(model, result, feeds(model, spread=spread)) > 50
    assert float32_ops(result).count("MatMul") == nodes.count("MatMul")


def test_attention_over_any_length_is_bounded_by_its_values():
    text = """(float[4,T] s, float[T,8] v) => (float[4,8] y) {
        a = Pair(s, g)  b = Pair(v, g)  p = Softmax(a)  y = MatMul(p, b) }"""
    halved(graph(text, g=wide(5)), [{"s": floats(4, 300), "v": floats(300, 8) + 2}])


def test_exact_is_refused():
    with pytest.raises(InputError, match="--exact"):
        requant.optimize(graph(PLAIN, w=floats(8, 8), ones=ONES), format="float16", exact=True)


def test_the_same_input_gives_the_same_bytes():
    model = graph(PLAIN, w=floats(8, 8, spread=1e5), ones=ONES)
    options = {"format": "float16", "samples": stacked(feeds(model)), "verify": False}
    assert len({requant.optimize(model, **options).model.SerializeToString() for _ in range(3)}) == 1


def test_sizes_that_are_computed_in_floats_stay_exact():
    text = """(float[1,1,1,N] x) => (float[1,1,1,M] y) {
        a = Pair(x, g)  n = Shape(a)  f = Cast<to=1>(n)  t = Mul(f, times)  sizes = Cast<to=7>(t)
        r = Resize(a, , , sizes)  y = Resize(r, , times) }"""
    model = graph(text, g=wide(5), times=np.float32([1, 1, 1, 3]))
    result, _ = halved(model, [{"x": floats(1, 1, 1, 2051)}])
    assert "Resize" not in float32_ops(result)


def test_rotary_angles_stay_in_float32():
    text = """(float[4,8] x, int64[4,1] at) => (float[4,8] y) {
        a = Pair(x, g)  p = Cast<to=1>(at)  angle = Mul(p, rate)  c = Cos(angle)  y = Mul(a, c) }"""
    model = graph(text, g=wide(5), rate=np.geomspace(1, 1e-3, 8))
    halved(model, [{"x": floats(4, 8), "at": np.array([[1], [4097], [30001], [70001]])}])


def test_the_bodies_of_control_flow_are_converted():
    text = """(float[4,8] x, bool which) => (float[4,8] y) {
        a = Pair(x, g)  w = Weight(c, gw)  h = MatMul(a, w)
        y = If(which) <
            then_branch = first () => (float[4,8] n) { n = LayerNormalization(h, ones) },
            else_branch = second () => (float[4,8] p) { m = MatMul(a, w)  s = Add(m, h)  p = Pair(s, gs) }> }"""
    model = graph(text, g=wide(5), gs=wide(1e6), ones=ONES, **weight(1000))
    for which in (True, False):
        result, _ = halved(model, [{"x": floats(4, 8), "which": np.array(which)}])
    branches = next(node for node in result.graph.node if node.op_type == "If").attribute
    assert all(branch.g.node[-1].op_type in ("Cast", "Mul") for branch in branches)


def test_an_unknown_op_gets_true_float32_values():
    text = "a = Pair(x, g)  w = Weight(c, gw)  h = MatMul(a, w)  t = com.microsoft.Trilu(h)  y = Add(t, h)"
    model = graph(f"(float[4,8] x) => (float[4,8] y) {{ {text} }}", g=wide(5), **weight(1000))
    result, report = optimized(model, format="float16", samples=stacked(feeds(model)))
    assert "not a standard op" in report.findings[0].notes[0]
    (want,), (got,) = run(model, feeds(model, 1))[0], run(result, feeds(model, 1))[0]
    assert np.abs(want - got).max() < 1e-2 * np.abs(want).max()


def random_model(seed):
    """A chain with skip connections, whose tensors differ in size by many powers of ten."""
    rng = np.random.default_rng(seed)
    lines, names, constants = ["v = Pair(x, gx)"], ["v"], {"gx": wide(5), "last": np.array([-1]), "two": 2.0}
    sizes = {"v": 1.0}
    for at in range(int(rng.integers(3, 12))):
        a, b, out, k = names[-1], str(rng.choice(names)), f"v{at}", f"k{at}"
        size = 10 ** rng.uniform(-6, 7)
        gain = size / sizes[a]
        rms = f"s{at} = Pow({a}, two)  m{at} = ReduceMean(s{at}, last)  e{at} = Add(m{at}, {k})  r{at} = Sqrt(e{at})"
        choices = [
            (f"{out} = MatMul({a}, {k})", floats(8, 8, spread=gain / 3, seed=at), size),
            (f"{out} = MatMul({a}, {k})", floats(8, 8, spread=gain / 3, seed=at), size),
            (f"{out} = Mul({a}, {k})", gain, size),
            (f"{out} = Div({a}, {k})", 1 / gain, size),
            (f"{out} = Add({a}, {k})", floats(8, spread=sizes[a], seed=at), sizes[a]),
            (f"{out} = Add({a}, {b})", 0.0, sizes[a] + sizes[b]),
            (f"{out} = Max({a}, {b})", 0.0, max(sizes[a], sizes[b])),
            (f"{out} = LeakyRelu<alpha=0.3>({a})", 0.0, sizes[a]),
            (f"{out} = Pair({a}, {k})", wide(sizes[a] * rng.uniform(2, 8)), sizes[a]),
            (f"{out} = Pair({a}, {k})", wide(sizes[a] * rng.uniform(2, 8)), sizes[a]),
            (f"{out} = LayerNormalization<epsilon={sizes[a] ** 2 / 10:e}>({a}, {k})", ONES * size, size),
            (f"{rms}  {out} = Div({a}, r{at})", sizes[a] ** 2 / 10, 1.0),
            (f"t{at} = Mul({a}, {k})  {out} = Tanh(t{at})", 0.5 / sizes[a], 0.5),
            (f"t{at} = Mul({a}, {b})  {out} = Mul(t{at}, {k})", gain / sizes[b], size),
        ]
        line, constants[k], sizes[out] = choices[rng.integers(len(choices))]
        lines.append(line)
        names.append(out)
    return graph(f"(float[4,8] x) => (float[4,8] {names[-1]}) {{ {'  '.join(lines)} }}", **constants)


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_keep_their_function(seed):
    model = random_model(seed)
    halved(model, at_least=45, samples=stacked(feeds(model)) if seed % 2 else None)


@pytest.mark.skipif(not SHARED.is_dir(), reason="no real networks")
def test_a_real_8_bit_network_keeps_its_pairs():
    model = onnx.load(SHARED / "models" / "ortq_micro_kws_qdq.onnx")
    result, report = optimized(model, format="float16")
    assert report.verification.status == "passed"
    assert not {"Conv", "Gemm", "MatMul"} & set(float32_ops(result))
    assert decibels(model, result, feeds(model, 1)) > 20


@pytest.mark.parametrize("samples", [False, True])
def test_a_clip_at_the_ends_of_float32_tells_no_size(samples):
    text = "(float[4,8] x) => (float[4,8] y) { h = MatMul(x, w)  c = Clip(h, low, high)  y = MatMul(c, w) }"
    model = graph(text, w=floats(8, 8), low=np.finfo(np.float32).min, high=np.finfo(np.float32).max)
    result, report = optimized(model, format="float16", samples=stacked(feeds(model)) if samples else None)
    assert not factors(report) and decibels(model, result, feeds(model)) >= 50
    assert float32_ops(result) == ([] if samples else ["MatMul", "Clip", "MatMul"])


@pytest.mark.parametrize("seed", range(10))
def test_no_tensor_passes_a_lowered_limit(seed):
    model = random_model(seed)
    result, _ = halved(model, at_least=45, float16_limit=1000, samples=stacked(feeds(model)))
    arrays = [array for array in tensors(result, feeds(model)[0]).values() if array.dtype == np.float16]
    assert max(np.abs(array).max() for array in arrays if array.ndim) <= 1000
