"""Samples give no 8-bit scale to the places at which an op samples an image."""

import numpy as np
import pytest
from graphs import codes, floats, graph, grid, ops, optimized, run

import requant
from requant.execution.metrics import sqnr_db

SIZE = 96
SAMPLES = {"x": floats(4, 1, 4, SIZE, SIZE)}


def warp():
    """A layer predicts a flow of about a pixel, which is added to each pixel's own place."""
    line = np.linspace(-1, 1, SIZE)
    return graph(
        f"""(float[1,4,{SIZE},{SIZE}] x) => (float[1,4,{SIZE},{SIZE}] y) {{ a = Pair(x, g) w = Weight(c, gw)
            flow = Conv(a, w) t = Transpose<perm=[0,2,3,1]>(flow) places = Add(t, own)
            s = GridSample(a, places) b = Pair(s, g) v = Weight(d, gv) r = Conv(b, v) y = Pair(r, g) }}""",
        g=grid(0.03, 128),
        gw=grid(3e-4, 0, np.int8),
        gv=grid(0.01, 0, np.int8),
        c=codes(2, 4, 1, 1),
        d=codes(4, 4, 1, 1),
        own=np.stack(np.meshgrid(line, line), -1)[None],
    )


@pytest.mark.parametrize("target", ["generic", "rknn"])
def test_coordinates_stay_floats(target):
    result, _ = optimized(model := warp(), samples=SAMPLES, allow=["calibrate"], target=target)
    inputs = [{"x": x} for x in SAMPLES["x"]]
    assert ops(result)["GridSample"] == 1
    assert sqnr_db(*([y for (y,) in run(each, inputs)] for each in (model, result))) > 35


def test_coordinates_stay_floats_in_tflite():
    pytest.importorskip("ai_edge_litert")
    assert requant.optimize(warp(), format="tflite", samples=SAMPLES).report.verification.outputs_db["y"] > 35
