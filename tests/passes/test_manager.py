"""Lossy passes hide nothing but themselves from verification."""

from dataclasses import replace

import numpy as np
import pytest
from graphs import floats, graph, grid, rewrites

import requant
from requant.passes.manager import Pass
from requant.passes.order import COMPLETE
from requant.passes.simplify import fold, propagate
from requant.passes.stages import Stage

SAMPLES = {"x": floats(8, 4, 8, 8)}


def float_layers():
    text = """(float[1,4,8,8] x) => (float[1,4,8,8] y) {
        a = Pair(x, g)   c = Conv(a, w, b)   m = Mul(c, f)   p = Pair(m, g)
        d = Conv(p, v)   t = Transpose<perm = [0, 1, 3, 2]>(d)   e = Conv(t, v)   y = Pair(e, g) }"""
    weights = {name: floats(4, 4, 1, 1, spread=0.4, seed=seed) for seed, name in enumerate("wv")}
    return graph(text, g=grid(0.03, 128), b=floats(4), f=np.float32([0.5, 0.7, 0.9, 1.1]).reshape(4, 1, 1), **weights)


@pytest.mark.parametrize("allow", [["weights"], ["all"]])
def test_a_fault_in_folding_is_caught_when_weights_are_rounded(monkeypatch, allow):
    report = requant.optimize(float_layers(), allow=allow, samples=SAMPLES).report
    assert report.verification and {"fold-scale", "round-weights"} <= set(rewrites(report))
    set_bias = fold.set_bias
    monkeypatch.setattr(fold, "set_bias", lambda edit, layer, bias: set_bias(edit, layer, -bias))
    with pytest.raises(requant.VerificationError, match="steps"):
        requant.optimize(float_layers(), allow=allow, samples=SAMPLES)


def test_a_fault_between_two_lossy_passes_is_caught(monkeypatch):
    def spoil(job):
        conv = next(node for node in job.model.graph if node.op_type == "Conv")
        job.editor.exact("fold-scale", conv).set_constant(conv, 2, floats(4, seed=9))

    order = COMPLETE.run
    at = order.index(requant.passes.order.propose_measured_grids)
    monkeypatch.setattr(requant.compilation, "COMPLETE", replace(COMPLETE, run=(*order[:at], spoil, *order[at:])))
    with pytest.raises(requant.VerificationError) as caught:
        requant.optimize(float_layers(), allow=["all"], samples=SAMPLES)
    assert {"round-weights", "calibrate"} <= set(rewrites(caught.value.report))


def test_a_lossy_pass_may_make_no_other_rewrite(monkeypatch):
    monkeypatch.setattr(requant.compilation, "SIMPLIFY", Pass(propagate.propagate, lossy=True))
    model = graph("(float[2,3] x) => (float[3,2] y) { a = Pair(x, g)  t = Transpose(a)  y = Sin(t) }", g=grid(0.1))
    with pytest.raises(AssertionError, match="lossy"):
        requant.optimize(model, target="generic")


@pytest.mark.parametrize(
    ("place", "message"),
    [({"needs": Stage.LOWERED}, "needs LOWERED"), ({"precedes": Stage.SIMPLIFIED}, "must come before SIMPLIFIED")],
)
def test_a_pass_out_of_its_place_is_a_fault(monkeypatch, place, message):
    monkeypatch.setattr(requant.compilation, "COMPLETE", Pass(propagate.propagate, **place))
    with pytest.raises(AssertionError, match=f"propagate {message}"):
        requant.optimize(float_layers(), target="generic")
