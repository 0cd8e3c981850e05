import io
import pickle
import zipfile

import numpy as np
import onnx
import pytest
from graphs import codes, floats, graph, grid
from onnx import helper

import requant
from requant.cli import main
from requant.graph import limits


def small_model():
    return graph(
        """(float[1,4,6,6] x) => (float[1,16] y) {
            a = Pair(x, g)   w = Weight<axis=0>(c, gw)   p = Conv<strides=[2,2]>(a, w, b)   r = Relu(p)   q = Pair(r, g)
            m = MaxPool<kernel_shape=[1,1]>(q)   t = Transpose<perm=[0,2,3,1]>(m)   y = Reshape(t, shape) }""",
        g=grid(0.03, 128), c=codes(4, 4, 3, 3), gw=grid([0.002, 0.003, 0.004, 0.005], 0, np.int8),
        b=floats(4), shape=[1, 16],
    )  # fmt: skip


def changed(change):
    model = small_model()
    change(model)
    return model.SerializeToString()


def zipped():
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("data.pkl", b"")
    return stream.getvalue()


def rewire(model, node, name):
    model.graph.node[node].input[0] = name


def external(model, location, **fields):
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == "c")
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **fields}.items():
        tensor.external_data.add(key=key, value=str(value))


def nested(depth):
    port = helper.make_tensor_value_info("y", onnx.TensorProto.BOOL, [])
    body = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "leaf", [], [port])
    model = helper.make_model(body, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    inner = model.graph
    for _ in range(depth):
        inner.node[0].op_type = "If"
        inner = inner.node[0].attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        inner.CopyFrom(body)
    return model.SerializeToString()


def doubling_functions(model):
    for level in range(22):
        calls = [helper.make_node(f"f{level + 1}", [a], [b], domain="own") for a, b in ("xt", "ty")]
        model.functions.append(helper.make_function("own", f"f{level}", ["x"], ["y"], calls, model.opset_import))
    model.graph.node.append(helper.make_node("f0", ["y"], ["z"], domain="own"))


def huge_input(model):
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 10**12


def huge_sparse(model):
    values, indices = (onnx.numpy_helper.from_array(array, "s") for array in (np.float32([1]), np.int64([0])))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [10**5, 10**5]))


BAD_FILES = {
    "is empty": b"",
    "cut short": small_model().SerializeToString()[:300],
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n",
    "TFLite model": b"\x1c\0\0\0TFL3" + bytes(40),
    "as PyTorch": zipped(),
    "never loads": pickle.dumps({"weights": 1}),
    "web page": b"<!DOCTYPE html><html></html>",
    "too new": changed(lambda m: setattr(m.opset_import[0], "version", 99)),
    "IR version": changed(lambda m: setattr(m, "ir_version", 99)),
    "nothing makes": changed(lambda m: rewire(m, 0, "ghost")),
    "has a cycle": changed(lambda m: rewire(m, 0, "r")),
    "is malformed": changed(lambda m: m.graph.node[3].ClearField("input")),
    "not valid ONNX": changed(lambda m: m.graph.node[8].attribute[0].ints.append(7)),
    "does not fill its shape": changed(lambda m: m.graph.initializer[2].dims.append(9)),
    "the limit is 17,179,869,184": changed(lambda m: m.graph.initializer[2].dims.append(10**12)),
    "elements, and the limit": changed(huge_input),
    "the limit is 268,435,456": changed(huge_sparse),
    "is missing": changed(lambda m: external(m, "absent.data")),
    "ends before": changed(lambda m: external(m, "short.data")),
    "leaves the model's folder": changed(lambda m: external(m, "../outside.data")),
    "over 24 deep": nested(28),
    "nests graphs over": nested(40),
    "counting those of its functions": changed(doubling_functions),
}  # fmt: skip


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_exits_2_with_its_cause_and_leaves_the_output(cause, tmp_path, capsys):
    (folder := tmp_path / "model").mkdir()
    (tmp_path / "outside.data").write_bytes(bytes(144))
    (folder / "short.data").write_bytes(bytes(100))
    (model := folder / "model.onnx").write_bytes(BAD_FILES[cause])
    (output := tmp_path / "out.onnx").write_bytes(b"earlier")
    assert main(["optimize", str(model), "-o", str(output)]) == 2
    message = " ".join(capsys.readouterr().err.split())
    assert cause in message and "help:" in message and "internal" not in message
    assert output.read_bytes() == b"earlier"


@pytest.mark.parametrize(("name", "cause"), [("absent.onnx", "No such file"), ("", "is a folder")])
def test_a_path_that_is_no_file(name, cause, tmp_path):
    with pytest.raises(requant.InputError, match=cause):
        requant.optimize(tmp_path / name)


def test_too_many_nodes(monkeypatch):
    monkeypatch.setattr(limits, "MOST_NODES", 5)
    with pytest.raises(requant.InputError, match="over 5 nodes"):
        requant.optimize(small_model())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "ort-cup"}, "did you mean `ort-cpu`"),
        ({"allow": ["calibrat"]}, "did you mean `calibrate`"),
        ({"format": "tflight"}, "did you mean `tflite`"),
        ({"exact": True, "allow": ["weights"]}, "only one of them"),
        ({"input_shapes": {"x": [2, 4, 6, 6]}}, "cannot become"),
        ({"integer_io": True}, "does nothing for the format qdq"),
        ({"input_shapes": {"z": [1]}}, "unknown input"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(requant.InputError, match=message):
        requant.optimize(small_model(), **options)


def mutations(data, count, seed=0):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        damaged = bytearray(data)
        for place in rng.integers(len(data), size=rng.integers(1, 3)):
            damaged[place] = rng.choice([rng.integers(256), damaged[place] ^ 1, damaged[place] ^ 2, 0])
        yield bytes(damaged)


def test_a_damaged_model_is_compiled_or_refused(tmp_path):
    outcomes = set()
    for damaged in mutations(small_model().SerializeToString(), 300):
        (path := tmp_path / "damaged.onnx").write_bytes(damaged)
        try:
            requant.optimize(path, verify=False).save(tmp_path / "out.onnx")
            outcomes.add("compiled")
        except requant.InputError:
            outcomes.add("refused")
    assert outcomes == {"compiled", "refused"}
