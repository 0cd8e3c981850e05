"""Samples as people have them: texts, a repository's image settings, and any files through a function."""

import json

import numpy as np
import onnx
import pytest
from graphs import codes, floats, graph, grid
from PIL import Image
from repositories import text_encoder, write_tokenizer

import requant
from requant.frontend.opening import open_model
from requant.samples.samples import Samples
from requant.samples.sources import open_source


def text_samples(folder, model, content=b"the cat sat\n\n  the dog \n"):
    (folder / "onnx").mkdir()
    onnx.save(model, path := folder / "onnx/model.onnx")
    write_tokenizer(folder)
    (folder / "texts.txt").write_bytes(content)
    return list(Samples(open_source(folder / "texts.txt", None, path), open_model(path)))


@pytest.mark.parametrize("content", [b"the cat sat\n\n  the dog \n", b"\xef\xbb\xbfthe cat sat\r\nthe dog"])
def test_each_line_is_a_sample(tmp_path, content):
    first, second = text_samples(tmp_path, text_encoder(), content)
    assert {name: x.tolist() for name, x in first.items()} == {"a": [[1, 2, 4]], "b": [[1, 1, 1]], "c": [[0, 0, 0]]}
    assert second["a"].tolist() == [[1, 3]]


def test_texts_are_cut_and_padded_to_fixed_sizes(tmp_path):
    (feed,) = text_samples(tmp_path, text_encoder("2,3"), b"the cat sat the dog\ndog")
    assert (feed["a"].tolist(), feed["b"].tolist()) == ([[1, 2, 4], [3, 0, 0]], [[1, 1, 1], [1, 0, 0]])


@pytest.mark.parametrize(
    ("content", "cause"), [(b" \n", "holds no text"), ("cat".encode("utf-16"), "not UTF-8"), (b"c\0a\0", "not UTF-8")]
)
def test_a_bad_text_file_is_named(tmp_path, content, cause):
    with pytest.raises(requant.InputError, match=cause):
        text_samples(tmp_path, text_encoder(), content)


def test_text_needs_a_tokenizer_and_a_model_that_takes_tokens(tmp_path):
    with pytest.raises(requant.InputError, match="no tokenizer"):
        requant.optimize(text_encoder(), samples=tmp_path / "texts.txt")
    with pytest.raises(requant.InputError, match="no input of token ids"):
        text_samples(tmp_path, graph("(float[1,3] x) => (float[1,3] y) { y = Relu(x) }"))


def test_a_decoder_gets_a_prompt_and_a_step_on_its_cache(tmp_path):
    table = floats(8, 4)
    model = graph(
        """(int64[B,S] ids, int64[B,T] mask, int64[B,S] at, float[B,P,4] past)
            => (float[B,S,4] y, float[B,T,4] present) {
            words = Gather(table, ids)   turns = Cast<to=1>(at)   angles = Unsqueeze(turns, last)   waves = Sin(angles)
            rows = Add(words, waves)   present = Concat<axis=1>(past, rows)   keys = Transpose<perm=[0,2,1]>(present)
            scores = MatMul(rows, keys)   seen = Cast<to=9>(mask)   row = Unsqueeze(seen, middle)
            masked = Where(row, scores, low)   shares = Softmax(masked)   y = MatMul(shares, present) }""",
        table=table, last=[2], middle=[1], low=-1e4,
    )  # fmt: skip
    prompt, step, *_ = text_samples(tmp_path, model)
    assert (prompt["ids"].tolist(), prompt["past"].shape, step["ids"].tolist()) == ([[1, 2]], (1, 0, 4), [[4]])
    assert (prompt["at"].tolist(), step["at"].tolist(), step["mask"].tolist()) == ([[0, 1]], [[2]], [[1, 1, 1]])
    np.testing.assert_allclose(step["past"][0], table[[1, 2]] + np.sin([[0], [1]]), atol=1e-6)


IMAGE = "(float[1,3,4,4] x) => (float[1,3] y) { mean = GlobalAveragePool(x)   y = Flatten(mean) }"
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


@pytest.mark.parametrize(
    ("settings", "row"),
    [
        ({"size": {"height": 4, "width": 4}, "resample": 0, **HALVES}, [-1, 1, 1, -1]),
        ({"size": 4, "resample": 0, "do_normalize": False, "do_rescale": False, **HALVES}, [0, 255, 255, 0]),
        ({"size": {"shortest_edge": 8}, "crop_size": {"height": 4, "width": 4}, **HALVES}, [1, 1, 1, 1]),
        ({"size": 4, "crop_pct": 0.5, **HALVES}, [1, 1, 1, 1]),
    ],
)
def test_images_follow_the_repository_s_settings(tmp_path, settings, row):
    (tmp_path / "photos").mkdir()
    Image.fromarray(np.pad(np.full((8, 4), 255, np.uint8), ((0, 0), (2, 2)))).save(tmp_path / "photos/a.png")
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    (feed,) = Samples(open_source(tmp_path / "photos", None, tmp_path / "model.onnx"), open_model(graph(IMAGE)))
    assert feed["x"][0, 0, 2].tolist() == row


def mean_of(folder, **options):
    metrics = [lambda outputs, *_: outputs["y"].mean()]
    return requant.evaluate([graph(IMAGE)], folder, preprocess="unit", metrics=metrics, **options).scores[0].value


@pytest.mark.parametrize("top", [1, 255])
def test_a_tiff_of_floats_keeps_its_greys(tmp_path, top):
    Image.fromarray(np.full((4, 4), 0.4 * top, np.float32)).save(tmp_path / "a.tif")
    assert mean_of(tmp_path) == pytest.approx(0.4)
    Image.fromarray(np.full((4, 4), 4000, np.float32)).save(tmp_path / "a.tif")
    with pytest.raises(requant.InputError, match="floats from 4000"):
        mean_of(tmp_path)


def test_a_photo_may_be_larger_than_pillow_s_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    Image.new("L", (8, 8), 51).save(tmp_path / "a.png")
    assert mean_of(tmp_path) == pytest.approx(0.2) and Image.MAX_IMAGE_PIXELS == 10


@pytest.fixture
def splits(tmp_path):
    for split in ("train", "val"):
        for colour in ("red", "lime", "blue"):
            (folder := tmp_path / "data" / split / f"{'rlb'.index(colour[0])} {colour}").mkdir(parents=True)
            Image.new("RGB", (4, 4), colour).save(folder / "1.png")
    return tmp_path / "data"


def top1(folder, **options):
    return requant.evaluate([graph(IMAGE)], folder, metrics="top1", **{"preprocess": "unit", **options}).scores[0].value


def test_splits_are_no_classes(splits):
    assert top1(splits) == 1


def test_of_a_table_for_two_splits_the_rows_of_the_samples_count(splits):
    rows = [f"{path.relative_to(splits).as_posix()},{path.parent.name[0]}" for path in splits.glob("val/*/*")]
    (splits / "labels.csv").write_text("\n".join([*rows, *(f"train{row[3:-1]}1" for row in rows)]))
    assert top1(splits / "val", labels=splits / "labels.csv") == 1


def test_a_function_turns_files_into_feeds(splits, monkeypatch):
    monkeypatch.chdir(splits.parent)
    (splits / "notes.md").write_text("no sample")
    (splits.parent / "own_reader.py").write_text(
        "import numpy, PIL.Image\ndef read(path):\n"
        "    return numpy.float32(PIL.Image.open(path)).transpose(2, 0, 1) if path.suffix == '.png' else None\n"
    )
    assert top1(splits, preprocess="own_reader:read") == 1
    with pytest.raises(requant.InputError, match=r"failed on .*notes\.md: ZeroDivisionError"):
        top1(splits, preprocess=lambda path: 1 / 0)


def test_arrays_that_are_no_inputs_are_not_read(tmp_path):
    np.savez(tmp_path / "s.npz", x=floats(2, 3, 4, 4), files=np.array(["a.wav", None], object))
    assert len(Samples(tmp_path / "s.npz", open_model(graph(IMAGE)))) == 2


def test_minus_infinity_is_taken_in_a_mask_and_nowhere_else():
    model = graph(
        """(float[1,4,4] x, float[1,4,4] m) => (float[1,4,4] y) { w = Weight(k, g)   a = MatMul(x, w)
            b = Add(a, m)   p = Softmax(b)   y = MatMul(p, w) }""",
        k=codes(4, 4), g=grid(0.02, 0, np.int8),
    )  # fmt: skip
    x, mask = floats(8, 4, 4), np.triu(np.full((8, 4, 4), -np.inf, np.float32), 1)
    for target in ("ort-cpu", "generic"):
        result = requant.optimize(model, target, samples={"x": x, "m": mask}, allow=["calibrate"])
        assert min(result.report.verification.outputs_db.values()) > 25
    with pytest.raises(requant.InputError, match="`x` hold NaN or infinity"):
        requant.optimize(model, samples={"x": mask, "m": mask})


def test_one_unbounded_range_does_not_spoil_a_scale_table(tmp_path):
    (tmp_path / "t.json").write_text('{"x": [-2, 2], "y": [-3.4028234663852886e38, 0]}')
    model = graph("(float[1,3] x) => (float[1,3] y) { y = Sin(x) }")
    report = requant.optimize(model, "generic", scales=tmp_path / "t.json").report
    assert [hole.tensor for hole in report.holes] == ["y"] and "not finite" in str(report.findings)
