"""No hint may lead pip to put the plain ONNX Runtime over another variant."""

import sys
from importlib import metadata

import pytest

from requant.support.installing import how_to_add_extra, how_to_install, how_to_restore_runtime


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes the named packages the only ones whose files are on record."""
    found, extras = metadata.distributions, metadata.requires("requant")
    monkeypatch.setattr(metadata, "requires", lambda _: extras)
    monkeypatch.setattr(metadata, "distributions", lambda **filters: found(path=[str(tmp_path)], **filters))

    def install(*names):
        for name in names:
            (folder := tmp_path / f"{name.replace('-', '_')}-1.24.0.dist-info").mkdir()
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1.24.0\n")
            (folder / "RECORD").write_text(f"onnxruntime{'_qnn' * name.endswith('qnn')}/__init__.py,,\n")

    return install


def test_an_extra_is_added_by_its_own_packages(install):
    install("onnxruntime-gpu")
    hint = how_to_add_extra("native")
    assert "ziglang" in hint and "platformdirs" in hint and "[native]" not in hint and "--no-deps" not in hint
    assert "tflite-micro" not in how_to_add_extra("tflite")


@pytest.mark.parametrize(("runtime", "alone"), [("onnxruntime-gpu", True), ("onnxruntime", False)])
def test_a_plug_in_does_not_bring_the_plain_runtime_over_another(install, runtime, alone):
    install(runtime)
    assert ("--no-deps" in how_to_add_extra("qnn")) == alone


@pytest.mark.parametrize(
    ("installed", "ending"),
    [
        (["onnxruntime-gpu"], "--force-reinstall --no-deps onnxruntime-gpu==1.24.0`"),
        (["onnxruntime", "onnxruntime-directml"], "--force-reinstall --no-deps onnxruntime-directml==1.24.0`"),
        (["onnxruntime", "onnxruntime-qnn"], "--force-reinstall --no-deps onnxruntime`"),
        ([], " onnxruntime`"),
    ],
)
def test_a_damaged_runtime_is_restored_as_the_variant_that_it_was(install, installed, ending):
    install(*installed)
    assert how_to_restore_runtime().endswith(ending)


def test_the_command_reaches_the_environment_that_requant_runs_in(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/my tools/python")
    monkeypatch.setattr(sys, "prefix", str(home := tmp_path / "requant"))
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name)
    assert how_to_install(["a>=1"]) == 'run `"/my tools/python" -m pip install "a>=1"`'
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert how_to_install(["a"]) == 'run `uv pip install --python "/my tools/python" a`'
    home.mkdir()
    (home / "pipx_metadata.json").touch()
    assert how_to_install(["a"]) == "run `pipx runpip requant install a`"
