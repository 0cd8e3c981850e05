import json

import numpy as np
import onnx
import pytest
from graphs import floats, graph, grid
from networks import network, scaled
from PIL import Image

import requant
from requant.cli import main

COLOURS = np.random.default_rng(0).integers(0, 256, (21, 3), np.uint8)
LABELS = COLOURS.argmax(1)


def classifier(step=None, batch=1):
    """Of the strongest colour."""
    rounding = "Pair(x, g)" if step else "Identity(x)"
    text = f"""(float[{batch},3,4,4] x) => (float[{batch},3] logits) {{
        a = {rounding}   m = GlobalAveragePool(a)   logits = Flatten(m) }}"""
    return graph(text, **({"g": grid(step)} if step else {}))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, (colour, label) in enumerate(zip(COLOURS, LABELS, strict=True)):
        (place := tmp_path / "photos" / "abc"[label]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (6, 5), tuple(colour)).save(place / f"{number}.png")
    onnx.save(classifier(), "float.onnx")
    onnx.save(classifier(0.4), "coarse.onnx")
    return tmp_path


def test_eval_prints_percentages_and_has_json_and_a_page(folder, capsys):
    line = "eval float.onnx coarse.onnx --samples photos --preprocess unit".split()
    right = np.mean(np.rint(COLOURS / 255 / 0.4).argmax(1) == LABELS)
    assert main([*line, "--report", "page.html"]) == 0 and right < 1
    for text in (capsys.readouterr().out, (folder / "page.html").read_text()):
        assert "100.0%" in text and f"{right:.1%}" in text and f"{100 * (right - 1):+.1f} +/- " in text
    assert main([*line, "--json", "--metric", "top1"]) == 0
    assert [score["value"] for score in json.loads(capsys.readouterr().out)["scores"]] == [1, right]


def test_the_rows_that_fill_a_batch_do_not_count(folder):
    (score,) = requant.evaluate(classifier(batch=4), "photos", preprocess="unit").scores
    assert (score.metric, score.value, score.count) == ("top1", 1, 21)


def test_the_users_own_metric_is_found_in_the_working_folder(folder):
    (folder / "own_metric.py").write_text("def top(outputs, reference, inputs, labels): return labels + 0.5")
    (score,) = requant.evaluate("float.onnx", "photos", preprocess="unit", metrics="own_metric:top").scores
    assert score.value == pytest.approx(LABELS.mean() + 0.5)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"metrics": "top1"}, "needs labels"),
        ({"labels": [0, 1]}, "2 labels for 3 samples"),
        ({"labels": [0, 1, 3]}, "a label is 3"),
        ({"labels": ["cat", "dog", "cat"]}, "name 2 classes, and the model has 3"),
        ({}, "there is only one"),
        ({"metrics": "perplexity"}, "does not fit"),
        ({"metrics": "top-1"}, "did you mean `top1`"),
        ({"metrics": "nowhere:f"}, "cannot import"),
        ({"metrics": lambda *_: 1 / 0}, "ZeroDivisionError"),
        ({"preprocess": "unit"}, "folder of images"),
    ],
)
def test_what_cannot_be_scored_is_named(options, cause):
    with pytest.raises(requant.InputError, match=cause):
        requant.evaluate([classifier()], {"x": floats(3, 3, 4, 4)}, **options)


def test_optimize_scores_its_result(folder, capsys):
    line = "optimize coarse.onnx -o out.onnx --samples photos --preprocess unit".split()
    assert main(line) == 0 and "agreement against the original: 100.0%, on 21 samples" in capsys.readouterr().out
    assert main([*line, "--metric", "top1"]) == 0 and "where the original has" in capsys.readouterr().out


@pytest.mark.parametrize("ports", [{}, {"integer_io": True, "channels_last_io": True}])
def test_a_tflite_file_is_scored_timed_and_verified(folder, ports, capsys):
    pytest.importorskip("ai_edge_litert")
    model, samples = network(dtype=np.int8), {"x": floats(4, 8, 12, 12)}
    onnx.save(model, "net.onnx")
    requant.optimize(model, format="tflite", **ports).save("net.tflite")
    requant.optimize(scaled(model, "g_second_s", 2), format="tflite", **ports).save("wrong.tflite")
    _, right, wrong = requant.evaluate([model, "net.tflite", "wrong.tflite"], samples, metrics="sqnr").scores
    assert right.runtime == "litert" and right.value > 30 > 15 > wrong.value
    assert requant.verify(model, "net.tflite", samples) and requant.verify("net.tflite", "net.tflite")
    assert not requant.verify(model, "wrong.tflite") and not requant.verify("net.tflite", "wrong.tflite")
    for line in ("net.onnx net.tflite", "net.tflite net.onnx"):
        assert main(f"bench {line} --seconds 0".split()) == 0 and "litert" in capsys.readouterr().out


def test_one_model_is_compared_with_its_reference():
    scores = requant.evaluate([classifier()], {"x": floats(3, 3, 4, 4)}, metrics="cosine").scores
    assert [score.runtime for score in scores] == ["onnxruntime-reference", "onnxruntime"]
    assert scores[1].value == pytest.approx(1)


def test_a_translator_is_scored_on_its_decoders_tokens():
    text = """(int64[1,6] source, int64[1,6] target) => (float[1,6,9] logits) {
        memory = Gather(table, source)   h = Gather(table, target)   keys = Transpose<perm=[0,2,1]>(memory)
        s = MatMul(h, keys)   p = Softmax(s)   mixed = MatMul(p, memory)   faint = Mul(mixed, little)
        sum = Add(h, faint)   logits = MatMul(sum, next) }"""
    model = graph(text, table=np.eye(9), next=np.roll(np.eye(9), 1, 1) * 20, little=0.01)
    feed = {"source": np.full((1, 6), 4), "target": np.arange(6)[None]}
    assert requant.evaluate(model, [feed], metrics="perplexity").scores[0].value == pytest.approx(1, abs=1e-3)
