"""With 4-bit activations one step is much of the signal, so nothing may round a second time."""

import numpy as np
import pytest
from graphs import codes, feeds, graph, grid, largest_error, ops, optimized, rewrites, run, runs_on_integers

import requant

CONSTANTS = {
    "g": grid(2**-2, 0, "int4"),
    "coarser": grid(2**-1, 0, "int4"),
    "h": grid(2**-3, 0, np.int8),
    "k": codes(8, 8, 1, 1, low=-7, high=7),
    "slopes": np.linspace(-0.25, 0.625, 8),
}


def channels_last(activation):
    text = f"""(float[1,6,6,8] x) => (float[1,6,6,8] y) {{ a = Pair(x, g) t = Transpose<perm=[0,3,1,2]>(a)
        w = Weight(k, h) c = Conv(t, w) u = Transpose<perm=[0,2,3,1]>(c) r = {activation}
        b = Pair(r, g) y = Pair(b, coarser) }}"""
    return graph(text, **CONSTANTS)


@pytest.mark.parametrize("activation", ["LeakyRelu<alpha=0.1015625>(u)", "PRelu(u, slopes)"])
def test_a_leaky_relu_after_a_transpose_is_exact_on_integers(activation):
    result, report = optimized(model := channels_last(activation))
    assert rewrites(report)["split-leaky-relu"] == 1 and not rewrites(report)["derive-grid"]
    assert runs_on_integers(result) and largest_error(model, result, optimized=True) == 0


def test_litert_rounds_it_as_onnx_does():
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    model = channels_last("LeakyRelu<alpha=0.1015625>(u)")
    runner = litert.Interpreter(model_content=requant.optimize(model, format="tflite").model).get_signature_runner()
    for feed, (want,) in zip(inputs := feeds(model), run(model, inputs), strict=True):
        np.testing.assert_array_equal(runner(**feed)["y"], want)


@pytest.mark.parametrize(("last", "derived"), [("g", 0), ("fine", 1)])
def test_a_grid_is_derived_only_before_a_fine_one(last, derived):
    text = f"""(float[1,8,6,6] x) => (float[1,8,6,6] y) {{ a = Pair(x, bytes) w = Weight(k, h) c = Conv(a, w)
        s = Add(c, a) y = Pair(s, {last}) }}"""
    model = graph(text, bytes=grid(2**-6, 128), fine=grid(2**-2, 128), **CONSTANTS)
    result, report = optimized(model)
    assert rewrites(report)["derive-grid"] == derived and ops(result)["Conv"] == 1
    assert largest_error(model, result, optimized=True) <= derived * 2**-2
