import numpy as np
import onnx
import onnx_ir as ir
import pytest
from graphs import codes, finding_codes, graph, grid, largest_error, ops, optimized

import requant
from requant.backends.onnxruntime.versions import newest_need

MODELS = {
    "Max": ("a = Pair(x, g)   b = Pair(row, g)   c = Max(a, b)", "1,4,2,2", "1.24"),
    "LeakyRelu": ("a = Pair(x, h)   c = LeakyRelu<alpha=0.125>(a)", "n,4,2,2", "1.24"),
    "DepthToSpace": ("a = Pair(x, g)   c = DepthToSpace<blocksize=2>(a)", "n,1,4,4", "1.21"),
    "SpaceToDepth": ("a = Pair(x, g)   c = SpaceToDepth<blocksize=2>(a)", "n,16,1,1", "1.28"),
}


def model_with(op):
    nodes, shape, _ = MODELS[op]
    text = f"(float[n,4,2,2] x) => (float[{shape}] y) {{ {nodes}   y = Pair(c, g) }}"
    return graph(text, 17, g=grid(1 / 32, 128), h=grid(1 / 16, 128), row=[0.5, -1.0])


@pytest.fixture
def serving(tmp_path):
    def write(version, base="ort-x86-vnni"):
        (path := tmp_path / "old.toml").write_text(f'extends = "{base}"\noldest_version = {version}\n')
        return str(path)

    return write


@pytest.mark.parametrize("op", MODELS)
def test_the_report_names_the_release_that_the_result_needs(op):
    _, report = optimized(model_with(op), target="ort-x86-vnni")
    (finding,) = report.findings
    assert (finding.code, finding.severity) == ("runtime-version", "note") and MODELS[op][2] in finding.message


@pytest.mark.parametrize("op", MODELS)
def test_a_target_file_sets_the_oldest_release(op, serving):
    result, report = optimized(model := model_with(op), target=serving('"1.18"'))
    assert not report.findings and largest_error(model, result, optimized=True) == 0
    types = {
        value.name: value.type.tensor_type.elem_type
        for value in onnx.shape_inference.infer_shapes(result).graph.value_info
    }
    assert all(types[node.output[0]] == onnx.TensorProto.FLOAT for node in result.graph.node if node.op_type in MODELS)


@pytest.mark.parametrize("op", MODELS)
def test_the_default_result_needs_no_newer_release_than_1_22(op):
    result, report = optimized(model := model_with(op))
    assert newest_need(ir.from_proto(onnx.shape_inference.infer_shapes(result))).minor <= 22
    assert not report.findings and largest_error(model, result, optimized=True) == 0


def test_the_default_result_may_need_what_its_input_needs():
    model = model_with("Max")
    model.opset_import[0].version = 24
    assert ops(optimized(model)[0])["Max"] == 1


@pytest.mark.parametrize("version", ["1.18", "1.22"])
@pytest.mark.parametrize("op", ["Max", "Min"])
def test_saturating_sums_stand_in_for_max_and_min_on_every_pair_of_values(op, version, serving):
    model = graph(
        f"""(float[256,1] x, float[1,256] z) => (float[256,256] y) {{
            a = Pair(x, g)   b = Pair(z, g)   c = {op}(a, b)   y = Pair(c, g) }}""",
        13, g=grid(1, 0),
    )  # fmt: skip
    result, _ = optimized(model, target=serving(f'"{version}"'))
    values = np.arange(256, dtype=np.float32)
    assert largest_error(model, result, [{"x": values[:, None], "z": values[None]}], optimized=True) == 0
    assert ops(result)["QLinearAdd"] == (1 if version == "1.22" else 2) and not {op, "Cast"} & set(ops(result))


def test_8_bit_weights_are_not_packed_for_a_release_that_cannot_take_them(serving):
    model = graph(
        "(float[2,64] x) => (float[2,4] y) { w = Weight(m, g)   y = MatMul(x, w) }",
        m=codes(64, 4),
        g=grid(0.01, 0, np.int8),
    )
    for version, packed in (('"1.21.1"', False), ('"1.22"', True)):
        assert ("MatMulNBits" in ops(optimized(model, target=serving(version), allow=["calibrate"])[0])) == packed


def test_what_no_rewrite_can_serve_is_an_error(serving):
    model = graph("(float[4] x) => (float[4] y) { y = Pair(x, g) }", 22, g=grid(0.1))
    assert "runtime-version" not in finding_codes(optimized(model)[1])
    with pytest.raises(requant.VerificationError, match="opset 22") as caught:
        requant.optimize(model, target=serving('"1.20"'))
    (finding,) = caught.value.report.findings
    assert finding.severity == "error" and finding.notes == ("older ones have no opset 22",)


@pytest.mark.parametrize("version", ["1.20", '"1.9"', '"latest"'])
def test_a_version_that_is_none_is_refused(version, serving):
    with pytest.raises(requant.InputError, match="oldest_version"):
        requant.optimize(model_with("Max"), target=serving(version))
