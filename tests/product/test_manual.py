"""The manual's examples run, its links lead somewhere, and its figures stand on one page."""

import os
import re
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from manual_files import WRITERS

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)(?: (\S+))?\n(.*?)^```$", re.MULTILINE | re.DOTALL)
OPTIONAL = {"relax": "tvm", "tvm": "tvm", "qnn": "onnxruntime_qnn", "openvino": "openvino", "vela ": "ethosu"}
"""An example that has one of these words is left out where the package is not installed."""
SETUP = ("pip", "pipx", "uv", "make", ".ci/", "python benchmarks/")
"""Commands that install or test requant. They need the network or run these tests, so `.ci/run` covers them."""
FIGURE = re.compile(r"\d+\.\d+ ?(?:dB|ms|times|x\b)")
"""Thresholds are whole numbers, so a decimal with a unit is a measurement."""


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def prose(page):
    return FENCE.sub("", page.read_text())


def examples(page):
    """Each block's language, the file name after it if it is to be saved, and its text. Of a `console` block, which
    also shows output, only the calls of requant count."""
    for language, file_name, text in FENCE.findall(page.read_text()):
        if language == "console":
            yield from (("sh", "", line) for line in re.findall(r"^\$ (requant .*)", text, re.MULTILINE))
        elif language != "text":
            yield language, file_name, text


@each_page([page for page in PAGES if any(examples(page))])
def test_examples_run(page, tmp_path):
    named = {word for _, _, text in examples(page) for word in re.findall(r"[\w.-]+", text)}
    for name in named & WRITERS.keys():
        WRITERS[name](tmp_path / name)
    paths = {"PATH": Path(sys.executable).parent, "PYTHONPATH": ROOT / "tests"}
    environment = os.environ | {name: f"{path}{os.pathsep}{os.environ.get(name, '')}" for name, path in paths.items()}
    for language, file_name, text in examples(page):
        if any(word in text and not find_spec(module) for word, module in OPTIONAL.items()):
            continue
        if any(name not in os.environ for name in re.findall(r"\$(ONNXRUNTIME_\w+)", text)):
            continue
        if file_name:
            (tmp_path / file_name).write_text(text)
            continue
        command = {"python": [sys.executable, "-c", text], "sh": ["sh", "-ec", text]}[language]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == 0, f"{text}\n{done.stdout}\n{done.stderr}"


@each_page(PAGES)
def test_no_example_hides_from_the_tests(page):
    for language, _, text in FENCE.findall(page.read_text()):
        if language == "console":
            commands = re.findall(r"^\$ (.*)", text, re.MULTILINE) or text.splitlines()
            assert [line for line in commands if not line.startswith((*SETUP, "requant"))] == []
        if language in ("console", "text"):
            assert not re.search(r"^(requant|import) ", text, re.MULTILINE), text


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page(PAGES)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"


def test_the_pages_that_the_source_names_exist():
    sources = [path for folder in ("src", "benchmarks", "scripts") for path in (ROOT / folder).rglob("*.py")]
    named = {name for path in sources for name in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


@each_page([page for page in PAGES if page.name not in ("README.md", "measurements.md")])
def test_measured_figures_stand_only_in_the_page_of_measurements(page):
    assert FIGURE.findall(page.read_text()) == []


def test_the_generated_pages_are_current():
    for path, page in runpy.run_path(str(ROOT / "scripts/reference_pages.py"))["PAGES"].items():
        assert path.read_text(encoding="utf-8") == page(), "run `make docs`, or `python scripts/reference_pages.py`"
