import json
from importlib import resources
from pathlib import Path

import jsonschema
import numpy as np
import onnx
import pytest
from graphs import graph, largest_error
from networks import network
from repositories import text_encoder, write_tokenizer

import requant
from requant.cli import main


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in/onnx").mkdir(parents=True)
    Path("in/.git").mkdir()
    write_tokenizer(Path("in"))
    for name in ("in/.gitattributes", "in/.git/HEAD", "texts.txt", "blob"):
        Path(name).write_text("the cat sat\nthe dog sat\n")
    Path("in/config.json").symlink_to(tmp_path / "blob")
    onnx.save(text_encoder(), "in/onnx/text.onnx", save_as_external_data=True, location="text.onnx.data")
    onnx.save(network(dtype=np.int8), "in/onnx/image.onnx")


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


@pytest.mark.parametrize("again", [False, True])
def test_each_model_is_compiled_and_every_name_is_kept(capsys, again):
    before = contents("in")
    for _ in range(1 + again):
        assert main("optimize in -o out --samples texts.txt --allow calibrate --report r.json".split()) == 0
    after, summary = contents("out"), " ".join(capsys.readouterr().out.split())
    assert contents("in") == before and set(after) == set(before) - {".git/HEAD"}
    assert all(after[name] == before[name] for name in after if "onnx" not in name)
    assert not Path("out/config.json").is_symlink()
    assert largest_error(onnx.load("in/onnx/image.onnx"), onnx.load("out/onnx/image.onnx"), optimized=True) < 0.5
    assert requant.verify("in/onnx/text.onnx", "out/onnx/text.onnx", samples="texts.txt")
    assert summary.count("compiled without the samples") == 1 + again and "3 of 3" in summary
    parts = requant.load_report("r.json").parts
    assert [(part.model, part.verification.inputs) for part in parts] == [
        ("onnx/image.onnx", "generated"),
        ("onnx/text.onnx", "samples"),
    ]
    schema = resources.files("requant.report").joinpath("schema.json").read_text()
    jsonschema.validate(json.loads(Path("r.json").read_text()), json.loads(schema))
    assert main("show r.json --report r.html".split()) == 0 and "onnx/text.onnx</td>" in Path("r.html").read_text()


def test_nothing_is_written_if_one_model_fails(capsys):
    onnx.save(graph("(float[2] x) => (float[2] y) { y = qonnx.custom_op.general.Im2Col(x) }"), "in/odd.onnx")
    assert main("optimize in -o out".split()) == 1
    assert "odd.onnx" in capsys.readouterr().err
    assert sorted(path.name for path in Path().iterdir()) == ["blob", "in", "texts.txt"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("in -o in", "overlap"),
        ("in -o in/out", "overlap"),
        ("in -o texts.txt", "is not"),
        ("in -o out --format c", "cannot become c"),
        ("in/.git -o out", "holds no .onnx file"),
        ("in -o out --outputs y", "one model"),
        ("in -o out --input-shape nothing=1", "nothing"),
        ("in -o out --report in/tokenizer.json", "would overwrite"),
    ],
)
def test_bad_usage_is_named_before_any_work(capsys, line, cause):
    before = contents(".")
    assert main(["optimize", *line.split()]) == 2
    assert cause in " ".join(capsys.readouterr().err.split()) and contents(".") == before
