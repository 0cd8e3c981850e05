import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest
from graphs import SHARED, graph, grid

import requant
from requant.frontend.inference import infer_operators
from requant.frontend.load import load
from requant.graph.shapes import infer_shapes


def inferred(source):
    model = load(source)
    infer_shapes(model)
    infer_operators(model)
    return model


@pytest.mark.parametrize("domain", ["", "com.microsoft."])
def test_symbolic_dimensions_pass_through(domain):
    text = f"""(float[batch, channels] x) => (float[?, ?] y) {{
        q = {domain}QuantizeLinear<axis=-1>(x, g_s, g_z)
        y = {domain}DequantizeLinear<axis=-1>(q, g_s, g_z) }}"""
    codes, real = (node.outputs[0] for node in inferred(graph(text, g=grid([1, 2, 3], 0, np.int16))).graph)
    assert (codes.dtype, real.dtype) == (ir.DataType.INT16, ir.DataType.FLOAT)
    assert [str(size) for size in codes.shape] == [str(size) for size in real.shape] == ["batch", "channels"]


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ("QuantizeLinear(x, s)", ir.DataType.UINT8),
        ("QuantizeLinear<output_dtype=22>(x, s)", ir.DataType.INT4),
        ("QuantizeLinear(x, s, z)", ir.DataType.FLOAT8E5M2),
        ("DequantizeLinear(z, s)", ir.DataType.BFLOAT16),
        ("DequantizeLinear<output_dtype=10>(z, s)", ir.DataType.FLOAT16),
    ],
)
def test_output_types(node, expected):
    text = f"(bfloat16[2] x) => (int64[?] y) {{ q = {node}  y = Shape(q) }}"
    model = graph(text, 23, s=ml_dtypes.bfloat16(1), z=ml_dtypes.float8_e5m2(0))
    assert inferred(model).graph[0].outputs[0].dtype == expected


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("QuantizeLinear<axis=1>(x, four)", "4 entries, but axis 1 of x has 3"),
        ("QuantizeLinear<axis=2>(x, four)", r"axis is 2, but x has 2 dimensions \(shape \[n, 3\]\)"),
        ("QuantizeLinear<block_size=2>(x, four)", r"shape \[4\], but .* needs \[n, 2\]"),
        ("QuantizeLinear<output_dtype=2>(x, one, z)", "is int8, but output_dtype is uint8"),
        ("QuantizeLinear<output_dtype=99>(x, one)", "type number 99"),
        ("DequantizeLinear(c, one, z)", "zero point is int8, but x is uint8"),
    ],
)
def test_errors_name_the_node_and_both_sides(node, message):
    text = f"(float[n, 3] x, uint8[3] c) => (int64[?] y) {{ [culprit] q = {node}  y = Shape(q) }}"
    model = graph(text, four=np.ones(4), one=1.0, z=np.int8(0))
    for check in (inferred, requant.optimize):
        with pytest.raises(requant.InputError, match=f"Linear `culprit`.*{message}"):
            check(model)


def test_what_a_runtime_runs_is_accepted():
    text = """(float[2, 3] x, bool taken) => (uint8[2, 3] y, uint8[2, 3] w) {
        y = QuantizeLinear<axis=7>(x, single, z)
        w = If(taken) <then_branch = a () => (uint8[2, 3] bad) { bad = QuantizeLinear(x, four) },
                       else_branch = b () => (uint8[2, 3] good) { good = Identity(y) }> }"""
    model = inferred(graph(text, single=np.ones(1), four=np.ones(4), z=np.uint8(0)))
    assert model.graph[0].outputs[0].shape == ir.Shape([2, 3])


@pytest.mark.skipif(not SHARED.exists(), reason="needs the real networks")
def test_real_networks_are_accepted():
    for path in (SHARED / "models" / "odd").glob("*.onnx"):
        nodes = [node for node in inferred(path).graph if node.op_type in ("QuantizeLinear", "DequantizeLinear")]
        assert all(node.outputs[0].dtype for node in nodes), path.name
