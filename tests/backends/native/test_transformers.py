"""Attention, dynamic quantization and 4-bit blocks, against ONNX Runtime and the interpreter, on every path."""

import numpy as np
import pytest
from graphs import floats, graph, run
from native_cases import compiled, kernels_of, on_each_path
from transformer_cases import (
    ATTENTIONS,
    attention_feed,
    attention_model,
    block_model,
    dynamic_constants,
    dynamic_conv,
    dynamic_layer,
    encoder,
    sentences,
)

from requant.execution.metrics import sqnr_db
from requant.program.interpret import interpret

pytest.importorskip("ziglang")


def check(model, result, feeds, floor):
    """Every path gives the same bits, and those lie this many dB from the reference."""
    libraries = on_each_path(result.model, threads=2).values()
    for feed, (want,) in zip(feeds, run(model, feeds), strict=True):
        first, *others = (library.run(None, feed)[0] for library in libraries)
        assert all(np.array_equal(first, other, equal_nan=True) for other in others)
        assert np.array_equal(known := ~np.isnan(want), ~np.isnan(first))
        assert sqnr_db([want[known]], [first[known]]) > floor


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_is_one_kernel_at_any_size(name):
    case = ATTENTIONS[name]
    result = compiled(model := attention_model(case))
    assert kernels_of(result).count("attend") == 1 and not any("softmax" in each for each in kernels_of(result))
    feeds = [attention_feed(case, *sizes) for sizes in ((2, 19, 19), (1, 1, 101), (3, 70, 1), (1, 45, 50), (1, 600, 6))]
    check(model, result, feeds, 50 if "Pair" in case.weights else 110)


@pytest.mark.parametrize("name", ["kept, then biased", "shared heads", "guarded", "quantized throughout"])
def test_firmware_and_the_interpreter_attend_alike(name):
    case = ATTENTIONS[name]
    feed = attention_feed(case, 2, 5, 9)
    result = compiled(model := attention_model(case), "c", input_shapes={key: x.shape for key, x in feed.items()})
    program, (want,) = result.artifact.plan.program, run(model, [feed])[0]
    for (got,) in (interpret(program, [*feed.values()]), result.artifact.load(None).session(feed)):
        assert sqnr_db([want], [got]) > 110


def test_attention_to_no_keys_gives_zeros():
    case = ATTENTIONS["plain"]
    for library in on_each_path(compiled(attention_model(case)).model).values():
        assert not library.run(None, attention_feed(case, 2, 3, 0))[0].any()
        assert library.run(None, attention_feed(case, 2, 0, 3))[0].shape == (2, 4, 0, 24)


def test_scores_take_no_memory_beyond_a_tile():
    case = ATTENTIONS["padding"]
    shapes = {name: x.shape for name, x in attention_feed(case, 1, 2000, 2000).items()}
    assert compiled(attention_model(case), input_shapes=shapes).report.footprint.workspace_bytes < 2000 * 2000


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_a_dynamic_product_rounds_as_the_model_does(dtype):
    text = f"(float[n,t,100] x) => (float[n,t,70] y) {{ {dynamic_layer('a', 'x', 'y')} }}"
    result = compiled(model := graph(text, **dynamic_constants("a", 100, 70, dtype)), verify=True)
    assert kernels_of(result) == ["ranges", "measure", "divide_by_measured", "conv_u8"]
    assert all(layer.integer for layer in result.report.layers)
    assert [finding.code for finding in result.report.findings] == ["batch-dependent"]
    inputs = [floats(2, 9, 100), floats(1, 400, 100) + 9, -np.abs(floats(1, 1, 100)), floats(1, 2, 100) * 0]
    check(model, result, [{"x": x} for x in (*inputs, np.rint(floats(3, 5, 100) * 40).clip(-255, 255))], 120)
    for x in inputs:
        assert (
            sqnr_db(
                run(model, [{"x": x}])[0],
                interpret(compiled(model, "c", input_shapes={"x": x.shape}).artifact.plan.program, [x]),
            )
            > 120
        )


@pytest.mark.parametrize("groups", [1, 6])
def test_a_dynamic_conv_pads_with_its_measured_zero_point(groups):
    result = compiled(model := dynamic_conv(groups), verify=True)
    assert "conv_u8" in kernels_of(result)
    check(model, result, [{"x": floats(n, 6, t) + shift} for n, t, shift in ((1, 1, 0), (2, 300, 1), (1, 9, -2))], 120)


def test_samples_make_a_dynamic_conv_static_and_leave_a_product_alone():
    conv = compiled(dynamic_conv(), samples={"x": floats(4, 1, 6, 30)}, allow=["calibrate"])
    text = compiled(encoder(), samples=[sentences(2, 9)], allow=["calibrate"])
    assert "measure" not in kernels_of(conv) and "measure" in kernels_of(text)
    assert not any(rewrite.fidelity == "lossy" for rewrite in text.report.rewrites)


@pytest.mark.parametrize(("size", "zeros"), [(32, False), (32, True), (64, True)])
def test_blocks_of_4_bits_stay_packed(size, zeros):
    result = compiled(model := block_model(size, zeros))
    assert kernels_of(result) == ["round_blocks", "block_product"]
    assert result.report.footprint.constant_bytes < 192 * 75
    worst = np.where(np.arange(192) < 96, 1, -1).astype(np.float32)[None]
    inputs = [*(floats(rows, 192) for rows in (1, 2, 7, 17)), worst]
    check(model, result, [{"x": x} for x in inputs], 100)
    fixed = compiled(model, "c", input_shapes={"x": (7, 192)}).artifact.plan.program
    assert sqnr_db(run(model, [{"x": inputs[2]}])[0], interpret(fixed, inputs[2:3])) > 100


def test_a_whole_encoder_is_verified_and_takes_any_length():
    result = compiled(model := encoder(), verify=True)
    kernels = kernels_of(result)
    assert result.report.verification.passed and kernels.count("attend") == 1
    assert {"conv_u8+gelu", "conv_u8+add", "add+layer_norm+multiply"} <= set(kernels)
    check(model, result, [sentences(*sizes) for sizes in ((1, 1), (3, 7), (2, 160))], 40)


def test_a_norm_joins_a_product_of_many_rows():
    nodes = f"{dynamic_layer('a', 'x', 'p')}   r = Add(p, x)   y = LayerNormalization(r, gain, shift)"
    constants = dynamic_constants("a", 80, 80) | {"gain": floats(80), "shift": floats(80, seed=1)}
    result = compiled(model := graph(f"(float[900,80] x) => (float[900,80] y) {{ {nodes} }}", **constants))
    assert kernels_of(result)[-1] == "conv_u8+add+layer_norm+multiply+add"
    check(model, result, [{"x": floats(900, 80)}], 120)


def test_gelu_is_as_exact_as_float32():
    model = graph("(float[n] x) => (float[n] y) { y = Gelu(x) }")
    x = np.r_[np.linspace(-9, 9, 20001), 1e30, -1e30].astype(np.float32)
    for library in on_each_path(compiled(model).model).values():
        assert np.allclose(library.run(None, {"x": x})[0], run(model, [{"x": x}])[0][0], rtol=3e-7, atol=6e-7)
