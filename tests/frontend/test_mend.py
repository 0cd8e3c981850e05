import numpy as np
import pytest
from graphs import codes, finding_codes, graph, grid, largest_error, optimized

import requant

CONSTANTS = {
    "each": grid([0.01, 0.02, 0.03], 0, np.int8),
    "wide": grid(0.001, 0, np.int16),
    "g": grid(0.03, 128),
    "m": codes(3, 3),
}


@pytest.mark.parametrize(
    ("nodes", "stamped", "needed"),
    [
        ("w = Weight<axis=0>(m, each)   y = MatMul(x, w)", 11, 13),
        ("w = Weight(m, each)   y = MatMul(x, w)", 10, 13),
        ("y = Pair(x, wide)", 17, 21),
        ("a = Pair(x, g)   y = HardSwish(a)", 13, 14),
        ("a = Pair(x, g)   s = Shape(x)   y = Reshape<allowzero=1>(a, s)", 13, 14),
    ],
)
def test_a_node_newer_than_its_stamp_raises_the_opset(nodes, stamped, needed):
    text = f"(float[2,3] x) => (float[2,3] y) {{ {nodes} }}"
    result, report = optimized(graph(text, stamped, **CONSTANTS), exact=True)
    (note,) = next(finding.notes for finding in report.findings if finding.code == "mended-file")
    assert f"needs {needed}" in note and report.verification.passed
    assert largest_error(valid := graph(text, needed, **CONSTANTS), result) == 0
    assert "mended-file" not in finding_codes(optimized(valid)[1])


def test_the_other_nodes_keep_the_meaning_of_the_stamped_opset():
    text = "(float[2,3,3] x) => (float[2,3,3] y) {{ a = {}   y = Softmax(a) }}"
    result, _ = optimized(graph(text.format("Pair<axis=1>(x, same)"), 11, same=grid([0.03] * 3, 128)))
    assert largest_error(graph(text.format("Pair(x, g)"), 11, **CONSTANTS), result) < 1e-6


def test_an_undeclared_domain_is_declared():
    model = graph("(float[2,3] x) => (float[2,3] y) { a = Pair(x, g)   y = com.microsoft.Gelu(a) }", 11, **CONSTANTS)
    valid = graph("(float[2,3] x) => (float[2,3] y) { a = Pair(x, g)   y = com.microsoft.Gelu(a) }", 11, **CONSTANTS)
    del model.opset_import[1]
    result, report = optimized(model)
    assert "mended-file" in finding_codes(report) & finding_codes(requant.inspect(model))
    assert largest_error(valid, result) == 0
