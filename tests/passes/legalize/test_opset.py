import numpy as np
import onnx
import pytest
from graphs import codes, graph, grid, largest_error, ops, optimized

import requant

CONSTANTS = {"g": grid(0.03, 128), "wide": grid(1e-4, 0, np.int16), "axes": np.int64([2]), "pads": np.int64([1] * 8)}


def model_of(nodes, **constants):
    text = f"(float[1,4,6,6] x) => (y) {{ a = Pair(x, g)  {nodes} }}"
    return onnx.shape_inference.infer_shapes(graph(text, 22, **CONSTANTS, **constants))


def capped(folder, opset):
    (path := folder / "chip.toml").write_text(f"max_opset = {opset}")
    return str(path)


@pytest.mark.parametrize(
    ("nodes", "opset"),
    [
        ("y = ReduceMean(a, axes)", 13),
        ("y, z = Split<axis=1, num_outputs=2>(a)", 13),
        ("y = HardSwish(a)", 14),
        ('y = Pad<mode="wrap">(a, pads)', 19),
        ("y = Gelu(a)", 20),
        ("y = Pair(a, wide)", 21),
        ("y = MaxPool<kernel_shape=[2,2], strides=[4,4], ceil_mode=1>(a)", 22),
    ],
)
def test_a_result_has_the_oldest_opset_that_its_ops_need(nodes, opset):
    result, _ = optimized(model := model_of(nodes), target="generic", exact=True)
    assert result.opset_import[0].version == opset and largest_error(model, result) == 0


def test_newer_ops_and_types_are_replaced_under_a_cap(tmp_path):
    nodes = "w = Weight(c, gw)  r = Conv(a, w)  b = Pair(r, g)  y = Gelu(b)"
    model = model_of(nodes, c=codes(4, 4, 1, 1, low=-7, high=7, dtype="int4"), gw=grid(0.1, 0, "int4"))
    result, _ = optimized(model, target=capped(tmp_path, 17))
    assert result.opset_import[0].version <= 17 and result.ir_version <= 8 and "Erf" in ops(result)
    assert largest_error(model, result) < 1e-5


def test_what_no_older_opset_has_is_an_error(tmp_path):
    with pytest.raises(requant.VerificationError, match=r"needs opset 19.*no such Pad"):
        optimized(model_of('y = Pad<mode="wrap">(a, pads)'), target=capped(tmp_path, 17))


@pytest.mark.parametrize("opset", ["11", '"19"', "true"])
def test_a_cap_is_a_number_from_13_up(tmp_path, opset):
    with pytest.raises(requant.InputError, match="from 13 up"):
        optimized(model_of("y = Sin(a)"), target=capped(tmp_path, opset))


@pytest.mark.parametrize(
    ("base", "options"),
    [
        ("onnx-integer", {"format": "integer"}),
        ("onnx-integer", {"format": "integer", "integer_io": True}),
        ("onnx-integer", {"format": "integer", "standard_ops": True}),
        ("generic", {"format": "primitives"}),
    ],
)
def test_a_cap_binds_the_other_onnx_formats(tmp_path, base, options):
    (path := tmp_path / "chip.toml").write_text(f'extends = "{base}"\nmax_opset = 17')
    nodes = "w = Weight(c, gw)  r = Conv(a, w)  b = Pair(r, g)  m = ReduceMean(b, axes)  y = Pair(m, g)"
    model = model_of(nodes, c=codes(4, 4, 1, 1), gw=grid(0.01, 0, np.int8))
    result, report = optimized(model, target=str(path), **options)
    assert result.opset_import[0].version <= 17 and report.verification.passed
    with pytest.raises(requant.VerificationError, match=r"needs opset.*no such Pad"):
        optimized(model_of('p = Pad<mode="wrap">(a, pads) y = Pair(p, g)'), target=str(path), **options)


def test_float16_pairs_need_opset_19(tmp_path):
    with pytest.raises(requant.VerificationError, match=r"needs opset 19.*no such DequantizeLinear"):
        optimized(model_of("y = Sin(a)"), target=capped(tmp_path, 17), format="float16")
