"""On any graph, a strict target's limits are met and the result verifies."""

import numpy as np
import pytest
from graphs import feeds, largest_error, optimized
from random_graphs import random_graph

CHIPS = {
    "npu": 'extends = "qnn"\nruntime = "onnxruntime-reference"',
    "symmetric": """extends = "tflite"
        symmetric_activations = true
        mixed_types = false
        code_clips = false
        per_channel_weights = false
        same_grid_ops = ["Concat", "Add", "AveragePool", "Max", "Where", "Pad", "Reshape", "Split", "Abs"]
        fixed_grids = { Sigmoid = {}, Softmax = {}, LeakyRelu = { int8 = [0.05, 0] } }""",
    "gpu": 'extends = "tensorrt"',
    "cpu": 'extends = "openvino"\nruntime = "onnxruntime-reference"',
}


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("seed", range(6))
def test_limits_are_met_with_leave_and_no_bit_changes_without(tmp_path, chip, seed):
    (path := tmp_path / "chip.toml").write_text(CHIPS[chip])
    builder, outputs = random_graph(seed)
    model = builder.model(outputs)
    result, _ = optimized(model, target=str(path), exact=True, verify=False)
    assert largest_error(model, result, spread=2) == 0
    inputs = feeds(model, spread=2)
    samples = {name: np.stack([feed[name] for feed in inputs]) for name in inputs[0]}
    _, report = optimized(model, target=str(path), allow=["all"], samples=samples)
    assert report.verification.status == "passed"
    assert not report.verification.has_loss and not [each for each in report.findings if each.severity == "error"]
