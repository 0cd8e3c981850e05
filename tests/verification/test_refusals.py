"""A result takes the empty inputs that its input takes."""

from dataclasses import replace

import numpy as np
import pytest
from graphs import codes, finding_codes, graph, grid, kernels, optimized, run

from requant.backends.onnxruntime import floats as float_ops
from requant.execution.ort import load_reference
from requant.frontend.opening import open_model
from requant.support.errors import RunError
from requant.verification.comparison.compare import compare
from requant.verification.reference import Reference
from requant.verification.runtime import REFERENCE

CONSTANTS = {"g": grid(0.03, 0, np.int8), "gw": grid(0.004, 0, np.int8), "c": codes(8, 8), "k": np.int8(7), "last": [2]}
EMPTY_BATCH = {"x": np.zeros((0, 5, 8), np.float32)}


def shifted_mean():
    """ONNX Runtime fuses the Add only once it is on uint8, and that kernel crashes on an empty batch."""
    text = """(float[n,t,8] x) => (float[n,t,8] y, float[n,t,1] z, float[n,t,1] again) { a = Pair(x, g)
        w = Weight(c, gw)  m = MatMul(a, w)  y = Pair(m, g)  r = ReduceMax(y, last)  p = Pair(r, g)  e = Weight(k, gw)
        s = Add(p, e)  z = Pair(s, g)  again = Sin(p) }"""
    return graph(text, **CONSTANTS)


def test_a_scalar_on_statistics_is_not_fused():
    result, report = optimized(shifted_mean())
    assert "fell-back" not in finding_codes(report) and "QLinearAdd" not in kernels(result)
    assert report.layers[0].integer and run(result, [EMPTY_BATCH], optimized=True)[0][1].shape == (0, 5, 1)


@pytest.mark.falls_back
def test_only_the_region_that_crashes_on_an_empty_batch_falls_back(monkeypatch):
    monkeypatch.setattr(float_ops, "_keep_statistics", lambda job: None)
    result, report = optimized(shifted_mean())
    assert "fell-back" in finding_codes(report) and "QLinearAdd" not in kernels(result)
    assert report.verification.passed and report.layers[0].integer


@pytest.mark.parametrize("size", [0, 1])
def test_a_result_that_refuses_an_edge_size_fails(size):
    def load(model, threads=0):
        def session(feed):
            if any(node.op_type == "Neg" for node in model.graph) and size in feed["x"].shape[1:]:
                raise RunError("refused")
            return load_reference(model)(feed)

        return session

    before, after = (
        open_model(graph(f"(float[2,t] x) => (float[2,t] y) {{ {nodes} }}"))
        for nodes in ("y = Abs(x)", "n = Neg(x)  y = Abs(n)")
    )
    record = compare(Reference.of(before, None), after, replace(REFERENCE, name="fussy", load=load))
    assert record.status == "failed" and f"[2, {size}]" in record.failure
