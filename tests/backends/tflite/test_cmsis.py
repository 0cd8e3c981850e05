"""Files for microcontrollers hold no form that CMSIS-NN gets wrong, and say what the firmware must provide."""

import numpy as np
import onnx
import pytest
from flat_cases import build, convert, kinds, samples
from graphs import codes, graph, grid

import requant
from requant.backends.tflite.runtimes import tflite_micro
from requant.report.json import from_json, to_json
from requant.report.text import summary
from requant.support.errors import RunError

pytest.importorskip("ai_edge_litert")
pytest.importorskip("tflite_micro")

VALID = 1


def on_device(model, target="tflite-micro", floor=28):
    result, flat = convert(model, target=target, samples=samples(model))
    record = result.report.verification
    assert record.runtime == "tflite-micro" and record.outputs_db["y"] > floor
    assert record.npu is None or record.npu.cpu_operators == 0
    return flat


@pytest.mark.parametrize("name", ["deconv-same", "deconv-far", "deconv-1d", "deconv-extended"])
def test_a_transposed_conv_writes_just_the_rows_that_its_taps_reach(name):
    (layer,) = (op for op in on_device(build(name, "int8")).operators if op.kind == "TRANSPOSE_CONV")
    (_, weight, x, _), stride = layer.inputs, layer.options["strideH"]
    assert layer.options["padding"] == VALID or weight.shape[1] == 1
    assert layer.outputs[0].shape[1] == (x.shape[1] - 1) * stride + weight.shape[1]


def test_groups_are_convs_of_their_own_at_16_bits():
    assert kinds(on_device(build("conv-grouped", "int16"), floor=60))["CONV_2D"] == 2
    assert kinds(on_device(build("conv-grouped", "int8")))["CONV_2D"] == 1


@pytest.mark.parametrize("name", ["gemm", "matmul-bias", "matmul-vector"])
def test_a_product_with_a_scale_for_each_channel_is_a_conv_at_16_bits(name):
    assert kinds(on_device(build(name, "int16"), floor=60)).keys() & {"CONV_2D", "FULLY_CONNECTED"} == {"CONV_2D"}


@pytest.mark.parametrize(("name", "storage"), [("deconv-same", "int8"), ("conv-grouped", "int16"), ("gemm", "int16")])
def test_the_npu_takes_those_forms(name, storage):
    pytest.importorskip("ethosu")
    assert kinds(on_device(build(name, storage), "ethos-u")).keys() & {"SLICE", "CONV_2D"}


@pytest.mark.parametrize(
    ("other", "nodes", "kind"),
    [
        ("2,3,2,4,5", "t = Transpose<perm=[4,2,0,3,1]>(a)  r = Neg(t)", "TRANSPOSE"),
        ("2,1,2,5,3", "r = MatMul(a, b)", "BATCH_MATMUL"),
        ("2,3,2,4,5", "w = Weight(c, gw)  r = MatMul(a, w)", "FULLY_CONNECTED"),
        ("3,1,4,1", "r = Max(a, b)", "MAXIMUM"),
        ("2,1,2,1,5", "r = Add(a, b)", "ADD"),
    ],
)
def test_kernels_get_four_axes_at_most(other, nodes, kind):
    ports = f", float[{other}] z" * ("b)" in nodes)
    pairs = "a = Pair(x, g)" + "  b = Pair(z, g)" * bool(ports)
    text = f"(float[2,3,2,4,5] x{ports}) => (y) {{ {pairs}  {nodes}  y = Pair(r, h) }}"
    model = graph(text, g=grid(0.03, 128), h=grid(0.06, 128), c=codes(5, 3), gw=grid(0.02, 0, np.int8))
    found = [op for op in on_device(onnx.shape_inference.infer_shapes(model)).operators if op.kind == kind]
    assert found and max(len(op.outputs[0].shape) for op in found) <= 4


def test_the_verifier_refuses_such_a_form(monkeypatch):
    monkeypatch.setattr("requant.backends.tflite.legalize.substitute_operators", lambda t: None)
    with pytest.raises(requant.RequantError, match="CMSIS-NN has no groups at 16 bits"):
        convert(build("conv-grouped", "int16"), target="tflite-micro")


def test_the_report_has_the_arena_the_operators_and_the_ports():
    result, flat = convert(build("conv-strided", "int8"), target="tflite-micro")
    footprint, feeds = result.report.footprint, [[codes(1, 4, 8, 8)]]
    assert footprint.operators == tuple(sorted(kinds(flat)))
    ports = [(x.name, x.grid.step, x.grid.zero_point) for x in flat.inputs + flat.outputs]
    assert [(port.name, port.scale, port.zero_point) for port in footprint.ports] == ports
    assert tflite_micro.run(result.model, feeds, 1, footprint.arena_bytes)[0][0].shape == (1, 6, 4, 4)
    with pytest.raises(RunError):
        tflite_micro.run(result.model, feeds, 1, footprint.arena_bytes - 512)
    assert from_json(to_json(result.report)).footprint == footprint
    text = "\n".join(summary(result.report))
    assert all(word in text for word in (f"{footprint.arena_bytes:,} bytes", "CONV_2D, PAD", "zero point"))


def test_for_an_npu_they_are_those_of_the_compiled_file():
    pytest.importorskip("ethosu")
    report = convert(build("conv", "int8"), target="ethos-u")[0].report
    assert report.footprint.operators == ("ETHOSU",)
    assert report.footprint.arena_bytes == pytest.approx(report.verification.npu.sram_bytes, abs=16)
