"""The manual's examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import detectors
import numpy as np
import onnx
import onnx_ir as ir
import pytest

from requant.demo import demo_network

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)(?: (\S+))?\n(.*?)^```$", re.MULTILINE | re.DOTALL)
OPTIONAL = {"relax": "tvm", "qnn": "onnxruntime_qnn", "openvino": "openvino"}
"""An example that names one of these back ends is left out where its package is not installed."""


def examples(page):
    """Blocks marked sh or python are run. A block whose marker is followed by a file name is saved under it."""
    return [block for block in FENCE.findall(page.read_text()) if block[0] in ("sh", "python") or block[1]]


@pytest.fixture(scope="module")
def images_and_model():
    images = np.random.default_rng(0).normal(size=(4, 1, 3, 64, 64)).astype(np.float32)
    return images, demo_network(images[0])


def save_detector(folder):
    image = pytest.importorskip("PIL.Image")
    onnx.save(detectors.detector(), folder / "detector.onnx")
    (folder / "photos").mkdir()
    for number, (array,) in enumerate(detectors.images()["image"]):
        image.fromarray(np.uint8(array.clip(0, 1).transpose(1, 2, 0) * 255)).save(folder / f"photos/{number}.png")


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, images_and_model):
    images, model = images_and_model
    np.savez(tmp_path / "samples.npz", image=images)
    ir.save(model, tmp_path / "model.onnx")
    if "detector.onnx" in page.read_text() and "photos" in page.read_text():
        save_detector(tmp_path)
    paths = {"PATH": Path(sys.executable).parent, "PYTHONPATH": ROOT / "tests"}
    environment = os.environ | {name: f"{path}{os.pathsep}{os.environ.get(name, '')}" for name, path in paths.items()}
    for language, file_name, text in examples(page):
        if any(word in text and not find_spec(module) for word, module in OPTIONAL.items()):
            continue
        if file_name:
            (tmp_path / file_name).write_text(text)
            continue
        command = [sys.executable, "-c", text] if language == "python" else ["sh", "-ec", text]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == 0, f"{text}\n{done.stdout}\n{done.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", FENCE.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []
