"""Default results in WebAssembly. These need node, and onnxruntime-web on NODE_PATH, as `.ci/web` sets it up."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import codes, graph, grid, optimized, run
from overflowing import LAYERS, STEP, extreme_feeds

pytestmark = pytest.mark.skipif(
    not Path(os.environ.get("NODE_PATH", ""), "onnxruntime-web").is_dir(), reason="onnxruntime-web is not installed"
)


def leaky_conv():
    """Its result would have a Max of uint8, which release 1.22 lacks."""
    return graph(
        """(float[1,32,4,4] x) => (float[1,32,4,4] y) { a = Pair(x, g)   w = Weight(k, h)   c = Conv(a, w)
            r = LeakyRelu<alpha=0.25>(c)   y = Pair(r, o) }""",
        opset=13, g=grid(1 / 64, 0), h=grid(1 / 16, 0, np.int8), o=grid(STEP, 64), k=codes(32, 32, 1, 1),
    )  # fmt: skip


@pytest.mark.parametrize("build", [*LAYERS.values(), leaky_conv], ids=[*LAYERS, "leaky conv"])
def test_the_default_result_is_right(build, tmp_path):
    onnx.save(optimized(model := build())[0], path := tmp_path / "result.onnx")
    feeds = extreme_feeds(model)
    sent = [{name: {"data": x.ravel().tolist(), "dims": x.shape} for name, x in feed.items()} for feed in feeds]
    command = ["node", Path(__file__).with_name("web.cjs"), path]
    done = subprocess.run(command, input=json.dumps(sent), stdout=subprocess.PIPE, text=True, check=True)
    for (want,), (got,) in zip(run(model, feeds), json.loads(done.stdout), strict=True):
        assert np.abs(want.ravel() - got).max() <= STEP
