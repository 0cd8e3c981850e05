"""What the grids after a tensor can see of it."""

import math

import onnx_ir as ir
import pytest
from graphs import graph, grid

from requant.analysis.downstream_tolerance import downstream_tolerance, finest_step_after
from requant.frontend.opening import lift_model
from requant.graph.shapes import infer_shapes
from requant.options import Options
from requant.record import Report


def lifted_input(body):
    model = ir.from_proto(graph(f"(float[4] x) => (float[4] y) {{ {body} }}", g=grid(0.1, 100), two=2.0))
    infer_shapes(model)
    lift_model(model, Options(), Report())
    return model.graph.inputs[0]


def test_the_window_and_the_slack_go_back_through_a_factor_and_a_relu():
    window, slack = downstream_tolerance(lifted_input("m = Mul(x, two) r = Relu(m) y = Pair(r, g)"))
    assert (*window, slack) == pytest.approx((0, 7.75, 0.05))


def test_an_unknown_reader_hides_the_slack_but_not_the_next_step():
    x = lifted_input("p = Pair(x, g) e = Exp(x) y = Add(p, e)")
    assert downstream_tolerance(x).slack == 0
    assert finest_step_after(x) == pytest.approx(0.1)
    assert finest_step_after(lifted_input("y = Exp(x)")) == math.inf
