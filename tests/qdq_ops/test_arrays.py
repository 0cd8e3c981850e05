import warnings

import ml_dtypes
import numpy as np
import onnx
import pytest
from graphs import floats, run
from onnx import helper, numpy_helper

from requant import InputError
from requant.qdq_ops import dequantize, quantize

INTEGERS = [ml_dtypes.int2, ml_dtypes.uint2, ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8, np.int16, np.uint16]
FLOAT8 = [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2, ml_dtypes.float8_e5m2fnuz]
LAYOUTS = [((), {}), ((5,), {"axis": -2}), ((3, 5, 3), {"axis": 2, "block_size": 4})]


def test_the_official_node_tests_pass():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):
        cases = [c for c in load_model_tests(kind="node") if c.name.startswith(("test_quantizel", "test_dequantizel"))]
    assert len(cases) >= 27
    for case in cases:
        (node,) = case.model.graph.node
        function = quantize if node.op_type == "QuantizeLinear" else dequantize
        for inputs, outputs in case.data_sets:
            *arrays, want = (
                numpy_helper.to_array(a) if isinstance(a, onnx.TensorProto) else a for a in inputs + outputs
            )
            got = function(*arrays, **{attribute.name: attribute.i for attribute in node.attribute})
            assert got.dtype == want.dtype, case.name
            np.testing.assert_array_equal(got.astype(np.float64), want.astype(np.float64), case.name)


def reference_pair(x, scale, zero, attributes, **only_quantize):
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "s", "z"], ["q"], **attributes, **only_quantize),
        helper.make_node("DequantizeLinear", ["q", "s", "z"], ["y"], **attributes),
    ]
    constants = [numpy_helper.from_array(np.asarray(a), name) for name, a in zip("xsz", (x, scale, zero), strict=True)]
    graph = helper.make_graph(nodes, "pair", [], [onnx.ValueInfoProto(name="y")], constants)
    return run(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 25)], ir_version=11), [{}])[0][0]


@pytest.mark.parametrize("real", [np.float32, np.float16])
@pytest.mark.parametrize("code", INTEGERS + FLOAT8)
def test_a_pair_has_the_bits_of_the_reference(code, real):
    for shape, attributes in LAYOUTS:
        x = (floats(3, 5, 10) * 10.0 ** floats(3, 5, 10, seed=1).clip(-2, 3)).astype(real)
        scale = np.asarray(np.abs(floats(*shape, seed=2)) + 0.05).astype(real)
        zero = np.asarray((floats(*shape, seed=3) > 0) * (code in INTEGERS)).astype(code)
        got = dequantize(quantize(x, scale, zero, **attributes), scale, zero, **attributes)
        assert got.tobytes() == reference_pair(x, scale, zero, attributes).tobytes()


@pytest.mark.parametrize(
    ("real", "other"), [(np.float32, onnx.TensorProto.FLOAT16), (np.float16, onnx.TensorProto.FLOAT)]
)
def test_precision_is_that_of_the_division(real, other):
    x, scale, zero = floats(500, spread=300).astype(real), real(0.113), np.int16(3)
    got = dequantize(quantize(x, scale, zero, precision=other), scale, zero)
    assert np.array_equal(got, reference_pair(x, scale, zero, {}, precision=other))
    assert not np.array_equal(got, reference_pair(x, scale, zero, {}))


def test_ties_go_to_even_before_the_zero_point_is_added():
    assert quantize([0.5, 1.5, 2.5, -2.5], 1.0, np.int8(1)).tolist() == [1, 3, 3, -1]


def test_infinities_saturate_and_nan_is_the_lowest_code():
    assert quantize([np.inf, -np.inf, 3e9, np.nan], 1.0, output_dtype="int8").tolist() == [127, -128, 127, -128]
    assert quantize([3e9, -3e9, 7], 1.0, output_dtype=np.int32).tolist() == [2**31 - 1, -(2**31), 7]


def test_float8_saturates_unless_told_not_to():
    assert quantize([1e6], 1.0, output_dtype=ml_dtypes.float8_e5m2).astype(float) == 57344
    assert quantize([1e6], 1.0, output_dtype=ml_dtypes.float8_e5m2, saturate=False).astype(float) == np.inf


def test_float16_clamps_in_a_wider_type():
    assert quantize(np.float16([40000]), np.float16(1), np.int16(0)) == 32767
    assert quantize(np.float16([60000, -1]), np.float16(0.5), np.uint16(0)).tolist() == [65535, 0]


def test_bfloat16():
    half = ml_dtypes.bfloat16
    codes = quantize(np.array([1, -300, 40960], half), half(0.5), np.int16(1))
    assert codes.tolist() == [3, -599, 32767]
    values = dequantize(codes, half(0.5), np.int16(1))
    assert values.dtype == half and values.astype(float).tolist() == [1, -300, 16384]


def test_the_difference_from_the_zero_point_neither_wraps_nor_rounds():
    assert dequantize(np.int8([0]), 1.0, 1) == -1
    assert dequantize(np.uint8([0]), 1.0, 255) == -255
    assert dequantize(np.int16([2049]), np.float16(1), 0, output_dtype=np.float32) == 2049


def test_overflow_of_float16_is_infinite_and_warns():
    with pytest.warns(RuntimeWarning, match="127000 does not fit float16"):
        assert dequantize(np.int8([127]), np.float16(1000)) == np.inf


def test_scalars_lists_and_empty_arrays():
    assert quantize(2.6, 0.5).shape == () and quantize(2.6, 0.5) == np.uint8(5)
    assert dequantize([[1, 2]], [0.5, 2.0], 1).tolist() == [[0, 2]]
    assert quantize(np.zeros((2, 0), np.float32), np.ones(0, np.float32)).shape == (2, 0)


X = np.zeros((2, 3), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantize(X, [1.0, 2.0]), r"2 entries, but axis 1 of x has 3(.|\n)*did you mean axis 0"),
        (lambda: quantize(X, [1.0, 2.0], axis=-3), "axis is -3, but x has 2 dimensions"),
        (lambda: quantize(X, np.ones((2, 3))), r"shape \[2, 3\], but without blocks"),
        (lambda: quantize(X, np.ones((2, 1)), block_size=2), r"shape \[2, 1\], but .* needs \[2, 2\]"),
        (lambda: quantize(X, 1.0, block_size=-1), "block_size is -1"),
        (lambda: quantize(X, np.ones(3), np.uint8([0, 0])), r"shape \[3\], but the zero point has shape \[2\]"),
        (lambda: quantize(X, 1.0, np.int8(-128), output_dtype=np.uint8), "is int8, but output_dtype is uint8"),
        (lambda: quantize(X, 1.0, -128), "holds -128, but the quantized type is uint8"),
        (lambda: quantize(X, 1.0, output_dtype="int7"), "'int7'"),
        (lambda: quantize(X, 1.0, axis=0.5), "axis is 0.5"),
        (lambda: quantize(["a"], 1.0), "x is string"),
        (lambda: quantize([[1], [1, 2]], 1.0), "not an array of numbers"),
        (lambda: dequantize(np.int8([0]), 1.0, np.uint32(1)), "zero point is uint32, but x is int8"),
        (lambda: dequantize(np.int16([2049]), 1.0, np.float16(0)), "zero point is float16, but x is int16"),
        (lambda: dequantize(X, 1.0), "x is float32, but must be one of"),
    ],
)
def test_errors_name_both_sides(call, message):
    with pytest.raises(InputError, match=message):
        call()
