"""Only proved shapes are facts."""

import numpy as np
import pytest
from graphs import codes, floats, graph, grid, largest_error, optimized

import requant
from requant.frontend.opening import open_model
from requant.graph import shapes
from requant.graph.names import values_by_name
from requant.graph.nodes import dims

G, W = grid(0.03, 128), grid(0.01, 0, np.int8)
LIMITS = {"first": np.int64([0]), "end": np.int64([16]), "axis": np.int64([2])}
MEAN = """(float[1,4,t] x) => (float[1,4,1] y) { d = Pair(x, g)  cut = Slice(d, first, end, axis)
    n = Shape<start = 2>(cut)  count = Cast<to = 1>(n)  sum = ReduceSum(cut, axis)  y = Div(sum, count) }"""


def is_right_at_every_length(model, result):
    return largest_error(model, result, [{"x": floats(1, 4, length) + 1} for length in (5, 16, 40)]) == 0


def test_a_slice_may_be_shorter_than_its_end():
    model = graph(MEAN, g=G, **LIMITS)
    assert is_right_at_every_length(model, optimized(model, target="generic", exact=True, verify=False)[0])


def test_a_shape_that_a_run_contradicts_is_forgotten(monkeypatch):
    monkeypatch.setattr(shapes, "_guessed_axes", lambda *arguments: [])
    result, report = optimized(model := graph(MEAN, g=G, **LIMITS), target="generic", exact=True)
    assert [(finding.code, finding.node) for finding in report.findings] == [("unknown-shape", "Slice_cut")]
    assert is_right_at_every_length(model, result)


@pytest.mark.parametrize(
    "body",
    [
        "y = Squeeze(x)",
        """y = If(flag) <then_branch = a () => (float[] p) { p = Reshape(x, sizes) },
        else_branch = b () => (float[] q) { q = Identity(x) }>""",
    ],
)
def test_a_rank_that_depends_on_the_input_is_unknown(body):
    model = open_model(graph(f"(float[n,3] x, bool flag, int64[k] sizes) => (float[] y) {{ {body} }}"))
    assert model.graph.outputs[0].shape is None


def test_a_same_conv_transpose_with_a_short_kernel_keeps_the_size_that_it_runs_at():
    text = """(float[1,4,4] x) => (float[1,4] y) { d = Pair(x, g)  w = Weight(k, h)
        c = ConvTranspose<auto_pad = "SAME_UPPER", strides = [2]>(d, w)  e = Pair(c, g)  y = MatMul(e, v) }"""
    model = graph(text.replace("[1,4] y", "[] y"), g=G, h=W, k=codes(4, 4, 1), v=floats(7))
    assert dims(values_by_name(open_model(model))["c"]) == [1, 4, None]


def test_one_node_that_inference_rejects_is_named_and_the_others_keep_their_shapes():
    text = "(float[2,3] x, bool flag) => (float[] bad, float[2,3] y) { bad = MatMul(x, x)  y = Pair(x, g) }"
    model = open_model(graph(text, g=G))
    assert list(shapes.shape_doubts(model)) == ["MatMul_bad"] and dims(values_by_name(model)["y_q"]) == [2, 3]


def test_a_loop_state_that_grows_has_no_fixed_size():
    text = """(float[1,4] x) => (float[1,12] state, float[1,4] y) { d = Pair(x, g)
        state, y = Loop(trips, always, d, d) <body = b (int64 i, bool go, float[1,4] s, float[1,4] a) =>
            (bool on, float[1,?] grown, float[1,4] sum) { on = Identity(go)  grown = Concat<axis = 1>(s, d)
            n = Shape<start = 1>(s)  f = Cast<to = 1>(n)  sum = Add(a, f) }> }"""
    model = graph(text, g=G, trips=np.int64(2), always=np.array(True))
    model.graph.node[2].attribute[0].g.input[2].type.tensor_type.ClearField("shape")
    assert largest_error(model, requant.optimize(model, verify=False).model) == 0
