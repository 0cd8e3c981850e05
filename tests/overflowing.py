"""Layers whose weights and inputs overflow every kernel that adds two int8 products in 16 bits."""

import numpy as np
from graphs import graph, grid

STEP = 2.0
"""Of each layer's output."""


def extreme_weights(*shape):
    """Blocks of -128 and of 127, so that neighbours along any axis are alike."""
    blocks = sum(np.indices(shape) // 16) % 2
    return np.where(blocks, 127, -128).astype(np.int8)


def extreme_feeds(model):
    """Every input at the lowest and the highest quantized value, and at random ones."""
    shapes = {value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in model.graph.input}
    rng = np.random.default_rng(0)
    fills = (np.zeros, lambda shape: np.full(shape, 255), lambda shape: rng.choice([0, 255], shape))
    return [{name: np.float32(fill(shape) / 64) for name, shape in shapes.items()} for fill in fills]


def _layer(before, after, op, shape):
    return lambda: graph(
        f"""(float[{before}] x) => (float[{after}] y) {{
            a = Pair(x, g)   w = Weight(k, h)   c = {op}(a, w)   y = Pair(c, o) }}""",
        g=grid(1 / 64, 0), h=grid(1 / 128, 0, np.int8), o=grid(STEP, 128), k=extreme_weights(*shape),
    )  # fmt: skip


def _two_activations():
    return graph(
        """(float[64,32] x, float[32,16] z) => (float[64,16] y) {
            a = Pair(x, g)   b = Pair(z, g)   c = MatMul(a, b)   y = Pair(c, o) }""",
        g=grid(1 / 64, 0), o=grid(STEP, 0),
    )  # fmt: skip


def _wide_input():
    return graph(
        "(float[8,32] x) => (float[8,32] y) { a = Pair(x, g)   w = Weight(k, h)   y = MatMul(a, w) }",
        g=grid(255 / 64 / 65535, 0, np.uint16), h=grid(1 / 128, 0, np.int8), k=extreme_weights(32, 32),
    )  # fmt: skip


LAYERS = {
    "conv": _layer("1,32,4,4", "1,32,4,4", "Conv", (32, 32, 1, 1)),
    "grouped conv": _layer("1,32,5,5", "1,32,4,4", "Conv<group=2>", (32, 16, 2, 2)),
    "depthwise conv": _layer("1,32,6,6", "1,32,4,4", "Conv<group=32>", (32, 1, 3, 3)),
    "matmul": _layer("8,32", "8,32", "MatMul", (32, 32)),
    "matmul on a sequence": _layer("1,24,32", "1,24,32", "MatMul", (32, 32)),
    "gemm": _layer("1,32", "1,32", "Gemm<transB=1>", (32, 32)),
    "two activations": _two_activations,
    "16-bit input": _wide_input,
}
