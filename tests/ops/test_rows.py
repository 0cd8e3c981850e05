"""Each row of the rule table, held to what it claims."""

import numpy as np
import onnx_ir as ir
import pytest
from graphs import feeds, floats, graph, grid, run
from random_graphs import COMMUTING, LAYOUTS, Builder
from structure import exactly

from requant.grid import Interval
from requant.ops import TABLE, Scaling, rule_of

VANISHING = {"Identity"}


def around(op, seed, layout, forward):
    b = Builder([seed, *op.encode()])
    x = b.input()
    y = b.input(b.shapes[x])
    if forward:
        shared = b.grid(b.shapes[x], layout)
        x, y = b.pair(x, like=shared), b.pair(y, like=shared)
    result = COMMUTING[op](b, x, y)
    if op == "Compress":
        b.shapes[result][1] = 3
    shape = b.shapes[result]
    output = b.add("Sin", result) if forward else b.pair(result, like=b.grid(shape, layout))
    b.shapes[output] = shape
    return b.model([output])


def test_every_commuting_row_is_tried():
    assert {op for op, rules in TABLE.items() if any(rule.commutes for rule in rules)} == {*COMMUTING, "OneHot"}


@pytest.mark.parametrize("op", COMMUTING)
@pytest.mark.parametrize("forward", [True, False], ids=["forward", "backward"])
def test_the_op_commutes_with_rounding(op, forward):
    for seed, layout in enumerate([*LAYOUTS, "axis", "axis", "blocks"]):
        result = exactly(around(op, seed, layout, forward), verify=False)
        if layout == "tensor" and op not in VANISHING and (forward or op != "Abs"):
            if op in ("Clip", "Relu") and not result.of(op):  # the codes saturate there anyway
                continue
            assert result.is_dequantized(result.of(op)[0].input[op == "Where"])
            assert result.is_quantized(result.of(op)[0].output[-1])


def test_the_values_of_a_one_hot_are_rounded_to_the_grid_after_it():
    text = "(int64[5] i) => (float[5,3] y) { h = OneHot(i, depth, values) y = Pair(h, g) }"
    model = graph(text, depth=3, values=[-0.333, 9.0], g=grid(0.02, 100))
    assert exactly(model, [{"i": np.array([0, 2, 1, 1, -1])}]).covers("OneHot")


USES = {
    "AveragePool": "AveragePool<kernel_shape=[2], pads=[1,0], count_include_pad=1>(x)",
    "CumSum": "CumSum(x, one)",
    "Sum": "Sum(x, w)",
    **{op: f"{op}(x, w)" for op in ("Add", "Sub", "Mul", "Div", "MatMul", "Conv", "ConvTranspose", "Max", "Min")},
    "PRelu": "PRelu(x, slope)",
    "Clip": "Clip(x)",
    "Pow": "Pow(x, gain)",
    "Cast": "Cast<to=1>(x)",
    "Resize": 'Resize<mode="linear">(x, , factors)',
    "LayerNormalization": "LayerNormalization(x, gain)",
}
UNARY = "Abs Erf Exp Gelu GlobalAveragePool HardSigmoid HardSwish LeakyRelu Neg ReduceMean ReduceSum Relu Sigmoid Sin"
USES |= {op: f"{op}(x)" for op in f"{UNARY} Cos Softmax Softplus Tanh".split()}
USES |= {op: f"{op}(x)" for op in "Ceil Floor Mish ReduceL1 ReduceL2 ReduceSumSquare Round Sign Softsign".split()}


def rule_and_function(op):
    text = f"(float[4,4,4] x, float[4,4,4] w) => (float[?,?,?] y) {{ y = {USES[op]} }}"
    model = graph(text, one=1, slope=[0.3], gain=[2.0], factors=[1.0, 1.0, 1.5])
    node = ir.from_proto(model).graph[0]
    return node, rule_of(node), lambda x, w: run(model, [{"x": x, "w": w}])[0][0], feeds(model, 1, spread=2)[0]


@pytest.mark.parametrize("op", USES)
def test_bounds_gains_and_scaling_hold(op):
    node, rule, function, feed = rule_and_function(op)
    x, w = feed["x"], feed["w"]
    y, claims = function(x, w), 0
    if rule.image is not None:
        claims += 1
        arrays = {"x": x, "w": w, "slope": np.float32(0.3), "gain": np.float32(2)}
        low, high = rule.bounds(node, lambda value: Interval(arrays[value.name].min(), arrays[value.name].max()))
        assert low - 1e-5 <= y.min() and y.max() <= high + 1e-5
    if rule.gain is not None:
        claims += 1
        nudge = 0.01 * np.sign(floats(4, 4, 4))
        assert np.abs(function(x + nudge, w) - y).max() <= 0.01 * rule.gain + 1e-5
    factor = {Scaling.LINEAR: 4, Scaling.PRODUCT: 16, Scaling.QUOTIENT: 1}.get(rule.scaling)
    if factor is not None:
        claims += 1
        assert np.array_equal(function(4 * x, 4 * w), factor * y)
    assert claims
