import errno
import os
import shutil
import subprocess
import sys
import tempfile

import numpy as np
import onnx
import pytest
from graphs import codes, graph, grid

import requant
from requant.execution.scratch import NoScratchSpace, scratch_folder
from requant.support import janitor
from requant.support.errors import RunError


def large_model():
    """Its weights go to the runtime through a file."""
    return graph(
        "(float[1,1100] x) => (float[1,1100] y) { a = Pair(x, g)   w = Weight(c, gw)   y = MatMul(a, w) }",
        g=grid(0.03, 128), c=codes(1100, 1100, low=-60, high=60), gw=grid(0.001, 0, np.int8),
    )  # fmt: skip


@pytest.mark.parametrize(("target", "module"), [("generic", "onnxruntime"), ("openvino", "openvino")])
def test_with_no_temporary_folder_a_model_is_verified_from_memory(tmp_path, monkeypatch, target, module):
    pytest.importorskip(module)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert requant.optimize(large_model(), target).report.verification.passed


def test_a_model_too_large_for_that_fails_with_the_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    monkeypatch.setattr("requant.execution.session.INLINE_LIMIT", 1000)
    with pytest.raises(NoScratchSpace, match=r"temporary folder .*absent"):
        requant.optimize(large_model())


def test_a_folder_that_fills_up_is_not_the_models_fault(tmp_path):
    pytest.importorskip("resource")
    onnx.save(large_model(), tmp_path / "model.onnx")
    script = """if True:
        import resource, onnx_ir, pytest, requant
        from requant.execution import ort
        from requant.execution import scratch
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 19, 1 << 19))
        assert requant.optimize("model.onnx").report.verification.passed
        with pytest.raises(scratch.NoScratchSpace):
            ort.optimized_graph(onnx_ir.load("model.onnx"))"""
    (scratch := tmp_path / "temp").mkdir()
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"TMPDIR": str(scratch)}, check=True)
    assert not list(scratch.glob("requant*"))


def test_an_error_in_a_folder_with_room_stays_what_it_is():
    with pytest.raises(RunError), scratch_folder() as folder:
        raise RunError("the model is wrong")
    assert not folder.exists()


def test_a_folder_that_is_in_use_is_removed_later(monkeypatch):
    def refuse(path):
        raise PermissionError(errno.EACCES, "Access is denied")

    with monkeypatch.context() as patch, scratch_folder() as folder:
        patch.setattr(shutil, "rmtree", refuse)
    assert folder.exists()
    janitor.retry_removals()
    assert not folder.exists()
