import numpy as np
import pytest
from dialects import decibels, standard
from graphs import codes, feeds, finding_codes, floats, graph, grid, ops

import requant

MS = "com.microsoft"
CONSTANTS = {"gain": floats(8) + 1, "bias": floats(8, seed=1), "m": floats(8, 8), "k": floats(4, 4, 3)}


@pytest.mark.parametrize("opset", [13, 21])
@pytest.mark.parametrize(
    "nodes",
    [
        "y = SimplifiedLayerNormalization<epsilon=0.1>(x, gain)",
        "y = SimplifiedLayerNormalization<axis=1>(x, whole)",
        f"y = {MS}.SkipLayerNormalization<epsilon=0.1>(x, skip, gain, bias, gain)",
        f'a, "", "", b = {MS}.SkipLayerNormalization(x, skip, gain)   y = Mul(a, b)',
        f'a, "", "", b = {MS}.SkipSimplifiedLayerNormalization(x, skip, gain, bias)   y = Mul(a, b)',
        f"y = {MS}.Gelu(x)",
        f"y = {MS}.BiasGelu(x, bias)",
        f"y = {MS}.FastGelu(x, bias)",
        f"y = {MS}.QuickGelu(x)",
        f"y = {MS}.FusedMatMul<alpha=0.5, transB=1>(x, m)",
        f'y = {MS}.FusedConv<pads=[1,1], activation="Clip", activation_params=[-1.0, 2.0]>(x, k, "", skip)',
        f'y = {MS}.FusedConv<pads=[1,1], activation="HardSigmoid", activation_params=[0.3, 0.4]>(x, k)',
        f"""f = Flatten<axis=2>(x)   g = {MS}.FusedGemm<activation="LeakyRelu", activation_alpha=0.3>(f, m, bias)
            s = Shape(x)   y = Reshape(g, s)""",
    ],
)
def test_a_fused_op_is_kept_for_onnx_runtime_and_spelled_for_others(nodes, opset):
    text = f"(float[N,4,8] x, float[N,4,8] skip) => (float[N,4,8] y) {{ {nodes} }}"
    model = graph(text, opset, whole=floats(4, 8), **CONSTANTS)
    assert decibels(model, standard(model)[0]) > 100
    assert ops(requant.optimize(model).model) == ops(model)


@pytest.mark.parametrize("quantized", [False, True])
def test_the_embedding_norm_is_spelled(quantized):
    tables = {"words": (20, 8), "places": (9, 8), "kinds": (2, 8), "gain": (8,), "bias": (8,)}
    constants = {n: codes(*s, low=0, high=255, dtype=np.uint8) if quantized else floats(*s) for n, s in tables.items()}
    grids = ", g_s" * 5 + ", g_z" * 5 if quantized else ""
    model = graph(
        f"""(int32[N,S] ids, int32[N,S] kind, int32[N,S] mask) => (float[N,S,8] y, int32[N] lengths) {{
            y, lengths = {MS}.{"Q" * quantized}EmbedLayerNormalization(
                ids, kind, {", ".join(tables)}, mask{grids}) }}""",
        g=grid(0.02, 120), **constants,
    )  # fmt: skip
    mask = np.int32([[1, 1, 1], [1, 1, 0]])
    inputs = [{"ids": np.int32([[3, 19, 0], [7, 7, 1]]), "kind": 1 - mask, "mask": mask}]
    assert decibels(model, standard(model, samples={n: a[None] for n, a in inputs[0].items()})[0], inputs) > 100


def test_an_op_with_no_spelling_is_an_error_that_names_it():
    model = graph(
        f"(float[1,8,8,8] x) => (float[1,8,8,8] y) {{ y = {MS}.FusedMatMul<transBatchA=1>(x, m) }}", **CONSTANTS
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    with pytest.raises(requant.VerificationError, match="cannot take FusedMatMul") as caught:
        requant.optimize(model, target="tensorrt")
    (finding,) = (each for each in caught.value.report.findings if each.severity == "error")
    assert "FusedMatMul" in finding.message and finding.notes == ("its `transBatchA` is 1",)
    assert "unsupported-op" not in finding_codes(requant.optimize(model).report)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("shape", "half", "call"),
    [
        ("2,3,16", 4, f"{MS}.RotaryEmbedding<{{}}>(x, at, cos, sin)"),
        ("2,3,16", 2, f"{MS}.RotaryEmbedding<{{}}, num_heads=2, rotary_embedding_dim=4>(x, first, cos, sin)"),
        ("2,2,3,8", 4, f"{MS}.RotaryEmbedding<{{}}>(x, at, cos, sin)"),
        ("2,3,16", 4, "RotaryEmbedding<{}, num_heads=2>(x, cos, sin, at)"),
        ("2,2,3,8", 2, "RotaryEmbedding<{}, rotary_embedding_dim=4>(x, cos, sin, at)"),
    ],
)
def test_rotary_embeddings_are_spelled(shape, half, call, interleaved):
    model = graph(
        f"(float[{shape}] x) => (float[{shape}] y) {{ y = {call.format(f'interleaved={interleaved}')} }}",
        opset=23, cos=floats(9, half), sin=floats(9, half, seed=1), at=[[0, 1, 2], [8, 4, 5]], first=[3],
    )  # fmt: skip
    assert decibels(model, standard(model, target="tensorrt")[0], feeds(model)) > 100
