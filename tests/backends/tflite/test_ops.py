"""Each op is converted, run against the reference, and looked at."""

import numpy as np
import pytest
from flat_cases import CASES, build, convert, float_kinds, kinds, samples

pytest.importorskip("ai_edge_litert")

FLOAT_AT_16_BITS = {"prelu", "depth-to-space", "pixel-shuffle", "space-to-depth", "linear", "linear-corners"}


@pytest.mark.parametrize("name", CASES)
def test_in_float(name):
    result, flat = convert(build(name))
    assert result.report.verification.outputs_db["y"] > 100
    assert all(tensor.grid is None for tensor in flat.tensors() if not tensor.is_constant)


@pytest.mark.parametrize(("storage", "floor"), [("int8", 28), ("int16", 60)])
@pytest.mark.parametrize("name", CASES)
def test_on_codes(name, storage, floor):
    model, case = build(name, storage), CASES[name]
    result, flat = convert(model, samples=samples(model))
    assert result.report.verification.outputs_db["y"] > floor
    if storage == "int8":
        assert set(case.kinds.split()) <= set(kinds(flat))
    integer = case.integer and not (storage == "int16" and name in FLOAT_AT_16_BITS)
    assert not float_kinds(flat) if integer else "stays-float" in {f.code for f in result.report.findings}
    assert {x.dtype for x in flat.inputs + flat.outputs} == {np.dtype(np.float32)}


@pytest.mark.parametrize("name", CASES)
def test_as_circle_with_16_bits(name):
    pytest.importorskip("circle_schema")
    model = build(name, "int16")
    result, flat = convert(model, "circle", samples=samples(model))
    assert result.report.verification.runtime == "read-back"
    assert result.report.verification.outputs_db["y"] > 60
    assert not (CASES[name].integer and float_kinds(flat))


@pytest.mark.parametrize("name", ["conv-strided", "conv-grouped", "gemm", "matmul-bias", "split-uneven", "silu"])
def test_as_circle_in_onert(name):
    pytest.importorskip("onert")
    model = build(name, "int8")
    result, flat = convert(model, "circle", samples=samples(model))
    assert result.report.verification.runtime == "onert"
    assert result.report.verification.outputs_db["y"] > 28
    assert {x.dtype.name for x in flat.tensors() if x.grid is not None} <= {"uint8", "int32"}
