"""Grids reach ops whose constants, shapes or neighbours do not line up with them."""

import numpy as np
import pytest
from graphs import feeds, floats, graph, grid, largest_error, ops, optimized, run

CHANNELS = grid([0.01, 0.02, 0.03], [100, 128, 140])


def is_covered(model, op):
    """Whether the op's float operands come from DQ, and its result goes to Q alone."""
    nodes = model.graph.node
    node = next(node for node in nodes if node.op_type == op)
    dequantized = {other.output[0] for other in nodes if other.op_type == "DequantizeLinear"}
    data = {"Where": node.input[1:], "Concat": node.input, "Max": node.input}.get(op, node.input[:1])
    after = {other.op_type for other in nodes if node.output[0] in other.input}
    return set(data) <= dequantized and after == {"QuantizeLinear"}


@pytest.mark.parametrize(
    ("op", "before", "after", "body", "k"),
    [
        ("Where", "N,3", "N,3", "a = Sin(x) c = Less(x, a) t = Where(c, a, k) y = Pair(t, g)", -1e9),
        ("Max", "N,3", "N,3", "a = Sin(x) t = Max(a, k) y = Pair(t, g)", 0.317),
        ("Where", "N,3", "N,3", "a = Pair(x, g) c = Less(x, k) t = Where(c, a, k) y = Sin(t)", 0.0),
        ("Concat", "2,3", "3,3", "a = Pair(x, g) t = Concat<axis=0>(a, k) y = Sin(t)", np.zeros((1, 3))),
        ("Concat", "2,3", "2,4", "a = Pair(x, g) t = Concat<axis=1>(a, k) y = Sin(t)", np.zeros((2, 1))),
        ("Gather", "N,3", "N", "a = Pair(x, g) t = Gather<axis=1>(a, k) y = Sin(t)", -1),
        ("Reshape", "N,3,H,W", "N,3,P", "a = Pair(x, g) t = Reshape(a, k) y = Sin(t)", [0, 0, -1]),
        ("Abs", "N,3", "N,3", "a = Sin(x) t = Abs(a) y = Pair(t, unsigned)", 0),
        ("Flatten", "N,3", "N,3", "a = Pair(x, g) c = Cast<to=1>(a) t = Flatten(c) y = Sin(t)", 0),
    ],
)
def test_a_grid_arrives_exactly(op, before, after, body, k):
    model = graph(f"(float[{before}] x) => (float[{after}] y) {{ {body} }}", g=CHANNELS, unsigned=grid(0.003), k=k)
    result, _ = optimized(model, target="generic", exact=True)
    assert is_covered(result, op)
    assert largest_error(model, result, spread=2) == 0


def test_a_negated_half_joins_the_other_half_on_their_symmetric_grid():
    model = graph(
        """(float[3,8] x) => (float[3,8] y) {
            a = Pair(x, g) p, q = Split<axis=1, num_outputs=2>(a) n = Neg(q) t = Concat<axis=1>(n, p) y = Sin(t)
        }""",
        g=grid(0.01, 0, np.int8),
    )
    result, _ = optimized(model, target="generic")
    assert is_covered(result, "Concat")
    assert largest_error(model, result, spread=2) <= 0.0101
    assert not is_covered(optimized(model, target="generic", exact=True)[0], "Concat")


@pytest.mark.parametrize("body", ["a = Pair(x, g) y = Add(a, k)", "t = Add(x, k) y = Pair(t, g)"])
def test_an_offset_of_nearly_half_a_step_does_not_lean_one_way(body):
    model = graph(f"(float[4000] x) => (float[4000] y) {{ {body} }}", g=grid(0.03, 128), k=0.613)
    result, _ = optimized(model, target="generic")
    inputs = feeds(model, count=1)
    errors = run(result, inputs)[0][0] - run(model, inputs)[0][0]
    assert ops(result)["QuantizeLinear"] == 2
    assert abs(errors.mean()) < 0.003
    assert np.abs(errors).max() <= 0.0301


def test_a_stack_of_matrices_gets_a_scale_for_each_column():
    sizes = np.array([1, 0.01, 0.1], np.float32)
    model = graph(
        "(float[2,4,6] x) => (float[2,4,3] y) { t = MatMul(x, w) y = Div(t, sizes) }",
        w=floats(2, 6, 3) * sizes,
        sizes=sizes,
    )
    result, _ = optimized(model, target="generic", allow=["weights"])
    assert ops(result)["DequantizeLinear"] == 1
    assert largest_error(model, result) < 0.1
