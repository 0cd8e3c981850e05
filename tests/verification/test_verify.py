import math

import numpy as np
import onnx
import pytest
from graphs import SHARED, codes, floats, graph, grid
from networks import LAYERS, network, renamed, scaled

import requant

SAMPLES = {"x": floats(4, 8, 12, 12)}


def wrong_nodes(record):
    return list(dict.fromkeys(check.node for check in record.regions if not check.passed))


def test_a_model_against_itself_is_identical():
    record = requant.verify(network(), network())
    assert record and record.first_wrong is None and record.outputs_db == {"y": math.inf}
    assert {check.node for check in record.regions} >= set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("channels", [..., 3])
def test_a_wrong_weight_scale_names_its_layer_and_no_other(layer, channels):
    record = requant.verify(network(), scaled(network(), f"g_{layer}_s", 1.1, channels))
    assert not record and wrong_nodes(record) == [layer] and f"`{layer}`" in record.failure


def test_the_first_of_two_faults_is_named():
    record = requant.verify(network(), scaled(scaled(network(), "g_third_s", 2), "bias", 2))
    assert wrong_nodes(record) == ["first", "third"] and record.first_wrong.node == "first"


def test_a_wrong_scale_shows_on_a_channel_that_no_input_excites():
    quiet = network()
    bias = next(tensor for tensor in quiet.graph.initializer if tensor.name == "bias")
    bias.CopyFrom(onnx.numpy_helper.from_array(np.where(np.arange(8) == 2, -99, 0).astype(np.float32), "bias"))
    record = requant.verify(quiet, scaled(quiet, "g_first_s", 1.1, 2))
    assert record.outputs_db["y"] == math.inf and "channel 2" in record.failure


def test_layers_are_paired_by_structure_when_names_differ():
    def rename(name):
        return f"other/{name}"

    assert requant.verify(network(), renamed(network(), rename))
    record = requant.verify(network(), renamed(scaled(network(), "g_second_s", 1.1), rename))
    assert wrong_nodes(record) == ["other/second"]


def test_twin_layers_are_told_apart_by_their_weights():
    def twins(order, rename):
        lines = {n: f"w{n} = Weight(k{n}, h)\n[conv{n}] c{n} = Conv(a, w{n})\np{n} = Pair(c{n}, g)" for n in "12"}
        text = f"""(float[1,4,6,6] x) => (float[1,4,6,6] y) {{
            a = Pair(x, g)\n{lines[order[0]]}\n{lines[order[1]]}\ny = Sub(p1, p2) }}"""
        weights = {f"k{n}": codes(4, 4, 1, 1, seed=n) for n in (1, 2)}
        return renamed(graph(text, g=grid(0.05, 128), h=grid(0.01, 0, np.int8), **weights), rename)

    record = requant.verify(twins("12", str), twins("21", str.upper))
    assert record and {"CONV1", "CONV2"} <= {check.node for check in record.regions}
    assert not any("no effect" in note for note in record.notes)


def test_shifted_codes_are_the_same_values():
    assert requant.verify(network(dtype=np.int8), network()).outputs_db == {"y": math.inf}
    assert wrong_nodes(requant.verify(network(dtype=np.int8), scaled(network(), "g_third_s", 1.1))) == ["third"]


def test_a_float_model_against_its_quantized_version():
    record = requant.verify(network(quantized=False), network(), SAMPLES)
    assert record and "adds 5 Q/DQ pairs" in " ".join(record.notes) and "weights of 3 layers" in " ".join(record.notes)
    assert requant.verify(network(), network(quantized=False), SAMPLES)
    spoiled = scaled(network(), "g_second_s", 1.1, 5)
    assert wrong_nodes(requant.verify(network(quantized=False), spoiled, SAMPLES)) == ["second"]


def test_two_float_models():
    plain = network(quantized=False)
    assert wrong_nodes(requant.verify(plain, scaled(plain, "w_second", 1.1))) == ["second"]


def test_the_op_at_fault_is_found_inside_a_region():
    text = """(float[2,8] x) => (float[2,8] y) {
        a = Pair(x, g)
        [gain] m = Mul(a, f)
        [curve] t = Tanh(m)
        [last] y = Add(t, a) }"""
    model = graph(text, g=grid(0.03, 128), f=0.5)
    assert requant.verify(model, scaled(model, "f", 1.1)).first_wrong.node == "gain"


@pytest.mark.parametrize("factor", [1.05, 0.1, 20])
def test_one_activation_scale_that_is_off_is_named(factor):
    record = requant.verify(network(), scaled(network(), "gc_s", factor), SAMPLES)
    assert record.first_wrong.tensor == "c2" and "changes 1" in record.notes[0]


def test_a_model_whose_scales_were_all_measured_again_passes():
    other = network()
    names = {node.input[1] for node in other.graph.node if node.op_type == "QuantizeLinear"}
    for position, name in enumerate(sorted(names)):
        other = scaled(other, name, 1.03 + position / 100)
    assert requant.verify(network(), other, SAMPLES)


def test_a_scale_that_moved_across_a_tensor_is_no_fault():
    text = "(float[2,8] x) => (float[2,8] y) { h = MatMul(x, v)\nr = Relu(h)\ny = MatMul(r, w) }"
    plain = graph(text, v=floats(8, 8), w=floats(8, 8, seed=1))
    record = requant.verify(plain, scaled(scaled(plain, "v", 4), "w", 0.25))
    assert record and "to no effect" in record.notes[-1]
    assert not requant.verify(plain, scaled(plain, "v", 4))


@pytest.mark.parametrize(
    "options",
    [{}, {"target": "generic"}, {"format": "integer"}, {"format": "primitives"}, {"format": "float16"}],
    ids=str,
)
def test_results_of_optimize_verify_against_their_source(options):
    source = network(dtype=np.int8)
    result = requant.optimize(source, verify=False, **options).model
    assert requant.verify(source, result)
    assert requant.verify(scaled(source, "g_second_s", 1.2), result).first_wrong.node.startswith("second")


def test_calibrated_results_verify_on_inputs_beyond_the_calibrated_range():
    source = network(quantized=False)
    result = requant.optimize(source, allow=["all"], samples={"x": SAMPLES["x"] / 4}, verify=False).model
    record = requant.verify(source, result)
    assert record and record.outputs_db["y"] < 20


def test_int8_regions_are_fused_as_they_are_in_the_whole_model():
    text = """(float[2,8] x) => (float[2,8] y) {
        a = Pair(x, g)
        w = Weight(k, g)
        b = Weight(c, h)
        [layer] m = Gemm(a, w, b)
        y = Pair(m, g) }"""
    constants = {"k": codes(8, 8, low=-2, high=2), "c": np.full(8, 10, np.int32), "h": grid(0.5, 0, np.int32)}
    model = graph(text, g=grid(0.1, 0, np.int8), **constants)
    assert requant.verify(model, model)
    assert wrong_nodes(requant.verify(model, model, runtime="onnxruntime")) == ["layer"]


def test_openvino_as_the_runtime():
    pytest.importorskip("openvino")
    assert requant.verify(network(), network(), runtime="openvino").runtime == "openvino"
    assert "second" in wrong_nodes(requant.verify(network(), scaled(network(), "g_second_s", 1.2), runtime="openvino"))


def test_models_with_other_interfaces_are_refused():
    two = graph("(float[2] x, float[2] z) => (float[2] y) { y = Add(x, z) }")
    with pytest.raises(requant.InputError, match="1 inputs and the result has 2"):
        requant.verify(network(), two)


def test_outputs_pair_up_by_name():
    orders = "float[2] p, float[2] q", "float[2] q, float[2] p"
    assert requant.verify(*(graph(f"(float[2] x) => ({order}) {{ p = Neg(x)\nq = Abs(x) }}") for order in orders))


def test_a_result_that_does_not_run_fails():
    broken = graph("(float[1,8,12,12] x) => (float[1,8,12,12] y) { y = com.microsoft.NoSuchOp(x) }")
    assert "does not run" in requant.verify(network(), broken).failure


def test_a_planted_error_in_a_real_detector():
    path = SHARED / "models/ortq_ssd_mobilenetv2_student_qdq.onnx"
    if not path.exists():
        pytest.skip("needs the real networks")
    model = onnx.load(path)
    conv = [node for node in model.graph.node if node.op_type == "Conv"][30]
    scale = next(node.input[1] for node in model.graph.node if node.output[0] == conv.input[1])
    assert wrong_nodes(requant.verify(model, scaled(model, scale, 1.1))) == [conv.name]


def test_one_flipped_code_before_a_finer_grid_is_rounding():
    text = "(float[40,50] x) => (float[40,50] y) { m = Mul(x, f)\na = Pair(m, coarse)\ny = Pair(a, fine) }"
    model = graph(text, f=1.0, coarse=grid(0.1, 128), fine=grid(0.02, 128))
    samples = {"x": floats(2, 40, 50)}
    nudged = requant.verify(model, scaled(model, "f", 1.001), samples)
    assert nudged and max(check.steps or 0 for check in nudged.regions) == 5
    assert not requant.verify(model, scaled(model, "f", 1.1), samples)
