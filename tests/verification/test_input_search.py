"""Models that run only on certain sizes or values are verified without samples."""

import numpy as np
import pytest
from graphs import codes, floats, graph, grid, largest_error, optimized

import requant
from requant.frontend.opening import open_model
from requant.samples.samples import Samples
from requant.verification.reference import Reference

G = grid(0.03, 128)


def model_of(inputs, nodes, rank=None, **constants):
    """`a` is the rounded input `x`, and the nodes end in `b`."""
    output = "float[]" if rank is None else f"float[{','.join('?' * rank)}]"
    return graph(f"({inputs}) => ({output} y) {{ a = Pair(x, g)  {nodes}  y = Pair(b, g) }}", g=G, **constants)


def verified_feeds(model):
    """The inputs on which a model's result passes, and is right by the test's own run."""
    result = requant.optimize(model)
    assert result.report.verification.passed
    cases = Reference.of(open_model(model), None).cases
    feeds = cases.feeds[: cases.typical]
    assert all(output.size for case in cases.all[: cases.typical] for output in case.outputs)
    assert largest_error(model, result.model, feeds) <= 0.061
    return feeds


def weight(*shape):
    return floats(*shape, spread=0.1)


@pytest.mark.parametrize("window", [400, 2048, 30_001])
def test_an_input_grows_to_several_windows(window):
    feeds = verified_feeds(model_of("float[1,1,t] x", "b = Conv<strides=[160]>(a, w)", w=weight(2, 1, window)))
    assert feeds[0]["x"].shape[2] >= window + 160


def test_a_window_is_found_behind_a_slice_and_a_fourier_transform():
    nodes = """s = Slice(a, start, end, axis)  f = STFT(s, step, , frame)  p = ReduceL2<keepdims=0>(f, last)
        t = Transpose<perm=[0,2,1]>(p)  b = Conv(t, w)"""
    constants = {"start": [1], "end": [2**62], "axis": [1], "step": 160, "frame": 400, "last": [3]}
    feeds = verified_feeds(model_of("float[n,t,1] x", nodes, w=weight(2, 201, 9) / 100, **constants))
    assert feeds[0]["x"].shape[1] > 400 + 8 * 160


def test_sizes_are_multiples_of_an_odd_stride():
    nodes = "p = MaxPool<kernel_shape=[7,5], strides=[7,5]>(a)  r = Resize(p, , k)  b = Concat<axis=1>(r, a)"
    feeds = verified_feeds(model_of("float[n,2,h,w] x", nodes, k=[1.0, 1, 7, 5]))
    shapes = {feed["x"].shape for feed in feeds}
    assert len(shapes) == 2 and all(h % 7 == 0 and w % 5 == 0 for _, _, h, w in shapes)


@pytest.mark.parametrize("pool", ["AveragePool", "MaxPool"])
def test_a_pool_with_ceil_mode_may_overhang_its_input(pool):
    nodes = f"b = {pool}<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(a)"
    feeds = verified_feeds(model_of("float[1,2,1,w] x", nodes))
    assert feeds[0]["x"].shape[2] == 1


@pytest.mark.parametrize("shape", ["[n,c,h,w]", "[?,?,?,?]", "[any,any,any,any]", "[]"])
def test_weights_fix_the_channels_and_the_area(shape):
    nodes = "c = Conv<strides=[2,2]>(a, k)  f = Flatten(c)  b = MatMul(f, m)"
    feeds = verified_feeds(model_of(f"float{shape} x", nodes, k=weight(4, 3, 2, 2), m=weight(4 * 14 * 14, 5)))
    assert feeds[0]["x"].shape[1] == 3


def test_unnamed_sizes_in_one_place_may_differ():
    nodes = "p = MatMul(a, w)  q = MatMul(u, v)  b = Add(p, q)"
    feeds = verified_feeds(model_of("float[?,?] x, float[?,?] u", nodes, w=weight(5, 4), v=weight(7, 4)))
    assert (feeds[0]["x"].shape[1], feeds[0]["u"].shape[1]) == (5, 7)


def test_one_input_is_a_fraction_of_another():
    nodes = "p = AveragePool<kernel_shape=[4], strides=[4]>(a)  b = Concat<axis=1>(p, u)"
    feeds = verified_feeds(model_of("float[1,2,t] x, float[1,2,frames] u", nodes))
    assert all(feed["x"].shape[2] // 4 == feed["u"].shape[2] > 1 for feed in feeds)


def test_a_reshape_fixes_the_batch():
    feeds = verified_feeds(model_of("float[n,10] x", "b = Reshape(a, shape)", shape=[6, 2, 5]))
    assert feeds[0]["x"].shape == (6, 10)


def test_an_input_that_gives_empty_outputs_grows():
    model = model_of("float[1,t] x", "b = Slice(a, start, end, axis)", start=[300], end=[2**62], axis=[1])
    assert verified_feeds(model)[0]["x"].shape[1] > 300


def test_the_states_of_an_lstm_follow_from_its_weights():
    model = model_of(
        "float[t,n,f] x, float[?,?,?] h",
        "b = LSTM<hidden_size=6>(a, w, r, , , h, h)",
        w=weight(1, 24, 5),
        r=weight(1, 24, 6),
    )
    assert verified_feeds(model)[0]["h"].shape[::2] == (1, 6)


def test_a_length_input_matches_its_sequence():
    nodes = """longest = ReduceMax<keepdims=0>(n)  r = Range(zero, longest, one)  f = Cast<to=1>(r)
        u = Unsqueeze(f, first)  b = Concat<axis=0>(a, u)"""
    feeds = verified_feeds(model_of("float[batch,t] x, int64[batch] n", nodes, zero=0, one=1, first=[0]))
    assert all((feed["n"] == feed["x"].shape[1]).all() and feed["x"].shape[1] > 1 for feed in feeds)


def test_a_length_that_makes_a_mask_is_whole_and_then_shorter():
    nodes = """s = Shape<start=1>(x)  t = Squeeze(s)  r = Range(zero, t, one)  row = Unsqueeze(r, first)
        column = Unsqueeze(n, last)  real = Less(row, column)  f = Cast<to=1>(real)  b = Mul(a, f)"""
    model = model_of("float[batch,t] x, int64[batch] n", nodes, zero=0, one=1, first=[0], last=[1])
    assert all((feed["n"] == feed["x"].shape[1]).all() for feed in verified_feeds(model))
    assert any(
        1 < feed["n"].max(initial=0) < feed["x"].shape[1] for feed in Reference.of(open_model(model), None).cases.feeds
    )


@pytest.mark.parametrize(
    ("inputs", "nodes"),
    [
        ("int64[2] n", "b = Reshape(a, n)"),
        ("int64[2] n", "b, rest = Split<axis=1>(a, n)"),
        ("int64[1,1] n", "first = ReduceMax(a, zero)  b = GatherElements(first, n)"),
        ("float[2] n", "b = Resize(a, , n)"),
        ("int64[1] n", "frame = Div(n, thousands)  s = Concat<axis=0>(rest, frame)  b = Reshape(a, s)"),
    ],
    ids=["shape", "split", "index", "factor", "rate"],
)
def test_inputs_that_steer_the_model_get_values_that_run(inputs, nodes):
    nodes = nodes.replace("b, rest", "b, other")
    verified_feeds(model_of(f"float[4,16] x, {inputs}", nodes, zero=[0], thousands=[2000], rest=[-1]))


def test_a_rate_is_one_that_the_model_tests_for():
    nodes = "known = Equal(rate, wanted)  s = Where(known, good, bad)  b = Reshape(a, s)"
    model = model_of("float[4,16] x, int64 rate", nodes, wanted=22_050, good=[8, 8], bad=[7, 7])
    assert verified_feeds(model)[0]["rate"] == 22_050


def test_a_loss_is_mended_on_a_long_window():
    text = """(float[1,1,t] x) => (float[1,8,?] y) { a = Pair(x, g)  big = Weight(w, wide)  small = Weight(w, narrow)
        p = Conv<strides=[100]>(a, big)  boxes = Pair(p, coarse)  q = Conv<strides=[100]>(a, small)  r = Pair(q, wide)
        s = Sigmoid(r)  scores = Pair(s, fine)  y = Concat<axis=1>(boxes, scores) }"""
    steps = {"g": 0.03, "wide": 0.1, "narrow": 0.002, "coarse": 4.0}
    grids = {name: grid(step, 0, np.int8) for name, step in steps.items()}
    model = graph(text, w=codes(4, 1, 500), fine=grid(1 / 256, -128, np.int8), **grids)
    _, report = optimized(model, target="tflite")
    assert report.verification.passed and "backed-off" in {finding.code for finding in report.findings}


def failing_model():
    return model_of("float[1,t] x", "i = ArgMax<axis=1>(a)  j = Add(i, far)  b = GatherElements(a, j)", far=9)


def test_a_node_that_no_input_suits_is_left_as_it_is_and_the_rest_is_verified():
    result = requant.optimize(failing_model())
    assert result.report.verification.passed and "GatherElements" in result.report.verification.notes[0]
    producers = {name: node.op_type for node in result.model.graph.node for name in node.output}
    gather = next(node for node in result.model.graph.node if node.op_type == "GatherElements")
    assert producers[gather.input[0]] == "DequantizeLinear"


def test_samples_on_which_a_node_fails_name_the_cause():
    model = open_model(failing_model())
    error = Reference.of(model, Samples({"x": floats(1, 5)}, model)).error
    assert "GatherElements" in error.message
