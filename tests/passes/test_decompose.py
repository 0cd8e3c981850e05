"""Ops are written in simpler ones, and the graph is run before and after."""

import numpy as np
import onnx
import pytest
from flat_cases import convert, float_kinds, kinds, samples
from graphs import codes, feeds, floats, graph, grid, largest_error, ops, optimized, rewrites

import requant

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def decomposed(model):
    """The `qdq` format shows what the target's passes made of it."""
    return optimized(onnx.shape_inference.infer_shapes(model), target="tflite", verify=False)


def recurrent(op, attributes="", extra="", ways=1, batch="3", steps="4", results="y, h"):
    rows, weights = 8 * GATES[op], grid(0.004, 0, np.int8)
    return graph(
        f"""(float[{steps},{batch},5] x, float[{ways},{batch},8] state) => ({results.replace('"", ', "")}) {{
            w = Weight(kw, g) r = Weight(kr, g)
            {results} = {op}<hidden_size=8{attributes and ", "}{attributes}>(x, w, r{extra and ", "}{extra}) }}""",
        g=weights,
        kw=codes(ways, rows, 5, low=-127, high=127),
        kr=codes(ways, rows, 8, low=-127, high=127, seed=1),
        b=floats(ways, 2 * rows, spread=0.3),
        p=floats(ways, 24, spread=0.5),
        start=floats(ways, 3, 8, seed=2),
        lengths=np.int32([4, 1, 3]),
    )


BOTH = 'direction="bidirectional"'
RECURRENT = [
    recurrent("RNN"),
    recurrent("RNN", f'{BOTH}, activations=["Relu", "LeakyRelu"], activation_alpha=[0.3]', "b, lengths, state", ways=2),
    recurrent("GRU", "", 'b, "", state', batch="N"),
    recurrent("GRU", "linear_before_reset=1", "b", batch="N"),
    recurrent("GRU", 'linear_before_reset=1, direction="reverse", clip=0.7', "b, lengths, start", results='"", h'),
    recurrent("LSTM", batch="N", steps="1", results="y, h, c"),
    recurrent("LSTM", BOTH, "b, lengths, state, start, p", ways=2, results="y, h, c"),
    recurrent("LSTM", "input_forget=1", 'b, "", start, state', results="y"),
]


@pytest.mark.parametrize("model", RECURRENT, ids=range(len(RECURRENT)))
def test_recurrent_ops_are_unrolled(model):
    result, _ = decomposed(model)
    assert not GATES.keys() & ops(result).keys()
    assert largest_error(onnx.shape_inference.infer_shapes(model), result) < 1e-5


@pytest.mark.parametrize(("target", "floor"), [("tflite", 25), ("tflite-int16", 55)])
@pytest.mark.parametrize(("op", "products"), [("RNN", 4), ("GRU", 7), ("LSTM", 4)])
def test_their_products_are_integer_layers_in_tflite(op, products, target, floor):
    pytest.importorskip("ai_edge_litert")
    model = onnx.shape_inference.infer_shapes(recurrent(op, "", "b", results="y"))
    result, flat = convert(model, target=target, samples=samples(model, 16))
    assert not float_kinds(flat)
    assert kinds(flat)["FULLY_CONNECTED"] == products
    assert [layer.integer for layer in result.report.layers] == [True] * products
    assert result.report.verification.outputs_db["y"] > floor


def test_two_directions_that_are_stored_as_one_matrix_keep_their_scales():
    pytest.importorskip("ai_edge_litert")
    scales = np.linspace(0.001, 0.002, 16, dtype=np.float32)
    model = graph(
        f"""(float[2,1,8] x) => (float[2,2,1,8] y) {{
            rows = Weight<axis=0>(c, g) w = Reshape(rows, shape) y = RNN<hidden_size=8, {BOTH}>(x, w, w) }}""",
        c=codes(16, 8),
        g=grid(scales, 0, np.int8),
        shape=np.int64([2, 8, 8]),
    )
    weights = [op.inputs[1] for op in convert(model, samples=samples(model))[1].operators if "CONNECTED" in op.kind]
    assert [weight.grid.scale.tolist() for weight in weights] == [scales[:8].tolist()] * 2 + [scales[8:].tolist()] * 2


def test_steps_in_float_share_their_weights():
    pytest.importorskip("ai_edge_litert")
    _, flat = convert(onnx.shape_inference.infer_shapes(recurrent("LSTM", results="y")))
    assert len({op.inputs[1] for op in flat.operators if op.kind == "FULLY_CONNECTED"}) == 2


def test_the_writer_unrolls_what_exact_left():
    pytest.importorskip("ai_edge_litert")
    result, _ = convert(onnx.shape_inference.infer_shapes(recurrent("GRU", results="y")), exact=True)
    assert result.report.verification.outputs_db["y"] > 100


def test_a_symbolic_number_of_steps_is_refused():
    pytest.importorskip("ai_edge_litert")
    with pytest.raises(requant.InputError, match="fixed number of steps") as raised:
        convert(onnx.shape_inference.infer_shapes(recurrent("LSTM", steps="T")))
    assert "--input-shape" in raised.value.remedy


@pytest.mark.parametrize(
    ("op", "nodes"),
    [
        ("Attention", 'a, "", "", y = Attention<is_causal=1>(x, x, x)'),
        ("CenterCropPad", "y = CenterCropPad<axes=[2,3]>(x, size)"),
        ("MeanVarianceNormalization", "y = MeanVarianceNormalization(x)"),
        (
            "If",
            """n = Size(x) big = Greater(n, nine)
            y = If(big) <then_branch = a () => (float[2,3,4,6] p) { p = Relu(x) },
                         else_branch = b () => (float[2,3,4,6] q) { q = Neg(x) }>""",
        ),
    ],
)
def test_function_bodies_and_decided_branches_are_inlined(op, nodes):
    model = graph(
        f"(float[2,3,4,6] x) => (float[?,?,?,?] y) {{ {nodes} }}", 23, size=np.int64([6, 3]), nine=np.int64(9)
    )
    result, report = decomposed(model)
    assert not {op, "Shape", "Size"} & ops(result).keys() and rewrites(report)["replace-op"]
    assert largest_error(model, result, feeds(model)) < 1e-5
