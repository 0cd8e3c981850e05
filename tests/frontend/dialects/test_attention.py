import numpy as np
import pytest
from dialects import decibels, standard
from graphs import codes, floats, graph, grid, ops, optimized, run
from onnx.reference import ReferenceEvaluator

MS = "com.microsoft"
MASKS = {
    "none": None,
    "flags": np.int32([[1, 1, 1, 1, 1], [0, 1, 1, 1, 0]]),
    "square": (codes(2, 3, 5) > -30).astype(np.int32) | np.int32([1, 0, 0, 0, 0]),
    "ends": np.int32([5, 3]),
    "ends and starts": np.int32([5, 4, 0, 1]),
}


def check(nodes, outputs, inputs, opset=21, **constants):
    types = {"f": "float", "i": "int32", "b": "bool"}
    given = ", ".join(f"{types[array.dtype.kind]}{list(array.shape)} {name}" for name, array in inputs.items())
    made = ", ".join(f"float[{','.join('?' * count)}] {name}" for name, count in outputs.items())
    model = graph(f"({given}) => ({made}) {{ {nodes} }}", opset, **constants)
    samples = {name: array[None] for name, array in inputs.items()}
    assert ops(optimized(model, samples=samples)[0]) == ops(model)
    assert decibels(model, standard(model, target="tensorrt", samples=samples)[0], [inputs]) > 90


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("mask", MASKS)
def test_attention_with_its_own_projection(mask, causal):
    masks = {} if MASKS[mask] is None else {"mask": MASKS[mask]}
    check(
        f"""y, present = {MS}.Attention<num_heads=4, unidirectional={causal}>(
            x, w, b, {"mask" if masks else '""'}, past)""",
        {"y": 3, "present": 5},
        {"x": floats(2, 3, 8), "past": floats(2, 2, 4, 2, 4, seed=1), **masks},
        w=floats(8, 48, spread=0.4), b=floats(48),
    )  # fmt: skip


def test_attention_with_unequal_widths_and_a_bias_of_scores():
    check(
        f'y = {MS}.Attention<num_heads=4, qkv_hidden_sizes=[16,16,24], scale=0.3>(x, w, b, "", "", extra)',
        {"y": 3},
        {"x": floats(2, 3, 8), "extra": floats(1, 4, 3, 3)},
        w=floats(8, 56, spread=0.4), b=floats(56),
    )  # fmt: skip


@pytest.mark.parametrize("scales", [0.006, np.linspace(0.004, 0.008, 48)])
def test_attention_on_codes(scales):
    model = graph(
        f"""(float[2,5,8] x) => (float[2,5,16] y) {{ q, s, z = DynamicQuantizeLinear(x)
            y = {MS}.QAttention<num_heads=4>(q, w, b, s, g_s, mask, z, g_z) }}""",
        w=codes(8, 48), b=floats(48), g=grid(scales, 0, np.int8), mask=MASKS["flags"],
    )  # fmt: skip
    assert ops(optimized(model)[0]) == ops(model)
    assert decibels(model, standard(model)[0]) > 90


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("mask", ["none", "flags", "ends"])
def test_multi_head_attention(mask, causal):
    masks = {} if MASKS[mask] is None else {"mask": MASKS[mask]}
    new = {name: floats(2, 3, 16, seed=seed) for seed, name in enumerate("qkv")}
    check(
        f"""y, keys, values = {MS}.MultiHeadAttention<num_heads=4, unidirectional={causal}>(
            q, k, v, b, {"mask" if masks else '""'}, extra, pk, pv)""",
        {"y": 3, "keys": 4, "values": 4},
        {**new, "pk": floats(2, 4, 2, 4), "pv": floats(2, 4, 2, 4, seed=1), "extra": floats(1, 1, 3, 5), **masks},
        b=floats(48),
    )


def test_cross_attention_on_keys_that_are_split_already():
    inputs = {"q": floats(2, 3, 16), "k": floats(2, 4, 5, 4), "v": floats(2, 4, 5, 4, seed=1)}
    check(f"y = {MS}.MultiHeadAttention<num_heads=4>(q, k, v)", {"y": 3}, inputs)


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("mask", [floats(3, 5), MASKS["square"][:, None] > 0])
@pytest.mark.parametrize("flags", ["scale=0.3", "is_causal=1", "softcap=2.0"])
def test_the_standard_attention(flags, mask, flat):
    heads = {"q": 8, "k": 4, "v": 4}
    new = {n: floats(*((2, 3, h * 6) if flat else (2, h, 3, 6)), seed=ord(n)) for n, h in heads.items()}
    check(
        f"y, keys, values = Attention<{flags}{', q_num_heads=8, kv_num_heads=4' * flat}>(q, k, v, mask, pk, pv)",
        {"y": 4 - flat, "keys": 4, "values": 4},
        {**new, "mask": mask, "pk": floats(2, 4, 2, 6), "pv": floats(2, 4, 2, 6, seed=1)},
        opset=23,
    )


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("as_floats", [False, True])
def test_a_query_that_sees_no_key_gives_zeros(as_floats, causal):
    seen = np.array([[0, 1, 1], [0, 0, 0], [1, 0, 1]], bool)
    mask = np.where(seen, 0, -np.inf).astype("f") if as_floats else seen
    model = graph(
        f"(float[2,4,3,6] x) => (float[2,4,3,6] y) {{ y = Attention<is_causal={causal}>(x, x, x, mask) }}",
        23,
        mask=mask,
    )
    assert decibels(model, standard(model, target="tensorrt")[0]) > 90


def test_a_mask_that_ends_early_hides_the_other_keys():
    inputs = {"q": floats(2, 4, 3, 6), "k": floats(2, 4, 5, 6), "v": floats(2, 4, 5, 6, seed=1), "mask": floats(3, 4)}
    model = graph("(float[2,4,3,6] q, float[2,4,5,6] k, float[2,4,5,6] v, float[3,4] mask) => (float[2,4,3,6] y)"
        "{ y = Attention(q, k, v, mask) }", 24)  # fmt: skip
    (want,) = ReferenceEvaluator(model).run(None, inputs)
    np.testing.assert_allclose(run(standard(model, target="tensorrt")[0], [inputs])[0][0], want, atol=1e-5)


def step(past, new, lengths, total):
    return {
        "x": floats(len(lengths), new, 16 * 16),
        "pk": floats(len(lengths), 4, past, 16, seed=1),
        "pv": floats(len(lengths), 4, past, 16, seed=2),
        "last": np.int32(lengths) - 1,
        "total": np.int32([total]),
    }


@pytest.mark.parametrize(
    "flags",
    [
        "scale=0.1",
        "do_rotary=1",
        "do_rotary=1, rotary_interleaved=1",
        "local_window_size=3",
        "softcap=2.0",
        "smooth_softmax=1",
    ],
)
def test_group_query_attention_at_every_stage_of_decoding(flags):
    angles = ", cos, sin" * ("do_rotary" in flags)
    model = graph(
        f"""(float[B,S,256] x, float[B,4,P,16] pk, float[B,4,P,16] pv, int32[B] last, int32[1] total)
            => (float[B,S,128] y, float[B,4,T,16] keys, float[B,4,T,16] values) {{
            y, keys, values = {MS}.GroupQueryAttention<num_heads=8, kv_num_heads=4, {flags}>(
                x, "", "", pk, pv, last, total{angles}) }}""",
        cos=floats(40, 8), sin=floats(40, 8, seed=1),
    )  # fmt: skip
    prompt, token, more = step(0, 6, [6, 6], 6), step(6, 1, [7, 4], 7), step(5, 3, [8], 8)
    result, _ = standard(model, samples={name: array[None] for name, array in token.items()})
    assert decibels(model, result, [prompt, token, more, step(9, 1, [5, 3], 5)]) > 90


def assert_same_when_spelled(model, feed):
    result = standard(model)[0]
    np.testing.assert_allclose(run(result, [feed])[0][0], run(model, [feed])[0][0], atol=1e-4)


def grouped(extra_input, rest, count, room, total, **constants):
    model = graph(
        f"""(float[B,S,64] q, float[B,S,32] k, float[B,S,32] v, float[B,2,P,16] pk, float[B,2,P,16] pv, int32[B] last,
             int32 total, {extra_input}) => (float[B,S,64] y, float[B,2,L,16] key, float[B,2,L,16] value) {{
            y, key, value = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2,
                do_rotary={int(bool(constants))}>(q, k, v, pk, pv, last, total, {rest}) }}""",
        **constants,
    )  # fmt: skip
    shapes = {
        "q": (1, count, 64),
        "k": (1, count, 32),
        "v": (1, count, 32),
        "pk": (1, 2, room, 16),
        "pv": (1, 2, room, 16),
    }
    feed = {name: floats(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    return model, feed | {"last": np.int32([total - 1]), "total": np.array(total, np.int32)}


def test_the_bias_of_grouped_attention_may_be_shorter_than_its_cache():
    model, feed = grouped("float[B,1,S,T] bias", '"", "", "", bias', 1, 32, 21)
    assert_same_when_spelled(model, feed | {"bias": floats(1, 1, 1, 21)})


@pytest.mark.parametrize(("positions", "past"), [([1, 1, 0, 1, 2, 3], 0), ([9], 5)])
def test_a_first_prompt_counts_on_from_its_first_position(positions, past):
    angles, count = floats(64, 8), len(positions)
    model, feed = grouped(
        "int64[B,S] at", "cos, sin, at", count, past, past + count, cos=np.cos(angles), sin=np.sin(angles)
    )
    assert_same_when_spelled(model, feed | {"at": np.array([positions])})


def test_a_single_query_is_not_causal():
    text = """(float[1,S,32] q, float[1,T,32] k, float[1,T,32] v) => (float[1,S,32] y) {
        y = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, v) }"""
    assert_same_when_spelled(graph(text), {"q": floats(1, 1, 32), "k": floats(1, 5, 32), "v": floats(1, 5, 32, seed=1)})


def test_a_mask_of_lengths_and_offsets_has_no_starts():
    text = """(float[2,5,32] q) => (float[2,5,32] y) {
        y = com.microsoft.MultiHeadAttention<num_heads=2>(q, q, q, "", m) }"""
    assert_same_when_spelled(graph(text, m=np.int32([5, 3, 0, 5, 10, 0, 5, 10])), {"q": floats(2, 5, 32)})
