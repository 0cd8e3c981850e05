"""What is fused, what is never copied, and that verification would notice a plan that is wrong."""

import numpy as np
import onnx
import pytest
from graphs import codes, feeds, floats, graph, grid, run
from hypothesis import given
from hypothesis import strategies as st
from native_cases import block_model, compiled, kernels_of

import requant
from requant.backends.native import plan
from requant.backends.native.library import Library
from requant.backends.native.plan.epilogues import as_clamp
from requant.backends.native.plan.memory import assign_offsets
from requant.backends.native.plan.steps import Buffer

pytest.importorskip("ziglang")

CONSTANTS = {"c": codes(16, 16, 1, 1), "gw": grid(0.004, 0, np.int8), "g": grid(0.03, 120), "h": grid(0.05, 90)}


def between_ports(nodes, **constants):
    """The steps between the rounding of the input and the output. The result is verified, and within a step."""
    text = f"(float[1,16,6,6] x) => (y) {{ a = Pair(x, g)   w = Weight(c, gw)   {nodes} }}"
    model = onnx.shape_inference.infer_shapes(graph(text, **CONSTANTS, **constants))
    result, (feed,) = compiled(model, verify=True), feeds(model, 1)
    assert np.abs(Library(result.model).run(None, feed)[0] - run(model, [feed])[0][0]).max() < 0.051
    assert all(layer.integer for layer in result.report.layers)
    assert not any(rewrite.fidelity == "lossy" for rewrite in result.report.rewrites)
    return kernels_of(result)[2:-2]


def test_a_leaky_slope_and_a_clamp_for_each_channel_stay_in_the_epilogue():
    nodes = "r = Conv(a, w)   l = PRelu(r, slopes)   p = Pair(l, h)   m = Min(p, tops)   y = Pair(m, h)"
    assert between_ports(nodes, slopes=floats(16, 1, 1), tops=np.abs(floats(16, 1, 1, seed=1))) == ["conv_u8"]


def test_a_chain_with_pairs_inside_is_one_table():
    nodes = "r = Conv(a, w)   p = Pair(r, h)   s = Sigmoid(p)   q = Pair(s, unit)   m = Mul(p, q)   y = Pair(m, g)"
    assert between_ports(nodes, unit=grid(1 / 255)) == ["conv_u8+look_up"]


def test_a_residual_joins_the_layer():
    assert between_ports("r = Conv(a, w)   p = Pair(r, h)   s = Add(p, a)   y = Pair(s, h)") == ["conv_u8+add_u8"]


def test_a_layer_needs_no_pair_on_its_output():
    nodes = "f = Conv(a, w)   p = Pair(f, g)   r = Conv(p, w)   s = Add(r, p)   t = Tanh(s)   y = Pair(t, h)"
    assert between_ports(nodes) == ["conv_u8", "conv_u8+dequantize_u8+add+hyperbolic_tangent+scale_to_u8"]


def test_a_split_and_a_concat_copy_nothing():
    nodes = """r = Conv(a, w)   p = Pair(r, g)   left, right = Split<axis=1, num_outputs=2>(p)
        v = Weight(narrow, gw)   s = Conv(left, v)   t = Conv<pads=[1,1,1,1]>(right, square)
        ps = Pair(s, h)   pt = Pair(t, h)   y = Concat<axis=1>(ps, pt)"""
    nodes = f"square = Weight(wide, gw)   {nodes}"
    assert between_ports(nodes, narrow=codes(5, 8, 1, 1), wide=codes(9, 8, 3, 3)) == ["conv_u8"] * 3


def test_padding_joins_the_window():
    nodes = "p = Pad(a, pads)   r = Conv(p, w)   y = Pair(r, h)"
    assert between_ports(nodes, pads=np.array([0, 0, 1, 0, 0, 0, 2, 3])) == ["conv_u8"]


@given(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=12))
def test_buffers_that_live_together_never_overlap(drawn):
    lives = {Buffer(size): range(min(ends), max(ends) + 1) for size, *ends in drawn}
    total = assign_offsets([[x for x, life in lives.items() if moment in (life[0], life[-1])] for moment in range(10)])
    for moment in range(10):
        used = [at for x, life in lives.items() if moment in life for at in range(x.offset, x.offset + x.size)]
        assert len(set(used)) == len(used) and max(used, default=-1) < total


@given(st.integers(0, 255), st.integers(0, 255), st.sampled_from([0, 128, 3]))
def test_a_clamp_is_recognized_in_its_table(one, other, shift):
    table = (np.arange(256).clip(*sorted((one, other))) + shift).astype(np.uint8)
    low, high, added = as_clamp(table)
    assert np.array_equal((np.arange(256).clip(low, high) + added).astype(np.uint8), table)
    assert as_clamp(np.arange(256, dtype=np.uint8) // 2) is None


def test_verification_notices_memory_that_is_reused_too_soon(monkeypatch):
    monkeypatch.setattr(
        plan, "assign_offsets", lambda uses, reuse: assign_offsets(uses, reuse=False) if not reuse else _overlaid(uses)
    )
    with pytest.raises(requant.VerificationError):
        compiled(block_model()[0], verify=True)


def _overlaid(uses):
    return max(-(-buffer.size // 64) * 64 for buffers in uses for buffer in buffers)


def test_verification_notices_a_fusion_that_is_one_code_off(monkeypatch):
    """Regions are cut at the pair, so only the comparison with the unfused model can see it."""
    monkeypatch.setattr("requant.backends.native.plan.epilogues._limits", lambda clamp, channels: (0, 101))
    with pytest.raises(requant.VerificationError, match="run one by one"):
        between_ports("r = Conv(a, w)   p = Pair(r, h)   m = Min(p, tops)   y = Pair(m, h)", tops=_near(0.5))


def _near(value):
    return np.array([value] * 15 + [value + 0.05]).reshape(16, 1, 1)
