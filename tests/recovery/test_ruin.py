"""`optimize` says what `inspect` says of a model that came in ruined."""

from dataclasses import replace

import numpy as np
import pytest
from graphs import codes, finding_codes, floats, graph, grid

import requant

RUIN = {"flattened-branch", "ruinous-grid"}


def ruin_in(report):
    return [finding for finding in report.findings if finding.code in RUIN]


def joined(step):
    text = """(float[1,4,50] x) => (float[1,8,50] y) { s = Sigmoid(x)  scores = Pair(s, fine)  boxes = Mul(s, pixels)
        both = Concat<axis = 1>(boxes, scores)  y = Pair(both, shared) }"""
    return graph(text, fine=grid(1 / 255), shared=grid(step), pixels=255.0 * step)


@pytest.mark.parametrize("options", [{}, {"verify": False}, {"format": "float16"}, {"target": "generic"}], ids=str)
def test_zeroed_scores_are_named(options):
    (finding,) = ruin_in(requant.optimize(joined(2.5), **options).report)
    (inspected,) = ruin_in(requant.inspect(joined(2.5), profile=False))
    assert finding == replace(inspected, help=finding.help) and "--repair" in finding.help


def test_a_sound_or_repaired_model_is_not_called_ruined():
    samples = {"x": floats(8, 4, 50)}
    assert not ruin_in(requant.optimize(joined(1 / 255), samples=samples).report)
    report = requant.optimize(joined(2.5), samples=samples, repair=True).report
    assert "repaired" in finding_codes(report) and not ruin_in(report)


def test_ruin_that_only_samples_show_is_named():
    text = "(float[4,8] x) => (float[4,8] y) { d = Pair(x, coarse)  w = Weight(k, h)  y = MatMul(d, w) }"
    model = graph(text, coarse=grid(3.0, 128), k=codes(8, 8), h=grid(0.01, 0, np.int8))
    assert not ruin_in(requant.optimize(model).report)
    (finding,) = ruin_in(requant.optimize(model, samples={"x": floats(4, 4, 8)}).report)
    assert finding.code == "ruinous-grid" and "--repair" in finding.help
