import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from graphs import codes, graph, grid, largest_error

import requant
from requant.cli import main
from requant.graph import save


def model(seed=0):
    return graph(
        "(float[2,300] x) => (float[2,300] y) { a = Pair(x, g)   w = Weight(c, gw)   y = MatMul(a, w) }",
        g=grid(0.03, 128), c=codes(300, 300, seed=seed), gw=grid(0.001, 0, np.int8),
    )  # fmt: skip


def write_external(path, seed=0):
    path.parent.mkdir(exist_ok=True)
    onnx.save(model(seed), path, save_as_external_data=True, location="weights.bin")
    return path


def assert_holds(path, seed=0):
    onnx.checker.check_model(path)
    assert largest_error(model(seed), onnx.load(path)) < 1e-4


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_external_data_follows_the_model_to_another_folder(tmp_path):
    requant.optimize(write_external(tmp_path / "in/model.onnx")).save(tmp_path / "out.onnx")
    (tmp_path / "in/weights.bin").unlink()
    assert_holds(tmp_path / "out.onnx")
    assert len(list(tmp_path.glob("out.onnx.*.data"))) == 1


def test_saving_again_removes_the_old_data_file(tmp_path):
    for seed in (0, 1):
        requant.optimize(write_external(tmp_path / f"in{seed}/model.onnx", seed)).save(tmp_path / "out.onnx")
    assert_holds(tmp_path / "out.onnx", seed=1)
    assert len(list(tmp_path.glob("*.data"))) == 1


def test_the_output_may_be_the_input(tmp_path):
    path = write_external(tmp_path / "model.onnx")
    for _ in range(2):
        requant.optimize(path).save(path)
        assert_holds(path)


def test_a_model_too_large_for_one_file_gets_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(save, "INLINE_LIMIT", 1000)
    requant.optimize(model()).save(tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx").stat().st_size < 2000
    assert_holds(tmp_path / "out.onnx")


def test_files_that_are_links_as_in_the_hugging_face_cache(tmp_path):
    blobs, snapshot = write_external(tmp_path / "blobs/model.onnx").parent, tmp_path / "snapshot"
    snapshot.mkdir()
    for name, blob in (("model.onnx", "aa11"), ("weights.bin", "bb22")):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / blob))
    requant.optimize(snapshot / "model.onnx").save(tmp_path / "out.onnx")
    assert_holds(tmp_path / "out.onnx")


def test_a_link_out_of_the_folder_is_refused(tmp_path):
    path = write_external(tmp_path / "in/model.onnx")
    (tmp_path / "in/weights.bin").symlink_to((tmp_path / "in/weights.bin").rename(tmp_path / "elsewhere"))
    with pytest.raises(requant.InputError, match="leaves the model's folder"):
        requant.optimize(path)


@pytest.fixture
def earlier_output(tmp_path):
    (tmp_path / "out").mkdir()
    requant.optimize(write_external(tmp_path / "old/model.onnx", seed=1)).save(path := tmp_path / "out/out.onnx")
    return path


@pytest.mark.parametrize("failing_write", [1, 2])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_output(earlier_output, tmp_path, monkeypatch, error, failing_write):
    before, result = contents(earlier_output.parent), requant.optimize(write_external(tmp_path / "new/model.onnx"))
    writes = iter(range(1, 9))

    def fsync(descriptor):
        if next(writes) == failing_write:
            raise error

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises((requant.InputError, KeyboardInterrupt)):
        result.save(earlier_output)
    assert before.items() <= contents(earlier_output.parent).items()
    assert not list(earlier_output.parent.glob(".*"))
    assert_holds(earlier_output, seed=1)


def test_a_kill_between_the_two_files_leaves_the_old_output(earlier_output, tmp_path):
    script = """if True:
        import os, sys, requant
        from requant.graph import save
        save.write_atomically = lambda *arguments: os._exit(9)
        requant.optimize(sys.argv[1], verify=False).save(sys.argv[2])"""
    command = [sys.executable, "-c", script, write_external(tmp_path / "new/model.onnx"), earlier_output]
    assert subprocess.run(command, check=False).returncode == 9
    assert_holds(earlier_output, seed=1)


@pytest.mark.parametrize("name", ["", "absent/out.onnx"])
def test_an_output_that_cannot_be_written(name, tmp_path):
    with pytest.raises(requant.InputError, match="cannot write"):
        requant.optimize(model(), verify=False).save(tmp_path / name)


def test_no_other_file_that_was_read_is_overwritten(tmp_path):
    path = write_external(tmp_path / "model.onnx")
    (folder := tmp_path / "samples").mkdir()
    np.savez(folder / "0.npz", x=np.ones((2, 300), np.float32))
    (tmp_path / "link").hardlink_to(tmp_path / "weights.bin")
    result = requant.optimize(path, samples=folder)
    for victim in (tmp_path / "weights.bin", tmp_path / "link", folder / "0.npz"):
        before = victim.read_bytes()
        with pytest.raises(requant.InputError, match="overwrite"):
            result.save(victim)
        assert main(["optimize", str(path), "-o", str(victim), "--samples", str(folder)]) == 2
        assert victim.read_bytes() == before


def test_saves_that_race_end_as_one_whole_model(tmp_path):
    results = [requant.optimize(write_external(tmp_path / f"{seed}/m.onnx", seed), verify=False) for seed in (0, 1)]
    with ThreadPoolExecutor(2) as pool:
        for _ in range(40):
            list(pool.map(lambda result: result.save(tmp_path / "out.onnx"), results))
            onnx.checker.check_model(tmp_path / "out.onnx")
            assert len(list(tmp_path.glob("*.data"))) == 1
