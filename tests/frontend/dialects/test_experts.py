import numpy as np
import pytest
from dialects import decibels, standard
from graphs import codes, floats, graph


def assert_spelled_alike(model):
    assert decibels(model, standard(model)[0]) > 60


def mixture(call, **constants):
    text = f"""(float[1,n,32] x) => (float[1,n,32] y) {{
        flat = Flatten<axis=2>(x)   route = MatMul(flat, router)   y = com.microsoft.{call} }}"""
    return graph(text, router=floats(32, 4) / 3, up_bias=floats(4, 64), down_bias=floats(4, 32), **constants)


SWIGLU = 'k=2, activation_type="swiglu", swiglu_fusion=1'
GPT_OSS = ", normalize_routing_weights=1, swiglu_limit=0.7, activation_alpha=1.7, activation_beta=1.0"


@pytest.mark.parametrize("more", ["", GPT_OSS])
@pytest.mark.parametrize(("bits", "blocks"), [(4, 0), (8, 0), (4, 2)])
def test_quantized_experts(bits, blocks, more):
    shape, size = ((blocks,), ", block_size=16") if blocks else ((), "")
    weights = {name: codes(4, n, 4 * bits, low=0, high=255, dtype=np.uint8) for name, n in (("up", 64), ("down", 32))}
    scales = {f"{name}_s": (1 + floats(4, len(w[0]), *shape) ** 2) / 2**bits / 4 for name, w in weights.items()}
    call = (
        f"QMoE<{SWIGLU}, expert_weight_bits={bits}{size}{more}>(x, route, up, up_s, up_bias, down, down_s, down_bias)"
    )
    assert_spelled_alike(mixture(call, **weights, **scales))


@pytest.mark.parametrize("normalized", [0, 1])
@pytest.mark.parametrize("activation", ["relu", "gelu", "silu", "identity"])
def test_float_experts(activation, normalized):
    settings = f'k=2, activation_type="{activation}", normalize_routing_weights={normalized}'
    call = f"MoE<{settings}>(x, route, up, up_bias, down, down_bias)"
    assert_spelled_alike(mixture(call, up=floats(4, 64, 32) / 6, down=floats(4, 32, 64) / 8))


@pytest.mark.parametrize(("kind", "columns"), [(0, 32), (1, 32), (1, 5)])
def test_bnb4_weights(kind, columns):
    call = f"MatMulBnb4<K=48, N={columns}, block_size=32, quant_type={kind}>(x, w, peaks)"
    weights, peaks = codes(24 * columns, low=0, high=255, dtype=np.uint8), 1 + floats(-(-48 * columns // 32)) ** 2
    text = f"(float[n,48] x) => (float[n,{columns}] y) {{ y = com.microsoft.{call} }}"
    assert_spelled_alike(graph(text, w=weights, peaks=peaks))
