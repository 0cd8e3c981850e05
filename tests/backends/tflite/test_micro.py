"""Files for microcontrollers run in TFLite Micro, and Vela puts their operators on the NPU."""

import numpy as np
import pytest
from detectors import detector, images
from flat_cases import CASES, build, convert, kinds, samples
from graphs import SHARED, codes, finding_codes, floats, graph, grid, run

import requant
from requant.backends.tflite.runtimes import tflite_micro
from requant.report.json import from_json, to_json

pytest.importorskip("ai_edge_litert")
pytest.importorskip("tflite_micro")

ONLY_HERE = {"average-pool-edges", "linear-aspect", "linear-uneven"}
"""LiteRT runs these in float."""
RUNNABLE = [name for name, case in CASES.items() if case.integer or name in ONLY_HERE]
REFUSED = {"where", "top-k", "bottom-k"}
CHANGED_AT_16_BITS = """average-pool-edges conv cube deconv depth-to-space gather gemm global-max hard-swish hardsigmoid
    linear matmul pad-reflect softmax space-to-depth"""
SPELLED_FOR_THE_NPU = """average-pool-edges batch-norm concat-many conv-far conv-grouped deconv-far deconv-extended
    deconv deconv-1d expand gather global-average hardsigmoid linear linear-uneven mean nearest-threefold pad-edge
    pixel-shuffle slice space-to-depth swish tile"""


def on_device(name, storage, target):
    model = build(name, storage)
    result, flat = convert(model, target=target, samples=samples(model))
    assert not any(x.is_float for x in flat.tensors())
    assert result.report.verification.outputs_db["y"] > (28 if storage == "int8" else 60)
    return result.report


@pytest.mark.parametrize(
    ("name", "storage"),
    [(name, "int8") for name in RUNNABLE if name not in REFUSED] + [(n, "int16") for n in CHANGED_AT_16_BITS.split()],
)
def test_each_op_runs_in_micro(name, storage):
    assert on_device(name, storage, "tflite-micro").verification.runtime == "tflite-micro"


@pytest.mark.parametrize("name", SPELLED_FOR_THE_NPU.split())
def test_each_op_goes_to_the_npu(name):
    pytest.importorskip("ethosu")
    report = on_device(name, "int8", "ethos-u")
    assert (report.verification.runtime, report.verification.npu.cpu_operators) == ("tflite-micro", 0)


def test_what_only_the_npu_has_is_checked_in_litert():
    pytest.importorskip("ethosu")
    record = on_device("gelu-spelled-out", "int8", "ethos-u").verification
    assert (record.runtime, record.npu.cpu_operators) == ("litert", 0)
    assert "GELU" in record.notes[0]


def test_an_operator_on_the_cpu_is_a_warning():
    pytest.importorskip("ethosu")
    report = on_device("softplus", "int8", "ethos-u")
    assert report.verification.npu.cpu_operators > 0
    assert {(f.node, f.severity) for f in report.findings if f.code == "stays-on-cpu"} == {("Softplus_r", "warning")}


def test_a_detector_up_to_its_head():
    pytest.importorskip("ethosu")
    result, _ = convert(detector(head=False), target="ethos-u", samples=images())
    npu = result.report.verification.npu
    assert (npu.accelerator, npu.cpu_operators) == ("ethos-u55-128", 0)
    assert min(npu.npu_operators, npu.cycles, npu.sram_bytes, npu.external_bytes) > 0
    assert "stays-on-cpu" not in finding_codes(result.report)
    assert min(result.report.verification.outputs_db.values()) > 22
    assert from_json(to_json(result.report)).verification.npu == npu


def test_a_head_is_refused_with_all_its_causes():
    model = graph(
        """(float[1,8] x) => (float[1,3] y, int64[1,3] i) {
            a = Pair(x, g) [norm] n = LayerNormalization(a, gain) b = Pair(n, g)
            [best] v, i = TopK(b, k) y = Pair(v, g) }""",
        g=grid(0.03, 128),
        gain=floats(8),
        k=np.int64([3]),
    )
    with pytest.raises(requant.InputError, match=r"`norm`.* in float.*\n.*`best`.* no TOPK_V2"):
        convert(model, target="tflite-micro")


def test_symbolic_sizes_are_refused():
    model = graph("(float[N,8] x) => (float[N,8] y) { y = Pair(x, g) }", g=grid(0.03, 128))
    with pytest.raises(requant.InputError, match="needs static shapes"):
        convert(model, target="tflite-micro")


def test_indices_have_32_bits():
    model = graph(
        """(int64[1,5] ids) => (int64[1,5] y) {
            t = Weight(rows, g) e = Gather(t, ids) y = ArgMax<axis=2, keepdims=0>(e) }""",
        rows=codes(20, 16),
        g=grid(0.03, 0, np.int8),
    )
    result, flat = convert(model, target="tflite-micro")
    assert [x.dtype for x in flat.inputs + flat.outputs] == [np.int32, np.int32]
    ids = codes(1, 5, low=0, high=19, dtype=np.int64)
    ((got,),) = tflite_micro.run(result.model, [[ids.astype(np.int32)]], 1, 2**16)
    np.testing.assert_array_equal(got, run(model, [{"ids": ids}])[0][0])


def test_a_finer_grid_after_a_sigmoid_stays_on_the_npu():
    text = "(float[1,256] x) => (float[1,256] y) { a = Pair(x, g) s = Sigmoid(a) y = Pair(s, h) }"
    result, flat = convert(graph(text, g=grid(0.05, 255), h=grid(0.0002)), target="ethos-u")
    assert kinds(flat) == {"QUANTIZE": 2, "LOGISTIC": 1}
    assert result.report.verification.outputs_db["y"] > 40


def test_a_target_file_picks_the_accelerator_and_float_ports(tmp_path):
    pytest.importorskip("ethosu")
    (path := tmp_path / "board.toml").write_text(
        'extends = "ethos-u"\naccelerator = "ethos-u85-256"\ninteger_io = false'
    )
    result, flat = convert(build("conv", "int8"), target=str(path))
    assert (result.report.verification.npu.accelerator, flat.inputs[0].dtype) == ("ethos-u85-256", np.float32)
    path.write_text('extends = "ethos-u"\naccelerator = "u55"')
    with pytest.raises(requant.InputError, match="no `accelerator` named `u55`") as raised:
        convert(build("conv", "int8"), target=str(path))
    assert "ethos-u65-256" in raised.value.remedy


def test_without_the_extras_the_notes_say_what_did_not_run(monkeypatch):
    for module in ("tflite_micro", "vela"):
        monkeypatch.setattr(f"requant.backends.tflite.runtimes.{module}.is_installed", lambda: False)
    record = convert(build("conv", "int8"), target="ethos-u")[0].report.verification
    assert (record.runtime, record.npu) == ("litert", None)
    assert sum("not installed" in note for note in record.notes) == 2


@pytest.mark.skipif(not SHARED.exists(), reason="the real networks are not at hand")
@pytest.mark.parametrize("name", ["tflite2onnx_mlperf_vww_mobilenetv1_qdq"])
def test_real_networks_leave_nothing_to_the_cpu(name):
    pytest.importorskip("ethosu")
    record = convert(SHARED / "models" / f"{name}.onnx", target="ethos-u")[0].report.verification
    assert (record.runtime, record.npu.cpu_operators) == ("tflite-micro", 0)


def test_unsigned_ports_are_moved_as_signed_codes():
    model = graph(
        """(uint8[1,6,6,3] x) => (uint8[1,4,6,6] y) {
            t = Transpose<perm=[0,3,1,2]>(x) a = DequantizeLinear(t, g_s, g_z)
            w = Weight(c, gw) r = Conv(a, w) y = QuantizeLinear(r, g_s, g_z) }""",
        g=grid(0.02, 128),
        gw=grid(0.01, 0, np.int8),
        c=codes(4, 3, 1, 1),
    )
    result, flat = convert(model, target="tflite-micro")
    assert [op.kind for op in flat.operators] == ["QUANTIZE", "CONV_2D", "TRANSPOSE", "QUANTIZE"]
    assert result.report.verification.outputs_db["y"] > 40


def test_five_axes_are_padded_and_sliced_one_at_a_time():
    model = graph(
        """(float[1,2,3,4,4] x) => (float[1,3,2,3,5] y) {
            a = Pair(x, g) p = Pad(a, widths) s = Slice(p, starts, ends, axes, steps) y = Pair(s, g) }""",
        g=grid(0.03, 100),
        widths=np.int64([0, 1, 0, 0, 1, 0, 0, 1, 1, 0]),
        starts=np.int64([0, 0]),
        ends=np.int64([9, 9]),
        axes=np.int64([2, 3]),
        steps=np.int64([2, 2]),
    )
    record = convert(model, target="tflite-micro")[0].report.verification
    assert record.runtime == "tflite-micro" and record.outputs_db["y"] > 45


def test_an_arg_max_over_channels_goes_to_the_npu():
    pytest.importorskip("ethosu")
    text = "(float[1,5,8,8] x) => (int64[1,1,8,8] y) { a = Pair(x, g) y = ArgMax<axis=1>(a) }"
    assert convert(graph(text, g=grid(0.03, 128)), target="ethos-u")[0].report.verification.npu.cpu_operators == 0


def test_a_negative_index_counts_from_the_end_in_micro():
    text = "(float[8,4] x, int64[3] at) => (float[3,4] y) { a = Pair(x, g)   r = Gather(a, at)   y = Pair(r, g) }"
    result, _ = convert(graph(text, g=grid(0.03, 0, np.int8)), target="tflite-micro")
    rows, picks = codes(8, 4), np.int32([-1, 2, -8])
    np.testing.assert_array_equal(tflite_micro.run(result.model, [[rows, picks]], 1, 2**16)[0][0], rows[picks])


def masked_softmax(length):
    return graph(
        f"""(float[1,{length}] x, bool[1,{length}] seen) => (float[1,{length}] y) {{
        a = Pair(x, g) m = Where(seen, zero, fill) s = Add(a, m) w = Softmax(s) y = Pair(w, h) }}""",
        g=grid(2e-4, 0, np.int16),
        h=grid(2**-15, 0, np.int16),
        zero=0.0,
        fill=-1e9,
    )


def test_masked_slots_may_take_weight_only_if_the_loss_is_accepted():
    options = {"format": "tflite", "target": "tflite-micro"}
    assert "target-limit" not in finding_codes(requant.optimize(masked_softmax(64), **options).report)
    with pytest.raises(requant.VerificationError, match="can give masked slots 6%"):
        requant.optimize(masked_softmax(1000), **options)
    assert "target-limit" in finding_codes(requant.optimize(masked_softmax(1000), allow=["loss"], **options).report)
